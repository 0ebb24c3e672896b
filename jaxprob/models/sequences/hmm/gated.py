"""Hidden Markov models whose transitions depend on covariates: a gate for each state."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.models.class_priors import Gate, GateStatistics
from jaxprob.models.sequences.hmm import recursions
from jaxprob.models.sequences.hmm.arithmetic import peak, sum_over_states
from jaxprob.models.sequences.hmm.e_step import Hidden, HMMEStep, HMMStatistics, over_models
from jaxprob.models.sequences.hmm.lanes import Lanes
from jaxprob.models.sequences.hmm.model import HMM, HMMBase
from jaxprob.numerics.algebra.linalg import einsum
from jaxprob.numerics.constraints.bijectors import Free
from jaxprob.numerics.constraints.domains import Domain
from jaxprob.numerics.constraints.requirements import require
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import block_size, sum_blocks
from jaxprob.numerics.functions.logspace import normalize
from jaxprob.numerics.lags import held_through_gaps
from jaxprob.numerics.random.draws import pick_in_rows
from jaxprob.protocol.blocks import Basis, Block, covariates_of
from jaxprob.protocol.capabilities import LinearInCovariates
from jaxprob.protocol.e_step import COMPLETE, SOFT, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.parameters.declared import Declared, merge_axes, refined, split_axis
from jaxprob.protocol.parameters.fields import kept_prior, parameter, static, submodel
from jaxprob.protocol.parameters.predictors import Linear
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import Support
from jaxprob.runtime.errors import one_of

# Up to so many covariates, terms that are written out fuse into one kernel, and beat a product.
_FEW = 8


def _staying_first(table: Any, undo: bool = False) -> Any:
    """Each row of `(..., from, to)` with its own state first, as a gate's reference; or back."""
    states = np.arange(table.shape[-1])
    order = np.argsort(states[None] != states[:, None], 1, kind="stable")
    return table[..., states[:, None], np.argsort(order, 1) if undo else order]


@pytree
class GatedHMM(HMMBase, LinearInCovariates):
    """An `HMM` whose move into each position depends on the covariates there.

    A position that lacks covariates, and so is not observed, keeps the last that were known.

    Attributes:
        initial: `(states,)`, the probabilities of the first state.
        intercept: `[from, to]`.
        coefficients: `(p, from, to)`. With the intercept they give the log-odds of each move
            against staying, so their diagonals are zeros.
        emissions, initial_rule, imaginary_rows: as in an `HMM`.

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
    imaginary_rows: Any = kept_prior(default=None, kw_only=True)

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
        return self.with_parameters({"intercept": intercept, "coefficients": slopes})

    @property
    def _usual_transition(self) -> Array:
        """At covariates of zero, which in a fit is their centre."""
        return normalize(self.intercept, -1)[0]

    def declared_fields(self) -> list[Declared]:
        domain = _Moves(self)
        return refined(super().declared_fields(), intercept=domain, coefficients=domain)

    def covariate_support(self) -> Support | None:
        of_gate = Support.of_covariates(self.coefficients.shape[-3]).emitted()
        return covariates_of(of_gate, super().covariate_support())

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> HMMEStep:
        return _GatedEStep(self, form, hard)

    def _next_transitions(
        self, statistics: HMMStatistics, first: Array
    ) -> tuple[Self, Diagnostics]:
        counts, sums = merge_axes(statistics.transition, 2)
        gate = Gate(*merge_axes(tuple(vars(self._gate).values()), 2))
        following, diagnostics = gate.m_step(counts, sums)
        tables = split_axis((following.intercept, following.coefficients), first.shape)
        return self._with_gate(Gate(*tables)), diagnostics

    def recentred_statistics(self, statistics: HMMStatistics, previous: Self) -> HMMStatistics:
        counts, sums = statistics.transition
        each = jax.vmap(lambda now, before, sums: now._gate.recentred(sums, before._gate))
        moved = statistics._replace(transition=(counts, each(self, previous, sums)))
        return super().recentred_statistics(moved, previous)

    def _in_order(self, order: Array) -> dict[str, Array]:
        tables = {"intercept": self.intercept, "coefficients": self.coefficients}
        return {name: table[..., order[:, None], order[None]] for name, table in tables.items()}

    def row_information(self) -> dict[str, Array]:
        found = super().row_information()
        shares = found.pop("transition")
        return found | {"intercept": shares, "coefficients": shares[:, None]}

    def in_covariate_basis(self, basis: Basis, undo: bool) -> Self:
        intercept, slopes = self._linear.in_basis(basis, undo)
        is_move = 1 - jnp.broadcast_to(
            jnp.eye(self.class_count(), dtype=slopes.dtype), intercept.shape
        )
        slopes = (slopes * is_move[..., None, :]).swapaxes(-3, -2)
        return self.with_parameters({"intercept": intercept * is_move, "coefficients": slopes})

    def at_covariates(self, covariates: Array) -> HMM:
        transition = normalize(self._linear.at(covariates), -1)[0]
        return HMM(self.initial, transition, self.emissions, initial_rule=self.initial_rule)

    def with_safe_step(self, previous: Self, radius: Array) -> tuple[Self, Array]:
        gate, reach = self._gate.safeguarded(previous._gate, radius)
        return self._with_gate(gate), reach

    def _summary_of_transitions(self, at: Place, states: list[Any]) -> Iterator[NamedArray]:
        origin, end = np.nonzero(~np.eye(len(states), dtype=bool))
        moves = [f"{states[a]} to {states[b]}" for a, b in zip(origin, end, strict=True)]
        covariates = ["intercept", *at.names.of_covariates(self.coefficients.shape[-3])]
        if moves:
            yield at.table(
                "log-odds", self._linear.table[..., origin, end, :].mT, covariates, moves
            )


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
        super().__init__(model.initial, model.intercept, model.emission_stack, form, hard)
        self.linear, self.gate_cost = model._linear, Gate(*merge_axes(model._linear, 2)).row_cost
        self.entry_cost += -(-model.intercept.size // self.columns)

    def _moves(self, covariates: Array) -> Array:
        """`(models, turns, from, to, lanes)`, from `(turns, p, lanes)`."""
        intercept, slopes = self.linear
        if self.form.whitened and slopes.shape[-2] <= _FEW:
            odds = intercept[:, None, :, :, None]
            for j in range(slopes.shape[-2]):
                odds += slopes[:, None, :, j, :, None] * covariates[None, :, None, None, j]
        else:
            at = partial(self.linear.at, whitened=self.form.whitened)
            odds = jax.vmap(at, out_axes=1)(covariates.mT)
        terms = lax.optimization_barrier(jnp.exp(odds - peak(odds)))
        return terms * (1 / sum_over_states(terms))

    def _transitions(self, block: Block, lanes: Lanes) -> tuple[Array, Array]:
        known = held_through_gaps(block.covariates)
        covariates = lanes.lay_out(jnp.concatenate([known[:, 1:], known[:, -1:]], 1)).mT
        covariates = lax.optimization_barrier(jnp.where(jnp.isnan(covariates), 0, covariates))
        return self._moves(covariates), covariates

    def _count_moves(self, hidden: Hidden, weights: Array) -> Any:
        scored = hidden.scored
        turns = max(block_size(4 * self.gate_cost) // weights.shape[2], 1)

        def of_model(moves: Array, found: recursions.Smoothed, weights: Array) -> Any:
            def of_turns(arrays: tuple[Any, ...], is_new: Array) -> Any:
                moves, earlier, later, weights, covariates = arrays
                pairs = recursions.pair_posteriors(moves, earlier, later, found.is_exact, self.hard)
                return _sums(moves, pairs * (weights * is_new[:, None])[:, None, None], covariates)

            arrays = moves, found.earlier, found.later, weights, scored.covariates
            return _gate_statistics(*sum_blocks(of_turns, arrays, turns))

        sums = over_models(of_model, (scored.transition,), (hidden.found, weights))
        return jax.tree.map(lambda array: array.swapaxes(0, 1), sums)

    def _draw_paths(self, key: Array, component: Array, covariates: Any, length: int) -> Array:
        rows, first_key = jnp.arange(len(component)), jax.random.fold_in(key, length)
        first = pick_in_rows(first_key, self.initial[component])

        def step(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            moves = self._moves(inputs[1].T[None])[component, 0, state, :, rows]
            state = pick_in_rows(jax.random.fold_in(key, inputs[0]), moves).astype(state.dtype)
            return state, state

        inputs = jnp.arange(1, length), held_through_gaps(covariates).swapaxes(0, 1)[1:]
        return jnp.concatenate([first[None], loops.scan(step, first, inputs)[1]]).T


def _sums(moves: Array, counts: Array, covariates: Array) -> tuple[Array, ...]:
    """Over turns and lanes, by the state that is left: of counts, residuals and pairs of moves."""
    columns = jnp.pad(covariates, ((0, 0), (1, 0), (0, 0)), constant_values=1)
    one, other = np.triu_indices(columns.shape[1])
    expected = lax.optimization_barrier(sum_over_states(counts) * moves)

    def against(features: Array, terms: Array) -> Array:
        flat = lax.optimization_barrier(terms.reshape(len(terms), -1, terms.shape[-1]))
        return einsum("tab,tfb->tfa", flat, features).sum(0).T.reshape(*terms.shape[1:-1], -1)

    features = lax.optimization_barrier(columns[:, one] * columns[:, other])
    k, weights = moves.shape[2], sum_over_states(counts)
    pairs = [
        against(features, expected[:, :, a : a + 1] * moves[:, :, a + 1 :]) for a in range(k - 1)
    ]
    table = jnp.concatenate([against(features, weights), *pairs], 1)
    return counts.sum((0, 3)), against(columns, counts - expected), table


def _gate_statistics(counts: Array, gradient: Array, table: Array) -> tuple[Array, GateStatistics]:
    """Those `_sums` as the gates take them, each with its own state first."""
    k, _, size = gradient.shape
    place = np.zeros((size, size), int)
    place[np.triu_indices(size)] = range(table.shape[2])
    table = table[..., np.maximum(place, place.T)]
    gram, pairs = table[:, 0], jnp.zeros((k, k, k, size, size), table.dtype)
    pairs = pairs.at[:, *np.triu_indices(k, 1)].set(table[:, 1:])
    pairs += pairs.swapaxes(1, 2)
    # A move's own curvature is the total of its pairs with the others, in which nothing cancels.
    curvature = (-pairs).at[:, np.arange(k), np.arange(k)].set(pairs.sum(2))
    states, moves = np.arange(k)[:, None], _staying_first(np.tile(np.arange(k), (k, 1)))[:, 1:]
    curvature = curvature[states[..., None], moves[:, :, None], moves[:, None]].swapaxes(2, 3)
    free = (k - 1) * size
    found = gradient[states, moves].reshape(k, free), curvature.reshape(k, free, free), gram
    return _staying_first(counts), GateStatistics(*found)
