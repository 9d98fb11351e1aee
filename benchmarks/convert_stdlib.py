"""A single-pass converter that uses only `csv` and `dict`, with logarithmic bins for counts.

Usage: python benchmarks/convert_stdlib.py TABLE OUT
"""

import csv
import math
import sys


def convert_table(table_path, output_path):
    ids = {}
    with open(table_path, newline="") as source, open(output_path, "w") as target:
        rows = csv.reader(source)
        is_count = [name.startswith("I") for name in next(rows)[1:]]
        for label, *cells in rows:
            entries = [label]
            for field, cell in enumerate(cells):
                if is_count[field] and cell and int(cell) > 2:
                    cell = int(math.log(int(cell)) ** 2)
                entries.append(f"{field}:{ids.setdefault((field, cell), len(ids))}:1")
            target.write(" ".join(entries) + "\n")


if __name__ == "__main__":
    convert_table(*sys.argv[1:])
