"""The `ffmcli` command."""

import click

from ffmcli import __version__
from ffmcli.cli import shell
from ffmcli.cli.commands import LazyCommands


class _OrderedGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self.commands]


@click.group(
    cls=_OrderedGroup,
    commands=LazyCommands(),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="ffmcli %(version)s")
def ffmcli() -> None:
    """Train and use field-aware factorization machines and other click-through models.

    Wherever a file goes, - is standard input or output.

    \b
    Example:
      ffmcli train train.csv clicks.model --label click -p valid.csv
      ffmcli predict test.csv clicks.model
    """


def main() -> None:
    shell.run_process(ffmcli, "ffmcli")
