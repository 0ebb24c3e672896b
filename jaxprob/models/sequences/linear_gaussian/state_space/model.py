"""`StateSpace`, a linear-Gaussian state-space model, with what the verbs need of it.

It has `m` hidden states `z`, `d` observed columns `x` and any `p` inputs. In fitting it is
*stacked*, with a leading axis of `k` components (`protocol/model.py`). The verbs of `markov/` reach
it through its capabilities, whose methods take one sequence `(length, d)` and any covariates
`(length, p)`. They run Kalman's filter on its `linear_system`.

The states are arbitrary up to a change of basis, and with a `state_offset` up to a change of origin
too. The count of parameters leaves those changes out, and `aligned_with` settles them.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.sequences.linear_gaussian.kalman.dynamics import (
    Dynamics,
    Sensor,
    Step,
    first_variances,
    reach,
)
from jaxprob.models.sequences.linear_gaussian.kalman.system import System, in_rows
from jaxprob.models.sequences.linear_gaussian.least_squares import refitted, ridge_regression
from jaxprob.models.sequences.linear_gaussian.marginals import Belief, Forecast, GaussianMarginals
from jaxprob.models.sequences.linear_gaussian.state_space.domains import (
    Offsets,
    Semidefinite,
    require_density,
    whitening_of,
)
from jaxprob.models.sequences.linear_gaussian.state_space.e_step import (
    StateSpaceEStep,
    Statistics,
    inputs_of,
)
from jaxprob.models.sequences.linear_gaussian.state_space.m_step import stepped
from jaxprob.models.tables.gaussian.prior import ShrinkingModel
from jaxprob.numerics.algebra.linalg import diagonal, diagonal_matrix, inverse, matmul, outer
from jaxprob.numerics.algebra.roots import semidefinite_root
from jaxprob.numerics.constraints.domains import Domain, Fixed, NonNegative
from jaxprob.numerics.constraints.masks import broken_symmetries
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.protocol.blocks import Basis, Columns, Sample
from jaxprob.protocol.capabilities import (
    Alignable,
    Forecasts,
    HasContinuousStates,
    HasFirstState,
    HasResiduals,
    LinearInCovariates,
)
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.declared import Declared, refined
from jaxprob.protocol.parameters.fields import constant, parameter, static
from jaxprob.protocol.parameters.parametric import values_of
from jaxprob.protocol.parameters.predictors import Linear
from jaxprob.protocol.parameters.pytree import pytree, unstack
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import REALS, Support
from jaxprob.runtime.errors import one_of
from jaxprob.runtime.tracing import namespace

# A search marks a model with no noise of measurement down by this many nats. One spare state can
# always mimic that noise, and gain a nat or two by chance.
_COST_OF_NO_NOISE = 4.0
# Only a first position tells of the first state. One position in this many is taken to be a first.
_USUAL_LENGTH = 256
# The spread of the states is taken as that of the first, plus what this many steps add.
_SPREADING_STEPS = 8


@pytree
class StateSpace(
    ShrinkingModel,
    Alignable,
    HasFirstState,
    HasResiduals,
    Forecasts,
    HasContinuousStates,
    LinearInCovariates,
):
    """A chain of hidden normal states, which is seen through noise.

    The model is `z[t] = transition @ z[t - 1] + state_offset + e` for the states, and
    `x[t] = loadings @ z[t] + mean + u` for the data. Any covariance may be singular, so long as
    each row of the data has a density. The states of a fit are found only up to a change of basis,
    so compare fits by what they predict.

    Attributes:
        initial_mean, initial_covariance: `(states,)` and `(states, states)`, of `z[0]`.
        transition, transition_covariance: `(states, states)`; the second is that of `e`.
        loadings, mean: `(d, states)` and `(d,)`.
        noise: the covariance of `u`: `(d, d)`, or `(d,)` when diagonal.
        state_offset: `(states,)`, the drift. A fit gives zeros if the states are stationary. With
            `None` there is no drift, and `em` estimates none.
        state_coefficients, coefficients: `(p, states)` and `(p, d)`, for a model with inputs. The
            covariates `c` at `t` add `c @ state_coefficients` to the move into `t`, and
            `c @ coefficients` to `x[t]`. Such a model always has all three of these last arrays,
            and any that you leave out is zeros.
        initial_rule: how fitting estimates the first state, as `state_space(initial=)` has it.
        prior, prior_rows: as in an `Autoregression`, with the shape of `noise`. The likelihood
            is bounded while that noise stays above zero, so the states need no prior.

    >>> level = jp.StateSpace([0.0], [[1.0]], [[1.0]], [[1.0]], [[1.0]], [10.0], [1.0])
    >>> jp.markov.filter(level, [12.0]).mean.round(3).tolist()
    [[1.0]]
    """

    initial_mean: Array = parameter("real", "states")
    initial_covariance: Array = parameter(Semidefinite(), "states", "states")
    transition: Array = parameter("real", "states", "states")
    transition_covariance: Array = parameter(Semidefinite(), "states", "states")
    loadings: Array = parameter("real", "d", "states")
    mean: Array = parameter("real", "d")
    noise: Array = parameter(Semidefinite(), "d", "d")
    initial_rule: str | None = static(default="free")
    prior: Any = constant("real", "d", "d", default=None)
    prior_rows: Any = constant("nonnegative", default=None)
    state_offset: Any = parameter(Offsets(), "states", default=None)
    state_coefficients: Any = parameter("real", "p", "states", default=None)
    coefficients: Any = parameter("real", "p", "d", default=None)

    def __post_init__(self) -> None:
        """Check the rule, and give a model with inputs zeros for the arrays that it lacks."""
        super().__post_init__()
        one_of("initial_rule", self.initial_rule, (None, "free"))
        given = self.coefficients if self.state_coefficients is None else self.state_coefficients
        if (
            given is None
            or np.ndim(given) < 2
            or not (np.ndim(self.mean) and np.ndim(self.initial_mean))
        ):
            return
        shapes = {
            "state_offset": self.initial_mean.shape,
            "state_coefficients": (*given.shape[:-1], self.initial_mean.shape[-1]),
            "coefficients": (*given.shape[:-1], self.mean.shape[-1]),
        }
        for name, shape in shapes.items():
            if vars(self)[name] is None:
                vars(self)[name] = namespace(given).zeros(shape, given.dtype)

    @property
    def noise_matrix(self) -> Array:
        """The noise as matrices `(..., d, d)`, even if it is held as a diagonal."""
        return self.noise if self.noise.ndim > self.mean.ndim else diagonal_matrix(self.noise)

    @property
    def linear_system(self) -> System:
        """The parameters as Kalman's filter takes them, for the E-step and `markov/`."""
        offset = 0 * self.initial_mean if self.state_offset is None else self.state_offset
        step = Step(self.transition, offset, self.transition_covariance)
        return System(
            chain=Dynamics(self.initial_mean, self.initial_covariance, step),
            sensor=Sensor(self.loadings, self.noise),
            mean=self.mean,
            state_coefficients=self.state_coefficients,
            coefficients=self.coefficients,
        )

    def first_state_fields(self) -> tuple[str, ...]:
        """Name the first state's fields, which simulation refits if `initial_rule` is `None`.

        A fit under that rule can widen the first state, so that a new sequence may begin anywhere.
        Simulated sequences should instead begin as those of the data do.
        """
        return "initial_mean", "initial_covariance"

    def declared_fields(self) -> list[Declared]:
        """Give a diagonal noise the domain of variances, and the prior the shape of the noise."""
        if np.ndim(self.noise) > np.ndim(self.mean):
            return super().declared_fields()
        spreads = {"noise": (NonNegative(), ("d",)), "prior": (Fixed(Domain()), ("d",))}
        return refined(super().declared_fields(), **spreads)

    def check_values(self) -> None:
        """Raise unless each array is valid, and every row of the data has a density."""
        super().check_values()
        model = jax.tree.map(lambda array: np.asarray(array, float), self)
        is_full = model.noise.ndim > model.mean.ndim
        noise = model.noise if is_full else model.noise[..., None] * np.eye(model.mean.shape[-1])
        require_density(noise, model.loadings, model.initial_covariance, "initial_covariance")
        reached = reach(model.transition, model.transition_covariance)
        require_density(noise, model.loadings, np.asarray(reached[-1]), "transition_covariance")

    @property
    def shrinkable_covariance(self) -> Array:
        """The covariance on which a search puts its prior, to keep a component from collapsing."""
        return self.noise

    @property
    def _spread(self) -> Array:
        """Roughly the covariance `(..., m, m)` of the states over a sequence."""
        covariance = self.transition_covariance
        for _ in range(_SPREADING_STEPS):
            moved = matmul(matmul(self.transition, covariance), self.transition.mT)
            covariance = moved + self.transition_covariance
        return self.initial_covariance + covariance

    def units(self) -> dict[str, Array]:
        """Return the units of the free parameters: how far an output moves, for a usual input.

        An output is a state or a column of the data, and it moves by its error of prediction. So
        the units are sound even if one kind of noise is zero. The model is not stacked.
        """
        reached = [*reach(self.transition, self.transition_covariance), self.initial_covariance]
        identity = jnp.eye(len(self.transition), dtype=self.transition.dtype)
        variances = (
            diagonal(self._spread),
            first_variances(identity, reached),
            diagonal(self.noise_matrix) + first_variances(self.loadings, reached[:-1]),
        )
        spread, step, error = (jnp.sqrt(jnp.where(each > 0, each, 1)) for each in variances)
        return {
            "initial_mean": spread,
            "transition": outer(step, 1 / spread),
            "state_offset": step,
            "state_coefficients": step[None],
            "loadings": outer(error, 1 / spread),
            "mean": error,
            "coefficients": error[None],
        }

    def standardized_change(self, change: "StateSpace") -> "StateSpace":
        """Return `change` in the standard errors of one position whose states were observed.

        The change that it makes to an output is whitened by that output's noise. The model is
        stacked, and any inputs are whitened, as they are in a fit.
        """
        first, moves, emitted = map(
            whitening_of, (self.initial_covariance, self.transition_covariance, self.noise_matrix)
        )
        first, spread = first * _USUAL_LENGTH**-0.25, semidefinite_root(self._spread)
        whitenings = {
            "state_offset": moves,
            "mean": emitted,
            "initial_mean": first * _USUAL_LENGTH**-0.25,
        }
        changes, fields = values_of(change), {field.name: field for field in self.declared_fields()}
        standardized = {
            "initial_covariance": matmul(matmul(first, change.initial_covariance), first.mT)
            * 0.5**0.5,
            "transition": matmul(matmul(moves, change.transition), spread),
            "loadings": matmul(matmul(emitted, change.loadings), spread),
        }
        for name in "transition_covariance", "noise":
            standardized[name] = fields[name].domain.standardize(fields[name].values, changes[name])
        for name in whitenings.keys() & changes.keys():
            standardized[name] = matmul(whitenings[name], changes[name][..., None])[..., 0]
        if self.coefficients is not None:
            standardized["state_coefficients"] = matmul(change.state_coefficients, moves.mT)
            standardized["coefficients"] = matmul(change.coefficients, emitted.mT)
        return change.with_parameters(standardized)

    def search_penalty(self) -> Array:
        """Mark a model down for the share of its errors that is not noise of measurement.

        Of two optima that fit about as well, a search then keeps the one whose states are a signal.
        """
        reached = reach(self.transition, self.transition_covariance)
        noise = diagonal(self.noise_matrix)
        shares = ratio(noise, noise + first_variances(self.loadings, reached))
        return _COST_OF_NO_NOISE * (1 - shares.mean())

    def free_parameter_count(self) -> float:
        """Leave out the changes of the states' basis and origin, which change no distribution."""
        origins = 0 if self.state_offset is None else self.state_offset.size
        return super().free_parameter_count() - self.transition.size - origins

    def fixed_parameter_count(self, masks: Mapping[str, Array]) -> Any:
        """Count the fixed entries, but for those that only pin down the states' basis or origin."""

        def pinned(model: StateSpace, masks: Mapping[str, Array]) -> Array:
            """Count the changes of one model's basis and origin that its masks forbid."""
            m = len(model.transition)
            identity = jnp.eye(m, dtype=model.transition.dtype)

            def changed(vector: Array) -> dict[str, Array]:
                """Return the fields after a small change of basis, and any of origin."""
                turn = vector[: m * m].reshape(m, m)
                turned = model._in_basis(identity + turn, identity - turn)
                return values_of(
                    turned if model.state_offset is None else turned.about(vector[m * m :])
                )

            zeros = jnp.zeros(m * (m + (model.state_offset is not None)), identity.dtype)
            changes = jax.tree.map(
                lambda array: jnp.moveaxis(array, -1, 0), jax.jacfwd(changed)(zeros)
            )
            return broken_symmetries(changes, masks)

        return super().fixed_parameter_count(masks) - jax.vmap(pinned)(self, masks).sum()

    def about(self, origin: Array) -> "StateSpace":
        """Return the same model, whose states are `z - origin`. It must have a `state_offset`."""
        carried, seen = (
            matmul(each, origin[..., None])[..., 0]
            for each in (self.transition - diagonal_matrix(jnp.ones_like(origin)), self.loadings)
        )
        return self.with_parameters(
            {
                "initial_mean": self.initial_mean - origin,
                "state_offset": self.state_offset + carried,
                "mean": self.mean + seen,
            }
        )

    def _in_basis(self, to_basis: Array, from_basis: Array) -> "StateSpace":
        """Return the same model, whose states are `to_basis @ z`. `from_basis` is its inverse."""
        first, later = (
            matmul(matmul(to_basis, covariance), to_basis.T)
            for covariance in (self.initial_covariance, self.transition_covariance)
        )
        pushes = {"state_offset": self.state_offset, "state_coefficients": self.state_coefficients}
        return self.with_parameters(
            {name: matmul(push, to_basis.T) for name, push in pushes.items() if push is not None}
            | {
                "initial_mean": matmul(to_basis, self.initial_mean),
                "initial_covariance": first,
                "transition": matmul(matmul(to_basis, self.transition), from_basis),
                "transition_covariance": later,
                "loadings": matmul(self.loadings, from_basis),
            }
        )

    def data_support(self) -> Support:
        """Describe the data for `data/` to read and check: real series of `d` columns."""
        return Support.of_series(REALS, self.mean.shape[-1])

    def covariate_support(self) -> Support | None:
        """Describe the inputs, which have a row for each position, or return `None`."""
        if self.coefficients is None:
            return None
        return Support.of_inputs(self.coefficients.shape[-2])

    def in_covariate_basis(self, basis: Basis, undo: bool) -> "StateSpace":
        """Convert the coefficients to whitened inputs, or with `undo` to the user's own."""
        if self.coefficients is None:
            return self
        changes: dict[str, Array] = {}
        for names in ("state_offset", "state_coefficients"), ("mean", "coefficients"):
            converted = Linear(*(vars(self)[name] for name in names)).in_basis(basis, undo)
            changes |= zip(names, converted, strict=True)
        return self.with_parameters(changes)

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Return the E-step that filters and smooths sequences under this stack.

        `form` holds flags that choose an implementation, and only `form.missing` matters here. The
        flag allows gaps in the sequences, which the default, `COMPLETE`, does not. `hard` would
        have EM maximise over hidden values, but it is ignored: the states are always integrated
        out.
        """
        return StateSpaceEStep(self.linear_system, form)

    def block_m_step(self, statistics: Statistics) -> tuple["StateSpace", Diagnostics]:
        """Return the next models, by two regressions on the states (`m_step.py`)."""
        return stepped(self, statistics)[:2]

    def weight_of_positions(self, statistics: Statistics) -> Array:
        """Return the total weight of the observed positions, as the size of the data.

        A fit has converged when a step gains less than its option `tol` for each unit of this size.
        """
        return statistics.emitted.share.sum()

    def recentred_statistics(self, statistics: Statistics, previous: "StateSpace") -> Statistics:
        """Move the first states' sums to the new mean, and reset the residuals' moments.

        `fit_online` averages statistics over steps, so those that were taken under `previous` are
        restated as if taken under this model, which their M-step gave. `refitted` keeps the states'
        own sums, about their new origin, and makes the residuals uncorrelated with them, with the
        new covariance.
        """
        shift = stepped(previous, statistics).shift
        inputs = 0 if self.coefficients is None else self.coefficients.shape[1]
        padded = jnp.pad(shift, ((0, 0), (0, inputs)))
        return Statistics(
            first=statistics.first.about(self.initial_mean + shift - previous.initial_mean),
            moves=refitted(statistics.moves, padded, self.transition_covariance),
            emitted=refitted(statistics.emitted, padded, self.noise_matrix),
        )

    def aligned_with(self, reference: "StateSpace", sample: Sample | None) -> "StateSpace":
        """Return the same model, in the basis of the states that is nearest to `reference`'s.

        The change of basis solves `theirs @ to_basis = ours` by least squares, for the two models'
        observability matrices. A model with a drift also takes the origin that brings its `mean`
        and its offset nearest to the reference's. The rows of `sample` are not read, but without
        one nothing changes.

        The bootstrap aligns each refit so, to compare its parameters with the first fit's. Neither
        model is stacked, and `sample` is some sequences of the data, or `None`.
        """

        def observability(model: StateSpace) -> Array:
            """Return `(m * d, m)`: the effect of a state on the next `m` observations.

            That is `loadings @ transition**j` for `j` from 0, in the reference's errors of
            prediction.
            """
            rows = [model.loadings * (1 / units["mean"])[:, None]]
            for _ in range(len(self.transition) - 1):
                rows.append(matmul(rows[-1], model.transition))
            return jnp.concatenate(rows)

        if sample is None:
            return self
        units = reference.units()
        ours, theirs = observability(self), observability(reference)
        to_basis = ridge_regression(matmul(theirs.T, theirs), matmul(theirs.T, ours), 1e-6)
        model = self._in_basis(to_basis, inverse(to_basis))
        if self.state_offset is None:
            return model
        offset = reference.linear_system.chain.steps.offset
        scales = 1 / jnp.concatenate([units["mean"], units["state_offset"]])
        wanted = scales * jnp.concatenate(
            [reference.mean - model.mean, offset - model.state_offset]
        )
        effects = scales[:, None] * jnp.concatenate(
            [model.loadings, model.transition - jnp.eye(len(offset))]
        )
        origin = ridge_regression(matmul(effects.T, effects), matmul(effects.T, wanted), 1e-6)
        # Two stationary models both have their stationary mean as the origin already.
        return model.about(origin * ((offset != 0) | (self.state_offset != 0)).any())

    def mean_vector(self) -> Array:
        """Refuse the verbs `mean` and `covariance`, since no one answer holds for all positions."""
        raise ValueError("the moments of a series depend on the position: use markov.forecast")

    covariance_matrix = mean_vector

    def marginal(self, columns: Columns) -> Model:
        """Refuse the verb `marginal`, which asks for the model of only these `columns`."""
        raise ValueError("to leave columns of a StateSpace out, pass them as missing values")

    def _as_block(self, x: Array, covariates: Array | None) -> tuple[Array, Array | None]:
        """Return one sequence and its inputs as the filter takes them, with an axis of rows."""
        rows = None if covariates is None else covariates[None]
        return x[None], inputs_of(self.linear_system, rows, len(x))

    def filtered_states(self, x: Array, covariates: Array | None = None) -> GaussianMarginals:
        """Return each state's mean and covariance given `x` up to there, for `markov.filter`."""
        return unstack(self.linear_system.filter(*self._as_block(x, covariates)).filtered())

    def smoothed_states(self, x: Array, covariates: Array | None = None) -> GaussianMarginals:
        """Return each state's mean and covariance given all of `x`, for `markov.smooth`."""
        return unstack(self.linear_system.filter(*self._as_block(x, covariates)).smoothed())

    def drawn_states(self, key: Array, x: Array, covariates: Array | None = None) -> Array:
        """Draw a path of states `(length, m)` given all of `x`, for `markov.sample_paths`."""
        return in_rows(self.linear_system.filter(*self._as_block(x, covariates)).states(key))[0]

    def updated(self, belief: Belief | None, row: Array, covariates: Array | None) -> Belief:
        """Return the filter's belief after one more `row`, for `markov.update`."""
        return self.linear_system.updated(belief, row, covariates)

    def predictions(self, x: Array, covariates: Array | None = None) -> Forecast:
        """Return the normal forecast of each state and value of `x` from the positions before it.

        `markov.forecast` appends missing positions to `x`, and keeps their predictions.
        """
        return unstack(self.linear_system.predictions(*self._as_block(x, covariates)))

    @property
    def entries_of_a_prediction(self) -> int:
        """The number of entries in the largest covariance that a forecast holds for a position.

        `markov.forecast` multiplies it by the number of positions, to refuse a forecast too large
        for memory.
        """
        return max(self.loadings.shape) ** 2

    def standardized_residuals(self, x: Array, covariates: Array | None = None) -> Array:
        """Return `markov.residuals` of `x`: each error of prediction, over its own deviation."""
        mean, covariance = self.predictions(x, covariates).observed
        return (x - mean) / jnp.sqrt(diagonal(covariance))

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        columns = at.columns(self)
        yield at.table("mean", self.mean, columns)
        states = [f"state {index}" for index in range(self.transition.shape[-1])]
        yield at.spread("noise", self.noise, columns)
        yield at.table("loading", self.loadings, columns, states)
        yield at.table("transition", self.transition, states, states)
        if self.state_offset is not None:
            yield at.table("state offset", self.state_offset, states)
        if self.coefficients is not None:
            inputs = at.names.of_covariates(self.coefficients.shape[-2])
            yield at.table("coefficient", self.coefficients.mT, columns, inputs).as_coefficients(
                "by"
            )
            yield at.table(
                "state coefficient", self.state_coefficients.mT, states, inputs
            ).as_coefficients("by")
        yield at.spread("transition covariance", self.transition_covariance, states)
        yield at.table("initial mean", self.initial_mean, states)
        yield at.spread("initial covariance", self.initial_covariance, states)
