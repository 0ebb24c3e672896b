"""The verb `rotate`, which settles the rotation that a factor model leaves free.

For any orthogonal matrix `turn` `(rank, rank)`, the loadings `turn @ loadings` give the same
distribution. Each method here chooses one, for a single component's loadings `(rank, d)` and noise
`(d,)`. `oblique.py` and `summaries/summary.py` call `rotate`, and `sklearn/decomposition.py` calls
`orthogonal` and `orthomax`.

`leading_signs` gives the sign of each row's largest entry, which settles a factor's free sign.
"""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.models.tables.factors.model import AnchoredFactors, FactorAnalyzer
from jaxprob.numerics.algebra.linalg import (
    gram_precision_cholesky,
    gram_schmidt,
    leading_signs,
    matmul,
    nearest_orthogonal,
    svd,
)
from jaxprob.numerics.algebra.matching import cheapest_pairing
from jaxprob.numerics.execution import loops
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.protocol.titles import titled, titles_of
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import one_of
from jaxprob.runtime.programs import program

# `orthomax` stops after this many steps, if it has not converged by then.
_MOST_STEPS = 1000


@verb
def rotate(model: Any, method: Literal["orthogonal", "triangular", "varimax"] = "varimax") -> Any:
    """The same distribution, with its loadings `(rank, d)` made unique.

    Args:
        model: a `FactorAnalyzer`, or a mixture or a product that holds some.
        method: `"orthogonal"` makes the factors' loadings orthogonal, longest first, each with its
            largest entry positive. `"triangular"` makes `loadings.T` lower-triangular with a
            positive diagonal. `"varimax"`, with Kaiser's normalisation, loads each column on few
            factors; on the correlation scale, the strongest comes first and each sums to more
            than 0, as in R's `factanal`.

    >>> model = jp.FactorAnalyzer(np.zeros(3), [[3.0, 0.0, 0.0], [4.0, 5.0, 0.0]], np.ones(3))
    >>> (jp.rotate(model, "triangular").loadings.round() + 0).tolist()
    [[5.0, 4.0, 0.0], [0.0, 3.0, 0.0]]
    """
    one_of("method", method, ("orthogonal", "triangular", "varimax"))
    titles, model = titles_of(model), checked_model(model)
    factor_models = list(filter(_is_factor_model, jax.tree.leaves(model, _is_factor_model)))
    if not factor_models:
        raise TypeError(f"rotate needs factor loadings, and this {type(model).__name__} has none")
    for rotated in factor_models:
        rank, d = rotated.loadings.shape[-2:]
        if rank > d:
            raise ValueError(f"{rank} factors of {d} column(s) have no unique rotation")
    return titled(_rotate(model, method), titles)


def _is_factor_model(node: Any) -> bool:
    """Tell whether `node` is a factor model, at which a walk through a pytree should stop.

    `rotate` finds the factor models within a mixture or a product by this.
    """
    return isinstance(node, FactorAnalyzer)


@program
def _rotate(model: Any, method: str) -> Any:
    """Return `model` with every component of every factor model in it rotated by `method`.

    This is the compiled part of `rotate`, which has checked the model. `method` names the function
    that turns one component's loadings.
    """
    turn = {"orthogonal": orthogonal, "triangular": _triangular, "varimax": _varimax}[method]
    turn = jnp.vectorize(turn, signature="(r,d),(d)->(r,d)")

    def turned(node: Any) -> Any:
        """Rotate `node` if it is a factor model, and otherwise return it as it is.

        An `AnchoredFactors` is a refit that holds the original fit as its `anchor`. It then takes
        the order and signs of that one's rotated factors, so that the two can be compared. The
        triangular form fixes those by itself.
        """
        if not _is_factor_model(node):
            return node
        loadings = turn(node.loadings, node.noise)
        if isinstance(node, AnchoredFactors) and method != "triangular":
            match = jnp.vectorize(_matched, signature="(r,d),(r,d),(d)->(r,d)")
            loadings = match(
                loadings, turn(node.anchor.loadings, node.anchor.noise), node.anchor.noise
            )
        return node.with_arrays(node.mean, loadings, node.noise)

    return jax.tree.map(turned, model, is_leaf=_is_factor_model)


def _matched(loadings: Array, reference: Array, noise: Array) -> Array:
    """Return `loadings` with the factors in the order and signs that are nearest to `reference`.

    `rotate` uses this to make a refit's factors comparable with the original's. `noise` is the
    reference's. It serves to standardise the columns, so their units do not matter.
    `cheapest_pairing` gives each factor of the reference a distinct one of these, for the greatest
    total overlap.
    """
    deviations = jnp.sqrt(noise + (reference**2).sum(0))[None]
    overlaps = matmul(reference / deviations, (loadings / deviations).T)
    order = cheapest_pairing(-abs(jax.lax.stop_gradient(overlaps)))
    return loadings[order] * leading_signs(jnp.take_along_axis(overlaps, order[:, None], axis=1))


@program
def orthogonal(loadings: Array, _: Array | None = None) -> Array:
    """Rotate the loadings to be orthogonal, longest first, each with its largest entry positive.

    The second argument is the noise that the other methods take, and is not used. This is the
    method `"orthogonal"` of `rotate`, and varimax starts from it. `_principal_axes` gives the
    rotation.
    """
    turned = matmul(_principal_axes(loadings), loadings)
    return turned * leading_signs(turned)


@jax.custom_jvp
def _principal_axes(loadings: Array) -> Array:
    """Return the rotation `(rank, rank)` that makes the loadings orthogonal, longest first.

    `orthogonal` applies it. The SVD has no derivative of its own, so this function is given one.
    """
    return svd(loadings)[0].T


@_principal_axes.defjvp
def _principal_axes_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Differentiate the axes as the eigenvectors of `loadings @ loadings.T`.

    `primals` holds the loadings, and `tangents` their tangent. The axes are the rotation that makes
    the loadings orthogonal, and the SVD that finds them has no derivative of its own. Each pair
    turns by the change of its inner product, over the gap between its eigenvalues. A pair with no
    gap does not turn.
    """
    axes = _principal_axes(*primals)
    turned, change = matmul(axes, primals[0]), matmul(axes, tangents[0])
    overlaps, lengths = matmul(change, turned.T), (turned**2).sum(1)
    gaps = lengths[:, None] - lengths[None]
    return axes, matmul((overlaps + overlaps.T) * jnp.where(gaps == 0, 0, 1 / gaps), axes)


@jax.custom_jvp
def _triangular_axes(square: Array) -> Array:
    """Return the rotation that makes `square` upper-triangular: the `Q.T` of its QR factors.

    The method `"triangular"` passes the loadings `(rank, rank)` of the first `rank` columns.
    `gram_schmidt` gives the orthonormal rows as its second result.
    """
    return gram_schmidt(square.T)[1]


@_triangular_axes.defjvp
def _triangular_axes_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Differentiate the rotation `axes` for which `axes @ square` is an upper triangle `R`.

    `primals` holds `square` `(rank, rank)`, the loadings of the first columns, and `tangents` its
    tangent. The QR factorisation that finds the rotation has no derivative of its own. The axes
    turn by the skew matrix that cancels the lower triangle of `axes @ tangent @ inverse(R)`, so
    that the product stays triangular.
    """
    axes = _triangular_axes(*primals)
    inverse = gram_precision_cholesky(primals[0].T[None])[0].T
    lower = jnp.tril(matmul(matmul(axes, tangents[0]), inverse), -1)
    return axes, matmul(lower.T - lower, axes)


def _triangular(loadings: Array, _: Array) -> Array:
    """Rotate the loadings so that those of the first `rank` columns are upper-triangular.

    This is the method `"triangular"` of `rotate`. The second argument is the noise, and is not
    used.
    """
    rank = len(loadings)
    return jnp.triu(matmul(_triangular_axes(loadings[:, :rank]), loadings))


def _varimax(loadings: Array, noise: Array) -> Array:
    """Return the varimax loadings, with Kaiser's normalisation.

    Kaiser's rule is to find the rotation with each column's loadings scaled to length 1. The
    factors are then ordered by their sums of squared loadings, and signed to have positive sums, on
    the scale of correlations. `common` is the variance that the factors give each column.
    `orthomax` at an evenness of 1 finds the rotation.
    """
    common = (loadings**2).sum(0, keepdims=True)
    scale = jnp.sqrt(common + noise[None])
    # Starting from the principal axes, the result does not depend on how the loadings came.
    standard = orthogonal(loadings / scale)
    standard = matmul(orthomax(ratio(standard * scale, jnp.sqrt(common)), 1.0), standard)
    standard = standard[jnp.argsort(-(standard**2).sum(1))]
    return jnp.where(standard.sum(1, keepdims=True) < 0, -standard, standard) * scale


@program
def orthomax(loadings: Array, evenness: Array | float) -> Array:
    """Return the rotation `(rank, rank)` of varimax, at an `evenness` of 1, or of quartimax, at 0.

    For the rotated loadings `L`, it maximises the sum over the factors of
    `sum(L**4) - evenness * sum(L**2)**2 / d`.
    """
    identity = jnp.eye(len(loadings), dtype=loadings.dtype)
    # Fourth powers must not overflow.
    loadings = ratio(loadings, abs(loadings).max())

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Move to the rotation that is nearest to the criterion's gradient.

        The state is the number of steps, the rotation, and the most that an entry of it last moved.
        """
        count, turn, _ = state
        now = matmul(turn, loadings)
        gradient = matmul(now**3 - evenness * now * (now**2).mean(1, keepdims=True), loadings.T)
        # Without the second term, two factors can swing about the optimum for ever.
        moved = nearest_orthogonal(gradient + 0.25 * jnp.abs(gradient).max() * turn)
        return count + 1, moved, jnp.abs(moved - turn).max()

    def goes_on(state: tuple[Array, Array, Array]) -> Array:
        """Continue while steps are left, and the last moved the rotation by more than rounding.

        The state is the number of steps, the rotation, and the most that an entry of it last moved.
        """
        return (state[0] < _MOST_STEPS) & (state[2] > 16 * jnp.finfo(loadings.dtype).eps)

    # Start a little away from the identity, which can be a stationary point.
    skew = jnp.tri(len(identity), dtype=identity.dtype) / 16
    start = jnp.int32(0), nearest_orthogonal(identity + skew - skew.T), jnp.ones((), skew.dtype)
    return loops.while_loop(goes_on, step, start)[1]
