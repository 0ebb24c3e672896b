"""The laws that take integrals: the density is normalised, and the sampler follows it.

`check_family` (`testing/laws.py`) calls both on a `Subject`, which is the family with its rows
(`testing/subject.py`). The *entries* of a row are all its numbers, over every part and position. An
integral over some of them is taken by importance sampling from `testing/proposals.py`, with the
others missing, which the model integrates out itself.

A subject's `start` is the family's first model, and its `fit` is EM from there. Its `scores` are
the rows' log-densities under a model, and `like_first_row(x)` is the subject of other rows `x`. An
`Integral` holds the positions of its `entries` in a row, the proposal's `values`
`(draws, entries)`, and their importance `weights` `(draws,)`, which are the model's density over
the proposal's.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxprob.montecarlo.pareto import Maxima
from jaxprob.protocol.model import Model
from jaxprob.protocol.posteriors import posterior_mean
from jaxprob.runtime.errors import NotDefined
from jaxprob.testing.proposals import propose
from jaxprob.testing.subject import Subject, flat
from jaxprob.verbs.sampling import sample
from jaxprob.verbs.selection.criteria import parameter_count

# How many rows are drawn at a time, from the proposal or from the model.
_DRAWS = 4096
# An integral over a whole row takes so many batches of draws. One over a single entry takes one.
_BATCHES = 16
# A row with more entries than this is not integrated as a whole.
_MOST_ENTRIES = 12
# At most this many entries are integrated alone.
_MOST_ALONE = 8
# An integral counts only if its weights are worth so many equal ones.
_FEWEST_EFFECTIVE = 200
# Nor does it count if their Pareto k is above this, where they have no standard error.
_HEAVY_TAIL = 0.5
# An estimate may miss its true value by so many standard errors.
_STANDARD_ERRORS = 5
# It may miss by this much more, which is all the tolerance that a stratified integral has.
_SLACK = 0.005


class Integral(NamedTuple):
    """Importance sampling over some entries of a row, with the others missing."""

    entries: np.ndarray  # the positions of those entries in a row
    values: np.ndarray  # (draws, those entries): from the proposal
    weights: np.ndarray  # (draws,): the model's density over the proposal's

    def assert_mean(self, terms: Any, wanted: float, variance: float, what: str) -> None:
        """Raise unless the mean of `terms` `(draws,)` under the model's density is near `wanted`.

        `variance` is that of `wanted`, if it is an estimate too. `what` names the mean in the
        error. The mean may miss by a few standard errors and a little slack.
        """
        weighted = self.weights * terms
        # One entry alone is stratified, so its draws add next to no noise.
        variance += weighted.var() / len(weighted) * (len(self.entries) > 1)
        if not abs(weighted.mean() - wanted) <= _STANDARD_ERRORS * math.sqrt(variance) + _SLACK:
            raise AssertionError(
                f"{what} is {weighted.mean():.3f} under the density, and not {wanted:.3f}, over "
                f"the entries {self.entries.tolist()} of a row"
            )


def _integrals(subject: Subject, model: Model) -> Iterator[Integral]:
    """Yield integrals of the density of `model`: over single entries, and then over a short row.

    An entry is taken alone only if the model lets the rest of the row be missing. An integral whose
    weights are too uneven to be trusted is left out. Both laws compare these with what they should
    be.
    """
    (parts, structure), rng = jax.tree.flatten(subject.x), np.random.default_rng(0)
    sizes = [part[0].size for part in parts]
    can_be_alone = np.repeat([not support.has_whole_rows for support in subject.supports], sizes)
    choices = [[entry] for entry in np.flatnonzero(can_be_alone)[:_MOST_ALONE]]
    # A short row is also taken whole, unless it is one entry that has been chosen already.
    if sum(sizes) <= _MOST_ENTRIES and [0] * sum(sizes) not in choices:
        choices.append(list(range(sum(sizes))))

    def batch(entries: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Return new draws `(_DRAWS, entries)` of these `entries`, and their importance weights."""
        pairs = zip(parts, subject.supports, strict=True)
        proposals = [propose(rng, flat(part), support, _DRAWS) for part, support in pairs]
        values, logs = (np.hstack(pieces) for pieces in zip(*proposals, strict=True))
        # The other entries become missing, and the flat draws go back into the form of the data.
        shown = np.where(np.isin(range(sum(sizes)), entries), values, np.nan)
        pieces = zip(np.split(shown, np.cumsum(sizes)[:-1], 1), parts, strict=True)
        x = jax.tree.unflatten(structure, [a.reshape(-1, *b.shape[1:]) for a, b in pieces])
        scores = subject.like_first_row(x).scores(model)
        return values[:, entries], np.exp(scores - logs[:, entries].sum(1))

    for entries in choices:
        batches = [batch(entries) for _ in range(_BATCHES if len(entries) > 1 else 1)]
        values, weights = map(np.concatenate, zip(*batches, strict=True))
        # Weights that have all underflowed show only that the proposal missed the density.
        is_enough = weights.sum() ** 2 > _FEWEST_EFFECTIVE * (weights**2).sum()
        if is_enough and not (len(entries) > 1 and _has_heavy_tail(weights)):
            yield Integral(np.array(entries), values, weights)


def _has_heavy_tail(weights: np.ndarray) -> bool:
    """Return whether much of an integral lies in draws so rare that the sample has none of them.

    A density that is a narrow ridge through many entries gives such importance weights. Their mean
    and its standard error are then both far too small.
    """
    logs = jnp.log(jnp.asarray(weights))[None]
    maxima = Maxima.empty(1, len(weights), len(weights), logs.dtype).add(jnp.int32(0), logs)
    return bool(maxima.shapes(len(weights))[0][0] > _HEAVY_TAIL)


def density_is_normalised(subject: Subject) -> None:
    """Raise unless the density of the start integrates to 1, in each of its `_integrals`."""
    for integral in _integrals(subject, subject.start):
        # The mean of the constant 1 must be 1, and that target has no variance.
        integral.assert_mean(1, 1, 0, "the total mass")


def sampler_follows_density(subject: Subject) -> None:
    """Raise unless draws from the fitted model follow its density. Skip a model with no sampler.

    There are two tests. The shares of the draws below five quantiles must match the integrals of
    the density. And a refit to the draws must gain no more than chance allows, which also tests
    rows that are too wide to integrate. `support.shape.order` is above 0 for sequences, whose draws
    need a length.
    """
    model, support = subject.fit.model, subject.supports[0]
    length = jax.tree.leaves(subject.x)[0].shape[1] if support.shape.order else None
    covariates = subject.take(np.zeros(_DRAWS, int)).covariates
    try:
        drawn = sample(subject.key, model, _DRAWS, length=length, covariates=covariates)
    except NotDefined:
        return
    # The draws become floats, in the shape that the subject's rows have.
    drawn = jax.tree.map(lambda a, b: np.reshape(a, (-1, *b.shape[1:])) * 1.0, drawn, subject.x)
    draws = np.hstack([flat(np.asarray(part)) for part in jax.tree.leaves(drawn)])
    for integral in _integrals(subject, model):
        entries = draws[:, integral.entries]
        for cuts in np.quantile(entries, [0.05, 0.25, 0.5, 0.75, 0.95], axis=0):
            # The event is that an entry and its neighbour are both below their cuts, which also
            # shows how they depend on each other. An entry alone is its own neighbour.
            seen, due = ((a <= cuts) & np.roll(a <= cuts, 1, 1) for a in (entries, integral.values))
            for share, terms in zip(seen.mean(0), due.T, strict=True):
                integral.assert_mean(terms, share, share * (1 - share) / _DRAWS, "a share of draws")
    # At any width, twice the gain of a refit to its own draws is about chi-squared.
    own_rows, size = subject.like_first_row(drawn), parameter_count(posterior_mean(model))
    gain = own_rows.scores(own_rows.em(model).model).sum() - own_rows.scores(model).sum()
    if not gain < size + 15:
        raise AssertionError(f"a refit to {_DRAWS} of the model's own draws gains {gain:.1f} nats")
