"""How `select` (`verbs/selection/select.py`) ranks a fit whose likelihood may be inflated.

A component that is narrow around a few rows, or around a repeated value, has a very high density
there. Its variance may even sit on the *floor*, the least that a fit allows. Such components are
*suspects*. The fit is ranked by the likelihood that it has once they are *widened*, that is,
started again from their own rows (`verbs/selection/spurious.py`). A search may have ended under a
weak prior that holds such variances up; a *plain* fit is one that has no prior.

A `Rank` holds a `score`, of which lower is better. A rank `is_inflated` if the floor has raised the
likelihood in a way that widening could not take out of that score.
"""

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
    """Where a fit stands among the candidates."""

    is_inflated: bool  # whether a floor has raised the likelihood in a way that `score` still holds
    score: float  # lower is better; `select` adds the criterion to what `ranked_fit` gives

    @property
    def order(self) -> tuple[bool, bool, float]:
        """The key to sort by. Failed fits come last, and inflated ones after all the sound ones.

        Within each of those three kinds, a lower score comes first.
        """
        return not math.isfinite(self.score), self.is_inflated, self.score


def ranked_fit(
    key: Array, family: Family, rows: Rows, settings: Settings, hard: Hard, criterion: str
) -> tuple[Fit, Rank]:
    """Return the fit of `family`, and a `Rank` whose score is what to add to its criterion.

    That correction is twice the log-likelihood that the fit loses when its suspects are widened. It
    is 0 for the held-out criterion, which scores other rows than the fit saw, and for a family that
    has no components to widen.

    `settings` holds the options of the fit, and `hard` what its E-step maximises over in place of
    summing. `groups` holds a sample of the rows, and `members` each component's weight in each of
    those. Its `slots` count the `k` components and any spare ones that pad the mixture.
    """
    fit = fit_data(key, family, rows, settings, hard)
    status = Status(int(fit.status))
    is_floored, took_prior = Status.ON_FLOOR in status, Status.WEAK_PRIOR in status
    if criterion == "held_out" or not isinstance(family, HasGroups):
        return fit, Rank(is_floored, 0.0)
    model = without_priors(fit.model) if took_prior else fit.model
    model, rows = in_working_units(model, rows)
    groups = Groups(key, family, sample_for(key, family, rows), rows)
    members = groups.members(model)
    # A prior keeps a component on a repeated value off the floor, but its gain is still spurious.
    suspects = find_suspects(groups, model, members, is_floored or took_prior)
    total = float(fit.log_likelihood)
    # A floored fit has all its components suspect, `are_all`, unless a column is constant.
    if took_prior and not suspects.are_all:
        # Some column is constant in all the rows, which inflates every plain fit alike. The prior
        # has taken that column off the floor in this fit. So that it compares with the others, it
        # is ranked by the likelihood of a plain start from its own groups.
        all_components = suspects._replace(flags=np.arange(groups.slots) < groups.k)
        plain_total = log_likelihood(widened(groups, model, members, all_components), rows)
        return fit, Rank(is_inflated=True, score=2 * (total - float(plain_total)))
    gain = spurious_gain(groups, model, members, suspects, total)
    return fit, Rank(is_floored and not suspects.are_all, 2 * float(gain))
