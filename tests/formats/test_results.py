"""Tests of result files, whose format is selected by their extension."""

import bz2
import csv
import gzip
import lzma
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import INPUTS_DIRECTORY
from processes import run_python

import ffmcli
from ffmcli.system.file_types import PREDICTIONS, detect_file_type
from ffmcli.system.outputs import escape_formula

KEYS = ["=1+1", "@item", "a,b", "tab\there", "007", "user:12", "cr\r=1", "東京"] * 10
DECOMPRESSORS = {
    "gz": gzip.decompress,
    "GZ": gzip.decompress,
    "bz2": bz2.decompress,
    "xz": lzma.decompress,
    "zst": lambda data: pa.CompressedInputStream(pa.BufferReader(data), "zstd").read(),
}


@pytest.fixture
def model(run):
    rng = np.random.default_rng(0)
    columns = {"key": KEYS, "a": rng.choice([*"pqrs"], 80), "y": rng.integers(0, 2, 80)}
    pd.DataFrame(columns).to_csv("t.csv", index=False, quoting=csv.QUOTE_NONNUMERIC)
    run("train", "t.csv", "m", "--label", "y", "--ignore", "key", "-t", 2)
    return ffmcli.load("m")


def test_parquet_has_exact_predictions_and_unescaped_keys(run, model):
    run("predict", "t.csv", "m", "out.parquet", "--id", "key")
    expected = {"key": KEYS, "prediction": model.predict("t.csv").tolist()}
    assert pq.read_table("out.parquet").to_pydict() == expected


def test_parquet_of_explanations_has_unique_column_names(run, model):
    run("explain", "t.csv", "m", "out.parquet", "--id", "a")
    table, expected = pq.read_table("out.parquet"), model.explain("t.csv")
    assert table.column_names == ["a", "base", "a.1"]
    assert table["a.1"].to_pylist() == expected["a"].tolist()


@pytest.mark.slow
def test_skipped_row_is_null_in_parquet(run, model):
    Path("bad.csv").write_text("key,a\n" + "k,p\n" * 300 + "k,p,extra\nk,q\n")
    run("predict", "bad.csv", "m", "out.parquet", "--id", "key", "--skip-bad-rows")
    rows = pq.read_table("out.parquet").to_pylist()
    assert rows[300] == {"key": None, "prediction": None}
    assert [row["prediction"] for row in rows[299::2]] == pytest.approx(
        model.predict([{"a": "p"}, {"a": "q"}])
    )


def test_empty_input_writes_empty_parquet_table(run, model):
    Path("empty.csv").write_text("key,a\n")
    run("predict", "empty.csv", "m", "out.parquet", "--id", "key")
    assert pq.read_table("out.parquet").to_pydict() == {"key": [], "prediction": []}


@pytest.mark.parametrize("command", [["predict", "--header"], ["explain"]])
@pytest.mark.parametrize("keys", [[], ["--id", "key"]])
def test_tsv_and_csv_have_same_cells(run, model, command, keys):
    tables = []
    for name, delimiter in ("out.csv", ","), ("out.tsv", "\t"):
        run(*command, "t.csv", "m", name, *keys)
        with open(name, newline="", encoding="utf-8") as file:
            tables.append(list(csv.reader(file, delimiter=delimiter)))
    assert tables[0] == tables[1]
    assert len(tables[0]) == 1 + len(KEYS)


@pytest.mark.parametrize("extension", DECOMPRESSORS)
@pytest.mark.parametrize(
    "command",
    [
        ["predict", "--id", "key", "t.csv", "m"],
        ["explain", "t.csv", "m"],
        ["convert", "--label", "y", "--refit", "t.csv"],
    ],
    ids=lambda command: command[0],
)
@pytest.mark.slow
def test_compressed_output_is_reproducible_and_replaceable(run, model, command, extension):
    for name in "uncompressed", f"a.{extension}", f"a.{extension}", f"b.{extension}":
        run(*command, name)
    compressed = Path(f"a.{extension}").read_bytes()
    assert DECOMPRESSORS[extension](compressed) == Path("uncompressed").read_bytes()
    assert compressed == Path(f"b.{extension}").read_bytes()
    assert extension != "gz" or compressed[4:8] == bytes(4)  # the modification time


@pytest.mark.parametrize("name", ["out.parquet", "out.tsv", "out.tsv.gz", "out.tsv.xz"])
def test_each_result_replaces_the_previous_one(run, model, name):
    for command in (
        ["predict", "--id", "key"],
        ["predict", "--id", "key", "--id", "a", "--raw"],
        ["predict", "--id", "key", "--sign", "--header"],
        ["explain", "--id", "key"],
        ["predict"],
        ["predict", "--header"],
    ):
        run(*command, "t.csv", "m", name)
    table = pd.read_parquet(name) if name.endswith("parquet") else pd.read_csv(name, sep="\t")
    assert table["prediction"].tolist() == pytest.approx(model.predict("t.csv"))


def test_results_do_not_overwrite_user_tables(run, model):
    run("predict", "t.csv", "m", "out.parquet")
    results = pq.read_table("out.parquet")
    pq.write_table(results.append_column("note", pa.array(KEYS)), "derived.parquet")
    pq.write_table(pa.table({"prediction": [0.5]}), "other.parquet")
    Path("pairs.tsv").write_text("u1\t17\nu2\t4\nu3\t4.5\n")
    Path("t.csv.gz").write_bytes(gzip.compress(Path("t.csv").read_bytes()))
    Path("amounts.csv").write_text("u1,i1,1234.56\nu2,i2,7654.32\nu3,i3,1111.11\n")
    for name in "derived.parquet", "other.parquet", "pairs.tsv", "t.csv.gz", "amounts.csv":
        original = Path(name).read_bytes()
        assert "holds a table" in run("predict", "t.csv", "m", name, code=2).err
        assert Path(name).read_bytes() == original


@pytest.mark.parametrize(
    "extension",
    [".xlsx", ".XLSX", ".feather", ".arrow", ".npy", ".zip", ".jsonl", ".tar.gz", ".parquet.gz"],
)
def test_unsupported_extension_is_rejected_before_reading_input(run, extension):
    Path("junk").write_bytes(bytes(range(256)))
    for command in ["predict", "junk"], ["explain", "junk"], ["convert", "--label", "y"]:
        error = run(*command, "junk", f"out{extension}", code=2).err
        assert f"{extension.lower()} is not a supported format" in error
    assert os.listdir() == ["junk"]


def test_convert_rejects_parquet_output(run, model):
    assert "Use .ffm" in run("convert", "t.csv", "out.parquet", "--label", "y", code=2).err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out.parquet", "out.csv.gz", "out.csv.zst"])
def test_writer_preserves_types_and_is_independent_of_batch_size(tmp_path, name):
    from ffmcli.formats.results import open_results

    row_count, path, contents = 270_000, str(tmp_path / name), set()
    users, ranks = np.arange(row_count) + 2**60, np.arange(row_count) * 1001
    items = pa.array(["a", "b", None] * (row_count // 3)).dictionary_encode()
    scores = np.random.default_rng(0).random(row_count, np.float32)
    for batch_rows in row_count, 9973:
        with open_results(path, ["user", "item"], ["rank", "score"]) as writer:
            writer.write_batch([[], []], [ranks[:0], scores[:0]])
            for start in range(0, row_count, batch_rows):
                rows = slice(start, start + batch_rows)
                writer.write_batch([users[rows], items[rows]], [ranks[rows], scores[rows]])
        contents.add(Path(path).read_bytes())
    assert len(contents) == 1
    is_parquet = name.endswith("parquet")
    table = pd.read_parquet(path) if is_parquet else pd.read_csv(pa.input_stream(path))
    assert np.array_equal(table[["user", "rank"]].T, [users, ranks])
    assert table["item"].fillna("").tolist()[-3:] == ["a", "b", ""]
    np.testing.assert_allclose(table["score"], scores, rtol=0 if is_parquet else 1e-6)
    assert not is_parquet or pq.read_metadata(path).num_row_groups == 2


@pytest.mark.parametrize("name", ["out.parquet", "out.gz", "out.bz2", "out.xz", "out.zst"])
def test_failed_prediction_preserves_previous_output(run, model, name):
    run("predict", "t.csv", "m", name)
    previous = Path(name).read_bytes()
    Path("bad.csv").write_text("key,a\n" + "k,p\n" * 300 + "k,p,extra\n")
    assert "line 302" in run("predict", "bad.csv", "m", name, code=1).err
    assert Path(name).read_bytes() == previous


@pytest.mark.slow
def test_sparse_text_predictions_import_no_pyarrow(run):
    run("train", INPUTS_DIRECTORY / "base.train.ffm", "m")
    for name in "out.txt", "out.txt", "out.tsv.gz":
        command = "-m", "ffmcli", "predict", INPUTS_DIRECTORY / "base.test.ffm", "m", name
        assert "pyarrow" not in run_python("-X", "importtime", *command).stderr


@pytest.mark.parametrize("titles", ["rank,score", "list_rank,list_score"])
def test_recommendations_are_recognized_as_results(titles):
    assert detect_file_type(f"user,item,{titles}\nu1,a,1,2.5\nu1,b,2,1.5\n".encode()) == PREDICTIONS


@pytest.mark.parametrize(
    "key",
    ["=A1", "+i7", "-2+3", "@item", " @x", "\t=1", "-A1", "-a b", "-x(1)", "-1-2", "-x\n", "+1e"],
)
def test_formula_is_escaped(key):
    assert escape_formula(key) == f"'{key}"


@pytest.mark.parametrize(
    "key", ["", "a=b", "-12", "+1.5", "-.5E-3", " -1", "-xK3", "-_9-aZ", "a@b"]
)
def test_number_or_id_is_not_escaped(key):
    assert escape_formula(key) == key
