"""The verbs `source_stability`, which says which sources to trust, and `remove_sources`.

Both are for users who clean a signal with ICA. An `ICA` model of `d` columns and `k` sources has a
matrix `unmixing` `(k, d)`, which takes a centred row to its sources, and a matrix `mixing`
`(d, k)`, which takes them back.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxprob.data.containers.row_programs import maps_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.loading import load_rows
from jaxprob.data.transforms.whitening import whiten
from jaxprob.fitting import options
from jaxprob.fitting.pipeline import fit_data
from jaxprob.models.ica.family import ica
from jaxprob.models.ica.model import ICA
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.execution.blocks import block_size
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.limits import MOST_REPEATS
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.model import Model
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import checked_key, whole_number
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import is_traced, is_tracing
from jaxprob.runtime.types import DataLike
from jaxprob.verbs.sources.measures import match_correlations


def _checked_ica(model: Model, caller: str) -> ICA:
    """Return the checked `model`, or raise in the name of the verb `caller` unless it is an ICA.

    Both verbs begin with this, since they read the model's `unmixing`.
    """
    checked = checked_model(model)
    if not isinstance(checked, ICA):
        raise TypeError(f"{caller} takes an ICA model, not a {type(model).__name__}")
    return checked


@verb
def remove_sources(model: ICA, x: DataLike, sources: Any, *, missing: bool = True) -> Array:
    """Return `x` `(n, d)` less what the chosen sources add to it. What no source explains stays.

    Args:
        model: an `ICA` model.
        x: the signal.
        sources: an index, a sequence of them, or a boolean mask `(k,)`.

    >>> model = jp.ICA([0.0, 0.0], [[1.0, 0.0], [-1.0, 1.0]], [[1.0, 0.0], [1.0, 1.0]])
    >>> jp.remove_sources(model, [[2.0, 5.0]], [0]).tolist()
    [[0.0, 3.0]]
    """
    model = _checked_ica(model, "remove_sources")
    count = len(model.unmixing)
    is_removed: Any
    if is_traced(sources):
        is_removed = sources = jnp.asarray(sources)
        if sources.dtype != bool:
            is_removed = jnp.zeros(count, bool).at[sources].set(True, mode="drop")
    else:
        is_removed = np.zeros(count, bool)
        try:
            is_removed[np.asarray(sources) if np.size(sources) else []] = True
        except IndexError as error:
            raise ValueError(f"sources {sources!r} do not fit a model of {count}") from error
    return _remove_sources(model, load_rows(model, Block(x), missing=missing), is_removed)


@maps_rows
def _remove_sources(model: ICA, rows: Rows, is_removed: Array) -> Array:
    """Return the rows less the contribution of the sources that `is_removed` `(k,)` flags.

    This is the program of `remove_sources`. Whatever no source explains stays in the rows.
    """
    unmixing = jnp.where(is_removed[:, None], model.unmixing, 0)

    def clean(block: Block, _: Array) -> Array:
        """Find the removed sources of one block, mix them back into rows, and subtract those."""
        x = block.values
        return x - matmul(matmul(x - model.mean[None], unmixing.T), model.mixing.T)

    return rows.map(clean, block_size(4 * rows.width))


@verb
def source_stability(
    key: Array,
    family: ica,
    x: DataLike,
    model: ICA,
    *,
    weights: ArrayLike | None = None,
    restarts: int = 10,
    max_steps: int = options.MAX_STEPS,
    tol: float | None = None,
    missing: bool = True,
) -> Array:
    """Return `(restarts, k)`: how well each source of `model` comes back in fits from new starts.

    Each entry is a source's correlation, over `x`, with its match in one fit of `family`. A
    source to trust is near 1 in all of them. The other arguments are as in `fit`.

    >>> key, x = jax.random.key(0), np.random.default_rng(0).laplace(size=(2000, 2))
    >>> model = jp.fit(key, jp.ica(), x).model
    >>> bool(jp.source_stability(key, jp.ica(), x, model).min() > 0.99)
    True
    """
    model = _checked_ica(model, "source_stability")
    if not isinstance(family, ica):
        raise TypeError(f"family must be an ica(...), not a {type(family).__name__}")
    if (family.components or len(model.mean)) < len(model.unmixing):
        raise ValueError(f"{family} has fewer sources than the model's {len(model.unmixing)}")
    keys = _keys(checked_key(key), whole_number("restarts", restarts, 1, MOST_REPEATS))
    settings = options.settings(max_steps, options.tolerance(family, tol))
    rows = load_rows(model, Block(x, weights=weights), missing=missing)
    # With this square root of the covariance, correlations need no further pass over the rows.
    root = whiten(rows).backward

    def refit(key: Array) -> Array:
        """Fit `family` from this `key`, and return how well `(k,)` each source comes back."""
        return _agreement(root, model, fit_data(key, family, rows, settings).model)

    if is_tracing():
        return lax.map(refit, jnp.stack(keys))
    return jax.device_put(np.stack(list(map(refit, keys))))


@program
def _keys(key: Array, count: int) -> list[Array]:
    """Split `key` into a list of `count` keys, in a single program.

    `source_stability` gives one to each refit. Indexing an array of keys from the host would
    compile further programs.
    """
    return list(jax.random.split(key, count))


@program
def _agreement(root: Array, model: ICA, other: ICA) -> Array:
    """Return `(k,)`: the absolute correlation of each source of `model` with its match in `other`.

    The correlations are over rows whose covariance is `root @ root.T`. `source_stability` scores
    each refit, `other`, by this. `match_correlations` pairs the sources one to one, for the largest
    total.
    """

    def directions(separation: ICA) -> Array:
        """Return a unit vector for each source of `separation`. Dot products are correlations."""
        white = matmul(separation.unmixing, root)
        return ratio(white, jnp.linalg.norm(white, axis=1, keepdims=True))

    # Rows of low rank give fewer sources, and one that has no match scores 0.
    correlations = matmul(directions(model), directions(other).T)
    spare = max(len(model.unmixing) - len(other.unmixing), 0)
    return match_correlations(jnp.pad(correlations, ((0, 0), (0, spare)))).correlations
