"""A hidden chain of states, each of which emits a row."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.compose.hmm.e_step import HMMEStep, HMMStatistics, emitted
from jaxprob.compose.hmm.positions import sample_positions
from jaxprob.compose.hmm.stationary import StationaryWeights, stationary_of
from jaxprob.compose.mixture import Mixture
from jaxprob.compose.mixture_base import EMPTY_WEIGHT
from jaxprob.core.blocks import Sample
from jaxprob.core.class_priors import ClassPrior, ConstantWeights
from jaxprob.core.declared import Declared, merge_axes, refined, split_axis
from jaxprob.core.e_step import COMPLETE, SOFT, Form, Hard
from jaxprob.core.errors import one_of
from jaxprob.core.family import Family
from jaxprob.core.fields import parameter, static, strength, submodel
from jaxprob.core.model import Model
from jaxprob.core.numeric_options import is_number
from jaxprob.core.pytree import pytree
from jaxprob.core.result import Diagnostics
from jaxprob.core.support import Support
from jaxprob.numerics import loops
from jaxprob.numerics.bijectors import Free
from jaxprob.numerics.domains import Derived, Distributions
from jaxprob.numerics.linalg import matmul
from jaxprob.numerics.logspace import has_vanished, ratio, safe_log

# The length of sequence that acceleration takes for granted.
_USUAL_LENGTH = 32
INITIAL_RULES = None, "free", "stationary"


@pytree
class HMM(Model):
    """A hidden Markov model. Its rows are sequences.

    Attributes:
        initial: `(states,)`, the probabilities of the first state.
        transition: `[from, to]`. Zeros here and in `initial` stay zero under fitting.
        emissions: one model of rows, whose arrays have a leading axis of states.
        pseudocount: what fitting adds to the count of each first state and transition.
        initial_rule: how fitting estimates `initial`, as `hmm(..., initial=)` has it.

    >>> model = jp.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], jp.Poisson([[1.0], [9.0]]))
    >>> jp.predict(model, [0, 1, 4, 1, 8, 11]).tolist()
    [0, 0, 0, 0, 1, 1]
    """

    initial: Array = parameter("simplex", "states")
    transition: Array = parameter("simplex", "states", "states")
    emissions: Any = submodel("states")
    pseudocount: Any = strength()
    initial_rule: str | None = static(default="free")

    _has_states: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("initial_rule", self.initial_rule, INITIAL_RULES)

    @property
    def _all_emissions(self) -> Model:
        """Those of all stacked models, as one stack."""
        return merge_axes(self.emissions, 2)

    def _holding(self, initial: Array, transition: Array, emissions: Model) -> "HMM":
        """With these, of which `emissions` is as `_all_emissions` is."""
        shaped = split_axis(emissions, initial.shape)
        changes = {"initial": initial, "transition": transition, "emissions": shaped}
        return self._holding_parameters(changes)

    @property
    def _transitions(self) -> ClassPrior:
        """The prior of the next state, stacked over the states that the chain leaves."""
        rows = merge_axes(self.transition, 2)
        return (StationaryWeights if self.initial_rule == "stationary" else ConstantWeights)(rows)

    def _tied(self) -> "HMM":
        """With the `initial` that `transition` implies, if the rule ties them."""
        if self.initial_rule != "stationary":
            return self
        return self._holding_parameters({"initial": stationary_of(self.transition)})

    @property
    def _occupancy(self) -> Array:
        """About the share of the positions that each state has."""

        def add(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            return matmul(state[0], self.transition), state[1] + state[0] / _USUAL_LENGTH

        start = (self.initial + 1 / self._classes())[..., None, :] / 2
        return loops.fori_loop(0, _USUAL_LENGTH, add, (start, 0 * start))[1][..., 0, :]

    def _declared(self) -> list[Declared]:
        if self.initial_rule == "stationary":
            return refined(super()._declared(), initial=Derived(Distributions()))
        return super()._declared()

    def _check(self, batch: tuple[int, ...]) -> None:
        super()._check(batch)
        require_rows(self.emissions)

    def _support(self) -> Any:
        return jax.tree.map(Support.emitted, self.emissions._support())

    def _covariates(self) -> Support | None:
        return jax.tree.map(Support.emitted, self.emissions._covariates())

    def _classes(self) -> int:
        return self.initial.shape[-1]

    def _e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> HMMEStep:
        return HMMEStep(self.initial, self.transition, self._all_emissions, form, hard)

    def _m_step(self, statistics: HMMStatistics) -> tuple["HMM", Diagnostics]:
        def smoothed(counts: Array, old: Array) -> Array:
            extra = jnp.reshape(self.pseudocount, (-1, *(1,) * (old.ndim - 1)))
            return jnp.where(old > 0, counts + extra, 0)

        first, occupancy = statistics.initial, statistics.occupancy
        shares = ratio(occupancy, occupancy.sum(1, keepdims=True))
        first = smoothed(first + shares if self.initial_rule is None else first, self.initial)
        moves = jnp.where(has_vanished(occupancy)[..., None], 0, statistics.transition)
        moves = merge_axes(smoothed(moves, self.transition), 2)
        initial = ConstantWeights(self.initial).m_step(first, None)[0].weights
        transitions, of_transitions = self._transitions.m_step(moves, first)
        transition = split_axis(transitions.typical_weights, initial.shape)
        emissions, diagnostics = self._all_emissions._m_step(statistics.emissions)
        is_empty = occupancy < EMPTY_WEIGHT * occupancy.sum(1, keepdims=True)
        following = self._holding(initial, transition, emissions)
        return following._tied(), diagnostics + of_transitions + Diagnostics(empty=is_empty.sum())

    def _positions(self, statistics: HMMStatistics) -> Array:
        return statistics.occupancy.sum()

    def _log_prior(self) -> Array | float:
        prior = super()._log_prior()
        if self.initial_rule is None:
            # The imaginary sequence pulls on gradients and curvatures. Its own likelihood changes
            # with the occupancy, so counting that would make the objective waver.
            pull = (lax.stop_gradient(self._occupancy) * safe_log(self.initial, 0)).sum()
            prior += pull - lax.stop_gradient(pull)
        if not is_number(self.pseudocount):
            return prior
        logs = safe_log(self.initial, 0).sum(1) + safe_log(self.transition, 0).sum((1, 2))
        return prior + (self.pseudocount * logs).sum()

    def _information(self) -> dict[str, Array]:
        """For one position, and not for one sequence."""
        shares = self._occupancy
        first = jnp.full_like(shares, 1 / _USUAL_LENGTH)
        return {"initial": first, "transition": shares, "emissions": shares}

    def _moved(self, change: "HMM") -> "HMM":
        return super()._moved(change)._tied()

    def _constrain(self, free: Free) -> "HMM":
        return super()._constrain(free)._tied()

    def _aligned(self, reference: "HMM", sample: Sample | None) -> "HMM":
        """States are paired by the positions that their emissions share."""
        if sample is not None:
            block = emitted(sample.block, self._covariates() is not None)
            sample = sample_positions(
                sample._replace(block=block, weights=sample.weights[None]), 1
            )[0]
            sample = sample._replace(weights=sample.weights[0])
        found, wanted = (Mixture(each._occupancy, each.emissions) for each in (self, reference))
        order, aligned = found._paired(wanted, sample)
        transition = self.transition[order][:, order]
        return dataclasses.replace(
            self, initial=self.initial[order], transition=transition, emissions=aligned.components
        )

    def marginal(self, columns: Any) -> "HMM":
        return self._holding_parameters(
            {"emissions": jax.vmap(lambda emission: emission.marginal(columns))(self.emissions)}
        )

    def mean_vector(self) -> Array:
        raise ValueError(
            "the moments of an HMM depend on the position: take those of "
            "Mixture(markov.stationary(model), model.emissions)"
        )

    covariance_matrix = mean_vector


def require_rows(emissions: Family | Model) -> None:
    """Refuse a family or a model whose rows are sequences already."""
    if any(support.order for support in jax.tree.leaves(emissions._support())):
        raise ValueError(
            f"the emissions of an HMM are rows, and those of {type(emissions).__name__} are "
            "sequences: a chain whose states are observed is fitted as it is, or in a mixture"
        )
