"""The search for crosses and settings."""

import subprocess
import sys
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from logs import compute_base_rate_logloss, compute_model_logloss

import ffmcli
from ffmcli.search import sample_trials
from ffmcli.search.candidates import rank_columns

pytestmark = pytest.mark.slow


def generate_clicks(seed, rows=8000, pairs=0.0, triple=0.0, values=6):
    """Return clicks that depend on all column pairs, and on the first three columns jointly."""
    random = np.random.default_rng(seed)
    cells, logits = random.integers(values, size=(6, rows)), np.zeros(rows)
    for first, second in combinations(cells, 2):
        left, right = random.normal(size=(2, values, 2))
        logits += pairs * (left[first] * right[second]).sum(axis=1)
    signs = random.choice([-1, 1], (values,) * 3)
    logits += triple * signs[cells[0], cells[1], cells[2]]
    table = pd.DataFrame(cells.T, columns=list("abcdef")).astype(str).radd("v")
    return table.assign(click=(random.random(rows) < 1 / (1 + np.exp(-logits))).astype(int))


def list_crosses(model):
    return [name for name in model.field_names if "+" in name]


def test_three_way_interaction_adds_cross_and_reports_gain(caplog):
    caplog.set_level("INFO", "ffmcli")
    table = generate_clicks(0, 12_000, pairs=0.1, triple=2)
    searched, baseline = (
        ffmcli.train(table[:10_000], label="click", crosses=is_enabled)
        for is_enabled in (True, False)
    )
    assert list_crosses(searched)[0] in ("a+b", "a+c", "b+c")
    assert (
        f"Adding the cross {list_crosses(searched)[0]}: it took a trial's valid logloss"
        in caplog.text
    )
    assert not list_crosses(baseline)
    assert compute_model_logloss(searched, table[10_000:]) < 0.8 * compute_model_logloss(
        baseline, table[10_000:]
    )


@pytest.mark.parametrize("pairs", [0, 0.3])
def test_noise_and_pairwise_effects_add_no_cross(pairs):
    models = (ffmcli.train(generate_clicks(seed, pairs=pairs), label="click") for seed in range(10))
    assert sum(bool(list_crosses(model)) for model in models) <= 1


def test_search_result_does_not_depend_on_thread_count():
    table = generate_clicks(1, pairs=0.2, triple=1)
    single_threaded, multi_threaded = (
        ffmcli.train(table, label="click", threads=count) for count in (1, 3)
    )
    assert list_crosses(single_threaded) == list_crosses(multi_threaded) != []
    assert (
        single_threaded.trained.record.saved_settings
        == multi_threaded.trained.record.saved_settings
    )


@pytest.mark.parametrize(
    "options", [{"model": "fm"}, {"epochs": 3}, {"early_stop": False}, {"crosses": False}]
)
def test_options_that_disable_cross_search(options):
    assert not list_crosses(ffmcli.train(generate_clicks(0, triple=2), label="click", **options))


def test_user_settings_and_crosses_are_kept():
    model = ffmcli.train(
        generate_clicks(0, triple=2), label="click", cross="e,f", factors=6, l2=1e-4
    )
    assert list_crosses(model)[0] == "e+f" and len(list_crosses(model)) > 1
    assert (model.trained.spec.factors, model.trained.record.settings.l2) == (6, 1e-4)


def test_search_supports_regression_and_row_weights():
    table = generate_clicks(2, triple=3).assign(
        click=lambda rows: 100 + 7.5 * rows["click"], w=np.arange(8000) % 3
    )
    assert list_crosses(ffmcli.train(table, label="click", task="regression", weight="w"))


def test_retraining_keeps_found_crosses():
    table = generate_clicks(0, triple=2)
    model = ffmcli.train(table[:6000], label="click", valid=table[6000:], retrain=True)
    assert list_crosses(model) and model.trained.record.row_count == 8000


def test_piped_input_is_reread_for_crosses(tmp_path):
    table = generate_clicks(0, triple=2)
    table[6000:].to_csv(tmp_path / "valid.csv", index=False)
    command = [sys.executable, "-m", "ffmcli", "train", "-", "m", "--label=click", "-pvalid.csv"]
    subprocess.run(
        command, input=table[:6000].to_csv(index=False).encode(), cwd=tmp_path, check=True
    )
    assert compute_model_logloss(
        ffmcli.load(tmp_path / "m"), table[6000:]
    ) < 0.8 * compute_base_rate_logloss(table)


def test_search_runs_on_cluster(tmp_path, address):
    table = generate_clicks(0, 20_000, triple=2)
    table[:18_000].to_csv(tmp_path / "t.csv", index=False)
    model = ffmcli.train(tmp_path / "t.csv", label="click", cluster=address)
    assert list_crosses(model)
    assert compute_model_logloss(model, table[18_000:]) < 0.8 * compute_base_rate_logloss(table)


def test_trials_use_bounded_sample(monkeypatch):
    monkeypatch.setattr(sample_trials, "_MAX_TRAIN_ROWS", 3000)
    sizes, initialize = [], sample_trials.SampleTrials.__init__

    def record_sample_sizes(self, *arguments):
        initialize(self, *arguments)
        sizes.append((len(self.train.labels), len(self.valid.labels)))

    monkeypatch.setattr(sample_trials.SampleTrials, "__init__", record_sample_sizes)
    assert list_crosses(ffmcli.train(generate_clicks(0, 60_000, triple=2), label="click"))
    assert sizes[0] == pytest.approx((2700, 1500), rel=0.15)


def test_pair_score_matches_formula():
    random = np.random.default_rng(0)
    first, second = np.tile([0, 0, 1, 1], 500), np.tile([0, 1, 0, 1], 500)
    labels = np.where(np.arange(2000) < 400, 1 - (first ^ second), first ^ second).astype(float)
    columns = np.array([first, second], np.uint64) + random.integers(2**60, dtype=np.uint64)
    # Each of four cells has 500 residuals of ±0.5 that add up to ±150, and a curvature of 125.
    gain = 4 * 0.5 * (150**2 - 125) / (125 + 10)
    assert rank_columns(columns, labels, np.ones(2000), "binary", 2).pairs == {
        (0, 1): pytest.approx(gain)
    }


def test_high_rank_interaction_selects_more_factors():
    random = np.random.default_rng(0)
    users, items = random.integers(60, size=(2, 60_000))
    logits = 2 * random.normal(size=(60, 60))[users, items]
    clicks = (random.random(60_000) < 1 / (1 + np.exp(-logits))).astype(int)
    table = pd.DataFrame({"user_id": users, "item_id": items, "click": clicks})
    assert ffmcli.train(table, label="click", crosses=False).trained.spec.factors == 32


def test_repeated_contexts_produce_cross_of_many_columns():
    random = np.random.default_rng(0)
    cells = random.integers(2, size=(9000, 8))
    contexts = 2 * random.normal(size=256)[cells @ 2 ** np.arange(8)] + 2 * (
        cells[:, 0] ^ cells[:, 1]
    )
    table = pd.DataFrame(cells, columns=list("abcdefgh")).astype(str).radd("v")
    table["click"] = (random.random(9000) < 1 / (1 + np.exp(-contexts))).astype(int)
    assert "a+b+c+d+e+f+g+h" in list_crosses(ffmcli.train(table, label="click"))
