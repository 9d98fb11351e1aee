"""Parsing and formatting of decimal numbers in byte arrays."""

import numpy as np

from ffmcli.kernels.intrinsics import (
    count_trailing_zeros,
    get_element,
    load_eight_bytes,
    set_element,
    shift_right,
    to_int64,
)
from ffmcli.kernels.jit import inline

_ZERO, _POINT, _PLUS, _MINUS, _UNDERSCORE, _LOWER_E = b"0.+-_e"
_LOWER_CASE_BIT = 0x20
_MAX_EXPONENT = 300
_FLOAT_POWERS_OF_TEN = np.array(
    [float(f"1e{exponent}") for exponent in range(-_MAX_EXPONENT, _MAX_EXPONENT + 1)]
)
_INT_POWERS_OF_TEN = 10 ** np.arange(19, dtype=np.int64)
MAX_FLOAT_BYTES = 18  # the longest output of `write_float` with nine digits, plus a separator


@inline
def get_digit(text: np.ndarray, offset: int) -> int:
    """Return the value of the digit at `offset`, or -1 if that byte is not a digit."""
    digit = to_int64(get_element(text, offset)) - _ZERO
    return digit if np.uint64(digit) <= np.uint64(9) else -1


@inline
def read_eight_digits(text: np.ndarray, offset: int) -> tuple[int, int]:
    """Return the value and the count of up to eight digits, without branching on the count.

    The value is undefined if the count is 0.
    """
    digits = load_eight_bytes(text, offset) ^ 0x3030303030303030
    non_digit_mask = ((digits + 0x7676767676767676) | digits) & -0x7F7F7F7F7F7F7F80
    digit_count = count_trailing_zeros(non_digit_mask) >> 3
    digits = digits << (-8 * digit_count & 63)
    digits = shift_right(digits * 2561, 8) & 0x00FF00FF00FF00FF
    digits = shift_right(digits * 6553601, 16) & 0x0000FFFF0000FFFF
    return shift_right(digits * 42949672960001, 32), digit_count


@inline
def read_unsigned(text: np.ndarray, offset: int) -> tuple[np.uint64, int]:
    """Parse an integer below 2⁶⁴. Return it and its end offset, which is `offset` on failure."""
    group_value, digit_count = read_eight_digits(text, offset)
    value, end = np.uint64(group_value), offset + digit_count
    while digit_count == 8:
        group_value, digit_count = read_eight_digits(text, end)
        if not digit_count:
            break
        scale = np.uint64(_INT_POWERS_OF_TEN[digit_count])
        if end + digit_count - offset > 19 and value > ~np.uint64(group_value) // scale:
            return value, offset
        value, end = value * scale + np.uint64(group_value), end + digit_count
    return value, end


@inline
def _read_digit_run(text: np.ndarray, offset: int, value: int) -> tuple[int, int, int, int]:
    """Append digits to `value` while they fit.

    Return the value, the counts of used and of dropped digits, and the end offset.
    """
    used_count = dropped_count = 0
    while get_digit(text, offset) >= 0:
        if value < 10**17:
            value, used_count = value * 10 + get_digit(text, offset), used_count + 1
        else:
            dropped_count += 1
        offset += 1
        if get_element(text, offset) == _UNDERSCORE and get_digit(text, offset + 1) >= 0:
            offset += 1
    return value, used_count, dropped_count, offset


@inline
def _read_sign(text: np.ndarray, offset: int) -> tuple[int, int]:
    sign = get_element(text, offset)
    return -1 if sign == _MINUS else 1, offset + ((sign == _MINUS) | (sign == _PLUS))


@inline
def read_float(text: np.ndarray, offset: int) -> tuple[np.float32, int]:
    value, end = read_double(text, offset)
    return np.float32(value), end


@inline
def read_double(text: np.ndarray, offset: int) -> tuple[float, int]:
    """Parse a number as `float()` does. Return it, or NaN on failure, and its end offset."""
    sign, offset = _read_sign(text, offset)
    mantissa, digit_count, exponent, offset = _read_digit_run(text, offset, 0)
    if get_element(text, offset) == _POINT:
        mantissa, decimal_count, _, offset = _read_digit_run(text, offset + 1, mantissa)
        digit_count, exponent = digit_count + decimal_count, exponent - decimal_count
    if get_element(text, offset) | _LOWER_CASE_BIT == _LOWER_E:
        exponent_sign, offset = _read_sign(text, offset + 1)
        power, power_digits, _, offset = _read_digit_run(text, offset, 0)
        digit_count, exponent = min(digit_count, power_digits), exponent + exponent_sign * power
    value = (
        mantissa * get_power_of_ten(exponent)
        if exponent >= 0
        else mantissa / get_power_of_ten(-exponent)
    )
    return sign * value if digit_count else np.nan, offset


@inline
def get_power_of_ten(exponent: int) -> float:
    return get_element(
        _FLOAT_POWERS_OF_TEN, min(max(exponent, -_MAX_EXPONENT), _MAX_EXPONENT) + _MAX_EXPONENT
    )


@inline
def _write_digits(out: np.ndarray, offset: int, value: np.uint64, digit_count: int) -> int:
    for index in range(digit_count):
        set_element(out, offset + digit_count - 1 - index, value % np.uint64(10) + np.uint64(_ZERO))
        value //= np.uint64(10)
    return offset + digit_count


@inline
def write_unsigned(out: np.ndarray, offset: int, value: int | np.uint64) -> int:
    """Write the integer `value`, which is below 2⁶⁴, and return the end offset."""
    digit_count, quotient = 1, np.uint64(value)
    while quotient >= np.uint64(10):
        digit_count, quotient = digit_count + 1, quotient // np.uint64(10)
    return _write_digits(out, offset, np.uint64(value), digit_count)


@inline
def write_float(out: np.ndarray, offset: int, value: float, precision: int) -> int:
    """Write the finite `value` as `%g` does with `precision` digits, and return the end offset."""
    magnitude = abs(np.float64(value))
    if value < 0:
        out[offset] = _MINUS
        offset += 1
    if magnitude == 0:
        return _write_digits(out, offset, np.uint64(0), 1)
    binary_exponent = (to_int64(np.float64(magnitude).view(np.int64)) >> 52) - 1023
    exponent = (binary_exponent * 1233 >> 12) - 2  # an underestimate
    rounded = np.inf
    while rounded >= _INT_POWERS_OF_TEN[precision]:
        exponent += 1
        rounded = np.rint(magnitude * get_power_of_ten(precision - 1 - exponent))
    is_fixed_point = -4 <= exponent < precision
    mantissa, decimal_count = (
        np.uint64(rounded),
        precision - 1 - (exponent if is_fixed_point else 0),
    )
    while decimal_count and not mantissa % np.uint64(10):
        mantissa, decimal_count = mantissa // np.uint64(10), decimal_count - 1
    scale = np.uint64(_INT_POWERS_OF_TEN[decimal_count])
    offset = write_unsigned(
        out, offset, mantissa // scale if magnitude >= 0.5 or not is_fixed_point else np.uint64(0)
    )
    if decimal_count:
        out[offset] = _POINT
        offset = _write_digits(out, offset + 1, mantissa, decimal_count)
    if not is_fixed_point:
        out[offset], out[offset + 1] = _LOWER_E, _MINUS if exponent < 0 else _PLUS
        offset = _write_digits(out, offset + 2, np.uint64(abs(exponent)), 2 + (abs(exponent) > 99))
    return offset
