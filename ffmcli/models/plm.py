"""Large-scale piece-wise linear model (Gai et al. 2017): p = Σ_m softmax(Ux)_m σ(w_m·x).

The gates U softly assign the rows to regions, and each region has a linear expert w_m. The
score is the logit of p, to which the shared bias is added. For regression it is
Σ_m softmax(Ux)_m w_m·x. One vector holds 16 regions.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ffmcli.data.features import Features
from ffmcli.kernels.intrinsics import get_element, to_int64
from ffmcli.kernels.jit import method
from ffmcli.kernels.optimizers import PerWeightRates, prefetch_weights
from ffmcli.kernels.vector import (
    LANES,
    exp,
    fma,
    load_vector,
    sigmoid,
    splat,
    store_vector,
    sum_lanes,
)
from ffmcli.losses.binary import compute_probabilities
from ffmcli.models.base.batch import EntryQueue, RowBatch, add_to_element
from ffmcli.models.base.definition import (
    Interactions,
    ModelDefinition,
    ScaledDefault,
    SizeParameter,
    VectorPairs,
)
from ffmcli.models.base.linear import get_feature_capacity
from ffmcli.models.base.spec import ModelSpec
from ffmcli.models.base.tensors import Tensor, WeightAllocator


class Plm(NamedTuple):
    """The PLM kernel.

    A feature's weights are its gates followed by its experts, each `len(region_mask)` floats.
    """

    start: int
    region_mask: np.ndarray  # float32: 1 per region, padded with 0 to a multiple of LANES
    is_binary: bool

    @method
    def get_weight_offset(self, feature: int) -> int:
        return self.start + 2 * len(self.region_mask) * to_int64(feature)

    @method
    def compute_mixture(self, weights: np.ndarray, batch: RowBatch, row: int) -> np.float32:
        """Return the score of `row`.

        Its gradients with respect to Ux and then w·x are saved for the update.
        """
        width, scratch = len(self.region_mask), batch.scratch
        if len(batch.saved):
            scratch = batch.saved[2 * width * (row - batch.origin) :]
        gate_total = np.float32(0)
        for lane in range(0, width, LANES):
            gate = expert = splat(0.0)
            for entry in range(*batch.rows.get_row_span(row)):
                offset = self.get_weight_offset(get_element(batch.rows.features, entry)) + lane
                value = get_element(batch.rows.values, entry)
                gate = fma(load_vector(weights, offset), value, gate)
                expert = fma(load_vector(weights, offset + width), value, expert)
            gate_weight = exp(gate) * load_vector(self.region_mask, lane)
            gate_total += sum_lanes(gate_weight)
            store_vector(scratch, lane, gate_weight)
            store_vector(scratch, width + lane, expert)

        # p and 1 - p are summed separately for precision. For regression, `positive` is the score.
        positive = negative = np.float32(0)
        for lane in range(0, width, LANES):
            gate_weight, expert = (
                load_vector(scratch, lane) / gate_total,
                load_vector(scratch, width + lane),
            )
            positive += sum_lanes(gate_weight * (sigmoid(expert) if self.is_binary else expert))
            negative += sum_lanes(gate_weight * sigmoid(0.0 - expert))

        for lane in range(0, width, LANES):
            gate_weight, expert = (
                load_vector(scratch, lane) / gate_total,
                load_vector(scratch, width + lane),
            )
            if self.is_binary:
                expert_positive, expert_negative = sigmoid(expert), sigmoid(0.0 - expert)
                store_vector(
                    scratch,
                    lane,
                    gate_weight * (expert_positive / positive - expert_negative / negative),
                )
                store_vector(
                    scratch,
                    width + lane,
                    gate_weight
                    * (
                        expert_positive / positive * expert_negative
                        + expert_negative / negative * expert_positive
                    ),
                )
            else:
                store_vector(scratch, lane, gate_weight * (expert - positive))
                store_vector(scratch, width + lane, gate_weight)
        return np.float32(math.log(positive / negative)) if self.is_binary else positive

    @method
    def score_batch(self, weights: np.ndarray, batch: RowBatch) -> None:
        for row in range(batch.first, batch.last):
            score = self.compute_mixture(weights, batch, row)
            add_to_element(batch.scores, row - batch.origin, score)

    @method
    def update_entries(
        self, weights: np.ndarray, batch: RowBatch, queue: EntryQueue, optimizer: PerWeightRates
    ) -> None:
        size = 2 * len(self.region_mask)
        for queue_offset in queue.get_offsets():
            next_offset = self.get_weight_offset(queue.get_prefetch_feature(queue_offset))
            feature, value, index, _ = queue.get_entry(queue_offset)
            factor = get_element(batch.score_gradients, index) * value
            for lane in range(0, size, LANES):
                prefetch_weights(weights, next_offset + lane, optimizer)
                gradient = load_vector(batch.saved, size * index + lane) * factor
                optimizer.step(weights, self.get_weight_offset(feature) + lane, gradient)


def _compute_score(mixes_probabilities: bool, gates: Any, experts: Any) -> Any:
    gate_weights = np.exp(np.minimum(np.maximum(gates, -80), 80))
    gate_weights = gate_weights / gate_weights.sum(1, keepdims=True)
    if not mixes_probabilities:
        return (gate_weights * experts).sum(1)
    positive, negative = (
        (gate_weights * compute_probabilities(logits)).sum(1) for logits in (experts, -experts)
    )
    return np.log(positive / negative)


def _compute_gradient(mixes_probabilities: bool, sums: np.ndarray) -> np.ndarray:
    """Return the gradient of the score with respect to `sums`, which holds Ux and then w·x."""
    gates, experts = np.split(sums, 2, axis=1)
    gate_weights = np.exp(gates - gates.max(axis=1, keepdims=True))
    gate_weights /= gate_weights.sum(axis=1, keepdims=True)
    if not mixes_probabilities:
        mixture = (gate_weights * experts).sum(axis=1, keepdims=True)
        return np.hstack([gate_weights * (experts - mixture), gate_weights])
    expert_positive = compute_probabilities(experts)
    expert_negative = compute_probabilities(-experts)
    positive, negative = (
        gate_weights * probabilities / (gate_weights * probabilities).sum(axis=1, keepdims=True)
        for probabilities in (expert_positive, expert_negative)
    )
    return np.hstack([positive - negative, positive * expert_negative + negative * expert_positive])


def build_interactions(
    spec: ModelSpec, features: Features, allocator: WeightAllocator
) -> Interactions:
    width = math.ceil(spec.regions / LANES) * LANES
    start = allocator.allocate(2 * width * get_feature_capacity(features))
    gates = start + np.arange(spec.regions)
    region_mask = (np.arange(width) < spec.regions).astype(np.float32)
    return Interactions(
        {
            "gates": Tensor(len(features), 2 * width, gates, has_random_init=True),
            "experts": Tensor(len(features), 2 * width, gates + width, has_random_init=True),
        },
        VectorPairs(
            ("gates", "experts"),
            score=partial(_compute_score, spec.loss.is_classification),
            gradient=partial(_compute_gradient, spec.loss.is_classification),
        ),
        row_kernel=Plm(start, region_mask, spec.loss.is_classification),
        row_cost=width / LANES * (5 + features.entries_per_row.sum() / 2),
        saved_per_row=2 * width,
        scratch_size=2 * width,
        has_linear=False,
    )


MODEL = ModelDefinition(
    build_interactions,
    defaults={
        "regions": 12,
        "lr": 1.4,
        "l2": ScaledDefault(1.6e-5, width_power=-1.3, sparse_power=-0.6, dense_power=-0.6),
        "accumulator": ScaledDefault(0.07, width_power=-0.4, sparse_power=-0.1, dense_power=-0.1),
        "init_scale": 0.6,
    },
    size=SizeParameter("regions", tuning_range=(2, 32)),
)
