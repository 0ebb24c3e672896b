"""The verb `standard_errors`, which works by automatic differentiation and the delta method.

The *free parameters* are `size` unconstrained numbers that move the model, and are zero at the fit.
A row's *score* is the gradient of its log-density with respect to them. There are three steps:

- `information` (`verbs/uncertainty/information.py`) totals the curvature and the scores' products.
- `_covariance` inverts those. It sets aside the parameters that lie on a *boundary*, such as a
  probability of 0, and the directions that are *flat*, which the data does not identify.
- `_delta` carries that covariance to the quantities that were asked for, and gives NaN to any that
  depends on a boundary or a flat direction.

Covariates are centred and whitened throughout, and a `basis` converts a model back to the user's
units (`data/transforms/basis.py`). Users call the verb, and `summaries/summary.py` calls
`errors_by`.

`totals` is an `Information`: the gradient, the `observed` information, the products of the scores,
and the weight and the number of the rows. A `_Covariance` is that of the free parameters, each
multiplied by its `scale`, with flags for those off every boundary and the projection on the flat
directions. `of` is the user's function from a model to the quantities of interest. A function
`delta(model, basis, covariance)` is `_delta` with one such `of` bound to it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from numpy.typing import ArrayLike

from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.loading import load_rows
from jaxprob.data.transforms.basis import bases_of, into, out_of, with_basis
from jaxprob.fitting.provenance import Provenance
from jaxprob.fitting.restricted.coordinates import Restricted, restricted
from jaxprob.numerics.algebra.linalg import diagonal, eigh, matmul, outer
from jaxprob.numerics.execution.bounded_vmap import with_bounded_vmap
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.limits import require_size
from jaxprob.protocol.blocks import Basis, Block
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.free import moved
from jaxprob.protocol.parameters.restriction import Restriction
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.titles import titled, titles_of
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import DegenerateFitWarning, one_of, tracing_users_function, warn
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import if_concrete, is_tracing, on_host
from jaxprob.runtime.types import DataLike
from jaxprob.verbs.adjustments import anchored, unadjusted
from jaxprob.verbs.selection.criteria import require_parameters
from jaxprob.verbs.uncertainty.information import Information, along_each, free_count, information
from jaxprob.verbs.uncertainty.whitened_form import (
    in_whitened_form,
    with_blank_whitening,
    without_whitening,
)

MOST_PARAMETERS = 4096
"""The most free parameters. The steps hold and decompose several matrices `(size, size)`."""

Method = Literal["auto", "hessian", "scores", "sandwich"]
"""The ways to estimate the covariance, which `standard_errors` describes."""

METHODS = get_args(Method)

# In float32, an eigenvalue of the information below this share of the largest is only rounding.
_SINGULAR = 4e-6
# Along a direction in which no row's score moves, a scaled curvature below this comes only from the
# fit's distance to the exact optimum.
_REDUNDANT = 1e-2
# A quantity's standard error is NaN if more than this share of the length of its gradient lies
# along flat directions, or along parameters on a boundary.
_MOST_UNKNOWN = 0.03


@verb
def standard_errors(
    model: Model | Fit,
    x: DataLike,
    *,
    of: Callable[[Any], Any] | None = None,
    method: Method = "auto",
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
    missing: bool = True,
) -> Any:
    """Return the standard errors of a fitted `model`, or of `of(model)`, in the same shape.

    An entry on a boundary, or one that the data does not identify, gets NaN and a warning. One that
    is fixed gets 0: the log-odds of class 0, say, or what `fixed=` held if `model` is the `Fit`.

    Whole weights count as that many rows. If any is not whole, they are sampling weights, as a
    survey has: the sandwich takes their squares, and their scale does not matter.

    Args:
        model: fitted to `x`, or its `Fit`.
        x: as in `fit`, as are `weights`, `labels` and `covariates`.
        of: a differentiable function from a model to arrays.
        method: `"hessian"`, the observed information; `"scores"`, the outer product of the rows'
            gradients; or `"sandwich"`, which holds even if the model is wrong. The last two need
            many more rows, or sequences, than parameters. `"auto"` is the sandwich for sampling
            weights, and otherwise the first.

    >>> jp.standard_errors(jp.Poisson([4.0]), [1, 3, 5, 7]).rates.round(3).tolist()
    [1.0]
    """
    given = Block(x, covariates, weights=weights, labels=labels)
    if of is None:
        errors = errors_by(_own_delta, model, given, method, missing)
        errors = model._shaped_as_model(errors) if isinstance(model, Fit) else errors
        return titled(errors, titles_of(model))
    # This is a plain `jit`, since the cache of programs would hold on to each new function `of`,
    # and to what that closes over.
    return errors_by(jax.jit(partial(_delta, of=of)), model, given, method, missing)


def errors_by(
    delta: Callable[..., Any],
    model: Model | Fit,
    given: Block,
    method: str,
    missing: bool = True,
    fixed: Restriction | None = None,
) -> Any:
    """Check the arguments, and return the standard errors of the quantities that `delta` knows.

    `delta(model, basis, covariance)` applies the delta method, as `compiled_delta` does. `given` is
    the user's data before it is read, and `missing` allows gaps in it. `method` names the estimate
    of the covariance: the inverse Hessian, the scores' products, or their sandwich. A regression on
    lags is differentiated in its whitened form, which is more accurate. Errors of NaN give a
    warning. `fixed` says which entries of a bare model are fixed, as a `Fit` does of its own.
    """
    one_of("method", method, METHODS)
    Provenance.of(model, given).require_as_made(model)
    checked = checked_model(model._optimum if isinstance(model, Fit) else model)
    require_parameters(checked)
    fixed = model.fixed if isinstance(model, Fit) else fixed
    size = free_count(checked, fixed)
    require_size("the free parameters", size, MOST_PARAMETERS, "use bootstrap")
    rows = load_rows(checked, given, by_row=False, missing=missing)
    # `basis` sets a redundant covariate to zero, so the rows say nothing of its coefficient. The
    # way back keeps that covariate, so that the coefficients that move with it are seen to be flat.
    basis, whole_basis = bases_of(checked, rows)
    checked, rows = into(basis, checked), with_basis(rows, basis)
    checked = in_whitened_form(checked, rows)
    checked = checked if fixed is None else restricted(checked, fixed, whole_basis)
    method = "hessian" if method == "auto" and given.weights is None else method
    errors = _errors(delta, method, size, checked, rows, whole_basis)
    if_concrete(lambda concrete: _warn_of_unknown(on_host(concrete), method), errors)
    return errors


def _errors(delta: Callable[..., Any], method: str, size: int, *inputs: Any) -> Any:
    """Call `_errors_in_steps`, which under a trace becomes a single program.

    Its steps hand on matrices `(size, size)`. Only as one program can they take the batch of a
    `vmap` in the same groups, and so never hold those matrices for all of it. `inputs` are the
    model, the rows and the basis. `method` names the estimate of the covariance, such as
    `"hessian"`.
    """
    if not is_tracing():
        return _errors_in_steps(delta, method, size, *inputs)
    if delta is _own_delta:
        return program(_errors_in_steps)(delta, method, size, *inputs)
    # The cache of programs would hold on to a user's function, and to what that closes over.
    return with_bounded_vmap(lambda *same: _errors_in_steps(delta, method, size, *same))(*inputs)


def _errors_in_steps(
    delta: Callable[..., Any], method: str, size: int, model: Model, rows: Rows, basis: Basis | None
) -> Any:
    """Find the information in `size` free parameters, their covariance, and then the errors.

    `model` and `rows` have whitened covariates, and `delta` converts back by `basis`. The errors
    are NaN if traced rows turn out to be invalid. `method` names the estimate of the covariance,
    such as `"hessian"`.
    """
    covariance = _covariance(information(model, rows, size), method)
    return rows.unless_invalid(delta(model, basis, covariance))


class _Covariance(NamedTuple):
    """The covariance of the *scaled* parameters: the free ones, each multiplied by its `scale`."""

    matrix: Array  # (size, size)
    scale: Array  # (size,): the square root of each parameter's curvature, or 1 on a boundary
    is_interior: Array  # (size,): whether the parameter lies off every boundary
    flat: Array  # (size, size): the projection on the directions that are not identified


def _spectral(matrix: Array, function: Callable[[Array], Array]) -> Array:
    """Return the symmetric `matrix` with `function` applied to its eigenvalues.

    A `function` that gives flags makes the projection on the eigenvectors that it flags.
    `_without_redundancy` builds its projections so.
    """
    values, vectors = eigh((matrix + matrix.T) / 2)
    return matmul(vectors * function(values)[None], vectors.T)


@program
def _covariance(totals: Information, method: str) -> _Covariance:
    """Return the covariance of the scaled parameters, by the given `method`.

    With `H` for the observed information and `S` for the products of the scores, it is `inv(H)` for
    `"hessian"`, `inv(S)` for `"scores"`, and `inv(H) @ S @ inv(H)` for `"sandwich"`. `"auto"` is
    the sandwich if any weight is not whole, and otherwise `inv(H)`. The sandwich takes the squares
    of such weights in `S`. Each inverse leaves out the boundaries and the flat directions.
    """
    curvature, size = abs(diagonal(totals.observed)), len(totals.gradient)
    is_interior = _are_interior(totals, curvature)
    # Scaling gives the observed information a unit diagonal, so that one threshold suits all units.
    scale = jnp.sqrt(jnp.where(is_interior, curvature, 1))
    is_kept, identity = outer(is_interior, is_interior), jnp.eye(size, dtype=scale.dtype)
    observed, scores, squared = (
        jnp.where(is_kept, matrix / outer(scale, scale), 0)
        for matrix in (totals.observed, totals.scores, totals.squared)
    )
    least = _SINGULAR * (jnp.finfo(scale.dtype).eps / np.finfo(np.float32).eps) ** 0.25

    rest = _without_redundancy(observed, scores, identity, least, totals.rows)
    matrix = matmul(matmul(rest, scores if method == "scores" else observed), rest)
    values, vectors = eigh((matrix + matrix.T) / 2)
    is_known = values > least * jnp.maximum(values.max(), 1)
    inverse = matmul(vectors * jnp.where(is_known, 1 / values, 0)[None], vectors.T)
    flat = matmul(vectors * ~is_known[None], vectors.T)
    if method in ("sandwich", "auto"):
        is_sampled = totals.fractions > 0
        is_sandwich = is_sampled | (method == "sandwich")
        sandwich = matmul(matmul(inverse, jnp.where(is_sampled, squared, scores)), inverse)
        inverse = jnp.where(is_sandwich, sandwich, inverse)
        # With no more rows than directions, the scores have no scatter in some, which would pass
        # for certainty. Every direction then counts as flat.
        flat = jnp.where(is_sandwich & (totals.rows <= is_known.sum()), identity, flat)
    return _Covariance(matrix=inverse, scale=scale, is_interior=is_interior, flat=flat)


def _are_interior(totals: Information, curvature: Array) -> Array:
    """Return `(size,)`: which free parameters lie off every boundary, from their `curvature`.

    A boundary lies at infinity in the free parameters. The likelihood flattens exponentially
    towards it, so there its slope is about as large as its curvature, and both are small. A
    parameter with next to no curvature is not interior either. Curvatures are judged beside the
    mean weight of a row, up to 1, and beside the total weight. `curvature` is the size of the
    diagonal of the observed information.
    """
    is_weak = curvature < jnp.maximum(
        jnp.minimum(totals.weight / totals.rows, 1), 1e-4 * totals.weight
    )
    is_sloping = abs(totals.gradient) > curvature / 2
    is_empty = curvature < 1e-3 * jnp.minimum(totals.weight / totals.rows, 1)
    return ~(is_weak & is_sloping) & ~is_empty


def _without_redundancy(
    observed: Array, scores: Array, identity: Array, least: Any, row_count: Array
) -> Array:
    """Return the projection `(size, size)` that removes the directions that change no density.

    `observed` and `scores` are the scaled matrices of `Information`. Unlike the curvature, the
    scores show a redundancy exactly, even short of the optimum: an eigenvalue is at most the share
    `least` of the largest. Such a direction is removed if it also has little curvature. Nothing is
    removed if `row_count` is `2 * size` or less, since the scores may then vanish in a direction
    for want of rows. `identity` is the identity matrix `(size, size)`.
    """
    still = _spectral(scores, lambda values: values <= least * values.max())
    # This is the curvature among the directions in which no score moves, and 1 in all the others.
    within = matmul(matmul(still, observed), still) + (identity - still)
    limit = _REDUNDANT * (row_count > 2 * len(identity))
    return _spectral(within, lambda values: abs(values) >= limit)


def _delta(model: Model, basis: Basis | None, covariance: _Covariance, of: Any) -> Any:
    """Return the standard errors of `of(model)`, or of the model's own entries if `of` is `None`.

    `model` is in the form and the covariates' `basis` in which `covariance` was measured. The
    function `of` sees the ordinary model, in the user's units. The gradients of the quantities in
    the free parameters carry the covariance to them. `anchored` makes `of` settle arbitrary
    choices, such as a rotation, as it does at the fit, and `unadjusted` undoes any such temporary
    form. The whitening of a regression's lags has no errors, so it is left out and comes back as
    zeros.
    """

    def quantities(base: Model, vector: Array) -> Any:
        """Return what the errors are wanted of, at `base` moved by the free parameters `vector`."""
        base = out_of(basis, unadjusted(moved(base, vector)))
        if isinstance(model, Restricted):
            # The way back from whitened coefficients leaves a fixed one a gradient of rounding.
            base = model.fixed.overwritten(base, jax.lax.stop_gradient(base))
        if of is None:
            return without_whitening(base)
        with tracing_users_function("the function of="):
            result = unadjusted(of(anchored(base, out_of(basis, unadjusted(model)))))
        return jax.tree.map(lambda array: jnp.asarray(array, float), result)

    def gradients(base: Model) -> Array:
        """Return the gradients `(quantities, size)` in the free parameters, at the model `base`."""
        return along_each(lambda vector: ravel_pytree(quantities(base, vector))[0], size).T

    size = len(covariance.scale)
    value, unravel = ravel_pytree(quantities(model, jnp.zeros_like(covariance.scale)))
    # A probability of exactly 0 has no gradient, and nor has a constant. The gradients of a nudged
    # model tell them apart, since only the constant still has none there.
    both = jax.tree.map(
        lambda leaf: jnp.stack([leaf, jnp.where(leaf == 0, 1e-3, leaf * 0.999)]), model
    )
    slopes, nudged = jax.lax.map(gradients, both)
    errors = unravel(_errors_from_gradients(value, slopes, nudged, covariance))
    return with_blank_whitening(errors) if of is None else errors


def _errors_from_gradients(
    value: Array, slopes: Array, nudged: Array, covariance: _Covariance
) -> Array:
    """Return `sqrt(g @ covariance @ g)` for the gradient `g` of each quantity, or NaN.

    `value` is `(quantities,)`. `slopes` holds the gradients `(quantities, size)` in the free
    parameters, and `nudged` holds those of a slightly changed model. A quantity gets NaN if it is
    not finite, if it depends on a boundary or a flat direction, or if it moves only once nudged.
    """
    # Each gradient is divided by its largest entry, so that its squares stay within range.
    unit = abs(slopes).max(1, keepdims=True)
    slopes = jnp.where(unit > 0, slopes / unit, 0)
    on_boundary = (slopes**2 * ~covariance.is_interior[None]).sum(1) > _MOST_UNKNOWN**2
    on_boundary |= (unit[:, 0] == 0) & (nudged != 0).any(1)
    slopes = slopes * (covariance.is_interior / covariance.scale)[None]
    unknown = ratio((matmul(slopes, covariance.flat) * slopes).sum(1), (slopes**2).sum(1))
    errors = jnp.sqrt((matmul(slopes, covariance.matrix) * slopes).sum(1)) * unit[:, 0]
    is_sound = ~on_boundary & (unknown <= _MOST_UNKNOWN**2) & jnp.isfinite(value)
    return jnp.where(is_sound, errors, jnp.nan)


compiled_delta = program(_delta)
"""`_delta` as a cached program, for a function `of` that the cache may hold on to."""

# The delta method for the model's own entries.
_own_delta = partial(compiled_delta, of=None)


def _warn_of_unknown(errors: Any, method: str) -> None:
    """Warn if any of the `errors` is NaN, with how many are in each array and the likely causes.

    `errors_by` calls this on concrete errors. Any `method` but `"hessian"` may use the scores, and
    so has one more cause: too few rows.
    """
    counts = {
        jax.tree_util.keystr(path).lstrip(".") or "the result": np.isnan(leaf).sum()
        for path, leaf in jax.tree_util.tree_flatten_with_path(errors)[0]
    }
    if named := [f"{count} in {name}" for name, count in counts.items() if count]:
        warn(
            f"some standard errors are NaN ({', '.join(named)}): those entries lie on a boundary, "
            "such as a probability of 0, or are not identified, as unrotated loadings are; or the "
            "model is not the optimum for this data"
            + ", or it has too few rows to show the scatter of their scores" * (method != "hessian")
            + ". The other errors hold; rotate any factors first, or add a pseudocount",
            DegenerateFitWarning,
        )
