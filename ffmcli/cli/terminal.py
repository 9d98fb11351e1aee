"""Printing to standard error and standard output, tolerating closed streams."""

import os
import sys
from contextlib import suppress

import click


def print_stderr(message: str) -> None:
    """Print `message` to standard error, above the progress bar if there is one."""
    with suppress(OSError):
        if sys.stderr.isatty() and "tqdm" in sys.modules:
            from tqdm import tqdm

            tqdm.write(message, file=sys.stderr)
        else:
            click.echo(message, err=True)


def print_stdout(line: str) -> None:
    """Print `line` to standard output. After a write error, discard output and continue."""
    try:
        click.echo(line)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
