"""`MarkovChain`, a chain over a finite set of observed states, and its M-step.

`family.py` fits or starts it, `e_step.py` has its E-step, and the verbs of `markov/` query it. A
row of the data is a sequence, so its "columns" are positions. A *context* is the last `order`
states, as one number (`layout.py`). A chain is *homogeneous* if all its steps share one table. In
fitting it is *stacked*, with a leading axis of `k` chains (`protocol/model.py`).

A chain holds `initial`, with an axis for each of its first `order` states, and `transition`, with
those axes and one for the next state, after an axis of steps unless it is homogeneous. The fields
`pseudocount`, `unseen` and `initial_rule` are options of the M-step, `estimate`, and `names` are
those of the states. The rule `None` lets a sequence begin in any state that the data visits, and
`"free"` is plain maximum likelihood. Conditioning uses the subclass `_GivenStart`, whose
`_is_start_given` allows an observed first state that `initial` rules out.

`summary_arrays` yields the tables that `summary` prints. Its `Place` `at` knows the names of
columns and classes: `at.table(title, values, row names, column names)` labels an array, and
`within("unit")` keeps its confidence intervals between 0 and 1.
"""

import itertools
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.reading.states import checked_names
from jaxprob.models.sequences.discrete_chain.e_step import ChainEStep
from jaxprob.models.sequences.discrete_chain.layout import Layout
from jaxprob.models.sequences.discrete_chain.recursions import Chain, backward_pass
from jaxprob.models.tables.discrete.levels import as_codes, log_prior
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.constraints.domains import Distributions
from jaxprob.numerics.functions.logspace import has_vanished, ratio
from jaxprob.protocol.blocks import Columns
from jaxprob.protocol.capabilities import Adjusted, HasFirstState, HasStart, Restrictable
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place, by_step
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.declared import Axes, Declared, refined
from jaxprob.protocol.parameters.fields import parameter, static, strength
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import RowShape, Support, ValueSet
from jaxprob.runtime.errors import one_of, whole_number

UNSEEN = ("uniform", "stay")
"""Where a state may go that the data never leaves: anywhere alike, or nowhere."""


@pytree
class MarkovChain(Model, HasStart, HasFirstState, Restrictable):
    """A chain over the states 0, 1, 2 and so on.

    Attributes:
        initial: `(states,)`, the probabilities of the first state.
        transition: `[from, to]`, or `[step, from, to]` when it changes with time.
        order: how many states the next depends on. `initial` then has that many axes, for the
            first states jointly, and so does `from`, oldest first.
        pseudocount: what fitting adds to every count.
        unseen: what fitting makes of a state that is never left: `"uniform"` or `"stay"`.
        names: of the states, for data that holds them as text.
        initial_rule: how fitting estimates `initial`, as `markov_chain(..., initial=)` has it.

    >>> rain = jp.MarkovChain([1.0, 0.0], [[0.75, 0.25], [0.5, 0.5]])
    >>> np.exp(jp.log_prob(rain, [0, -1, 1])).round(4).tolist()
    [0.3125]
    """

    initial: Array = parameter("simplex", "states")
    transition: Array = parameter("simplex", "states", "states")
    order: int = static(default=1)
    pseudocount: Any = strength()
    unseen: str = static(default="uniform")
    names: tuple[str, ...] | None = static(default=None)
    initial_rule: str | None = static(default="free")

    _is_start_given: ClassVar[bool] = False

    def __post_init__(self) -> None:
        """Check the options and the names. The verbs check the arrays when they get the chain."""
        super().__post_init__()
        one_of("unseen", self.unseen, UNSEEN)
        one_of("initial_rule", self.initial_rule, (None, "free"))
        if self.names is not None:
            object.__setattr__(self, "names", checked_names(self.names, self.initial.shape[-1]))

    @property
    def chain_sizes(self) -> Layout:
        """The `Layout` by which sequences are coded and counted for this chain's tables.

        The layout holds the number of states, the order, and the number of steps, or `None` if the
        chain is homogeneous. The model may have leading axes.
        """
        is_homogeneous = self.transition.ndim == self.initial.ndim + 1
        steps = None if is_homogeneous else self.transition.shape[-self.order - 2]
        return Layout(self.initial.shape[-1], self.order, steps)

    @property
    def recursion_arrays(self) -> Chain:
        """The arrays as `recursions.py` takes them, with the axes of past states made one.

        The E-step and the verbs run their forward, backward and Viterbi passes on this form.
        """
        states, order, steps = self.chain_sizes
        initial = self.initial.reshape(*self.initial.shape[:-order], states**order)
        table = self.transition.reshape(*self.transition.shape[: -order - 1], states**order, states)
        return Chain(
            initial=initial,
            table=table,
            order=order,
            homogeneous=steps is None,
            is_start_given=self._is_start_given,
        )

    def declared_fields(self) -> list[Declared]:
        """Declare the arrays' axes and constraints, by which they are checked, counted and moved.

        Both get an axis for each past state, and `transition` any axis of steps. `initial` sums to
        1 over all its `order` axes together, and `transition` over its last.
        """
        past = ("states",) * whole_number("order", self.order, 1)
        steps = self.transition.shape[self.initial.ndim - self.order : -self.order - 1][:1]
        axes: Axes = (*steps, *past, "states")
        initial, transition = (Distributions(self.order), past), (Distributions(), axes)
        return refined(super().declared_fields(), initial=initial, transition=transition)

    def first_state_fields(self) -> tuple[str, ...]:
        """Name the first state's fields, which simulation refits if `initial_rule` is `None`.

        A fit under that rule can widen the first state, so that a new sequence may begin anywhere.
        Simulated sequences should instead begin as those of the data do.
        """
        return ("initial",)

    def given_first_states(self) -> "MarkovChain":
        """Return a copy that can be conditioned on first states which `initial` rules out.

        A fitted chain may give no probability to a state in which no sequence began, yet a user may
        ask what follows it. Conditioning and forecasts therefore use this copy.
        """
        return _GivenStart(**vars(self))

    def data_support(self) -> Support:
        """Describe the data for `data/` to read and check: sequences of the chain's states.

        Their `width` is the greatest length that the tables reach, or `None` for any length.
        """
        states, order, steps = self.chain_sizes
        shape = RowShape(width=None if steps is None else steps + order, order=order)
        return Support(ValueSet("level", states, self.names), shape)

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Return the E-step that scores, counts, draws and fills sequences under this stack.

        `form` holds flags that choose an implementation, and only `form.missing` matters here. The
        flag allows gaps in the sequences, which the default, `COMPLETE`, does not. Under
        `hard.missing` the gaps take their likeliest states, while the default, `SOFT`, sums over
        them.
        """
        return ChainEStep(self.recursion_arrays, self.chain_sizes, form, hard)

    def block_m_step(self, statistics: tuple[Array, Array]) -> tuple["MarkovChain", Diagnostics]:
        """Return the chains whose probabilities are in proportion to `counts + pseudocount`.

        `statistics` holds the expected counts of first contexts and of transitions. `estimate` has
        the rules for states that were never first, or never left. The `Diagnostics`, which would
        report a collapse, are always empty.
        """
        following = estimate(statistics, self.chain_sizes, self, self.initial_rule)
        changes = {"initial": following.initial, "transition": following.transition}
        return self.with_parameters(changes), Diagnostics()

    def prior_log_density(self) -> Array | float:
        """Return `pseudocount * sum(log p)`, without the zeros that `unseen="stay"` can make.

        The fit adds this to the log-likelihood, so that the smoothed M-step maximises its
        objective.
        """
        is_counted = self.transition > 0 if self.unseen == "stay" else True
        of_moves = log_prior(self.transition, self.pseudocount, is_counted)
        return log_prior(self.initial, self.pseudocount, is_valid=True) + of_moves

    def mean_vector(self) -> Array:
        """Refuse the verbs `mean` and `covariance`, since no one answer holds for all positions."""
        raise ValueError("the moments of a chain depend on the position: use markov.marginals")

    covariance_matrix = mean_vector

    def marginal(self, columns: Columns) -> "MarkovChain":
        """Return the chain over the positions `columns`, for the verb `marginal`.

        This conditions on nothing. A `_GivenStart` stays one if position 0 is kept.
        """
        chain = self.condition((), jnp.zeros(0), columns)
        return chain.given_first_states() if self._is_start_given and columns[0] == 0 else chain

    def condition(self, columns: Columns, values: Array, rest: Columns) -> "MarkovChain":
        """Return the chain over the positions `rest`, given `values` at the positions `columns`.

        The result changes with time: it has a table for each pair of neighbours in `rest`.
        """
        if self.order > 1 or list(rest) != sorted(rest):
            raise ValueError(
                "only a first-order chain, at positions in increasing order, is again a chain: "
                "use markov.marginals or impute"
            )
        x = jnp.full(max(*columns, *rest, 0) + 1, -1, jnp.int32)
        x = x.at[np.array(columns, int)].set(as_codes(jnp.asarray(values)))
        chain = jax.tree.map(jnp.asarray, self).recursion_arrays
        initial, transition = _at_positions(chain, x, np.array(rest))
        return MarkovChain(
            initial=initial,
            transition=transition,
            order=1,
            pseudocount=self.pseudocount,
            unseen=self.unseen,
            names=self.names,
            initial_rule=self.initial_rule,
        )

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield the tables of `initial` and `transition`, with a row for each context.

        States take the chain's own names, or else those of the data's levels, or else numbers.
        """
        count, order, steps = self.chain_sizes
        states = self.names or next(iter(at.names.levels.values()), ()) or range(count)
        states = states if len(states) == count else range(count)
        pasts = [
            ", ".join(map(str, past)) if order > 1 else past[0]
            for past in itertools.product(states, repeat=order)
        ]
        yield at.table("initial", self.initial, pasts).within("unit")
        yield at.table("transition", self.transition, by_step(pasts, steps), states).within("unit")


@pytree
class _GivenStart(MarkovChain, Adjusted):
    """A chain for conditioning, in which any observed first states are possible (`Chain.start`)."""

    _is_start_given = True

    def plain_form(self) -> MarkovChain:
        """Return the ordinary chain with the same fields, which a verb may hand to the user."""
        return MarkovChain(**vars(self))


def frequencies(counts: Array) -> Array:
    """Return `counts` over their total along the last axis, or the uniform if that is zero.

    The M-step normalises its counts by this, and conditioning its reweighted tables.
    """
    return ratio(counts, counts.sum(-1, keepdims=True), 1 / counts.shape[-1])


def estimate(
    counts: tuple[Array, Array], layout: Layout, options: Any, initial_rule: str | None
) -> MarkovChain:
    """Return the stack of chains that these counts give. This is the M-step.

    Apart from the exceptions below, each probability is `count + pseudocount` over the total of its
    distribution, and a distribution with no counts is uniform.

    Args:
        counts: of first contexts `(k, contexts)`, and of transitions `(k, contexts, states)`, which
            have an axis of steps after `k` if the chain changes with time.
        layout: the sizes of the tables.
        options: a chain or its family, for `pseudocount`, `unseen` and `names`. With
            `unseen="stay"`, a context that is never left repeats its last state.
        initial_rule: with `None`, a context's count as the first is at least its share of all the
            visits. That holds only for a homogeneous chain with no pseudocount.
    """
    (first, moves), extra = counts, jnp.reshape(options.pseudocount, (-1, 1))
    if initial_rule is None and layout.steps is None:
        # Summing over the oldest state gives the moves into each context.
        visits = first + moves.reshape(len(moves), layout.states, -1).sum(1)
        # No share exceeds 1, so this leaves the count of a state that was seen first as it is.
        first = jnp.maximum(first, (extra == 0) * ratio(visits, visits.sum(1, keepdims=True)))
    initial, table = (
        frequencies(count + jnp.expand_dims(extra, range(2, count.ndim)))
        for count in (first, moves)
    )
    if options.unseen == "stay":
        last_states = jnp.arange(table.shape[-2]) % layout.states
        stays = jnp.broadcast_to(
            last_states[:, None] == jnp.arange(layout.states)[None], table.shape
        )
        table = jnp.where(has_vanished(moves.sum(-1, keepdims=True)), stays, table)
    axes = (layout.states,) * layout.order
    transition = table.reshape(*table.shape[:-2], *axes, layout.states)
    return MarkovChain(
        initial=initial.reshape(-1, *axes),
        transition=transition,
        order=layout.order,
        pseudocount=options.pseudocount,
        unseen=options.unseen or "uniform",
        names=options.names,
        initial_rule=initial_rule,
    )


def _at_positions(chain: Chain, x: Array, positions: np.ndarray) -> tuple[Array, Array]:
    """Return the chain that a first-order `chain` makes at `positions`, given the evidence `x`.

    That is the probabilities `(states,)` at the first of them, and the transitions
    `(len(positions) - 1, states, states)` between them. Given the evidence, each step's table is in
    proportion to `table[i, j] * ahead[j]`, where `ahead` is the backward pass. A *span* is the
    product of those tables from one kept position to the next.
    """
    ahead, identity = backward_pass(chain, x), jnp.eye(chain.states, dtype=chain.table.dtype)
    # Step t - 1 ends at position t. Each kept position has a slot; the others write past the end.
    slots = np.full(len(x), len(positions))
    slots[positions] = np.arange(len(positions))

    def step(
        state: tuple[Array, Array], matrix: Array, inputs: tuple[Array, Array]
    ) -> tuple[Any, None]:
        """Multiply in one more table. At a kept position, store the span and begin the next.

        `matrix` is the chain's own table at this step. `state` holds the product since the last
        kept position, and the spans so far. `inputs` holds the row of `ahead` and the slot of the
        position that this step enters.
        """
        (since_kept, spans), (likelihoods, slot) = state, inputs
        product = matmul(since_kept, frequencies(matrix * likelihoods[None]))
        spans = spans.at[slot].set(product, mode="drop")
        return (jnp.where(slot < len(positions), identity, product), spans), None

    spans = jnp.broadcast_to(identity, (len(positions), *identity.shape))
    spans = chain.scan(step, (identity, spans), (ahead[1:], jnp.asarray(slots[1:])))[0][1]
    # The first span leads from position 0 to the first kept position.
    return matmul(frequencies(chain.start(x) * ahead[0]), spans[0]), spans[1:]
