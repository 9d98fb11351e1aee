"""Vector operations, optimizer steps and number formatting, compared with NumPy and Python."""

import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffmcli.formats.lines import PADDING, LineFormat, format_lines, read_lines
from ffmcli.kernels.optimizers import AdaGrad, Ftrl, Sgd
from ffmcli.kernels.target import KernelDispatcher
from ffmcli.kernels.vector import (
    exp,
    join_quarters,
    load_like,
    load_vector,
    splat_quarter,
    splat_single,
    store_vector,
    sum_lanes,
)

RNG = np.random.default_rng(0)
f32 = np.float32


@KernelDispatcher
def apply_step_at_each_width(optimizer, weights, gradient):
    optimizer.step(weights, 0, load_vector(gradient, 0))
    optimizer.step(weights, 16, load_like(gradient, 16, splat_quarter(0.0)))
    optimizer.step(weights, 20, splat_single(gradient[20]))


@KernelDispatcher
def compute_transposed_exp(values, out):
    zero = splat_quarter(0.0)
    for offset in range(12, -1, -4):
        column = join_quarters(
            load_like(values, offset, zero),
            load_like(values, offset + 16, zero),
            load_like(values, offset + 32, zero),
            load_like(values, offset + 48, zero),
        )
        store_vector(out, 4 * offset, exp(column))
    return sum_lanes(column)


def generate_operands():
    weights, gradient, sums = RNG.normal(size=(3, 21)).astype(f32)
    gradient[::3] = 0
    return weights, gradient, RNG.uniform(0.1, 2, 21).astype(f32), sums


def test_sgd_step_matches_numpy():
    weights, gradient, _, _ = generate_operands()
    expected = weights - 0.2 * (gradient + 0.1 * weights) * (gradient != 0)
    apply_step_at_each_width(Sgd(f32(0.2), f32(0.1)), weights, gradient)
    assert weights == pytest.approx(expected, abs=1e-6)


def test_adagrad_step_matches_oracle():
    weights, gradient, squares, _ = generate_operands()
    expected = oracle.step_adagrad(weights, squares, gradient, 0.2, 0.1)
    apply_step_at_each_width(AdaGrad(f32(0.2), f32(0.1), squares), weights, gradient)
    assert np.allclose((weights, squares), expected, atol=1e-4)


def test_ftrl_step_matches_oracle():
    weights, gradient, squares, sums = generate_operands()
    expected = oracle.step_ftrl(weights, squares, sums, gradient, 0.2, 1.0, 0.7, 0.1)
    apply_step_at_each_width(
        Ftrl(f32(0.2), f32(0.1), squares, sums, f32(0.7), f32(1)), weights, gradient
    )
    assert np.allclose((weights, squares, sums), expected, atol=1e-5)
    assert np.array_equal(weights == 0, expected[0] == 0)
    assert 0 < np.count_nonzero(weights) < len(weights)


def test_ftrl_step_preserves_weights_after_state_alignment():
    weights, _, squares, sums = generate_operands()
    weights[::2] = 0
    optimizer, expected = Ftrl(f32(0.2), f32(0.1), squares, sums, f32(0.7), f32(1)), weights.copy()
    optimizer.align_state(weights, slice(None))
    apply_step_at_each_width(optimizer, weights, np.zeros(21, f32))
    assert weights == pytest.approx(expected, abs=1e-6)


def test_exp_transpose_and_lane_sum_match_numpy():
    values, out = RNG.uniform(-80, 80, 64).astype(f32), np.empty(64, f32)
    values[-3:] = np.nan, np.inf, -np.inf
    transposed = values.reshape(4, 4, 4).swapaxes(0, 1).ravel().astype(float)
    assert compute_transposed_exp(values, out) == pytest.approx(transposed[:16].sum(), abs=1e-3)
    np.testing.assert_allclose(out, np.exp(transposed.clip(-80, 80)), rtol=1e-6)


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1))
def test_float_formatting_matches_percent_g_and_round_trips(numbers):
    values = np.array(numbers, f32)[:, None]
    formatted = bytes(format_lines(values, LineFormat.from_template(), 6)).decode().split()
    assert formatted == [f"{value + 0.0:g}" for value in numbers]
    text = bytes(format_lines(values, LineFormat.from_template("wJ,F ", 3), 9)) + PADDING
    assert np.array_equal(
        read_lines(text, 0, LineFormat.from_template("wJ,F ", 3), len(values), 1)[0], values
    )
