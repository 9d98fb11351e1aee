"""The subcommands of `ffmcli`. Each is imported on demand, to keep start-up fast."""

from collections.abc import Iterator, Mapping

import click

_COMMAND_NAMES = (
    "train",
    "predict",
    "evaluate",
    "tune",
    "inspect",
    "explain",
    "recommend",
    "similar",
    "export",
    "convert",
    "compile",
)


class LazyCommands(Mapping[str, click.Command]):
    def __getitem__(self, name: str) -> click.Command:
        match name:
            case "train":
                from ffmcli.cli.train import train as command
            case "predict":
                from ffmcli.cli.predict import predict as command
            case "evaluate":
                from ffmcli.cli.evaluate import evaluate as command
            case "tune":
                from ffmcli.cli.tune import tune as command
            case "inspect":
                from ffmcli.cli.inspect import inspect as command
            case "explain":
                from ffmcli.cli.explain import explain as command
            case "recommend":
                from ffmcli.cli.recommend import recommend as command
            case "similar":
                from ffmcli.cli.recommend import similar as command
            case "export":
                from ffmcli.cli.export import export as command
            case "convert":
                from ffmcli.cli.convert import convert as command
            case "compile":
                from ffmcli.cli.compile import compile_kernels as command
            case _:
                raise KeyError(name)
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_COMMAND_NAMES)

    def __len__(self) -> int:
        return len(_COMMAND_NAMES)
