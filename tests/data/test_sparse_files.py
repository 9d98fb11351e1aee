"""Tests of valid and invalid variants of sparse input files."""

import numpy as np
import oracle
import pytest
from conftest import INPUTS_DIRECTORY
from sklearn.metrics import roc_auc_score
from synthetic import make_one_hot_rows, write_rows

import ffmcli

BASE, TEST = INPUTS_DIRECTORY / "base.train.ffm", INPUTS_DIRECTORY / "base.test.ffm"


@pytest.fixture
def predictions(run):
    def train_and_predict(data, *options, test=TEST):
        run("train", INPUTS_DIRECTORY / data, "m", *options)
        return np.loadtxt(run("predict", INPUTS_DIRECTORY / test, "m").out.split())

    return train_and_predict


@pytest.mark.parametrize(
    "name",
    [
        *("crlf", "bom", "trailing_space", "tabs", "commas", "blank_middle", "blank_end"),
        *("label_float", "label_true_false", "sci", "long_line", "base.train.ffm.gz"),
    ],
)
def test_equivalent_syntax_gives_same_predictions(predictions, name):
    reference = INPUTS_DIRECTORY / f"{name}.ref.ffm"
    expected = predictions(reference if reference.exists() else BASE)
    assert np.array_equal(predictions(name if "." in name else f"{name}.ffm"), expected)


def test_libsvm_rows_train_an_fm(run, predictions):
    assert np.array_equal(predictions("libsvm.ffm"), predictions(BASE, "--model", "fm"))
    assert "--model fm" in run("train", INPUTS_DIRECTORY / "libsvm.ffm").err
    assert (
        "FFM needs fields"
        in run("train", INPUTS_DIRECTORY / "libsvm.ffm", "--model", "ffm", code=2).err
    )
    run("train", BASE, "ffm")
    assert "libsvm rows" in run("predict", INPUTS_DIRECTORY / "libsvm.ffm", "ffm", code=1).err


@pytest.mark.parametrize(
    ("name", "test"), [("id_hash64", "id_hash64.test.ffm"), ("id_int32_max", TEST)]
)
def test_model_size_depends_on_distinct_id_count(tmp_path, predictions, name, test):
    assert predictions(f"{name}.ffm", test=test).std() > 0.1
    assert (tmp_path / "m").stat().st_size < 16_000


@pytest.mark.parametrize("name", ["row_no_features", "row_all_zero", "multi_valued"])
def test_edge_case_rows_match_oracle(predictions, name):
    actual, model = predictions(f"{name}.ffm", test=f"{name}.ffm"), ffmcli.load("m")
    lines = (INPUTS_DIRECTORY / f"{name}.ffm").read_text().splitlines()
    rows = ([token.split(":") for token in line.split()[1:]] for line in lines)
    rows = [
        [(int(field), int(feature), float(value)) for field, feature, value in row if float(value)]
        for row in rows
    ]
    scores = [oracle.compute_score(model, oracle.get_weights(model), row) for row in rows]
    assert actual == pytest.approx(oracle.sigmoid(np.array(scores)), abs=1e-5)


def test_fractional_label_is_soft_label(predictions):
    assert 0.4 < predictions("label_half.ffm").max() < 0.6


@pytest.mark.parametrize("options", [[], ["--no-norm"], ["--model", "fm"]])
def test_raw_timestamp_does_not_dominate_other_features(run, predictions, options):
    labels = np.loadtxt(TEST, usecols=0)
    scaled = predictions("huge_values.ffm", *options, test="huge_values.test.ffm")
    assert roc_auc_score(labels, scaled) > roc_auc_score(labels, predictions(BASE)) - 0.06
    assert "field 3" in run("train", INPUTS_DIRECTORY / "huge_values.ffm").err


def test_libsvm_values_are_scaled_by_id(run, tmp_path):
    (tmp_path / "a").write_text("1 0:0.5 1:99\n0 0:1 1:-9\n")
    assert "in id 1 " in run("train", "a", "m").err
    with np.load("m") as model:
        assert dict(zip(model["ids"], model["scales"], strict=True)) == {
            0: 0,
            1: pytest.approx(1 / np.log(100)),
        }


def test_prediction_does_not_require_labels(run, predictions):
    assert np.array_equal(predictions(BASE, test="nolabel.test.ffm"), predictions(BASE))
    assert "logloss" in run("predict", TEST, "m").err
    assert "logloss" not in run("predict", INPUTS_DIRECTORY / "nolabel.test.ffm", "m").err


def test_unseen_fraction_is_reported(run, predictions):
    assert np.isfinite(predictions(BASE, test="unseen.test.ffm")).all()
    assert "40% of the entries" in run("predict", INPUTS_DIRECTORY / "unseen.test.ffm", "m").err


@pytest.mark.parametrize(
    ("name", "fragments"),
    [
        ("value_nan", ["line 101", "'1:5:nan'"]),
        ("value_text", ["line 101", "not a finite number"]),
        ("id_negative", ["line 101", ":-"]),
        ("truncated_token", ["line 201", "'1:5'"]),
        ("header", ["line 1:", "'click'"]),
        ("id_text", ["--label", "convert"]),
        ("raw_csv", ["--label", "convert"]),
        ("label_one_two", ["label 2", "--task regression"]),
        ("nolabel.train", ["no labels"]),
        ("empty", ["no rows"]),
    ],
)
def test_invalid_file_error_reports_cause(run, tmp_path, name, fragments):
    error = run("train", INPUTS_DIRECTORY / f"{name}.ffm", "m", code=1).err
    assert all(fragment in error for fragment in [f"{name}.ffm", *fragments])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 0:1:1\n1 0:2:1\n", "one class"),
        ("1 0:1:1\n0:0 0:2:1\n", "one class"),
        ("1 0:1:1\n0 0:2:1\n-1 0:2:1\n", "both -1 and 0"),
        ("1\n0\n", "no entries"),
        (
            "".join(f"{index % 2} {index}:{index}:1\n" for index in range(5000)),
            "more than 4,096 fields",
        ),
    ],
    ids=range(5),
)
def test_untrainable_data_is_rejected(run, tmp_path, content, message):
    (tmp_path / "a").write_text(content)
    assert message in run("train", "a", code=1).err


def renumber_ids(rows):
    """Renumber ids in order of first appearance, as an ad hoc converter does."""
    ids = {}
    return [
        [(field, ids.setdefault(feature, len(ids)), value) for field, feature, value in row]
        for row in rows
    ]


def test_separately_encoded_files_are_rejected(run, tmp_path):
    write_rows(tmp_path / "train", renumber_ids(make_one_hot_rows(300, cardinality=30)))
    write_rows(tmp_path / "test", renumber_ids(make_one_hot_rows(100, cardinality=30, seed=1)))
    run("train", "train", "m")
    for command in "train train -p test", "predict test m out", "train test --init-model m":
        assert "encoded separately" in run(*command.split(), code=1).err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("buckets", [64, 4096, 2**20])
def test_hashed_files_pass_field_consistency_check(run, tmp_path, buckets):
    for seed, name in enumerate(["train", "test"]):
        rows = make_one_hot_rows(1000, cardinality=5000, seed=seed)
        hashed = np.random.default_rng(9).integers(buckets, size=30_000)
        write_rows(
            tmp_path / name,
            [[(field, hashed[feature], value) for field, feature, value in row] for row in rows],
        )
    run("train", "train", "m", "-p", "test")
    assert len(run("predict", "test", "m").out.split()) == 1000
