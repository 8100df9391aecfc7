"""Rounding up, for counts of slices and tiles, and for the sides of tiles."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def power_of_two(least: int) -> int:
    """The smallest that is at least `least`. Triton's tiles have no other sides."""
    return 1 << max(least - 1, 0).bit_length()
