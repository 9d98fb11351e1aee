import itertools
import math

import numpy as np
import pandas as pd
import pytest
from conftest import GOLDEN_DIRECTORY
from serving_helpers import (
    MODEL_CASES,
    format_rows_as_csv,
    get_serving_model,
    make_edge_case_rows,
    make_serving_rows,
    parse_csv_rows,
)

import ffmcli
from ffmcli.analysis.contributions import create_contributions
from ffmcli.data.inputs import Data
from ffmcli.scoring.field_sums import FieldSorter
from ffmcli.tables.sources import open_source


def generate_data(row_count=6000):
    """Return data in which a has a main effect, b and c only interact, and d has no effect."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {name: random.choice([*"xyz"], row_count, p=[0.6, 0.3, 0.1]) for name in "abcd"}
    )
    logits = 1.0 * (frame.a == "x") + 3.0 * (frame.b == frame.c) - 2
    return frame, random.random(row_count) < 1 / (1 + np.exp(-logits))


def compute_shapley_values(model, frame, row):
    """Compute Shapley values by their definition, drawing the other columns independently."""
    frequencies = {name: column.value_counts(normalize=True) for name, column in frame.items()}
    grid = pd.DataFrame(itertools.product("xyz", repeat=4), columns=frame.columns)
    probabilities = np.prod([grid[name].map(frequencies[name]) for name in frame], axis=0)

    def compute_coalition_value(known):
        return probabilities @ model.predict(
            grid.assign(**{column: row[column] for column in known}), raw=True
        )

    values = {"base": compute_coalition_value(())} | dict.fromkeys(frame, 0.0)
    for name, size in itertools.product(frame, range(4)):
        for others in itertools.combinations(frame.columns.drop(name), size):
            values[name] += (
                (compute_coalition_value((*others, name)) - compute_coalition_value(others))
                / 4
                / math.comb(3, size)
            )
    return values


@pytest.mark.parametrize("model_type", ["ffm", "fm", "fwfm", "poly2", "lr"])
def test_contributions_are_shapley_values(model_type):
    frame, labels = generate_data()
    model = ffmcli.train(frame, labels, model=model_type, epochs=3)
    for row in frame.drop_duplicates()[:3].to_dict("records"):
        actual = {name: contributions[0] for name, contributions in model.explain(row).items()}
        assert actual == pytest.approx(compute_shapley_values(model, frame, row), abs=1e-5)
    assert model.importance() == pytest.approx(model.importance(frame), abs=0.03)


@pytest.mark.parametrize("options", [{"model": "plm"}, {"trees": 5}, {"cross": ["b,c"]}])
def test_approximate_contributions_rank_informative_columns_first(options):
    frame, labels = generate_data()
    importances = ffmcli.train(frame, labels, epochs=5, **options).importance(frame)
    assert [*importances][2:] == ["a", "d"]
    assert importances["d"] < importances["a"] / 2


@pytest.mark.parametrize("case", MODEL_CASES)
@pytest.mark.slow
def test_contributions_sum_to_raw_score(case):
    model, rows = get_serving_model(case), make_edge_case_rows()
    contributions = model.explain(rows)
    assert [*contributions] == ["base", *model.trained.schema.input_columns]
    assert np.ptp(contributions["base"]) == 0
    assert sum(contributions.values()) == pytest.approx(model.predict(rows, raw=True), abs=1e-6)


def compute_residuals(model, data):
    """Return each row's absolute residual before it is distributed over the columns."""
    trained, contributions = model.trained, create_contributions(model.trained)
    chunk = next(open_source(Data(data), trained.schema).iter_jobs())()
    by_field = contributions.compute_contributions(
        FieldSorter(trained).pack_rows(chunk.entries), len(chunk)
    )
    return np.abs(
        by_field.sum(axis=1)
        + contributions.base
        + trained.bias
        - trained.compute_kernel_scores(chunk)[0]
    )


@pytest.mark.parametrize("case", MODEL_CASES)
def test_residual_is_only_numerical_error(case):
    is_integrated = MODEL_CASES[case].get("model") == "plm"
    assert compute_residuals(get_serving_model(case), make_edge_case_rows()).max() < (
        1e-3 if is_integrated else 1e-5
    )


@pytest.mark.parametrize("name", ["libffm_k6.model", "xl_ffm.model"])
def test_sparse_rows_have_contribution_per_field(name):
    model, rows = ffmcli.load(GOLDEN_DIRECTORY / name), GOLDEN_DIRECTORY / "test.ffm"
    contributions = model.explain(rows)
    assert [*contributions][:3] == ["base", "field 0", "field 1"]
    assert sum(contributions.values()) == pytest.approx(model.predict(rows, raw=True), abs=1e-6)
    assert np.median(compute_residuals(model, rows)) < 1e-6
    with pytest.raises(ffmcli.FfmError, match="no counts"):
        model.importance()


def test_explain_command_writes_one_line_per_row(run, tmp_path):
    model, rows = get_serving_model("ffm"), make_serving_rows(50)
    model.save("model")
    (tmp_path / "rows.csv").write_text(format_rows_as_csv(rows) + "broken\n", "utf-8")
    for _ in range(2):  # the second run overwrites the output of the first
        run("explain", "rows.csv", "model", "out.csv", "--skip-bad-rows", "--id", "click")
    *lines, skipped = parse_csv_rows((tmp_path / "out.csv").read_text())
    assert [line.pop("click") for line in lines] == [row["click"] for row in rows]
    sums = [sum(map(float, line.values())) for line in lines]
    assert sums == pytest.approx(model.predict(rows, raw=True), abs=1e-6)
    assert set(skipped.values()) == {"", "nan"}
    assert (
        "had none"
        in run(
            "explain", GOLDEN_DIRECTORY / "test.svm", GOLDEN_DIRECTORY / "xl_fm.model", code=2
        ).err
    )
