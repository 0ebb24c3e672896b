"""The model of a regression: responses that are linear in the covariates, through a link.

A `Regression` of `d` responses on `p` covariates holds an `intercept` `(d,)` and `coefficients`
`(p, d)`. A `Linear` pairs those two, and its `table` `(..., d, 1 + p)` joins them. The option
`response` names the distribution, and `_response` has its formulas (`responses.py`). The *spread*
is the `variance` or the `dispersion`, if there is one, and a `prior` adds imaginary rows to its
M-step. An *offset* is a covariate whose coefficient is fixed at 1, and `offset` is its index.
`_fitted` is the `Linear` without it and without any covariate that is not used, and `with_fitted`
puts those back. A multinomial has a
*reference*, its first column, whose predictor is fixed at zero. It borrows its arithmetic from a
mixture's `Gate`, which is the same softmax regression.

`family.py` starts the model. The E-step, the M-step and the methods that serve them take a
*stacked* model, whose arrays have a first axis of `k` components. The M-step is one step of
Newton's method, which is exact only for Gaussian responses. For the others, `fitting/loop/em.py`
then shortens it by `with_safe_step`. Its `Statistics` (`e_step.py`) are weighted sums for each
response: the `gradient` in the table, the `gram` matrix of the predictors `[1, covariates]`, whose
first entry is the weight, the `curvature`, the terms that fit the `spread`, and counts of `events`.
A multinomial's are the pair of its weighted counts and a gate's statistics.

A `Support` describes an array that the model takes, so that the user's data can be read and
checked. `_Effects` is the *domain* of the intercept or of the coefficients, which says how their
`values` are checked, counted and moved.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.class_priors import Gate
from jaxprob.models.tables.gaussian.prior import ShrinkingModel, prior_of
from jaxprob.models.tables.regression.e_step import (
    IndependentEStep,
    MultinomialEStep,
    Statistics,
    fitted_covariates,
)
from jaxprob.models.tables.regression.responses import RESPONSES, RelativePrior, Response
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.constraints.bijectors import Free
from jaxprob.numerics.constraints.domains import Domain, Variances
from jaxprob.numerics.constraints.floors import rounding_of, variance_floor
from jaxprob.numerics.constraints.requirements import require
from jaxprob.numerics.functions.logspace import has_vanished, ratio
from jaxprob.numerics.optimization.newton import newton_step, safe_share
from jaxprob.protocol.blocks import Basis, Columns
from jaxprob.protocol.capabilities import LinearInCovariates
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import Model, plus_offset
from jaxprob.protocol.parameters.choices import OnChosen, Used, used_by
from jaxprob.protocol.parameters.declared import Declared, refined
from jaxprob.protocol.parameters.fields import constant, parameter, static
from jaxprob.protocol.parameters.predictors import Linear, diagnose
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics, Status
from jaxprob.protocol.support import Support
from jaxprob.runtime.errors import one_of, whole_number

# What the exponential of a coefficient is called, for each response.
_RATIOS = {
    "gaussian": None,
    "poisson": "rate ratio",
    "negative_binomial": "rate ratio",
    "gamma": "mean ratio",
    "bernoulli": "odds ratio",
    "multinomial": "odds ratio",
}


def used_with_offset(choice: Any, offset: Any) -> Used:
    """Return the covariates that a regression reads: those of its `choice`, and any `offset`."""
    used = used_by(choice)
    return used if used is None or offset is None else used_by((*used, offset))


def response_support(response: str, offset: int | None, width: int | None = None) -> Support:
    """Describe `width` columns of that kind of `response`, or any number if `width` is `None`.

    The description also records which covariate is their `offset`. The model and the family both
    give this as their `data_support`.
    """
    return dataclasses.replace(RESPONSES[response].support.with_shape(width=width), offset=offset)


@pytree
class Regression(ShrinkingModel, LinearInCovariates):
    """Responses that depend on the covariates. But for a multinomial's, they are independent.

    Attributes:
        intercept: `(d,)`.
        coefficients: `(p, d)`. With the intercept they give the mean, its logarithm or the
            log-odds. A multinomial's are against its first column, whose own are zeros.
        variance: `(d,)` for Gaussian responses, and otherwise `None`.
        response: as in `regression`.
        dispersion: `(d,)`. A negative binomial's variance is `mean + dispersion * mean**2`, and a
            gamma's is `dispersion * mean**2`. For the others it is `None`.
        offset: the row of `coefficients` that is fixed at 1, or `None`.
        prior, prior_rows: as in a `Gaussian`, for the variance or a gamma's dispersion.
        used_covariates: the positions of the covariates that it uses, or `None` for all. The
            others have coefficients of zero.

    >>> line = jp.Regression([1.0], [[2.0]], [0.25])
    >>> jp.mean(line, covariates=[0.0, 3.0]).tolist()
    [[1.0], [7.0]]
    """

    intercept: Array = parameter("real", "d")
    coefficients: Array = parameter("real", "p", "d")
    variance: Any = parameter(Variances(), "d", default=None)
    response: str = static(default="gaussian")
    dispersion: Any = parameter(Variances(), "d", default=None)
    offset: int | None = static(default=None)
    prior: Any = constant("nonnegative", "d", default=None)
    prior_rows: Any = constant("nonnegative", default=None)
    used_covariates: Used = static(default=None)

    def __post_init__(self) -> None:
        """Check the options, and that the model has just the spread that its response needs."""
        super().__post_init__()
        one_of("response", self.response, RESPONSES)
        if self.offset is not None:
            object.__setattr__(self, "offset", whole_number("offset", self.offset, 0))
        used = used_with_offset(self.used_covariates, self.offset)
        object.__setattr__(self, "used_covariates", used)
        if (self.variance is None) == (self.response == "gaussian"):
            raise ValueError(
                "Gaussian responses need a variance, and others have none: pass one, or another "
                "response, such as response='poisson'"
            )
        if (self.dispersion is None) == (self._response.spread == "dispersion"):
            raise ValueError(
                "negative binomial and gamma responses need a dispersion, and others have none"
            )

    @property
    def _response(self) -> Response:
        """The formulas of this kind of response, which the E-step and the M-step work through.

        They give its link, its log-density and derivatives, and which field holds its spread.
        """
        return RESPONSES[self.response]

    @property
    def _spread(self) -> Any:
        """The variance or the dispersion `(..., d)`, or `None` if the response has neither.

        The response's formulas and any prior take it under this one name, whichever field holds it.
        """
        return self.dispersion if self.variance is None else self.variance

    @property
    def _has_reference(self) -> bool:
        """Whether the first column's predictor is fixed at zero, as a multinomial's is.

        Only a multinomial has a reference, so the methods branch on this to take a gate's
        arithmetic.
        """
        return self.response == "multinomial"

    @property
    def _linear(self) -> Linear:
        """The whole linear predictor, with any offset's coefficient, which makes predictions."""
        return Linear(self.intercept, self.coefficients)

    @property
    def _fitted_covariates(self) -> Used:
        """The positions of the covariates that are used and are no offset, or `None` for all."""
        return fitted_covariates(self.used_covariates, self.offset, self.coefficients.shape[-2])

    @property
    def _fitted(self) -> Linear:
        """The intercept and the coefficients that fitting moves.

        Newton's step is added to these, and `with_fitted` turns the result back into a model.
        """
        return self._linear.on_chosen(self._fitted_covariates)

    def with_fitted(self, fitted: Any, **changes: Any) -> "Regression":
        """Return a copy with the intercept and coefficients of `fitted`, and any other `changes`.

        `fitted` is a `Linear` or a `Gate` that is shaped as `_fitted`. Unused covariates get zeros.
        An offset gets ones, but for a zero in a multinomial's first column. `changes` gives new
        values of other fields by name, such as `dispersion`.
        """
        intercept, slopes = Linear(fitted.intercept, fitted.coefficients).among_all(
            self._fitted_covariates, self.coefficients.shape[-2]
        )
        if self.offset is not None:
            slopes = slopes.at[..., self.offset, int(self._has_reference) :].set(1)
        return self.with_parameters({"intercept": intercept, "coefficients": slopes} | changes)

    def declared_fields(self) -> list[Declared]:
        """List the model's arrays, each with the names of its axes and its domain.

        The intercept and the coefficients get domains that hold any reference and any offset fixed.
        """
        used = self.used_covariates
        offset = used.index(self.offset) if used and self.offset is not None else self.offset
        intercept, slopes = (_Effects(self._has_reference, row) for row in (None, offset))
        return refined(
            super().declared_fields(), intercept=intercept, coefficients=OnChosen(slopes, used, -2)
        )

    def check_shapes(self, batch: tuple[int, ...]) -> None:
        """Raise unless the arrays have the leading axes `batch` and then their declared ones.

        Any `offset` and `used_covariates` must also be among the `p` covariates.
        """
        super().check_shapes(batch)
        self.covariate_support().require_positions(self.coefficients.shape[-2])

    def units(self) -> dict[str, Array]:
        """Return the natural step of a Gaussian's or a gamma's coefficients: its spread's root.

        Gradient methods, standard errors and acceleration move in these steps. They suit the slopes
        as well as the intercept, because the covariates of a fit have unit covariance. The other
        responses keep steps of 1. The model is one component.
        """
        if self.response not in ("gaussian", "gamma"):
            return {}
        deviations = jnp.sqrt(self._spread)
        return {"intercept": deviations, "coefficients": deviations[None]}

    def row_information(self) -> dict[str, Array]:
        """Return about the Fisher information of one row in a stack's coefficients, by field.

        Acceleration multiplies a step by its root, to measure that in standard errors. It is the
        curvature of the log-density at the intercept, or for a multinomial a column's typical
        share. It is kept away from zero, so that the steps of a rare response still count.
        Gaussians and gammas give none, since `units` scales their steps.
        """
        if self.response in ("gaussian", "gamma"):
            return {}
        if self._has_reference:
            variance: Any = Gate(*self._linear).typical_weights
        else:
            usual = jnp.clip(self.intercept, -4, None)
            variance = self._response.slopes(self._response.mean(usual), usual, self._spread)[1]
        return {"intercept": variance + 0.02, "coefficients": variance[:, None] + 0.02}

    def data_support(self) -> Support:
        """Describe the responses: `d` columns, with the values that their kind allows."""
        return response_support(self.response, self.offset, self.intercept.shape[-1])

    def covariate_support(self) -> Support:
        """Describe the covariates: `p` complete columns, of which one may be an offset."""
        return Support.of_covariates(self.coefficients.shape[-2], self.offset, self.used_covariates)

    def in_covariate_basis(self, basis: Basis, undo: bool) -> "Regression":
        """Return the same model for covariates in `basis`, or with `undo` for the user's own.

        A `Basis` is the affine map that centres and whitens the covariates. A fit works in it, and
        converts back at its end. An offset's coefficient is set to exactly 1 again.
        """
        converted = self._linear.in_basis(basis, undo, self.used_covariates)
        return self.with_fitted(converted.on_chosen(self._fitted_covariates))

    def shifted_by(self, offsets: Array | None) -> "Regression":
        """Return the model of responses to which `offsets` `(d,)`, if any, have been added.

        A fit centres Gaussian responses that lie far from zero, and moves the model to match by
        this. These shifts have nothing to do with the covariate `offset`.
        """
        return self.with_parameters({"intercept": plus_offset(self.intercept, offsets)})

    def at_covariates(self, covariates: Array) -> Model:
        """Return the plain model, such as a `Poisson`, at one row `(p,)` of `covariates`.

        Verbs such as `mean` work on that model.
        """
        return self._response.distribution(self._linear.at(covariates), self._spread)

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Return the E-step of this stack, which scores blocks of rows and sums their statistics.

        `form` says whether responses may be NaN, and whether the covariates are whitened. Missing
        responses are always left out, so the options `hard` of hard EM are ignored. The default
        `form` means complete responses, and covariates in the user's units.
        """
        kind = MultinomialEStep if self._has_reference else IndependentEStep
        return kind(self._response, self._linear, self._spread, self._fitted_covariates, form)

    def block_m_step(self, statistics: Any) -> tuple["Regression", Diagnostics]:
        """Take one Newton step in the coefficients, and update the spread.

            table = table + inverse(curvature) @ gradient

        For Gaussian responses the curvature is `gram`, and the step is exact. A multinomial steps
        in all its columns together, as a mixture's `Gate` does. The diagnostics flag what the user
        is warned of, such as collinear covariates or a response that never varies.
        """
        if self._has_reference:
            gate, diagnostics = Gate(*self._fitted).m_step(*statistics)
            is_constant = has_vanished(statistics[0].sum(0)).any()
            flags = Diagnostics(flags=int(Status.CONSTANT_RESPONSE) * is_constant)
            return self.with_fitted(gate), diagnostics + flags
        if statistics.curvature is None:
            return self._least_squares(statistics)
        return self._newton_m_step(statistics)

    def _newton_m_step(self, statistics: Statistics) -> tuple["Regression", Diagnostics]:
        """Take the M-step of independent responses that are not Gaussian.

        Each response takes its own Newton step. `newton_step` adds a little curvature to keep the
        step finite, and calls a response separated if its curvature is nearly zero. Rare events
        have little curvature even at their optimum, so both amounts are multiplied by the `rarity`
        `(d,)`, which is at most 1. Any dispersion comes from `Response.next_spread`. That takes a
        prior as the dispersion of the imaginary rows, and their number for each real row.

        The diagnostics report collinear covariates and separated responses. A count that is always
        0, or a flag that is always 0 or always 1, is reported as constant, and not as separated.
        """
        rarity, is_constant = statistics.rarity()
        newton = newton_step(
            statistics.gradient, statistics.gram, statistics.curvature, rarity[None]
        )
        newton = newton._replace(is_separated=newton.is_separated & ~is_constant[None])
        flags = Diagnostics(flags=int(Status.CONSTANT_RESPONSE) * is_constant.any())
        dispersion, weight = self.dispersion, statistics.gram[..., 0, :1]
        if dispersion is not None:
            prior, means = prior_of(self), ratio(statistics.spread, weight)
            relative = prior and RelativePrior(
                prior.target, ratio(prior.rows[:, None], weight[..., 0])
            )
            following = self._response.next_spread(dispersion, means, relative)
            dispersion = jnp.where(has_vanished(weight[..., 0]), dispersion, following)
        if self.response == "gamma":
            # A dispersion this small is only rounding, and counts as being on the floor.
            flags += Diagnostics((dispersion < (32 * jnp.finfo(weight.dtype).eps) ** 2).sum())
        moved = self.with_fitted(Linear.of(self._fitted.table + newton.step), dispersion=dispersion)
        return moved, diagnose(newton) + flags

    def _least_squares(self, statistics: Statistics) -> tuple["Regression", Diagnostics]:
        """Take the M-step of Gaussian responses, which is weighted least squares.

            table = table + inverse(gram) @ gradient
            variance = sum(r * residual**2) / sum(r)

        The residuals are those about the new coefficients, and `r` is a row's responsibility. The
        variance is then drawn toward any prior, and floored. One that saw no rows keeps its value.
        The floor is the least variance that can be resolved beside `y**2`. The diagnostics count
        the variances on it, and flag collinear covariates.
        """
        newton = newton_step(statistics.gradient, statistics.gram)
        moved = self.with_fitted(Linear.of(self._fitted.table + newton.step))
        weight = statistics.gram[..., 0, 0]
        # The two terms of `spread` are the sums of the squared residuals and of `y**2`.
        residual_squares = moved.recentred_statistics(statistics, self).spread[..., 0]
        variance = ratio(
            jnp.maximum(residual_squares, rounding_of(statistics.spread[..., 0])), weight
        )
        variance = prior.shrunk(variance, weight) if (prior := prior_of(self)) else variance
        floor = 16 * variance_floor(ratio(statistics.spread[..., 1], weight))
        is_seen = ~has_vanished(weight)
        floored = Diagnostics(((variance <= floor) & is_seen).sum())
        variance = jnp.where(is_seen, jnp.maximum(variance, floor), self.variance)
        return moved.with_parameters({"variance": variance}), diagnose(newton) + floored

    @property
    def shrinkable_covariance(self) -> Array | None:
        """The spread on which a prior acts: a Gaussian's or a gamma's, and otherwise `None`.

        Only those two can collapse toward zero with a likelihood that grows without bound. A
        prior's log-density is found from this, and a fit reads it to build a prior of its own
        against collapse.
        """
        return self._spread if self._response.can_collapse else None

    def weight_of_positions(self, statistics: Any) -> Array | None:
        """Return the size of the data, for each unit of which a fit's tolerance bounds the gain.

        The size is the weight of the rows times the least `rarity`, a factor that is below 1 for a
        response whose events are rare. So rare events make the tolerance stricter. Gaussians,
        gammas and multinomials count no events and give `None`, which means the plain weight of the
        rows.
        """
        if self._has_reference or statistics.events is None:
            return None
        return statistics.gram[..., 0, 0].sum(0).max() * statistics.rarity()[0].min()

    def with_safe_step(self, previous: "Regression", radius: Array) -> tuple["Regression", Any]:
        """Shorten the Newton step from `previous` until it must gain, and return its reach too.

        The *reach* is the most that the whole step changes a linear predictor, for covariates
        within `radius` of their centre. The fit does not stop while that is large. `safe_share`
        gives the share of a step of that reach that cannot lower the likelihood, and a gate's
        `safeguarded` does all this for a multinomial. Least squares is exact, so a Gaussian's step
        is left alone.
        """
        if self.variance is not None:
            return self, 0.0
        if self._has_reference:
            gate, reach = Gate(*self._fitted).safeguarded(Gate(*previous._fitted), radius)
            return self.with_fitted(gate), reach
        step = self._fitted.table - previous._fitted.table
        low, high = Linear.of(step).bounds(radius)
        reach = jnp.maximum(-low, high)
        table = previous._fitted.table + step * safe_share(reach)[..., None]
        if self.dispersion is not None:
            # On its way up from near zero, a dispersion gains little at first. Its growth counts as
            # reach, so that the fit does not stop there.
            reach = jnp.maximum(reach, jnp.log(self.dispersion / previous.dispersion))
        return self.with_fitted(Linear.of(table)), reach.max()

    def recentred_statistics(self, statistics: Any, previous: "Regression") -> Any:
        """Move the statistics from the coefficients of `previous` to this model's.

        Online EM needs this, since it averages statistics from different steps. The gradient falls
        by `curvature @ step`. That is exact for least squares, whose sum of squared residuals, the
        first term of `spread`, is moved too. A negative binomial's terms are the first and second
        derivatives in its log-dispersion, and the second moves the first in the same way.
        """
        if self._has_reference:
            gate, before = Gate(*self._fitted), Gate(*previous._fitted)
            return statistics[0], gate.recentred(statistics[1], before)
        gradient, gram, curvature, spread, _ = statistics
        step = self._fitted.table - previous._fitted.table
        fall = matmul(gram if curvature is None else curvature, step[..., None])[..., 0]
        if curvature is None:
            spread = spread.at[..., 0].add((step * (fall - 2 * gradient)).sum(-1))
        elif self.response == "negative_binomial":
            change = jnp.log(self.dispersion / previous.dispersion)
            spread = spread.at[..., 0].add(change * jnp.minimum(spread[..., 1], 0))
        return statistics._replace(gradient=gradient - fall, spread=spread)

    def marginal(self, columns: Columns) -> "Regression":
        """Return the regression of the responses with the indices `columns`, on all covariates.

        A multinomial must keep its reference column, as the first.
        """
        if self._has_reference and columns[0] != 0:
            raise ValueError("a multinomial regression's log-odds need its first column: keep that")
        return jax.tree.map(lambda a: a[..., np.array(columns)] if np.ndim(a) else a, self)

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield the tables of `summary`: one of the intercepts and coefficients, and any spread.

        `at` knows the names of the responses, the covariates and any components, and labels each
        entry. `within` keeps a confidence interval in that range.
        """
        columns, used = at.columns(self), self.used_covariates
        covariates = ["intercept", *at.covariates(self.coefficients.shape[-2], used)]
        array = at.table("coefficient", self._linear.on_chosen(used).table, columns, covariates)
        is_reference = self._has_reference & (np.arange(len(array.entries)) < len(covariates))
        yield array.as_coefficients("by", _RATIOS[self.response])._replace(is_implied=is_reference)
        if self._response.spread:
            yield at.table(self._response.spread, self._spread, columns).within("positive")


class _Effects(Domain):
    """The domain of an intercept or of coefficients, some of whose entries are fixed.

    With `has_reference`, the first column stays at zero. The row `offset`, if any, stays at 1.
    """

    def __init__(self, has_reference: bool, offset: int | None) -> None:
        """Note what is fixed: the first column if `has_reference`, and any row `offset`.

        `first` is the index of the first column that is free.
        """
        self.first, self.offset = int(has_reference), offset

    def _free(self, values: Any) -> tuple[Any, ...]:
        """Return the index that selects the entries of `values` that are not fixed.

        The index skips any offset's row, and the columns before `first`, which is 1 if there is a
        reference. `constrain` moves those entries, and `free_count` counts them.
        """
        if self.offset is None:
            return ..., slice(self.first, None)
        return ..., np.delete(np.arange(values.shape[-2]), self.offset), slice(self.first, None)

    def check(self, name: str, values: np.ndarray) -> None:
        """Raise unless the field `name` is finite, and any offset's row is 1 but in a reference.

        `values` is a user's array. `first` is the first column that is free, which is 1 if there is
        a reference.
        """
        super().check(name, values)
        if self.offset is not None:
            row = values[..., self.offset, self.first :]
            require("the coefficient of the offset", row, row == 1, "1")

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        """Add `unit` times a free parameter to each entry of `values` that is not fixed.

        `free(name, shape)` supplies those parameters, in which gradient methods and standard errors
        work. `unit` is the natural step of each response's coefficients.
        """
        index, values = self._free(values), jnp.asarray(values)
        return values.at[index].add(unit * free(name, values[index].shape))

    def free_count(self, values: Array) -> int:
        """Count the entries that are not fixed, for criteria such as BIC. Only shapes are read."""
        return np.broadcast_to(False, values.shape)[self._free(values)].size

    def fixed_count(self, values: Array, mask: Array) -> Array:
        """Count the entries under `mask` that were not fixed already."""
        return mask[self._free(values)].sum()
