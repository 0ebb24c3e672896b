"""The five shipped families against SciPy and statsmodels, and what users' own inherit."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from scipy import special, stats

import jaxprob as jp
from tests.support import KEY, assert_close, compilations, read_csv, with_missing

LAWS = {
    "exponential": lambda rate: stats.expon(scale=1 / rate),
    "gamma": lambda shape, scale: stats.gamma(shape, scale=scale),
    "beta": stats.beta,
    "von_mises": lambda location, concentration: stats.vonmises(concentration, location),
    "negative_binomial": lambda mean, size: stats.nbinom(size, size / (size + mean)),
}
# A column for each regime.
TRUTHS = {
    "exponential": {"rate": [1e-9, 1, 1e9, 3]},
    "gamma": {"shape": [0.1, 3, 1e4, 1e6], "scale": [1e6, 1e-9, 2, 1]},
    "beta": {"a": [0.3, 2, 3e4, 1e6], "b": [0.6, 1e5, 1e4, 1e6]},
    "von_mises": {"location": [1, 3.14, -3.1415, 0], "concentration": [0.3, 5, 1e4, 1e6]},
    "negative_binomial": {"mean": [0.3, 50, 20, 1e5], "size": [0.5, 0.2, 100, 1e4]},
}
shipped = pytest.mark.parametrize("name", LAWS)


def log_prob_of(name, parameters, x):
    law = LAWS[name](**{key: np.asarray(own, float) for key, own in parameters.items()})
    return (law.logpmf if name == "negative_binomial" else law.logpdf)(x)


def drawn(name, rows=2000):
    law = LAWS[name](**jax.tree.map(np.array, TRUTHS[name], is_leaf=lambda own: type(own) is list))
    x = law.rvs((rows, 4), random_state=0).astype(np.float32).astype(float)
    return x + 2 * np.pi * (np.arange(rows) % 3 - 1)[:, None] * (name == "von_mises")


def best_likelihood(name, x):
    if name == "negative_binomial":
        start = [np.log(x.mean()), (x.var() - x.mean()) / x.mean() ** 2]
        return sm.NegativeBinomial(x, np.ones(len(x))).fit(start, "nm", 1000, disp=False).llf
    law, fixed = {
        "exponential": (stats.expon, {"floc": 0}),
        "gamma": (stats.gamma, {"floc": 0}),
        "beta": (stats.beta, {"floc": 0, "fscale": 1}),
        "von_mises": (stats.vonmises, {"fscale": 1}),
    }[name]
    return law.logpdf(x, *law.fit(x, **fixed)).sum()


@shipped
def test_fits_and_scores_equal_scipy_in_every_regime(name):
    x = with_missing(drawn(name), 0.1).astype(np.float32).astype(float)
    fit = jp.fit(KEY, getattr(jp, name)(), x)
    exact = log_prob_of(name, fit.model.parameters, x)
    assert_close(jp.log_prob(fit.model, x), np.nansum(exact, 1), 3e-4)
    for column, own in zip(x.T, np.nansum(exact, 0), strict=True):
        assert abs(own - best_likelihood(name, column[~np.isnan(column)])) < 0.02


@shipped
def test_draws_and_moments_follow_scipy(name):
    model = jp.Univariate(TRUTHS[name], getattr(jp, name)())
    draws, expected = np.asarray(jp.sample(KEY, model, 4000)), drawn(name, 4000)
    law = LAWS[name](**model.parameters)
    if name == "von_mises":
        draws, expected = (np.angle(np.exp(1j * (a - law.args[1]))) for a in (draws, expected))
        assert_close(jp.mean(model), model.parameters["location"])
    else:
        np.testing.assert_allclose(jp.mean(model), law.mean(), 1e-5)
        np.testing.assert_allclose(np.diag(jp.covariance(model)), law.var(), 1e-5)
    assert stats.ks_2samp(draws, expected, method="asymp").pvalue.min() > 1e-3


@pytest.mark.exhaustive
@shipped
def test_the_laws_hold_in_a_mixture(name):
    law = LAWS[name](*{"exponential": [2], "von_mises": [3, 9]}.get(name, [6, 9]))
    other = LAWS[name](*{"exponential": [0.1], "von_mises": [1, 3]}.get(name, [60, 4]))
    x = np.vstack([own.rvs((200, 2), random_state=0) for own in (law, other)])
    jp.testing.check_family(jp.mixture(getattr(jp, name)(), 2), with_missing(x, 0.1))


@given(power=st.floats(6, 18), mean=st.floats(0.1, 100))
def test_a_large_size_scores_as_a_poisson(power, mean):
    model = jp.Univariate({"mean": mean, "size": mean**2 * 10**power + 1e8}, jp.negative_binomial())
    x = stats.poisson.ppf([0.01, 0.5, 0.999], mean)
    assert_close(jp.log_prob(model, x), stats.poisson.logpmf(x, mean), 1e-5)


def test_counts_that_vary_too_little_reach_the_poisson_limit():
    x = with_missing(np.random.default_rng(0).binomial(20, 0.3, (2000, 4)) * [1, 1, 1, 0], 0.1)
    fit = jp.fit(KEY, jp.negative_binomial(), x)
    assert abs(fit.log_likelihood - np.nansum(stats.poisson.logpmf(x, np.nanmean(x, 0)))) < 0.05


def test_a_constant_column_is_reported_and_leaves_the_others_alone():
    x = with_missing(drawn("gamma"), 0.1)
    with pytest.warns(jp.DegenerateFitWarning, match="constant"):
        fit = jp.fit(KEY, jp.gamma(), x * [1, 1, 1, 0] + [0, 0, 0, 7])
    expected = jp.fit(KEY, jp.gamma(), x).model.parameters["shape"]
    assert_close(fit.model.parameters["shape"][:3], expected[:3], 2e-3)


def test_the_mean_of_a_mixture_of_angles_goes_the_short_way_round():
    winds = jp.Univariate({"location": [[3], [-2.9]], "concentration": [[1], [9]]}, jp.von_mises())
    model = jp.Mixture([0.5, 0.5], winds)
    expected = np.angle((special.i1([1, 9]) / special.i0([1, 9])) @ np.exp([3j, -2.9j]))
    assert_close(jp.mean(model), [expected])
    assert_close(jp.impute(model, [np.nan]), [expected])


def logistic(shift=0.0, **extras):
    return jp.univariate(
        "logistic",
        lambda p, x: jax.scipy.stats.logistic.logpdf(x - shift, p["location"], p["scale"]),
        {"location": "real", "scale": "positive"},
        support="real",
        statistics=lambda x: (x, x * x),
        estimate=lambda m: {"location": m[0] - shift, "scale": jnp.sqrt(m[1] - m[0] ** 2) / 2},
        **extras,
    )


UNIT = 1e6
GROUP = np.arange(400) // 200
PAIRS = UNIT * (np.random.default_rng(0).logistic(size=(400, 1)) + 30 * GROUP[:, None])


def test_a_real_parameter_has_its_fit_and_errors_in_any_units():
    for unit in 1, 1e-12:
        x = PAIRS[:200] * unit
        fit = jp.fit(KEY, logistic(), x)
        location, scale = stats.logistic.fit(x / unit / UNIT)
        found = {name: own / unit / UNIT for name, own in fit.model.parameters.items()}
        assert_close(found, {"location": np.array([location]), "scale": np.array([scale])}, 1e-3)
        error = jp.standard_errors(fit, x).parameters["location"] / unit / UNIT
        np.testing.assert_allclose(error, scale * (3 / 200) ** 0.5, 0.05)


def _normal(p, x):
    return jax.scipy.stats.norm.logpdf(x, p["a"], p["b"])


def _two_moments(m, factor=1.0):
    return {"a": m[0], "b": factor * jnp.sqrt(m[1] - m[0] ** 2)}


@pytest.mark.parametrize(
    ("log_prob", "parameters", "support", "estimate", "is_exact"),
    [
        (_normal, {"a": "real", "b": "positive"}, "real", _two_moments, True),
        (_normal, {"a": "real", "b": "positive"}, "real", lambda m: _two_moments(m, 1.02), False),
        (
            lambda p, x: jax.scipy.stats.laplace.logpdf(x, p["a"], p["b"]),
            {"a": "real", "b": "positive"},
            "real",
            lambda m: _two_moments(m, 0.5**0.5),
            False,
        ),
        # This estimate is clipped, and so is the maximum only for data that it was meant for.
        (
            lambda p, x: x * jnp.log(p["a"]) + (1 - x) * jnp.log1p(-p["a"]),
            {"a": "unit"},
            "count",
            lambda m: {"a": jnp.clip(m[0], 1e-3, 1 - 1e-3)},
            True,
        ),
        # No probe lies where this density is, so its estimate is trusted.
        (
            lambda p, x: jax.scipy.stats.expon.logpdf(x, 1e4, p["a"]),
            {"a": "positive"},
            "positive",
            lambda m: {"a": m[0] - 1e4},
            True,
        ),
    ],
    ids=["normal", "biased", "laplace", "clipped", "shifted"],
)
def test_an_estimate_is_the_m_step_only_if_it_is_the_maximum(
    log_prob, parameters, support, estimate, is_exact
):
    options = {"support": support, "statistics": lambda x: (x, x * x), "estimate": estimate}
    assert jp.univariate("own", log_prob, parameters, **options).is_exact == is_exact


def test_a_function_in_numpy_is_refused_with_advice():
    with pytest.raises(TypeError, match=r"each function of logistic\(\).*jax.numpy"):
        logistic(mean=lambda p: np.exp(p["location"]))
    found = jp.bootstrap(KEY, jp.poisson(), [0, 1, 1, 2, 6], 50)
    with pytest.raises(TypeError, match=r"of=.*jnp.maximum"):
        found.interval(of=lambda model: max(model.rates[0], 1))


def test_the_same_family_again_compiles_nothing_and_another_is_not_taken_for_it():
    first = jp.fit(KEY, logistic(), PAIRS).model
    with compilations() as compiled:
        jp.fit(KEY, logistic(), PAIRS)
    assert not compiled
    assert logistic(1e-3) != logistic(1.0001e-3)
    assert first.family == logistic() != logistic(mean=lambda p: p["location"])


@pytest.mark.parametrize(
    "route",
    [
        "plain",
        "hmm",
        *(
            pytest.param(own, marks=pytest.mark.exhaustive)
            for own in ("stream", "online", "shards", "vmap")
        ),
    ],
)
def test_a_family_inherits_the_wrappers_and_the_routes(route):
    family, x = jp.mixture(logistic(), 2), PAIRS
    if route == "hmm":
        found = jp.fit(KEY, jp.hmm(logistic(), 2), x[:, 0]).model.emissions
    elif route == "stream":
        found = jp.fit_stream(KEY, family, np.split(x, 4)).model.components
    elif route == "online":
        rows = np.random.default_rng(0).permutation(np.tile(x, (100, 1)))
        found = jp.fit_online(KEY, family, rows).model.components
    elif route == "vmap":
        found = jax.vmap(lambda own: jp.fit(KEY, family, own))(np.stack([x, x])).model.components
        found = jax.tree.map(lambda own: own[1], found)
    else:
        mesh = jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))
        x = jax.device_put(x, NamedSharding(mesh, jax.P("rows"))) if route == "shards" else x
        found = jp.fit(KEY, family, x, restarts=2).model.components
    expected = [stats.logistic.fit(own)[0] for own in np.split(PAIRS / UNIT, 2)]
    error = np.sort(np.ravel(found.parameters["location"])) / UNIT - expected
    assert abs(error).max() < (0.05 if route == "online" else 2e-3)


@pytest.mark.exhaustive
def test_a_fit_by_newtons_steps_has_the_gradient_of_the_formula():
    x = np.random.default_rng(0).gamma(3, size=50)
    slope = jax.grad(lambda x: jp.mean(jp.fit(KEY, jp.gamma(), x).model)[0])(x)
    assert_close(50 * slope, np.ones(50), 1e-3)


@pytest.mark.parametrize(
    ("family", "bad"),
    [("exponential", -1.0), ("gamma", 0.0), ("beta", 1.0), ("negative_binomial", 0.5)],
)
def test_data_outside_the_support_is_refused_with_its_place(family, bad):
    x = drawn(family, 9)
    x[7, 1] = bad
    with pytest.raises(ValueError, match="row 7, column 1"):
        jp.fit(KEY, getattr(jp, family)(), x)
    with pytest.raises(ValueError, match=r"column 'b' holds .* in row 7"):
        jp.schema(frame := pd.DataFrame(x, columns=list("abcd")), kinds=family).encode(frame)


def test_the_integer_minus_one_is_missing():
    for x in np.array([1, -1, 3]), [np.array([1, -1]), np.array([3.0])]:
        fit = (jp.fit_stream if isinstance(x, list) else jp.fit)(KEY, jp.exponential(), x)
        assert_close(fit.model.parameters["rate"], [0.5])


def test_a_verb_names_what_was_left_out():
    model = jp.Univariate({"location": [0.0], "scale": [1.0]}, logistic())
    for verb, name in [
        (lambda: jp.sample(KEY, model, 2), "sample="),
        (lambda: jp.impute(model, [np.nan], key=KEY), "sample="),
        (lambda: jp.impute(model, [np.nan]), "mean="),
        (lambda: jp.mean(model), "mean="),
        (lambda: jp.covariance(model), "variance="),
    ]:
        with pytest.raises(ValueError, match=name):
            verb()


def test_files_need_a_users_family_and_never_take_another_for_it(tmp_path):
    path, model = tmp_path / "model", jp.Univariate({"location": 0, "scale": 1}, logistic())
    jp.save(path, jp.Product({"a": model}))
    assert jp.load(path, [jp.mixture(logistic(), 2)]).parts["a"].family == logistic()
    with pytest.raises(ValueError, match=r"'logistic'.*families="):
        jp.load(path, [jp.gamma()])
    with pytest.raises(ValueError, match="several"):
        jp.load(path, [logistic(), logistic(1.0)])
    assert pickle.loads(pickle.dumps(jp.gamma())) == jp.gamma()


@pytest.mark.exhaustive
def test_a_schema_takes_them_on_a_table_with_holes(tmp_path):
    frame = read_csv("airquality")[["Ozone", "Wind", "Temp"]]
    table = jp.schema(frame, kinds={"Ozone": "negative_binomial", "Wind": jp.gamma()})
    model = jp.fit(KEY, table.family, table.encode(frame)).model
    shape = stats.gamma.fit(frame.Wind, floc=0)[0]
    assert_close(model.parts["gamma"].parameters["shape"], [shape], 1e-3)
    assert_close(table.impute(model, frame).Ozone[4], frame.Ozone.mean(), 1e-3)
    jp.save(tmp_path / "table", table)
    assert jp.load(tmp_path / "table") == table
