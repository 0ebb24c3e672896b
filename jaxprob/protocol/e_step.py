"""`EStep`, which does a model's work on one block of rows, and the options that choose one.

`Model.block_e_step` builds an E-step from a *stacked* model, whose arrays have a first axis of `k`
components. Scores and responsibilities are `(k, rows)`. One pass of EM, which
`fitting/loop/passes.py` runs, amounts to this:

    e_step = model.block_e_step(form, hard)
    for block in blocks:
        scores, hidden = e_step.infer(block)
        total += e_step.statistics(hidden, responsibilities)
    following, diagnostics = model.block_m_step(e_step.finish(total))

For the outermost model the responsibilities are the weights of the rows. A mixture or an HMM wraps
the E-step of its components, and multiplies those weights by its posterior. The verbs in `verbs/`
use the same object to score, draw, impute and classify.

A *score* is a log-density. A `Form` says which implementation of the E-step to build, and a `Hard`
what hard EM maximises over. An E-step states the numbers that it holds while it works on a row:
`row_cost`, and `entry_cost` more for each entry of the row. Blocks are sized by those. The
*classes* are the components of a mixture or the hidden states of an HMM, whose E-steps derive from
`ClassEStep`. A *search* runs EM from many starts at once, as the `lanes` of one stack.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxprob.numerics.execution.blocks import block_size
from jaxprob.protocol.blocks import Block, Values
from jaxprob.runtime.errors import lacks

# An expanded form that magnifies rounding by no more than this is as good as the direct one.
NEGLIGIBLE_CANCELLATION = 32.0


class Form(NamedTuple):
    """Which implementation of an E-step to build. All give the same answer, but for rounding.

    A model must respect `missing`. The other fields are hints, which it may ignore.

    Attributes:
        missing: whether blocks may hold NaN.
        expanded: whether squares such as `(x - mean)**2` may be multiplied out. That is faster, but
            the terms can cancel, so such an E-step sets `EStep.cancellation`.
        guarded: whether squares may be multiplied out only where they do not cancel. That takes
            longer to compile.
        whitened: whether the covariates are in their `Basis`, so that their products do not cancel.
        lanes: in a search, how many runs the stack holds, one after another. It is 0 elsewhere.

    >>> jp.protocol.Form(missing=True).expanded
    False
    """

    missing: bool = False
    expanded: bool = False
    guarded: bool = False
    whitened: bool = False
    lanes: int = 0

    @property
    def is_rough(self) -> bool:
        """Whether the pass only ranks the runs of a search, and so may ignore rare underflow.

        An HMM then takes a cheaper form of its forward-backward recursion. Only the passes of a
        search set `lanes` above 0.
        """
        return self.lanes > 0


class Hard(NamedTuple):
    """What an E-step maximises over, where EM proper would sum or integrate.

    The option `hard=True` of a fit sets both fields, and `hard="assignments"` only the first.

    Attributes:
        components: whether each row goes wholly to its likeliest class, or each sequence to its
            likeliest path of states.
        missing: whether each missing value is set to its mode, and then treated as observed.

    >>> jp.protocol.Hard(components=True)
    Hard(components=True, missing=False)
    """

    components: bool = False
    missing: bool = False


COMPLETE = Form()
"""The plain form for blocks with no missing value."""

INCOMPLETE = Form(missing=True)
"""The plain form for blocks that may hold NaN."""

SOFT = Hard()
"""EM proper, which maximises over nothing that is hidden."""

Sampler = Callable[[Array, Array, Array | None], Values]
"""A function that draws rows, from a key, a component `(rows,)` for each, and any covariates."""

ClassSampler = Callable[[Array, Array, Array | None], tuple[Values, Array]]
"""A `Sampler` that also gives the classes that it drew."""


class EStep(ABC):
    """A stack of `k` components, made ready to work on blocks of rows.

    A subclass must define `infer`, and for EM `statistics`. The other methods are optional. It is
    built and used inside one trace, so it may hold any arrays, and need not be a pytree.

    Attributes:
        row_cost: about how many numbers a row needs while it is worked on, for all the components
            together. It sets the size of a block.
        entry_cost: how many more it needs for each of its entries, if the model does not fix the
            width of a row, as for sequences.
        cancellation: for an expanded `Form`, the factor by which it magnifies rounding, as a
            scalar. It is `None` if the E-step expands nothing.

    >>> e_step = jp.Poisson(jnp.array([[1.0], [4.0]])).block_e_step()
    >>> scores, hidden = e_step.infer(jp.protocol.Block(jnp.zeros((3, 1))))
    >>> scores.round(3).tolist()
    [[-1.0, -1.0, -1.0], [-4.0, -4.0, -4.0]]
    """

    row_cost: int = 256
    entry_cost: int = 0
    cancellation: Array | None = None

    def cost(self, width: int) -> int:
        """Return about how many numbers a row needs while it is worked on.

        Verbs that plan their own blocks call this. A subclass should not override it, but set
        `row_cost` and `entry_cost`.

        Args:
            width: the number of entries in a row.
        """
        return self.row_cost + self.entry_cost * width

    def block_rows(self, width: int) -> int:
        """Return how many rows to put in a block, within the platform's budget of memory.

        Passes over the data call this. A subclass should not override it.

        Args:
            width: the number of entries in a row.
        """
        return block_size(self.cost(width))

    @abstractmethod
    def infer(self, block: Block) -> tuple[Array, Any]:
        """Return the scores `(k, rows)` of a block, and what is `hidden` behind them.

        A score is the log-density of a row's observed entries under one component. `hidden` is
        whatever `statistics`, `fill` and `fill_at_random` will need, such as the posterior over
        latent variables, or just the rows. Every pass calls this, and a subclass must define it.

        Args:
            block: the rows. Some may be padding, which has valid values and no weight. They hold
                NaN only if the E-step was built with `Form.missing`.
        """

    def statistics(self, hidden: Any, responsibilities: Array) -> Any:
        """Return the weighted sums of the sufficient statistics over a block, as any pytree.

        The sums of all the blocks are added, and go through `finish` to `Model.block_m_step`. A
        subclass must override this if EM fits its model. The default has no statistics.

        Args:
            hidden: the second result of `infer` for the block.
            responsibilities: `(k, rows)`, the weight that each component takes from each row. It
                includes the row's own weight, so it is zero for padding.
        """
        return ()

    def finish(self, statistics: Any) -> Any:
        """Convert the total statistics to what the M-step takes, which is the same for all forms.

        The sums of a fast `Form` may differ from those of the plain one until this has converted
        them. In the result, the first axis of every array follows the stack, so that a search can
        cut it up among its runs. A pass calls this once, after its last block. A subclass may
        override it, to keep work that is linear in the statistics out of the loop. A wrapper must
        hand it on.

        Args:
            statistics: the sum of the results of the method `statistics` over all the blocks.
        """
        return statistics

    def tempered(self, spreads: Array) -> "EStep":
        """Return a copy for annealing, which shares each row more evenly among its classes.

        Under a finite bound, the scores that its `infer` gives are no log-densities.
        `fitting/search/lanes.py` calls this. An E-step with classes may override it, as a mixture's
        does. The default cannot be annealed, and returns itself.

        Args:
            spreads: `(k,)`, with a bound for each model of the stack. It limits the standard
                deviation of a row's scores over the classes, in nats.
        """
        return self

    def draw(self, key: Array, component: Array, covariates: Array | None = None) -> Values:
        """Return random rows `(rows, d)`, each from its own component.

        `sample` reaches this through `sampler`. A subclass may override either of the two.

        Args:
            key: a JAX random key, for all the rows.
            component: `(rows,)`, the index in the stack of the component that each row comes from.
            covariates: `(rows, p)`, or `None` if there are none.
        """
        raise lacks(self, "draw", "drawing rows")

    def sampler(self, length: int | None) -> Sampler:
        """Return a function that has the arguments and the result of `draw`.

        `sample` and the bootstrap call this once, and call the result for each block. A subclass
        may override it, if it draws sequences or has tables to prepare. The default gives `draw`.

        A series with `lags`, whose positions depend on those before them, cannot be drawn at one
        position alone, as an HMM asks of its emissions. Its sampler gives a *recipe* for each
        position, from which `unrolled` then makes the sequences.

        Args:
            length: the length of the sequences to draw, or `None` for single rows or positions.
        """
        return self.draw

    def unrolled(self, key: Array, recipes: Array, given: Array | None = None) -> Array:
        """Return sequences `(rows, length, d)` from the recipes that `sampler` drew for them.

        A position of a series with `lags` depends on those before it. So `sampler` draws only its
        *recipe*, such as the component that it comes from, and this draws the values in order.
        `protocol/parts.py` calls it. The E-step of such a series must override it if it is to be
        drawn from, which `LaggedEStep` does.

        Args:
            key: a JAX random key, for all the sequences.
            recipes: `(rows, length, ...)`, with whatever the sampler chose for each position.
            given: `None`, or `(rows, length, d)`. Where it is not NaN, the sequences take its
                values.
        """
        raise lacks(self, "unrolled", "drawing a series with lags")

    def class_sampler(self, length: int | None) -> ClassSampler:
        """Return a function like that of `sampler`, which gives the rows and also their classes.

        That function takes a key, the index in the stack `(rows,)` of each row's model, and any
        covariates. The classes are `(rows,)`, or `(rows, length)` for hidden states. `sample` calls
        this when it is asked for them. A subclass must override it if its model has a
        `Model.class_count`.

        Args:
            length: the length of the sequences to draw, or `None` for single rows.
        """
        raise NotImplementedError

    def fill(self, hidden: Any, responsibilities: Array) -> Values:
        """Return the rows of a block, with the best guess for each missing value.

        That is the conditional mean, or for levels the likeliest one. Only the entries that are
        missing are used. `impute` without a key calls this, on an E-step that was built with
        `Form.missing`. A subclass may override it.

        Args:
            hidden: the second result of `infer` for the block.
            responsibilities: `(k, rows)`, the share of each component in each row's guess.
        """
        raise lacks(self, "fill", "filling in missing values")

    def fill_at_random(self, key: Array, hidden: Any, component: Array) -> Values:
        """Return the rows of a block, with a joint draw of the missing values of each.

        Only the entries that are missing are used. `impute` with a key calls this, on an E-step
        that was built with `Form.missing`. A subclass may override it.

        Args:
            key: a JAX random key, for all the rows.
            hidden: the second result of `infer` for the block.
            component: `(rows,)`, the index in the stack of the component that fills each row.
        """
        raise lacks(self, "fill_at_random", "drawing missing values")

    def classify(self, block: Block) -> tuple[Array, Array]:
        """Return the posterior over the classes, and log-densities `(rows,)`, for a stack of one.

        The posterior is `(rows, classes)`, or `(rows, length, classes)` if each position has a
        class. The verb `posterior` and the search call this. A subclass must override it if its
        model has a `Model.class_count`.

        Args:
            block: the rows. The posterior takes any known classes in its labels as given.
        """
        raise NotImplementedError

    def likeliest_classes(self, block: Block) -> tuple[Array, Array]:
        """Return the likeliest classes, and the scores `(rows,)`, for a stack of one.

        The classes are `(rows,)`, or `(rows, length)` for the likeliest path of hidden states. They
        are -1 where there is no answer. A mixture's score is the log-density of the row, over all
        its classes. An HMM's is the joint log-density of Viterbi's path and the sequence. `predict`
        calls this, and uses the scores to warn of impossible rows. A subclass must override it if
        its model has a `Model.class_count`.

        Args:
            block: the rows, with any covariates and labels.
        """
        raise NotImplementedError

    def class_weights(self, block: Block) -> Array:
        """Return the weight of each thing that has a class: `(rows,)`, or `(rows, length)`.

        `verbs/classes.py` weighs the posterior of `classify` by it. The default gives the weights
        of the rows. A subclass must override it if its classes belong to positions.

        Args:
            block: the rows, with their weights.
        """
        return block.weights


class ClassEStep(EStep):
    """The base of the E-step of a mixture or an HMM, whose classes are drawn along with the rows.

    A subclass defines `class_sampler`, and `sampler` drops the classes from its result.
    """

    def sampler(self, length: int | None) -> Sampler:
        """Return a function that draws rows as that of `class_sampler` does, but drops the classes.

        It takes a key, the index in the stack `(rows,)` of each row's model, and any covariates.
        `length` is that of the sequences to draw, or `None` for single rows.
        """
        draw = self.class_sampler(length)
        return lambda *arguments: draw(*arguments)[0]
