"""What only some models and families can do. A class gains a capability by deriving from it.

Solvers and *verbs* (the public functions) ask `isinstance(model, SomeCapability)`, and call its
methods if the answer is yes, so a user's model can take part as a built-in one does. A wrapper,
such as a mixture, need not hand a capability on: `map_models(..., only=SomeCapability)` reaches
every model inside it. A *stacked* model has a first axis of `k` components on each array, and `...`
in a shape stands for any leading axes of components.

Some terms recur:

- The *search* runs EM from many starts. Its *prior* adds some imaginary rows of a given covariance
  to each component's M-step, so that none collapses on a few real rows.
- A start gives each component a *group* of the rows of a `Sample`. `select`, which compares
  families, may pad the `k` components with spare ones to a number of *slots*, to share programs.
- A fit whitens the covariates. A `Basis` holds that change of coordinates.
- An `Adjusted` model is a temporary form that a verb works with, and that users never see.
- In the methods of models of series, `x` is one sequence `(length, d)`, with NaN for gaps. A model
  that takes covariates also gets those `(length, p)`, as a further argument.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from jax import Array

from jaxprob.protocol.blocks import Basis, Sample
from jaxprob.runtime.errors import lacks

if TYPE_CHECKING:
    from jaxprob.data.containers.rows import Rows
    from jaxprob.grouping.fresh import Groupable
    from jaxprob.models.sequences.linear_gaussian.marginals import (
        Belief,
        Forecast,
        GaussianMarginals,
    )
    from jaxprob.protocol.family import Family
    from jaxprob.protocol.model import Model
    from jaxprob.protocol.results.solver import Solver

_Model = TypeVar("_Model")

# The capabilities of models of any data come first.


class LinearInCovariates(ABC):
    """A model with coefficients on the covariates. Every model that reads covariates must be one.

    A fit centres and whitens the covariates, so that float32 serves whatever their units. The model
    says how its coefficients change with them. The methods take any leading axes, and leave any
    inner models alone.

    >>> isinstance(jp.Regression([0.0], [[1.0]], [1.0]), jp.protocol.LinearInCovariates)
    True
    """

    @abstractmethod
    def in_covariate_basis(self, basis: Basis, undo: bool) -> Self:
        """Return the same model for covariates in `basis`, or with `undo` for the user's own.

        A fit converts the coefficients in this way, so that float32 serves whatever the units of
        the covariates. The model may have any leading axes, and leaves any inner models alone.
        """

    def at_covariates(self, covariates: Array) -> "Model":
        """Return the model without covariates that this one is at one row `(p,)` of them.

        A regression gives the distribution of its response there, and a gated mixture one with
        constant weights. A model may override this, for the verbs that need such a model.
        """
        raise lacks(self, "at_covariates", "this")

    def with_safe_step(self, previous: Self, radius: Array) -> tuple[Self, Array | float]:
        """Shorten the Newton step from `previous` to this model until it must raise the objective.

        Also return the most that the whole step changes a prediction, for whitened covariates
        within `radius` of zero. EM calls this after each M-step, and does not stop while that
        figure is large. An exact M-step needs neither, so by default nothing changes.
        """
        return self, 0.0


class TakesPrior(ABC):
    """A model whose M-step can add imaginary rows of a given covariance to each component.

    The search uses this to keep components from collapsing. The methods take any leading axes of
    components, written `...` here.
    """

    @property
    @abstractmethod
    def shrinkable_covariance(self) -> Array | None:
        """The covariances `(..., d, d)` or variances `(..., d)` that a prior acts on, if any.

        A component with several covariances, such as a chain, gives `(..., several, d, d)`.
        """

    @property
    @abstractmethod
    def covariance_prior(self) -> tuple[Array | None, Array | None]:
        """The covariance of the imaginary rows, and their number. Either may be `None`.

        They are the `target` and the `rows` that `with_covariance_prior` set, shaped as the model's
        covariances and with a weight for each. Callers read them to hand the same prior to another
        model or start.
        """

    @abstractmethod
    def with_covariance_prior(self, target: Array | None, rows: Array | None) -> Self:
        """Return a copy whose M-step adds `rows` imaginary rows that have the covariance `target`.

        `target` is shaped as `shrinkable_covariance`, and `rows` has a weight for each covariance
        in it. `None` for both removes the prior.
        """


class Alignable(ABC):
    """A model in which something is arbitrary, such as the order of components or a rotation.

    The verb `align` settles that as a reference has it, so that their parameters can be compared.
    The bootstrap does the same for each refit.

    >>> isinstance(jp.Mixture([1.0], jp.Poisson([[2.0]])), jp.protocol.Alignable)
    True
    """

    @abstractmethod
    def aligned_with(self, reference: Self, sample: Sample | None) -> Self:
        """Return the same distribution, in the form that is nearest to `reference`.

        Whatever is arbitrary, such as the order of components or a rotation, is chosen to match.
        The bootstrap needs this to compare the parameters of its refits. Neither model is stacked,
        and nor are the weights of `sample`, whose rows show which components correspond. Without a
        sample, components keep their order.
        """


def aligned(model: _Model, reference: _Model, sample: Sample | None) -> _Model:
    """Return `model` aligned with `reference` if it is `Alignable`, and otherwise as it is.

    Aligning makes what is arbitrary, such as the order of components, match the reference. The rows
    of any `sample` show which components correspond. A reference in which nothing is arbitrary has
    nothing to match.
    """
    if isinstance(model, Alignable) and isinstance(reference, Alignable):
        return model.aligned_with(reference, sample)
    return model


class Reorderable(ABC):
    """A model whose classes or states the verb `reorder` can renumber. It is not stacked."""

    @property
    @abstractmethod
    def reorderable_count(self) -> int:
        """How many classes may change places. A class of noise is not among them."""

    @abstractmethod
    def in_order(self, order: Array) -> Self:
        """Return the same distribution, whose class `i` is the old class `order[i]`."""


class Restrictable:
    """A model whose own M-step can serve a fit with `fixed=`. Any other is fitted by gradients.

    That fit takes the M-step, and then puts the fixed entries back by `with_fixed_entries`. A model
    that derives from this class says that the result is the maximum given those entries. That is so
    if its entries are estimated apart from one another, as rates are, or are probabilities, which
    then share what the fixed ones leave. A wrapper also says that it takes the M-steps of its inner
    models apart from its own.

    In both methods, `masks` gives for each of the model's own fields that has fixed entries their
    flags, which broadcast to its shape, or `True` if that is all of them.

    >>> isinstance(jp.Poisson([2.0]), jp.protocol.Restrictable)
    True
    """

    def has_exact_m_step(self, masks: Mapping[str, Any]) -> bool:
        """Return whether the M-step serves these `masks`. Read only their names and shapes."""
        return True

    def restricted_statistics(self, statistics: Any, masks: Mapping[str, Any]) -> Any:
        """Return the `statistics` of a stack, changed so that its M-step allows for the `masks`.

        A Gaussian thus takes its covariance about a fixed mean. By default they need no change.
        """
        return statistics


class Bayesian(ABC):
    """A model that holds a posterior over parameters, and not one value for each.

    Its own E-step serves only its fit. Everything else asks it for an ordinary model, through
    `posteriors.py`. The methods take any leading axes.
    """

    @abstractmethod
    def predictive(self) -> "Model":
        """Return the distribution of a new row, averaged over the posterior."""

    @abstractmethod
    def posterior_mean(self) -> "Model":
        """Return the ordinary model whose parameters are the posterior means."""

    @abstractmethod
    def drawn(self, key: Array) -> "Model":
        """Return an ordinary model whose parameters are drawn from the posterior."""


class HasFactors(ABC):
    """A model whose rows are linear in a few factors or sources, for `transform` and back."""

    @abstractmethod
    def factors_of(self, block: Array, missing: bool) -> Array:
        """Return the factors `(k, rows, rank)` of a `block` `(rows, d)`, under a stack of `k`.

        They are the latent coordinates of each row, which the verb `transform` gives. `missing`
        says whether the block may hold NaN. `rank` is the number of factors.
        """

    @abstractmethod
    def factor_map(self) -> tuple[Array, Array]:
        """Return the mean `(..., d)` and the matrix `(..., rank, d)` that map factors to rows.

        The verb `reconstruct` rebuilds a row as `mean + factors @ matrix`.
        """


class Anchorable(ABC):
    """A model of which a verb makes a free choice, as `rotate` does of the order of factors."""

    @abstractmethod
    def anchored_to(self, reference: Self) -> "Model":
        """Return an `Adjusted` form of this model, which settles free choices as `reference` does.

        A *free choice* is one that leaves the distribution as it is. For example, the verb `rotate`
        then gives this model's factors the order and the signs of the reference's, so that the
        results for nearby models can be compared entry by entry.
        """


class Adjusted(ABC):
    """A form of a model that a verb works with, and that users never see."""

    @abstractmethod
    def plain_form(self) -> "Model":
        """Return the ordinary model that this temporary form stands for, to hand to the user."""


class HoldsRows(ABC):
    """A model whose size depends on the number of rows that it was fitted to, as a KDE's does."""

    @abstractmethod
    def with_padded_rows(self) -> Self:
        """Return the same distribution, with the rows that it holds padded as data is.

        A model such as a KDE keeps the rows that it was fitted to. Once padded, models of similar
        numbers of rows have the same shapes, and so share compiled programs.
        """


# Those of models of sequences follow. `x` is always one sequence `(length, d)`, with NaN for gaps.


class HasFirstState(ABC):
    """A model of sequences, which has a distribution for the state that each begins in."""

    initial_rule: str | None
    """`None` if fitting widens that distribution to all the states that the data visits."""

    @abstractmethod
    def first_state_fields(self) -> tuple[str, ...]:
        """Name the fields that hold the distribution of the state in which a sequence begins.

        A fit may widen that distribution. `verbs/uncertainty/simulation.py` estimates these fields
        anew before it simulates sequences.
        """


class HasStart(ABC):
    """A chain that can be conditioned on first states which its own start makes impossible."""

    @abstractmethod
    def given_first_states(self) -> Self:
        """Return the `Adjusted` form that takes observed first states as given.

        A chain can then be conditioned on a first state to which its own start gives probability
        zero.
        """


class WhitensLags(ABC):
    """A model that regresses a series on its past, and has the field `whitening` for that."""

    @abstractmethod
    def in_whitened_form(self, measured: Self) -> "Model":
        """Return the `Adjusted` form whose coefficients move in the whitening of `measured`.

        The model regresses a series on its earlier values, and its field `whitening` makes those
        uncorrelated. `measured` is the same model after a few steps of EM on the data. The standard
        errors differentiate this form, since float32 cannot tell neighbouring raw lags apart.
        """


class HasResiduals(ABC):
    """A model of series that `markov.residuals` can check.

    >>> isinstance(jp.Autoregression([0.0], [[[0.5]]], [[1.0]]), jp.protocol.HasResiduals)
    True
    """

    @abstractmethod
    def standardized_residuals(self, x: Array) -> Array:
        """Return `(length, d)`: each value's error of prediction, as a standard normal score.

        A value is predicted from the positions before it. `markov.residuals` gives these to the
        user.
        """


class Forecasts(ABC):
    """A model of series with normal predictions, for `markov.forecast`."""

    @abstractmethod
    def predictions(self, x: Array) -> "Forecast":
        """Return the distribution of each position of `x`, given the positions before it.

        `markov.forecast` appends missing positions to `x`, and keeps the predictions of those.
        """

    @property
    @abstractmethod
    def entries_of_a_prediction(self) -> int:
        """The size of the largest array that `predictions` holds for one position.

        `markov.forecast` judges the size of a forecast by it.
        """


class HasContinuousStates(ABC):
    """A model of series with a hidden normal state, for `markov.filter` and `markov.smooth`."""

    @abstractmethod
    def filtered_states(self, x: Array) -> "GaussianMarginals":
        """Return the normal distribution of each position's hidden state, given `x` up to there.

        `markov.filter` gives the user these means and covariances, for a state-space model.
        """

    @abstractmethod
    def smoothed_states(self, x: Array) -> "GaussianMarginals":
        """Return the normal distribution of each position's hidden state, given all of `x`.

        `markov.smooth` gives the user these means and covariances, for a state-space model.
        """

    @abstractmethod
    def drawn_states(self, key: Array, x: Array) -> Array:
        """Return a draw `(length, states)` of the whole path of hidden states, given all of `x`."""

    @abstractmethod
    def updated(self, belief: "Belief | None", row: Array, covariates: Array | None) -> "Belief":
        """Return the `belief` about the hidden state after one more `row` `(d,)`.

        The belief is `None` before the first row. `covariates` `(p,)` are those of the new row.
        """


# The rest are capabilities of families.


class HasGroups(ABC):
    """A family whose start is made from a group of rows for each component, so it can be searched.

    `grouping/` finds the groups, and `fitting/search/groups.py` calls these methods.
    """

    family: "Family"
    """The family of one component."""

    @property
    @abstractmethod
    def group_counts(self) -> tuple[int, int]:
        """The pair `(k, slots)`: the number of components, without and with any spare ones.

        A start splits the rows into `k` groups, and holds them in arrays of `slots`.
        """

    @abstractmethod
    def groupable_rows(self, sample: Sample) -> "Groupable":
        """Return what a start splits into groups, with the features by which k-means does so.

        A mixture gives the rows of `sample`, and an HMM the positions of its sequences.
        """

    @abstractmethod
    def start_from_members(self, key: Array, rows: "Groupable", members: Array) -> "Model":
        """Return a first model, not stacked, with a component that is started from each group.

        `rows` comes from `groupable_rows`, and `members` `(1, slots, rows)` is the weight of each
        row in each group. The search calls this with groups of its own choosing.
        """


class HasSolver(ABC):
    """A family that has a better way than the passes of EM to fit complete rows."""

    @abstractmethod
    def own_solver(self, key: Array, rows: "Rows") -> "Solver | None":
        """Return a faster solver than EM for these complete `rows`, or `None` to leave them to EM.

        A closed form is an example. `key` serves any random choices that the solver makes.
        """


class HasPriorOption:
    """A family whose models are `TakesPrior`. The search asks it before any model exists."""

    @property
    def has_given_prior(self) -> bool:
        """Whether the user asked for a prior. The search then adds none of its own."""
        return False

    @property
    def has_shrinkable_covariance(self) -> bool:
        """Whether the family's models have a covariance or variances that a prior can act on.

        The search asks this of the family, since it makes its plans before any model exists.
        """
        return True


class HasLags(ABC):
    """A family whose likelihood takes the first positions of each sequence as given."""

    @abstractmethod
    def conditioned_on_lags(self, lags: int) -> "Family":
        """Return the family that takes `lags` positions as given, which are at least its own.

        The likelihood of an autoregression conditions on the first positions of each sequence, and
        does not score them. `select` uses this to score autoregressions of different orders on the
        same positions.
        """


class SharesPrograms(ABC):
    """A family whose options can become inputs, so that one program serves several in `select`."""

    @abstractmethod
    def sharing_programs_with(self, others: Sequence["Family"], width: int) -> "Family":
        """Return a form of this family whose options are inputs to programs, and not part of them.

        `select` then compiles once for this family and the `others` that it compares. If that would
        not pay on data of `width` columns, the family is returned as it is. The models of the
        shared form are `Adjusted`.
        """
