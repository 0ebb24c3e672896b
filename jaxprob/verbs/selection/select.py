"""The verb `select`, which fits several families to the same data and ranks them.

Each family is a *candidate*, and its *place* is its index in the order given. A *trial* is one fit
of one candidate, at a *depth*: from one start, by one race of several starts, or by a whole search.
`race.py` decides which trials to make, `shared_programs.py` pads mixtures so that they share
compiled programs, and `ranking.py` discounts any likelihood that a too narrow component has
inflated. All three are in `verbs/selection/`.

Users call `select`. `verbs/uncertainty/likelihood_ratio.py` also uses `on_same_positions`, and
`plot/ranking.py` uses `as_call`.

A `_Comparison` holds the checked arguments, with a name, a family and settings for each candidate,
and the loaded rows for each kind of data. An `_Entry` is what a trial leaves for the result: its
row of the table, which is a `Candidate`, its family, and its fit. Padding gives a mixture *spare*
components of no weight. `CONTENDERS` is the most candidates that get a whole search.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxprob.data.containers.counts import counted_weights_on_host, observation_count
from jaxprob.data.containers.padding import with_padded_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.loading import require_enough_rows
from jaxprob.fitting import options
from jaxprob.fitting.fit import rows_for_start
from jaxprob.fitting.pipeline import fit_data
from jaxprob.fitting.plan import will_search
from jaxprob.fitting.provenance import Provenance
from jaxprob.fitting.reporting import report
from jaxprob.models.wrappers.mixture.base import has_noise
from jaxprob.models.wrappers.mixture.padded import Padded
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.capabilities import HasLags
from jaxprob.protocol.e_step import Hard
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import Model
from jaxprob.protocol.named import names_in
from jaxprob.protocol.parameters.choices import with_positions
from jaxprob.protocol.results.fit import Fit, Status
from jaxprob.protocol.validation import checked_family
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import checked_key, one_of, whole_number
from jaxprob.runtime.numeric_options import map_families
from jaxprob.runtime.printing import progress_bar
from jaxprob.runtime.tracing import on_host, require_concrete
from jaxprob.runtime.types import DataLike
from jaxprob.verbs.adjustments import unadjusted
from jaxprob.verbs.classes import classification
from jaxprob.verbs.selection.criteria import (
    parameter_count,
    penalty,
    require_parameters,
    total_score,
)
from jaxprob.verbs.selection.names import named_families, short_names
from jaxprob.verbs.selection.race import CONTENDERS, Depth, Trial, race_candidates
from jaxprob.verbs.selection.ranking import ranked_fit
from jaxprob.verbs.selection.result import Candidate, Selection
from jaxprob.verbs.selection.shared_programs import sharing_programs

# With more candidates than `CONTENDERS`, a table that fits is padded to this many rows, and not to
# 4,096. On so few rows, the time of a step is mostly that of its padding, and so many candidates
# repay the compiling of programs for a second size.
_FEW_ROWS = 512


class _Entry(NamedTuple):
    """What the result needs from one trial."""

    candidate: Candidate  # its row of the table
    family: Family  # without the padding that it may have been fitted with
    fit: Fit
    place: int  # among the families as they were given


class _Comparison(NamedTuple):
    """The checked arguments of `select`. Each list has an item for each candidate."""

    key: Array
    names: list[str]
    families: list[Family]
    settings: list[options.Settings]
    data: dict[Hashable, Rows]  # the loaded rows, for each `_kind_of_data`
    hard: Hard
    criterion: str
    folds: int
    has_given_restarts: bool  # whether the user passed `restarts`, which replaces the search
    provenance: Provenance  # what each fit records of the data


@verb
def select(
    key: Array,
    families: Iterable[Family] | Mapping[Any, Family],
    x: DataLike,
    *,
    criterion: Literal["bic", "adjusted_bic", "aic", "icl", "held_out"] = "bic",
    folds: int = 5,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    restarts: int | None = None,
    hard: options.HardOption = False,
    max_steps: int = options.MAX_STEPS,
    tol: float | None = None,
    unlabelled_weight: float = 1.0,
    progress: bool = False,
    accelerate: bool | None = None,
    covariates: ArrayLike | None = None,
    missing: bool = True,
    effort: float = 1.0,
    sort: bool = True,
) -> Selection:
    """Fit each family to `x`, and rank them. Lower scores are better.

    A component that is narrow around a few rows or values inflates the likelihood. That gain counts
    for nothing in the ranking, and the status of a fit that loses its place by this says so.
    A family that is far behind after one start gets little or no further search.
    The winner decides the shape of the result, so `select` cannot itself be traced.

    Args:
        key: a random key, for the starts and the folds.
        families: a sequence of them, or a dict from names for the table to them.
        x: as in `fit`, as are the arguments that are not listed here.
        criterion: `"bic"`, `"aic"` or `"icl"`; `"adjusted_bic"`, which is BIC with `(n + 2) / 24`
            in place of `n`; or `"held_out"`: -2 times the log-likelihood of all the rows, each
            under a fit that did not see it.
        sort: `False` prints the families in the order given, under short names such as `k=2`.
        covariates: for those of the families that take them.
        progress: show a bar of the families, and under it that of `fit`.
        folds: how many subsets `"held_out"` splits the rows into, at random.

    >>> families = [jp.mixture(jp.poisson(), k) for k in (1, 2)]
    >>> jp.select(jax.random.key(0), families, [0, 1, 2, 30, 31, 32]).family
    mixture(family=poisson(), k=2)
    """
    one_of("criterion", criterion, ("bic", "adjusted_bic", "aic", "icl", "held_out"))
    one_of("sort", sort, (False, True))
    folds, named = whole_number("folds", folds, 2), named_families(families)
    key = checked_key(key)
    known = names_in(covariates)
    checked = on_same_positions([with_positions(checked_family(each), known) for _, each in named])
    # Every family must take the options and the data before any is fitted.
    (hardness,) = {options.hardness(hard, family) for family in checked}
    tolerances = [options.tolerance(family, tol) for family in checked]
    settings = [
        options.settings(
            max_steps, tolerance, restarts, progress, accelerate=accelerate, effort=effort
        )
        for tolerance in tolerances
    ]
    given = Block(x, covariates, weights=weights, labels=labels)
    data = _read_once(checked, given, unlabelled_weight, missing)
    require_concrete(
        (key, list(data.values()), settings),
        "select cannot run under jit or vmap: there, use fit and bic",
        TypeError,
    )
    if criterion == "held_out":
        _require_rows_for_folds(checked, data, folds)
    if len(checked) > CONTENDERS:
        data = {kind: rows.trimmed(_FEW_ROWS) for kind, rows in data.items()}

    comparison = _Comparison(
        key=key,
        names=[name for name, _ in named],
        families=checked,
        settings=settings,
        data=data,
        hard=hardness,
        criterion=criterion,
        folds=folds,
        has_given_restarts=bool(restarts),
        provenance=Provenance.of(None, given, unlabelled_weight),
    )
    table, ranked, fits, places = zip(*_ranked_entries(comparison, progress), strict=True)
    table = _with_spurious_marked(table)
    report(fits[0], settings[-1], data[_kind_of_data(ranked[0])])
    titles = (
        comparison.names
        if isinstance(families, Mapping)
        else short_names([each for _, each in named])
    )
    return Selection(
        criterion=criterion,
        table=table,
        families=ranked,
        fits=fits,
        _has_given_names=isinstance(families, Mapping),
        _listing=() if sort else tuple(zip(np.argsort(places).tolist(), titles, strict=True)),
    )


def _ranked_entries(comparison: _Comparison, progress: bool) -> list[_Entry]:
    """Race the candidates, and return the entry of the last trial of each, best first.

    A rank includes the correction for narrow components, so this order may differ from that of the
    criterion. `progress` shows a bar of the candidates. If the data `is_small`, a race costs
    little, and more candidates get one.
    """
    count, data = len(comparison.families), comparison.data

    def trial(place: int, depth: Depth) -> Trial[_Entry]:
        """Make one trial for `race_candidates`, and show its candidate on the progress bar."""
        bar.set_postfix_str(comparison.names[place])
        result = _trial(comparison, place, depth, may_search=place in searching)
        # The bar counts only the first trial of each candidate, and those all come first.
        bar.update(bar.n < count)
        return result

    # The arguments are concrete, so the fits run at once even if the caller is being traced.
    with jax.core.eval_context(), progress_bar(progress, total=count, unit=" families") as bar:
        searching = [
            place
            for place, family in enumerate(comparison.families)
            if will_search(family, comparison.settings[place])
        ]
        observations = max(float(observation_count(rows)) for rows in data.values())
        is_small = all(rows.is_small for rows in data.values())
        trials = race_candidates(trial, count, searching, observations, is_small)
    return [last.result for last in sorted(trials, key=lambda last: last.rank.order)]


def _trial(comparison: _Comparison, place: int, depth: Depth, may_search: bool) -> Trial[_Entry]:
    """Fit and score the candidate at `place`, with as much search as `depth` allows.

    `may_search` says whether a search chooses the starts of this family at all. The trial ranks by
    the criterion plus the correction that `ranked_fit` gives. The table shows the criterion alone.
    `hard` says what the E-step maximises over in place of summing. A whole search that took only
    one start found groups that lie far apart, and the trial then `is_clear_cut`.
    """
    key, family, hard = comparison.key, comparison.families[place], comparison.hard
    rows = comparison.data[_kind_of_data(family)]
    shared = sharing_programs(family, comparison.families, rows)
    settings = _settings_of_trial(comparison, place, depth, is_shared=shared is not family)
    fit, rank = ranked_fit(key, shared, rows, settings, hard, comparison.criterion)
    fit_to = partial(fit_data, key, shared, settings=settings, hard=hard)
    fit, candidate = _scored(comparison, comparison.names[place], fit, fit_to, rows)
    return Trial(
        rank=rank._replace(score=rank.score + candidate.score),
        status=candidate.status,
        is_clear_cut=depth == Depth.WHOLE and may_search and int(fit.restarts) == 1,
        result=_Entry(candidate, family, fit, place),
    )


def _settings_of_trial(
    comparison: _Comparison, place: int, depth: Depth, is_shared: bool
) -> options.Settings:
    """Return the settings of the candidate at `place`, with its search cut down to `depth`.

    On small data a compiled loop of steps is fast, but takes seconds to compile. It is asked for
    only if there are many candidates and this one `is_shared`, that is, shares its programs with
    others. With given restarts, each stage of the fit judges for itself. `once` gives a single
    start, and a search that `is_brief` stops after its fewest runs.
    """
    settings, are_many = comparison.settings[place], len(comparison.families) > CONTENDERS
    return dataclasses.replace(
        settings.once() if depth == Depth.FIRST_START else settings,
        is_brief=np.bool_(depth == Depth.ONE_RACE),
        loops_steps=None if comparison.has_given_restarts else are_many and is_shared,
    )


def on_same_positions(families: list[Family]) -> list[Family]:
    """Return the `families`, with every autoregression in them set to score the same positions.

    An autoregression takes the first `lags` positions of a sequence as given, and likelihoods
    compare only if they are of the same observations. So each is made to take as many as the
    greatest order among them does. It raises if a part of the data has lags in one family and none
    in another.
    """
    lags_by_family = [
        [support.shape.lags for support in jax.tree.leaves(family.data_support())]
        for family in families
    ]
    most = max((lags or 0 for parts in lags_by_family for lags in parts), default=0)
    if not most:
        return families
    if len({tuple(lags is None for lags in parts) for parts in lags_by_family}) > 1:
        raise ValueError(
            "an autoregression leaves the first positions out of its likelihood, so it compares "
            "only with others: for emissions or series without memory, use autoregression(0)"
        )

    def conditioned(inner: Family) -> Family:
        """Make an autoregression take the `most` first positions as given. Leave others alone."""
        return inner.conditioned_on_lags(most) if isinstance(inner, HasLags) else inner

    return [map_families(conditioned, family) for family in families]


def _kind_of_data(family: Family) -> Hashable:
    """Return a key that is equal for the families that can share one loading of the data.

    `select` keeps one `Rows` for each such key. Families share it if their values and covariates
    have the same supports, which say what the arrays may hold, and if they agree in being fitted by
    EM and in having hidden states.
    """
    supports, structure = jax.tree.flatten(family.data_support())
    return (
        structure,
        tuple(supports),
        family.is_fitted_by_em,
        family.has_hidden_states,
        family.covariate_support(),
    )


def _read_once(
    families: list[Family], given: Block, unlabelled_weight: float, missing: bool
) -> dict[Hashable, Rows]:
    """Load the data `given` once for each kind that the families take, which is usually one.

    A family that takes no covariates gets none, as long as some other family takes them. It raises
    if any family has more components than there are rows. `unlabelled_weight` is the user's factor
    on rows with no label, and `missing` says whether values may be missing. The result is keyed by
    `_kind_of_data`.
    """
    data: dict[Hashable, Rows] = {}
    # The family with the fewest classes loads each kind, since labels that suit it suit them all.
    for family in sorted(families, key=lambda family: family.class_count() or 0):
        kind = _kind_of_data(family)
        if kind not in data:
            ignores_covariates = family.covariate_support() is None and any(
                other.covariate_support() for other in families
            )
            wanted = given._replace(covariates=None) if ignores_covariates else given
            data[kind] = rows_for_start(family, wanted, unlabelled_weight, missing)
        require_enough_rows(data[kind], family.component_count())
    return data


def _require_rows_for_folds(families: list[Family], data: dict[Hashable, Rows], folds: int) -> None:
    """Raise unless, for each family, there is a row for each fold and two for each component.

    The held-out criterion refits each family without one of the `folds`, so `select` checks this
    before it fits anything. Only rows that have weight and something observed count. Rows that are
    split among devices are refused.
    """
    for family in families:
        rows = data[_kind_of_data(family)].require_one_device("criterion='held_out'")
        count = np.count_nonzero(counted_weights_on_host(rows))
        if count < max(folds, 2 * family.component_count()):
            raise ValueError(f"{count} row(s) are too few to fit {family} in {folds} folds")


def _scored(
    comparison: _Comparison, name: str, fit: Fit, fit_to: Callable[[Rows], Fit], rows: Rows
) -> tuple[Fit, Candidate]:
    """Return `fit` as the user gets it, with no spare components, and its row of the table.

    `fit` was made from `rows`, and `fit_to` makes the same kind of fit from others, for the folds.
    Passes over the data still take the padded model, whose programs the candidates share.
    `unadjusted` takes the spare components off for the user, and `name` is the candidate's in the
    table.
    """
    criterion, padded = comparison.criterion, fit.model
    if isinstance(padded, Padded):
        fit = fit._replace(model=jax.device_put(unadjusted(on_host(padded))))
    fit = comparison.provenance.record(fit)
    total, status = float(fit.log_likelihood), Status(int(fit.status))
    size = math.nan if math.isnan(total) else parameter_count(fit.model)
    if criterion == "held_out":
        score = -2 * _held_out_total(comparison.key, fit_to, rows, comparison.folds)
    else:
        if not math.isnan(total):
            require_parameters(fit.model)
        objective = total_score(padded, rows, classified=True) if criterion == "icl" else total
        score = float(penalty(criterion, size, rows)) - 2 * float(objective)
    aic, bic, adjusted_bic = (
        float(penalty(kind, size, rows)) - 2 * total for kind in ("aic", "bic", "adjusted_bic")
    )
    entropy, smallest_class = _class_figures(fit.model, padded, rows)
    return fit, Candidate(
        name=name,
        score=score,
        log_likelihood=total,
        parameters=size,
        status=status,
        aic=aic,
        bic=bic,
        entropy=entropy,
        smallest_class=smallest_class,
        adjusted_bic=adjusted_bic,
    )


def _class_figures(model: Model, padded: Model, rows: Rows) -> tuple[float, float]:
    """Return the relative entropy of the classes of `model`, and the share of the smallest one.

    Both are NaN for a model without classes. `padded` is the same model with any spare components,
    which come after the real ones, and is the one that classifies the `rows`. The relative entropy
    is 1 if every row's class is certain, and 0 if every posterior is uniform. Both figures go in
    the table.
    """
    classes = model.class_count()
    if not classes:
        return math.nan, math.nan
    classified = classification(padded, rows)
    # A class of noise may well be small, so it does not count as the smallest.
    sizes = classified.sizes[: classes - has_noise(model)]
    smallest = float(sizes.min() / classified.sizes.sum()) if classified.sizes.any() else math.nan
    return classified.entropy(classes), smallest


def _with_spurious_marked(table: tuple[Candidate, ...]) -> tuple[Candidate, ...]:
    """Set `SPURIOUS` on each row of the ranked `table` that comes after one with a worse score.

    Such a row has lost its place by the correction for narrow components. The bit is not set if the
    status explains that already, by a floor or a prior.
    """
    worst = np.maximum.accumulate([row.score for row in table])
    explaining = Status.ON_FLOOR | Status.WEAK_PRIOR
    return tuple(
        row._replace(status=row.status | Status.SPURIOUS)
        if row.score < worst_so_far and not row.status & explaining
        else row
        for row, worst_so_far in zip(table, worst, strict=True)
    )


def _held_out_total(key: Array, fit_to: Callable[[Rows], Fit], rows: Rows, folds: int) -> float:
    """Return the log-likelihood of all the `rows`, each under a fit to the folds that lack it.

    The rows that count are dealt into `folds` at random, by `key`, so every candidate gets the same
    folds. A row is left out by giving it zero weight, so all the folds share their compiled
    programs. `capacity` counts the rows with their padding, and `fit_to` fits the candidate to some
    rows.
    """
    random = np.random.default_rng([folds, *np.asarray(jax.random.key_data(key)).tolist()])
    # Padding, and rows that do not count, are in no fold.
    fold_of_row = np.full((rows.capacity, 1), -1)
    counted = np.flatnonzero(counted_weights_on_host(rows))
    fold_of_row[counted, 0] = random.permutation(len(counted)) % folds
    weights = (fold_of_row >= 0) * (1 if rows.weights is None else np.asarray(rows.weights))

    def only(is_kept: np.ndarray) -> Rows:
        """Return the rows with zero weight wherever `is_kept` `(capacity, 1)` is false."""
        kept = (weights * is_kept).astype(working_dtype())
        return dataclasses.replace(rows, weights=jax.device_put(kept))

    def total(fold: int) -> float:
        """Fit to all the other folds, and return the log-likelihood of this `fold`."""
        model = fit_to(only(fold_of_row != fold)).model
        return float(total_score(with_padded_rows(model), only(fold_of_row == fold)))

    return sum(map(total, range(folds)))
