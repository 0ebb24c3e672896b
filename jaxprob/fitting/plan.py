"""The plan of a fit: what it will try, and on how many rows. Making one runs nothing.

`pipeline.py` calls `make_plan` first, and `problem.py` draws the subsamples that the plan asks for.
On large data the starts are *tried* on a small subsample. On very large data the winner then takes
its *early steps* on a larger one, before it sees all the rows. The *width* of data is the number of
entries in a row.

A `Plan` holds the choices. Its `trial_rows` and `early_rows` are the sizes of those two subsamples,
or 0 for none. If it `takes_excerpts`, the starts are tried on stretches of long sequences instead.
The *origin* is the family, or the model that the fit goes on from. A *search* (`search/`) chooses
the starts in place of `restarts`, under a prior of *imaginary rows* that keeps components from
collapsing (`shrinkage.py`). A family that `HasGroups`, which is a mixture or an HMM, makes each
start from a split of the rows into *groups*, and its field `family` is that of one component. A
part of the data `is_emitted` if it is the observations of an HMM.

`settings` holds the user's options. Its `searches` allows a search, its `has_restarts` says that
several starts were asked for, and its `accelerate` allows subsamples. The `known_size` of data
counts its rows, and its `capacity` counts them with their padding.
"""

import dataclasses

import jax

from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.stream import Data
from jaxprob.data.subsets.excerpts import EXCERPT_POSITIONS
from jaxprob.data.subsets.subsample import sample_size
from jaxprob.fitting.options import Settings
from jaxprob.fitting.priors import has_own_prior, has_shrinkable_part
from jaxprob.numerics.execution.platform import platform_of
from jaxprob.numerics.powers import power_of_two, power_of_two_below
from jaxprob.protocol.capabilities import HasGroups, HasSolver
from jaxprob.protocol.e_step import SOFT, Hard
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import Model
from jaxprob.runtime.numeric_options import families_in
from jaxprob.runtime.tracing import SMALL_ENTRIES, is_tracing

# The starts of large data are tried on this many rows for each column of each component.
_ROWS_FOR_A_COLUMN = 32
# A search makes many runs, so it takes no more rows than this for a component.
_MOST_SEARCHED_ROWS_FOR_A_COMPONENT = 512
# Such a subsample repays its compilation if the data has over this many times its rows.
_DATA_TO_SUBSAMPLE_FOR_ONE_START = 16
# Several starts, or a search, take more steps on the subsample, and so repay it sooner.
_DATA_TO_SUBSAMPLE_FOR_MANY_STARTS = 4
# A step on a subsample is slow past this product of rows, components and pairs of columns.
_SHORT_STEP = 2**24
# On very many rows, the winner takes its early steps on one row in this many.
_EARLY_SHARE = 8
# If that subsample would have fewer rows than this, there are no early steps.
_FEWEST_EARLY_ROWS = 2**16
# It has at most this many rows.
_MOST_EARLY_ROWS = 2**18
# It has at most this many entries, which limits the rows of wide data.
_MOST_EARLY_ENTRIES = 2**22


@dataclasses.dataclass(frozen=True)
class Plan:
    """The choices of one fit. They follow from the family, the options and the data's shape."""

    tries_own_solver: bool = False
    """The family is asked for a solver of its own, such as the closed form of PPCA."""

    searches: bool = False
    """A search chooses the starts. Otherwise there is one, or as many as `restarts` says."""

    takes_prior: bool = False
    """The search runs under a prior, on rows whose rounded values are spread out."""

    may_skip_search: bool = False
    """If the first start's groups turn out to be clear-cut, it is the only start."""

    takes_excerpts: bool = False
    """The starts are tried on stretches of the sequences, which are too long to use whole."""

    trial_rows: int = 0
    """The starts are tried on a subsample of this many rows, or if it is 0 on all of them."""

    early_rows: int = 0
    """The winner takes its early steps on a larger subsample of this many rows, unless it is 0."""

    @property
    def tries_on_subsample(self) -> bool:
        """Whether the starts see only some of the data."""
        return self.takes_excerpts or self.trial_rows > 0


def make_plan(origin: Family | Model, data: Data, settings: Settings, hard: Hard) -> Plan:
    """Plan the fit of an EM family to `data`. To go on from a model needs no choices.

    `hard` says what the E-step maximises over in place of summing, and is `SOFT` for EM proper.
    Hard EM takes no early steps, and uses a subsample only for a search. A family's own solver,
    such as a closed form, is tried only on complete rows in memory.
    """
    if isinstance(origin, Model):
        return Plan()
    searches = will_search(origin, settings)
    has_groups = isinstance(origin, HasGroups)
    is_long = (origin.has_hidden_states or _is_raced_series(origin)) and (
        data.positions > _DATA_TO_SUBSAMPLE_FOR_MANY_STARTS * EXCERPT_POSITIONS
    )
    takes_excerpts = searches and is_long
    may_subsample = settings.accelerate and (has_groups if searches else hard == SOFT)
    trial_rows = _trial_rows(origin, data, settings) if may_subsample and not takes_excerpts else 0
    is_complete = isinstance(data, Rows) and not data.may_have_missing
    return Plan(
        tries_own_solver=is_complete and isinstance(origin, HasSolver),
        searches=searches,
        takes_prior=takes_search_prior(origin, settings),
        may_skip_search=searches and _is_settled_by_groups(origin),
        takes_excerpts=takes_excerpts,
        trial_rows=trial_rows,
        early_rows=_early_rows(data, trial_rows) if trial_rows and hard == SOFT else 0,
    )


def will_search(family: Family, settings: Settings) -> bool:
    """Return whether a search chooses the starts of this fit.

    The options must allow a search, and the family must be fitted by EM and have several hidden
    classes, or several distinct starts.
    """
    has_choices = _hides_classes(family) or family.distinct_starts() > 1
    return settings.searches and family.is_fitted_by_em and has_choices


def _is_raced_series(family: Family) -> bool:
    """Return whether the family has several distinct starts, and its data is series."""
    supports = jax.tree.leaves(family.data_support())
    return family.distinct_starts() > 1 and all(support.shape.is_series for support in supports)


def takes_search_prior(origin: Family | Model, settings: Settings) -> bool:
    """Return whether the fit searches under a prior, which its model may then keep.

    It does if the family starts from groups, has no prior of the user's, and has a component that
    could collapse: one with a covariance, or one of real measurements. A support's `order` is 0 for
    a table, and above 0 for a chain.
    """
    if not (isinstance(origin, Family) and will_search(origin, settings)):
        return False
    if not isinstance(origin, HasGroups) or has_own_prior(origin):
        return False
    # Measurements in rows can always take imaginary rows. Those have no earlier positions and no
    # covariates, so sequences and regressions need a prior of their own.
    families = [inner for inner in families_in(origin.family) if inner.covariate_support() is None]
    supports = jax.tree.leaves([inner.data_support() for inner in families])
    takes_imaginary_rows = any(
        support.values.kind == "real" and (support.shape.is_emitted or not support.shape.order)
        for support in supports
    )
    return takes_imaginary_rows or has_shrinkable_part(origin)


def _hides_classes(family: Family) -> bool:
    """Return whether the family has more than one hidden class, and so has local optima.

    Only such a family is worth a search. A mixture's classes are its components, and an HMM's are
    its states.
    """
    is_emitted = any(support.shape.is_emitted for support in jax.tree.leaves(family.data_support()))
    return family.component_count() > 1 or (is_emitted and family.class_count() != 1)


def _is_settled_by_groups(family: Family) -> bool:
    """Return whether a fit of `family` has nothing left to search for once its groups are known.

    A component with classes of its own still has optima to choose from. With covariates, k-means
    sees too little of the model.

    A settled family needs only its first start, if the groups of that start are clear-cut.
    """
    if not isinstance(family, HasGroups) or family.covariate_support():
        return False
    return not _hides_classes(family.family)


def _trial_rows(family: Family, data: Data, settings: Settings) -> int:
    """Return the size of the subsample that the starts are tried on, or 0 if it would not pay.

    The size is a power of two. It grows with the columns and the components, and is never less than
    that of the sample which the starts are made from. The subsample pays only if the data has
    several times as many rows, and fewer times will do if there are many starts.
    """
    components = family.component_count()
    # A subsample would cut packed sequences short. Data has a `window` if its rows lie end to end.
    if components == 1 or data.window:
        return 0
    rows = _ROWS_FOR_A_COLUMN * data.width
    if settings.searches:
        rows = max(min(rows, _MOST_SEARCHED_ROWS_FOR_A_COMPONENT), data.width)
    wanted = max(rows * components, sample_size(data, components))
    size = power_of_two(wanted)
    has_many = settings.has_restarts or settings.searches
    times = _DATA_TO_SUBSAMPLE_FOR_MANY_STARTS if has_many else _DATA_TO_SUBSAMPLE_FOR_ONE_START
    # Past `SMALL_ENTRIES` a step takes the fast form, which more than repays twice the rows.
    is_heavy = size * data.width**2 * components > _SHORT_STEP
    is_just_small = 1 <= SMALL_ENTRIES / (size * data.width) < 2
    if is_heavy and is_just_small and data.known_size > 2 * size * times:
        size *= 2
    return size if data.known_size > size * times else 0


def _early_rows(data: Data, trial_rows: int) -> int:
    """Return the size of the subsample for the winner's early steps, or 0 if it would not pay.

    The size is a power of two, and at most an eighth of the data's capacity. It pays only if it is
    also at least eight times `trial_rows`, on which the winner was found.
    """
    # In a caller's trace it would add to the compiling and the memory of every call. An
    # accelerator takes about as long over a subsample as over the whole.
    if is_tracing() or platform_of(jax.tree.leaves(data)) != "cpu":
        return 0
    most = min(data.capacity // _EARLY_SHARE, _MOST_EARLY_ROWS, _MOST_EARLY_ENTRIES // data.width)
    size = power_of_two_below(most)
    is_repaid = size >= max(_FEWEST_EARLY_ROWS, _EARLY_SHARE * trial_rows)
    return size if is_repaid and data.known_size >= 4 * size else 0
