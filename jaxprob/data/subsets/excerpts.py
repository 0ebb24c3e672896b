"""*Excerpts*: short stretches of an HMM's long sequences, on which a fit tries its starts.

A sample of whole rows saves nothing if the data is a few long sequences. So `fitting/problem.py`
asks for these in its place, when `fitting/plan.py` has chosen that.

An HMM's data is *emitted* sequences. A `Block` holds their `values`, any covariates, and any
`states`, which are the known labels of positions. NaN, or -1 in integers, is missing.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.stream import Data
from jaxprob.data.subsets.subsample import as_rows, subsample
from jaxprob.numerics.columns import is_missing
from jaxprob.protocol.blocks import Block
from jaxprob.runtime.programs import program

EXCERPT_POSITIONS = 2**14
"""About how many positions all the excerpts have together."""

# An excerpt has at most this many positions.
_LONGEST = 256


def excerpts(key: Array, data: Data) -> Rows:
    """Return excerpts of the emitted sequences in `data`, as plain `Rows` with weights.

    They are cut from a subsample of the sequences, and spread evenly over its weight. Their own
    weights make them stand for as many positions as `data` has. `key` draws that subsample.
    `_stretches` cuts and weighs it, and `as_rows` wraps the result with the supports of `data`.
    """
    # The sample has the size that a start of one component would get.
    sample = subsample(key, data, 1)
    like = next(data.chunks())
    # The excerpts have one length, so they need none of the fields of `RaggedRows`.
    plain = Rows(**{field.name: getattr(like, field.name) for field in dataclasses.fields(Rows)})
    arrays = _stretches(sample.block.parts, sample.weights[0], data.positions / EXCERPT_POSITIONS)
    return as_rows(arrays, dataclasses.replace(plain, window=0))


@program
def _stretches(parts: Block, weights: Array, copies: float) -> Block:
    """Cut the sequences `parts` `(rows, length, d)` into stretches, and choose some by weight.

    `weights` is `(rows,)`, and `copies` is how many positions of the data each position of the
    excerpts stands for. A stretch's odds are its share of the weight, plus any share of the
    labelled weight, or 0 if it is empty. The choice is systematic: it takes the stretches at evenly
    spaced points of the cumulative odds. A chosen one weighs its weight over its odds, scaled so
    that the mean is `copies`. The result has those weights as `(count, 1)`, which is how `Rows`
    stores them.
    """
    whole = jax.tree.leaves(parts)[0].shape[1]
    length = min(whole, _LONGEST)
    pieces, count = -(-whole // length), EXCERPT_POSITIONS // length

    def cut(part: Array) -> Array:
        """Return `(rows * pieces, length, d)`, with each last stretch padded as missing."""
        blank = jnp.nan if jnp.issubdtype(part.dtype, jnp.floating) else -1
        part = jnp.pad(part, ((0, 0), (0, pieces * length - whole), (0, 0)), constant_values=blank)
        return part.reshape(-1, length, part.shape[2])

    def is_seen(arrays: object) -> Array:
        """Return whether each stretch has any entry that is not missing, in any of `arrays`."""
        return jnp.stack([~is_missing(part).all((1, 2)) for part in jax.tree.leaves(arrays)]).any(0)

    parts = jax.tree.map(cut, parts)
    weights = jnp.repeat(weights, pieces) * is_seen(parts.values)
    odds = weights / weights.sum()
    if parts.states is not None:
        # Labels may be few, so they draw half of the stretches.
        labelled = weights * is_seen(parts.states)
        odds += labelled / jnp.maximum(labelled.sum(), 1e-30)
    bounds = jnp.cumsum(odds)
    chosen = jnp.searchsorted(bounds, (jnp.arange(count) + 0.5) / count * bounds[-1])
    kept = (weights / odds)[chosen]
    found = jax.tree.map(lambda part: part[chosen], parts)
    return found._replace(weights=(copies * kept / kept.mean())[:, None])
