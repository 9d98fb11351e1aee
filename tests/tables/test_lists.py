"""Detection of lists and vectors in cells, in any notation, without splitting other text."""

import json

import numpy as np
import pyarrow as pa
import pytest
from table_helpers import (
    describe_table_rows,
    encode_table_rows,
    fit_table_schema,
    round_trip_schema,
    save_table_file,
)

from ffmcli.errors import DataError

ROW_COUNT = 600
WORDS = ["news", "sport", "music", "film", "cars", "food", "art", "travel", "tech", "pets"]
ITEM_SETS = {"words": WORDS, "ids": range(10_000, 10_060), "short ids": range(1, 120)}
LIST_FORMATTERS = {
    **{
        repr(separator): separator.join
        for separator in [*",;^ /+:#~_&\x02\n、", ", ", "||", "::", " > ", "->"]
    },
    "python": str,
    "json": json.dumps,
    "tuple": lambda items: str(tuple(items)),
    "numpy": lambda items: str(np.array(items)),
    "spark": lambda items: f"[{', '.join(items)}]",
    "spaced": lambda items: f"[ {'  '.join(items)}]",
    "postgres": lambda items: f"{{{','.join(items)}}}",
    "scala": lambda items: f"WrappedArray({', '.join(items)})",
    "r": lambda items: "c({})".format(", ".join(map(json.dumps, items))),
    "stack exchange": lambda items: "".join(map("<{}>".format, items)),
    "fenced": lambda items: f",{','.join(items)},",
}


def make_table(cells):
    return pa.table({"a": cells, "b": ["x"] * len(cells), "click": np.arange(len(cells)) % 2})


def get_entry_values(data, schema):
    rows = zip(describe_table_rows(data, schema), encode_table_rows(data, schema), strict=True)
    return [
        {name[2:]: entry[2] for name, entry in zip(names[:-1], entries, strict=False)}
        for names, (_, entries) in rows
    ]


@pytest.mark.parametrize("item_set", ITEM_SETS)
@pytest.mark.parametrize("list_format", LIST_FORMATTERS)
@pytest.mark.slow
def test_list_is_detected_in_any_notation(list_format, item_set):
    random, vocabulary = np.random.default_rng(0), list(map(str, ITEM_SETS[item_set]))
    lists = [
        random.choice(vocabulary, size, False).tolist() for size in random.integers(1, 6, ROW_COUNT)
    ]
    data = make_table(list(map(LIST_FORMATTERS[list_format], lists)))
    assert (
        list(map(list, get_entry_values(data, round_trip_schema(fit_table_schema(data))))) == lists
    )


def test_pairs_of_small_ids_are_not_parsed_as_decimals():
    pairs = np.random.default_rng(0).integers(1, 40, (ROW_COUNT, 2))
    assert (
        fit_table_schema(make_table([f"{left},{right}" for left, right in pairs])).fields[0].kind
        == "multi"
    )


def make_sentence(random):
    words = [*WORDS, "the", "and", "of", "was", "very", "good,", "bad,"]
    return " ".join(random.choice(words, random.integers(5, 15)))


@pytest.mark.parametrize(
    ("make_cell", "field_type"),
    [
        (make_sentence, None),
        (lambda random: " ".join(random.choice(WORDS, 12)), None),
        (
            lambda random: f"{random.choice(WORDS)} {random.choice(['city', 'town', 'falls'])}",
            "categorical",
        ),
        (
            lambda random: f"{random.choice(WORDS)}, {random.choice(['TX', 'CA', 'NY'])}",
            "categorical",
        ),
        (lambda random: "-".join(random.choice(WORDS, 2, False)), "categorical"),
        (
            lambda random: "/".join([random.choice(WORDS), *["a", "b", "c"][: random.integers(4)]]),
            "categorical",
        ),
        (lambda random: f"10.0.{random.integers(9)}.{random.integers(9)}", "categorical"),
        (lambda random: f"({random.integers(9)}, {random.integers(9)}]", "categorical"),
        (lambda random: f"{random.integers(9)},{random.integers(3):02}0 kg", "categorical"),
        (lambda random: f"{int(random.lognormal(9, 3)):,}", "binned"),
        (lambda random: f"{random.integers(10**5, 10**6):,}", "binned"),
        (lambda random: f"{random.integers(100, 400)},999", "binned"),
        (lambda random: f"{int(random.lognormal(9, 3)):_}".replace("_", " "), "binned"),
        (lambda random: f"{random.integers(9)},{random.integers(1, 9)}", "binned"),
        (lambda random: f"${random.lognormal(9, 2):,.2f}", "binned"),
    ],
)
def test_scalar_cells_are_not_split_into_lists(make_cell, field_type):
    random = np.random.default_rng(0)
    schema = fit_table_schema(make_table([make_cell(random) for _ in range(ROW_COUNT)]))
    assert [field.kind for field in schema.fields[:-1]] == ([field_type] if field_type else [])


def test_ambiguous_list_is_reported_and_resolved_by_multi_option(run, tmp_path):
    random = np.random.default_rng(0)
    cells = [" ".join(random.choice(WORDS, 2, False)) for _ in range(ROW_COUNT)]
    path = save_table_file(tmp_path, make_table(cells).to_pydict())
    assert "lists split at ' ', give --multi" in run("convert", path, "--label=click").err
    assert fit_table_schema(path, multi="a").fields[0].column_spec.separator == " "


def test_number_list_does_not_affect_decimal_mark_detection(tmp_path):
    rows = [
        f"{row % 2}\t{tags}\t1.25{row % 9}\n" for row, tags in enumerate(["3,17", "17,5,3"] * 30)
    ]
    path = save_table_file(tmp_path, "click\ttags\tprice\n" + "".join(rows))
    assert (
        describe_table_rows(path, fit_table_schema(path, categorical="price"))[1][-1]
        == "price=1.251"
    )


def test_null_list_element_is_dropped():
    data = make_table([["x", None, "y"], ["y", "x"], None, [], [None]] * 4)
    actual = list(map(list, get_entry_values(data, fit_table_schema(data))))
    assert actual[:5] == [["x", "y"], ["y", "x"], *[["(missing)"]] * 3]


VECTOR_FORMATTERS = {
    "list": lambda rows: pa.array(rows),
    "fixed": lambda rows: pa.array(rows, pa.list_(pa.float32(), 3)),
    "view": lambda rows: pa.array(rows, pa.list_view(pa.float64())),
    "json": lambda rows: list(map(json.dumps, rows)),
    "numpy": lambda rows: [str(np.array(row)) for row in rows],
    "spaces": lambda rows: [" ".join(map(str, row)) for row in rows],
    "pairs": lambda rows: [
        ",".join(f"{index}:{value}" for index, value in enumerate(row)) for row in rows
    ],
    "object": lambda rows: [json.dumps(dict(enumerate(row))) for row in rows],
    "map": lambda rows: pa.array(
        [list(enumerate(row)) for row in rows], pa.map_(pa.int8(), pa.float64())
    ),
    "printed": lambda rows: [str(row) if row[0] else f"(3,[1,2],{row[1:]})" for row in rows],
    "spark": lambda rows: [
        {"type": 1, "size": None, "indices": None, "values": row}
        if row[0]
        else {"type": 0, "size": 3, "indices": [1, 2], "values": row[1:]}
        for row in rows
    ],
}


@pytest.mark.parametrize("vector_format", VECTOR_FORMATTERS)
def test_vector_values_are_preserved(vector_format):
    rows = np.random.default_rng(0).uniform(-1, 1, (ROW_COUNT, 3)).round(3)
    rows[::2, 0] = 0
    data = make_table(VECTOR_FORMATTERS[vector_format](rows.tolist()))
    actual = get_entry_values(data, round_trip_schema(fit_table_schema(data)))
    assert actual == [
        pytest.approx({str(index): value for index, value in enumerate(row) if value})
        for row in rows
    ]


def test_vector_dimensions_are_scaled_independently():
    rows = np.random.default_rng(0).uniform([0, 1990, 0], [1, 2020, 1e6], (ROW_COUNT, 3))
    data = make_table(rows.tolist())
    actual = np.array(
        [
            list(row.values())
            for row in get_entry_values(data, round_trip_schema(fit_table_schema(data)))
        ]
    )
    assert (np.abs(actual).max(axis=0) <= 1).all() and (actual.std(axis=0) > 0.2).all()
    assert all(
        np.corrcoef(left, right)[0, 1] > 0.95 for left, right in zip(actual.T, rows.T, strict=True)
    )


def test_binary_list_is_vector_and_rejects_non_numeric_element():
    schema = fit_table_schema(make_table(np.eye(5, dtype=int).tolist() * 9))
    assert get_entry_values(make_table([[0, 1, 0, 0, 1]]), schema) == [{"1": 1, "4": 1}]
    with pytest.raises(DataError, match="row 2: 'one' in column 'a' is not a number"):
        encode_table_rows(make_table(["0|1", "0|one"]), schema)


def test_trees_split_on_vector_values():
    pytest.importorskip("lightgbm")
    rows = np.random.default_rng(0).normal(size=(ROW_COUNT, 2))
    data = pa.table({"a": rows.tolist(), "click": rows[:, 1] > 0.3})
    leaves = {
        (label, entries[-1][1])
        for label, entries in encode_table_rows(data, fit_table_schema(data, trees=4))
    }
    assert len(leaves) > 2
