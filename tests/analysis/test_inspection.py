import itertools
import json

import numpy as np
import pytest
from conftest import GOLDEN_DIRECTORY, SAMPLE_DIRECTORY

import ffmcli
from ffmcli.analysis.effects import find_top_indices
from ffmcli.analysis.inspection import inspect_model

TRUE_CROSSES = {
    (0, 1, 3, 2): 2.5,
    (2, 4, 5, 0): -2.5,
    (1, 7, 4, 7): 2.5,
}  # field, value, field, value


def write_rows(path, labels, values, template="{0}:{1}:1"):
    rows = (
        " ".join(template.format(field, 100 * field + value) for field, value in enumerate(row))
        for row in values
    )
    path.write_text("".join(f"{label:g} {row}\n" for label, row in zip(labels, rows, strict=True)))
    return path


@pytest.fixture(scope="module")
def cross_data_path(tmp_path_factory):
    """Return the path of data with three crosses, and main effects that are stronger."""
    random = np.random.default_rng(1)
    values = random.integers(0, 8, (30_000, 7))
    scores = random.normal(0, 0.5, (7, 8))[np.arange(7), values].sum(axis=1)
    for (field, first_value, other_field, second_value), effect in TRUE_CROSSES.items():
        scores += (
            effect * (values[:, field] == first_value) * (values[:, other_field] == second_value)
        )
    labels = random.random(len(scores)) < 1 / (1 + np.exp(-scores))
    return write_rows(tmp_path_factory.mktemp("planted") / "rows.ffm", labels, values)


@pytest.fixture(scope="module")
def factorial_data(tmp_path_factory):
    """Return every combination of three skewed fields, which are therefore exactly independent."""
    values = np.array(list(itertools.product([0, 0, 0, 1, 2], [0, 1, 1, 2, 3, 3], [0, 1, 1, 1])))
    labels = np.random.default_rng(2).normal(0, 1, (3, 4))[np.arange(3), values].prod(axis=1)
    return write_rows(tmp_path_factory.mktemp("grid") / "rows.ffm", 10 * labels, values), values


def run_inspect(run, *arguments):
    return json.loads(run("inspect", *arguments, "--json").out)


def index_by_name(items, key):
    return {str(item[key]): [item["strength"], item.get("effect", 0)] for item in items}


@pytest.mark.parametrize("model_type", ["ffm", "fm", "fwfm", "poly2", "plm"])
def test_true_field_pairs_and_crosses_rank_first(run, cross_data_path, model_type):
    run("train", cross_data_path, "m", "--model", model_type, "-t", 6, "-s", 1)
    report = run_inspect(run, "m", "--top", 3)
    pairs = {tuple(pair["fields"]) for pair in report["top_field_pairs"]}
    assert pairs == {
        (f"field {field}", f"field {other_field}") for field, _, other_field, _ in TRUE_CROSSES
    }
    assert {tuple(cross["features"]): cross["effect"] > 0 for cross in report["top_crosses"]} == {
        (
            f"{field}:{100 * field + first_value}",
            f"{other_field}:{100 * other_field + second_value}",
        ): effect > 0
        for (field, first_value, other_field, second_value), effect in TRUE_CROSSES.items()
    }


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("model_type", ["ffm", "fm", "fwfm", "poly2", "lr"])
@pytest.mark.slow
def test_effects_match_anova_of_predictions(factorial_data, model_type, normalize, tmp_path):
    path, values, absent = tmp_path / "rows", factorial_data[1], "none" if normalize else "1:103"
    # field 1 is missing in some rows
    path.write_text(factorial_data[0].read_text().replace(f" {absent}:1", ""))
    model = ffmcli.train(path, model=model_type, task="regression", epochs=9, normalize=normalize)
    scores = model.predict(path, raw=True)
    report = inspect_model(model.trained, 100).report

    def compute_conditional_means(*fields):
        same = (values[:, None, fields] == values[None, :, fields]).all(axis=2)
        return same @ scores / same.sum(axis=1) - scores.mean(), same.mean(axis=1)

    features, pairs, crosses = {}, {}, {}
    for field in range(3):
        for value, effect, frequency in zip(
            values[:, field], *compute_conditional_means(field), strict=True
        ):
            features[f"{field}:{100 * field + value}"] = [abs(effect) * frequency**0.5, effect]
    for field, other_field in itertools.combinations(range(3), 2) if model_type != "lr" else ():
        effects, frequencies = compute_conditional_means(field, other_field)
        effects -= compute_conditional_means(field)[0] + compute_conditional_means(other_field)[0]
        pairs[str([f"field {field}", f"field {other_field}"])] = [effects.std(), 0]
        for row, effect, frequency in zip(values, effects, frequencies, strict=True):
            names = [f"{index}:{100 * index + row[index]}" for index in (field, other_field)]
            crosses[str(names)] = [abs(effect) * frequency**0.5, effect]
    for actual, expected in (
        (index_by_name(report["top_features"], "feature"), features),
        (index_by_name(report["top_field_pairs"], "fields"), pairs),
    ):
        assert actual == {
            name: pytest.approx(metrics, abs=1e-4)
            for name, metrics in expected.items()
            if absent not in name
        }
    actual = index_by_name(report["top_crosses"], "features")
    for field, other_field in itertools.combinations(range(3), 2) if model_type != "lr" else ():
        pair_crosses = {
            name: metrics
            for name, metrics in crosses.items()
            if f"'{field}:" in name and f"'{other_field}:" in name and absent not in name
        }
        strongest = max(pair_crosses, key=pair_crosses.get)
        assert actual[strongest] == pytest.approx(pair_crosses[strongest], abs=1e-4)


def test_cross_is_not_mirrored_onto_other_values_of_its_fields(factorial_data, tmp_path):
    values = factorial_data[1]
    path = write_rows(tmp_path / "rows", np.arange(len(values)) % 2, values)
    model = ffmcli.train(path, epochs=1, factors=1, normalize=False)
    trained = model.trained
    latent = np.zeros_like(trained.read_tensor("latent"))
    for field, first_value, other_field, second_value, size in (0, 1, 1, 3, 3.0), (1, 2, 2, 0, 0.1):
        (
            latent[model.ids == 100 * field + first_value, other_field],
            latent[model.ids == 100 * other_field + second_value, field],
        ) = size, 1
    trained.layout.tensors["latent"].write_rows(trained.weights, latent)
    crosses = inspect_model(trained, 10).report["top_crosses"]
    assert [cross["features"] for cross in crosses] == [["0:1", "1:103"], ["1:102", "2:200"]]


def test_rare_value_with_large_effect_does_not_rank_first(run, cross_data_path, tmp_path):
    (tmp_path / "rows").write_text(cross_data_path.read_text() + "1 0:99:1 1:100:1\n" * 2)
    model = ffmcli.train("rows", epochs=2)
    trained, row = model.trained, np.flatnonzero(model.ids == 99)
    trained.layout.tensors["linear"].write_rows(trained.weights, np.array([20.0]), row)
    model.save("m")
    features = run_inspect(run, "m", "--top", 100)["top_features"]
    assert max(features, key=lambda feature: abs(feature["effect"]))["feature"] == "0:99"
    assert "0:99" not in [feature["feature"] for feature in features[:10]]


@pytest.mark.parametrize("model_type", ["fm", "poly2"])
def test_model_without_fields_has_crosses(run, tmp_path, model_type):
    random = np.random.default_rng(3)
    is_present = random.random((20_000, 12)) < 0.3
    labels = random.random(len(is_present)) < np.where(
        is_present[:, 2] & is_present[:, 9], 0.9, 0.3
    )
    rows = (" ".join(f"{feature_id}:1" for feature_id in np.flatnonzero(row)) for row in is_present)
    (tmp_path / "rows").write_text("".join(map("{:d} {}\n".format, labels.tolist(), rows)))
    run("train", "rows", "m", "--model", model_type, "-t", 4)
    report = run_inspect(run, "m")
    assert sorted(report["top_crosses"][0]["features"]) == ["2", "9"]
    assert (report["fields"], report["top_field_pairs"]) == (None, [])


@pytest.mark.parametrize("is_table", [True, False])
def test_dense_numeric_feature_is_not_treated_as_constant(run, tmp_path, is_table):
    random = np.random.default_rng(4)
    numbers, noise = random.random(5000), random.integers(1, 4, 5000)
    labels = (random.random(5000) < numbers).astype(int)
    header, template = ("y,x,c\n", "{},{},v{}\n") if is_table else ("", "{} 0:0:{} 1:{}:1\n")
    (tmp_path / "rows").write_text(header + "".join(map(template.format, labels, numbers, noise)))
    run("train", "rows", "m", "-t", 3, *["--label", "y", "--numeric", "x"] * is_table)
    report = run_inspect(run, "m")
    assert report["top_features"][0]["feature"] == ("x=(number)" if is_table else "0:0")
    assert report["top_features"][0]["effect"] > 0
    assert any("spread" in note for note in report["assumptions"])


def test_xlearn_model_gets_fields_and_counts_from_data(run, cross_data_path):
    run("train", cross_data_path, "m", "-t", 6, "-s", 1)
    run("export", "m", "exported", "--format", "xlearn")
    output_without_data = run("inspect", "exported").out
    assert (
        "unweighted" in output_without_data
        and "--data" in output_without_data
        and "Strongest feature pairs" not in output_without_data
    )
    native_report = run_inspect(run, "m")
    xlearn_report = run_inspect(run, "exported", "--data", cross_data_path)
    for section, key in ("top_crosses", "features"), ("top_features", "feature"):
        expected = {
            name: pytest.approx(metrics, rel=1e-3)
            for name, metrics in index_by_name(native_report[section], key).items()
        }
        assert index_by_name(xlearn_report[section], key) == expected


def test_schema_supplies_feature_names_and_fields_of_xlearn_model(run):
    run("convert", SAMPLE_DIRECTORY / "train.csv", "rows", "--label", "late")
    run("train", "rows", "m", "-t", 2)
    run("export", "m", "exported", "--format", "xlearn")
    for model in "m", "exported":
        report = run_inspect(run, model, "--schema", "late.schema.json")
        assert "hour" in report["top_field_pairs"][0]["fields"]
        assert any(feature["feature"].startswith("hour=") for feature in report["top_features"])
    run("convert", SAMPLE_DIRECTORY / "test.csv", "other", "--label", "late", "--refit")
    assert "model's ids" in run("inspect", "m", "--schema", "late.schema.json", code=1).err


@pytest.mark.parametrize("name", ["libffm_k4.model", "xl_fm.model", "xl_linear.txt"])
def test_inspect_reads_libffm_and_xlearn_files(run, name):
    assert "unweighted" in run("inspect", GOLDEN_DIRECTORY / name).out
    assert run_inspect(run, GOLDEN_DIRECTORY / name, "--data", GOLDEN_DIRECTORY / "train.ffm")[
        "top_features"
    ][0]["count"]


def test_text_report_shows_training_and_escapes_names(run, tmp_path):
    (tmp_path / "t.csv").write_text("y,c,d\n" + "1,a\x1b[2Jb,x\n0,東京,x\n0,東京,y\n" * 50)
    run("train", "t.csv", "m", "--label", "y", "-p", "t.csv", "-t", 30, "-r", 0.125)
    out = run("inspect", "m").out
    assert "FFM (k = " in out and "lr 0.125" in out and out.count("(kept)") == 1
    assert "c=東京" in out and r"c=a\x1b[2" in out and "\x1b" not in out


def test_find_top_indices_is_stable_and_drops_zeros():
    assert find_top_indices(np.array([1.0, 0, 3, 1, 1]), 3).tolist() == [2, 0, 3]
    assert find_top_indices(np.array([0.0, 2, 0]), 2).tolist() == [1]
