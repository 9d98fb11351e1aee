"""Process set-up for commands, and the translation of exceptions to messages and exit codes."""

import gc
import io
import logging
import os
import shlex
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import click

from ffmcli.cli.commands import LazyCommands
from ffmcli.cli.terminal import print_stderr
from ffmcli.config.messages import FALLBACK_PHRASES, FfmWarning, escape_unprintable, log
from ffmcli.errors import FfmError, UsageError, use_setting_formatter
from ffmcli.system.outputs import is_closed_pipe
from ffmcli.system.resources import get_free_address_space
from ffmcli.system.signals import interrupt_on_termination

_EXIT_FAILURE, _EXIT_USAGE, _EXIT_INTERRUPTED = 1, 2, 130


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.name != "ffmcli.compile" or sys.stderr.isatty():
            print_stderr(record.getMessage())


def _format_setting(command: click.Command, name: str, value: Any) -> str:
    """Format the setting `name` in a message of the library as an option of `command`.

    If `command` lacks the option, try the `ffmcli` subcommand of the same name, then `train`.
    """
    if text := _format_option(command, name, value):
        return f"{text}, or another --schema FILE" if (name, value) == ("refit", None) else text
    if name in FALLBACK_PHRASES:
        return FALLBACK_PHRASES[name]
    for subcommand in str(command.name), "train":
        if text := _format_option(LazyCommands().get(subcommand, command), name, value):
            return f"ffmcli {subcommand} {text}"
    return name


def _format_option(command: click.Command, name: str, value: Any) -> str | None:
    for option in command.params:
        if option.name == name and isinstance(option, click.Option):
            if value is None or option.is_flag:
                return "/".join(option.opts)
            return f"{option.opts[0]} {shlex.quote(escape_unprintable(str(value)))}"
    return None


def execute_command(command: click.Command, name: str, arguments: Sequence[str]) -> int:
    """Run `command` with `arguments`, and return its exit code."""
    log.handlers, log.propagate = [_StderrHandler()], False
    log.setLevel(logging.INFO)
    subcommand = getattr(command, "commands", {}).get(next(iter(arguments), None), command)
    try:
        with use_setting_formatter(partial(_format_setting, subcommand)), warnings.catch_warnings():
            warnings.simplefilter("always", FfmWarning)
            warnings.showwarning = lambda message, *_: print_stderr(str(message))
            with command.make_context(name, list(arguments)) as context:
                command.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as exit_request:
        return exit_request.exit_code
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except MemoryError:
        print_stderr(f"{name}: error: out of memory. Lower --memory, or make the model smaller.")
        return _EXIT_FAILURE
    except (FfmError, OSError) as error:
        if is_closed_pipe(error):
            return 0
        print_stderr(f"{name}: error: {error}")
        return _EXIT_USAGE if isinstance(error, UsageError) else _EXIT_FAILURE
    return 0


def run_process(command: click.Command, name: str) -> NoReturn:
    """Run `command` with `sys.argv`, and terminate the process with its exit code."""
    completion_variable = f"_{name.upper().replace('-', '_')}_COMPLETE"
    if instruction := os.environ.get(completion_variable):
        from click.shell_completion import shell_complete

        sys.exit(shell_complete(command, {}, name, completion_variable, instruction))
    for stream in sys.stdout, sys.stderr:  # the stream's encoding may lack some characters
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # NumPy's BLAS would start threads that busy-wait during imports, and no command needs them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if get_free_address_space():  # Arrow's default allocator maps 1 GB at a time
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    gc.set_threshold(200_000)  # garbage collection while numba is imported costs 30 ms
    with interrupt_on_termination() as signals:
        exit_code = execute_command(command, name, sys.argv[1:])
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, AttributeError):
            stream.flush()
    # Every file is closed by now, and tearing numba down would take another 50 ms.
    os._exit(128 + signals[0] if signals else exit_code)
