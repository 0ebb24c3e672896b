"""Hidden Markov models whose transitions depend on covariates: a gate for each state."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.compose.hmm import recursions
from jaxprob.compose.hmm.e_step import Hidden, HMMEStep, HMMStatistics, over_models
from jaxprob.compose.hmm.lanes import Lanes
from jaxprob.compose.hmm.model import HMM, HMMBase
from jaxprob.core.blocks import Basis, Block, covariates_of
from jaxprob.core.class_priors import Gate, gate_statistics
from jaxprob.core.declared import Declared, merge_axes, refined, split_axis
from jaxprob.core.e_step import COMPLETE, SOFT, Form, Hard
from jaxprob.core.errors import one_of
from jaxprob.core.fields import parameter, static, submodel
from jaxprob.core.linear import Linear
from jaxprob.core.pytree import pytree
from jaxprob.core.result import Diagnostics
from jaxprob.core.support import Support
from jaxprob.numerics import loops
from jaxprob.numerics.bijectors import Free
from jaxprob.numerics.blocks import block_size, sum_blocks
from jaxprob.numerics.domains import Domain
from jaxprob.numerics.draws import pick_in_rows
from jaxprob.numerics.lags import held_through_gaps
from jaxprob.numerics.logspace import normalize
from jaxprob.numerics.requirements import require


def _staying_first(table: Any, undo: bool = False) -> Any:
    """Each row of `(..., from, to)` with its own state first, as a gate's reference; or back."""
    states = np.arange(table.shape[-1])
    order = np.argsort(states[None] != states[:, None], 1, kind="stable")
    return table[..., states[:, None], np.argsort(order, 1) if undo else order]


@pytree
class GatedHMM(HMMBase):
    """An `HMM` whose move into each position depends on the covariates there.

    A position that lacks covariates, and so is not observed, keeps the last that were known.

    Attributes:
        initial: `(states,)`, the probabilities of the first state.
        intercept: `[from, to]`.
        coefficients: `(p, from, to)`. With the intercept they give the log-odds of each move
            against staying, so their diagonals are zeros.
        emissions, initial_rule: as in an `HMM`.

    >>> rates, slopes = jp.Poisson([[1.0], [9.0]]), [[[0.0, 9.0], [0.0, 0.0]]]
    >>> model = jp.GatedHMM([1.0, 0.0], np.zeros((2, 2)), slopes, rates)
    >>> jp.predict(model, [-1, -1, -1], covariates=[0.0, -1.0, 1.0]).tolist()
    [0, 0, 1]
    """

    initial: Array = parameter("simplex", "states")
    intercept: Array = parameter("real", "states", "states")
    coefficients: Array = parameter("real", "p", "states", "states")
    emissions: Any = submodel("states")
    initial_rule: str | None = static(default="free")

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("initial_rule", self.initial_rule, (None, "free"))

    @property
    def _linear(self) -> Linear:
        """With a further leading axis, of the state that is left."""
        return Linear(self.intercept, self.coefficients.swapaxes(-3, -2))

    @property
    def _gate(self) -> Gate:
        slopes = _staying_first(self.coefficients).swapaxes(-3, -2)
        return Gate(_staying_first(self.intercept), slopes)

    def _with_gate(self, gate: Gate) -> Self:
        tables = gate.intercept, gate.coefficients.swapaxes(-3, -2)
        intercept, slopes = (_staying_first(table, undo=True) for table in tables)
        return self._holding_parameters({"intercept": intercept, "coefficients": slopes})

    @property
    def _usual_transition(self) -> Array:
        """At covariates of zero, which in a fit is their centre."""
        return normalize(self.intercept, -1)[0]

    def _declared(self) -> list[Declared]:
        domain = _Moves(self)
        return refined(super()._declared(), intercept=domain, coefficients=domain)

    def _covariates(self) -> Support | None:
        of_gate = Support.of_covariates(self.coefficients.shape[-3]).emitted()
        return covariates_of(of_gate, super()._covariates())

    def _e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> HMMEStep:
        return _GatedEStep(self, form, hard)

    def _next_transitions(
        self, statistics: HMMStatistics, first: Array
    ) -> tuple[Self, Diagnostics]:
        counts, sums = merge_axes(statistics.transition, 2)
        gate = Gate(*merge_axes(tuple(vars(self._gate).values()), 2))
        following, diagnostics = gate.m_step(counts, sums)
        tables = split_axis((following.intercept, following.coefficients), first.shape)
        return self._with_gate(Gate(*tables)), diagnostics

    def _recentred(self, statistics: HMMStatistics, previous: Self) -> HMMStatistics:
        counts, sums = statistics.transition
        each = jax.vmap(lambda now, before, sums: now._gate.recentred(sums, before._gate))
        moved = statistics._replace(transition=(counts, each(self, previous, sums)))
        return super()._recentred(moved, previous)

    def _in_order(self, order: Array) -> dict[str, Array]:
        tables = {"intercept": self.intercept, "coefficients": self.coefficients}
        return {name: table[..., order[:, None], order[None]] for name, table in tables.items()}

    def _information(self) -> dict[str, Array]:
        found = super()._information()
        shares = found.pop("transition")
        return found | {"intercept": shares, "coefficients": shares[:, None]}

    def _in_basis(self, basis: Basis, undo: bool) -> Self:
        intercept, slopes = self._linear.in_basis(basis, undo)
        is_move = 1 - jnp.broadcast_to(
            jnp.eye(self._classes(), dtype=slopes.dtype), intercept.shape
        )
        slopes = (slopes * is_move[..., None, :]).swapaxes(-3, -2)
        return self._holding_parameters({"intercept": intercept * is_move, "coefficients": slopes})

    def _at(self, covariates: Array) -> HMM:
        transition = normalize(self._linear.at(covariates), -1)[0]
        return HMM(self.initial, transition, self.emissions, initial_rule=self.initial_rule)

    def _safeguarded(self, previous: Self, radius: Array) -> tuple[Self, Array]:
        gate, reach = self._gate.safeguarded(previous._gate, radius)
        return self._with_gate(gate), reach


class _Moves(Domain):
    """Log-odds `(..., from, to)`, whose diagonal stays at zero."""

    def __init__(self, model: GatedHMM) -> None:
        self.model = model

    def check(self, name: str, values: np.ndarray) -> None:
        is_move = ~np.eye(values.shape[-1], dtype=bool)
        require(name, values, is_move | (values == 0), "finite, and 0 on its diagonal")

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        steps = free(name, (*values.shape[:-1], values.shape[-1] - 1))
        steps = jnp.concatenate([jnp.zeros_like(values[..., :1]), steps], -1)
        return values + _staying_first(steps, undo=True)

    def standardize(self, values: Array, change: Array) -> Array:
        shares = self.model._usual_transition
        shares = shares if shares.ndim == values.ndim else shares[..., None, :, :]
        return (change - (shares * change).sum(-1, keepdims=True)) * jnp.sqrt(shares + 1e-4)

    def free_count(self, values: Array) -> int:
        return values.size - values.size // values.shape[-1]


class _GatedEStep(HMMEStep):
    def __init__(self, model: GatedHMM, form: Form, hard: Hard) -> None:
        super().__init__(model.initial, model.intercept, model._all_emissions, form, hard)
        self.linear, self.gate_cost = model._linear, Gate(*merge_axes(model._linear, 2)).row_cost
        self.entry_cost += -(-model.intercept.size // self.columns)

    def _moves(self, covariates: Array) -> Array:
        """`(models, from, to, positions)`, from `(positions, p)`."""
        return normalize(self.linear.at(covariates, self.form.whitened), 2)[0]

    def _transitions(self, block: Block, lanes: Lanes) -> tuple[Array, Array]:
        known = held_through_gaps(block.covariates)
        following = jnp.concatenate([known[:, 1:], known[:, -1:]], 1)
        covariates = lanes.lay_out(following)
        covariates = jnp.where(jnp.isnan(covariates), 0, covariates)
        size = max(block_size(4 * self.transition.size) // covariates.shape[1], 1)
        moves = jax.lax.map(self._moves, covariates, batch_size=size if size > 1 else None)
        return moves.swapaxes(0, 1), covariates

    def _count_moves(self, hidden: Hidden, weights: Array) -> Any:
        scored, states = hidden.scored, np.arange(self.initial.shape[1])
        order = _staying_first(np.tile(states, (len(states), 1)))
        turns = max(block_size(self.gate_cost) // weights.shape[2], 1)

        def by_state(array: Array) -> Array:
            """`(turns, from, to, lanes)`, as a gate takes it."""
            return jnp.moveaxis(array, 0, 2)[states[:, None], order].reshape(*order.shape, -1)

        def of_model(moves: Array, found: recursions.Smoothed, weights: Array) -> Any:
            def of_turns(arrays: tuple[Any, ...], is_new: Array) -> Any:
                moves, earlier, later, weights, covariates = arrays
                pairs = recursions.pair_posteriors(moves, earlier, later, found.is_exact, self.hard)
                counts = by_state(pairs * (weights * is_new[:, None])[:, None, None])
                table = covariates.reshape(-1, covariates.shape[-1])
                return counts.sum(2), gate_statistics(by_state(moves), counts, table)

            arrays = moves, found.earlier, found.later, weights, scored.covariates
            return sum_blocks(of_turns, arrays, turns)

        sums = over_models(of_model, (scored.transition,), (hidden.found, weights))
        return jax.tree.map(lambda array: array.swapaxes(0, 1), sums)

    def _draw_paths(self, key: Array, component: Array, covariates: Any, length: int) -> Array:
        rows, first_key = jnp.arange(len(component)), jax.random.fold_in(key, length)
        first = pick_in_rows(first_key, self.initial[component])

        def step(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            moves = self._moves(inputs[1])[component, state, :, rows]
            state = pick_in_rows(jax.random.fold_in(key, inputs[0]), moves).astype(state.dtype)
            return state, state

        inputs = jnp.arange(1, length), held_through_gaps(covariates).swapaxes(0, 1)[1:]
        return jnp.concatenate([first[None], loops.scan(step, first, inputs)[1]]).T
