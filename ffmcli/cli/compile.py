"""ffmcli compile."""

import click

from ffmcli.cli import options
from ffmcli.cli.command import SectionedCommand
from ffmcli.config.messages import log_info
from ffmcli.system.outputs import check_files


@click.command("compile", cls=SectionedCommand)
@click.argument("model_path", metavar="[MODEL]", required=False)
@options.quiet
def compile_kernels(model_path: str | None, quiet: bool) -> None:
    """Compile the kernels ahead of time, so that a new process starts quickly.

    With MODEL, it compiles what predicting, ranking and explaining with that model need. Without,
    it does so for every model type, and for training too, which takes some minutes.
    Run it as the user who will serve, on a processor with the same instruction set.

    \b
    Example:
      ffmcli compile clicks.model
    """
    check_files([model_path])

    from ffmcli.api.precompile import precompile

    log_info(f"The compiled code is in {precompile(model_path)}")
