"""How each part of the data lies in its array: as a table, or as sequences.

`base.py` declares `Layout`. `table.py`, `chains.py` and `emissions.py` hold its three kinds. The
rest of `data/`, and the verbs, get one from `layout_of`, and so seldom ask which kind they have. A
*part* is one array of the data, and its `Support` says what it may hold.
"""

import math
from collections.abc import Iterable

import jax
import numpy as np

from jaxprob.data.layouts.base import Layout
from jaxprob.data.layouts.chains import Chains
from jaxprob.data.layouts.emissions import Emissions
from jaxprob.data.layouts.table import Table
from jaxprob.protocol.support import Support, Supports


def layout_of(support: Support) -> Layout:
    """Return the layout of a part with this support.

    That is `Emissions` for an HMM's sequences, `Chains` for others, which have an `order` above 0,
    and `Table` for the rest.
    """
    return (Emissions if support.shape.is_emitted else Chains if support.shape.order else Table)(
        support
    )


def pattern_count(supports: Supports) -> float:
    """Return how many different rows there can be: infinity, unless all are tables of levels.

    *Levels* are the codes of categories, and the count is the product of each column's number of
    them. A fit compares it with a mixture's number of parameters, to see whether the data can
    identify those.
    """
    parts = jax.tree.leaves(supports)
    if not all(layout_of(part).has_patterns for part in parts):
        return math.inf
    return math.prod(
        float(n) for part in parts for n in np.resize(part.values.levels, part.shape.width)
    )


def is_table(layouts: Iterable[Layout]) -> bool:
    """Return whether no part holds sequences.

    Only the `layouts` of sequences have rows that `may_end_early`, and so are padded with missing
    values. Callers ask before they take a shortcut that suits only tables.
    """
    return not any(layout.may_end_early for layout in layouts)
