"""ffmcli convert: conversion of a table to libffm text, with a saved schema."""

from dataclasses import replace
from typing import Any

import click

from ffmcli.cli import options
from ffmcli.cli.command import SectionedCommand
from ffmcli.config.settings import TASKS
from ffmcli.conversion.request import SCHEMA_SUFFIX, ConvertRequest


@click.command(cls=SectionedCommand)
@click.argument("data", metavar="TABLE")
@click.argument("output_path", metavar="[OUT]", default="-")
@options.table
@click.option(
    "--task",
    type=click.Choice(TASKS),
    help="Default: infer it from the labels.",
)
@click.option("--schema", metavar="FILE", help=f"Default: <label>{SCHEMA_SUFFIX}")
@click.option("--refit", is_flag=True, help="Replace the schema with one fitted to this table.")
@click.option("--extend", is_flag=True, help="Give new values new ids, and change no old one.")
@click.option("--fill-label", type=float, metavar="N", help="The label for rows that have none.")
@click.option("-s", "--threads", type=click.IntRange(1), help="Default: all usable cores.")
@options.quiet
def convert(
    data: str, output_path: str, task: str | None, quiet: bool, **user_options: Any
) -> None:
    """Turn a CSV, TSV, JSON Lines or Parquet table into libffm text.

    The first call fits a schema and saves it. Later calls read it, so that their ids agree.
    OUT defaults to standard output. One named .gz, .bz2, .xz or .zst is compressed.

    \b
    Example:
      ffmcli convert train.csv train.ffm --label click
      ffmcli convert test.csv test.ffm
    """
    table_options = replace(options.pop_table_options(user_options), task=task)
    request = ConvertRequest(data, output_path, table_options, **user_options)

    from ffmcli.conversion.convert_table import run_conversion

    run_conversion(request)
