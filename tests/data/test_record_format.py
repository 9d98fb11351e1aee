import numpy as np
import pytest

from ffmcli.data.record_format import (
    PADDING,
    CodedRows,
    count_record_words,
    read_record,
    write_records,
)
from ffmcli.kernels.jit import kernel


@kernel
def decode_records(words, decoded):
    offset = 0
    for row in range(len(decoded.is_ordered)):
        record = read_record(words, offset)
        decoded.is_ordered[row] = record.is_ordered
        decoded.starts[row + 1] = decoded.starts[row] + record.entry_count
        for entry in range(record.entry_count):
            decoded.codes[decoded.starts[row] + entry] = record.get_code(entry)
            decoded.values[decoded.starts[row] + entry] = record.get_value(entry)
        offset = record.get_end_offset()
    return offset


@pytest.mark.parametrize("bits", [1, 7, 16, 18, 31])
@pytest.mark.parametrize("has_values", [False, True])
def test_records_round_trip(bits, has_values):
    random = np.random.default_rng(bits)
    starts = np.cumsum([0, *random.integers(40, size=200)])
    codes = random.integers(2**bits, size=starts[-1], dtype=np.uint32)
    values = random.random(starts[-1] * has_values, np.float32)
    rows = CodedRows(starts, codes, values, random.random(200) < 0.5)
    size = count_record_words(np.diff(starts), bits, has_values, False).sum()
    words = np.full(size + PADDING, 2**32 - 1, np.uint32)
    write_records(rows, np.ones((2, 200), np.float32), np.empty(0), bits, words)

    expected = rows._replace(values=values if has_values else np.ones(len(codes), np.float32))
    decoded = CodedRows(*map(np.zeros_like, expected))
    assert decode_records(words, decoded) == size
    assert all(map(np.array_equal, decoded, expected))
