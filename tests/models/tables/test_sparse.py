"""Multinomials, and sparse rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO
from scipy import sparse, special, stats
from sklearn import naive_bayes
from sklearn.metrics import adjusted_rand_score

import jaxprob as jp
from jaxprob.sklearn import BernoulliMixture, MixtureClassifier, MultinomialNB
from tests.support import KEY, assert_close, grouped

FAMILIES = {
    "multinomial": jp.multinomial(0.1),
    "poisson": jp.poisson(),
    "bernoulli": jp.bernoulli(),
}
families = grouped(FAMILIES, ("multinomial",))


def documents(n, width, words=30, k=3, seed=0):
    """With repeated and unsorted entries, stored zeros, empty rows and terms that never occur."""
    rng = np.random.default_rng(seed)
    topics, classes = rng.dirichlet(np.full(width - 2, 20 / width), k), np.arange(n) % k
    lengths = rng.poisson(words, n) * (np.arange(n) % 50 != 7)
    lengths[3] *= 40
    rows = np.repeat(np.arange(n), lengths)
    columns = np.zeros_like(rows)
    for j, topic in enumerate(topics):
        columns[classes[rows] == j] = rng.choice(width - 2, (classes[rows] == j).sum(), p=topic)
    counts, pointers = 1 * (rng.random(len(rows)) < 0.95), np.cumsum([0, *lengths])
    return sparse.csr_array((counts, columns, pointers), (n, width)), classes


def data_for(name, *args, **options):
    x, classes = documents(*args, **options)
    return (x.copy() > 0 if name == "bernoulli" else x), classes


def by_scipy(model, x):
    """`(n, k)`, with missing values."""
    x, parts = np.float64(x)[:, None], jax.tree.map(np.float64, model.components)
    if isinstance(parts, jp.Poisson):
        return np.nansum(stats.poisson.logpmf(x, parts.rates), 2)
    if isinstance(parts, jp.Bernoulli):
        return np.nansum(stats.bernoulli.logpmf(x, parts.probs), 2)
    probs, x = parts.probs * ~np.isnan(x), np.nan_to_num(x)
    terms = special.xlogy(x, probs / probs.sum(2, keepdims=True)) - special.gammaln(x + 1)
    return terms.sum(2) + special.gammaln(x.sum(2) + 1)


@settings(max_examples=10)
@given(st.integers(0, 2**32), st.sampled_from([1, 40, 10**6]))
def test_a_multinomial_scores_as_scipy_does_at_any_total(seed, total):
    rng = np.random.default_rng(seed)
    probs = np.float64(np.float32(rng.dirichlet(np.ones(4), 2)))
    probs /= probs.sum(1, keepdims=True)
    x = rng.multinomial(total, probs[np.arange(6) % 2])
    expected = special.logsumexp([stats.multinomial.logpmf(x, total, p) for p in probs], 0, 0.5)
    assert_close(jp.log_prob(jp.Mixture([0.5, 0.5], jp.Multinomial(probs)), x), expected, 1e-4)


@families
def test_sparse_rows_score_and_step_as_dense_ones(name):
    x, classes = data_for(name, 300, 2500)
    before, weights = x.indices.copy(), np.linspace(0, 2, 300)
    options = {"weights": weights, "labels": np.where(np.arange(300) < 9, classes, -1)}
    model = jp.init(KEY, jp.mixture(FAMILIES[name], 3), x, **options)
    expected = special.logsumexp(by_scipy(model, x.toarray()), 1, model.weights)
    assert_close(jp.log_prob(model, x), expected, 2e-5)
    steps = [jp.m_step(model, jp.e_step(model, rows, **options)) for rows in (x, x.toarray())]
    assert_close(*steps, 1e-5)
    assert (x.indices == before).all()


@families
@pytest.mark.exhaustive
def test_missing_entries_and_every_container_give_the_dense_answer(name):
    x = data_for(name, 200, 60)[0].toarray() * 1.0
    x[::7, 5], x[1] = np.nan, np.nan
    model = jp.init(KEY, jp.mixture(FAMILIES[name], 3), x)
    with np.errstate(invalid="ignore"):
        expected = special.logsumexp(np.nan_to_num(by_scipy(model, x)), 1, model.weights)
    held = BCOO.from_scipy_sparse(sparse.coo_matrix(x))
    for rows in x, sparse.coo_matrix(x), sparse.csc_array(x), sparse.lil_array(x), held:
        assert_close(jp.log_prob(model, rows), expected, 2e-5)
    assert_close(jax.jit(jp.log_prob)(model, held), expected, 2e-5)
    for hard in False, True:
        fits = [jp.em(model, a, hard=hard, max_steps=3, tol=0) for a in (sparse.csr_array(x), x)]
        assert_close(*fits)
    assert_close(jp.bic(model, held), jp.bic(model, x))


@families
@pytest.mark.exhaustive
def test_the_default_search_and_streams_find_the_classes(name):
    (x, classes), family = data_for(name, 1500, 3000), jp.mixture(FAMILIES[name], 3)
    best = jp.fit(KEY, family, x, labels=classes).model
    best = jp.em(best, x).log_likelihood
    pieces = [x[:700], x[700:701].toarray(), x[701:]]
    for fit in jp.fit(KEY, family, x), jp.fit_stream(KEY, family, pieces):
        assert fit.log_likelihood > best - 1e-4 * abs(best)
    online = jp.fit_online(KEY, family, [x] * 3, batch_size=128).model
    assert jp.log_prob(online, x).sum() > best - 1e-3 * abs(best)


@pytest.mark.exhaustive
def test_a_traced_matrix_fits_batches_and_has_gradients():
    x, classes = documents(90, 40)
    coo, family = x.tocoo(), jp.mixture(jp.multinomial(1), 3)
    indices = np.vstack([np.column_stack(coo.coords), [[90, 40]] * 5])[::-1]
    held = BCOO((jnp.append(coo.data, jnp.ones(5, int))[::-1], jnp.array(indices)), shape=x.shape)
    expected = jp.fit(KEY, family, x.toarray(), restarts=1)
    found = jax.jit(lambda x: jp.fit(KEY, family, x, restarts=1))(held)
    assert_close(found.model, expected.model)

    def score(weights, x):
        model = jp.fit(KEY, family, x, weights=weights, labels=classes).model
        return jp.log_prob(model, x).sum()

    slopes = jax.jit(jax.vmap(jax.grad(score), (0, None)))
    weights = np.float32([np.ones(90), np.linspace(1, 2, 90)])
    assert_close(slopes(weights, held), slopes(weights, x.toarray()), 1e-3)
    spoilt = BCOO((held.data.at[9].set(-5), held.indices), shape=x.shape)
    assert np.isnan(jax.jit(jp.log_prob)(expected.model, spoilt)).sum() == 1


@pytest.mark.exhaustive
def test_the_other_verbs_take_sparse_rows_and_parts():
    (x, classes), family = documents(150, 12), jp.mixture(jp.multinomial(1), 3)
    fit = jp.fit(KEY, family, x)
    for verb in (
        lambda rows: jp.standard_errors(fit.model, rows).weights,
        lambda rows: jp.bootstrap(KEY, fit, rows, resamples=3).resamples.log_likelihood,
        lambda rows: jp.bootstrap(KEY, fit, rows, resamples=3, parametric=True).resamples.model,
        lambda rows: (
            jp.select(KEY, [jp.multinomial(), family], rows, criterion="icl").table[0].score
        ),
        lambda rows: jp.fit_gradient(KEY, fit.model, rows, steps=5, batch_size=16).log_likelihood,
        lambda rows: jp.impute(fit.model, rows),
    ):
        assert_close(verb(x), verb(x.toarray()), 1e-3)
    assert "probability" in str(jp.summary(fit, x))
    both = jp.mixture(jp.product(words=jp.multinomial(1), size=jp.gaussian()), 3)
    size = classes + np.linspace(0, 1, 150)
    fits = [jp.fit(KEY, both, {"words": rows, "size": size}) for rows in (x, x.toarray())]
    assert_close(fits[0].log_likelihood, fits[1].log_likelihood)


@pytest.mark.exhaustive
def test_draws_share_out_their_totals_and_states_emit_them():
    emissions = jp.Multinomial([[0.7, 0.3, 0.0], [0.1, 0.3, 0.6]])
    truth, totals = jp.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], emissions), np.arange(200) % 9
    x = jp.sample(KEY, truth, 200, length=30, total=totals)
    assert (x.sum(2) == totals[:, None]).all()
    found = jp.fit(KEY, jp.hmm(jp.multinomial(), 2), x).model.emissions.probs
    assert_close(found[np.argsort(-found[:, 0])], emissions.probs, 0.02)
    draws = jp.impute(jp.Multinomial([0.5, 0.3, 0.2]), np.tile([5, 3, -1], (4000, 1)), key=KEY)
    assert_close((draws[:, 2].mean(), draws[:, 2].var()), (2.0, 2.5), 0.05)


@pytest.mark.parametrize(
    ("family", "value", "message"),
    [
        (jp.multinomial(), -2, "holds -2 in row 2, column 7: a count"),
        (jp.poisson(), 0.5, "holds 0.5 in row 2, column 7: a count"),
        (jp.bernoulli(), 2, "holds 2 in row 2, column 7: binary"),
        (jp.gaussian(), 1, "needs dense rows"),
        (jp.hmm(jp.poisson(), 2), 1, "needs dense rows"),
    ],
)
def test_bad_sparse_rows_are_refused(family, value, message):
    with pytest.raises(ValueError, match=message):
        jp.fit(KEY, family, sparse.coo_array(([1, value], ([0, 2], [3, 7])), (4, 9)))


@pytest.mark.parametrize("options", [{}, {"alpha": 0.01, "fit_prior": False}])
def test_naive_bayes_is_that_of_scikit_learn(options):
    x, classes = documents(300, 2500)
    x, y, weights = x * 0.7, classes - 1, np.linspace(0, 2, 300)
    ours = MultinomialNB(**options).partial_fit(x[:99], y[:99], [-1, 0, 1], weights[:99])
    ours.partial_fit(x[99:], y[99:], sample_weight=weights[99:])
    theirs = naive_bayes.MultinomialNB(**options).fit(x, y, weights)
    for name in "feature_log_prob_", "class_log_prior_", "feature_count_":
        assert_close(getattr(ours, name), getattr(theirs, name), 1e-9)
    assert_close(ours.predict_log_proba(x), theirs.predict_log_proba(x), 1e-8)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, sparse.dok_array])
def test_naive_bayes_takes_what_scikit_learn_takes(form):
    x, y = np.random.default_rng(0).poisson(3.0, (30, 4)) * 1e16, np.arange(30) % 3
    weights = np.where(np.arange(30) == 3, -0.5, 1)
    ours, theirs = MultinomialNB(), naive_bayes.MultinomialNB()
    with pytest.warns(jp.DataWarning, match="y holds 1, which is not among the classes"):
        ours.partial_fit(form(x), y, [0, 2, 5], weights)
    theirs.partial_fit(x, y, [0, 2, 5], weights)
    for each in ours, theirs:
        each.partial_fit(form(x[:3]), [5, 5, 0])
    negative = x / 1e16 - 3
    assert_close(ours.predict_log_proba(form(negative)), theirs.predict_log_proba(negative), 1e-9)


def test_naive_bayes_without_smoothing_rules_out_only_by_counts_that_are_there():
    fitted = MultinomialNB(alpha=0).fit([[3, 0], [1, 1]], [0, 1])
    rows = sparse.coo_array([[1, 0], [0, 1]])
    for x in rows.toarray(), BCOO.from_scipy_sparse(rows):
        assert_close(fitted.predict_proba(x), [[2 / 3, 1 / 3], [0, 1]], 1e-9)


@pytest.mark.exhaustive
def test_estimators_take_sparse_rows():
    x, classes = documents(300, 100)
    learner = MixtureClassifier(jp.multinomial(1)).fit(x, np.where(np.arange(300) < 6, classes, -1))
    assert (learner.predict(x) == classes).mean() > 0.95
    scores = [BernoulliMixture(3, random_state=0).fit(a).score(a) for a in (x, x.toarray())]
    assert_close(*scores)


@pytest.mark.exhaustive
def test_the_start_sees_many_topics_behind_the_noise_of_common_words():
    rng, zipf = np.random.default_rng(0), 1 / np.arange(1, 30_001)
    ranks, classes = rng.choice(len(zipf), (4000, 60), p=zipf / zipf.sum()), np.arange(4000) % 20
    words = (ranks + (rng.random(ranks.shape) < 0.3) * 997 * classes[:, None]) % len(zipf)
    x = sparse.coo_array((np.ones(words.size), (np.repeat(range(4000), 60), words.ravel())))
    start = jp.init(KEY, jp.mixture(jp.multinomial(0.1), 20), x)
    assert adjusted_rand_score(classes, jp.predict(start, x)) > 0.8
