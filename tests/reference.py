"""The generator of docs/reference.md, which `make docs` runs."""

import click

from ffmcli.cli import libffm, xlearn
from ffmcli.cli.main import ffmcli

COMMANDS = {
    **{f"ffmcli {name}": command for name, command in ffmcli.commands.items()},
    "ffm-train": libffm.train,
    "ffm-predict": libffm.predict,
    "xlearn_train": xlearn.train,
    "xlearn_predict": xlearn.predict,
}


def format_reference():
    sections = ["# Command reference\n\nThis is what `--help` prints.\n"]
    for name, command in COMMANDS.items():
        settings = {"help_option_names": ["-h", "--help"], **command.context_settings}
        context = click.Context(command, info_name=name, terminal_width=100, **settings)
        sections.append(f"## {name}\n\n```text\n{command.get_help(context)}\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    print(format_reference(), end="")
