"""Blends of several models in one ordinary model."""

import numpy as np
import pytest
from conftest import GOLDEN_DIRECTORY
from logs import make_click_log

import ffmcli
from ffmcli.errors import UsageError
from ffmcli.losses.metrics import ScoredRows
from ffmcli.search.blend import choose_blend_weights

MEMBERS = [{"factors": 3, "lr": 0.1}, {"factors": 6, "l2": 0.001}]
BLEND = [{"share": weight} | member for weight, member in zip((3, 1), MEMBERS, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["ffm", "fm"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"valid": make_click_log(3, first_day=12)},
        {"valid": make_click_log(3, first_day=12), "retrain": True},
        {"task": "regression"},
    ],
)
def test_blend_is_ordinary_model_with_weighted_mean_score(tmp_path, model_type, options):
    table, future = make_click_log(12, flip_day=11), make_click_log(1, first_day=5, seed=1)
    options = options | {"label": "click", "model": model_type, "crosses": False, "half_life": 0}
    ffmcli.train(table, blend=BLEND, **options).save(tmp_path / "m")
    blend = ffmcli.load(tmp_path / "m")
    scores = [
        ffmcli.train(table, **member, **options).predict(future, raw=True) for member in MEMBERS
    ]
    assert blend.trained.spec.factors == 9
    assert blend.predict(future, raw=True) == pytest.approx(np.dot([0.75, 0.25], scores), abs=1e-5)
    updated = ffmcli.train(make_click_log(1, 20, first_day=16), init_model=blend)
    assert np.abs(updated.predict(future) - blend.predict(future)).mean() < 0.05


@pytest.mark.parametrize(
    "options",
    [
        {"blend": [{"factors": 4}]},
        {"blend": [{"share": 1, "seed": 1}]},
        {"blend": [{"share": 1, "lr": -1}]},
        {"blend": BLEND, "model": "plm"},
        {"blend": BLEND, "checkpoint": "c"},
    ],
)
def test_invalid_blend_is_rejected(options):
    with pytest.raises(UsageError):
        ffmcli.train(GOLDEN_DIRECTORY / "train.ffm", **options)


def test_blend_weights_favor_members_whose_errors_cancel():
    labels, errors = np.zeros(3), np.array([[1, 0, 0], [-2, 0, 0], [1, 3, 0]], float)
    member_rows = [ScoredRows("regression", error, labels, np.ones(3)) for error in errors]
    counts, blended_rows = choose_blend_weights(
        member_rows, lambda _: True, lambda rows: rows.compute_metrics(["rmse"])["rmse"]
    )
    assert counts == {0: 2, 1: 1}
    assert not blended_rows.scores.any()


@pytest.mark.parametrize(
    ("model_types", "expected_type"),
    [("fwfm lr fm ffm", "ffm"), ("fwfm fm", "ffm"), ("lr fm", "fm"), ("lr lr", "lr")],
)
def test_blend_has_most_general_model_type(tmp_path, model_types, expected_type):
    table, future, model_types = (
        make_click_log(12),
        make_click_log(2, first_day=11, seed=1, turnover=1),
        model_types.split(),
    )
    options = {"label": "click", "epochs": 3}
    blend = [{"share": 1, "model": name} for name in model_types]
    ffmcli.train(table, blend=blend, **options).save(tmp_path / "m")
    model = ffmcli.load(tmp_path / "m")
    scores = [
        ffmcli.train(table, model=name, **options).predict(future, raw=True) for name in model_types
    ]
    assert model.trained.spec.model_type == expected_type
    assert model.predict(future, raw=True) == pytest.approx(np.mean(scores, axis=0), abs=1e-5)
    assert (
        ffmcli.train(make_click_log(1, first_day=12), init_model=model).trained.record.row_count
        == 3900
    )


def test_field_weights_with_multivalued_field_are_rejected():
    table = make_click_log(3).assign(tags=lambda rows: rows["site"] + "|" + rows["item"])
    with pytest.raises(UsageError, match="each field once"):
        ffmcli.train(table, label="click", multi="tags", model="fwfm", blend=BLEND)
