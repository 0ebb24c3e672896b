"""Responses that are linear in the covariates, through a link."""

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
    without_offset,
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
from jaxprob.protocol.parameters.declared import Declared, refined
from jaxprob.protocol.parameters.fields import constant, parameter, static
from jaxprob.protocol.parameters.predictors import Linear, diagnose
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics, Status
from jaxprob.protocol.support import Support
from jaxprob.runtime.errors import one_of, whole_number


def checked_offset(offset: Any) -> int | None:
    if isinstance(offset, str):
        raise ValueError(f"offset is the position of a column of the covariates, not {offset!r}")
    return None if offset is None else whole_number("offset", offset, 0)


def response_support(response: str, offset: int | None, width: int | None = None) -> Support:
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

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("response", self.response, RESPONSES)
        object.__setattr__(self, "offset", checked_offset(self.offset))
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
        return RESPONSES[self.response]

    @property
    def _spread(self) -> Any:
        return self.dispersion if self.variance is None else self.variance

    @property
    def _has_reference(self) -> bool:
        """Whether the first column's predictor is fixed at zero."""
        return self.response == "multinomial"

    @property
    def _linear(self) -> Linear:
        return Linear(self.intercept, self.coefficients)

    @property
    def _fitted(self) -> Linear:
        """Without any offset."""
        return Linear(self.intercept, without_offset(self.coefficients, self.offset, -2))

    def _holding(self, fitted: Any, **changes: Any) -> "Regression":
        """With another `_fitted`."""
        slopes = fitted.coefficients
        if self.offset is not None:
            ones = jnp.ones_like(fitted.intercept).at[..., : int(self._has_reference)].set(0)
            parts = slopes[..., : self.offset, :], ones[..., None, :], slopes[..., self.offset :, :]
            slopes = jnp.concatenate(parts, -2)
        return self.with_parameters(
            {"intercept": fitted.intercept, "coefficients": slopes} | changes
        )

    def declared_fields(self) -> list[Declared]:
        intercept, slopes = (_Effects(self._has_reference, row) for row in (None, self.offset))
        return refined(super().declared_fields(), intercept=intercept, coefficients=slopes)

    def check_shapes(self, batch: tuple[int, ...]) -> None:
        super().check_shapes(batch)
        self.covariate_support().require_offsets(self.coefficients.shape[-2])

    def units(self) -> dict[str, Array]:
        """The covariates of a fit have unit covariance."""
        if self.response not in ("gaussian", "gamma"):
            return {}
        deviations = jnp.sqrt(self._spread)
        return {"intercept": deviations, "coefficients": deviations[None]}

    def row_information(self) -> dict[str, Array]:
        if self.response in ("gaussian", "gamma"):
            return {}
        if self._has_reference:
            variance: Any = Gate(*self._linear).typical_weights
        else:
            usual = jnp.clip(self.intercept, -4, None)
            variance = self._response.slopes(self._response.mean(usual), usual, self._spread)[1]
        return {"intercept": variance + 0.02, "coefficients": variance[:, None] + 0.02}

    def data_support(self) -> Support:
        return response_support(self.response, self.offset, self.intercept.shape[-1])

    def covariate_support(self) -> Support:
        return Support.of_covariates(self.coefficients.shape[-2], self.offset)

    def in_covariate_basis(self, basis: Basis, undo: bool) -> "Regression":
        intercept, slopes = self._linear.in_basis(basis, undo)
        return self._holding(Linear(intercept, without_offset(slopes, self.offset, -2)))

    def shifted_by(self, offsets: Array | None) -> "Regression":
        return self.with_parameters({"intercept": plus_offset(self.intercept, offsets)})

    def at_covariates(self, covariates: Array) -> Model:
        return self._response.distribution(self._linear.at(covariates), self._spread)

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        kind = MultinomialEStep if self._has_reference else IndependentEStep
        return kind(self._response, self._linear, self._spread, self.offset, form)

    def block_m_step(self, statistics: Any) -> tuple["Regression", Diagnostics]:
        if self._has_reference:
            gate, diagnostics = Gate(*self._fitted).m_step(*statistics)
            is_constant = has_vanished(statistics[0].sum(0)).any()
            flags = Diagnostics(flags=int(Status.CONSTANT_RESPONSE) * is_constant)
            return self._holding(gate), diagnostics + flags
        if statistics.curvature is None:
            return self._least_squares(statistics)
        rarity, is_constant = statistics.rarity()
        found = newton_step(
            statistics.gradient, statistics.gram, statistics.curvature, rarity[None]
        )
        found = found._replace(is_separated=found.is_separated & ~is_constant[None])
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
            flags += Diagnostics((dispersion < (32 * jnp.finfo(weight.dtype).eps) ** 2).sum())
        moved = self._holding(Linear.of(self._fitted.table + found.step), dispersion=dispersion)
        return moved, diagnose(found) + flags

    def _least_squares(self, statistics: Statistics) -> tuple["Regression", Diagnostics]:
        found = newton_step(statistics.gradient, statistics.gram)
        moved = self._holding(Linear.of(self._fitted.table + found.step))
        weight = statistics.gram[..., 0, 0]
        left = moved.recentred_statistics(statistics, self).spread[..., 0]
        variance = ratio(jnp.maximum(left, rounding_of(statistics.spread[..., 0])), weight)
        variance = prior.shrunk(variance, weight) if (prior := prior_of(self)) else variance
        floor = 16 * variance_floor(ratio(statistics.spread[..., 1], weight))
        is_seen = ~has_vanished(weight)
        floored = Diagnostics(((variance <= floor) & is_seen).sum())
        variance = jnp.where(is_seen, jnp.maximum(variance, floor), self.variance)
        return moved.with_parameters({"variance": variance}), diagnose(found) + floored

    @property
    def shrinkable_covariance(self) -> Array | None:
        return self._spread if self._response.can_collapse else None

    def weight_of_positions(self, statistics: Any) -> Array | None:
        if self._has_reference or statistics.events is None:
            return None
        return statistics.gram[..., 0, 0].sum(0).max() * statistics.rarity()[0].min()

    def with_safe_step(self, previous: "Regression", radius: Array) -> tuple["Regression", Any]:
        if self.variance is not None:
            return self, 0.0
        if self._has_reference:
            gate, reach = Gate(*self._fitted).safeguarded(Gate(*previous._fitted), radius)
            return self._holding(gate), reach
        step = self._fitted.table - previous._fitted.table
        low, high = Linear.of(step).bounds(radius)
        reach = jnp.maximum(-low, high)
        table = previous._fitted.table + step * safe_share(reach)[..., None]
        if self.dispersion is not None:
            # On its way up from near zero, a dispersion gains little at first.
            reach = jnp.maximum(reach, jnp.log(self.dispersion / previous.dispersion))
        return self._holding(Linear.of(table)), reach.max()

    def recentred_statistics(self, statistics: Any, previous: "Regression") -> Any:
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
        if self._has_reference and columns[0] != 0:
            raise ValueError("a multinomial regression's log-odds need its first column: keep that")
        return jax.tree.map(lambda a: a[..., np.array(columns)] if np.ndim(a) else a, self)

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        columns = at.columns(self)
        covariates = ["intercept", *at.names.of_covariates(self.coefficients.shape[-2])]
        yield at.table("coefficient", self._linear.table, columns, covariates)
        if self._response.spread:
            yield at.table(self._response.spread, self._spread, columns).within("positive")


class _Effects(Domain):
    """An intercept or coefficients, of which a first column and an offset's row may be fixed."""

    def __init__(self, has_reference: bool, offset: int | None) -> None:
        self.first, self.offset = int(has_reference), offset

    def _free(self, values: Any) -> tuple[Any, ...]:
        if self.offset is None:
            return ..., slice(self.first, None)
        return ..., np.delete(np.arange(values.shape[-2]), self.offset), slice(self.first, None)

    def check(self, name: str, values: np.ndarray) -> None:
        super().check(name, values)
        if self.offset is not None:
            row = values[..., self.offset, self.first :]
            require("the coefficient of the offset", row, row == 1, "1")

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        index, values = self._free(values), jnp.asarray(values)
        return values.at[index].add(unit * free(name, values[index].shape))

    def free_count(self, values: Array) -> int:
        return np.broadcast_to(False, values.shape)[self._free(values)].size
