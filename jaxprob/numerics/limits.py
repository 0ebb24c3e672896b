"""Sizes past which a request is refused, rather than left to run out of memory.

Families, verbs and the readers of data check these with `require_size` before they allocate.
"""

MOST_PARAMETERS = 2**28
"""The parameters of one model. A fit holds several copies of them and of their statistics."""

MOST_ENTRIES = 2**31 - 1
"""The entries of one array, whose positions are numbered in 32 bits."""

MOST_STEPS = 2**24
"""The steps of one fit, whose history has an entry for each."""

MOST_REPEATS = 2**31 - 1
"""The number of restarts, resamples or simulations, which are numbered in 32 bits."""

MOST_ORDER = 27
"""The order of a chain. With two states, this order already has `MOST_PARAMETERS` transitions."""

MOST_SEEDED_COMPONENTS = 2**13
"""The components of a start, which weighs every row of its sample for each of them."""


def require_size(what: str, entries: int, limit: int, advice: str) -> None:
    """Raise if the array that `what` names would hold more than `limit` entries.

    `entries` is its size, and `advice` ends the message by telling the user what to do instead.
    """
    if entries > limit:
        raise ValueError(
            f"{what} would hold {entries:,} entries ({4 * entries / 1e9:,.1f} GB in float32), and "
            f"the limit is {limit:,}: {advice}"
        )
