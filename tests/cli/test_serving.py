"""Serving: predict as a coprocess, id columns and headers, stateless export and precompilation."""

import json
import os
import select
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from conftest import GOLDEN_DIRECTORY
from serving_helpers import format_rows_as_csv, get_serving_model, make_serving_rows, parse_csv_rows

import ffmcli

FFMCLI = sys.executable, "-m", "ffmcli"
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="select() does not support pipes")


@contextmanager
def start_coprocess(model, **process_options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = *FFMCLI, "predict", "-", model, "--skip-bad-rows"
    with subprocess.Popen(command, bufsize=0, **pipes, **process_options) as process:

        def request_prediction(line):
            process.stdin.write(line.encode(errors="surrogateescape") + b"\n")
            assert select.select([process.stdout], [], [], 200)[0], f"no response to {line}"
            return float(process.stdout.readline())

        try:
            yield request_prediction
        finally:
            stderr = process.communicate()[1].decode()
    assert process.returncode == 0, stderr


def test_coprocess_responds_to_valid_and_invalid_json_lines(tmp_path):
    model, row = get_serving_model("ffm"), make_serving_rows(1)[0]
    model.save(tmp_path / "m")
    with start_coprocess(tmp_path / "m") as request_prediction:
        for invalid_line in "hello", '{"other": 1}', '{"when": ':
            assert np.isnan(request_prediction(invalid_line))
        for invalid_line in (
            "[1]",
            "\udcff",
            json.dumps(row | {"taste": "[x]"}),
            json.dumps(row)[:-1],
        ):
            assert np.isnan(request_prediction(invalid_line))
            assert request_prediction(json.dumps(row)) == pytest.approx(
                model.predict(row)[0], abs=1e-6
            )


def test_coprocess_responds_to_valid_and_invalid_csv_lines(tmp_path):
    model, row = (
        get_serving_model("no lists"),
        dict.fromkeys(make_serving_rows(1)[0], "") | {"brand": "b1"},
    )
    model.save(tmp_path / "m")
    header, line = format_rows_as_csv([row]).splitlines()
    with start_coprocess(tmp_path / "m") as request_prediction:
        for invalid_line in (
            f'{header}\n"open,{line}',
            "a,b",
            f"{line},1",
            f'"{line}',
            f"\udcff{line}",
        ):
            assert np.isnan(request_prediction(invalid_line))
            assert request_prediction(line) == pytest.approx(model.predict(row)[0], abs=1e-6)


def test_coprocess_responds_to_valid_and_invalid_sparse_lines():
    with start_coprocess(GOLDEN_DIRECTORY / "libffm_k4.model") as request_prediction:
        for invalid_line in "1 0:x:1", "0 1:2:nan":
            assert np.isnan(request_prediction(invalid_line))
            assert 0 < request_prediction("1 0:1:1 1:5:1") < 1


@pytest.mark.parametrize("header", [[], ["--header"]])
def test_predict_writes_id_columns_and_optional_header(run, tmp_path, header):
    model, rows = get_serving_model("lr"), make_serving_rows(40)
    model.save("m")
    (tmp_path / "a.csv").write_text(format_rows_as_csv(rows), "utf-8")
    for _ in range(2):  # the second run overwrites the first one's output
        run("predict", "a.csv", "m", "out.csv", "--id", "words", "--id", "city", *header)
    text = "words,city,prediction\n" * (not header) + (tmp_path / "out.csv").read_text("utf-8")
    output_rows = parse_csv_rows(text)
    assert [(record["words"], record["city"]) for record in output_rows] == [
        (record["words"], record["city"]) for record in rows
    ]
    assert [float(record["prediction"]) for record in output_rows] == pytest.approx(
        model.predict(rows), abs=1e-6
    )
    assert run("predict", "a.csv", "m", "--raw", "--header").out.startswith("raw_score\n")


@pytest.mark.parametrize("case", ["ffm", "odd k", "poly2"])
def test_export_without_state_is_smaller_with_equal_predictions(run, case):
    get_serving_model(case).save("m")
    run("export", "m", "small", "--no-state")
    stateless_model = ffmcli.load("small")
    assert not stateless_model.trained.training_arrays
    assert os.path.getsize("small") < 0.8 * os.path.getsize("m")
    assert np.array_equal(
        stateless_model.predict(make_serving_rows(50, 1)),
        get_serving_model(case).predict(make_serving_rows(50, 1)),
    )
    assert "name the --format" in run("export", "m", "other", code=2).err


@pytest.mark.slow
def test_compile_caches_all_serving_kernels(tmp_path):
    model, rows = get_serving_model("ffm"), make_serving_rows(30)
    model.save(tmp_path / "m")
    (tmp_path / "a.csv").write_text(format_rows_as_csv(rows), "utf-8")
    process_options = {
        "env": os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")},
        "cwd": tmp_path,
    }
    subprocess.run([*FFMCLI, "compile", "m"], check=True, **process_options)
    cached_files = {*(tmp_path / "cache").rglob("*")}
    with start_coprocess("m", **process_options) as request_prediction:
        for line in json.dumps(rows[0]), "broken", json.dumps(rows[0] | {"city": "OSLO"}):
            request_prediction(line)
    for command in "predict", "explain":
        subprocess.run(
            [*FFMCLI, command, "a.csv", "m", command, "--id", "city"], check=True, **process_options
        )
    serving_code = f"m.predict({rows[0]}); m.rank({rows[0]}, [{{'brand': 'b1'}}] * 999)"
    program = f"import ffmcli; m = ffmcli.load('m'); {serving_code}"
    subprocess.run([sys.executable, "-c", program], check=True, **process_options)
    assert len(cached_files) > 20
    assert [file.name for file in (tmp_path / "cache").rglob("*") if file not in cached_files] == []


@pytest.mark.slow
def test_compile_without_model_prints_cache_directory(run):
    cache_directory = run("compile").err.split()[-1]
    assert any("train_rows" in name for name in os.listdir(cache_directory))
