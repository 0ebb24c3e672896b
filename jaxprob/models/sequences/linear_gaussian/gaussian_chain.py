"""`GaussianChain`, a chain of observed vectors with linear-Gaussian steps.

`gaussian_chain_e_step.py` has its E-step and `gaussian_chain_family.py` its starts, and the verbs
of `markov/` query it through `dynamics`. Unlike an autoregression, it also models the first state,
and integrates missing values out.

A *move* goes from one position of a sequence to the next, and a *step* is the parameters that it
follows. A *homogeneous* chain has one step for all moves; otherwise `transition`, `offset` and
`noise` have an axis of `steps`. In fitting the model is *stacked*, with a leading axis of `k`
components. Each step is a `LagRegression`, and `lag_regression.py` explains its *whitening*, its
*turn* and its statistics, the *pairs*.

A move is `x[t + 1] = transition @ x[t] + offset`, plus normal noise of covariance `noise`, and
`x[0]` has `initial_mean` and `initial_covariance`. The `initial_rule` `None` adds an imaginary
first state to a fit of few sequences, and `"free"` does not. A *search*, which runs EM from many
starts, may set `prior` and `prior_rows`: the covariances and the numbers of imaginary rows that
keep the first state and each step from collapsing. `whitening` is the affine map that gives the
states a mean of zero and unit covariance. The standard errors use the subclass `_WhitenedChain`,
which keeps a `turn`, further slopes on the whitened states, apart from `transition`.

The E-step's `statistics` are two `Moments`, each with a total weight `share`, a weighted sum
`first` and a sum of products `second`. One is of the first states less `initial_mean`, with leading
axes `(k, 1)`. The other is the pairs, of (whitened state, residual of the next), with `(k, steps or
1)`. The M-step's *diagnostics* report a covariance that has collapsed.

Acceleration measures a `change`, which holds a difference for each array of the model, by
`standardized_change`. `moved_by_free` gives `fit_gradient` and the standard errors a valid model
for any unconstrained parameters, which `free(name, shape)` supplies, and zeros give the same model.
`fit_online` averages statistics over steps, so `recentred_statistics` restates those that were
taken under `previous` as if taken under its successor, this model.

`summary_arrays` yields the tables that `summary` prints. Its `Place` `at` knows the names of
columns and classes: `at.table(title, values, row names, column names)` labels an array, and
`at.spread` a covariance.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.sequences.linear_gaussian.gaussian_chain_e_step import GaussianChainEStep
from jaxprob.models.sequences.linear_gaussian.kalman.dynamics import Dynamics, Step
from jaxprob.models.sequences.linear_gaussian.kalman.system import System
from jaxprob.models.sequences.linear_gaussian.lag_regression import (
    WHITENING,
    LagRegression,
    Spread,
    held_or_blank,
    is_measured,
    measured_or,
    transformed,
    white_moments,
    whitening_field,
)
from jaxprob.models.sequences.linear_gaussian.least_squares import (
    standardized_normal,
    with_imaginary_start,
)
from jaxprob.models.sequences.linear_gaussian.marginals import GaussianMarginals
from jaxprob.models.tables.gaussian.covariance import Ellipsoids
from jaxprob.models.tables.gaussian.prior import Prior, ShrinkingModel
from jaxprob.models.tables.gaussian.quadratic import Moments
from jaxprob.numerics.algebra.linalg import diagonal, diagonal_matrix, factor_of, outer
from jaxprob.numerics.constraints.bijectors import Free, move_covariances, move_vectors
from jaxprob.numerics.constraints.floors import rounding_of
from jaxprob.protocol.blocks import Columns
from jaxprob.protocol.capabilities import Adjusted, HasFirstState, HasResiduals, WhitensLags
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place, by_step
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.declared import Declared, merge_axes, refined
from jaxprob.protocol.parameters.fields import constant, held, parameter, static
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import REALS, RowShape, Support
from jaxprob.runtime.errors import one_of

# The variances of an imaginary first state are raised by this many times their rounding.
_IMAGINARY_LIFT = 64


@pytree
class GaussianChain(ShrinkingModel, HasFirstState, WhitensLags, HasResiduals):
    """`x[t + 1] = transition @ x[t] + offset`, plus normal noise.

    Attributes:
        initial_mean, initial_covariance: `(d,)` and `(d, d)`, of the first state.
        transition, offset, noise: `(d, d)`, `(d,)` and the covariance `(d, d)`; each with a
            leading axis of steps when the chain changes with time.
        initial_rule: how fitting estimates the first state, as `gaussian_chain(initial=)` has it.
        prior: `(1 + steps, d, d)`, the covariance of imaginary rows that fitting adds to the first
            state, and to the noise of each step. `steps` is 1 unless the chain changes with time.
            A search sets it if a component would otherwise collapse.
        prior_rows: `(1 + steps,)`, how many rows it adds to each.
        whitening: private to fitting, which keeps there the basis that it solves in.

    >>> walk = jp.GaussianChain([0.0], [[1.0]], [[1.0]], [0.0], [[1.0]])
    >>> jp.impute(walk, [0.0, np.nan, 4.0]).round(3).tolist()
    [0.0, 2.0, 4.0]
    """

    initial_mean: Array = parameter("real", "d")
    initial_covariance: Array = parameter("covariance", "d", "d")
    transition: Array = parameter("real", "d", "d")
    offset: Array = parameter("real", "d")
    noise: Array = parameter("covariance", "d", "d")
    initial_rule: str | None = static(default="free")
    prior: Any = constant("real", "covariances", "d", "d", default=None)
    prior_rows: Any = constant("nonnegative", "covariances", default=None)
    whitening: Any = whitening_field()

    def __post_init__(self) -> None:
        """Check the options, and give a chain with no `whitening` of its shape a blank of zeros."""
        super().__post_init__()
        one_of("initial_rule", self.initial_rule, (None, "free"))
        if (self.prior is None) != (self.prior_rows is None):
            raise ValueError("a GaussianChain takes both prior and prior_rows, or neither")
        if np.ndim(self.offset):
            whitening = held_or_blank(self.whitening, self.offset, self.offset.shape[-1])
            object.__setattr__(self, "whitening", whitening)

    @property
    def _is_homogeneous(self) -> bool:
        """Whether one step serves all moves, so that the step's arrays have no axis of steps."""
        return self.offset.ndim == self.initial_mean.ndim

    @property
    def lag_regression(self) -> LagRegression:
        """The steps, as regressions of each state on the one before, for the E-step and M-step.

        Until the chain is fitted, the whitening is a guess: that the states lie about
        `initial_mean`, with the covariance `initial_covariance + noise`.
        """
        mean, covariance = self.initial_mean, self.initial_covariance
        if not self._is_homogeneous:
            mean, covariance = mean[..., None, :], covariance[..., None, :, :]
        whitening = measured_or(self.whitening, mean, factor_of(covariance + self.noise))
        return LagRegression(self.offset, self.transition.mT, self.noise, whitening)

    def _with_axis_of_steps(self, tree: Any) -> Any:
        """Give the arrays of a stack's steps the axes `(k, steps)`, or `(k, 1)` if homogeneous.

        The E-step and the M-step can then treat both kinds of chain alike.
        """
        return jax.tree.map(lambda array: array[:, None], tree) if self._is_homogeneous else tree

    def _holding_regression(self, regression: LagRegression) -> "GaussianChain":
        """Return a copy with the offset, the transition and the noise of `regression`.

        Any turn is first folded into the offset and the transition. The M-step and `moved_by_free`
        store their results by this.
        """
        offset, slopes, noise, *_ = regression.folded()
        return self.with_parameters({"offset": offset, "transition": slopes.mT, "noise": noise})

    def in_whitened_form(self, measured: "GaussianChain") -> "GaussianChain":
        """Return the same chain in the form for derivatives, with a turn of zero.

        `measured` is a copy that has taken steps of EM on the data, and lends its whitening. The
        standard errors call this. `held` gives the chain's fields as keyword arguments.
        """
        fields = held(self) | {"whitening": measured.whitening}
        return _WhitenedChain(**fields, turn=jnp.zeros_like(self.transition))

    def first_state_fields(self) -> tuple[str, ...]:
        """Name the first state's fields, which simulation refits if `initial_rule` is `None`.

        A fit under that rule can widen the first state, so that a new sequence may begin anywhere.
        Simulated sequences should instead begin as those of the data do.
        """
        return "initial_mean", "initial_covariance"

    @property
    def dynamics(self) -> Dynamics:
        """The first state and the steps, as Kalman's filter in `kalman/` takes them.

        The E-step fills gaps and draws by them, and the verbs of `markov/` query them.
        """
        steps = Step(self.transition, self.offset, self.noise)
        return Dynamics(self.initial_mean, self.initial_covariance, steps)

    def declared_fields(self) -> list[Declared]:
        """Declare the arrays' axes and constraints, by which they are checked, counted and moved.

        `steps` is the size of the axis of steps as a tuple, which is empty for a homogeneous chain.
        The prior's axis `"covariances"` has an entry for the first state and one for each step.
        """
        steps = self.transition.shape[self.initial_mean.ndim - 1 : -2][:1]
        fields = refined(
            super().declared_fields(), whitening=(WHITENING, np.shape(self.whitening)[-2:])
        )
        sizes = {"covariances": 1 + (steps[0] if steps else 1)}

        def with_steps(field: Declared) -> Declared:
            """Put any axis of steps before a step's field, or else size the prior's axis."""
            if field.name in ("transition", "offset", "noise", "whitening"):
                return field._replace(axes=(*steps, *field.axes))
            return field._replace(axes=tuple(sizes.get(str(axis), axis) for axis in field.axes))

        return list(map(with_steps, fields))

    @property
    def shrinkable_covariance(self) -> Array:
        """The covariances `(..., 1 + steps, d, d)` of the first state, and then of each step.

        A search puts its prior on these, to keep a component from collapsing.
        """
        noise = self.noise[..., None, :, :] if self._is_homogeneous else self.noise
        return jnp.concatenate([self.initial_covariance[..., None, :, :], noise], -3)

    def _prior_on(self, covariances: slice) -> Prior | None:
        """Return a stack's imaginary rows for some of its `covariances`, or `None` for no prior.

        Entry 0 of that slice is the first state, and the later ones are the steps. The axes of
        components and of covariances are made one, as the M-step has them.
        """
        if self.prior is None:
            return None
        return merge_axes(Prior(self.prior[:, covariances], self.prior_rows[:, covariances]), 2)

    def prior_log_density(self) -> Array | float:
        """Return what the imaginary rows of any prior add to the objective, for the whole stack.

        A fit adds this to the log-likelihood, so that an M-step which counts those rows still
        maximises its objective.
        """
        prior = self._prior_on(slice(None))
        return prior.log_density(merge_axes(self.shrinkable_covariance, 2)) if prior else 0.0

    def data_support(self) -> Support:
        """Describe the data for `data/` to read: real sequences of `depth` columns.

        Their `width` is the greatest length that the steps reach, or `None` for any length.
        """
        length = None if self._is_homogeneous else self.offset.shape[-2] + 1
        return Support(REALS, RowShape(width=length, order=1, depth=self.offset.shape[-1]))

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Return the E-step that scores, sums, draws and fills sequences under this stack.

        `form` holds flags that choose an implementation: `missing` allows gaps in the sequences,
        and `expanded` allows faster arithmetic on complete ones. The default, `COMPLETE`, sets
        neither. Under `hard.missing`, EM treats the conditional means of the gaps as observed,
        while the default, `SOFT`, integrates them out.

        `is_fitted` flags the whitenings that were measured on data, and not guessed.
        """
        steps, is_fitted = self._with_axis_of_steps(
            (self.lag_regression, is_measured(self.whitening))
        )
        return GaussianChainEStep(self.dynamics, steps, is_fitted, form, hard)

    def block_m_step(
        self, statistics: tuple[Moments, Moments]
    ) -> tuple["GaussianChain", Diagnostics]:
        """Return the next chains, from the moments of the first states and the pairs of each step.

        The first state takes the weighted mean and covariance of the first states, to which the
        rule `None` adds an imaginary one. Each step is a least-squares fit. With `x` for the state
        that is left and `e` for the current residual of the next:

            change      = Cov(e, x) inverse(Cov(x))
            transition += change
            offset     += mean(e) - change @ mean(x)
            noise       = Cov(e) - change @ Cov(x, e)
        """
        first, pairs = merge_axes(statistics, 2)
        steps = merge_axes(self._with_axis_of_steps(self.lag_regression), 2)
        if self.initial_rule is None and self._is_homogeneous:
            first = with_imaginary_start(first, self._visited_states(pairs, steps.whitening))
        if prior := self._prior_on(slice(1)):
            first = prior.added_to(first)
        initial, of_first = Ellipsoids(self.initial_mean, self.initial_covariance).m_step(
            first, tied=False
        )
        regression, _, of_steps = steps.m_step(pairs, self._prior_on(slice(1, None)))
        regression = jax.tree.map(
            lambda new, old: new.reshape(old.shape), regression, self.lag_regression
        )
        changes = {
            "initial_mean": initial.mean,
            "initial_covariance": initial.covariance,
            "whitening": regression.whitening,
        }
        return self._holding_regression(regression).with_parameters(changes), of_first + of_steps

    def _visited_states(self, pairs: Moments, whitening: Array) -> Moments:
        """Return the moments of all the states that a move leaves, about `initial_mean`.

        They are the inputs of a homogeneous stack's `pairs`, with the `whitening` undone.

        The imaginary first state is spread as these are.
        """
        d, (mean, root) = self.offset.shape[1], Spread.of(whitening)
        whitened = pairs._replace(first=pairs.first[:, :d], second=pairs.second[:, :d, :d])
        states = transformed(whitened, root, mean - self.initial_mean)
        # Columns that share a trend would make this spread singular, though the noise is not.
        lift = _IMAGINARY_LIFT * rounding_of(diagonal(states.second))
        return states._replace(second=states.second + diagonal_matrix(lift))

    def recentred_statistics(
        self, statistics: tuple[Moments, Moments], previous: "GaussianChain"
    ) -> tuple[Moments, Moments]:
        """Move the first states' sums to the new mean, and reset the pairs as an M-step does.

        After an M-step the inputs are white, and the residuals have the covariance `noise` and are
        uncorrelated with them. `white_moments` gives such sums, with the same total weight.
        """
        first, pairs = statistics
        noise = self._with_axis_of_steps(self.noise)
        pairs = white_moments(pairs.share, noise.shape[-1], noise)
        return first.about((self.initial_mean - previous.initial_mean)[:, None]), pairs

    def standardized_change(self, change: "GaussianChain") -> "GaussianChain":
        """Measure `change` to the first state as a normal's, and to a step by its predictions.

        The result is free of units. `standardized_normal` measures the change of a mean and of a
        covariance against that covariance. A step's offset counts by the change of its prediction
        at the states' mean, and its transition by that of the slopes on the whitened states.
        """
        mean, covariance = standardized_normal(
            self.initial_covariance, change.initial_mean, change.initial_covariance
        )
        shift, slopes = self.lag_regression.standardized(change.offset, change.transition.mT)
        offset, noise = standardized_normal(self.noise, shift, change.noise)
        prior, prior_rows = change.covariance_prior
        return GaussianChain(
            initial_mean=mean,
            initial_covariance=covariance,
            transition=slopes.mT,
            offset=offset,
            noise=noise,
            initial_rule=self.initial_rule,
            prior=prior,
            prior_rows=prior_rows,
        )

    def moved_by_free(self, free: Free) -> "GaussianChain":
        """Move each step on the whitened states, so that it turns about the states' mean.

        `move_vectors` shifts a mean or an offset in units of its covariance, and `move_covariances`
        changes a covariance so that it stays positive definite.
        """
        turn = free("transition", self.transition.shape).mT
        moved, spread = (
            self._holding_regression(self.lag_regression.turned(turn)),
            self.initial_covariance,
        )
        changes = {
            "offset": move_vectors(free, "offset", moved.offset, self.noise),
            "initial_mean": move_vectors(free, "initial_mean", self.initial_mean, spread),
            "initial_covariance": move_covariances(free, "initial_covariance", spread),
            "noise": move_covariances(free, "noise", self.noise),
        }
        return moved.with_parameters(changes)

    def mean_vector(self) -> Array:
        """Refuse the verbs `mean` and `covariance`, since no one answer holds for all positions."""
        raise ValueError("the moments of a chain depend on the position: use markov.marginals")

    covariance_matrix = mean_vector

    def marginal(self, columns: Columns) -> Model:
        """Refuse the verb `marginal`, which asks for the model of only these `columns`."""
        raise ValueError("for a GaussianChain, use markov.marginals, with evidence, or impute")

    def standardized_residuals(self, x: Array) -> Array:
        """Return `markov.residuals` of one sequence `(length, d)`, with NaN at its gaps.

        Each is the error of Kalman's prediction from the earlier positions, over its standard
        deviation. The filter takes no sensor, since the states themselves are observed.
        """
        mean, covariance = System.observed_directly(self.dynamics).filter(x[None]).predicted()
        return (x - mean[0]) / jnp.sqrt(diagonal(covariance[0]))

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield a table for each parameter, whose rows repeat for each step if there are several.

        `places` gives the row and column of each entry of `noise`, so that the confidence intervals
        of its variances stay positive.
        """
        columns, steps = at.columns(self), None if self._is_homogeneous else self.offset.shape[-2]
        later = by_step(columns, steps)
        yield at.table("initial mean", self.initial_mean, columns)
        yield at.spread("initial covariance", self.initial_covariance, columns)
        yield at.table("transition", self.transition, later, columns)
        yield at.table("offset", self.offset, later)
        places = np.indices((steps or 1, len(columns), len(columns)))[1:]
        yield at.table("noise", self.noise, later, columns).as_covariances(*places)

    def smoothed_at(self, x: Array) -> GaussianMarginals:
        """Return each state's distribution, given what the sequence `(length, d)` shows."""
        mean, covariance = System.observed_directly(self.dynamics).filter(x[None]).smoothed()
        is_gap = jnp.isnan(x)
        return GaussianMarginals(
            jnp.where(is_gap, mean[0], x), covariance[0] * outer(is_gap, is_gap)
        )


@pytree
class _WhitenedChain(GaussianChain, Adjusted):
    """The form for derivatives, whose transition moves by a `turn` on the whitened states.

    The turn stays apart from `transition` until `plain_form`, so the derivatives of whole moves
    never pass through that. `verbs/uncertainty/whitened_form.py` gives the reason.
    """

    turn: Any = None  # shaped as `transition`: further slopes, on the whitened states

    @property
    def lag_regression(self) -> LagRegression:
        """The steps as regressions on the state before, with the `turn` beside their slopes."""
        return super().lag_regression._replace(turn=self.turn)

    @property
    def dynamics(self) -> Dynamics:
        """The parameters as `kalman/` takes them, which needs the turn folded in."""
        return self.plain_form().dynamics

    def _holding_regression(self, regression: LagRegression) -> GaussianChain:
        """Return a copy with the turn of `regression`, which is not folded into the slopes.

        `moved_by_free` stores its move by this, so derivatives are taken in the turn, and not in
        `transition`.
        """
        return self.with_parameters({"turn": regression.turn})

    def declared_fields(self) -> list[Declared]:
        """Return the fields of the ordinary chain, since `turn` is no parameter of its own.

        Those declare the arrays' axes and constraints, by which they are checked, counted and
        moved.
        """
        return self.plain_form().declared_fields()

    def plain_form(self) -> GaussianChain:
        """Return the ordinary chain, with the turn folded into its offset and transition.

        Kalman's filter needs this form, and so does a verb that hands the chain to the user.
        """
        fields = {name: value for name, value in held(self).items() if name != "turn"}
        return GaussianChain(**fields)._holding_regression(self.lag_regression)
