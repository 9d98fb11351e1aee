"""The significance test that decides whether a candidate replaces a baseline."""


def is_significant_gain(
    value: float, baseline: float, relative_tolerance: float, noise: float = 0
) -> bool:
    """Return whether the objective `value` is below `baseline` by more than both margins.

    `relative_tolerance` is a fraction of `baseline`, and `noise` is absolute.
    """
    return baseline - value > max(noise, relative_tolerance * abs(baseline))
