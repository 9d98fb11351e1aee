"""Files written by a release must load in every later one. Only add to tests/released."""

import pickle

import numpy as np
import pytest
from conftest import GOLDEN_DIRECTORY, ROOT

import ffmcli

RELEASED = ROOT / "tests" / "released"


def get_data_path(model_path):
    if model_path.name.startswith("table"):
        return model_path.with_name("table.csv")
    sibling_path = model_path.with_suffix(".ffm")
    return sibling_path if sibling_path.exists() else GOLDEN_DIRECTORY / "test.ffm"


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*/*.model")), ids=lambda path: path.stem)
def test_released_model_predicts_same_values_and_resumes(path):
    model, data = ffmcli.load(path), get_data_path(path)
    assert model.predict(data) == pytest.approx(np.loadtxt(path.with_suffix(".out")), abs=1e-5)
    resumed = ffmcli.train(data, init_model=model, epochs=1)
    assert resumed.trained.record.epochs == model.trained.record.epochs + 1


@pytest.mark.parametrize(
    "path", sorted(RELEASED.glob("*/*.schema.json")), ids=lambda path: path.name
)
def test_released_schema_produces_same_ids(run, path):
    converted = run("convert", path.with_name("table.csv"), "--schema", path).out
    assert converted == path.with_suffix("").with_suffix(".ffm").read_text()


def test_features_pickled_by_0_2_0_resume_training():
    path = RELEASED / "0.2.0" / "table-crosses.model"
    model = ffmcli.load(path)
    state = vars(model.trained.features)
    state["absences"] = state.pop("idle_days")
    restored = pickle.loads(pickle.dumps(model))
    updated = ffmcli.train(get_data_path(path), init_model=restored)
    assert updated.trained.record.row_count == 2 * model.trained.record.row_count
