"""Sizes past which a request is refused, rather than left to run out of memory."""

# A fit holds several copies of its parameters and their statistics at once.
MOST_PARAMETERS = 2**28
# Positions in an array are 32-bit.
MOST_ENTRIES = 2**31 - 1
MOST_STEPS = 2**24
# Restarts, resamples and simulations are numbered in 32 bits.
MOST_REPEATS = 2**31 - 1
# With two states, a chain of this order has `MOST_PARAMETERS` transitions.
MOST_ORDER = 27
# A start weighs every row of its sample for each component.
MOST_SEEDED_COMPONENTS = 2**13


def require_size(what: str, entries: int, limit: int, advice: str) -> None:
    """Refuse more than `limit` entries."""
    if entries > limit:
        raise ValueError(
            f"{what} would hold {entries:,} entries ({4 * entries / 1e9:,.1f} GB in float32), and "
            f"the limit is {limit:,}: {advice}"
        )
