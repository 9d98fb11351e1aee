"""A vectorized pandas converter that formats each distinct value once.

Usage: python benchmarks/convert_pandas.py TABLE OUT
"""

import sys

import numpy as np
import pandas as pd


def convert_table(table_path, output_path):
    frame = pd.read_csv(table_path)
    entries = {"label": frame.pop("label")}
    first_id = 0
    for field, (name, column) in enumerate(frame.items()):
        if name.startswith("I"):
            column = np.floor(np.log1p(column) ** 2)
        codes, values = pd.factorize(column, use_na_sentinel=False)
        tokens = np.array([f"{field}:{first_id + code}:1" for code in range(len(values))], object)
        entries[name] = pd.Series(tokens[codes], dtype=object)
        first_id += len(values)
    pd.DataFrame(entries).to_csv(output_path, sep=" ", header=False, index=False)


if __name__ == "__main__":
    convert_table(*sys.argv[1:])
