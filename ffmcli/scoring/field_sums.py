"""The decomposition of a row's score by field, for ranking, explanation and inspection.

Let S[f, g] be the sum of xᵢvᵢ over the entries of field f, where vᵢ is the latent vector for the
target field g. The pairs between two fields contribute r[f, g] ⟨S[f, g], S[g, f]⟩. A model without
field-aware vectors uses the same vᵢ for all target fields.
"""

import threading
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from ffmcli.data.chunk import Entries
from ffmcli.data.packing import EntryFeed, pack_rows
from ffmcli.data.rows import QUAD, Packer, Packing, Rows
from ffmcli.kernels.intrinsics import get_element, to_int64
from ffmcli.kernels.jit import bind_first_signature, method
from ffmcli.kernels.vector import fma, load_like, splat_quarter, store_vector, sum_lanes
from ffmcli.models.base.tensors import Tensor
from ffmcli.models.trained import TrainedModel


def build_sorted_packing(model: TrainedModel) -> Packing:
    """Return the model's packing, changed to sort entries by field and add no fillers."""
    field_groups = np.zeros(len(model.features.fields) + 2 * QUAD, np.int32)
    return model.layout.packing._replace(by_field=True, field_groups=field_groups, group_count=1)


def list_latent_tensors(model: TrainedModel) -> list[Tensor]:
    """Return the tensors of latent vectors, with offsets of the shape [fields or 1, factors]."""
    pair_term = model.layout.pair_term
    tensors = [model.layout.tensors[name] for name in pair_term.tensors] if pair_term else []
    return [replace(tensor, offsets=np.atleast_2d(tensor.offsets)) for tensor in tensors]


class FieldSorter:
    """A thread-safe packer of rows whose entries are sorted by field."""

    def __init__(self, model: TrainedModel) -> None:
        self._packing = build_sorted_packing(model)
        self._index = model.index
        self._status_counts = model.create_status_counts()
        self._pack = bind_first_signature(pack_rows)
        self._thread_state = threading.local()

    def pack_rows(self, entries: Entries, has_fields: bool = True) -> Rows:
        """Pack `entries`. The result is valid until this thread's next call."""
        row_count, entry_count = len(entries.starts) - 1, len(entries.ids)
        packer = self._thread_state.packer = Packer.allocate(
            self._packing, row_count, entry_count, getattr(self._thread_state, "packer", None)
        )
        feed = EntryFeed(entries, has_fields, self._index, self._status_counts)
        self._pack(feed, row_count, packer)
        return packer.rows


class FieldSums(NamedTuple):
    """The per-field sums of one row. They are zero for absent fields."""

    # int64 [fields + 1]: the indices of the present fields. The last element is their count.
    present_fields: np.ndarray
    vectors: np.ndarray  # float32: S, indexed by `LatentVectors.get_sum_offset`
    linear: np.ndarray  # float64 [fields]
    within_field_pairs: np.ndarray  # float64 [fields]: the pair terms within each field
    squares: np.ndarray  # float64 [fields]: Σx²


class LatentVectors(NamedTuple):
    """A model's weights, addressed by feature. All models store factors in runs of four."""

    weights: np.ndarray
    linear_offset: int  # the offset of the linear weights, or -1 if there are none
    stride: int
    offsets: np.ndarray  # int64 [fields or 1, runs]
    pair_weights: np.ndarray  # float32 [fields, fields]: r; empty if all are 1

    @classmethod
    def from_model(cls, model: TrainedModel) -> Self:
        pair_term, linear = model.layout.pair_term, model.layout.tensors.get("linear")
        stride, offsets, upper = 0, np.zeros((1, 0), np.int64), np.zeros((0, 0), np.float32)
        if tensors := list_latent_tensors(model):
            stride = tensors[0].stride
            offsets = np.hstack([tensor.offsets[:, ::QUAD] for tensor in tensors]).copy()
        if pair_term and pair_term.field_weights:
            upper = model.read_tensor(pair_term.field_weights)
        pair_weights = np.triu(upper) + np.triu(upper, 1).T
        linear_offset = int(linear.offsets) if linear else -1
        return cls(model.weights, linear_offset, stride, offsets, pair_weights)

    def allocate_sums(self, field_count: int) -> FieldSums:
        vectors = np.zeros(field_count * self.offsets.size * QUAD, np.float32)
        return FieldSums(np.zeros(field_count + 1, np.int64), vectors, *np.zeros((3, field_count)))

    @method
    def get_vector_size(self) -> int:
        return QUAD * self.offsets.shape[1]

    @method
    def get_target_index(self, target_field: int) -> int:
        return target_field if len(self.offsets) > 1 else 0

    @method
    def get_sum_offset(self, field: int, target_field: int) -> int:
        return (
            field * len(self.offsets) + self.get_target_index(target_field)
        ) * self.get_vector_size()

    @method
    def get_pair_weight(self, field: int, other_field: int) -> np.float32:
        return self.pair_weights[field, other_field] if len(self.pair_weights) else np.float32(1)

    @method
    def compute_pair_term(
        self, left: np.ndarray, right: np.ndarray, field: int, other_field: int
    ) -> np.float32:
        """Return r[f, g] ⟨left[f, g], right[g, f]⟩ for arrays that are laid out like S."""
        product = zero = splat_quarter(0.0)
        left_offset, right_offset = (
            self.get_sum_offset(field, other_field),
            self.get_sum_offset(other_field, field),
        )
        for offset in range(0, self.get_vector_size(), QUAD):
            product = fma(
                load_like(left, left_offset + offset, zero),
                load_like(right, right_offset + offset, zero),
                product,
            )
        return sum_lanes(product) * self.get_pair_weight(field, other_field)

    @method
    def sum_fields(self, rows: Rows, row: int, factor: float, out: FieldSums) -> int:
        """Write the sums of `row` to `out`, with its values multiplied by `factor`.

        Return the number of the model's fields that are present in the row.
        """
        field_size, present_count, zero = QUAD * self.offsets.size, 0, splat_quarter(0.0)
        for field in out.present_fields[: out.present_fields[-1]]:
            out.linear[field] = out.within_field_pairs[field] = out.squares[field] = 0
            for offset in range(field * field_size, (field + 1) * field_size, QUAD):
                store_vector(out.vectors, offset, zero)
        for entry in range(*rows.get_row_span(row)):
            field, feature = to_int64(rows.fields[entry]), to_int64(rows.features[entry])
            if field >= len(out.linear):
                break
            value, feature_offset = np.float32(rows.values[entry] * factor), feature * self.stride
            if present_count and out.present_fields[present_count - 1] == field:
                run_offsets, offset = (
                    self.offsets[self.get_target_index(field)],
                    self.get_sum_offset(field, field),
                )
                for run in range(len(run_offsets)):
                    term = load_like(self.weights, feature_offset + run_offsets[run], zero) * value
                    pairs = sum_lanes(term * load_like(out.vectors, offset + QUAD * run, zero))
                    out.within_field_pairs[field] += pairs * self.get_pair_weight(field, field)
            else:
                out.present_fields[present_count], present_count = field, present_count + 1
            out.squares[field] += value * value
            if self.linear_offset >= 0:
                out.linear[field] += self.weights[self.linear_offset + feature] * value
            for run in range(self.offsets.size):
                offset = field * field_size + QUAD * run
                weight_offset = feature_offset + get_element(self.offsets, run)
                sums = load_like(out.vectors, offset, zero)
                store_vector(
                    out.vectors,
                    offset,
                    fma(load_like(self.weights, weight_offset, zero), value, sums),
                )
        out.present_fields[-1] = present_count
        return present_count
