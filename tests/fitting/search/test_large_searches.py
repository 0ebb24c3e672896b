"""Searches that need more than starts and single moves: long rows, many components, many rows."""

import jax
import numpy as np
import pytest
from scipy import sparse
from sklearn.metrics import adjusted_rand_score

import jaxprob as jp
from benchmarks import groups
from tests.support import KEY

pytestmark = [pytest.mark.optimized, pytest.mark.exhaustive]


def test_annealing_takes_documents_past_the_optimum_of_their_true_topics():
    family, x, topics, _, _ = groups.documents(np.random.default_rng(0))
    x = sparse.csr_array(x)
    from_truth = jp.em(jp.fit(KEY, family, x, labels=topics, restarts=1).model, x)
    assert jp.fit(KEY, family, x).log_likelihood > from_truth.log_likelihood


def test_one_move_mends_many_places():
    family, x, classes, _, _ = groups.many_subspaces(np.random.default_rng(0))
    assert adjusted_rand_score(classes, jp.predict(jp.fit(KEY, family, x).model, x)) > 0.999


def three_classes(kind, seed):
    """300,000 rows, and the log-likelihood of the model that made them."""
    rng, means = np.random.default_rng(seed), np.zeros((3, 4))
    classes = rng.integers(3 if kind == "near" else 2, size=300_000)
    if kind == "near":
        means[1, 0], means[2, :2] = 1.5, (0.75, 1.3)
    else:
        classes[:30], means[1, 0], means[2, 1] = 2, 4, 8
    x = np.float32(means[classes] + rng.normal(size=(300_000, 4)))
    logs = np.log(np.bincount(classes) / len(x)) - ((x[:, None] - means[None]) ** 2).sum(2) / 2
    return x, (np.logaddexp.reduce(logs, 1) - 2 * np.log(2 * np.pi)).sum()


@pytest.mark.parametrize(
    ("kind", "seed", "way"),
    [("near", 4, "fit"), ("rare", 2, "fit"), ("rare", 7, "stream"), ("rare", 7, "jit")],
)
def test_the_winner_of_a_subsample_loses_no_class_of_the_whole(kind, seed, way):
    """The best fit to the subsample of each of these keys lacks a class."""
    (x, truth), key = three_classes(kind, seed), jax.random.key(seed)
    family = jp.mixture(jp.gaussian(), 3)
    fit = {
        "fit": lambda: jp.fit(key, family, x),
        "stream": lambda: jp.fit_stream(key, family, np.split(x, 3)),
        "jit": lambda: jax.jit(lambda rows: jp.fit(key, family, rows))(x),
    }[way]()
    assert fit.status == 0 and fit.log_likelihood > truth
