"""The E-step of stacked hidden Markov models, over that of their emissions."""

import functools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.models.sequences.hmm import recursions
from jaxprob.models.sequences.hmm.lanes import Lanes
from jaxprob.numerics.columns import is_missing
from jaxprob.numerics.constraints.domains import DOMAINS
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import draw_plan, map_blocks, sum_blocks
from jaxprob.numerics.execution.branching import nan_unless
from jaxprob.numerics.execution.platform import is_on_cpu
from jaxprob.numerics.lags import marked_windows
from jaxprob.numerics.random.alias import alias_draw, alias_tables
from jaxprob.numerics.random.draws import random_words
from jaxprob.protocol.blocks import Block, Values
from jaxprob.protocol.e_step import ClassEStep, ClassSampler, Form, Hard, Sampler
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.pytree import unstack
from jaxprob.protocol.support import Support

# The arrays, shaped as the scores, that should stay in cache together.
_ARRAYS_OF_STATES = 3
_MANY_LANES = 512


class HMMStatistics(NamedTuple):
    initial: Array  # (models, states)
    transition: Any
    occupancy: Array  # (models, states): the weight of the positions in each
    emissions: Any


class _Scored(NamedTuple):
    """A block in lanes, `(turns, lanes, ...)`."""

    lanes: Lanes
    values: Block
    is_observed: Array
    last: Array  # (1, lanes): the last position that is observed or labelled; the rest is padding
    scores: Array  # (turns, models, states, lanes)
    transition: Array  # with a leading axis of models
    covariates: Any  # those of the moves out of each position, if the transition has any

    @property
    def is_live(self) -> Array:
        return self.lanes.positions <= self.last

    @property
    def is_followed(self) -> Array:
        return self.lanes.positions < self.last

    def total(self, terms: Array) -> Array:
        """`(turns, models, lanes)` as `(models, rows)`."""
        return jax.vmap(self.lanes.sum, 1)(jnp.where(self.is_live[:, None], terms, 0))


class Hidden(NamedTuple):
    block: Block
    scored: _Scored
    is_possible: Array  # (models, rows)
    found: recursions.Smoothed  # with an axis of models. Of one path, flags for its steps' ends

    @property
    def posterior(self) -> Array:
        return self.found.posterior


def observed_positions(values: Values) -> Array:
    """Whether any entry is, along the last axis of any part."""
    parts = ((~is_missing(part)).any(-1) for part in jax.tree.leaves(values))
    return functools.reduce(operator.or_, parts)


def emitted(block: Block, takes_covariates: bool) -> Block:
    """The fields that an HMM reads. Covariates may be there for another model."""
    return Block(block.values, block.covariates if takes_covariates else None, block.states)


def with_windows(block: Block, supports: Any) -> Block:
    """With the earlier positions beside each, in the parts whose emissions depend on those."""

    def of_part(support: Support, part: Array) -> Array:
        return part if support.shape.lags is None else marked_windows(part, support.shape.lags)

    return block._replace(values=jax.tree.map(of_part, supports, block.values))


def as_positions(block: Any) -> Any:
    """Two leading axes as one, of rows."""
    return jax.tree.map(lambda part: part.reshape(-1, part.shape[-1]), block)


def _filled(block: Any) -> Any:
    return jax.tree.map(lambda part: jnp.where(is_missing(part), 0, part), block)


def _in_domain(support: Support, part: Array) -> Array:
    """Fill the missing positions of `part` with a value that its model can take.

    They get no weight, but a zero would still give a family of positive values a statistic of NaN.
    """
    filling = 0 if support.values.domain == "real" else DOMAINS[support.values.domain].stand_in
    return jnp.where(is_missing(part), jnp.asarray(filling, part.dtype), part)


def with_covariates_filled(block: Block) -> Block:
    """They can be missing only where nothing is observed, and any number then serves."""
    return block._replace(covariates=_filled(block.covariates))


def _if_possible(found: Array, scores: Array) -> tuple[Array, Array]:
    """With NaN or -1 for the sequences that the model could not have made."""
    return nan_unless(scores > -jnp.inf, found), scores


def over_models(function: Callable[..., Any], parameters: Any, arrays: Any) -> Any:
    """`vmap` over axis 0 of the parameters, and axis 1 of the arrays and the results."""
    if len(parameters[0]) > 1:
        return jax.vmap(lambda of_model, others: function(*of_model, *others), (0, 1), 1)(
            parameters, arrays
        )
    # Inside the loops, an axis of length 1 would cost copies of whole arrays.
    found = function(*unstack(parameters), *jax.tree.map(lambda array: array[:, 0], arrays))
    return jax.tree.map(lambda array: array[:, None], found)


class HMMEStep(ClassEStep):
    """Emissions are scored a few turns at a time, and again for their statistics.

    So what their E-step infers is never held for a whole sequence.
    """

    def __init__(
        self, initial: Array, transition: Array, emissions: Model, form: Form, hard: Hard
    ) -> None:
        self.supports = emissions.data_support()
        parts = jax.tree.leaves(self.supports)
        # The first positions have no windows.
        form = form._replace(
            missing=form.missing or any(part.shape.lags is not None for part in parts)
        )
        inner, columns = emissions.block_e_step(form, hard), sum(part.columns for part in parts)
        self.initial, self.transition, self.inner = initial, transition, inner
        self.takes_covariates = emissions.covariate_support() is not None
        self.columns, self.form, self.hard = columns, form, hard
        self.row_cost, self.cancellation = inner.row_cost + transition.size, inner.cancellation
        self.entry_cost = -(-_ARRAYS_OF_STATES * initial.size // columns)

    def _each(self, function: Callable[..., Any], scored: _Scored) -> Any:
        """`function(initial, transition, scores)` for each model, which is axis 1 of a result."""
        return over_models(function, (self.initial, scored.transition), (scored.scores,))

    def _transitions(self, block: Block, lanes: Lanes) -> tuple[Array, Any]:
        """The last two fields of `_Scored`."""
        return self.transition, None

    def _turns(self, lanes: Lanes) -> int:
        """How many the emissions take at once. One alone needs no transposing."""
        count = lanes.rows * lanes.pieces
        most = max(self.inner.block_rows(self.columns) // count, 1)
        return 1 if count >= _MANY_LANES and is_on_cpu() else most

    def _infer(self, values: Block) -> tuple[Array, Any]:
        """That of the emissions, on some turns. Missing positions will get no weight."""
        if not self.form.missing:
            values = values._replace(values=jax.tree.map(_in_domain, self.supports, values.values))
        return self.inner.infer(as_positions(with_covariates_filled(values)))

    def _scored(self, block: Block, may_cut: bool) -> _Scored:
        models, states = self.initial.shape
        rows, length, _ = jax.tree.leaves(block)[0].shape
        lanes = Lanes.of(rows, length, states) if may_cut else Lanes(rows, length)
        transitions = self._transitions(block, lanes)
        block = with_windows(emitted(block, self.takes_covariates), self.supports)
        block = jax.tree.map(lanes.lay_out, block)
        values, labels = block._replace(states=None), block.states
        # In the complete form only whole positions are missing, so one column shows them.
        telling = block.values if self.form.missing else jax.tree.leaves(values)[0][..., :1]
        is_known = is_observed = observed_positions(telling)

        def score(turns: tuple[Block, Array], _: Array) -> Array:
            found = self._infer(turns[0])[0].reshape(models, states, *turns[1].shape)
            return jnp.where(turns[1][:, None, None], jnp.moveaxis(found, 2, 0), 0)

        scores = map_blocks(score, (values, is_observed), lanes.turns, self._turns(lanes))
        if labels is not None:
            is_known |= observed_positions(labels)
            labels, state = labels[:, None, None, :, 0], jnp.arange(states)[None, None, :, None]
            scores = jnp.where(is_missing(labels) | (labels == state), scores, -jnp.inf)
        last = jnp.where(is_known, lanes.positions, -1).reshape(-1, lanes.rows).max(0)
        return _Scored(lanes, values, is_observed, lanes.spread(last)[None], scores, *transitions)

    def infer(self, block: Block) -> tuple[Array, Hidden]:
        scored = self._scored(block, may_cut=not (self.hard.components and is_on_cpu()))
        found = (self._best if self.hard.components else self._all)(scored)
        totals = scored.total(found.log_scales)
        return totals, Hidden(block, scored, totals > -jnp.inf, found)

    def _all(self, scored: _Scored) -> recursions.Smoothed:
        smooth = recursions.smooth_roughly if self.form.is_rough else recursions.smooth
        return self._each(partial(smooth, pieces=scored.lanes.pieces), scored)

    def _best(self, scored: _Scored) -> recursions.Smoothed:
        paths, terms = self._paths(scored, None)
        chosen = jax.nn.one_hot(paths, self.initial.shape[1], dtype=terms.dtype, axis=2)
        later = recursions.following(chosen, scored.lanes.rows)
        return recursions.Smoothed(terms, None, chosen, later, chosen)

    def _count_moves(self, hidden: Hidden, weights: Array) -> Any:
        """The statistics of the transitions, from weights `(turns, models, lanes)`."""
        count = partial(recursions.expected_transitions, hard=self.hard)
        return over_models(count, (self.transition,), (hidden.found, weights)).swapaxes(0, 1)

    def statistics(self, hidden: Hidden, responsibilities: Array) -> HMMStatistics:
        scored, lanes = hidden.scored, hidden.scored.lanes
        weights = lanes.spread(jnp.where(hidden.is_possible, responsibilities, 0))[None]

        def of_turns(turns: tuple[Any, ...], is_new: Array) -> tuple[Array, Any]:
            values, is_observed, is_live, posterior = turns
            posterior = posterior * (weights * (is_live & is_new[:, None])[:, None])[:, :, None]
            emitting = self._by_component(posterior * is_observed[:, None, None])
            inferred = self._infer(values)[1]
            return posterior.sum((0, 3)), self.inner.statistics(inferred, emitting)

        arrays = scored.values, scored.is_observed, scored.is_live, hidden.posterior
        occupancy, emissions = sum_blocks(of_turns, arrays, self._turns(lanes))
        first = hidden.posterior[0] * (weights[0] * (scored.last >= 0))[:, None]
        moves = self._count_moves(hidden, weights * scored.is_followed[:, None])
        return HMMStatistics(first[..., : lanes.rows].sum(2), moves, occupancy, emissions)

    def _by_component(self, weights: Array) -> Array:
        """Weights that are shaped as the scores, as the emissions' E-step takes them."""
        return jnp.moveaxis(weights, 0, 2).reshape(self.initial.size, -1)

    def finish(self, statistics: HMMStatistics) -> HMMStatistics:
        return statistics._replace(emissions=self.inner.finish(statistics.emissions))

    def classify(self, block: Block) -> tuple[Array, Array]:
        totals, hidden = self.infer(block)
        return _if_possible(hidden.scored.lanes.restore(hidden.posterior[:, 0].mT), totals[0])

    def likeliest_classes(self, block: Block) -> tuple[Array, Array]:
        return self.paths(block)

    def class_weights(self, block: Block) -> Array:
        return block.weights[:, None] * observed_positions(block.values)

    def filtered(self, block: Block) -> tuple[Array, Array]:
        """As `classify`, given only the positions up to each."""
        scored = self._scored(block, may_cut=True)
        forward = partial(recursions.filter_states, pieces=scored.lanes.pieces)
        filtered, terms = self._each(forward, scored)
        return _if_possible(scored.lanes.restore(filtered[:, 0].mT), scored.total(terms)[0])

    def paths(self, block: Block, key: Array | None = None) -> tuple[Array, Array]:
        """Viterbi's `(rows, length)`, or with a key a draw; and scores as `walk` has them."""
        # A walk has no products, so on a CPU its pieces would cost more than they save.
        scored = self._scored(block, may_cut=not is_on_cpu())
        paths, terms = self._paths(scored, key)
        return _if_possible(scored.lanes.restore(paths[:, 0]), scored.total(terms)[0])

    def _paths(self, scored: _Scored, key: Array | None) -> tuple[Array, Array]:
        scores, lanes, noise = scored.scores, scored.lanes, None
        if key is not None:
            shape = lanes.rows, lanes.length, scores.shape[2]
            noise = _filled(lanes.lay_out(jax.random.gumbel(key, shape, scores.dtype))).mT
        walk = partial(
            recursions.walk, is_followed=scored.is_followed, rows=lanes.rows, noise=noise
        )
        return self._each(walk, scored)

    def fill(self, hidden: Hidden, responsibilities: Array) -> Values:
        lanes = hidden.scored.lanes
        weights = lanes.spread(responsibilities)[None, :, None]

        def guess(inferred: Any, posterior: Array, _: Array) -> Values:
            return self.inner.fill(inferred, self._by_component(posterior * weights))

        return self._filled(guess, hidden.scored, hidden.posterior, self._turns(lanes))

    def fill_at_random(self, key: Array, hidden: Hidden, component: Array) -> Values:
        path_key, inner_key = jax.random.split(key)
        scored = self._scored(hidden.block, may_cut=False)
        paths = jnp.take_along_axis(self._paths(scored, path_key)[0], component[None, None], 1)

        def draw(inferred: Any, states: Array, index: Array) -> Values:
            own_key = jax.random.fold_in(inner_key, index)
            return self.inner.fill_at_random(own_key, inferred, states.ravel())

        states = component[None] * self.initial.shape[1] + paths[:, 0]
        turns = draw_plan(self.inner.row_cost, states.size).size // len(component)
        return self._filled(draw, scored, states, max(turns, 1))

    def _filled(
        self, fill: Callable[..., Values], scored: _Scored, known: Array, turns: int
    ) -> Any:
        def of_turns(turns: tuple[Block, Array], index: Array) -> Values:
            guess = fill(self._infer(turns[0])[1], turns[1], index)
            guess = jax.tree.map(lambda new, old: new.reshape(old.shape), guess, turns[0].values)
            if turns[0].covariates is None:
                return guess
            return nan_unless(~jnp.isnan(turns[0].covariates).any(2), guess)

        filled = map_blocks(of_turns, (scored.values, known), len(known), turns)
        return jax.tree.map(scored.lanes.restore, filled)

    def class_sampler(self, length: int | None) -> ClassSampler:
        return partial(self._draw, self.inner.sampler(None), length or 0)

    def _draw_paths(self, key: Array, component: Array, covariates: Any, length: int) -> Array:
        # The first state is drawn from one more row of each table.
        rows = jnp.concatenate([self.transition, self.initial[:, None]], 1)
        tables, states = alias_tables(lax.stop_gradient(rows)), self.initial.shape[1]

        def step(previous: Array, bits: Array) -> tuple[Array, Array]:
            state = alias_draw(tables, component * (states + 1) + previous, bits)
            return state, state

        bits = random_words(key, (length, len(component)))
        return loops.scan(step, jnp.full(len(component), states, jnp.int32), bits)[1].T

    def _draw(
        self, emit: Sampler, length: int, key: Array, component: Array, covariates: Array | None
    ) -> tuple[Values, Array]:
        path_key, inner_key = jax.random.split(key)
        paths = self._draw_paths(path_key, component, covariates, length)
        covariates = _filled(as_positions(covariates)) if self.takes_covariates else None
        chosen = (component[:, None] * self.initial.shape[1] + paths).ravel()
        drawn = map_blocks(
            lambda chosen_rows, index: emit(jax.random.fold_in(inner_key, index), *chosen_rows),
            (chosen, covariates),
            len(chosen),
            draw_plan(self.inner.row_cost, len(chosen)),
        )
        return jax.tree.map(lambda part: part.reshape(len(component), length, -1), drawn), paths
