"""Bayesian mixtures: the bound, the number of components, and the verbs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy import sparse, stats
from sklearn.metrics import adjusted_rand_score

import jaxprob as jp
from tests import bayesian_oracle, oracle
from tests.cases import FAMILIES
from tests.support import KEY, assert_close, grouped, normal, read_csv, with_missing

exhaustive = pytest.mark.exhaustive
TEN = jp.bayesian_mixture(jp.gaussian(), 10)
CONJUGATE = (
    "full",
    "diag",
    "spherical",
    "bernoulli",
    "categorical",
    "poisson",
    "multinomial",
    "product",
)


def clusters(count, rows=600, seed=0, apart=6):
    """Unit Gaussians in two columns, on a ring whose neighbours lie `apart`, and their groups."""
    group = np.random.default_rng(seed).integers(count, size=rows)
    angles, radius = 2 * np.pi * group / count, apart / 2 / np.sin(np.pi / count)
    return normal(rows, 2, seed=seed + 10_000) + radius * np.c_[
        np.cos(angles), np.sin(angles)
    ], group


X, GROUP = clusters(3)


@functools.cache
def three():
    return jp.fit(KEY, TEN, X)


def assert_finds(model, x, group, least=0.97):
    assert model.is_used.sum() == len(set(group))
    assert adjusted_rand_score(group, jp.predict(model, x)) > least


@grouped(CONJUGATE, ("full",))
def test_the_bound_of_one_component_is_the_evidence(name):
    family, make = FAMILIES[name]
    x = make(np.random.default_rng(0), np.zeros(120, int))
    fit = jp.fit(KEY, jp.bayesian_mixture(family, 1), x)
    expected = bayesian_oracle.exact_evidence(oracle.component(fit.model, 0), x)
    assert abs(fit.history[-1] - expected) < 2e-3


@exhaustive
def test_the_bound_of_a_million_rows_is_right_in_float32():
    x = np.random.default_rng(0).poisson(40, 1_000_000)
    fit = jp.fit(KEY, jp.bayesian_mixture(jp.poisson(), 1), x)
    own = oracle.as_float64(oracle.component(fit.model, 0))
    # The evidence is the likelihood times the prior over the posterior, at any rate.
    prior = stats.gamma(own.prior_events, scale=1 / own.prior_exposure)
    posterior = stats.gamma(own.prior_events + x.sum(), scale=1 / (own.prior_exposure + len(x)))
    expected = stats.poisson.logpmf(x, 40).sum() + prior.logpdf(40) - posterior.logpdf(40)
    assert abs(fit.history[-1] - expected.item()) < 1


def test_the_default_fit_keeps_the_components_that_the_data_needs():
    fit = three()
    assert fit.status == 0
    assert_finds(fit.model, X, GROUP)
    assert_close(fit.log_likelihood, oracle.log_prob(fit.model, X).sum(), 1e-5)
    assert_close(np.sort(fit.model.weights)[-3:], np.sort(np.bincount(GROUP)) / len(X), 0.01)
    assert isinstance(fit.model.mixture, jp.Mixture)


@pytest.mark.parametrize("count", [2, *(pytest.param(c, marks=exhaustive) for c in range(3, 9))])
def test_twenty_components_leave_the_right_number_in_nine_runs_of_ten(count):
    family = jp.bayesian_mixture(jp.gaussian(), 20)
    fits = (
        jp.fit(jax.random.key(seed), family, clusters(count, 150 * count, seed, apart=4)[0])
        for seed in range(10)
    )
    assert sum(fit.model.is_used.sum() == count for fit in fits) >= 9


@settings(max_examples=4)
@given(seed=st.integers(0, 1000))
def test_the_bound_never_falls_through_merges(seed):
    x = clusters(3, seed=seed)[0]
    fit = jp.em(jp.init(jax.random.key(seed), TEN, x), x)
    assert np.diff(fit.history).min() >= -1e-6 * abs(fit.history[-1])
    assert fit.model.is_used.sum() <= 4


@settings(max_examples=4)
@given(powers=st.tuples(st.integers(-9, 9), st.integers(-9, 9)), shift=st.floats(-300, 300))
def test_the_priors_follow_the_units(powers, shift):
    scale = 10.0 ** np.array(powers)
    fit = jp.fit(KEY, TEN, (X + shift) * scale)
    assert abs(fit.history[-1] + len(X) * np.log(scale).sum() - three().history[-1]) < 0.1


@exhaustive
@pytest.mark.parametrize("kind", ["full", "diag", "spherical"])
@pytest.mark.parametrize("column", ["constant", "zeros", "flag", "rounded", "total"])
def test_an_uninformative_column_does_not_decide_the_groups(kind, column):
    extra = {
        "constant": np.full(len(X), 2024.0),
        "zeros": np.zeros(len(X)),
        "flag": 2.0 * (normal(len(X), seed=5) > 0),
        "rounded": np.round(normal(len(X), seed=5)),
        "total": X.sum(1) if kind == "full" else normal(len(X), seed=5),
    }[column]
    x = np.column_stack([X, extra])
    assert_finds(jp.fit(KEY, jp.bayesian_mixture(jp.gaussian(kind), 10), x).model, x, GROUP)


@exhaustive
def test_tied_covariances_with_gaps():
    family, x = jp.bayesian_mixture(jp.gaussian(tied=True), 10), with_missing(X, 0.15)
    assert_finds(jp.fit(KEY, family, x).model, X, GROUP)


def test_weights_count_rows():
    counts = np.random.default_rng(0).integers(4, size=len(X))
    weighted, repeated = jp.fit(KEY, TEN, X, weights=counts), jp.fit(KEY, TEN, X.repeat(counts, 0))
    assert abs(weighted.history[-1] - repeated.history[-1]) < 0.05


@exhaustive
def test_labelled_classes_keep_their_numbers_and_are_never_merged():
    labels = np.full(len(X), -1)
    labels[:12] = np.array([7, 2, 4])[GROUP[:12]]
    model = jp.fit(KEY, TEN, X, labels=labels).model
    assert (jp.predict(model, X) == np.array([7, 2, 4])[GROUP]).mean() > 0.98
    halves = np.where(np.arange(len(X)) < 200, np.arange(len(X)) % 2, -1)
    counts = jp.fit(KEY, TEN, normal(len(X), 2), labels=halves).model.counts
    assert (counts[:2] >= 100).all()


@exhaustive
@pytest.mark.parametrize("name", ["bernoulli", "poisson", "multinomial"])
def test_sparse_rows_give_the_dense_fit(name):
    rng, group = np.random.default_rng(0), np.arange(600) % 3
    x = rng.poisson(rng.gamma(0.2, 1.0, (3, 200))[group])
    x, family = np.minimum(x, 1) if name == "bernoulli" else x, getattr(jp, name)()
    dense, found = (
        jp.fit(KEY, jp.bayesian_mixture(family, 8), rows) for rows in (x, sparse.csr_array(x))
    )
    assert_finds(found.model, sparse.csr_array(x), group)
    assert_close(
        [found.history[-1], found.log_likelihood], [dense.history[-1], dense.log_likelihood], 1e-5
    )
    assert_close(jp.log_prob(found.model, sparse.csr_array(x)), oracle.log_prob(found.model, x))


@exhaustive
def test_streams():
    x, group = clusters(4, 6000)
    whole, streamed = jp.fit(KEY, TEN, x), jp.fit_stream(KEY, TEN, np.array_split(x, 7))
    assert_finds(streamed.model, x, group)
    assert_close(streamed.log_likelihood, whole.log_likelihood, 1e-5)
    online = jp.fit_online(KEY, TEN, iter(np.array_split(x, 7))).model
    assert_finds(online, x, group)
    assert_close(online.counts.sum(), len(x), 1e-3)


@exhaustive
def test_a_traced_batch_of_data_and_of_concentrations():
    batch = np.stack([clusters(count)[0] for count in (2, 3, 5)])

    def fit(x, concentration):
        return jp.fit(KEY, jp.bayesian_mixture(jp.gaussian(), 10, concentration), x)

    fits = jax.jit(jax.vmap(fit))(batch, jnp.array([0.01, 0.1, 0.5]))
    assert fits.model.is_used.sum(1).tolist() == [2, 3, 5]
    assert_close(fits.history[1, -1], three().history[-1], 1e-5)
    assert_close(fits.log_likelihood[1], three().log_likelihood, 1e-5)


@exhaustive
def test_a_mixed_table_from_its_schema():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(with_missing(X, 0.1), columns=["height", "width"])
    table["visits"] = rng.poisson(np.array([1, 4, 9])[GROUP])
    table["town"] = np.array(["Ayr", "Ely", "Rye"])[(GROUP + (rng.random(len(X)) < 0.3)) % 3]
    table["member"] = rng.random(len(X)) < 0.4
    schema = jp.schema(table)
    x = schema.encode(table)
    fit = jp.fit(KEY, jp.bayesian_mixture(schema.family, 10), x)
    assert_finds(fit.model, x, GROUP, 0.9)
    assert "town" in str(jp.summary(fit, table, schema))
    assert not schema.decode(jp.impute(fit.model, x, key=KEY)).isna().any().any()


@exhaustive
def test_the_geyser_has_two_kinds_of_eruption():
    geyser = read_csv("faithful")[["eruptions", "waiting"]]
    assert_finds(jp.fit(KEY, TEN, geyser).model, geyser, geyser.eruptions > 3)


def test_the_summary_has_the_credible_intervals_of_the_used_components():
    model, found = three().model, jp.summary(three(), X)
    records, used = pd.DataFrame(found.parameters), np.flatnonzero(model.is_used)
    assert records.component.unique().tolist() == used.tolist()
    assert found.statistics["lower_bound"] == three().history[-1] and "credible" in str(found)
    own, total = oracle.as_float64(oracle.component(model, used[0])), model.concentration.sum()
    rng, part = np.random.default_rng(0), float(model.concentration[used[0]])
    covariances = stats.invwishart(float(own.df), own.df * own.covariance).rvs(100_000, rng)
    means = own.mean + rng.normal(size=(100_000, 2)) * np.sqrt(
        covariances.diagonal(0, 1, 2) / own.mean_rows
    )
    weights = rng.beta(part, total - part, 100_000)
    draws = np.column_stack([weights, means, covariances[:, [0, 0, 1], [0, 1, 1]]])
    expected = np.stack([draws.mean(0), draws.std(0), *np.quantile(draws, [0.025, 0.975], 0)], 1)
    assert_close(
        records[["estimate", "standard_error", "lower", "upper"]][:6].to_numpy(), expected, 3e-3
    )


def test_the_plots_draw_the_used_components_under_their_numbers():
    model = three().model
    numbers = [str(number) for number in np.flatnonzero(model.is_used)]
    assert len(jp.plot.density(model, X, ax=Figure().subplots()).patches) == 3
    points = jp.plot.classes(model, X, ax=Figure().subplots()).collections
    assert [own.get_label() for own in points] == numbers
    lines = jp.plot.profiles(model, ax=Figure().subplots()).lines
    assert [line.get_label().split()[0] for line in lines] == numbers
    assert jp.plot.images(model, (1, 2), ax=Figure().subplots()).images[0].get_array().shape == (
        1,
        8,
    )


@pytest.mark.parametrize(
    "family",
    [
        jp.student_t(),
        jp.gaussian("VEI"),
        jp.product(a=jp.poisson(), b=jp.gamma()),
        jp.hmm(jp.poisson(), 2),
    ],
)
def test_a_family_with_no_conjugate_prior_is_refused(family):
    with pytest.raises(ValueError, match=r"no conjugate prior.*select"):
        jp.bayesian_mixture(family, 3)


def test_what_needs_one_value_for_each_parameter_is_refused():
    model = three().model
    for call in jp.bic, jp.standard_errors, functools.partial(jp.em, fixed=["concentration"]):
        with pytest.raises(ValueError, match="BayesianMixture"):
            call(model, X)
