"""The laws that take integrals: the density is normalised, and the sampler follows it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxprob.protocol.model import Model
from jaxprob.runtime.errors import NotDefined
from jaxprob.testing.proposals import propose
from jaxprob.testing.subject import Subject, flat
from jaxprob.verbs.sampling import sample
from jaxprob.verbs.selection.criteria import parameter_count

_DRAWS, _BATCHES, _MOST_ENTRIES, _MOST_ALONE = 4096, 16, 12, 8
# An integral counts if its weights are worth so many equal ones.
_FEWEST_EFFECTIVE = 200
_STANDARD_ERRORS, _SLACK = 5, 0.005


class Integral(NamedTuple):
    """Importance sampling over some entries of a row, with the others missing."""

    entries: np.ndarray
    values: np.ndarray  # (draws, those entries)
    weights: np.ndarray

    def assert_mean(self, terms: Any, wanted: float, variance: float, what: str) -> None:
        found = self.weights * terms
        # One entry alone is stratified.
        variance += found.var() / len(found) * (len(self.entries) > 1)
        if not abs(found.mean() - wanted) <= _STANDARD_ERRORS * math.sqrt(variance) + _SLACK:
            raise AssertionError(
                f"{what} is {found.mean():.3f} under the density, and not {wanted:.3f}, over the "
                f"entries {self.entries.tolist()} of a row"
            )


def _integrals(subject: Subject, model: Model) -> Iterator[Integral]:
    """Over each of the first entries alone, and then over whole rows if they are short."""
    (parts, structure), rng = jax.tree.flatten(subject.x), np.random.default_rng(0)
    sizes = [part[0].size for part in parts]
    can_be_alone = np.repeat([not support.has_whole_rows for support in subject.supports], sizes)
    choices = [[entry] for entry in np.flatnonzero(can_be_alone)[:_MOST_ALONE]]
    if sum(sizes) <= _MOST_ENTRIES and [0] * sum(sizes) not in choices:
        choices.append(list(range(sum(sizes))))

    def batch(entries: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        pairs = zip(parts, subject.supports, strict=True)
        found = [propose(rng, flat(part), support, _DRAWS) for part, support in pairs]
        values, logs = (np.hstack(pieces) for pieces in zip(*found, strict=True))
        shown = np.where(np.isin(range(sum(sizes)), entries), values, np.nan)
        pieces = zip(np.split(shown, np.cumsum(sizes)[:-1], 1), parts, strict=True)
        x = jax.tree.unflatten(structure, [a.reshape(-1, *b.shape[1:]) for a, b in pieces])
        scores = subject.like_first_row(x).scores(model)
        return values[:, entries], np.exp(scores - logs[:, entries].sum(1))

    for entries in choices:
        batches = [batch(entries) for _ in range(_BATCHES if len(entries) > 1 else 1)]
        values, weights = map(np.concatenate, zip(*batches, strict=True))
        # Weights that have all underflowed show only that the proposal missed the density.
        if weights.sum() ** 2 > _FEWEST_EFFECTIVE * (weights**2).sum():
            yield Integral(np.array(entries), values, weights)


def density_is_normalised(subject: Subject) -> None:
    for integral in _integrals(subject, subject.start):
        integral.assert_mean(1, 1, 0, "the total mass")


def sampler_follows_density(subject: Subject) -> None:
    model, support = subject.fit.model, subject.supports[0]
    length = jax.tree.leaves(subject.x)[0].shape[1] if support.shape.order else None
    covariates = subject.take(np.zeros(_DRAWS, int)).covariates
    try:
        drawn = sample(subject.key, model, _DRAWS, length=length, covariates=covariates)
    except NotDefined:
        return
    drawn = jax.tree.map(lambda a, b: np.reshape(a, (-1, *b.shape[1:])) * 1.0, drawn, subject.x)
    draws = np.hstack([flat(np.asarray(part)) for part in jax.tree.leaves(drawn)])
    for integral in _integrals(subject, model):
        entries = draws[:, integral.entries]
        for cuts in np.quantile(entries, [0.05, 0.25, 0.5, 0.75, 0.95], axis=0):
            # Pairs of neighbours show how the entries depend on each other.
            seen, due = ((a <= cuts) & np.roll(a <= cuts, 1, 1) for a in (entries, integral.values))
            for share, terms in zip(seen.mean(0), due.T, strict=True):
                integral.assert_mean(terms, share, share * (1 - share) / _DRAWS, "a share of draws")
    # At any width, twice the gain of a refit to its own draws is about chi-squared.
    own_rows, size = subject.like_first_row(drawn), parameter_count(model)
    gain = own_rows.scores(own_rows.em(model).model).sum() - own_rows.scores(model).sum()
    if not gain < size + 15:
        raise AssertionError(f"a refit to {_DRAWS} of the model's own draws gains {gain:.1f} nats")
