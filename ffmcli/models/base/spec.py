"""The parameters, other than the weights, that determine a model's score."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ffmcli.compat.presets import FFMCLI, PRESETS, Preset
from ffmcli.config.settings import DEFAULT_MODEL, TASKS
from ffmcli.losses.base import Loss
from ffmcli.losses.registry import get_loss


@dataclass(frozen=True)
class ModelSpec:
    """A model's type and structure, which files store under the key `design`.

    Of `factors`, `regions` and `pair_bits`, those that the model does not use are 0.
    """

    model_type: str = DEFAULT_MODEL
    task: str = TASKS[0]
    factors: int = 0
    regions: int = 0
    pair_bits: int = 0  # pairs are hashed into 2^pair_bits weights
    normalize: bool = True
    dialect: str = FFMCLI.name  # the name of the preset whose formulas apply
    label_mean: float = 0.0  # regression predicts label_mean + label_scale * score
    label_scale: float = 1.0

    def to_json(self) -> dict[str, Any]:
        """Map each field, in order, to its key in model files. The keys must never change."""
        return {
            "kind": self.model_type,
            "task": self.task,
            "factors": self.factors,
            "regions": self.regions,
            "pair_bits": self.pair_bits,
            "normalize": self.normalize,
            "dialect": self.dialect,
            "label_mean": self.label_mean,
            "label_scale": self.label_scale,
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Invert `to_json`. A missing key takes its default; an unknown one raises TypeError."""
        return cls(*(cls().to_json() | content).values())

    @property
    def preset(self) -> Preset:
        return PRESETS[self.dialect]

    def unscale_scores(self, scores: np.ndarray) -> np.ndarray:
        """Convert a kernel's `scores` to logits, or to values in the unit of the labels."""
        return scores.astype(np.float64) * self.label_scale + self.label_mean

    @property
    def loss(self) -> Loss:
        return get_loss(self.task, self.preset)
