"""A gradient-boosting baseline: `boosters.py lightgbm|catboost TRAIN TEST OUT [VALID]`.

Each library uses its default settings, its native categorical features and early stopping. Without
VALID, the last 15% of the rows select the tree count, and the model is then refitted on all rows.
"""

import sys
from typing import Any

import pandas as pd

MAX_LIGHTGBM_TREES, EARLY_STOPPING_ROUNDS = 600, 50


def read_tables(paths: list[str]) -> list[pd.DataFrame]:
    """Read CSV files with ids as categories, and replace timestamps with weekday and hour."""
    table = pd.concat(map(pd.read_csv, paths), keys=range(len(paths)))
    if "weekday" not in table:
        for name in table.columns.intersection(["date", "time"]):
            times = pd.to_datetime(table.pop(name)).dt
            table["weekday"] = times.weekday
            table["hour"] = table.get("hour", times.hour)
    for name, column in table.items():
        if name.endswith("_id") or name == "flight" or not pd.api.types.is_numeric_dtype(column):
            table[name] = column.astype(object).fillna("").astype(str).astype("category")
    return [table.loc[index] for index in range(len(paths))]


def fit_lightgbm(
    train: pd.DataFrame, valid: pd.DataFrame | None, tree_count: int | None, _: int
) -> Any:
    from lightgbm import LGBMClassifier, early_stopping

    model = LGBMClassifier(n_estimators=tree_count or MAX_LIGHTGBM_TREES, verbosity=-1)
    if valid is None:
        return model.fit(*split_features_and_label(train)), tree_count
    model.fit(
        *split_features_and_label(train),
        eval_set=[split_features_and_label(valid)],
        callbacks=[early_stopping(EARLY_STOPPING_ROUNDS)],
    )
    return model, model.best_iteration_


def fit_catboost(
    train: pd.DataFrame, valid: pd.DataFrame | None, tree_count: int | None, row_count: int
) -> Any:
    """Return the model and its tree count.

    From 150,000 rows on, use fewer iterations and a higher learning rate, because the defaults
    would take many minutes.
    """
    from catboost import CatBoostClassifier

    settings: dict[str, Any] = {"cat_features": list(train.select_dtypes("category"))}
    if row_count >= 150_000:
        settings |= {"learning_rate": 0.25, "iterations": 400 if row_count < 500_000 else 150}
    settings |= {"iterations": tree_count} if tree_count else {}
    model = CatBoostClassifier(**settings, verbose=False, allow_writing_files=False)
    if valid is None:
        return model.fit(*split_features_and_label(train)), tree_count
    model.fit(
        *split_features_and_label(train),
        eval_set=split_features_and_label(valid),
        early_stopping_rounds=EARLY_STOPPING_ROUNDS,
    )
    return model, model.tree_count_


def split_features_and_label(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
    return table.drop(columns="label"), table["label"]


def main(library: str, train_path: str, test_path: str, output_path: str, *valid_path: str) -> None:
    fit = {"lightgbm": fit_lightgbm, "catboost": fit_catboost}[library]
    train, test, *valid = read_tables([train_path, test_path, *valid_path])
    row_count, split_index = len(train), len(train) * 85 // 100
    if valid:
        model, _ = fit(train, valid[0], None, row_count)
    else:
        model, _ = fit(
            train,
            None,
            fit(train[:split_index], train[split_index:], None, row_count)[1],
            row_count,
        )
    model.predict_proba(split_features_and_label(test)[0])[:, 1].tofile(output_path, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
