"""How each part of the data lies in its array: as a table, or as sequences."""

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
    """The one place that chooses among them."""
    return (Emissions if support.shape.is_emitted else Chains if support.shape.order else Table)(
        support
    )


def pattern_count(supports: Supports) -> float:
    """How many different rows a model with these supports can have."""
    parts = jax.tree.leaves(supports)
    if not all(layout_of(part).has_patterns for part in parts):
        return math.inf
    return math.prod(
        float(n) for part in parts for n in np.resize(part.values.levels, part.shape.width)
    )


def is_table(layouts: Iterable[Layout]) -> bool:
    """Whether no part holds sequences."""
    return not any(layout.may_end_early for layout in layouts)
