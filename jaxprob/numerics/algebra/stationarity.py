"""Whether an autoregression is stationary, and its mean if it is.

`models/sequences/linear_gaussian/autoregression.py` calls this. An autoregression is stationary if
it forgets its start, and its mean is then where its predictions end up.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.compensated import compensated_dot
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.execution import loops

# The start is forgotten once the norm of its effect is below this.
_FORGOTTEN = 1e-4
# An effect that grows past this is explosive. Its square is still finite.
_EXPLODED = 1e12


def stationary_mean(intercept: Array, coefficients: Array) -> tuple[Array, Array]:
    """Return the mean `(d,)` of an autoregression, and whether it has one.

    A position is predicted as `intercept` `(d,)` plus each of the `coefficients` times an earlier
    one, the latest first. Without a mean, the result is zeros. `coefficients` is `(order, d, d)`,
    with an order of at least 1, and the columns should have similar units. The *step* is the affine
    map that predicts one position from those before it. It is composed with itself until it spans
    `1 / eps` positions, which needs no eigenvalues and so runs on any device. A root within about
    ten roundings of the unit circle counts as on it.

    The state is the latest value and the latest differences, and each power of the step is held as
    its difference from the identity. Both keep the digits of a root near 1.
    """
    (order, d, _), dtype = coefficients.shape, coefficients.dtype
    size = order * d
    terms = jnp.concatenate([coefficients, -jnp.eye(d, dtype=dtype)[None]])
    # The latest value has the coefficient `sum(coefficients) - I`, whose terms nearly cancel.
    of_level = compensated_dot(terms, jnp.ones_like(terms), 0)
    of_differences = -lax.cumsum(coefficients, reverse=True)[1:]
    # The next difference is `intercept + difference @ state`. It is added to the latest value, and
    # becomes the latest difference. `ageing` moves each older difference down by one place.
    difference = jnp.concatenate([of_level, *of_differences], 1)
    entering = jnp.eye(size, d, dtype=dtype) + jnp.eye(size, d, -d, dtype=dtype)
    is_difference = (jnp.arange(size) >= d).astype(dtype)[None]
    ageing = (jnp.eye(size, k=-d, dtype=dtype) - jnp.eye(size, dtype=dtype)) * is_difference
    # One step takes the state to `state + step[:, :-1] @ state + step[:, -1]`.
    step = jnp.concatenate(
        [matmul(entering, difference) + ageing, matmul(entering, intercept[:, None])], 1
    )

    def doubled(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Compose the step with itself. One that explodes becomes zero, which forgets nothing.

        The state is the step, and whether it has stayed bounded so far.
        """
        step, is_bounded = state
        step = 2 * step + matmul(step[:, :-1], step)
        is_bounded &= (abs(step[:, :-1]) < _EXPLODED).all()
        return jnp.where(is_bounded, step, 0), is_bounded

    step, _ = loops.fori_loop(0, jnp.finfo(dtype).nmant, doubled, (step, jnp.bool_(True)))
    remembered = abs(step[:, :-1] + jnp.eye(size, dtype=dtype)).sum(1).max()
    is_stationary = remembered < _FORGOTTEN
    return jnp.where(is_stationary, step[:d, -1], 0), is_stationary
