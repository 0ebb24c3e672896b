"""The family `markov_chain`: its fit by counting, and its start for EM.

A lone chain on complete sequences is fitted in one pass, by `own_solver`. A mixture, or values
missing inside a sequence, make `fitting/` take `block_start` and run EM.

The family holds the user's options: the number of `states` and any `names` for them; the `order`,
or how many states the next depends on; whether it is `homogeneous`, with one table for all steps; a
`pseudocount` for every count; and the rules for states that are never left (`unseen`) or never
first (`initial`). `model.estimate` turns counts into chains under those.

A *context* is the last `order` states. A transition is a context and the next state, and its *code*
is its index among the *cells* of the flattened table. A `Layout` holds the tables' sizes, and
counts first contexts and transitions that are observed *whole*, with no state missing.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.states import checked_names
from jaxprob.models.sequences.discrete_chain.layout import Layout
from jaxprob.models.sequences.discrete_chain.model import UNSEEN, MarkovChain, estimate, frequencies
from jaxprob.models.tables.discrete import levels
from jaxprob.models.tables.discrete.levels import as_codes
from jaxprob.numerics.columns import column_means
from jaxprob.numerics.execution.blocks import block_size, long_sum, sum_blocks
from jaxprob.numerics.functions.logspace import ratio, safe_log
from jaxprob.numerics.limits import MOST_ORDER, MOST_PARAMETERS, require_size
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Block, Sample
from jaxprob.protocol.capabilities import HasSolver
from jaxprob.protocol.family import Family
from jaxprob.protocol.parameters.pytree import unstack
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.results.solver import Solver, closed_form
from jaxprob.protocol.support import RowShape, Support, ValueSet
from jaxprob.runtime.errors import numeric_option, one_of, whole_number
from jaxprob.runtime.numeric_options import is_number

# A start takes this share of each group's frequencies from those of all the rows, and this share of
# those from the uniform, since EM never leaves a zero.
_START_SMOOTHING = 0.1
# A start compares sequences by how often they make each transition, folded into this many bins.
_START_BINS = 251


@dataclasses.dataclass(frozen=True)
class markov_chain(Family[MarkovChain], HasSolver):
    """The family of `MarkovChain` models.

    Data is `(n, length)`, one sequence `(length,)`, or a list of sequences of any lengths. There
    is no floor on the probabilities.

    Args:
        states: how many there are.
        order: how many states the next depends on.
        homogeneous: whether all steps share one table, so that any length can be scored.
        pseudocount: added to every count, those of the first states included.
        unseen: where a state goes that the data never leaves. `"stay"` makes it absorbing, and
            `"uniform"` sends it anywhere. So does the default, which warns without a pseudocount.
        names: a text for each state, so that data may hold those. Without them, text must show
            every state, and is numbered in sorted order.
        initial: with `None`, a state that is visited but never first counts as its share of the
            positions, so that a new sequence may start there. `"free"` is plain maximum likelihood,
            as it is with a pseudocount and for a chain that changes with time.

    >>> funnel = jp.markov_chain(2, unseen="stay", names=["cart", "paid"])
    >>> jp.fit(jax.random.key(0), funnel, ["cart"] * 4 + ["paid"]).model.transition.tolist()
    [[0.75, 0.25], [0.0, 1.0]]
    """

    states: int
    order: int = 1
    homogeneous: bool = True
    pseudocount: float = 0.0
    unseen: str | None = None
    names: Any = None
    initial: str | None = None

    numeric_options = ("pseudocount",)

    def __post_init__(self) -> None:
        """Check the options, and refuse tables that are too large even for a single step."""
        object.__setattr__(self, "states", whole_number("states", self.states, 1))
        object.__setattr__(self, "order", whole_number("order", self.order, 1, MOST_ORDER))
        object.__setattr__(self, "pseudocount", numeric_option("pseudocount", self.pseudocount))
        one_of("homogeneous", self.homogeneous, (False, True))
        one_of("unseen", self.unseen, (None, *UNSEEN))
        one_of("initial", self.initial, (None, "free"))
        object.__setattr__(self, "names", checked_names(self.names, self.states))
        self.chain_sizes(self.order + 1)

    def chain_sizes(self, length: int, k: int = 1) -> Layout:
        """Return the `Layout` for sequences of `length`. Raise if `k` such chains are too large.

        A chain that changes with time has a table for each of `length - order` steps. The fit and
        the starts count by the result, so they raise here before any table is made.
        """
        layout = Layout(
            self.states, self.order, None if self.homogeneous else max(length - self.order, 0)
        )
        size = k * layout.cells * (layout.steps or 1)
        advice = "use fewer states, a lower order or a homogeneous chain"
        require_size("the transition tables", size, MOST_PARAMETERS, advice)
        return layout

    def data_support(self) -> Support:
        """Describe the data for `data/` to read and check: sequences of `states` levels.

        `is_by_position` forbids padding their length, since each step then has its own table.
        `expects_departures` asks for a warning of a state that is never left, unless an option has
        said what becomes of one. `is_number` is false for the default pseudocount, a plain 0.0.
        """
        shape = RowShape(
            order=self.order,
            is_by_position=not self.homogeneous,
            expects_departures=self.unseen is None and not is_number(self.pseudocount),
        )
        return Support(ValueSet("level", self.states, self.names), shape)

    def own_solver(self, key: Array, rows: Rows) -> Solver:
        """Return the closed form: with nothing missing, counting is the whole fit.

        A fit asks for this in place of EM if its data, `rows`, is complete. Nothing is random, so
        `key` is not used. `closed_form` wraps the finished model as a solver, so that it is
        reported as any fit is.
        """
        return closed_form(*self._count(rows))

    @reduces_rows
    def _count(self, rows: Rows) -> tuple[Any, ...]:
        """Fit a chain by counting, and return the four arguments of `closed_form`.

        They are the model, its log-likelihood `sum(count * log p)`, that plus the prior's term, and
        empty diagnostics. Rows with no weights are counted exactly, in integers. `rows` holds all
        the sequences, and `rows.total` adds up a function of its blocks. `reduces_rows` compiles
        the method.
        """
        layout = self.chain_sizes(rows.lengths[0])

        def count(block: Block) -> tuple[Array, Array]:
            """Return a block's weighted counts of first contexts and transitions, for one chain."""
            x, weights = block.values, block.weights
            return layout.count_weighted(as_codes(x), weights[None])

        if rows.weights is None:
            counts = jax.tree.map(
                lambda total: total[None].astype(working_dtype()), layout.count_rows(rows)
            )
        else:
            counts = rows.total(count, block_size(8 * rows.width))
        model = estimate(counts, layout, self, self.initial)
        pairs = zip(counts, (model.initial, model.transition), strict=True)
        first, rest = (long_sum(n.ravel() * safe_log(p.ravel(), 0)) for n, p in pairs)
        total = first + rest
        return unstack(model), total, total + model.prior_log_density(), Diagnostics()

    def start_features(self, block: Block, weights: Array) -> Array:
        """Return centred features `(rows, f)` by which a mixture groups whole sequences.

        `block.values` holds the sequences, and `weights` `(rows,)` weights them in the centring.
        The features are the roots of the frequencies of a sequence's transitions, whose codes are
        taken modulo `_START_BINS`. A chain that changes with time takes indicators of the state at
        each position.
        """
        x = block.values
        if not self.homogeneous:
            return levels.embed(x, weights, self.states)
        layout = self.chain_sizes(x.shape[1])
        codes, bins = layout.transitions(as_codes(x)), min(layout.cells, _START_BINS)
        codes = jnp.where(codes < layout.cells, codes % bins, bins)
        counts = jax.vmap(lambda row: jnp.zeros(bins, x.dtype).at[row].add(1, mode="drop"))(codes)
        # The root of a frequency has about the same noise at every size; 2 matches other columns.
        features = 2 * lax.sqrt(ratio(counts, counts.sum(1, keepdims=True), jnp.nan))
        return features - column_means(features, weights)[None]

    def block_start(self, key: Array, sample: Sample) -> MarkovChain:
        """Return a chain for each group, from its smoothed counts of what is observed whole.

        The family's pseudocount and its rule for first states take effect only from the first
        M-step.

        `sample.weights` `(k, rows)` is the weight that each of the `k` groups takes from each
        sequence of `sample.values`. Nothing here is random, so `key` is not used.
        """
        layout = self.chain_sizes(sample.values.shape[1], len(sample.weights))

        def count(arrays: tuple[Array, Array], is_new: Array) -> tuple[Array, Array]:
            """Return each group's counts in a block of sequences, whose weights are `(rows, k)`.

            `arrays` holds the sequences and those weights. Blocks may overlap, and `is_new` flags
            the rows that no earlier one has counted.
            """
            x, weights = arrays
            return layout.count_weighted(as_codes(x), (weights * is_new[:, None]).T)

        def smoothed(counts: Array) -> Array:
            """Return each group's frequencies, drawn towards those of all rows and the uniform.

            `counts` has the groups first and the outcomes last. EM could never leave a zero.
            """
            overall = frequencies(counts.sum(0, keepdims=True))
            overall = (1 - _START_SMOOTHING) * overall + _START_SMOOTHING / counts.shape[-1]
            estimated = ratio(counts, counts.sum(-1, keepdims=True), overall)
            return (1 - _START_SMOOTHING) * estimated + _START_SMOOTHING * overall

        size = block_size(8 * sample.values.shape[1])
        counts = jax.tree.map(smoothed, sum_blocks(count, (sample.values, sample.weights.T), size))
        chains = estimate(counts, layout, dataclasses.replace(self, pseudocount=0.0), "free")
        return dataclasses.replace(chains, pseudocount=self.pseudocount, initial_rule=self.initial)
