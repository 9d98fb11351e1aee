"""Write a synthetic table shaped like Criteo's: a label, 13 counts and 26 hashed categories.

Usage: python benchmarks/convert_table.py OUT ROWS
"""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv

COUNT_COLUMNS = [f"I{index}" for index in range(1, 14)]
CATEGORY_COLUMNS = [f"C{index}" for index in range(1, 27)]
BATCH_ROWS = 100_000


def make_batch(random, row_count):
    columns = {"label": pa.array((random.random(row_count) < 0.25).astype(np.int8))}
    for index, name in enumerate(COUNT_COLUMNS):
        counts = random.lognormal(index % 7, 1.5, row_count).astype(np.int64)
        columns[name] = pa.array(counts, mask=random.random(row_count) < 0.15 * (index % 4))
    for index, (name, cardinality) in enumerate(
        zip(CATEGORY_COLUMNS, np.geomspace(3, 1e7, 26), strict=True)
    ):
        ranks = random.zipf(1.25, row_count) % round(cardinality)
        hashes = ((ranks + index * 10**7 + 1) * 2654435761 % 2**32).astype(">u4")
        digits = np.frombuffer(hashes.tobytes().hex().encode(), "S8")
        columns[name] = pa.array(digits, mask=random.random(row_count) < 0.2 * (index % 3 == 0))
    return pa.table(columns)


def write_table(path, row_count):
    random = np.random.default_rng(0)
    write_options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    with open(path, "wb") as file:
        file.write(",".join(["label", *COUNT_COLUMNS, *CATEGORY_COLUMNS]).encode() + b"\n")
        for offset in range(0, row_count, BATCH_ROWS):
            pyarrow.csv.write_csv(
                make_batch(random, min(BATCH_ROWS, row_count - offset)), file, write_options
            )


if __name__ == "__main__":
    write_table(sys.argv[1], int(sys.argv[2]))
