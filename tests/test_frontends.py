"""Every frontend accepts or rejects the same inputs.

The exceptions are the documented label rules of libffm, xLearn and scikit-learn.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from synthetic import write_rows

import ffmcli
import ffmcli.xlearn as xl
from ffmcli.cli import libffm, xlearn
from ffmcli.sklearn import FFMClassifier

ROW_COUNT = 60
VALID_LABELS = [0, 1] * (ROW_COUNT // 2)
IDS = np.column_stack([np.arange(ROW_COUNT) % 2, np.arange(ROW_COUNT) % 3])
NO_ERROR = None


@dataclass
class Case:
    error_pattern: str | None  # A regex for the error message, or NO_ERROR.
    labels: list = field(default_factory=VALID_LABELS.copy)
    weights: list | None = None
    valid_labels: list | None = None
    factors: int | None = None
    compat_pattern: str | None = "same"  # libffm and xLearn treat labels > 0 as positive.
    estimator_pattern: str | None = "same"  # The estimator accepts any two classes.
    is_usage_error: bool = False


BINARY_ONLY_ERROR = "Only binary classification"
CASES = {
    "0 and 1": Case(NO_ERROR),
    "-1 and 1": Case(NO_ERROR, [-1, 1] * 30),
    "yes and no": Case(NO_ERROR, ["No", "yes"] * 30),
    "fractions": Case(NO_ERROR, [0, 0.25, 1] * 20),
    "-1, 0 and 1": Case(
        "both -1 and 0",
        [-1, 0, 1] * 20,
        compat_pattern=NO_ERROR,
        estimator_pattern=BINARY_ONLY_ERROR,
    ),
    "1 and 2": Case(
        "0/1, -1/1", [1, 2] * 30, compat_pattern="only one class", estimator_pattern=NO_ERROR
    ),
    "one label out of range": Case(
        "0/1, -1/1",
        [*VALID_LABELS[1:], 7],
        compat_pattern=NO_ERROR,
        estimator_pattern=BINARY_ONLY_ERROR,
    ),
    "unrecognized class names": Case("'won'", ["won", "lost"] * 30, estimator_pattern=NO_ERROR),
    "a missing label": Case("(?i)label.*(missing|finite)|nan", [*VALID_LABELS[1:], np.nan]),
    "one class": Case("only one class", [1] * ROW_COUNT),
    "no rows": Case("no rows", [], estimator_pattern="0 sample"),
    "a negative weight": Case("weight.*(negative|0 or more)", weights=[-1] + [1] * 59),
    "all weights zero": Case("weight zero", weights=[0] * ROW_COUNT),
    "mixed validation labels": Case(
        "both -1 and 0",
        valid_labels=[-1, 0, 1] * 20,
        compat_pattern=NO_ERROR,
        estimator_pattern="the class '-1'",
    ),
    "validation rows of one class": Case(
        "only one class", valid_labels=[0] * ROW_COUNT, compat_pattern=NO_ERROR
    ),
    "no validation rows": Case(
        "no rows to validate", valid_labels=[], estimator_pattern="0 sample"
    ),
    "no factors": Case("{factors} must be a whole number", factors=0, is_usage_error=True),
}


def write_libffm(path, labels, weights=None):
    rows = [[(0, first_id, 1), (1, 4 + second_id, 1)] for first_id, second_id in IDS[: len(labels)]]
    return write_rows(
        Path(path), rows, list(map("{}:{}".format, labels, weights)) if weights else labels
    )


def make_frame(labels):
    return pd.DataFrame(IDS[: len(labels)], columns=["a", "b"]).map("v{}".format).astype("string")


def make_array(labels):
    return np.eye(4)[IDS[: len(labels)]].reshape(-1, 8)


def write_csv(path, labels, weights=None):
    make_frame(labels).assign(y=labels, **({"w": weights} if weights else {})).to_csv(
        path, index=False
    )
    return path


def make_cli_frontend(
    save=write_libffm,
    leading_arguments=("train",),
    valid_flag="-p",
    get_extra_arguments=lambda case: [],
    program=None,
):
    def run_frontend(case, code, run, address):
        arguments = [
            *leading_arguments,
            save("train", case.labels, case.weights),
            *get_extra_arguments(case),
        ]
        if case.valid_labels is not None:
            arguments += [valid_flag, save("valid", case.valid_labels)]
        if case.factors is not None:
            arguments += ["-k", case.factors]
        arguments = [address if argument == "ADDRESS" else argument for argument in arguments]
        return run(*arguments, code=code, **({"command": program} if program else {})).err

    return run_frontend


def make_function_frontend(train):
    def run_frontend(case, code, run, address):
        if not code:
            return train(case)
        with pytest.raises(ValueError) as error:
            train(case)
        assert isinstance(error.value, ffmcli.FfmError) or train is fit_estimator
        return str(error.value)

    return run_frontend


def make_api_frontend(make_data, **options):
    def train(case):
        valid = (
            None if case.valid_labels is None else (make_data(case.valid_labels), case.valid_labels)
        )
        case_options = {
            "weights": case.weights,
            "valid": valid,
            "factors": case.factors,
            "epochs": 1,
        }
        ffmcli.train(make_data(case.labels), case.labels, **case_options, **options)

    return make_function_frontend(train)


def fit_estimator(case):
    valid = (
        None if case.valid_labels is None else (make_array(case.valid_labels), case.valid_labels)
    )
    estimator = FFMClassifier(factors=case.factors, epochs=1)
    estimator.fit(make_array(case.labels), case.labels, case.weights, valid)


def fit_xlearn(case):
    model = xl.create_ffm()
    model.setTrain(write_libffm("train", case.labels, case.weights))
    if case.valid_labels is not None:
        model.setValidate(write_libffm("valid", case.valid_labels))
    model.fit({"k": case.factors}, "m")


def get_table_options(case):
    return ["--label", "y", *(["--weight", "w"] if case.weights else [])]


FRONTENDS = {  # Each value is the frontend and its name for the `factors` option.
    "text": (make_cli_frontend(), "--factors"),
    "table": (make_cli_frontend(write_csv, get_extra_arguments=get_table_options), "--factors"),
    "cluster": (
        make_cli_frontend(get_extra_arguments=lambda _: ["-t", 1, "--cluster", "ADDRESS"]),
        "--factors",
    ),
    "frame": (make_api_frontend(make_frame), "`factors`"),
    "frame with trees": (make_api_frontend(make_frame, trees=2), "`factors`"),
    "array": (make_api_frontend(make_array), "`factors`"),
    "estimator": (make_function_frontend(fit_estimator), "`factors`"),
    "compat ffm-train": (make_cli_frontend(leading_arguments=(), program=libffm.train), ": -k"),
    "compat xlearn_train": (
        make_cli_frontend(leading_arguments=("-s", 2), valid_flag="-v", program=xlearn.train),
        r"k \(-k\)",
    ),
    "compat ffmcli.xlearn": (make_function_frontend(fit_xlearn), r"k \(-k\)"),
}


@pytest.mark.parametrize("frontend_name", FRONTENDS)
@pytest.mark.parametrize("case_name", CASES)
def test_frontends_validate_input_consistently(run, address, frontend_name, case_name):
    case, (run_frontend, factors_option) = CASES[case_name], FRONTENDS[frontend_name]
    override = "same"
    if frontend_name.startswith("compat"):
        override = case.compat_pattern
    elif frontend_name == "estimator":
        override = case.estimator_pattern
    error_pattern = case.error_pattern if override == "same" else override
    exit_code = 0 if error_pattern is NO_ERROR else 2 if case.is_usage_error else 1
    message = run_frontend(case, exit_code, run, address)
    assert error_pattern is NO_ERROR or re.search(
        error_pattern.format(factors=factors_option), message
    ), message


def test_convert_rejects_three_classes_unless_task_is_regression(run):
    table = write_csv("t.csv", [-1, 0, 1] * 20)
    assert "both -1 and 0" in run("convert", table, "--label", "y", code=1).err
    assert run("convert", table, "--label", "y", "--task", "regression").out.startswith("-1 ")


@pytest.mark.parametrize("backend", ["local", "cluster"])
def test_update_rejects_rows_with_different_feature_ids(run, address, backend):
    run("train", write_libffm("first", VALID_LABELS), "m")
    write_rows(
        Path("later"), [[(0, 4 + first_id, 1), (1, second_id, 1)] for first_id, second_id in IDS]
    )
    cluster_options = [] if backend == "local" else ["--cluster", address]
    assert (
        "encoded separately"
        in run("train", "later", "n", "--init-model", "m", *cluster_options, code=1).err
    )
