"""Tests of the concatenation of checksums against zlib."""

import zlib
from functools import reduce

from hypothesis import example, given
from hypothesis import strategies as st

from ffmcli.formats.checksum import Checksum


@given(st.lists(st.binary()))
@example([b"a", b"", b"xyz" * 1_000_001])
def test_concatenated_checksums_equal_checksum_of_concatenation(chunks):
    content = b"".join(chunks)
    checksum = reduce(Checksum.concatenate, map(Checksum.from_bytes, chunks), Checksum())
    assert checksum == (zlib.crc32(content), len(content))
