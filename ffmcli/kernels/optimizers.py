"""The update step of each optimizer, for a weight vector of any width.

Optimizer state arrays have the same layout as the weights. A weight whose gradient is zero is not
used by the row, so it is not regularized either.
"""

from typing import NamedTuple

import numpy as np

from ffmcli.kernels.intrinsics import get_element, prefetch
from ffmcli.kernels.jit import inline, method
from ffmcli.kernels.vector import (
    Vector,
    clip,
    fma,
    load_like,
    mask_by_nonzero,
    rsqrt,
    sqrt,
    store_vector,
)


@inline
def _add_l2_penalty(gradient: Vector, weight: Vector, l2: np.float32) -> Vector:
    return mask_by_nonzero(gradient, fma(weight, l2, gradient))


class Sgd(NamedTuple):
    """Stochastic gradient descent: w -= η(g + λw)."""

    rate: np.float32
    l2: np.float32

    @method
    def step(self, weights: np.ndarray, offset: int, gradient: Vector) -> None:
        weight = load_like(weights, offset, gradient)
        gradient = _add_l2_penalty(gradient, weight, self.l2)
        store_vector(weights, offset, fma(gradient, -self.rate, weight))

    @method
    def prefetch_state(self, offset: int) -> None:
        pass


class AdaGrad(NamedTuple):
    """AdaGrad (Duchi et al. 2011): g += λw; G += g²; w -= ηg/√G."""

    rate: np.float32
    l2: np.float32
    squares: np.ndarray  # G

    @method
    def step(self, weights: np.ndarray, offset: int, gradient: Vector) -> None:
        weight = load_like(weights, offset, gradient)
        gradient = _add_l2_penalty(gradient, weight, self.l2)
        squares = fma(gradient, gradient, load_like(self.squares, offset, gradient))
        store_vector(self.squares, offset, squares)
        store_vector(weights, offset, fma(gradient * rsqrt(squares), -self.rate, weight))

    @method
    def prefetch_state(self, offset: int) -> None:
        prefetch(self.squares, offset)


class Ftrl(NamedTuple):
    """FTRL-Proximal (McMahan et al. 2013), with `rate` as its alpha.

    z += g - w(√(n + g²) - √n)/η; n += g²; w = -(z - clip(z, ±λ₁)) / ((β + √n)/η + λ₂).
    """

    rate: np.float32
    l2: np.float32
    squares: np.ndarray  # n
    sums: np.ndarray  # z
    l1: np.float32
    beta: np.float32

    @method
    def step(self, weights: np.ndarray, offset: int, gradient: Vector) -> None:
        inverse_rate = np.float32(1) / self.rate
        previous_squares = load_like(self.squares, offset, gradient)
        squares = fma(gradient, gradient, previous_squares)
        root = sqrt(squares)
        proximal_term = (
            (root - sqrt(previous_squares)) * inverse_rate * load_like(weights, offset, gradient)
        )
        sums = load_like(self.sums, offset, gradient) + gradient - proximal_term
        store_vector(self.squares, offset, squares)
        store_vector(self.sums, offset, sums)
        denominator = fma(root + self.beta, inverse_rate, self.l2)
        store_vector(weights, offset, (clip(sums, -self.l1, self.l1) - sums) / denominator)

    @method
    def prefetch_state(self, offset: int) -> None:
        prefetch(self.squares, offset)
        prefetch(self.sums, offset)

    def align_state(self, weights: np.ndarray, section: slice) -> None:
        """Set z to reproduce `weights[section]`, which the first step would otherwise discard."""
        weight, sums = weights[section], self.sums[section]
        denominator = (self.beta + np.sqrt(self.squares[section])) / self.rate + self.l2
        np.clip(sums, -self.l1, self.l1, out=sums)
        np.copyto(sums, -weight * denominator - np.sign(weight) * self.l1, where=weight != 0)


Optimizer = Sgd | AdaGrad | Ftrl


class EntryGradient(NamedTuple):
    """The gradient `factor * vector` for the weights of a row's entry."""

    entry: int
    vector: Vector
    factor: np.float32
    is_dense: bool  # whether the row uses all of the weights, so that none needs a mask


class PerWeightRates(NamedTuple):
    """An optimizer whose steps do not depend on the entry."""

    optimizer: Optimizer

    @method
    def step(self, weights: np.ndarray, offset: int, gradient: Vector) -> None:
        self.optimizer.step(weights, offset, gradient)

    @method
    def step_entry(self, weights: np.ndarray, offset: int, gradient: EntryGradient) -> None:
        self.optimizer.step(weights, offset, gradient.vector * gradient.factor)

    @method
    def prefetch_state(self, offset: int) -> None:
        self.optimizer.prefetch_state(offset)


class EntryRates(NamedTuple):
    """SGD with a learning rate η for each entry of a batch, which `backends.cpu.rowwise` computes.

    It computes w -= ηλ(g/λ + w), which takes two instructions where the usual form takes three.
    """

    decays: np.ndarray  # -ηλ
    first_entry: int
    inverse_l2: np.float32

    @method
    def step_entry(self, weights: np.ndarray, offset: int, gradient: EntryGradient) -> None:
        entry, vector, factor, is_dense = gradient
        weight = load_like(weights, offset, vector)
        direction = fma(vector, factor * self.inverse_l2, weight)
        if not is_dense:
            direction = mask_by_nonzero(vector * factor, direction)
        decay = get_element(self.decays, entry - self.first_entry)
        store_vector(weights, offset, fma(direction, decay, weight))

    @method
    def prefetch_state(self, offset: int) -> None:
        pass


EntryOptimizer = PerWeightRates | EntryRates


@inline
def prefetch_weights(weights: np.ndarray, offset: int, optimizer: EntryOptimizer | None) -> None:
    """Prefetch the weights at `offset`, and their state if `optimizer` is given."""
    prefetch(weights, offset)
    if optimizer is not None:
        optimizer.prefetch_state(offset)
