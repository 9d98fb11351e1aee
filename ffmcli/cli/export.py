"""ffmcli export."""

from typing import Any

import click

from ffmcli.cli import options
from ffmcli.cli.command import SectionedCommand
from ffmcli.config.settings import FORMATS
from ffmcli.errors import UsageError
from ffmcli.system.file_types import get_file_type
from ffmcli.system.outputs import check_files


@click.command(cls=SectionedCommand)
@click.argument("model_path", metavar="MODEL")
@click.argument("output_path", metavar="OUT")
@click.option(
    "--format",
    "file_format",
    type=click.Choice(FORMATS),
    help="The format of OUT. Default: onnx for a name that ends in .onnx.",
)
@click.option("--no-state", is_flag=True, help="Leave out what only further training needs.")
@options.model_overrides
def export(
    model_path: str, output_path: str, file_format: str | None, no_state: bool, **overrides: Any
) -> None:
    """Write a model in another format.

    A model that the format cannot hold is rejected.
    vectors is a TSV of feature names and their weights.

    \b
    Example:
      ffmcli export clicks.model clicks.onnx --format onnx
      ffmcli export clicks.model small.model --no-state
    """
    is_onnx = output_path.lower().endswith(".onnx")
    if not (file_format or is_onnx or no_state):
        raise UsageError(f"name the --format: one of {', '.join(FORMATS)}")
    file_format = file_format or ("onnx" if is_onnx else "binary")
    check_files([model_path], [(output_path, get_file_type(file_format))])

    from ffmcli.api.functions import load
    from ffmcli.compat.formats.xlearn import warn_about_unrecorded_settings

    has_state = not no_state and file_format in ("binary", "text", "libffm", "xlearn")
    model = load(model_path, state=has_state, **overrides)
    model.save(output_path, file_format, state=not no_state)
    warn_about_unrecorded_settings(model.trained.spec, file_format)
