"""Cell normalization, and the vocabulary that indexes normalized values."""

from collections import Counter
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ffmcli.data.rare_counts import RareCounts
from ffmcli.tables.fields.vocabulary import ValueCounter, Vocabulary
from ffmcli.tables.read.cells import hash_keys, read_cells

seeded_settings = settings(derandomize=True, deadline=None, max_examples=200, database=None)
NAN = float("nan")


def parse_cell(text, decimal="."):
    values = read_cells(pa.array([text]), decimal).values
    return values.decode_texts()[0], values.numbers[0]


@pytest.mark.parametrize(
    ("text", "name", "number"),
    [
        *((text, "3", 3) for text in ["3", " 3.0 ", "+3", "3,00", "3.", "3.0e0", "\uff13"]),
        *((text, "0", 0) for text in ["0", "-0.0", ".0", "0.0e-5"]),
        *((text, "", NAN) for text in ["", " ", "NA", "n/a", "NULL", "#N/A", "?", "\\N", "nan"]),
        *((text, "1234567.5", 1234567.5) for text in ["1,234,567.5", "1.234.567,50"]),
        ("1\N{NO-BREAK SPACE}234", "1234", 1234),
        ("1,234", "1234", 1234),
        ("1e-05", "0.00001", 1e-5),
        ("-.5", "-0.5", -0.5),
        ("007", "007", 7),
        ("12e3", "12e3", 12000),
        ("-1.797e+308", "-1.797e+308", -1e100),
        ("$1,200.50", "$1,200.50", 1200.5),
        ("(12)", "(12)", -12),
        ("12.5%", "12.5%", 0.125),
        ("-Inf", "-Inf", -np.inf),
        ("TRUE", "true", NAN),
        ("a\r\nb", "a b", NAN),
        ("Ko\u0308ln", "Köln", NAN),
        *(
            (text, text, NAN)
            for text in ["192.168.100.200", "1.2.2013", "1,2,3", "12e45678", "--1", "e"]
        ),
    ],
)
def test_cell_is_normalized_to_name_and_number(text, name, number):
    np.testing.assert_equal(parse_cell(text), (name, number))


def test_decimal_separator_applies_only_to_ambiguous_numbers():
    numbers = [parse_cell(text, ",")[1] for text in ["1.234", "1,234", "1.5", "0.125", "1.234.567"]]
    assert numbers == [1234, 1.234, 1.5, 0.125, 1234567]


def test_long_ids_keep_every_digit():
    cells = read_cells(pa.array(["10000000000000000001", "10000000000000000002"]))
    assert cells.values.decode_texts() == ["10000000000000000001", "10000000000000000002"]
    assert len(set(cells.values.keys)) == 2


@seeded_settings
@given(st.floats(-1e25, 1e25).filter(lambda number: abs(number) > 1e-25))
def test_float_parsing_matches_python_and_arrow(number):
    name, actual = parse_cell(repr(number))
    assert Decimal(name) == Decimal(repr(number))
    assert actual == pytest.approx(number, rel=1e-14)
    assert read_cells(pa.array([number])).values.decode_texts() == [name]


@seeded_settings
@given(st.lists(st.text("01.,e-+ %$aN\né", max_size=12), max_size=30), st.integers(1, 3))
def test_value_counter_matches_collections_counter(texts, min_count):
    names = [parse_cell(text)[0] for text in texts]
    counter = ValueCounter()
    for batch in (texts[:10], texts[10:]):
        counter.add_values(read_cells(pa.array(batch, pa.string())).values)
    vocabulary, _ = counter.extend_vocabulary(Vocabulary(), min_count, RareCounts())
    frequent_names = [name for name, count in Counter(names).items() if name and count >= min_count]
    assert vocabulary.text.split("\n")[:-1] == frequent_names
    codes, values = read_cells(pa.array(texts, pa.string()))
    expected = [frequent_names.index(name) if name in frequent_names else -1 for name in names]
    assert vocabulary.find_indices(values.keys)[codes].tolist() == expected


def test_feature_hash_is_stable():
    keys = read_cells(pa.array(["a", "a longer value"])).values.keys
    assert hash_keys(keys, 1, 20).tolist() == [938537, 574229]
