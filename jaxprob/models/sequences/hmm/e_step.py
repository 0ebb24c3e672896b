"""The E-step of stacked hidden Markov models, which is built on that of their emissions.

`model.py` makes an `HMMEStep`, and `gated.py` derives from it. The engine calls it as any `EStep`
(`protocol/e_step.py`), and `markov/` and `verbs/positions.py` also call `filtered` and `paths`.

A row of a block is a sequence, so values are `(rows, length, d)`, or for a product a dict of such
*parts*. The stack has `models` HMMs, and their emissions form one stack of `models * states`
components, whose E-step is `inner`. The work has three stages:

    1. Lay the sequences out in lanes, and have `inner` score each position as an ordinary row.
    2. Run a recursion of `recursions.py` on those scores, for each model.
    3. Give `inner` the states' posterior as responsibilities, for its statistics or to fill gaps.

A *lane* is a sequence or a piece of one, side by side with others, and a *turn* is one position of
every lane (`lanes.py`). It is not the lane of the *search*, which runs EM from many starts, and
which `Form.lanes` counts. A position is *live* up to the last observed or labelled one of its
sequence; the rest is padding.

`HMMEStep` holds `initial` `(models, states)` and `transition` `(models, from, to)`. `form.missing`
says that single entries may be NaN, and `hard.components` that EM takes only Viterbi's path. Stage
1 gives a `_Scored`: the `lanes`, the `values`, each sequence's `last` live position, and the
`scores` `(turns, models, states, lanes)`, which are the emissions' log-densities. `infer` hands
that on in a `Hidden`, with the `smoothed` result of stage 2.

`responsibilities` `(models, rows)` is the weight that each model takes from each sequence, and
`component` `(rows,)` names one model for each. `impute` calls `fill`, or with a key
`fill_at_random`. An HMM's *classes* are its states, and a block's `states` are the user's labels
for them.
"""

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

# A block's size allows for this many arrays, shaped as the scores, to stay in cache together.
_ARRAYS_OF_STATES = 3
# From this many lanes on, a CPU gives the emissions one turn at a time, which needs no transposing.
_MANY_LANES = 512


class HMMStatistics(NamedTuple):
    """Expected counts, summed over sequences. `HMMEStep.statistics` has their formulas."""

    initial: Array  # (models, states): the weight of the sequences that begin in each state
    transition: Any  # (models, from, to): the weight of each move; with gates, `gated.py` adds sums
    occupancy: Array  # (models, states): the weight of the positions in each state
    emissions: Any  # the emissions' own statistics, for their stack of `models * states`


class _Scored(NamedTuple):
    """A block that has been laid out in lanes, with all that the recursions take."""

    lanes: Lanes
    values: Block  # the values, and any covariates of the emissions, each (turns, lanes, columns)
    is_observed: Array  # (turns, lanes): whether any entry of the position is observed
    last: Array  # (1, lanes): the sequence's last observed or labelled position, or -1 if none is
    scores: Array  # (turns, models, states, lanes): the log-densities of the emissions
    transition: Array  # (models, from, to), or with gates (models, turns, from, to, lanes)
    covariates: Any  # with gates, (turns, p, lanes) for the move out of each position; else `None`

    @property
    def is_live(self) -> Array:
        """Whether each position `(turns, lanes)` comes before the padding.

        Only live positions add to the log-likelihood and to the counts.
        """
        return self.lanes.positions <= self.last

    @property
    def is_followed(self) -> Array:
        """Whether a live position follows each one `(turns, lanes)`, so that a move leaves it."""
        return self.lanes.positions < self.last

    def total(self, terms: Array) -> Array:
        """Sum `terms` `(turns, models, lanes)` over live positions, to give `(models, rows)`.

        The terms are each position's share of a log-likelihood, or of the score of a path.
        """
        return jax.vmap(self.lanes.sum, 1)(jnp.where(self.is_live[:, None], terms, 0))


class Hidden(NamedTuple):
    """What `HMMEStep.infer` hands on to `statistics` and to the methods that fill gaps."""

    block: Block  # as it was given, with sequences as rows
    scored: _Scored
    is_possible: Array  # (models, rows): whether the model gives the sequence any probability
    smoothed: recursions.Smoothed  # with models as axis 1; under hard EM, one-hot vectors of a path

    @property
    def posterior(self) -> Array:
        """The probabilities of the states, `(turns, models, states, lanes)`."""
        return self.smoothed.posterior


def observed_positions(values: Values) -> Array:
    """Return whether each position has an observed entry in any part. The last axis is dropped.

    A position with none is a gap or padding, and the emissions take no weight from it.
    """
    parts = ((~is_missing(part)).any(-1) for part in jax.tree.leaves(values))
    return functools.reduce(operator.or_, parts)


def emitted(block: Block, takes_covariates: bool) -> Block:
    """Return the fields of `block` that an HMM reads: values, states and perhaps covariates.

    Unless it `takes_covariates`, those are dropped, since they may be there for another model.
    """
    return Block(block.values, block.covariates if takes_covariates else None, block.states)


def with_windows(block: Block, supports: Any) -> Block:
    """Return `block` with the earlier values beside each position, in every part that has lags.

    An autoregression can then score positions in any order. `numerics/lags.py` has the layout of
    these `marked_windows`, and `supports` has the structure of the values.
    """

    def of_part(support: Support, part: Array) -> Array:
        return part if support.shape.lags is None else marked_windows(part, support.shape.lags)

    return block._replace(values=jax.tree.map(of_part, supports, block.values))


def as_positions(block: Any) -> Any:
    """Merge the two leading axes of each array, so that every position becomes a row.

    The emissions' E-step takes a table `(positions, columns)`, and knows nothing of sequences.
    """
    return jax.tree.map(lambda part: part.reshape(-1, part.shape[-1]), block)


def _zero_filled(block: Any) -> Any:
    """Return the arrays of `block` with zeros for missing entries, so that NaN cannot spread.

    Covariates and the Gumbel noise of drawn paths need this, at gaps and in the padding of lanes.
    """
    return jax.tree.map(lambda part: jnp.where(is_missing(part), 0, part), block)


def _in_domain(support: Support, part: Array) -> Array:
    """Fill the missing positions of `part` with a value that its model can take.

    They get no weight, but a zero would still give a family of positive values a statistic of NaN.
    `support` describes the values that the part's model takes, and the `stand_in` of their domain
    is one that is valid.
    """
    filling = 0 if support.values.domain == "real" else DOMAINS[support.values.domain].stand_in
    return jnp.where(is_missing(part), jnp.asarray(filling, part.dtype), part)


def with_covariates_filled(block: Block) -> Block:
    """Return `block` with zeros for missing covariates.

    Covariates can be missing only at positions where nothing is observed, so any number serves. A
    NaN would spread into the emissions' sums, even with no weight.
    """
    return block._replace(covariates=_zero_filled(block.covariates))


def _if_possible(results: Array, scores: Array) -> tuple[Array, Array]:
    """Return `results` and `scores` `(rows,)`, with NaN or -1 in the results of impossible rows.

    The scores are log-densities of sequences, and -inf marks one that the model cannot produce.
    Such a sequence has no posterior and no path, so the verbs must not get numbers for it.
    """
    return nan_unless(scores > -jnp.inf, results), scores


def over_models(function: Callable[..., Any], parameters: Any, arrays: Any) -> Any:
    """Return `function(*parameters, *arrays)` for each model of a stack.

    Models are axis 0 of the `parameters`. They are axis 1 of the `arrays` and of the results, whose
    axis 0 is usually the turns.
    """
    if len(parameters[0]) > 1:
        return jax.vmap(lambda of_model, others: function(*of_model, *others), (0, 1), 1)(
            parameters, arrays
        )
    # Inside the loops, an axis of length 1 would cost copies of whole arrays.
    results = function(*unstack(parameters), *jax.tree.map(lambda array: array[:, 0], arrays))
    return jax.tree.map(lambda array: array[:, None], results)


class HMMEStep(ClassEStep):
    """The E-step of a stack of HMMs with fixed transitions.

    The emissions are scored a few turns at a time, and inferred again for their statistics. So what
    their E-step infers is never held for a whole sequence.
    """

    def __init__(
        self, initial: Array, transition: Array, emissions: Model, form: Form, hard: Hard
    ) -> None:
        """Take `initial` `(models, states)`, `transition` `(models, from, to)` and their emissions.

        `emissions` is one stack of `models * states` components. `form` and `hard` choose the
        implementation of their E-step too, and `supports` describes the data that they take.

        `row_cost` and `entry_cost` are the working memory of a sequence and of each of its entries,
        which size the blocks. `cancellation` is how far the emissions' form magnifies rounding.
        """
        self.supports = emissions.data_support()
        parts = jax.tree.leaves(self.supports)
        # With lags, the windows of a sequence's first positions are missing even in complete data.
        form = form._replace(
            missing=form.missing or any(part.shape.lags is not None for part in parts)
        )
        inner, columns = emissions.block_e_step(form, hard), sum(part.columns for part in parts)
        self.initial, self.transition, self.inner = initial, transition, inner
        self.takes_covariates = emissions.covariate_support() is not None
        self.columns, self.form, self.hard = columns, form, hard
        self.row_cost, self.cancellation = inner.row_cost + transition.size, inner.cancellation
        self.entry_cost = -(-_ARRAYS_OF_STATES * initial.size // columns)

    def _for_each_model(self, function: Callable[..., Any], scored: _Scored) -> Any:
        """Return `function(initial, transition, scores)` for each model, with models as axis 1.

        This is stage 2: `function` is a recursion of `recursions.py`, which takes a single model,
        and `scored` supplies its transitions and scores.
        """
        return over_models(function, (self.initial, scored.transition), (scored.scores,))

    def _transitions(self, block: Block, lanes: Lanes) -> tuple[Array, Any]:
        """Return the transitions for `block`, and the covariates that they depend on.

        Here they are the fixed matrices and `None`. `gated.py` gives a matrix for each position.
        """
        return self.transition, None

    def _turns_at_once(self, lanes: Lanes) -> int:
        """Return how many turns the emissions take at once: about as many as fill their block.

        The emissions' working memory is bounded by this, and `block_rows` is how many rows fit
        their budget. A CPU with many lanes takes one turn, since the scores then need no
        transposing.
        """
        count = lanes.rows * lanes.pieces
        most = max(self.inner.block_rows(self.columns) // count, 1)
        return 1 if count >= _MANY_LANES and is_on_cpu() else most

    def _infer_emissions(self, values: Block) -> tuple[Array, Any]:
        """Return the emissions' `infer` of some turns, with each position as a row.

        Its scores are `(models * states, turns * lanes)`. The form for complete data cannot take
        NaN, so there missing positions get stand-ins, to which the caller gives no weight.
        """
        if not self.form.missing:
            values = values._replace(values=jax.tree.map(_in_domain, self.supports, values.values))
        return self.inner.infer(as_positions(with_covariates_filled(values)))

    def _scored(self, block: Block, may_cut: bool) -> _Scored:
        """Lay `block` out in lanes, and score each position under each state of each model.

        A position with nothing observed scores 0 under every state. A label gives all the other
        states a score of -inf. `may_cut` says whether long sequences may be cut into pieces.
        """
        models, states = self.initial.shape
        rows, length, _ = jax.tree.leaves(block)[0].shape
        lanes = Lanes.of(rows, length, states) if may_cut else Lanes(rows, length)
        transition, covariates = self._transitions(block, lanes)
        block = with_windows(emitted(block, self.takes_covariates), self.supports)
        block = jax.tree.map(lanes.lay_out, block)
        values, labels = block._replace(states=None), block.states
        # In the complete form only whole positions are missing, so one column shows them.
        telling = block.values if self.form.missing else jax.tree.leaves(values)[0][..., :1]
        is_known = is_observed = observed_positions(telling)

        def score(turns: tuple[Block, Array], _: Array) -> Array:
            """Score some `turns`, the pair (values, is_observed), as `_Scored.scores` has it."""
            densities = self._infer_emissions(turns[0])[0].reshape(models, states, *turns[1].shape)
            return jnp.where(turns[1][:, None, None], jnp.moveaxis(densities, 2, 0), 0)

        scores = map_blocks(score, (values, is_observed), lanes.turns, self._turns_at_once(lanes))
        if labels is not None:
            is_known |= observed_positions(labels)
            labels, state = labels[:, None, None, :, 0], jnp.arange(states)[None, None, :, None]
            scores = jnp.where(is_missing(labels) | (labels == state), scores, -jnp.inf)
        last = jnp.where(is_known, lanes.positions, -1).reshape(-1, lanes.rows).max(0)
        return _Scored(
            lanes=lanes,
            values=values,
            is_observed=is_observed,
            last=lanes.spread(last)[None],
            scores=scores,
            transition=transition,
            covariates=covariates,
        )

    def infer(self, block: Block) -> tuple[Array, Hidden]:
        """Return each sequence's log-likelihood `(models, rows)`, and the posterior of its states.

        Under `hard.components` both are those of Viterbi's path alone. As in `paths`, a CPU then
        leaves the sequences whole.
        """
        scored = self._scored(block, may_cut=not (self.hard.components and is_on_cpu()))
        smooth = self._along_best_path if self.hard.components else self._over_all_paths
        smoothed = smooth(scored)
        totals = scored.total(smoothed.log_scales)
        return totals, Hidden(block, scored, is_possible=totals > -jnp.inf, smoothed=smoothed)

    def _over_all_paths(self, scored: _Scored) -> recursions.Smoothed:
        """Run forward-backward for each model, which gives the posterior of soft EM.

        A pass that only ranks a search's starts is `form.is_rough`. Such a pass keeps to scaled
        probabilities, and does not fall back on logarithms where those may have underflowed.
        """
        smooth = recursions.smooth_roughly if self.form.is_rough else recursions.smooth
        return self._for_each_model(partial(smooth, pieces=scored.lanes.pieces), scored)

    def _along_best_path(self, scored: _Scored) -> recursions.Smoothed:
        """Return Viterbi's path in the form of a posterior, with one-hot vectors for its states.

        Hard EM can then count with the same code as soft EM. A move's posterior is
        `earlier[i] * later[j]`, so those are the states at a position and at the next. `log_scales`
        holds terms that add up to the joint log-density of path and sequence.
        """
        paths, terms = self._paths(scored, None)
        chosen = jax.nn.one_hot(paths, self.initial.shape[1], dtype=terms.dtype, axis=2)
        later = recursions.following(chosen, scored.lanes.rows)
        return recursions.Smoothed(
            log_scales=terms, is_exact=None, earlier=chosen, later=later, posterior=chosen
        )

    def _count_moves(self, hidden: Hidden, weights: Array) -> Any:
        """Return the expected counts of moves, `(models, from, to)`.

        `weights` `(turns, models, lanes)` weights the move out of each position.
        """
        count = partial(recursions.expected_transitions, hard=self.hard)
        return over_models(count, (self.transition,), (hidden.smoothed, weights)).swapaxes(0, 1)

    def statistics(self, hidden: Hidden, responsibilities: Array) -> HMMStatistics:
        """Return the expected counts, and the emissions' statistics under the states' posterior.

        Let `r` be a sequence's responsibility, and `g[t, i] = p(state[t] = i | x)`. Summed over the
        sequences that are possible, and over their live positions `t`:

            initial[i]       = sum r g[0, i]
            transition[i, j] = sum r p(state[t] = i, state[t + 1] = j | x)
            occupancy[i]     = sum r g[t, i]
            emissions        = the statistics of the observed positions, with responsibilities r g
        """
        scored, lanes = hidden.scored, hidden.scored.lanes
        weights = lanes.spread(jnp.where(hidden.is_possible, responsibilities, 0))[None]

        def of_turns(turns: tuple[Any, ...], is_new: Array) -> tuple[Array, Any]:
            """Return the occupancy and the emissions' statistics of those turns that are new.

            Groups of turns may overlap, and `is_new` flags the turns that no earlier one counted.
            """
            values, is_observed, is_live, posterior = turns
            posterior = posterior * (weights * (is_live & is_new[:, None])[:, None])[:, :, None]
            emitting = self._by_component(posterior * is_observed[:, None, None])
            inferred = self._infer_emissions(values)[1]
            return posterior.sum((0, 3)), self.inner.statistics(inferred, emitting)

        arrays = scored.values, scored.is_observed, scored.is_live, hidden.posterior
        occupancy, emissions = sum_blocks(of_turns, arrays, self._turns_at_once(lanes))
        first = hidden.posterior[0] * (weights[0] * (scored.last >= 0))[:, None]
        moves = self._count_moves(hidden, weights * scored.is_followed[:, None])
        # The first `rows` lanes are the pieces in which the sequences begin.
        return HMMStatistics(
            initial=first[..., : lanes.rows].sum(2),
            transition=moves,
            occupancy=occupancy,
            emissions=emissions,
        )

    def _by_component(self, weights: Array) -> Array:
        """Return `(turns, models, states, lanes)` as the emissions' `(components, positions)`.

        The states' posterior `weights` thereby become the responsibilities that `inner` takes.
        """
        return jnp.moveaxis(weights, 0, 2).reshape(self.initial.size, -1)

    def finish(self, statistics: HMMStatistics) -> HMMStatistics:
        """Let the emissions convert their total over all blocks to the form their M-step takes.

        A pass calls this once, after its last block. The chain's own counts need no conversion.
        """
        return statistics._replace(emissions=self.inner.finish(statistics.emissions))

    def classify(self, block: Block) -> tuple[Array, Array]:
        """Return a lone model's posterior `(rows, length, states)`, and the log-likelihoods.

        The verb `posterior` and the search call this, on a stack of one.
        """
        totals, hidden = self.infer(block)
        return _if_possible(hidden.scored.lanes.restore(hidden.posterior[:, 0].mT), totals[0])

    def likeliest_classes(self, block: Block) -> tuple[Array, Array]:
        """Return Viterbi's paths `(rows, length)` for `predict`, and their joint log-densities."""
        return self.paths(block)

    def class_weights(self, block: Block) -> Array:
        """Return `(rows, length)`: its sequence's weight at each observed position, and else 0.

        `verbs/classes.py` weighs the posterior of the states by it, so that gaps and padding do not
        count.
        """
        return block.weights[:, None] * observed_positions(block.values)

    def filtered(self, block: Block) -> tuple[Array, Array]:
        """Return a lone model's filtered states `(rows, length, states)`, and the log-likelihoods.

        Each position's probabilities are given only the data up to it, as `markov.filter`,
        forecasts and residuals need. An impossible sequence gives NaN.
        """
        scored = self._scored(block, may_cut=True)
        forward = partial(recursions.filter_states, pieces=scored.lanes.pieces)
        filtered, terms = self._for_each_model(forward, scored)
        return _if_possible(scored.lanes.restore(filtered[:, 0].mT), scored.total(terms)[0])

    def paths(self, block: Block, key: Array | None = None) -> tuple[Array, Array]:
        """Return a lone model's path `(rows, length)` through each sequence, and scores `(rows,)`.

        Without a key it is Viterbi's path, and the score is the joint log-density of path and
        sequence. With a key it is a draw from the posterior, and the score is the log-likelihood.
        """
        # A walk has no matrix products, so on a CPU its pieces would cost more than they save.
        scored = self._scored(block, may_cut=not is_on_cpu())
        paths, terms = self._paths(scored, key)
        return _if_possible(scored.lanes.restore(paths[:, 0]), scored.total(terms)[0])

    def _paths(self, scored: _Scored, key: Array | None) -> tuple[Array, Array]:
        """Return each model's paths, and terms that add up to their scores, by `recursions.walk`.

        Both are `(turns, models, lanes)`. The paths are Viterbi's if `key` is `None`, and otherwise
        draws from the posterior. Their Gumbel noise is made by sequence and position, so it does
        not depend on the pieces.
        """
        scores, lanes, noise = scored.scores, scored.lanes, None
        if key is not None:
            shape = lanes.rows, lanes.length, scores.shape[2]
            noise = _zero_filled(lanes.lay_out(jax.random.gumbel(key, shape, scores.dtype))).mT
        walk = partial(
            recursions.walk, is_followed=scored.is_followed, rows=lanes.rows, noise=noise
        )
        return self._for_each_model(walk, scored)

    def fill(self, hidden: Hidden, responsibilities: Array) -> Values:
        """Return the emissions' guesses for the gaps, under the posterior of models and states.

        The result is `(rows, length, d)` for each part. The emissions' `fill` averages over their
        components, each weighted by its model's responsibility times its state's posterior.
        """
        lanes = hidden.scored.lanes
        weights = lanes.spread(responsibilities)[None, :, None]

        def guess(inferred: Any, posterior: Array, _: Array) -> Values:
            """Fill some turns, from what the emissions `inferred` there and the states' weights."""
            return self.inner.fill(inferred, self._by_component(posterior * weights))

        return self._fill_by_turns(
            guess, hidden.scored, hidden.posterior, self._turns_at_once(lanes)
        )

    def fill_at_random(self, key: Array, hidden: Hidden, component: Array) -> Values:
        """Draw a path under each row's model, and then each gap from the state that it lies in."""
        path_key, inner_key = jax.random.split(key)
        scored = self._scored(hidden.block, may_cut=False)
        paths = jnp.take_along_axis(self._paths(scored, path_key)[0], component[None, None], 1)

        def draw(inferred: Any, states: Array, index: Array) -> Values:
            """Draw the gaps of the group of turns with this `index`, from their drawn `states`.

            `inferred` is what the emissions' `infer` found at those turns.
            """
            own_key = jax.random.fold_in(inner_key, index)
            return self.inner.fill_at_random(own_key, inferred, states.ravel())

        # These index the emissions' stack of `models * states`.
        states = component[None] * self.initial.shape[1] + paths[:, 0]
        turns = draw_plan(self.inner.row_cost, states.size).size // len(component)
        return self._fill_by_turns(draw, scored, states, max(turns, 1))

    def _fill_by_turns(
        self, fill: Callable[..., Values], scored: _Scored, known: Array, turns: int
    ) -> Any:
        """Return filled sequences `(rows, length, d)`, made so many `turns` at a time.

        `fill(inferred, known, index)` fills the positions of some turns. It gets what the emissions
        inferred there, those turns of `known` (the posterior, or the drawn states), and the number
        of that group of turns. A position that lacks covariates which the emissions need stays
        missing.
        """

        def of_turns(turns: tuple[Block, Array], index: Array) -> Values:
            """Fill one group of `turns`, the pair (values, known), in the shape of its values."""
            guess = fill(self._infer_emissions(turns[0])[1], turns[1], index)
            guess = jax.tree.map(lambda new, old: new.reshape(old.shape), guess, turns[0].values)
            if turns[0].covariates is None:
                return guess
            return nan_unless(~jnp.isnan(turns[0].covariates).any(2), guess)

        filled = map_blocks(of_turns, (scored.values, known), len(known), turns)
        return jax.tree.map(scored.lanes.restore, filled)

    def class_sampler(self, length: int | None) -> ClassSampler:
        """Return the function by which `sample` draws sequences of `length`, with their states.

        That function takes `(key, component, covariates)`. The emissions draw single positions.
        """
        return partial(self._draw, self.inner.sampler(None), length or 0)

    def _draw_paths(self, key: Array, component: Array, covariates: Any, length: int) -> Array:
        """Return paths `(rows, length)` drawn from the prior of each row's model, its `component`.

        `sample` then draws the emissions along them. Alias tables give each state in constant time.
        Only the override for gates reads `covariates`.
        """
        # The first state is drawn from one more row of each table.
        rows = jnp.concatenate([self.transition, self.initial[:, None]], 1)
        tables, states = alias_tables(lax.stop_gradient(rows)), self.initial.shape[1]

        def step(previous: Array, bits: Array) -> tuple[Array, Array]:
            """Draw each row's next state from random `bits`, by its `previous` state's table."""
            state = alias_draw(tables, component * (states + 1) + previous, bits)
            return state, state

        bits = random_words(key, (length, len(component)))
        return loops.scan(step, jnp.full(len(component), states, jnp.int32), bits)[1].T

    def _draw(
        self, emit: Sampler, length: int, key: Array, component: Array, covariates: Array | None
    ) -> tuple[Values, Array]:
        """Draw sequences `(rows, length, d)`, and return them with their paths `(rows, length)`.

        `emit` is the emissions' sampler, which gets the positions as rows, a block at a time.
        `component` `(rows,)` names the model of each sequence.
        """
        path_key, inner_key = jax.random.split(key)
        paths = self._draw_paths(path_key, component, covariates, length)
        covariates = _zero_filled(as_positions(covariates)) if self.takes_covariates else None
        chosen = (component[:, None] * self.initial.shape[1] + paths).ravel()
        drawn = map_blocks(
            lambda chosen_rows, index: emit(jax.random.fold_in(inner_key, index), *chosen_rows),
            (chosen, covariates),
            len(chosen),
            draw_plan(self.inner.row_cost, len(chosen)),
        )
        return jax.tree.map(lambda part: part.reshape(len(component), length, -1), drawn), paths
