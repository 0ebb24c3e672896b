"""Finding in the data why a fit has a variance on the floor."""

import jax
import numpy as np

from jaxprob.core.pytree import working_dtype
from jaxprob.core.tracing import is_traced
from jaxprob.data.ragged import RaggedRows
from jaxprob.data.reading import part_names
from jaxprob.data.stream import Data

_MOST_NAMED = 8


def floor_cause(data: Data) -> str | None:
    """The cause and its remedy, if the columns show it."""
    ranges: dict[str, np.ndarray] = {}
    for rows in data.chunks():
        if rows.shards is not None or is_traced(rows):
            return None
        parts, names = jax.tree.leaves(rows.parts), part_names(rows.parts, "x")
        pools = rows.pools if isinstance(rows, RaggedRows) else [None] * len(parts)
        for name, part, pool, support in zip(names, parts, pools, rows.supports, strict=True):
            if support.kind != "real" or name == "covariates":
                continue
            values = np.asarray(part if pool is None else pool)
            if pool is None:
                values = values[: len(rows)]
                if rows.weights is not None:
                    values = values[np.asarray(rows.weights)[: len(rows), 0] > 0]
            values = values.reshape(-1, values.shape[-1]).astype(working_dtype(), copy=False)
            ends = [np.fmax.reduce(sign * values, initial=-np.inf) for sign in (-1, 1)]
            ranges[name] = np.fmax(ranges.get(name, -np.inf), ends)
    causes = (_cause(name, ends.sum(0, dtype=float)) for name, ends in ranges.items())
    return next(filter(None, causes), None)


def _cause(name: str, spans: np.ndarray) -> str | None:
    limits = np.finfo(working_dtype())
    is_tiny = (spans > 0) & (spans < 100 * np.sqrt(limits.tiny / limits.eps))
    if is_tiny.any():
        return (
            f"column(s) {_listed(is_tiny)} of {name} span as little as "
            f"{spans[is_tiny].min():.0e}, and squares so small underflow in {limits.dtype}: "
            "rescale them" + ", or enable float64" * (limits.dtype == np.float32)
        )
    if (spans == 0).any():
        return (
            f"column(s) {_listed(spans == 0)} of {name} are constant, which inflates the "
            "likelihood: drop them"
        )
    return None


def _listed(flags: np.ndarray) -> str:
    columns = np.flatnonzero(flags).tolist()
    rest = f" and {len(columns) - _MOST_NAMED} more" * (len(columns) > _MOST_NAMED)
    return f"{columns[:_MOST_NAMED]}{rest}"
