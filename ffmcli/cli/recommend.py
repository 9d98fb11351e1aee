"""ffmcli recommend and ffmcli similar."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from ffmcli.cli import options
from ffmcli.cli.command import SectionedCommand
from ffmcli.config.table_options import TableOptions
from ffmcli.data.inputs import Data
from ffmcli.system.extensions import get_file_format
from ffmcli.system.file_types import PREDICTIONS
from ffmcli.system.outputs import check_files

if TYPE_CHECKING:
    from ffmcli.ranking.recommend import Catalog, ResultBatch

_top_k_options = options.combine_options(
    click.option(
        "--top",
        type=click.IntRange(1),
        default=10,
        metavar="N",
        help="Items in a list. Default: 10.",
    ),
    options.items,
    click.option(
        "--item",
        metavar="COL",
        help="The key of --items. Default: the model's, or the first column.",
    ),
)


@click.command(cls=SectionedCommand)
@click.argument("data", metavar="CONTEXTS")
@click.argument("model_path", metavar="MODEL")
@click.argument("output_path", metavar="[OUT]", default="-")
@click.option(
    "--id",
    "id",
    metavar="COL",
    help="The column that identifies each list. Default: the model's user column.",
)
@options.seen
@_top_k_options
@options.table_format
@options.threads
@options.quiet
def recommend(data: str, model_path: str, output_path: str, **user_options: Any) -> None:
    """Write the best items for each context in a table, as CSV.

    CONTEXTS has the model's columns except those of the items, such as a row for each user. MODEL
    was trained with --item, or on labels, which needs --items. OUT defaults to standard output.

    \b
    Example:
      ffmcli train log.csv shop.model --item product,brand
      ffmcli recommend users.csv shop.model lists.csv --id user --seen log.csv
    """
    check_files(
        [data, model_path, user_options["items"], user_options["seen"]],
        [(output_path, PREDICTIONS)],
    )
    catalog, table_options = _load_catalog(model_path, user_options)

    from ffmcli.ranking.recommend import resolve_user_column

    user_column = resolve_user_column(catalog.schema, user_options["id"])
    seen = catalog.read_seen_items(
        Data.from_optional(user_options["seen"], table_options), user_column
    )
    contexts = Data(data, table_options=table_options)
    batches = catalog.recommend_items(
        contexts, user_column, user_options["top"], seen, user_options["threads"]
    )
    _write_results(output_path, [user_column, catalog.key_column_name], catalog, batches)


@click.command(cls=SectionedCommand)
@click.argument("model_path", metavar="MODEL")
@click.argument("keys", metavar="ITEM...", nargs=-1, required=True)
@_top_k_options
@options.table_format
@options.quiet
def similar(model_path: str, keys: tuple[str, ...], **user_options: Any) -> None:
    """Write the items that are most similar to each ITEM, as CSV.

    Two items are similar if the same contexts prefer them. The score is a cosine, from -1 to 1.

    \b
    Example:
      ffmcli similar shop.model p1044 --top 5
    """
    check_files([model_path, user_options["items"]])
    catalog, _ = _load_catalog(model_path, user_options)
    batches = [*catalog.find_similar_items(keys, user_options["top"])]
    _write_results("-", [catalog.key_column_name], catalog, batches)


def _load_catalog(model_path: str, user_options: dict[str, Any]) -> tuple["Catalog", TableOptions]:
    """Return the catalog of `--items` or of the model, and the options for reading tables."""
    item_column, table_options = user_options.pop("item"), options.pop_table_options(user_options)

    from ffmcli.api.functions import load

    items = Data.from_optional(user_options["items"], table_options)
    return load(model_path, state=False).get_catalog(items, item_column), table_options


def _write_results(
    output_path: str, key_names: list[str], catalog: "Catalog", batches: Iterable["ResultBatch"]
) -> None:
    from ffmcli.formats.results import open_results
    from ffmcli.ranking.recommend import build_result_header

    titles, is_typed = build_result_header(*key_names), get_file_format(output_path) == "parquet"
    with open_results(output_path, titles[:2], titles[2:]) as writer:
        for batch in batches:
            writer.write_batch(
                catalog.get_key_columns(batch, is_typed), [batch.ranks, batch.scores]
            )
