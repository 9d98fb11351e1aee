"""Logistic or linear regression, which has only the bias and the linear term."""

from ffmcli.models.base.definition import Interactions, ModelDefinition, ScaledDefault

MODEL = ModelDefinition(
    lambda *_: Interactions(),
    defaults={
        "lr": ScaledDefault(0.7, sparse_power=0.1, dense_power=0.1),
        "l2": ScaledDefault(8e-5, width_power=-0.75, sparse_power=-0.85, dense_power=-0.85),
        "accumulator": ScaledDefault(1.5, width_power=-0.2, sparse_power=-0.6, dense_power=-0.6),
    },
    supports_blending=True,
    ranking_defaults={"lr": 0.2, "l2": 0.0, "accumulator": 5.0},
)
