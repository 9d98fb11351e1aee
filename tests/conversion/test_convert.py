"""The convert command and its schema file."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from table_helpers import encode_table_rows, make_shop_columns, save_table_file

import ffmcli
from ffmcli.config.table_options import TableOptions
from ffmcli.conversion import convert_table
from ffmcli.conversion.request import ConvertRequest
from ffmcli.conversion.writer import format_rows
from ffmcli.data.chunk import Chunk, Entries
from ffmcli.tables.encode.schema_json import load_schema
from ffmcli.tables.fit.extending import extend_schema
from ffmcli.tables.fit.fitting import fit_schema
from ffmcli.tables.read import chunking, delimited

SHOP = make_shop_columns()
SCHEMA = Path("click.schema.json")


@pytest.fixture
def convert(run, tmp_path):
    """Return a function that converts columns and returns the output lines and the summary."""

    def run_convert(columns, *arguments, code=0):
        result = run("convert", save_table_file(tmp_path, columns), *arguments, code=code)
        return result.out.splitlines(), result.err

    return run_convert


def test_output_matches_encoding_with_dense_ids(convert):
    lines, summary = convert(SHOP, "--label", "click")
    schema = load_schema(str(SCHEMA))
    assert lines == [
        " ".join([f"{label:g}", *("{}:{}:{:.7g}".format(*entry) for entry in entries)])
        for label, entries in encode_table_rows("table.csv", schema)
    ]
    assert sorted(np.concatenate(schema.ids)) == list(range(sum(schema.slot_counts)))
    assert all(name in summary for name in [str(SCHEMA), *SHOP])
    assert sorted(os.listdir()) == [str(SCHEMA), "table.csv"]


def test_reordered_unlabeled_table_gets_same_ids(convert):
    train, _ = convert(SHOP, "--label", "click")
    schema_bytes = SCHEMA.read_bytes()
    test = {name: cells[::-1] for name, cells in reversed(SHOP.items()) if name != "click"}
    lines, summary = convert(test)
    assert lines == [line[2:] for line in reversed(train)]
    assert str(SCHEMA) in summary
    assert "--fill-label" in summary
    assert convert(test, "--label", "CLICK", "--fill-label", "0")[0] == [
        f"0 {line}" for line in lines
    ]
    assert SCHEMA.read_bytes() == schema_bytes


def test_misspelled_label_is_rejected_with_suggestion(convert):
    convert(SHOP, "--label", "click")
    assert re.search("did you mean 'click'", convert(SHOP, "out.ffm", "--label", "clik", code=1)[1])
    assert sorted(os.listdir()) == [str(SCHEMA), "table.csv"]


def test_schema_fitted_on_small_head_is_rejected_for_full_table(convert):
    full_table = make_shop_columns(1500)
    convert({name: cells[:99] for name, cells in full_table.items()}, "--label", "click")
    schema_bytes = SCHEMA.read_bytes()
    for extra_options in ([], ["--extend"]):
        lines, error = convert(full_table, "--label", "click", *extra_options, code=1)
        assert re.search(r"--refit.*--schema", error) and not lines
    assert SCHEMA.read_bytes() == schema_bytes
    assert len(convert(full_table, "--schema", str(SCHEMA))[0]) == 1500
    assert len(convert(full_table, "--label", "click", "--refit")[0]) == 1500


def test_extend_adds_ids_and_preserves_existing_ids(convert):
    before, _ = convert(SHOP, "--label", "click")
    size = sum(load_schema(str(SCHEMA)).slot_counts)
    new_columns = SHOP | {"city": ["Oslo"] * 300}
    assert f" 3:{size}:1 " not in convert(new_columns)[0][0]
    assert f" 3:{size}:1 " in convert(new_columns, "--extend")[0][0]
    assert load_schema(str(SCHEMA)).describe_ids([size, size + 1]) == ["city=Oslo", f"#{size + 1}"]
    assert convert(SHOP)[0] == before


@pytest.mark.parametrize(
    "option",
    ["--hash=9", "--min-count=2", "--ignore=city", "--numeric=price", "--positive=0", "--trees=3"],
)
def test_option_that_contradicts_schema_is_rejected(convert, option):
    convert(SHOP, "--label", "click")
    assert re.search(r"--refit.*--schema", convert(SHOP, option, code=2)[1])


def test_fit_options_may_be_repeated(convert):
    options = ["--label=click", "--hash=9", "--ignore=City, order", "--weight=price"]
    lines, summary = convert(SHOP, *options)
    assert convert(SHOP, *options)[0] == lines
    assert lines[0].startswith(f"{SHOP['click'][0]}:{float(SHOP['price'][0]):g} ")
    assert "misread" in summary


def test_fit_fails_after_concurrent_schema_write(convert, monkeypatch):
    def fit_with_concurrent_write(*arguments):
        SCHEMA.write_text("the other call's")
        return fit_schema(*arguments)

    monkeypatch.setattr("ffmcli.tables.fit.fitting.fit_schema", fit_with_concurrent_write)
    assert re.search("another call", convert(SHOP, "--label", "click", code=1)[1])
    assert SCHEMA.read_text() == "the other call's"


@pytest.mark.parametrize("out", ["-", "out.ffm"])
def test_extend_retries_after_concurrent_schema_write(convert, monkeypatch, tmp_path, out):
    convert(SHOP, "--label", "click")

    def extend_with_concurrent_write(*arguments):
        monkeypatch.setattr("ffmcli.conversion.convert_table.extend_schema", extend_schema)
        other = save_table_file(tmp_path, SHOP | {"city": ["Rome"] * 300}, "other.csv")
        convert_table.run_conversion(
            ConvertRequest(other, "other.ffm", TableOptions(), extend=True)
        )
        return extend_schema(*arguments)

    monkeypatch.setattr(
        "ffmcli.conversion.convert_table.extend_schema", extend_with_concurrent_write
    )
    lines, _ = convert(SHOP | {"city": ["Oslo"] * 300}, out, "--extend")
    texts = lines or Path(out).read_text().splitlines(), Path("other.ffm").read_text().splitlines()
    ids = [int(re.search(r" 3:(\d+)", text[0])[1]) for text in texts]
    assert load_schema(str(SCHEMA)).describe_ids(ids) == ["city=Oslo", "city=Rome"]
    assert len(texts[0]) == 300


def start_convert_process(*arguments, **popen_options):
    environment = os.environ | {"PYTHONPATH": str(Path(ffmcli.__file__).parents[1])}
    command_line = [sys.executable, "-m", "ffmcli", "convert", "--quiet", *arguments]
    return subprocess.Popen(command_line, env=environment, **popen_options)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot lock a directory")
def test_concurrent_extensions_all_keep_their_ids(convert, tmp_path):
    convert(SHOP, "--label", "click")
    cities = ["Oslo", "Rome", "Bern"]
    tables = [save_table_file(tmp_path, SHOP | {"city": [city] * 300}, city) for city in cities]
    processes = [start_convert_process(table, f"{table}.ffm", "--extend") for table in tables]
    assert [process.wait() for process in processes] == [0, 0, 0]
    ids = [int(re.search(r" 3:(\d+)", Path(f"{city}.ffm").read_text())[1]) for city in cities]
    assert load_schema(str(SCHEMA)).describe_ids(ids) == [f"city={city}" for city in cities]
    assert len(os.listdir()) == 8


@pytest.mark.parametrize("out", ["-", "out.ffm"])
@pytest.mark.parametrize("change", ["--refit", "--extend"])
def test_failed_conversion_leaves_schema_unchanged(convert, monkeypatch, change, out):
    monkeypatch.setattr(chunking, "_HEAD_BYTES", 3000)
    monkeypatch.setattr(delimited, "_CHUNK_BYTES", 3000)
    monkeypatch.setattr(delimited, "_CHUNK_BYTES_PER_COLUMN", 0)
    options = "--label=click", "--numeric=price"
    convert(SHOP, *options)
    schema_bytes = SCHEMA.read_bytes()
    invalid_columns = SHOP | {"city": ["Oslo"] * 300, "price": [*SHOP["price"][:-1], "free"]}
    assert "'free'" in convert(invalid_columns, out, change, *options, code=1)[1]
    assert SCHEMA.read_bytes() == schema_bytes and not os.path.exists(out)


def test_schema_is_saved_when_reader_closes_pipe_early(convert, tmp_path):
    with start_convert_process(
        save_table_file(tmp_path, make_shop_columns(20_000)), "--label=click", stdout=-1
    ) as process:
        process.stdout.readline()
    assert load_schema(str(SCHEMA)).row_count == 20_000


def test_table_with_missing_column_is_rejected(convert):
    convert(SHOP, "--label", "click")
    assert re.search(
        r"lacks 'city'.*--refit.*--schema",
        convert({name: cells for name, cells in SHOP.items() if name != "city"}, code=1)[1],
    )


def test_conversion_without_label_requires_exactly_one_schema(convert):
    assert re.search("no schema", convert(SHOP, code=2)[1])
    convert(SHOP, "--label", "click")
    convert(SHOP, "--label", "member")
    assert re.search("several schemas", convert(SHOP, code=2)[1])


@pytest.mark.parametrize("arguments", ["table.csv", str(SCHEMA), "--schema=table.csv", "no/out"])
def test_conflicting_or_unwritable_paths_are_rejected(convert, arguments):
    convert(SHOP, arguments, "--label=click", "--refit", code=1 if "no/" in arguments else 2)
    assert os.listdir() == ["table.csv"]


def test_new_process_converts_pipe_identically_without_importing_pandas(convert):
    lines, _ = convert(SHOP, "--label=click", "--hash=16")
    script = (
        "import sys; from ffmcli.cli.convert import convert; assert 'pyarrow' not in sys.modules;"
        "convert(['-', '--label=click', '--hash=16', '--refit'], standalone_mode=False);"
        "assert 'pandas' not in sys.modules"
    )
    result = subprocess.run(
        [sys.executable, "-c", script],
        input=Path("table.csv").read_bytes(),
        env=os.environ | {"PYTHONPATH": str(Path(ffmcli.__file__).parents[1])},
        stdout=subprocess.PIPE,
        check=True,
    )
    assert result.stdout.decode().splitlines() == lines


def test_writer_formats_ids_of_every_length_and_keeps_empty_rows():
    ids = np.array([10**n + step for n in range(20) for step in (-1, 0)] + [2**64 - 1], np.uint64)
    entries = Entries(np.array([0, 0, len(ids)]), ids, ids, np.full(len(ids), -3.7, np.float32))
    line = " ".join(f"{number}:{number}:-3.7" for number in ids)
    assert bytes(format_rows(Chunk(entries, None, None, str))) == f"0:0:0\n{line}\n".encode()
    labels = np.array([12345678, 0.1], np.float32)
    text = format_rows(Chunk(entries, labels, None, str))
    assert bytes(text) == f"12345678\n0.1 {line}\n".encode()


def test_unseen_values_are_reported_unless_quiet(convert):
    convert(SHOP, "--label=click")
    new_columns = SHOP | {"stars": SHOP["stars"][:270] + ["many"] * 30, "more": SHOP["city"]}
    assert "new to the schema" in convert(new_columns)[1]
    assert convert(new_columns, "--quiet")[1] == ""
