"""Starts find the right optimum, and a fit says how many did."""

import jax
import numpy as np
import pytest
from sklearn.cluster import KMeans

import jaxprob as jp
from tests.support import KEY, normal, read_csv, with_missing

pytestmark = pytest.mark.optimized
KEYS = [jax.random.key(seed) for seed in range(10)]


def clusters(seed, k, d, rows=4000):
    """Of unequal sizes and widths, with no two means within 6 deviations."""
    rng = np.random.default_rng(seed)
    means = np.empty((0, d))
    while len(means) < k:
        new = rng.normal(size=d) * max(4 * k ** (1 / d) / d**0.5, 1)
        if (np.linalg.norm(means - new, axis=1) > 6).all():
            means = np.vstack([means, new])
    sizes = rng.uniform(1, 3, k)
    group = rng.choice(k, rows, p=sizes / sizes.sum())
    return means[group] + normal(rows, d, seed=seed) * rng.uniform(0.7, 1.2, (k, 1))[group], group


def finds_all(found, group):
    """Each true cluster lies mostly in a found one of its own."""
    majorities = [np.bincount(np.asarray(found)[group == own]).argmax() for own in np.unique(group)]
    return len(set(majorities)) == len(majorities)


@pytest.mark.parametrize(("k", "d"), [(5, 64), (18, 14), (40, 2)])
@pytest.mark.exhaustive
def test_one_start_finds_every_cluster(k, d):
    family, right = jp.mixture(jp.gaussian("spherical"), k), 0
    for seed, key in enumerate(KEYS):
        x, group = clusters(seed, k, d)
        right += finds_all(jp.predict(jp.init(key, family, x), x), group)
    assert right >= 9


@pytest.mark.exhaustive
def test_k_means_is_as_tight_as_from_the_true_centres():
    right = 0
    for seed, key in enumerate(KEYS):
        x, group = clusters(seed, 18, 14)
        means = np.stack([x[group == own].mean(0) for own in range(18)])
        right += jp.kmeans(key, x, 18).inertia < 1.001 * KMeans(18, init=means).fit(x).inertia_
    assert right >= 9


@pytest.mark.exhaustive
def test_moves_take_missing_values_and_leave_labelled_classes_in_place():
    x, group = clusters(0, 18, 14)
    x, labels = with_missing(x, 0.1), np.where((group < 6) & (np.arange(len(x)) < 200), group, -1)
    found = jp.predict(jp.init(KEY, jp.mixture(jp.gaussian("spherical"), 18), x, labels=labels), x)
    assert finds_all(found, group) and (found == group)[group < 6].mean() > 0.95


@pytest.mark.exhaustive
def test_ten_restarts_find_the_four_groups_of_crabs():
    x = read_csv("crabs")[["FL", "RW", "CL", "CW", "BD"]]
    fits = [jp.fit(key, jp.mixture(jp.gaussian(), 4), x, restarts=10) for key in KEYS]
    assert sum(fit.log_likelihood > -1225 for fit in fits) >= 8
    assert all(1 <= fit.restarts_at_best < fit.restarts for fit in fits)
    assert "restarts_at_best" in repr(fits[0])


@pytest.mark.exhaustive
def test_select_finds_the_best_four_classes_of_carcinoma():
    x, family = read_csv("carcinoma"), jp.mixture(jp.bernoulli(), 4)
    totals = [jp.select(key, family, x).best.log_likelihood for key in KEYS]
    assert np.isclose(totals, -289.286, atol=2e-3, rtol=0).sum() >= 8


def test_restarts_that_agree_are_counted():
    x, family = normal(300) + 8 * (np.arange(300) % 2), jp.mixture(jp.gaussian("spherical"), 2)
    fit = jp.fit(KEY, family, x, restarts=3)
    assert (fit.restarts, fit.restarts_at_best) == (3, 3)
    assert jp.fit(KEY, family, x, restarts=1).restarts_at_best == 1
