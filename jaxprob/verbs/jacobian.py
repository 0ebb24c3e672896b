"""The verb `log_jacobian`: the change of volume from free parameters to a model's own arrays.

The *free parameters* are the unconstrained numbers that `unconstrain` maps to a valid model, with
zeros for the model that it was given. A user who samples a posterior in them, under a prior on the
model's own arrays, must add this term to the log-density.

The Jacobian `J` of that map need not be square, so the term is `log det(J.T @ J) / 2`. Nor need it
have full rank: the determinant leaves out the directions that do not change the model.
"""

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

# The most free parameters. Each call of the term takes a dense Jacobian and factors its square.
_MOST_PARAMETERS = 1024
# Once the Jacobian's columns are scaled to length 1, a singular value below this is only rounding.
_SINGULAR = 1e-5


@verb
def log_jacobian(model: Model) -> Callable[[Mapping[str, Array]], Array]:
    """Return the term that turns a log-density of a model's arrays into one of its free parameters.

    It is a function of the free parameters of `unconstrain(model)`, and is 0 at zeros. Some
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

    def jacobian(vector: Array) -> Array:
        """Return `J` `(entries of the model, free parameters)` at the flat parameters `vector`.

        A derivative that is not finite counts as 0.
        """
        matrix = jax.jacfwd(lambda flat: ravel_pytree(build(unravel(flat)))[0])(vector)
        return jnp.where(jnp.isfinite(matrix), matrix, 0)

    # The directions that change nothing are found once, at the origin, with columns of length 1.
    at_origin = np.asarray(jax.jit(jacobian)(origin), float)
    lengths = np.linalg.norm(at_origin, axis=0)
    lengths = np.where(lengths > 0, lengths, 1)
    values, vectors = np.linalg.eigh((at_origin / lengths).T @ (at_origin / lengths))
    null_directions = vectors[:, values < _SINGULAR**2]
    # This is an orthonormal basis of the same directions, in the unscaled free parameters.
    redundant = np.linalg.qr(null_directions / lengths[:, None])[0]
    offset = np.log(values[values >= _SINGULAR**2]).sum() / 2

    def term(free: Mapping[str, Array]) -> Array:
        """Return the log-volume at `free`, less that at the origin, with the normal prior added.

        Appending the null directions to the Jacobian gives each of them an eigenvalue of 1 in place
        of 0, so that they drop out of the determinant.
        """
        vector = ravel_pytree(dict(free))[0]
        rows = jnp.concatenate([jacobian(vector).T / lengths[:, None], null_directions], 1)
        log_volume = log_determinant(gram_precision_cholesky(rows[None]))[0] / 2
        return log_volume - offset - (matmul(vector, redundant) ** 2).sum() / 2

    return verb(with_bounded_vmap(term))
