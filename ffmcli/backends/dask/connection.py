"""Connection to a Dask cluster, or start-up of a local one."""

import logging
import re
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from typing import Any

from ffmcli import __version__
from ffmcli.backends.dask.input_splits import list_shared_paths
from ffmcli.config.messages import format_setting, quote_text
from ffmcli.data.inputs import Data
from ffmcli.errors import ClusterError, UsageError, import_extra
from ffmcli.system.resources import get_core_count, get_memory_limit

CONNECT_TIMEOUT_SECONDS = 5
WORKER_TIMEOUT_SECONDS = 20
_MAX_LOCAL_WORKERS = 256


@dataclass(frozen=True)
class Cluster:
    client: Any
    workers: list[str]
    threads_per_worker: int
    memory_per_worker: int  # in bytes

    def submit_task(self, worker_index: int, task: Callable[..., Any], *arguments: Any) -> Any:
        """Submit a pure `task` to worker `worker_index`, or to any other if that is lost."""
        worker = self.workers[worker_index % len(self.workers)]
        return self.client.submit(
            task, *arguments, pure=False, workers=[worker], allow_other_workers=True
        )

    def submit_per_worker(
        self, task: Callable[..., Any], worker_values: Iterable[Any], *arguments: Any
    ) -> list[Any]:
        """Submit `task(worker_values[i], *arguments)` to each worker i, and return the futures."""
        return [
            self.submit_task(index, task, value, *arguments)
            for index, value in enumerate(worker_values)
        ]

    def gather_results(self, futures: list[Any]) -> list[Any]:
        """Return the results of `futures`. Unlike Dask, time out once no worker is left."""
        seconds_without_workers = 0
        for future in futures:
            while not future.done():
                with suppress(TimeoutError):
                    future.exception(timeout=1)
                    break
                seconds_without_workers = (
                    0 if self.client.nthreads() else seconds_without_workers + 1
                )
                if seconds_without_workers > WORKER_TIMEOUT_SECONDS:
                    raise ClusterError(
                        f"all workers were lost, and none came back in {WORKER_TIMEOUT_SECONDS} s. "
                        "See their logs, and start them again."
                    )
        return self.client.gather(futures)

    def store_per_worker(self, values: Iterable[Any]) -> list[Any]:
        """Return a future of each value, on the worker with its index.

        Unlike scattered data, a value survives the loss of its worker.
        """
        return self.submit_per_worker(_return_value, values)


def _return_value(value: Any) -> Any:
    return value


@contextmanager
def connect_cluster(address: str, *inputs: Data | None) -> Iterator[Cluster]:
    """Yield a connection to the scheduler at `address`, or to a new cluster for `local:N`."""
    for data in filter(None, inputs):
        list_shared_paths(data)  # rejects pipes before a cluster is started
    distributed = import_extra("distributed", "cluster")
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="distributed")
        is_local = address.startswith("local:")
        target = (
            stack.enter_context(_start_local_cluster(distributed, address)) if is_local else address
        )
        try:
            client = stack.enter_context(
                distributed.Client(target, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
            )
            client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
        except (OSError, ValueError, RuntimeError) as error:
            raise ClusterError(
                f"found no Dask scheduler with workers at {quote_text(address)} ({error}). "
                "Start dask scheduler and dask worker, or give local:N."
            ) from error
        _check_versions(client)
        workers = client.scheduler_info(n_workers=-1)["workers"]
        memory = min(worker["memory_limit"] or get_memory_limit() for worker in workers.values())
        threads = min(worker["nthreads"] for worker in workers.values())
        if is_local:
            memory, threads = memory // len(workers), max(1, get_core_count() // len(workers))
        try:
            yield Cluster(client, sorted(workers), threads, memory)
        except (
            distributed.KilledWorker,
            distributed.client.FutureCancelledError,
            distributed.client.ClosedClientError,
            distributed.comm.CommClosedError,
        ) as error:
            raise ClusterError(
                f"the cluster could not finish a task ({error}). See the workers' logs; "
                f"they may need more memory, or a lower {format_setting('memory')}."
            ) from error


class _MainImportSuppressor:
    """A context within which a spawned process does not import the main module.

    Workers need nothing from it, and a script without a `__main__` guard would run again in each.
    `multiprocessing` skips a module whose spec is named `__main__`, as for `python -m package`.
    Workers start concurrently, so the last one restores the spec.
    """

    def __init__(self) -> None:
        self._lock, self._depth = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._module = sys.modules["__main__"]
                self._original_spec = getattr(self._module, "__spec__", None)
                self._module.__spec__ = ModuleSpec("__main__", None)
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._module.__spec__ = self._original_spec


_main_import_suppressor = _MainImportSuppressor()


@contextmanager
def _start_local_cluster(distributed: Any, address: str) -> Iterator[Any]:
    match = re.fullmatch(r"local:(\d{1,3})", address)
    if not match or not 1 <= int(match[1]) <= _MAX_LOCAL_WORKERS:
        raise UsageError(
            f"{format_setting('cluster', 'local:N')} takes 1 to {_MAX_LOCAL_WORKERS} workers"
        )

    class Nanny(distributed.Nanny):
        async def instantiate(self) -> Any:
            """Dask calls this to start the worker's process, and again if that dies."""
            with _main_import_suppressor:
                return await super().instantiate()

    with (
        tempfile.TemporaryDirectory(prefix="ffmcli-", ignore_cleanup_errors=True) as directory,
        import_extra("dask", "cluster").config.set({"temporary-directory": directory}),
        distributed.LocalCluster(
            n_workers=int(match[1]),
            worker_class=Nanny,
            threads_per_worker=1,
            host="127.0.0.1",
            security=distributed.Security(require_encryption=False),  # loopback only
            dashboard_address=None,
            # The scheduler serves HTTP health checks even without a dashboard.
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        ) as cluster,
    ):
        yield cluster


def _check_versions(client: Any) -> None:
    for worker, versions in client.get_versions(packages=["ffmcli"])["workers"].items():
        if (version := versions["packages"].get("ffmcli")) != __version__:
            raise ClusterError(
                f"the worker {worker} has {f'ffmcli {version}' if version else 'no ffmcli'}, and "
                f"this is ffmcli {__version__}. Install the same version on every machine."
            )
