"""`StateSpace`, a linear-Gaussian state-space model, with its M-step.

`state_space_e_step.py` has its E-step, `state_space_family.py` its starts, and `least_squares.py`
the regressions of its M-step. The verbs of `markov/` reach it through its capabilities, which take
one sequence `(length, d)`. It has `m` hidden states `z` and `d` observed columns `x`. In fitting it
is *stacked*, with a leading axis of `k` components (`protocol/model.py`).

The model is `z[t] = transition @ z[t - 1] + e` and `x[t] = loadings @ z[t] + mean + u`. The noise
`e` has `transition_covariance`, `u` has the covariance `noise`, which may be held as a diagonal,
and `z[0]` has `initial_mean` and `initial_covariance`. The `initial_rule` `None` adds an imaginary
first state to a fit of few sequences, and `"free"` does not. A *search*, which runs EM from many
starts, may set a `prior` of imaginary residuals on `noise`. `linear_system.filter(x)` runs Kalman's
filter, and gives the `gains`, with the states' `predicted` and `filtered` covariances, and then the
`predicted` means with each position's `corrections`.

The E-step's `statistics` are three `Moments`, or weighted sums and sums of products with a total
weight `share`: `first` of the first state, `moves` of (state, residual of the next), and `emitted`
of (state, residual of its observation). The M-step's *diagnostics* report a covariance that has
collapsed.

`summary_arrays` yields the tables that `summary` prints. Its `Place` `at` knows the names of
columns and classes: `at.table(title, values, row names, column names)` labels an array, and
`at.spread` a covariance.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.models.sequences.linear_gaussian import kalman
from jaxprob.models.sequences.linear_gaussian.kalman import Dynamics, Sensor, Step
from jaxprob.models.sequences.linear_gaussian.least_squares import (
    refitted,
    regress,
    ridge_regression,
    with_imaginary_start,
)
from jaxprob.models.sequences.linear_gaussian.marginals import Forecast, GaussianMarginals
from jaxprob.models.sequences.linear_gaussian.state_space_e_step import (
    StateSpaceEStep,
    Statistics,
    System,
)
from jaxprob.models.tables.gaussian.covariance import Ellipsoids
from jaxprob.models.tables.gaussian.domains import normal_domains
from jaxprob.models.tables.gaussian.prior import ShrinkingModel, prior_of
from jaxprob.numerics.algebra.linalg import diagonal, diagonal_matrix, inverse, matmul, outer
from jaxprob.numerics.constraints.domains import Domain, Fixed
from jaxprob.numerics.constraints.masks import broken_symmetries
from jaxprob.protocol.blocks import Columns, Sample
from jaxprob.protocol.capabilities import (
    Alignable,
    Forecasts,
    HasContinuousStates,
    HasFirstState,
    HasResiduals,
)
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.declared import Declared, refined
from jaxprob.protocol.parameters.fields import constant, parameter, static
from jaxprob.protocol.parameters.parametric import values_of
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import REALS, Support
from jaxprob.runtime.errors import one_of


@pytree
class StateSpace(
    ShrinkingModel, Alignable, HasFirstState, HasResiduals, Forecasts, HasContinuousStates
):
    """`z[t] = transition @ z[t - 1] + e`, and `x[t] = loadings @ z[t] + mean + u`.

    The states are found only up to a change of basis, so compare fits by what they predict.

    Attributes:
        initial_mean, initial_covariance: `(states,)` and `(states, states)`, of `z[0]`.
        transition, transition_covariance: `(states, states)`; the second is that of `e`.
        loadings, mean: `(d, states)` and `(d,)`.
        noise: the covariance of `u`: `(d, d)`, or `(d,)` when diagonal.
        initial_rule: how fitting estimates the first state, as `state_space(initial=)` has it.
        prior, prior_rows: as in an `Autoregression`, with the shape of `noise`. The likelihood
            is bounded while that noise stays above zero, so the states need no prior.

    >>> level = jp.StateSpace([0.0], [[1.0]], [[1.0]], [[1.0]], [[1.0]], [10.0], [1.0])
    >>> jp.markov.filter(level, [12.0]).mean.round(3).tolist()
    [[1.0]]
    """

    initial_mean: Array = parameter("real", "states")
    initial_covariance: Array = parameter("covariance", "states", "states")
    transition: Array = parameter("real", "states", "states")
    transition_covariance: Array = parameter("covariance", "states", "states")
    loadings: Array = parameter("real", "d", "states")
    mean: Array = parameter("real", "d")
    noise: Array = parameter("covariance", "d", "d")
    initial_rule: str | None = static(default="free")
    prior: Any = constant("real", "d", "d", default=None)
    prior_rows: Any = constant("nonnegative", default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("initial_rule", self.initial_rule, (None, "free"))

    @property
    def _noise_matrix(self) -> Array:
        """The noise as matrices `(..., d, d)`, even if it is held as a diagonal.

        The filter and the statistics need the full matrix, whichever way the model holds it.
        """
        return self.noise if self.noise.ndim > self.mean.ndim else diagonal_matrix(self.noise)

    @property
    def linear_system(self) -> System:
        """The parameters as Kalman's filter takes them, for the E-step and the verbs of `markov/`.

        A `System` holds the chain of the states, whose steps here have no offset, the `Sensor` that
        observes them, and the `mean`.
        """
        step = Step(self.transition, jnp.zeros_like(self.initial_mean), self.transition_covariance)
        chain = Dynamics(self.initial_mean, self.initial_covariance, step)
        return System(chain, Sensor(self.loadings, self._noise_matrix), self.mean)

    def first_state_fields(self) -> tuple[str, ...]:
        """Name the first state's fields, which simulation refits if `initial_rule` is `None`.

        A fit under that rule can widen the first state, so that a new sequence may begin anywhere.
        Simulated sequences should instead begin as those of the data do.
        """
        return "initial_mean", "initial_covariance"

    def declared_fields(self) -> list[Declared]:
        """Give each mean and covariance a normal's domain, and the prior the shape of `noise`.

        A *domain* checks, counts and moves a field. `normal_domains` gives that of a mean, which
        moves in units of its covariance, and then that of the covariance with the names of its
        axes.
        """
        first, (spread, _) = normal_domains(self.initial_mean, self.initial_covariance, tied=False)
        moves = normal_domains(self.initial_mean, self.transition_covariance, tied=False)[1][0]
        mean, (noise, axes) = normal_domains(self.mean, self.noise, tied=False)
        states = {
            "initial_mean": first,
            "initial_covariance": spread,
            "transition_covariance": moves,
        }
        axes = axes or ("d",)
        spreads = {"noise": (noise, axes), "prior": (Fixed(Domain()), axes)}
        return refined(super().declared_fields(), mean=mean, **spreads, **states)

    @property
    def shrinkable_covariance(self) -> Array:
        """The covariance on which a search puts its prior, to keep a component from collapsing."""
        return self.noise

    def units(self) -> dict[str, Array]:
        """Return the units of the two matrices: an output's noise over the spread of a state.

        The states need not be stationary, so their spread is taken as that which a few steps give.

        Free parameters and accelerated steps are measured in these units, entry by entry, so that
        they suit data of any scale. The model is not stacked.
        """
        covariance = self.transition_covariance
        for _ in range(8):
            moved = matmul(matmul(self.transition, covariance), self.transition.T)
            covariance = moved + self.transition_covariance
        inverse = lax.rsqrt(diagonal(covariance))
        return {
            "transition": outer(jnp.sqrt(diagonal(self.transition_covariance)), inverse),
            "loadings": outer(jnp.sqrt(diagonal(self._noise_matrix)), inverse),
        }

    def row_information(self) -> dict[str, Array]:
        """Return `(k,)` for the first state's fields: how much one position tells of them.

        Acceleration multiplies a change to a field by the root of this, which is 1 for the others.
        Only a sequence's first position informs these two, and one in 256 is taken to be a first.
        """
        share = jnp.full(len(self.mean), 1 / 256, self.mean.dtype)
        return {"initial_mean": share, "initial_covariance": share}

    def free_parameter_count(self) -> float:
        """Leave out `states**2` for each model, since any change of the states' basis is free.

        Such a change leaves the distribution of the data as it is, so BIC and AIC must not count
        it.
        """
        return super().free_parameter_count() - self.transition.size

    def fixed_parameter_count(self, masks: Mapping[str, Array]) -> Any:
        """Count the fixed entries, but for those that only pin down the basis of the states.

        `free_parameter_count` has left out the changes of basis already.
        """

        def pinned(model: StateSpace, masks: Mapping[str, Array]) -> Array:
            """Count the changes of one model's basis that its masks forbid."""
            identity = jnp.eye(len(model.transition), dtype=model.transition.dtype)

            def change_along(turn: Array) -> dict[str, Array]:
                """Return the change of each field as the basis leaves the identity by `turn`."""
                return values_of(jax.jvp(model._in_basis, (identity, identity), (turn, -turn))[1])

            turns = jnp.eye(identity.size, dtype=identity.dtype).reshape(-1, *identity.shape)
            return broken_symmetries(jax.vmap(change_along)(turns), masks)

        return super().fixed_parameter_count(masks) - jax.vmap(pinned)(self, masks).sum()

    def _in_basis(self, to_basis: Array, from_basis: Array) -> "StateSpace":
        """Return the same model, whose states are `to_basis @ z`. `from_basis` is its inverse."""
        first, later = (
            matmul(matmul(to_basis, covariance), to_basis.T)
            for covariance in (self.initial_covariance, self.transition_covariance)
        )
        return self.with_parameters(
            {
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

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Return the E-step that filters and smooths sequences under this stack.

        `form` holds flags that choose an implementation, and only `form.missing` matters here. The
        flag allows gaps in the sequences, which the default, `COMPLETE`, does not. `hard` would
        have EM maximise over hidden values, but it is ignored: the states are always integrated
        out.
        """
        return StateSpaceEStep(self.linear_system, form)

    def block_m_step(self, statistics: Statistics) -> tuple["StateSpace", Diagnostics]:
        """Return the next models, by two regressions on the states.

        The first state takes the expected mean and covariance of `z[0]`, to which the rule `None`
        adds an imaginary first state. With `e` and `u` for the current residuals of a move out of
        `z` and of its observation, and with expectations over positions and the posterior:

            A = E[e z'] inverse(E[z z'])       transition += A
                                               transition_covariance = E[e e'] - A E[z e']
            B = Cov(u, z) inverse(Cov(z))      loadings += B
                                               mean += E[u] - B E[z]
                                               noise = Cov(u) - B Cov(z, u)
        """
        (first, moves, emitted), origin = statistics, jnp.zeros_like(self.initial_mean)
        if self.initial_rule is None:
            m = origin.shape[1]
            states = emitted._replace(first=emitted.first[:, :m], second=emitted.second[:, :m, :m])
            first = with_imaginary_start(first, states.about(self.initial_mean))
        initial, of_first = Ellipsoids(self.initial_mean, self.initial_covariance).m_step(
            first, tied=False
        )
        # The states have no offset, so their regression goes through the origin.
        moves = moves._replace(first=0 * moves.first)
        step = regress(moves, origin, self.transition_covariance, origin)
        seen = regress(emitted, origin, self.noise, self.mean, prior_of(self))
        mean = self.mean + (seen.shift - matmul(seen.slope, seen.center[..., None])[..., 0])
        following = StateSpace(
            initial_mean=initial.mean,
            initial_covariance=initial.covariance,
            transition=self.transition + step.slope,
            transition_covariance=step.noise,
            loadings=self.loadings + seen.slope,
            mean=mean,
            noise=seen.noise,
            initial_rule=self.initial_rule,
        )
        following = following.with_covariance_prior(*self.covariance_prior)
        return following, of_first + step.diagnostics + seen.diagnostics

    def weight_of_positions(self, statistics: Statistics) -> Array:
        """Return the total weight of the observed positions, as the size of the data.

        A fit has converged when a step gains less than its option `tol` for each unit of this size.
        """
        return statistics.emitted.share.sum()

    def recentred_statistics(self, statistics: Statistics, previous: "StateSpace") -> Statistics:
        """Move the first states' sums to the new mean, and reset the residuals' moments.

        `fit_online` averages statistics over steps, so those that were taken under `previous` are
        restated as if taken under this model, which their M-step gave. `refitted` keeps the states'
        own sums, unshifted, and makes the residuals uncorrelated with them, with the new
        covariance.
        """
        still = jnp.zeros_like(self.initial_mean)
        return Statistics(
            first=statistics.first.about(self.initial_mean - previous.initial_mean),
            moves=refitted(statistics.moves, still, self.transition_covariance),
            emitted=refitted(statistics.emitted, still, self._noise_matrix),
        )

    def aligned_with(self, reference: "StateSpace", sample: Sample | None) -> "StateSpace":
        """Return the same model, in the basis of the states that is nearest to `reference`'s.

        The change of basis solves `theirs @ to_basis = ours` by least squares, for the two models'
        observability matrices. The rows of `sample` are not read, but without one nothing changes.

        The bootstrap aligns each refit so, to compare its parameters with the first fit's. Neither
        model is stacked, and `sample` is some sequences of the data, or `None`.
        """

        def observability(model: StateSpace) -> Array:
            """Return `(m * d, m)`: the effect of a state on the next `m` observations.

            That is `loadings @ transition**j` for `j` from 0, in deviations of the reference's
            noise.
            """
            rows = [model.loadings * lax.rsqrt(diagonal(reference._noise_matrix))[:, None]]
            for _ in range(len(self.transition) - 1):
                rows.append(matmul(rows[-1], model.transition))
            return jnp.concatenate(rows)

        if sample is None:
            return self
        ours, theirs = observability(self), observability(reference)
        to_basis = ridge_regression(matmul(theirs.T, theirs), matmul(theirs.T, ours), 1e-6)
        return self._in_basis(to_basis, inverse(to_basis))

    def mean_vector(self) -> Array:
        """Refuse the verbs `mean` and `covariance`, since no one answer holds for all positions."""
        raise ValueError("the moments of a series depend on the position: use markov.forecast")

    covariance_matrix = mean_vector

    def marginal(self, columns: Columns) -> Model:
        """Refuse the verb `marginal`, which asks for the model of only these `columns`."""
        raise ValueError("to leave columns of a StateSpace out, pass them as missing values")

    def filtered_states(self, x: Array) -> GaussianMarginals:
        """Return each state's mean and covariance given `x` up to there, for `markov.filter`."""
        gains, filtered = self.linear_system.filter(x)
        return GaussianMarginals(filtered.predicted + filtered.corrections, gains.filtered)

    def smoothed_states(self, x: Array) -> GaussianMarginals:
        """Return each state's mean and covariance given all of `x`, for `markov.smooth`.

        The weights of 1 ask for plain covariances, and not for sums over several sequences.
        """
        gains, filtered = self.linear_system.filter(x)
        covariances = kalman.smoothed_covariances(gains, jnp.ones_like(x[:, 0]))[0]
        return GaussianMarginals(kalman.smoothed_means(gains, filtered), covariances)

    def predictions(self, x: Array) -> Forecast:
        """Return the normal forecast of each state and value of `x` from the positions before it.

        `markov.forecast` appends missing positions to `x`, and keeps their predictions.
        """
        return self.linear_system.predictions(x)

    @property
    def entries_of_a_prediction(self) -> int:
        """The number of entries in the largest covariance that a forecast holds for a position.

        `markov.forecast` multiplies it by the number of positions, to refuse a forecast too large
        for memory.
        """
        return max(self.loadings.shape) ** 2

    def standardized_residuals(self, x: Array) -> Array:
        """Return `markov.residuals` of `x`: each error of prediction, over its own deviation."""
        mean, covariance = self.predictions(x).observed
        return (x - mean) / jnp.sqrt(diagonal(covariance))

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        columns = at.columns(self)
        yield at.table("mean", self.mean, columns)
        states = [f"state {index}" for index in range(self.transition.shape[-1])]
        yield at.spread("noise", self.noise, columns)
        yield at.table("loading", self.loadings, columns, states)
        yield at.table("transition", self.transition, states, states)
        yield at.spread("transition covariance", self.transition_covariance, states)
        yield at.table("initial mean", self.initial_mean, states)
        yield at.spread("initial covariance", self.initial_covariance, states)
