"""Rounding sizes to powers of two, so that few distinct shapes need to be compiled."""

import math


def power_of_two(count: int) -> int:
    """Return the least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def power_of_two_below(limit: float) -> int:
    """Return the largest power of two that is at most `limit`, or else 1.

    A caller takes this size for a block or a segment that must stay within a budget.
    """
    return 1 << (max(int(limit), 1).bit_length() - 1)


def power_of_four(count: int) -> int:
    """Return the least power of four that is at least `count`.

    These steps are coarser than powers of two, so still fewer programs are compiled.
    """
    return 4 ** math.ceil(max(count - 1, 0).bit_length() / 2)
