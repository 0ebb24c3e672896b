"""A search stops at once when its answer is plain, and `select` drops candidates that lag."""

from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score

import jaxprob as jp
from jaxprob.fitting.search import ahead
from jaxprob.grouping import placement
from jaxprob.grouping.fresh import Groupable
from jaxprob.grouping.moves import regrouped
from jaxprob.grouping.separation import are_well_separated
from jaxprob.protocol.blocks import Block, Sample
from jaxprob.runtime import programs
from jaxprob.verbs.selection.race import Depth, Trial, race_candidates
from jaxprob.verbs.selection.ranking import Rank
from tests.support import KEY, assert_close, compilations, normal, read_csv, with_missing

CLASSES = np.arange(300) % 3
CENTRES = np.array([[0, 0, 0], [9, 0, 9], [0, 9, 9]])
X = normal(300, 3) + CENTRES[CLASSES]


def gaussians(k):
    return jp.mixture(jp.gaussian(), k)


def groupable(x, capacity=512):
    features, weights = np.zeros((1, capacity, x.shape[1]), "f4"), np.zeros((1, capacity), "f4")
    features[0, : len(x)], weights[0, : len(x)] = (x - np.nanmean(x, 0)) / np.nanstd(x, 0), 1
    return Groupable(Sample(Block(features[0]), weights, np.int32(0), len(x)), weights, features)


def test_clear_cut_groups_take_one_start_and_end_at_their_own_moments():
    fit = jp.fit(KEY, gaussians(3), X)
    assert fit.restarts == fit.restarts_at_best == 1 and fit.status == 0
    assert "effort" not in str(fit)
    means = np.array([X[np.equal(CLASSES, each)].mean(0) for each in range(3)])
    assert_close(np.sort(fit.model.components.mean, 0), np.sort(means, 0))
    assert jp.fit(KEY, gaussians(3), X, effort=2).restarts >= 8


@pytest.mark.exhaustive
def test_a_batch_may_mix_clear_cut_fits_with_searched_ones():
    tables = np.stack([X, normal(300, 3) + CENTRES[CLASSES] / 4])
    found = jax.jit(jax.vmap(lambda x: jp.fit(KEY, gaussians(3), x)))(tables)
    alone = [jp.fit(KEY, gaussians(3), x) for x in tables]
    assert found.restarts[0] == 1 < found.restarts[1]
    assert_close(found.log_likelihood, [fit.log_likelihood for fit in alone])


@pytest.mark.parametrize(
    ("x", "k", "expected"),
    [
        (X, 3, True),
        (with_missing(X, 0.02), 3, True),
        (X, 2, False),
        (X, 4, False),
        (np.c_[X, np.ones(300)], 3, False),
        # k-means spends a centre on one far row, and a mixture should not.
        (np.r_[X, [[1e4, 1e4, 1e4]]], 2, False),
        # Two clusters look like one from a third that is far away.
        (X + 1e3 * (CLASSES == 2)[:, None], 2, False),
    ],
    ids=["right k", "gaps", "too few", "too many", "constant", "outlier", "two scales"],
)
def test_which_groups_are_well_separated(x, k, expected):
    with np.errstate(invalid="ignore"):
        rows = groupable(x)
    assert are_well_separated(rows, rows.groups(KEY, k, k), k) == expected


@settings(max_examples=12)
@given(seed=st.integers(0, 99), number=st.integers(0, 12), count=st.integers(60, 300))
def test_numpy_and_the_programs_find_the_same_groups(seed, number, count):
    x = with_missing((normal(300, 3, seed=seed) + CENTRES[CLASSES] / 3)[:count], 0.05)
    rows = groupable(x).for_restart(np.int32(number))

    def fresh_and_moved():
        members = rows.groups(KEY, 3, 3)
        soft = (0.97 * np.asarray(members) + 0.01 * rows.weights[:, None]).astype("f4")
        return members, regrouped(KEY, rows, soft, 3, np.int32(number))[0]

    in_numpy = fresh_and_moved()
    with mock.patch.object(placement, "_MOST_NUMPY_ENTRIES", 0):
        compiled = fresh_and_moved()
    assert isinstance(in_numpy[0], np.ndarray) and isinstance(compiled[0], jax.Array)
    assert_close(in_numpy, compiled, 1e-3)


def race(first_scores, gains, is_clear_cut=False, is_small=False):
    """Return how deeply each candidate is searched, on 100 observations."""

    def fit(place, depth):
        score = first_scores[place] - gains.get(place, 0) * (depth > Depth.FIRST_START)
        return Trial(Rank(False, score), jp.Status.OK, is_clear_cut and depth == Depth.WHOLE, depth)

    count = len(first_scores)
    return [trial.result for trial in race_candidates(fit, count, range(count), 100, is_small)]


def test_how_deeply_candidates_are_searched():
    first, brief, whole = Depth
    assert race([0, 40, 60, np.nan], {}) == [whole, whole, first, whole]
    assert race([0, 40, 60], {}, is_clear_cut=True) == [whole, first, first]
    # What one search gains shows how far behind a candidate may still win from.
    assert race([0, 40, 90, 500], {1: 30}) == [whole, whole, whole, first]
    assert race([*range(8), 15, 40], {0: 10}) == [whole] * 8 + [first, first]
    assert race([*range(8), 9, 40], {0: 10}) == [whole] * 8 + [brief, first]
    assert race(range(0, 3400, 100), {}, is_small=True) == [whole] + [brief] * 15 + [first] * 18


@pytest.mark.exhaustive
def test_select_finds_a_winner_whose_first_start_is_poor():
    crabs = read_csv("crabs")
    x, kinds = crabs[["FL", "RW", "CL", "CW", "BD"]], ("full", "diag", "spherical")
    families = [jp.mixture(jp.gaussian(kind), k) for kind in kinds for k in range(1, 7)]
    found = jp.select(KEY, families, x)
    assert found.family == gaussians(4) and abs(found.best.log_likelihood + 1223.7) < 0.1
    assert adjusted_rand_score(crabs.sp + crabs.sex, jp.predict(found.best.model, x)) > 0.75
    assert found.fits[-1].restarts <= 8 < found.best.restarts


@pytest.mark.exhaustive
def test_a_program_that_is_compiled_ahead_is_compiled_once(monkeypatch):
    x = normal(300, 7) + 2 * CLASSES[:, None]
    monkeypatch.setattr(ahead, "visible_core_count", lambda: 2)
    monkeypatch.setattr(programs, "_programs", type(programs._programs)())
    with compilations() as compiled:
        fit = jp.fit(KEY, gaussians(3), x)
    names = [each["fun_name"] for each in compiled]
    assert names.count("jit(_statistics)") == names.count("jit(maximise)") == 1
    assert any(isinstance(each, programs.Compiling) for each in programs._programs.values())
    assert_close(fit.log_likelihood, np.sum(jp.log_prob(fit.model, x)), 1e-5)
