"""Markov chains over a finite set of states."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.core.errors import non_negative, one_of, whole_number
from jaxprob.core.parameters import require_distributions, require_shape
from jaxprob.core.protocol import COMPLETE, SOFT, EStep, Family, Form, Hard, Model, Sample, Support
from jaxprob.core.pytree import pytree, stack, static, unstack, working_dtype
from jaxprob.core.result import Diagnostics
from jaxprob.core.solver import Solver, closed_form
from jaxprob.data.rows import Rows, reduces_rows
from jaxprob.families.discrete import levels
from jaxprob.markov.discrete_e_step import ChainEStep
from jaxprob.markov.layout import Layout, as_states
from jaxprob.markov.recursions import Chain, backward_pass
from jaxprob.numerics.bijectors import Free, move_distributions
from jaxprob.numerics.blocks import block_size, long_sum, sum_blocks
from jaxprob.numerics.columns import column_means
from jaxprob.numerics.limits import MOST_PARAMETERS, require_size
from jaxprob.numerics.linalg import matmul
from jaxprob.numerics.logspace import ratio, safe_log

_START_SMOOTHING = 0.1
# A start compares sequences by how often they make each transition, folded into so many bins.
_START_BINS = 251


@pytree
class MarkovChain(Model):
    """A chain over the states 0, 1, 2 and so on.

    Attributes:
        initial: `(states,)`, the probabilities of the first state.
        transition: `[from, to]`, or `[step, from, to]` when it changes with time.
        order: how many states the next depends on. `initial` then has that many axes, for the
            first states jointly, and so does `from`, oldest first.
        pseudocount: what fitting adds to every count.

    >>> rain = jp.MarkovChain([1.0, 0.0], [[0.75, 0.25], [0.5, 0.5]])
    >>> np.exp(jp.log_prob(rain, [0, -1, 1])).round(4).tolist()
    [0.3125]
    """

    initial: Array
    transition: Array
    order: int = static(default=1)
    pseudocount: float = static(default=0.0)

    @property
    def _layout(self) -> Layout:
        is_homogeneous = self.transition.ndim == self.initial.ndim + 1
        steps = None if is_homogeneous else self.transition.shape[-self.order - 2]
        return Layout(self.initial.shape[-1], self.order, steps)

    @property
    def _chain(self) -> Chain:
        states, order, steps = self._layout
        initial = self.initial.reshape(*self.initial.shape[:-order], states**order)
        table = self.transition.reshape(*self.transition.shape[: -order - 1], states**order, states)
        return Chain(initial, table, order, steps is None)

    def _check(self, batch: tuple[int, ...]) -> None:
        order = whole_number("order", self.order, 1)
        require_shape("initial", self.initial, batch, *["states"] * order)
        states = self.initial.shape[-1]
        require_shape("initial", self.initial, batch, *[states] * order)
        steps = self.transition.shape[len(batch) : -order - 1][:1]
        require_shape("transition", self.transition, batch, *steps, *[states] * (order + 1))

    def _check_values(self) -> None:
        require_distributions("initial", self._chain.initial)
        require_distributions("each row of transition", self.transition)

    def _support(self) -> Support:
        states, order, steps = self._layout
        return Support("level", None if steps is None else steps + order, states, order)

    def _e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        return ChainEStep(self._chain, self._layout, form, hard)

    def _m_step(self, statistics: tuple[Array, Array]) -> tuple["MarkovChain", Diagnostics]:
        return _estimate(statistics, self._layout, self.pseudocount), Diagnostics()

    def _log_prior(self) -> Array | float:
        if not self.pseudocount:
            return 0.0
        return self.pseudocount * (jnp.log(self.initial).sum() + jnp.log(self.transition).sum())

    def _constrain(self, free: Free) -> "MarkovChain":
        initial = move_distributions(free, "initial", self._chain.initial)
        transition = move_distributions(free, "transition", self.transition)
        return dataclasses.replace(
            self, initial=initial.reshape(self.initial.shape), transition=transition
        )

    def _parameter_count(self) -> int:
        free_transitions = self.transition.size - self.transition.size // self._layout.states
        return self.initial.size - len(self.initial) + free_transitions

    def _marginal(self, columns: tuple[int, ...]) -> "MarkovChain":
        return self._condition((), jnp.zeros((1, 0)), columns)

    def _condition(self, given: Any, values: Array, rest: Any) -> "MarkovChain":
        if self.order > 1 or list(rest) != sorted(rest):
            raise ValueError(
                "only a first-order chain, at positions in increasing order, is again a chain: "
                "use markov.marginals or impute"
            )
        x = jnp.full(max(*given, *rest, 0) + 1, -1, jnp.int32)
        x = x.at[np.array(given, int)].set(as_states(values[0]))
        parts = jax.vmap(lambda chain: _at_positions(chain, x, np.array(rest)))(self._chain)
        return MarkovChain(*parts, pseudocount=self.pseudocount)


def _frequencies(counts: Array) -> Array:
    """A state that was never left goes anywhere with equal probability."""
    return ratio(counts, counts.sum(-1, keepdims=True), 1 / counts.shape[-1])


def _estimate(counts: tuple[Array, Array], layout: Layout, pseudocount: float) -> MarkovChain:
    initial, table = (_frequencies(own + pseudocount) for own in counts)
    axes = (layout.states,) * layout.order
    transition = table.reshape(*table.shape[:-2], *axes, layout.states)
    return MarkovChain(initial.reshape(-1, *axes), transition, layout.order, pseudocount)


def _at_positions(chain: Chain, x: Array, positions: np.ndarray) -> tuple[Array, Array]:
    """The initial probabilities and the transitions between `positions`, given the evidence `x`."""
    ahead, identity = backward_pass(chain, x), jnp.eye(chain.states, dtype=chain.table.dtype)
    # Step t - 1 ends at position t. Each kept position has a slot; the others write past the end.
    slots = np.full(len(x), len(positions))
    slots[positions] = np.arange(len(positions))

    def step(
        state: tuple[Array, Array], matrix: Array, own: tuple[Array, Array]
    ) -> tuple[Any, None]:
        product = matmul(state[0], _frequencies(matrix * own[0][None]))
        spans = state[1].at[own[1]].set(product, mode="drop")
        return (jnp.where(own[1] < len(positions), identity, product), spans), None

    spans = jnp.broadcast_to(identity, (len(positions), *identity.shape))
    spans = chain.scan(step, (identity, spans), (ahead[1:], jnp.asarray(slots[1:])))[0][1]
    return matmul(_frequencies(chain.initial * ahead[0]), spans[0]), spans[1:]


@dataclasses.dataclass(frozen=True)
class markov_chain(Family[MarkovChain]):
    """The family of `MarkovChain` models.

    Data is `(n, length)`, one sequence `(length,)`, or a list of sequences of any lengths. There
    is no floor on the probabilities, and a state that was never left gets a uniform row.

    Args:
        states: how many there are.
        order: how many states the next depends on.
        homogeneous: whether all steps share one table, so that any length can be scored.
        pseudocount: added to every count, those of the first states included.

    >>> jp.fit(jax.random.key(0), jp.markov_chain(2), [0, 0, 0, 0, 1]).model.transition.tolist()
    [[0.75, 0.25], [0.5, 0.5]]
    """

    states: int
    order: int = 1
    homogeneous: bool = True
    pseudocount: float = 0.0

    def __post_init__(self) -> None:
        for name in ("states", "order"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), 1))
        object.__setattr__(self, "pseudocount", non_negative("pseudocount", self.pseudocount))
        one_of("homogeneous", self.homogeneous, (False, True))
        self._layout(self.order + 1)

    def _layout(self, length: int, k: int = 1) -> Layout:
        layout = Layout(
            self.states, self.order, None if self.homogeneous else max(length - self.order, 0)
        )
        size = k * layout.cells * (layout.steps or 1)
        advice = "use fewer states, a lower order or a homogeneous chain"
        require_size("the transition tables", size, MOST_PARAMETERS, advice)
        return layout

    def _support(self) -> Support:
        return Support("level", None, self.states, self.order)

    def _solver(self, key: Array, rows: Rows) -> Solver:
        """With nothing missing, counting is the whole fit."""
        return closed_form(*self._count(rows))

    @reduces_rows
    def _count(self, rows: Rows) -> tuple[Any, ...]:
        layout = self._layout(rows.width)

        def count(block: Array, weights: Array, _: Any) -> tuple[Array, Array]:
            return layout.count_weighted(as_states(block), weights[None])

        if rows.weights is None:
            whole = stack(layout.count_whole(rows.values, rows.count))
            counts = rows.add_up(jax.tree.map(lambda own: own.astype(working_dtype()), whole))
        else:
            counts = rows.total(count, block_size(8 * rows.width))
        model = _estimate(counts, layout, self.pseudocount)
        pairs = zip(counts, (model.initial, model.transition), strict=True)
        first, rest = (long_sum(n.ravel() * safe_log(p.ravel(), 0)) for n, p in pairs)
        total = first + rest
        return unstack(model), total, total + model._log_prior(), Diagnostics()

    def _embed(self, block: Array, weights: Array) -> Array:
        if not self.homogeneous:
            return levels.embed(block, weights, self.states)
        layout = self._layout(block.shape[1])
        codes, bins = layout.transitions(as_states(block)), min(layout.cells, _START_BINS)
        codes = jnp.where(codes < layout.cells, codes % bins, bins)
        counts = jax.vmap(lambda own: jnp.zeros(bins, block.dtype).at[own].add(1, mode="drop"))(
            codes
        )
        # The root of a frequency has about the same noise at every size; 2 matches other columns.
        features = 2 * lax.sqrt(ratio(counts, counts.sum(1, keepdims=True), jnp.nan))
        return features - column_means(features, weights)[None]

    def _start(self, key: Array, sample: Sample) -> MarkovChain:
        layout = self._layout(sample.block.shape[1], len(sample.weights))

        def count(arrays: tuple[Array, Array], is_new: Array) -> tuple[Array, Array]:
            return layout.count_weighted(as_states(arrays[0]), (arrays[1] * is_new[:, None]).T)

        # EM never leaves a zero, so each group borrows from all rows, and those from the uniform.
        def smoothed(counts: Array) -> Array:
            overall = _frequencies(counts.sum(0, keepdims=True))
            overall = (1 - _START_SMOOTHING) * overall + _START_SMOOTHING / counts.shape[-1]
            own = ratio(counts, counts.sum(-1, keepdims=True), overall)
            return (1 - _START_SMOOTHING) * own + _START_SMOOTHING * overall

        size = block_size(8 * sample.block.shape[1])
        counts = jax.tree.map(smoothed, sum_blocks(count, (sample.block, sample.weights.T), size))
        return dataclasses.replace(_estimate(counts, layout, 0.0), pseudocount=self.pseudocount)
