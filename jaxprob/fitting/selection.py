"""Choosing among families."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.core.errors import checked_key, one_of, whole_number
from jaxprob.core.protocol import Family
from jaxprob.core.pytree import is_traced
from jaxprob.core.result import Fit, Status, name_of, warn_about
from jaxprob.core.rows import Rows
from jaxprob.fitting import options
from jaxprob.fitting.criteria import parameter_count, penalty, require_parameters, total_score
from jaxprob.fitting.em import rows_for_start, solve
from jaxprob.fitting.engine import run_fit


class Candidate(NamedTuple):
    """One row of `Selection.table`."""

    name: str
    score: float
    log_likelihood: float
    parameters: float
    status: Status


@dataclasses.dataclass(frozen=True, repr=False)
class Selection:
    """What `select` returns. Print it to read the table.

    Attributes:
        criterion: what the scores are.
        table: a named tuple for each family, best first, with its `name`, `score`,
            `log_likelihood`, `parameters` and `status`. `pandas.DataFrame` takes it.
        families, fits: in the order of the table.

    >>> jp.select(jax.random.key(0), {"counts": jp.poisson()}, [0, 1, 2])
    family   bic  behind  log-likelihood  parameters  status
    counts  8.48    0.00           -3.69           1  ok
    """

    criterion: str
    table: tuple[Candidate, ...]
    families: tuple[Family, ...]
    fits: tuple[Fit, ...]

    @property
    def best(self) -> Fit:
        """The fit of the winning family."""
        return self.fits[0]

    @property
    def family(self) -> Family:
        """The winning family."""
        return self.families[0]

    def __repr__(self) -> str:
        lines = [("family", self.criterion, "behind", "log-likelihood", "parameters", "status")]
        for name, score, total, size, status in self.table:
            words = name_of(status)
            behind = score - self.table[0].score
            lines.append(
                (name, f"{score:.2f}", f"{behind:.2f}", f"{total:.2f}", f"{size:g}", words)
            )
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), status])
            for name, *numbers, status in lines
        )


def select(
    key: Array,
    families: Iterable[Family] | Mapping[Any, Family],
    x: Any,
    *,
    criterion: Literal["bic", "aic", "icl", "held_out"] = "bic",
    folds: int = 5,
    weights: Any = None,
    labels: Any = None,
    restarts: int = 5,
    hard: options.Hard = False,
    max_steps: int = options.MAX_STEPS,
    tol: float | None = None,
    unlabelled_weight: float = 1.0,
) -> Selection:
    """Fit each family to `x`, and rank them. Lower scores are better.

    A fit on the variance floor has an inflated likelihood, so it ranks after those that are not.
    The winner decides the shape of the result, so `select` cannot itself be traced.

    Args:
        key: a random key, for the starts and the folds.
        families: a sequence of them, or a dict from names for the table to them.
        x: as in `fit`, as are the arguments that are not listed here.
        criterion: `"bic"`, `"aic"`, `"icl"`, or `"held_out"`: -2 times the log-likelihood of all
            the rows, each under a fit that did not see it.
        folds: how many parts `"held_out"` splits the rows into, at random.

    >>> families = [jp.mixture(jp.poisson(), k) for k in (1, 2)]
    >>> jp.select(jax.random.key(0), families, [0, 1, 2, 30, 31, 32]).family
    mixture(family=poisson(), k=2)
    """
    one_of("criterion", criterion, ("bic", "aic", "icl", "held_out"))
    folds, named = whole_number("folds", folds, 2), _named(families)
    # Every family must take the data before any is fitted.
    for _, family in named:
        settings = options.settings_for(family, hard, max_steps, tol, restarts)
        rows = rows_for_start(family, x, weights, labels, unlabelled_weight)
        if criterion == "held_out":
            rows.require_one_device("criterion='held_out'")
        if criterion == "held_out" and len(rows) < max(folds, 2 * family._components()):
            raise ValueError(f"{len(rows)} row(s) are too few to fit {family} in {folds} folds")

    entries = []
    for name, family in named:
        rows = rows_for_start(family, x, weights, labels, unlabelled_weight)
        settings = options.settings_for(family, hard, max_steps, tol, restarts)
        fit = solve(checked_key(key), family, rows, settings)
        if is_traced(fit):
            raise TypeError("select cannot run under jit or vmap: there, use fit and bic")
        total, status = float(fit.log_likelihood), Status(int(fit.status))
        size = math.nan if math.isnan(total) else parameter_count(fit.model)
        if criterion == "held_out":
            score = -2 * _held_out_total(key, family, rows, settings, folds)
        else:
            if not math.isnan(total):
                require_parameters(fit.model)
            weight = len(rows) if rows.weights is None else rows.weights.sum(dtype=float)
            own = total_score(fit.model, rows, classified=True)[0] if criterion == "icl" else total
            score = float(penalty(criterion, size, weight)) - 2 * float(own)
        entries.append((Candidate(name, score, total, size, status), family, fit))

    table, ranked, fits = zip(*sorted(entries, key=lambda entry: _rank(entry[0])), strict=True)
    warn_about(fits[0].status, settings.wants_convergence)
    return Selection(criterion, table, ranked, fits)


def _named(families: Any) -> list[tuple[str, Family]]:
    if isinstance(families, Family):
        families = [families]
    if isinstance(families, Mapping):
        named = [(str(name), family) for name, family in families.items()]
    else:
        named = [(_as_call(family), family) for family in families]
    if not named:
        raise ValueError("families is empty")
    return named


def _as_call(value: Any) -> str:
    """A family as one would type it: without the options that are at their defaults."""
    if not dataclasses.is_dataclass(value):
        return repr(value)
    if parts := getattr(value, "parts", None):
        arguments = [f"{name}={_as_call(part)}" for name, part in parts.items()]
    else:
        arguments = [
            f"{field.name}=" * (field.default is not dataclasses.MISSING) + _as_call(own)
            for field in dataclasses.fields(value)
            if (own := getattr(value, field.name)) != field.default
        ]
    return f"{type(value).__name__}({', '.join(arguments)})"


def _rank(candidate: Candidate) -> tuple[bool, bool, float]:
    return not math.isfinite(candidate.score), Status.ON_FLOOR in candidate.status, candidate.score


def _held_out_total(
    key: Array, family: Family, rows: Rows, settings: options.Settings, folds: int
) -> float:
    """Folds are made by zero weights, so they all share one compiled program."""
    fold_of_row = jax.random.permutation(jax.random.fold_in(key, folds), len(rows)) % folds
    weights = rows.unpack(rows.arrays)[1]

    def only(is_kept: Array) -> Rows:
        return dataclasses.replace(rows, weights=jnp.where(is_kept, weights, 0)[:, None])

    def total(fold: int) -> float:
        model = run_fit(key, family, only(fold_of_row != fold), settings).model
        return float(total_score(model, only(fold_of_row == fold))[0])

    return sum(map(total, range(folds)))
