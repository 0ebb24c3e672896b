"""Estimates of the memory that traced code needs, counted in entries of arrays.

`bounded_vmap.py` compares the peaks with its budget, to decide whether to take a batch in groups.
Other code uses `count_entries` for the size of a model, a block or a program's results.
"""

from collections import defaultdict
from typing import Any

import jax
from jax.extend import core


def count_entries(tree: Any) -> int:
    """Return the total size of the arrays, or of the abstract arrays, in `tree`."""
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def peak_entries(jaxpr: core.Jaxpr, known: dict[int, int] | None = None) -> int:
    """Return the most entries that are alive at once if the operations run in their order.

    The inputs are not counted. XLA fuses operations and reorders them, so its own plan may be a few
    times smaller or larger. `known` holds the peaks of the inner jaxprs that were already walked.
    """
    known = {} if known is None else known
    if id(jaxpr) in known:
        return known[id(jaxpr)]
    # An array is alive from the step that makes it to the last step that reads it.
    last_uses = {
        id(variable): step
        for step, variables in enumerate([*(each.invars for each in jaxpr.eqns), jaxpr.outvars])
        for variable in variables
    }
    freed_after: dict[int, int] = defaultdict(int)
    alive = peak = 0
    for step, equation in enumerate(jaxpr.eqns):
        made = 0
        for variable in equation.outvars:
            size = getattr(variable.aval, "size", 0)  # a token has none
            freed_after[last_uses.get(id(variable), step)] += size
            made += size
        inner = (peak_entries(each, known) for each in core.jaxprs_in_params(equation.params))
        peak = max(peak, alive + max([made, *inner]))
        alive += made - freed_after[step]
    known[id(jaxpr)] = peak
    return peak
