"""Choosing among families."""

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
from jaxprob.models.wrappers.product import product
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.capabilities import HasLags
from jaxprob.protocol.family import Family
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
from jaxprob.verbs.selection.race import CONTENDERS, Depth, Trial, race_candidates
from jaxprob.verbs.selection.ranking import ranked_fit
from jaxprob.verbs.selection.result import Candidate, Selection
from jaxprob.verbs.selection.shared_programs import sharing_programs

# With more candidates than `CONTENDERS`, small data is padded to this many rows, and not to 4,096.
_FEW_ROWS = 512


class _Entry(NamedTuple):
    candidate: Candidate
    family: Family
    fit: Fit


@verb
def select(
    key: Array,
    families: Iterable[Family] | Mapping[Any, Family],
    x: DataLike,
    *,
    criterion: Literal["bic", "aic", "icl", "held_out"] = "bic",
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
        criterion: `"bic"`, `"aic"`, `"icl"`, or `"held_out"`: -2 times the log-likelihood of all
            the rows, each under a fit that did not see it.
        covariates: for those of the families that take them.
        progress: show a bar of the families, and under it that of `fit`.
        folds: how many parts `"held_out"` splits the rows into, at random.

    >>> families = [jp.mixture(jp.poisson(), k) for k in (1, 2)]
    >>> jp.select(jax.random.key(0), families, [0, 1, 2, 30, 31, 32]).family
    mixture(family=poisson(), k=2)
    """
    one_of("criterion", criterion, ("bic", "aic", "icl", "held_out"))
    folds, named = whole_number("folds", folds, 2), _named(families)
    key, every = checked_key(key), on_same_positions([checked_family(each) for _, each in named])
    # Every family must take the options and the data before any is fitted.
    (hardness,) = {options.hardness(hard, family) for family in every}
    tolerances = [options.tolerance(family, tol) for family in every]
    settings = [
        options.settings(
            max_steps, tolerance, restarts, progress, accelerate=accelerate, effort=effort
        )
        for tolerance in tolerances
    ]
    given = Block(x, covariates, weights=weights, labels=labels)
    data = _read_once(every, given, unlabelled_weight, missing)
    require_concrete(
        (key, list(data.values()), settings),
        "select cannot run under jit or vmap: there, use fit and bic",
        TypeError,
    )
    for family in every if criterion == "held_out" else ():
        rows = data[_kind_of_data(family)].require_one_device("criterion='held_out'")
        count = np.count_nonzero(counted_weights_on_host(rows))
        if count < max(folds, 2 * family.component_count()):
            raise ValueError(f"{count} row(s) are too few to fit {family} in {folds} folds")

    are_many = len(every) > CONTENDERS
    if are_many:
        data = {kind: rows.trimmed(_FEW_ROWS) for kind, rows in data.items()}
    provenance = Provenance.of(None, given, unlabelled_weight)

    def trial(place: int, depth: Depth) -> Trial[_Entry]:
        name, family, rows = named[place][0], every[place], data[_kind_of_data(every[place])]
        bar.set_postfix_str(name)
        shared = sharing_programs(family, every, rows)
        its_settings = dataclasses.replace(
            settings[place].once() if depth == Depth.FIRST_START else settings[place],
            is_brief=np.bool_(depth == Depth.ONE_RACE),
            loops_steps=None if restarts else are_many and shared is not family,
        )
        fit_to = partial(fit_data, key, shared, settings=its_settings, hard=hardness)
        fit, rank = ranked_fit(key, shared, rows, its_settings, hardness, criterion)
        fit, candidate = _scored(name, fit, fit_to, rows, provenance, criterion, folds, key)
        bar.update(bar.n < len(every))
        is_clear_cut = depth == Depth.WHOLE and place in searching and int(fit.restarts) == 1
        rank = rank._replace(score=rank.score + candidate.score)
        return Trial(rank, candidate.status, is_clear_cut, _Entry(candidate, family, fit))

    with jax.core.eval_context(), progress_bar(progress, total=len(every), unit=" families") as bar:
        searching = [
            place for place, family in enumerate(every) if will_search(family, settings[place])
        ]
        observations = max(float(observation_count(rows)) for rows in data.values())
        is_small = all(rows.is_small for rows in data.values())
        trials = race_candidates(trial, len(every), searching, observations, is_small)
    in_order = sorted(trials, key=lambda each: each.rank.order)
    table, ranked, fits = zip(*(each.result for each in in_order), strict=True)
    table = _with_spurious_marked(table)
    report(fits[0], settings[-1], data[_kind_of_data(ranked[0])])
    return Selection(criterion, table, ranked, fits, isinstance(families, Mapping))


def on_same_positions(families: list[Family]) -> list[Family]:
    """Likelihoods compare only if they are of the same observations."""
    each = [
        [part.shape.lags for part in jax.tree.leaves(family.data_support())] for family in families
    ]
    most = max((lags or 0 for parts in each for lags in parts), default=0)
    if not most:
        return families
    if len({tuple(lags is None for lags in parts) for parts in each}) > 1:
        raise ValueError(
            "an autoregression leaves the first positions out of its likelihood, so it compares "
            "only with others: for emissions or series without memory, use autoregression(0)"
        )

    def conditioned(part: Family) -> Family:
        return part.conditioned_on_lags(most) if isinstance(part, HasLags) else part

    return [map_families(conditioned, family) for family in families]


def _kind_of_data(family: Family) -> Hashable:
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
    """The rows for each kind of data that the families take, which is usually one."""
    found: dict[Hashable, Rows] = {}
    # Labels that suit the fewest classes suit all.
    for family in sorted(families, key=lambda family: family.class_count() or 0):
        kind = _kind_of_data(family)
        if kind not in found:
            is_spared = family.covariate_support() is None and any(
                other.covariate_support() for other in families
            )
            wanted = given._replace(covariates=None) if is_spared else given
            found[kind] = rows_for_start(family, wanted, unlabelled_weight, missing)
        require_enough_rows(found[kind], family.component_count())
    return found


def _scored(
    name: str,
    fit: Fit,
    fit_to: Callable[[Rows], Fit],
    rows: Rows,
    provenance: Provenance,
    criterion: str,
    folds: int,
    key: Array,
) -> tuple[Fit, Candidate]:
    padded = fit.model
    if isinstance(padded, Padded):
        fit = fit._replace(model=jax.device_put(unadjusted(on_host(padded))))
    fit = provenance.record(fit)
    total, status = float(fit.log_likelihood), Status(int(fit.status))
    size = math.nan if math.isnan(total) else parameter_count(fit.model)
    if criterion == "held_out":
        score = -2 * _held_out_total(key, fit_to, rows, folds)
    else:
        if not math.isnan(total):
            require_parameters(fit.model)
        objective = total_score(padded, rows, classified=True) if criterion == "icl" else total
        score = float(penalty(criterion, size, rows)) - 2 * float(objective)
    aic, bic = (float(penalty(kind, size, rows)) - 2 * total for kind in ("aic", "bic"))
    entropy = smallest = math.nan
    if classes := fit.model.class_count():
        found = classification(padded, rows)
        # The noise is no class that could be too small.
        sizes = found.sizes[: classes - has_noise(fit.model)]
        entropy = found.entropy(classes)
        smallest = float(sizes.min() / found.sizes.sum()) if found.sizes.any() else math.nan
    return fit, Candidate(name, score, total, size, status, aic, bic, entropy, smallest)


def _named(families: Any) -> list[tuple[str, Family]]:
    if isinstance(families, Family):
        families = [families]
    if isinstance(families, Mapping):
        named = [(str(name), family) for name, family in families.items()]
    else:
        named = [(as_call(family), family) for family in families]
    if not named:
        raise ValueError("families is empty")
    return named


def as_call(value: object) -> str:
    """A family as one would type it: without the options that are at their defaults."""
    if not dataclasses.is_dataclass(value):
        return repr(value)
    if isinstance(value, product):
        arguments = [f"{name}={as_call(part)}" for name, part in value.parts.items()]
    else:
        arguments = [
            f"{field.name}=" * (field.default is not dataclasses.MISSING) + as_call(option)
            for field in dataclasses.fields(value)
            if field.init and (option := getattr(value, field.name)) != field.default
        ]
    return f"{type(value).__name__}({', '.join(arguments)})"


def _with_spurious_marked(table: tuple[Candidate, ...]) -> tuple[Candidate, ...]:
    """Those that stand after one of a worse score, if nothing else says why."""
    worst, said = (
        np.maximum.accumulate([row.score for row in table]),
        Status.ON_FLOOR | Status.WEAK_PRIOR,
    )
    return tuple(
        row._replace(status=row.status | Status.SPURIOUS)
        if row.score < bar and not row.status & said
        else row
        for row, bar in zip(table, worst, strict=True)
    )


def _held_out_total(key: Array, fit_to: Callable[[Rows], Fit], rows: Rows, folds: int) -> float:
    """Folds are made by zero weights, so they all share their programs."""
    random = np.random.default_rng([folds, *np.asarray(jax.random.key_data(key)).tolist()])
    fold_of_row = np.full((rows.capacity, 1), -1)
    counted = np.flatnonzero(counted_weights_on_host(rows))
    fold_of_row[counted, 0] = random.permutation(len(counted)) % folds
    weights = (fold_of_row >= 0) * (1 if rows.weights is None else np.asarray(rows.weights))

    def only(is_kept: np.ndarray) -> Rows:
        kept = (weights * is_kept).astype(working_dtype())
        return dataclasses.replace(rows, weights=jax.device_put(kept))

    def total(fold: int) -> float:
        model = fit_to(only(fold_of_row != fold)).model
        return float(total_score(with_padded_rows(model), only(fold_of_row == fold)))

    return sum(map(total, range(folds)))
