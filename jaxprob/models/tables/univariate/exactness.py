"""Finding out whether a user's `estimate` is the maximum of the likelihood.

`family.py` asks when `univariate` is not told by `exact=`. An estimate by moments is easily taken
for the maximum, and EM would then stop at once, at a worse model, and call that convergence.

At a maximum, the gradient of the log-likelihood is zero whatever the data. So the estimate is tried
on a few small, skewed samples, called *probes*. They differ in scale, because an exact estimate may
be clipped to a range that some of them miss. A probe that the density cannot score shows nothing.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.tables.univariate.column import Column, Density
from jaxprob.numerics.precision import working_dtype

# The gradient counts as zero if its mean over a probe is below this share of its root mean square.
_NEGLIGIBLE = 2e-3
# Eight positive values with a long right tail.
_SKEWED = np.array([0.11, 0.23, 0.37, 0.52, 0.83, 1.31, 2.17, 4.93])
# Those values at three scales, `(3, 8)`.
_POSITIVE = np.outer([0.01, 1, 100], _SKEWED)
# For each support, three probes `(3, 8)` that lie in it.
_PROBES = {
    "real": _POSITIVE - 0.4 * _POSITIVE.mean(1, keepdims=True),
    "positive": _POSITIVE,
    "nonnegative": _POSITIVE,
    "unit": np.array([_SKEWED / 50, _SKEWED / (1 + _SKEWED), _SKEWED / 5]),
    "angle": np.outer([0.1, 0.3, 0.6], _SKEWED),
    "count": np.array([[0, 0, 0, 0, 0, 1, 1, 1], np.ceil(_SKEWED), np.ceil(10 * _SKEWED)]),
}
# The answers so far, by the family's support, constraints and fingerprint. Each took a compilation.
_answers: dict[Any, bool] = {}


def estimate_is_exact(family: Density, fingerprint: str) -> bool:
    """Return whether `family.estimate` maximises the likelihood of some probe.

    If no probe can be scored, the estimate is trusted. `fingerprint` is the hash of the family's
    functions, under which the answer is remembered.
    """
    key = family._support_name, family.constraints, fingerprint
    if key not in _answers:
        probes = _PROBES[family._support_name].astype(working_dtype())
        with jax.core.eval_context():
            shares = np.asarray(jax.jit(jax.vmap(_gradient_share(family)))(probes))
        _answers[key] = bool((shares <= _NEGLIGIBLE).any() or np.isnan(shares).all())
    return _answers[key]


def _gradient_share(family: Density) -> Callable[[Array], Array]:
    """Return a function from a probe `(n,)` to the size of the gradient at its estimate.

    The size is the largest, over the parameters, of the mean gradient over its root mean square.
    It lies between 0 and 1, and is NaN if the density cannot score the probe.
    """

    def of_probe(values: Array) -> Array:
        statistics = jax.vmap(family.statistics)(values)
        estimates = family.estimate(jax.tree.map(lambda terms: terms.mean(0), statistics))
        column = Column(family, {k: jnp.asarray(v, values.dtype) for k, v in estimates.items()})
        scores, gradients = jax.vmap(column.score_and_gradient)(values)
        sizes = jnp.sqrt((gradients**2).mean(0))
        shares = jnp.where(sizes == 0, 0, abs(gradients.mean(0)) / sizes)
        return jnp.where(jnp.isfinite(scores).all(), shares.max(), jnp.nan)

    return of_probe
