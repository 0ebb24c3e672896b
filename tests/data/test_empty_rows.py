"""A row with nothing observed changes no result: an empty document, no trials or no exposure."""

import jax
import numpy as np
import pytest
from scipy import sparse, special, stats

import jaxprob as jp
from tests.support import KEY, assert_close, normal

PROBS = np.array([[0.6, 0.3, 0.05, 0.05], [0.1, 0.1, 0.3, 0.5]])
TOPICS = jp.Mixture([0.4, 0.6], jp.Multinomial(PROBS))
DOCUMENTS = np.random.default_rng(0).multinomial(6, PROBS[np.arange(60) % 2])
KEPT = np.sort(np.random.default_rng(1).choice(400, 60, replace=False))
forms = pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])


def scattered(rows, filling=0.0):
    """The 60 rows, among 340 others that hold `filling`."""
    whole = np.full((400, *rows.shape[1:]), filling)
    whole[KEPT] = rows
    return whole


@forms
def test_criteria_count_only_documents_that_have_words(form):
    x = form(scattered(DOCUMENTS))
    joint = np.log([[0.4], [0.6]]) + [stats.multinomial.logpmf(DOCUMENTS, 6, p) for p in PROBS]
    bic = 7 * np.log(60) - 2 * special.logsumexp(joint, 0).sum()
    assert_close(jp.bic(TOPICS, x), bic, 1e-5)
    assert_close(jp.icl(TOPICS, x), 7 * np.log(60) - 2 * joint.max(0).sum(), 1e-5)
    found = jp.summary(TOPICS, x, method=None).statistics
    assert found["rows"] == 60
    assert_close(found["class_sizes"], special.softmax(joint, 0).sum(1).tolist())
    # The tolerance of a fit is for each unit of this weight.
    assert jp.e_step(TOPICS, x).weight == 60


@pytest.mark.exhaustive
def test_traced_and_labelled_empty_documents():
    x = scattered(DOCUMENTS)
    assert_close(jax.jit(jp.bic)(TOPICS, x), jp.bic(TOPICS, DOCUMENTS), 1e-5)
    assert jp.e_step(TOPICS, x, labels=np.zeros(400, int)).weight == 400


def test_a_binomial_counts_only_rows_with_trials():
    z, successes = normal(60), DOCUMENTS[:, 0]
    model = jp.Regression([0.0, -0.5], [[0.0, 0.3]], response="multinomial")
    total = stats.binom.logpmf(successes, 6, special.expit(0.3 * z - 0.5)).sum()
    y = scattered(np.column_stack([6 - successes, successes]))
    assert_close(jp.bic(model, y, covariates=scattered(z, 9.0)), 2 * np.log(60) - 2 * total, 1e-5)


def test_a_rate_counts_only_rows_with_exposure():
    offsets, y = normal(60), DOCUMENTS[:, 0]
    model = jp.Regression([0.5], [[1.0]], response="poisson", offset=0)
    total = stats.poisson.logpmf(y, np.exp(0.5 + offsets)).sum()
    found = jp.bic(model, scattered(y), covariates=scattered(offsets, -np.inf))
    assert_close(found, np.log(60) - 2 * total, 1e-5)


@pytest.mark.parametrize(
    ("family", "form", "filling", "options"),
    [
        (jp.multinomial(), np.asarray, 0.0, {}),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                (jp.multinomial(), sparse.csr_array, 0.0, {}),
                (jp.mixture(jp.multinomial(), 2), np.asarray, 0.0, {}),
                (jp.multinomial(), np.asarray, 0.0, {"parametric": True}),
                (jp.poisson(), np.asarray, np.nan, {}),
            ]
        ),
    ],
)
def test_the_bootstrap_draws_the_same_resamples(family, form, filling, options):
    found, expected = (
        jp.bootstrap(KEY, family, form(x), 4, **options).resamples.log_likelihood
        for x in (scattered(DOCUMENTS, filling), DOCUMENTS)
    )
    assert_close(found, expected)
    assert np.ptp(expected) > 1


@pytest.mark.exhaustive
def test_the_weights_of_empty_rows_do_not_matter():
    weights, family = 1 + np.arange(60) % 3, jp.multinomial()
    found = jp.bootstrap(KEY, family, scattered(DOCUMENTS), 4, weights=scattered(weights, 0.5))
    expected = jp.bootstrap(KEY, family, DOCUMENTS, 4, weights=weights)
    assert_close(found.resamples.model, expected.resamples.model)


@pytest.mark.exhaustive
@forms
@pytest.mark.parametrize("criterion", ["bic", "held_out"])
def test_selection_gives_the_same_scores(form, criterion):
    families = [jp.multinomial(), jp.mixture(jp.multinomial(), 2)]
    found, expected = (
        [row.score for row in jp.select(KEY, families, form(x), criterion=criterion).table]
        for x in (scattered(DOCUMENTS), DOCUMENTS)
    )
    assert_close(found, expected, 1e-3)


@pytest.mark.exhaustive
def test_empty_positions_and_sequences_add_nothing_to_an_hmm():
    model = jp.HMM([0.5, 0.5], [[0.8, 0.2], [0.3, 0.7]], TOPICS.components)
    x = DOCUMENTS.reshape(3, 20, 4)
    found, expected = (
        jp.summary(model, each, method=None).statistics
        for each in (np.pad(x, ((0, 40), (0, 9), (0, 0))), x)
    )
    assert (found["sequences"], found["positions"]) == (3, 60)
    assert_close(found, expected)


@pytest.mark.exhaustive
def test_blank_rows_do_not_hide_a_spurious_component():
    x, family = normal(60, 2), jp.mixture(jp.gaussian(), 4)
    found, expected = (jp.fit(KEY, family, a).log_likelihood for a in (scattered(x, np.nan), x))
    assert_close(found, expected, 1e-3)


@pytest.mark.parametrize(
    ("family", "x"),
    [
        (jp.multinomial(), np.zeros((5, 3))),
        (jp.multinomial(), sparse.csr_array((5, 3))),
        (jp.poisson(), np.full((5, 3), np.nan)),
    ],
)
def test_a_fit_to_nothing_is_refused(family, x):
    with pytest.raises(ValueError, match="x has no observed entry"):
        jp.fit(KEY, family, x)
