"""Convert train.ffm and valid.ffm in the working directory to CSV, Parquet and NumPy files.

Every row must have one entry in each field. A field whose values are all 1 becomes a column of
categories, and any other a column of numbers.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet
from scipy import sparse


def write_input_formats(split: str) -> None:
    labels, *entries = csv.read_csv(
        f"{split}.ffm",
        csv.ReadOptions(autogenerate_column_names=True),
        csv.ParseOptions(delimiter=" "),
    ).columns
    entry_tokens = [pc.split_pattern(column, ":") for column in entries]
    ids = np.column_stack([pc.list_element(tokens, 1).cast(pa.int32()) for tokens in entry_tokens])
    values = np.column_stack(
        [pc.list_element(tokens, 2).cast(pa.float32()) for tokens in entry_tokens]
    )

    columns = {"label": labels}
    for field, field_values in enumerate(values.T):
        names = pc.binary_join_element_wise("v", pc.list_element(entry_tokens[field], 1), "")
        columns[f"c{field}"] = names if (field_values == 1).all() else field_values
    table = pa.table(columns)
    csv.write_csv(table, f"{split}.csv", csv.WriteOptions(quoting_style="none"))
    parquet.write_table(table, f"{split}.parquet")

    fields = np.zeros(ids.max() + 1, np.int32)
    fields[ids] = np.arange(len(entries))
    offsets = np.arange(0, ids.size + 1, len(entries))
    matrix = sparse.csr_matrix((values.ravel(), ids.ravel(), offsets))
    sparse.save_npz(f"{split}.sparse.npz", matrix, compressed=False)
    np.savez(f"{split}.npz", labels=labels.to_numpy(), values=values, fields=fields)


if __name__ == "__main__":
    write_input_formats("train")
    write_input_formats("valid")
