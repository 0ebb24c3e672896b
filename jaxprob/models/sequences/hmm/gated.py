"""`GatedHMM`: a hidden Markov model whose transitions depend on covariates. `family.py` starts it.

Each state has a *gate* (`models/class_priors.py`): a multinomial logistic regression of the next
state on the `p` covariates `u` of the position that is entered.

    P[i, :] = softmax(intercept[i, :] + u @ coefficients[:, i, :])

Staying is the reference, so the diagonals are zero. A `Gate` takes its class 0 as the reference, so
each row is reordered on the way to one. The M-step is one Newton step for each gate.

The rest is as in `model.py` and `e_step.py`. A `form` holds flags that choose an implementation of
the E-step: `missing` allows NaN, and `whitened` says that the covariates have a mean of zero and
unit covariance, as in a fit. Under `hard.components`, EM takes only Viterbi's path. Stacked arrays
have a leading axis of `models`. A *lane* is a sequence or a piece of one, and a *turn* is one
position of every lane (`lanes.py`).

The model holds `initial`, `emissions`, `intercept` `(..., from, to)` and `coefficients`
`(..., p, from, to)`. `_Moves` is the *domain* of the last two: the object by which a field's
`values` are checked, counted and moved. `_GatedEStep` gives the recursions a matrix for each
position, and sums the gradient and the curvature of each gate. Its `linear` is the log-odds as a
`Linear` predictor, and `hidden` is what its base's `infer` found of a block: the `scored` positions
with their transitions and covariates, and the `smoothed` result of forward-backward.
"""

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
from jaxprob.protocol.parameters.choices import OnChosen, Used, chosen, used_by
from jaxprob.protocol.parameters.declared import Declared, merge_axes, refined, split_axis
from jaxprob.protocol.parameters.fields import kept_prior, parameter, static, submodel
from jaxprob.protocol.parameters.parametric import Masks
from jaxprob.protocol.parameters.predictors import Linear
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import Support
from jaxprob.runtime.errors import one_of

# Up to this many covariates, terms that are written out fuse into one kernel, and beat a product.
_FUSED_COVARIATES = 8


def _staying_first(table: Any, undo: bool = False) -> Any:
    """Return `table` `(..., from, to)` with each row's diagonal entry moved to the front.

    The other entries keep their order, and `undo` moves it back.

    A `Gate` needs that order, since its reference is class 0.
    """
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
        used_covariates: as in a `GatedMixture`.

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
    used_covariates: Used = static(default=None)

    def __post_init__(self) -> None:
        """Refuse a stationary start, since there is no one transition matrix to give it."""
        super().__post_init__()
        one_of("initial_rule", self.initial_rule, (None, "free"))
        object.__setattr__(self, "used_covariates", used_by(self.used_covariates))

    @property
    def _linear(self) -> Linear:
        """The log-odds as a linear predictor for each `from`, with slopes `(..., from, p, to)`.

        The E-step and `at_covariates` evaluate the transitions by it, and a fit converts it to
        whitened covariates and back. Unlike `_gate`, it keeps the states in their own order.
        """
        return Linear(self.intercept, self.coefficients.swapaxes(-3, -2))

    @property
    def _gate(self) -> Gate:
        """The gates, with leading axes `(..., from)`. Class 0 of each is staying.

        The M-step works on this form, so that it can share the Newton step of a gated mixture.
        """
        slopes = _staying_first(self.coefficients).swapaxes(-3, -2)
        return Gate(_staying_first(self.intercept), slopes, self.used_covariates)

    def _with_gate(self, gate: Gate) -> Self:
        """Return a copy whose transitions are those of `gate`, which has staying as class 0.

        The M-step stores its result by this, which puts each row back in the order of the states.
        """
        tables = gate.intercept, gate.coefficients.swapaxes(-3, -2)
        intercept, slopes = (_staying_first(table, undo=True) for table in tables)
        return self.with_parameters({"intercept": intercept, "coefficients": slopes})

    @property
    def _usual_transition(self) -> Array:
        """The transitions at covariates of zero, which during a fit is their centre.

        They stand in for a fixed matrix when the states' shares or the size of a change are
        guessed.
        """
        return normalize(self.intercept, -1)[0]

    def declared_fields(self) -> list[Declared]:
        """Give the log-odds the domain `_Moves`, so their diagonals stay zero and uncounted."""
        domain = _Moves(self)
        slopes = OnChosen(domain, self.used_covariates, -3)
        return refined(super().declared_fields(), intercept=domain, coefficients=slopes)

    def covariate_support(self) -> Support | None:
        """Describe the `p` covariates at each position, and raise if the emissions take others.

        `data/` reads the user's covariates by the result. `emitted` turns the description of one
        row into that of sequences, and `covariates_of` joins it to that of the emissions.
        """
        of_gate = Support.of_covariates(self.coefficients.shape[-3], used=self.used_covariates)
        return covariates_of(of_gate.emitted(), super().covariate_support())

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> HMMEStep:
        """Return the E-step that scores, counts, draws and fills sequences under this stack.

        `form` and `hard` hold for the emissions too. The defaults, `COMPLETE` and `SOFT`, take no
        missing entries, and sum over all paths.
        """
        return _GatedEStep(self, form, hard)

    def _next_transitions(
        self, statistics: HMMStatistics, first: Array
    ) -> tuple[Self, Diagnostics]:
        """Return a copy after one Newton step of every gate, and the diagnostics of that step.

        The step adds `inverse(curvature) @ gradient` to a gate's intercepts and slopes.
        `statistics.transition` holds the counts of moves, and the gradients and curvatures, with a
        leading axis of models. The step may overshoot, so `fitting/loop/em.py` shortens it
        afterwards by `with_safe_step`.

        `first` `(models, states)` holds the counts of first states, of which only the shape is
        used. The diagnostics say whether the covariates are collinear, or separate the moves.
        """
        counts, sums = merge_axes(statistics.transition, 2)
        intercept, slopes = merge_axes(self._gate.linear, 2)
        gate = Gate(intercept, slopes, self.used_covariates)
        following, diagnostics = gate.m_step(counts, sums)
        tables = split_axis((following.intercept, following.coefficients), first.shape)
        return self._with_gate(Gate(*tables)), diagnostics

    def recentred_statistics(self, statistics: HMMStatistics, previous: Self) -> HMMStatistics:
        """Recentre the emissions' sums, and move each gate's gradient by `-curvature @ step`.

        `fit_online` averages statistics over steps, so those that were taken under `previous` are
        restated as if taken under this model. The step is the change in the gate between the two.
        """
        counts, sums = statistics.transition
        recentre = jax.vmap(lambda now, before, sums: now._gate.recentred(sums, before._gate))
        moved = statistics._replace(transition=(counts, recentre(self, previous, sums)))
        return super().recentred_statistics(moved, previous)

    def _in_order(self, order: Array) -> dict[str, Array]:
        """Return the log-odds by name, with the old state `order[i]` renumbered as `i`.

        The bootstrap renumbers the states of a refit to match those of the first fit.
        """
        tables = {"intercept": self.intercept, "coefficients": self.coefficients}
        return {name: table[..., order[:, None], order[None]] for name, table in tables.items()}

    def row_information(self) -> dict[str, Array]:
        """Return how much one position tells of each field, by which acceleration weighs changes.

        The log-odds out of a state are informed by its share `(models, states)` of the positions,
        as a plain HMM's `transition` is. The coefficients repeat that along their axis of
        covariates.
        """
        information = super().row_information()
        shares = information.pop("transition")
        return information | {"intercept": shares, "coefficients": shares[:, None]}

    def has_exact_m_step(self, masks: Masks) -> bool:
        """Return whether nothing is fixed in the gate, whose Newton step moves all its entries."""
        return masks.keys() <= {"initial"}

    def in_covariate_basis(self, basis: Basis, undo: bool) -> Self:
        """Return the same model for covariates in `basis`, or with `undo` for the user's own.

        A fit works on centred and whitened covariates, which `basis` describes. The diagonals are
        set to exactly zero afterwards, whatever the conversion has rounded.
        """
        intercept, slopes = self._linear.in_basis(basis, undo, self.used_covariates)
        is_move = 1 - jnp.broadcast_to(
            jnp.eye(self.class_count(), dtype=slopes.dtype), intercept.shape
        )
        slopes = (slopes * is_move[..., None, :]).swapaxes(-3, -2)
        return self.with_parameters({"intercept": intercept * is_move, "coefficients": slopes})

    def at_covariates(self, covariates: Array) -> HMM:
        """Return the plain HMM with the transitions at one row `(p,)` of covariates.

        `markov.transitions`, `markov.stationary` and the residuals need such a fixed matrix. The
        model is not stacked, and its emissions are left as they are.
        """
        transition = normalize(self._linear.at(covariates), -1)[0]
        return HMM(self.initial, transition, self.emissions, initial_rule=self.initial_rule)

    def with_safe_step(self, previous: Self, radius: Array) -> tuple[Self, Array]:
        """Shorten the Newton step from `previous` to this model until it must raise the objective.

        EM calls this after each M-step, and `Gate.safeguarded` does the shortening. The second
        result is the most that the whole step changes any log-odds, for whitened covariates within
        `radius` of their centre. EM does not stop while that is large.
        """
        gate, reach = self._gate.safeguarded(previous._gate, radius)
        return self._with_gate(gate), reach

    def _summary_of_transitions(self, at: Place, states: list[Any]) -> Iterator[NamedArray]:
        """Yield a table of log-odds, with a column for each move between two different states.

        `summary` prints it, with a row for the intercept and for each covariate. `at` knows the
        covariates' names and labels the array, and `states` holds the names of the states.
        """
        origin, end = np.nonzero(~np.eye(len(states), dtype=bool))
        moves = [f"{states[a]} to {states[b]}" for a, b in zip(origin, end, strict=True)]
        covariates = [
            "intercept",
            *at.covariates(self.coefficients.shape[-3], self.used_covariates),
        ]
        if moves:
            table = self._linear.on_chosen(self.used_covariates).table[..., origin, end, :].mT
            yield at.table("log-odds", table, covariates, moves).as_coefficients(
                "name", "odds ratio"
            )


class _Moves(Domain):
    """The domain of log-odds `(..., from, to)`, whose diagonal stays at zero."""

    def __init__(self, model: GatedHMM) -> None:
        """Keep the `model`, by whose usual transitions `standardize` weighs a change."""
        self.model = model

    def check(self, name: str, values: np.ndarray) -> None:
        """Raise, naming the field, unless its `values` are finite with zeros on the diagonal."""
        is_move = ~np.eye(values.shape[-1], dtype=bool)
        require(name, values, is_move | (values == 0), "finite, and 0 on its diagonal")

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        """Return `values` plus a free parameter for each entry off the diagonal.

        `free(name, shape)` supplies the unconstrained parameters of the field `name`, in which
        `fit_gradient` and the standard errors work. Log-odds have no units, so `unit` is ignored.
        """
        steps = free(name, (*values.shape[:-1], values.shape[-1] - 1))
        steps = jnp.concatenate([jnp.zeros_like(values[..., :1]), steps], -1)
        return values + _staying_first(steps, undo=True)

    def standardize(self, values: Array, change: Array) -> Array:
        """Return `change` less its mean over each row, times the root of each move's probability.

        The mean is weighted by the usual transitions, since a shift of a whole row changes no
        probability. The small constant keeps a change to a rare move from counting as nothing.

        Acceleration measures by this a `change` to the intercept or the coefficients, `values`.
        """
        shares = self.model._usual_transition
        shares = shares if shares.ndim == values.ndim else shares[..., None, :, :]
        return (change - (shares * change).sum(-1, keepdims=True)) * jnp.sqrt(shares + 1e-4)

    def free_count(self, values: Array) -> int:
        """Count the entries off the diagonal, which are the parameters that BIC and AIC count."""
        return values.size - values.size // values.shape[-1]

    def fixed_count(self, values: Array, mask: Array) -> Array:
        """Count the entries under `mask`, but for the diagonal, which holds no parameters."""
        return _staying_first(mask)[..., 1:].sum()


class _GatedEStep(HMMEStep):
    """The E-step of an HMM whose transition matrix differs at every position.

    The base class gets `intercept` as its `transition`, of which only the size is then used.
    """

    def __init__(self, model: GatedHMM, form: Form, hard: Hard) -> None:
        """Prepare a stacked `model`, and count its matrices in the cost that sizes a block.

        The base takes `intercept` in place of a transition, for its size alone. `gate_cost` is the
        working memory that the gates' sums need for one position.
        """
        super().__init__(model.initial, model.intercept, model.emission_stack, form, hard)
        self.linear, self.gate_cost = model._linear, Gate(*merge_axes(model._linear, 2)).row_cost
        self.used_covariates = model.used_covariates
        self.entry_cost += -(-model.intercept.size // self.columns)

    def _moves(self, covariates: Array) -> Array:
        """Return the transitions `(models, turns, from, to, lanes)`, a softmax of the log-odds.

        `covariates` is `(turns, p, lanes)`. Only whitened ones may take the plain sum of terms,
        since on raw ones those can cancel.
        """
        intercept, slopes = self.linear
        if self.form.whitened and slopes.shape[-2] <= _FUSED_COVARIATES:
            odds = intercept[:, None, :, :, None]
            for j in range(slopes.shape[-2]):
                odds += slopes[:, None, :, j, :, None] * covariates[None, :, None, None, j]
        else:
            at = partial(self.linear.at, whitened=self.form.whitened)
            odds = jax.vmap(at, out_axes=1)(covariates.mT)
        terms = lax.optimization_barrier(jnp.exp(odds - peak(odds)))
        return terms * (1 / sum_over_states(terms))

    def _transitions(self, block: Block, lanes: Lanes) -> tuple[Array, Array]:
        """Return the transitions out of each position, and their covariates `(turns, p, lanes)`.

        The move out of a position follows the covariates of the next one. A position that lacks
        covariates keeps the last that were known.
        """
        known = held_through_gaps(block.covariates)
        covariates = lanes.lay_out(jnp.concatenate([known[:, 1:], known[:, -1:]], 1)).mT
        covariates = lax.optimization_barrier(jnp.where(jnp.isnan(covariates), 0, covariates))
        return self._moves(covariates), covariates

    def _count_moves(self, hidden: Hidden, weights: Array) -> Any:
        """Return the counts of moves and the gates' Newton sums, each with axes `(models, from)`.

        `weights` `(turns, models, lanes)` weights the move out of each position. The Newton sums
        are the gradient and the curvature of each gate's expected log-likelihood, which
        `_gate_sums` adds up.
        """
        scored = hidden.scored
        covariates = chosen(scored.covariates, self.used_covariates, 1)
        turns = max(block_size(4 * self.gate_cost) // weights.shape[2], 1)

        def of_model(moves: Array, smoothed: recursions.Smoothed, weights: Array) -> Any:
            """Add one model's `_gate_sums`, a few turns at a time, and convert the total."""

            def of_turns(arrays: tuple[Any, ...], is_new: Array) -> Any:
                """Return the sums of some turns. `is_new` flags those not yet counted."""
                moves, earlier, later, weights, covariates = arrays
                pairs = recursions.pair_posteriors(
                    moves, earlier, later, smoothed.is_exact, self.hard
                )
                return _gate_sums(
                    moves, pairs * (weights * is_new[:, None])[:, None, None], covariates
                )

            arrays = moves, smoothed.earlier, smoothed.later, weights, covariates
            return _gate_statistics(*sum_blocks(of_turns, arrays, turns))

        sums = over_models(of_model, (scored.transition,), (hidden.smoothed, weights))
        return jax.tree.map(lambda array: array.swapaxes(0, 1), sums)

    def _draw_paths(self, key: Array, component: Array, covariates: Any, length: int) -> Array:
        """Return paths `(rows, length)`, with each move drawn at the covariates of its end.

        `covariates` is `(rows, length, p)`, and `component` `(rows,)` names each row's model.

        `sample` draws these from the prior, and then the emissions along them.
        """
        rows, first_key = jnp.arange(len(component)), jax.random.fold_in(key, length)
        first = pick_in_rows(first_key, self.initial[component])

        def step(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            """Draw each row's next state. `inputs` is the position, and its covariates."""
            moves = self._moves(inputs[1].T[None])[component, 0, state, :, rows]
            state = pick_in_rows(jax.random.fold_in(key, inputs[0]), moves).astype(state.dtype)
            return state, state

        inputs = jnp.arange(1, length), held_through_gaps(covariates).swapaxes(0, 1)[1:]
        return jnp.concatenate([first[None], loops.scan(step, first, inputs)[1]]).T


def _gate_sums(moves: Array, counts: Array, covariates: Array) -> tuple[Array, ...]:
    """Return the sums over turns and lanes that one model's Newton step needs.

    `moves` holds the transitions `P`, and `counts` the weighted posterior `c` of each move; both
    are `(turns, from, to, lanes)`. `covariates` is `(turns, p, lanes)`. Let `u = (1, covariates)`,
    and let `n[i] = sum_j c[i, j]` be the weight that leaves state `i`. The three results are:

        counts     (from, to)           sum c[i, j]
        gradient   (from, to, 1 + p)    sum (c[i, j] - n[i] P[i, j]) u
        table      (from, 1 + pairs, f) first sum n[i] u u', and then for each pair of ends a < b
                                        sum n[i] P[i, a] P[i, b] u u'

    Of each symmetric `u u'`, the table holds only the `f` entries of the upper triangle.
    """
    columns = jnp.pad(covariates, ((0, 0), (1, 0), (0, 0)), constant_values=1)
    one, other = np.triu_indices(columns.shape[1])
    expected = lax.optimization_barrier(sum_over_states(counts) * moves)

    def against(features: Array, terms: Array) -> Array:
        """Return `(from, m, f)`: `terms` times `features`, summed over turns and lanes.

        `features` is `(turns, f, lanes)`, and `terms` is `(turns, from, m, lanes)`.
        """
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
    """Convert the totals of `_gate_sums` to the counts and statistics that `Gate.m_step` takes.

    There is a gate for each of the `k` states. Let `u = (1, covariates)`, and let `n[i]` be the
    weight that leaves state `i`. `counts` is `(from, to)`, and `gradient` `(from, to, 1 + p)`.
    `table` holds upper triangles: first of `sum n[i] u u'`, the `gram`, and then of
    `sum n[i] P[i, a] P[i, b] u u'` for each pair of ends `a < b`. In the result, the counts
    `(k, k)` have staying first. The gradient `(k, free)` and the curvature `(k, free, free)` cover
    the `free = (k - 1) (1 + p)` coefficients of the other moves. The curvature between moves `a`
    and `b` out of state `i` is `sum n[i] P[i, a] ((a == b) - P[i, b]) u u'`.
    """
    k, _, size = gradient.shape
    # Unpack each upper triangle into a symmetric matrix.
    place = np.zeros((size, size), int)
    place[np.triu_indices(size)] = range(table.shape[2])
    table = table[..., np.maximum(place, place.T)]
    gram, pairs = table[:, 0], jnp.zeros((k, k, k, size, size), table.dtype)
    pairs = pairs.at[:, *np.triu_indices(k, 1)].set(table[:, 1:])
    pairs += pairs.swapaxes(1, 2)
    # A move's own curvature is the total of its pairs with the others, in which nothing cancels.
    curvature = (-pairs).at[:, np.arange(k), np.arange(k)].set(pairs.sum(2))
    # Staying is each gate's reference, so only the other moves have free coefficients.
    states, moves = np.arange(k)[:, None], _staying_first(np.tile(np.arange(k), (k, 1)))[:, 1:]
    curvature = curvature[states[..., None], moves[:, :, None], moves[:, None]].swapaxes(2, 3)
    free = (k - 1) * size
    sums = GateStatistics(
        gradient=gradient[states, moves].reshape(k, free),
        curvature=curvature.reshape(k, free, free),
        gram=gram,
    )
    return _staying_first(counts), sums
