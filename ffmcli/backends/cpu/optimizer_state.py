"""The optimizers of a training run, and their state arrays."""

import numpy as np

from ffmcli.backends.cpu.rowwise import RowwiseAdaGrad
from ffmcli.config.settings import Settings
from ffmcli.kernels.optimizers import AdaGrad, Ftrl, Optimizer, Sgd
from ffmcli.models.trained import TrainedModel

_MIN_ROWWISE_L2 = 1e-12  # its steps divide by λ, and a penalty this small is lost to rounding
_ALIGNMENT_BLOCK_SIZE = 1 << 16  # in weights


def get_initial_state_values(settings: Settings) -> dict[str, float]:
    """Return the name and the initial value of each array of the optimizer state."""
    if settings.optimizer == "ftrl":
        return {"ftrl_n": 0.0, "ftrl_z": 0.0}
    names = {"adagrad": ["adagrad"], "rowwise": ["adagrad", "rowwise"], "sgd": []}
    return dict.fromkeys(names[settings.optimizer], settings.accumulator)


def create_optimizers(
    model: TrainedModel, settings: Settings
) -> tuple[Optimizer, Optimizer, Optimizer]:
    """Return the optimizers of the bias (unpenalized), the linear term and the interactions."""

    def create_optimizer(lr: float, l2: float, l1: float) -> Optimizer:
        rate, state = np.float32(lr), model.state
        if settings.optimizer == "sgd":
            return Sgd(rate, np.float32(l2))
        if settings.optimizer != "ftrl":
            return AdaGrad(rate, np.float32(l2), state["adagrad"])
        beta = np.float32(max(settings.ftrl_beta, 1e-12))  # avoids 0/0 for an untouched weight
        return Ftrl(rate, np.float32(l2), state["ftrl_n"], state["ftrl_z"], np.float32(l1), beta)

    return (
        create_optimizer(min(settings.lr, settings.bias_lr), 0, 0),
        create_optimizer(settings.lr * settings.linear_lr, settings.l2, settings.l1),
        create_optimizer(settings.lr, settings.l2, settings.l1),
    )


def create_rowwise_optimizer(model: TrainedModel, settings: Settings) -> RowwiseAdaGrad | None:
    """Return the row-wise optimizer of the interactions, if `model` has its state."""
    if "rowwise" not in model.state:
        return None
    accumulators = model.state["rowwise"][model.layout.sections[1]]
    rate, l2, inverse_size = map(
        np.float32,
        (settings.lr, max(settings.l2, _MIN_ROWWISE_L2), model.layout.squared_norm_scale),
    )
    return RowwiseAdaGrad(rate, l2, accumulators, inverse_size, np.empty(0, np.float32))


def align_state(model: TrainedModel, settings: Settings) -> None:
    """Make FTRL's state, which determines the weights, agree with weights that were assigned."""
    for optimizer, section in zip(
        create_optimizers(model, settings), model.layout.sections, strict=True
    ):
        if isinstance(optimizer, Ftrl):
            start, end, _ = section.indices(len(model.weights))
            for offset in range(start, end, _ALIGNMENT_BLOCK_SIZE):
                block = slice(offset, min(offset + _ALIGNMENT_BLOCK_SIZE, end))
                optimizer.align_state(model.training_weights, block)
