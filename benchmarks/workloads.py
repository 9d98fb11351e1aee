"""Seeded synthetic click logs in libffm format: `python -m benchmarks.workloads [NAME]...`.

Within a field, values follow a Zipf law. Labels come from planted linear and pair effects. Rows
are drawn block by block, once to count the values and once to write them, so memory does not grow
with the number of rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

SPLITS = ("train", "valid")
CELLS_PER_BLOCK = 1_000_000
CLICK_RATE = 0.25
EFFECT_COUNT = 65_521  # Values share this many effects. It is prime, so no two fields align.
LINEAR_STD, PAIR_STD = 0.9, 0.8  # Standard deviations of the logit terms.
SMALL_ROWS = 2_000


@dataclass(frozen=True)
class Workload:
    row_count: int  # Training rows. The validation set has a fifth as many.
    cardinalities: tuple[int, ...]  # The number of possible values in each field.
    exponent: float = 1.25  # The Zipf exponent; 0 is uniform.
    min_count: int = 2  # Rarer values, and those new in validation, share one id per field.
    field_probability: float = 1.0  # The probability that a row has a given field.
    multi_field_count: int = 0  # This many trailing fields have several entries.
    entry_count_range: tuple[int, int] = (1, 3)  # Inclusive, for each multi-valued field.
    real_field_count: int = 0  # This many leading fields have values other than 1.
    hash_size: int | None = None
    regression: bool = False
    seed: int = 0


def make_cardinalities(field_count: int, low: int, high: int) -> tuple[int, ...]:
    """Return log-spaced cardinalities from `low` to `high`, shuffled."""
    sizes = np.geomspace(low, high, field_count).round().astype(int)
    return tuple(np.random.default_rng(0).permutation(sizes).tolist())


CRITEO = Workload(
    1_000_000, make_cardinalities(16, 3, 1_000) + make_cardinalities(23, 30, 10_000_000)
)
MAIN_WORKLOADS = {
    "criteo": CRITEO,
    "avazu": Workload(
        1_000_000, make_cardinalities(19, 4, 10_500) + make_cardinalities(3, 30_000, 6_000_000)
    ),
    "narrow": Workload(3_000_000, (1_000, 9_000, 45_000, 24, 7, 20_000, 300, 50)),
    "ragged": Workload(
        700_000,
        make_cardinalities(14, 5, 200_000),
        field_probability=0.85,
        multi_field_count=2,
        real_field_count=9,
    ),
    "hashed": replace(CRITEO, hash_size=1_000_000),
}
SHAPES = {
    "plain": Workload(700_000, make_cardinalities(16, 3, 100_000), seed=1),
    "fields5": Workload(3_500_000, make_cardinalities(5, 10, 100_000)),
    "fields100": Workload(70_000, make_cardinalities(100, 3, 100_000)),
    "entries300": Workload(
        10_000,
        make_cardinalities(10, 1_000, 50_000),
        multi_field_count=10,
        entry_count_range=(30, 30),
    ),
    "ids5m": Workload(1_600_000, (10, 200) + (3_100_000,) * 4, exponent=0, min_count=1),
    "real": Workload(600_000, (1,) * 24, real_field_count=24),
    "sparse300": Workload(400_000, make_cardinalities(300, 3, 300), field_probability=20 / 300),
    "regression": Workload(1_000_000, make_cardinalities(16, 3, 100_000), regression=True),
}
WORKLOADS = (
    MAIN_WORKLOADS
    | {
        f"{name}-10m": replace(MAIN_WORKLOADS[name], row_count=10**7)
        for name in ("criteo", "narrow")
    }
    | {f"{name}-large": shape for name, shape in SHAPES.items()}
    | {
        f"{name}-small": replace(shape, row_count=SMALL_ROWS)
        for name, shape in (MAIN_WORKLOADS | SHAPES).items()
    }
)


class Block(NamedTuple):
    """Rows in CSR layout: row i has the entries from offsets[i] to offsets[i + 1]."""

    offsets: np.ndarray
    fields: np.ndarray
    keys: np.ndarray  # Raw value indices, unique across fields.
    values: np.ndarray


def sample_zipf_ranks(uniform: np.ndarray, sizes: np.ndarray, exponent: float) -> np.ndarray:
    """Return zero-based Zipf ranks by inverting the continuous CDF at `uniform`.

    The lower bound is chosen so that rank 0 has its exact probability.
    """
    power = 1 - exponent
    low, high = 1.5**power - power, (sizes + 0.5) ** power
    ranks = ((low + uniform * (high - low)) ** (1 / power) - 0.5).astype(np.int32)
    return np.minimum(ranks, sizes - 1)


def iter_blocks(workload: Workload, split: str) -> Iterator[Block]:
    rng = np.random.default_rng([workload.seed, SPLITS.index(split)])
    sizes = np.array(workload.cardinalities, np.int32)
    first_keys = np.cumsum(sizes) - sizes
    row_count = workload.row_count if split == "train" else workload.row_count // 5
    rows_per_block = CELLS_PER_BLOCK // (
        len(sizes) + workload.multi_field_count * workload.entry_count_range[1]
    )
    for start in range(0, row_count, rows_per_block):
        counts = np.ones((min(rows_per_block, row_count - start), len(sizes)), np.intp)
        multi_counts = counts[:, len(sizes) - workload.multi_field_count :]
        multi_counts[:] = rng.integers(
            *workload.entry_count_range, multi_counts.shape, endpoint=True
        )
        if workload.field_probability < 1:
            counts *= rng.random(counts.shape) < workload.field_probability
            counts[~counts.any(axis=1), 0] = 1  # xLearn crashes on a row without entries
        fields = np.tile(np.arange(len(sizes)), len(counts)).repeat(counts.ravel())
        keys = first_keys[fields] + sample_zipf_ranks(
            rng.random(len(fields)), sizes[fields], workload.exponent
        )
        values = np.ones(len(fields))
        is_real = fields < workload.real_field_count
        values[is_real] = rng.integers(1, 1000, is_real.sum()) / 1000
        yield Block(np.append(0, counts.sum(axis=1).cumsum()), fields, keys, values)


def assign_feature_ids(workload: Workload) -> np.ndarray:
    """Return the id of every key. A field's ids are consecutive and not sorted by frequency."""
    rng = np.random.default_rng([workload.seed, 2])
    counts = np.zeros(sum(workload.cardinalities), np.int32)
    for block in iter_blocks(workload, "train"):
        np.add.at(counts, block.keys, np.int32(1))
    ids, next_id = [], 0
    for field_counts in np.split(counts, np.cumsum(workload.cardinalities)[:-1]):
        frequent_keys = np.flatnonzero(field_counts >= workload.min_count)
        field_ids = np.full(len(field_counts), next_id + len(frequent_keys), np.int32)
        field_ids[frequent_keys] = next_id + rng.permutation(len(frequent_keys))
        ids.append(field_ids)
        next_id = int(field_ids.max()) + 1
    if workload.hash_size:
        return rng.integers(workload.hash_size, size=next_id, dtype=np.int32)[np.concatenate(ids)]
    return np.concatenate(ids)


class GroundTruthModel:
    """The label generator: linear terms and a rank-2 factorization machine over raw values."""

    def __init__(self, workload: Workload) -> None:
        self.regression = workload.regression
        self.rng = np.random.default_rng([workload.seed, 3])
        self.effects = self.rng.standard_normal((3, EFFECT_COUNT))
        terms = self.compute_terms(next(iter_blocks(workload, "train")))
        self.weights = np.array([LINEAR_STD, PAIR_STD]) / terms.std(axis=1)
        scores = self.weights @ terms
        self.bias = -scores.mean()
        for _ in range(30):
            self.bias += 4 * (CLICK_RATE - compute_sigmoid(scores + self.bias).mean())

    def compute_terms(self, block: Block) -> np.ndarray:
        """Return each row's linear term and pairwise term."""
        effects = self.effects.take(block.keys % EFFECT_COUNT, axis=1) * block.values
        sums = np.add.reduceat(effects, block.offsets[:-1], axis=1)
        squares = np.add.reduceat(effects[1:] ** 2, block.offsets[:-1], axis=1)
        return np.array([sums[0], (sums[1:] ** 2 - squares).sum(axis=0)])

    def sample_labels(self, block: Block) -> np.ndarray:
        scores = self.weights @ self.compute_terms(block) + self.bias
        if self.regression:
            return self.rng.normal(scores + 4, 0.5).round(2)
        return (self.rng.random(len(scores)) < compute_sigmoid(scores)).astype(np.int8)


def compute_sigmoid(scores: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-scores))


def format_libffm(labels: np.ndarray, block: Block, ids: np.ndarray) -> pa.Buffer:
    def to_strings(array: np.ndarray) -> pa.Array:
        return pa.array(array).cast(pa.string())

    values = "1" if (block.values == 1).all() else to_strings(block.values)
    entries = pc.binary_join_element_wise(
        to_strings(block.fields), to_strings(ids[block.keys]), values, ":"
    )
    row_texts = pc.binary_join(pa.ListArray.from_arrays(block.offsets, entries), " ")
    lines = pc.binary_join_element_wise(to_strings(labels), " ", row_texts, "\n", "")
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer()


def get_paths(stem: Path) -> list[Path]:
    return [Path(f"{stem}.{split}.ffm") for split in SPLITS]


def write_workload(workload: Workload, stem: Path) -> int:
    """Write STEM.train.ffm and STEM.valid.ffm, and return the number of distinct ids."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    ids, ground_truth = assign_feature_ids(workload), GroundTruthModel(workload)
    for split, path in zip(SPLITS, get_paths(stem), strict=True):
        unfinished = path.with_suffix(".part")
        with unfinished.open("wb") as file:
            for block in iter_blocks(workload, split):
                file.write(format_libffm(ground_truth.sample_labels(block), block, ids))
        unfinished.replace(path)
    return np.count_nonzero(np.bincount(ids))


def ensure_files(name: str, output_directory: Path) -> list[Path]:
    """Return a workload's training and validation paths, and write the files if missing."""
    files = get_paths(output_directory / name)
    if not all(path.exists() for path in files):
        write_workload(WORKLOADS[name], output_directory / name)
    return files


@click.command(epilog=f"NAMES: {', '.join(WORKLOADS)}.")
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)), metavar="[NAMES]...")
@click.option("--output-directory", type=Path, default=".bench", show_default=True)
@click.option(
    "--rows", "row_count", type=click.IntRange(100), help="Write NAME-ROWS, with this many rows."
)
def main(names: tuple[str, ...], output_directory: Path, row_count: int | None) -> None:
    """Write NAME.train.ffm and NAME.valid.ffm; by default for the five main workloads."""
    for name in names or MAIN_WORKLOADS:
        workload = replace(WORKLOADS[name], row_count=row_count or WORKLOADS[name].row_count)
        stem = output_directory / (f"{name}-{row_count}" if row_count else name)
        id_count = write_workload(workload, stem)
        size = get_paths(stem)[0].stat().st_size
        click.echo(
            f"{stem.name}: {workload.row_count:,} rows, {id_count:,} ids, {size / 1e6:.1f} MB"
        )


if __name__ == "__main__":
    main()
