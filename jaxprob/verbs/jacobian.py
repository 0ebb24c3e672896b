"""The change of volume from free parameters to a model's own, for sampling a posterior."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxprob.fitting.solvers.gradient import unconstrain
from jaxprob.numerics.algebra.linalg import gram_precision_cholesky, log_determinant, matmul
from jaxprob.numerics.execution.bounded_vmap import with_bounded_vmap
from jaxprob.numerics.limits import require_size
from jaxprob.protocol.model import Model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.tracing import require_concrete

_MOST_PARAMETERS = 1024
# With columns of length 1, a smaller singular value is rounding.
_SINGULAR = 1e-5


@verb
def log_jacobian(model: Model) -> Callable[[Mapping[str, Array]], Array]:
    """The term that makes a log-density of a model's arrays one of its free parameters.

    Gives a function of the free parameters of `unconstrain(model)`, which is 0 at zeros. Some
    directions change nothing, such as adding one number to all log-odds. The term gives those a
    standard normal, so that the density stays proper.

    >>> round(float(jp.log_jacobian(jp.Poisson([2.0]))({"rates": jnp.array([0.5])})), 4)
    0.5
    """
    require_concrete(
        model, "log_jacobian needs a concrete model; the function that it gives is traced"
    )
    zeros, build = unconstrain(model)
    origin, unravel = ravel_pytree(zeros)
    require_size("the free parameters", len(origin), _MOST_PARAMETERS, "put the prior on those")

    def slopes(vector: Array) -> Array:
        found = jax.jacfwd(lambda flat: ravel_pytree(build(unravel(flat)))[0])(vector)
        return jnp.where(jnp.isfinite(found), found, 0)

    first = np.asarray(jax.jit(slopes)(origin), float)
    lengths = np.linalg.norm(first, axis=0)
    lengths = np.where(lengths > 0, lengths, 1)
    values, vectors = np.linalg.eigh((first / lengths).T @ (first / lengths))
    still = vectors[:, values < _SINGULAR**2]
    redundant = np.linalg.qr(still / lengths[:, None])[0]
    offset = np.log(values[values >= _SINGULAR**2]).sum() / 2

    def term(free: Mapping[str, Array]) -> Array:
        vector = ravel_pytree(dict(free))[0]
        rows = jnp.concatenate([slopes(vector).T / lengths[:, None], still], 1)
        volume = log_determinant(gram_precision_cholesky(rows[None]))[0] / 2
        return volume - offset - (matmul(vector, redundant) ** 2).sum() / 2

    return verb(with_bounded_vmap(term))
