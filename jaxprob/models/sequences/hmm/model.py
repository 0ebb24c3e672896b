"""The `HMM`, a hidden chain of states that each emit a row, and its M-step.

`family.py` starts it and `e_step.py` has its E-step. `HMMBase` holds all that it shares with the
`GatedHMM` of `gated.py`, and is what `markov/` and `plot/` test for.

In fitting, a model is *stacked* (`protocol/model.py`): `initial` is `(models, states)`, and the
arrays of `emissions` begin with those two axes. A row of the data is a whole sequence, and each of
its *positions* is a row for the emissions.

An `HMM` holds `initial`, `transition` `(..., from, to)`, the model `emissions`, and a `pseudocount`
that the M-step adds to its counts. Under the `initial_rule` `"free"`, `initial` follows the counts
of first states. `None` adds one imaginary sequence that starts as the states are occupied, and
`"stationary"` ties `initial` to the transitions. `imaginary_rows` is any prior that keeps the
emissions from collapsing. A *search*, which runs EM from many starts, sets it, and the base
`KeepsImaginaryRows` applies it. A *lone* model is not stacked.

The E-step's `statistics` hold expected counts: `initial` of first states, `transition` of moves,
and `occupancy` `(models, states)` of positions, beside the statistics of the `emissions`. `HMMBase`
leaves four methods on the transitions to its subclasses, since a `GatedHMM` has no one matrix. An
M-step's *diagnostics* count the states that are empty or have collapsed, for the fit's status.

`summary_arrays` yields the tables that `summary` prints. Its `Place` `at` knows the names of
columns and classes: `at.table(title, values, row names, column names)` labels an array.
`at.within(states)` is the place of arrays with an axis of states, and a table's `within("unit")`
keeps its confidence intervals between 0 and 1.
"""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.models.class_priors import ConstantWeights
from jaxprob.models.sequences.hmm.e_step import HMMEStep, HMMStatistics, emitted, with_windows
from jaxprob.models.sequences.hmm.positions import sample_positions
from jaxprob.models.sequences.hmm.stationary import StationaryWeights, stationary_of
from jaxprob.models.wrappers.kept_rows import KeepsImaginaryRows
from jaxprob.models.wrappers.mixture.base import EMPTY_WEIGHT
from jaxprob.models.wrappers.mixture.model import Mixture
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.constraints.bijectors import Free
from jaxprob.numerics.constraints.domains import Derived, Distributions
from jaxprob.numerics.execution import loops
from jaxprob.numerics.functions.logspace import has_vanished, ratio, safe_log
from jaxprob.protocol.blocks import Sample
from jaxprob.protocol.capabilities import Alignable, HasFirstState, Reorderable, Restrictable
from jaxprob.protocol.e_step import COMPLETE, SOFT, Form, Hard
from jaxprob.protocol.family import Family
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.declared import Declared, merge_axes, refined, split_axis
from jaxprob.protocol.parameters.fields import kept_prior, parameter, static, strength, submodel
from jaxprob.protocol.parameters.parametric import Masks
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import Support
from jaxprob.runtime.errors import one_of
from jaxprob.runtime.numeric_options import is_number

# A model does not know how long its sequences are. Its rough shares of the states, which set the
# scale of acceleration, take them to have this many positions.
_USUAL_LENGTH = 32

INITIAL_RULES = None, "free", "stationary"
"""The ways to estimate the first state's probabilities, which `hmm` describes."""


class HMMBase(KeepsImaginaryRows, Alignable, HasFirstState, Restrictable, Reorderable):
    """The base of HMMs. A subclass declares `initial`, its transitions' fields, and `emissions`."""

    initial: Array
    emissions: Any
    initial_rule: str | None
    pseudocount: Any = 0.0

    has_hidden_states: ClassVar[bool] = True

    @property
    def _usual_transition(self) -> Array:
        """A typical transition matrix `(..., from, to)`, which each subclass must supply.

        `_occupancy` runs the chain by it, to guess the states' shares of the positions with no
        data.
        """
        raise NotImplementedError

    def _next_transitions(
        self, statistics: HMMStatistics, first: Array
    ) -> tuple[Self, Diagnostics]:
        """Return a copy after the M-step of the transitions alone, and its diagnostics.

        `first` `(models, states)` holds the counts of first states, on which a stationary start
        makes the transitions depend.
        """
        raise NotImplementedError

    def _in_order(self, order: Array) -> dict[str, Array]:
        """Return the fields of a lone model's transitions, with the states in this `order`.

        `aligned_with` renumbers the states by it: the old state `order[i]` becomes state `i`.
        """
        raise NotImplementedError

    @property
    def _inner(self) -> Model:
        """The emissions, which are the model that this one wraps.

        The base `KeepsImaginaryRows`, which mixtures share, reads this to put its prior on them.
        """
        return self.emissions

    @property
    def emission_stack(self) -> Model:
        """The emissions of a stack of HMMs, as one stack of `models * states` components.

        The E-step can then score a position under every state of every model at once.
        """
        return merge_axes(self.emissions, 2)

    @property
    def _occupancy(self) -> Array:
        """A rough share `(..., states)` of the positions that each state has, found with no data.

        It is the chain's distribution, averaged over `_USUAL_LENGTH` positions, from a start that
        is halfway between `initial` and the uniform.

        Those shares stand in for the data's in `row_information`, the prior and `aligned_with`.
        """
        transition = self._usual_transition

        def add(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            """Add the distribution `now` to the running `average`, and take it one step on."""
            now, average = state
            return matmul(now, transition), average + now / _USUAL_LENGTH

        start = (self.initial + 1 / self.class_count())[..., None, :] / 2
        return loops.fori_loop(0, _USUAL_LENGTH, add, (start, 0 * start))[1][..., 0, :]

    def check_shapes(self, batch: tuple[int, ...]) -> None:
        """Raise for bad shapes, for emissions of sequences, or for unequal covariate counts.

        `batch` holds the sizes of any leading axes. `covariate_support` is called only because it
        raises if the gates and the emissions take different numbers of covariates.
        """
        super().check_shapes(batch)
        require_rows(self.emissions)
        if covariates := self.covariate_support():
            covariates.require_positions(covariates.columns)

    def data_support(self) -> Any:
        """Describe the data for `data/` to read: sequences of the rows that the emissions take.

        A `Support` says what values and shapes a model takes, and `Support.emitted` turns that of a
        row into that of sequences of such rows. A product of emissions has a dict of them.
        """
        return jax.tree.map(Support.emitted, self.emissions.data_support())

    def covariate_support(self) -> Support | None:
        """Describe the emissions' covariates, as one row for each position, or return `None`.

        `data/` reads the user's covariates by the result. `Support.emitted` turns the description
        of one row into that of sequences of such rows.
        """
        return jax.tree.map(Support.emitted, self.emissions.covariate_support())

    def class_count(self) -> int:
        """Return the number of states, which are the classes that labels and `predict` name."""
        return self.initial.shape[-1]

    def first_state_fields(self) -> tuple[str, ...]:
        """Name the first state's fields, which simulation refits if `initial_rule` is `None`.

        A fit under that rule can widen the first state, so that a new sequence may begin anywhere.
        Simulated sequences should instead begin as those of the data do.
        """
        return ("initial",)

    def _with_pseudocount(self, counts: Array, old: Array) -> Array:
        """Return `counts` plus the pseudocount, and zero wherever the probability `old` is zero.

        Both have the models first. The zeros keep a forbidden start or move forbidden in the
        M-step.
        """
        extra = jnp.reshape(self.pseudocount, (-1, *(1,) * (old.ndim - 1)))
        return jnp.where(old > 0, counts + extra, 0)

    def block_m_step(self, statistics: HMMStatistics) -> tuple[Self, Diagnostics]:
        """Return the next models, from the expected counts of `HMMEStep.statistics`.

        The emissions take their own M-step, and the transitions `_next_transitions`. The first
        state's probabilities depend on `initial_rule`:

            "free"         in proportion to statistics.initial + pseudocount
            None           the same, plus one imaginary sequence: occupancy / sum(occupancy)
            "stationary"   the stationary distribution of the next transitions

        A state with almost none of the occupancy is reported as empty.
        """
        first, occupancy = statistics.initial, statistics.occupancy
        shares = ratio(occupancy, occupancy.sum(1, keepdims=True))
        first = self._with_pseudocount(
            first + shares if self.initial_rule is None else first, self.initial
        )
        following, of_transitions = self._next_transitions(statistics, first)
        emissions, diagnostics = self.inner_stack_for_m_step().block_m_step(statistics.emissions)
        changes = {"emissions": split_axis(emissions, first.shape)}
        if self.initial_rule != "stationary":
            changes["initial"] = ConstantWeights(self.initial).m_step(first, None)[0].weights
        is_empty = occupancy < EMPTY_WEIGHT * occupancy.sum(1, keepdims=True)
        diagnostics += of_transitions + Diagnostics(empty=is_empty.sum())
        return following.with_parameters(changes), diagnostics

    def weight_of_positions(self, statistics: HMMStatistics) -> Array:
        """Return the total weight of the positions, as the size of the data.

        A fit has converged when a step gains less than its option `tol` for each unit of this size.
        """
        return statistics.occupancy.sum()

    def prior_log_density(self) -> Array | float:
        """Return the emissions' prior, with a term for the imaginary sequence of the rule `None`.

        A fit adds the result to the log-likelihood. That term, `sum(occupancy * log initial)`, adds
        to gradients and curvatures but has the value zero. The occupancy changes from step to step,
        so counting the value would make the objective waver.
        """
        prior = super().prior_log_density()
        if self.initial_rule is None:
            pull = (lax.stop_gradient(self._occupancy) * safe_log(self.initial, 0)).sum()
            prior += pull - lax.stop_gradient(pull)
        return prior

    def row_information(self) -> dict[str, Array]:
        """Return how much one position, and not one sequence, tells of each field.

        A state's transitions and emissions are informed by its share of the positions, and
        `initial` by one position in `_USUAL_LENGTH`.

        Acceleration multiplies a change to a field by the root of its entry `(models, states)`, so
        that a rare state's noisy parameters do not dominate the size of a step.
        """
        shares = self._occupancy
        first = jnp.full_like(shares, 1 / _USUAL_LENGTH)
        return {"initial": first, "transition": shares, "emissions": shares}

    def aligned_with(self, reference: Self, sample: Sample | None) -> Self:
        """Return the model with its states in the order that best matches those of `reference`.

        Each HMM is treated as a mixture of its emissions, and states are paired by the sampled
        positions that they share. Without a sample they keep their order.

        The bootstrap aligns each refit so, to compare its parameters with the first fit's. Neither
        model is stacked, and `sample` holds sequences of the data.
        """
        if sample is not None:
            block = emitted(sample.block, self.emissions.covariate_support() is not None)
            block = with_windows(block, self.data_support())
            stacked = sample._replace(block=block, weights=sample.weights[None])
            sample = sample_positions(stacked, 1)[0]
            sample = sample._replace(weights=sample.weights[0])
        ours, theirs = (Mixture(model._occupancy, model.emissions) for model in (self, reference))
        order, aligned = ours.paired_with(theirs, sample)
        return self.in_order(order).with_parameters({"emissions": aligned.components})

    @property
    def reorderable_count(self) -> int:
        return self.class_count()

    def in_order(self, order: Array) -> Self:
        initial, emissions = jax.tree.map(
            lambda array: array[order], (self.initial, self.emissions)
        )
        changes = {"initial": initial, "emissions": emissions}
        return self.with_parameters(changes | self._in_order(order))

    def marginal(self, columns: Any) -> Self:
        """Return a lone model's HMM of only these `columns` of a row, for the verb `marginal`.

        The chain stays as it is. Any imaginary rows are dropped, since they have all the columns.
        """
        emissions = jax.vmap(lambda emission: emission.marginal(columns))(self.emissions)
        return self.with_parameters({"emissions": emissions, "imaginary_rows": None})

    def mean_vector(self) -> Array:
        """Refuse the verbs `mean` and `covariance`, since no one answer holds for all positions."""
        raise ValueError(
            "the moments of an HMM depend on the position: take those of "
            "Mixture(markov.stationary(model), model.emissions)"
        )

    covariance_matrix = mean_vector

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        states = at.class_names(self.class_count())
        yield at.within(states).table("initial", self.initial).within("unit")
        yield from self._summary_of_transitions(at, states)
        yield from self.emissions.summary_arrays(at.within(states))

    def _summary_of_transitions(self, at: Place, states: list[Any]) -> Iterator[NamedArray]:
        """Yield the parameters of the moves between the `states`, which are given by name.

        Each subclass must supply this, and `summary_arrays` puts its tables between those of the
        first state and of the emissions.
        """
        raise NotImplementedError


@pytree
class HMM(HMMBase):
    """A hidden Markov model. Its rows are sequences.

    Attributes:
        initial: `(states,)`, the probabilities of the first state.
        transition: `[from, to]`. Zeros here and in `initial` stay zero under fitting.
        emissions: one model of rows, whose arrays have a leading axis of states.
        pseudocount: what fitting adds to the count of each first state and transition.
        initial_rule: how fitting estimates `initial`, as `hmm(..., initial=)` has it.
        imaginary_rows: as in a `Mixture`.

    >>> model = jp.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], jp.Poisson([[1.0], [9.0]]))
    >>> jp.predict(model, [0, 1, 4, 1, 8, 11]).tolist()
    [0, 0, 0, 0, 1, 1]
    """

    initial: Array = parameter("simplex", "states")
    transition: Array = parameter("simplex", "states", "states")
    emissions: Any = submodel("states")
    pseudocount: Any = strength()
    initial_rule: str | None = static(default="free")
    imaginary_rows: Any = kept_prior(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("initial_rule", self.initial_rule, INITIAL_RULES)

    @property
    def _usual_transition(self) -> Array:
        """The matrix from which the states' usual shares are guessed: here, the only one.

        `_occupancy` runs the chain by it, since acceleration and priors need those shares with no
        data.
        """
        return self.transition

    def _in_order(self, order: Array) -> dict[str, Array]:
        """Return `transition` by name, with the old state `order[i]` renumbered as `i`.

        `aligned_with` stores the result, to match the states of a bootstrap's refit to those of the
        first fit.
        """
        return {"transition": self.transition[order][:, order]}

    def with_tied_initial(self) -> "HMM":
        """Return the model with the stationary distribution as `initial`, if its rule says so.

        Whatever changes the transitions calls this afterwards, so that the two stay tied.
        """
        if self.initial_rule != "stationary":
            return self
        return self.with_parameters({"initial": stationary_of(self.transition)})

    def declared_fields(self) -> list[Declared]:
        """Declare a stationary `initial` as derived, so that it is neither counted nor moved.

        The result lists each field's axes and constraints. A derived field follows from the others,
        so BIC does not count it, and gradients and accelerated steps do not change it directly.
        """
        if self.initial_rule == "stationary":
            return refined(super().declared_fields(), initial=Derived(Distributions()))
        return super().declared_fields()

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> HMMEStep:
        """Return the E-step that scores, counts, draws and fills sequences under this stack.

        `form` holds flags that choose an implementation, for the emissions too. `form.missing`
        allows single entries to be NaN, which the default, `COMPLETE`, does not. Under
        `hard.components`, EM takes only Viterbi's path, while the default, `SOFT`, sums over all
        paths.
        """
        return HMMEStep(self.initial, self.transition, self.emission_stack, form, hard)

    def _next_transitions(
        self, statistics: HMMStatistics, first: Array
    ) -> tuple["HMM", Diagnostics]:
        """Return a copy with `transition[i, j]` in proportion to `moves[i, j] + pseudocount`.

        Zeros stay zero. A state whose occupancy has underflowed counts no moves, and so keeps its
        row unless there is a pseudocount. Under a stationary start the counts of `first` states
        matter too, and `stationary.py` finds the maximum by iteration.
        """
        moves = jnp.where(has_vanished(statistics.occupancy)[..., None], 0, statistics.transition)
        row_class = StationaryWeights if self.initial_rule == "stationary" else ConstantWeights
        rows, counts = merge_axes(
            (self.transition, self._with_pseudocount(moves, self.transition)), 2
        )
        following, diagnostics = row_class(rows).m_step(counts, first)
        transition = split_axis(following.weights, first.shape)
        return self.with_parameters({"transition": transition}).with_tied_initial(), diagnostics

    def prior_log_density(self) -> Array | float:
        """Add `pseudocount * log p` for each `p` of `initial` and `transition` that is not zero.

        The fit adds the result to the log-likelihood, so that the smoothed M-step maximises its
        objective. The base class gives the terms of the emissions and of the rule `None`.
        `is_number` is false for the default pseudocount, a plain 0.0, which adds nothing.
        """
        if not is_number(self.pseudocount):
            return super().prior_log_density()
        logs = safe_log(self.initial, 0).sum(1) + safe_log(self.transition, 0).sum((1, 2))
        return super().prior_log_density() + (self.pseudocount * logs).sum()

    def moved_by(self, change: "HMM") -> "HMM":
        """Add an accelerated step's `change` to each array, and tie a stationary start again.

        Acceleration extrapolates along the steps of EM, and `change` holds a difference for each
        array.
        """
        return super().moved_by(change).with_tied_initial()

    def has_exact_m_step(self, masks: Masks) -> bool:
        """Return whether the rows of the transition are estimated apart, or are all fixed.

        A stationary first state depends on every row, and so joins them.
        """
        return self.initial_rule != "stationary" or masks.get("transition", True) is True

    def with_fixed_entries(self, source: "HMM", masks: Masks) -> "HMM":
        """Put back the fixed entries of `source`, and have a stationary first state follow them."""
        return super().with_fixed_entries(source, masks).with_tied_initial()

    def moved_by_free(self, free: Free) -> "HMM":
        """Move the model by unconstrained parameters, and tie a stationary start again.

        `free(name, shape)` supplies those of each field, for `fit_gradient` and the standard
        errors.
        """
        return super().moved_by_free(free).with_tied_initial()

    def _summary_of_transitions(self, at: Place, states: list[Any]) -> Iterator[NamedArray]:
        yield at.table("transition", self.transition, states, states).within("unit")


def require_rows(emissions: Family | Model) -> None:
    """Raise if the rows of this family or model are sequences already.

    A model with lags, such as an autoregression, passes: it can score one position at a time.
    """
    parts = jax.tree.leaves(emissions.data_support())
    if any(
        part.shape.is_emitted or (part.shape.order and part.shape.lags is None) for part in parts
    ):
        raise ValueError(
            f"the emissions of an HMM are rows, and those of {type(emissions).__name__} are "
            "sequences: a chain whose states are observed is fitted as it is, or in a mixture"
        )
