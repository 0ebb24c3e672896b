"""How `select` ranks a fit whose likelihood may be inflated."""

import math
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxprob.data.containers.rows import Rows
from jaxprob.fitting.loop.passes import log_likelihood
from jaxprob.fitting.options import Settings
from jaxprob.fitting.pipeline import fit_data
from jaxprob.fitting.priors import without_priors
from jaxprob.fitting.search.groups import Groups
from jaxprob.fitting.starts import sample_for
from jaxprob.fitting.units import in_working_units
from jaxprob.protocol.capabilities import HasGroups
from jaxprob.protocol.e_step import Hard
from jaxprob.protocol.family import Family
from jaxprob.protocol.results.fit import Fit, Status
from jaxprob.verbs.selection.spurious import find_suspects, spurious_gain, widened


class Rank(NamedTuple):
    is_inflated: bool  # by a floor that could not be allowed for
    score: float

    @property
    def order(self) -> tuple[bool, bool, float]:
        return not math.isfinite(self.score), self.is_inflated, self.score


def ranked_fit(
    key: Array, family: Family, rows: Rows, settings: Settings, hard: Hard, criterion: str
) -> tuple[Fit, Rank]:
    """Return the fit of `family`, and what to add to its criterion for any inflated likelihood."""
    fit = fit_data(key, family, rows, settings, hard)
    status = Status(int(fit.status))
    is_floored, took_prior = Status.ON_FLOOR in status, Status.WEAK_PRIOR in status
    if criterion == "held_out" or not isinstance(family, HasGroups):
        return fit, Rank(is_floored, 0.0)
    model = without_priors(fit.model) if took_prior else fit.model
    model, rows = in_working_units(model, rows)
    groups = Groups(key, family, sample_for(key, family, rows), rows)
    members = groups.members(model)
    # A prior keeps a component on a repeated value off the floor, but its gain is as spurious.
    suspects = find_suspects(groups, model, members, is_floored or took_prior)
    total = float(fit.log_likelihood)
    if took_prior and not suspects.are_all:
        # A column is constant, which lifts every plain fit alike. This one's prior has taken that
        # column off the floor, so it is compared by a plain start from its groups.
        every = suspects._replace(flags=np.arange(groups.slots) < groups.k)
        plain = log_likelihood(widened(groups, model, members, every), rows)
        return fit, Rank(True, 2 * (total - float(plain)))
    gain = spurious_gain(groups, model, members, suspects, total)
    return fit, Rank(is_floored and not suspects.are_all, 2 * float(gain))
