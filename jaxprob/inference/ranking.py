"""How `select` ranks a fit whose likelihood may be inflated."""

import math
from typing import NamedTuple

from jax import Array

from jaxprob.compose.grouping import HasGroups
from jaxprob.core.e_step import Hard
from jaxprob.core.family import Family
from jaxprob.core.result import Fit, Status
from jaxprob.data.rows import Rows
from jaxprob.solvers.fit_data import finished, plain_fit
from jaxprob.solvers.groups import Groups
from jaxprob.solvers.options import Settings
from jaxprob.solvers.starts import sample_for
from jaxprob.solvers.units import in_working_units


class Rank(NamedTuple):
    is_inflated: bool  # by a floor that could not be allowed for
    score: float

    @property
    def order(self) -> tuple[bool, bool, float]:
        return not math.isfinite(self.score), self.is_inflated, self.score


def ranked_fit(
    key: Array, family: Family, rows: Rows, settings: Settings, hard: Hard, criterion: str
) -> tuple[Fit, Rank]:
    """The fit, and the rank that it would have if it scored zero."""
    whitened = in_working_units(family, rows)[1]
    plain = plain_fit(key, family, whitened, settings, hard)
    fit = finished(key, family, plain, whitened, settings, hard)
    if criterion == "held_out":
        return fit, Rank(Status.ON_FLOOR in Status(int(fit.status)), 0.0)
    is_inflated, merit = _judged(key, family, plain, whitened)
    # A constant column lifts all the plain fits alike, so then those are compared.
    if Status.WEAK_PRIOR in Status(int(fit.status)) and not is_inflated:
        is_inflated, merit = _judged(key, family, fit, rows)
    return fit, Rank(is_inflated, 2 * (float(fit.log_likelihood) - merit))


def _judged(key: Array, family: Family, fit: Fit, rows: Rows) -> tuple[bool, float]:
    """Whether a floor inflates it still, and its log-likelihood less any spurious gain."""
    total, is_floored = float(fit.log_likelihood), Status.ON_FLOOR in Status(int(fit.status))
    if not isinstance(family, HasGroups):
        return is_floored, total
    groups = Groups(key, family, sample_for(key, family, rows), rows)
    members = groups.members(fit.model)
    suspects = groups.suspects(fit.model, members, is_floored)
    gain = groups.spurious_gain(fit.model, members, suspects, total)
    return is_floored and not suspects.are_all, total - float(gain)
