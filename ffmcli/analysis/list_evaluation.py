"""Evaluation of implicit-feedback models by ranking their whole catalog for later rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ffmcli.analysis.comparison import run_paired_test
from ffmcli.config.messages import format_setting, log_info
from ffmcli.config.settings import RANKING, parse_metric_cutoff
from ffmcli.data.inputs import Data
from ffmcli.errors import DataError, UsageError
from ffmcli.ranking.queries import Queries
from ffmcli.ranking.recommend import Catalog, resolve_user_column
from ffmcli.tables.sources import open_data_table


def evaluate_lists(
    catalogs: Mapping[str, Catalog],
    data: Data,
    seen: Data | None,
    group: str | None,
    metrics: Sequence[str],
    threads: int | None,
) -> dict[str, Any]:
    """Return the evaluation report as JSON values.

    With several models, each group is a user, so that their results can be paired.
    """
    if not all(map(parse_metric_cutoff, metrics)):
        raise UsageError(
            f"a model of positives takes a {format_setting('metrics')} such as ndcg@10"
        )
    if len(catalogs) > 1:
        group = resolve_user_column(next(iter(catalogs.values())).schema, group)
    if seen is None:
        log_info(
            f"The lists may hold items that a user already has; {format_setting('seen')} leaves "
            "them out."
        )
    table, k, by_model = open_data_table(data), max(map(parse_metric_cutoff, metrics)), {}
    table.allow_rereading()
    for name, catalog in catalogs.items():
        user_column = resolve_user_column(catalog.schema, group)
        batches = [*catalog.iter_positives(table, user_column, is_by_user=group is not None)]
        if not batches:
            raise DataError(f"{table.name}: there are no rows to evaluate")
        queries = Queries.from_batches(batches)
        seen_items = catalog.read_seen_items(seen, user_column)
        ranked_rows = queries.score_rankings(catalog.items, seen_items, k, threads).rank_groups()
        by_model[name] = {metric: ranked_rows.compute_group_metrics(metric) for metric in metrics}
    items = np.concatenate([batch.items for batch in batches])
    if unknown_count := np.count_nonzero(items >= len(catalog.items)):
        log_info(f"{table.name}: {unknown_count:,} rows have an unknown item, and count as missed.")

    reports = {
        name: {"model": name}
        | {metric: float(values.mean()) for metric, values in group_metrics.items()}
        for name, group_metrics in by_model.items()
    }
    best = max(reports, key=lambda name: by_model[name][metrics[0]].mean())
    for name in reports.keys() - {best}:
        differences = by_model[best][metrics[0]] - by_model[name][metrics[0]]
        reports[name] |= run_paired_test(differences, len(reports))
    sizes = {"rows": len(items), "groups": len(queries.users), "items": len(catalog.items)}
    return {"task": RANKING, **sizes, "best": best, "models": [*reports.values()]}
