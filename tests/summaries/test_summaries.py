"""Summaries and oblique factors, against R."""

import dataclasses
import html.parser

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import jaxprob as jp
from tests.support import KEY, assert_close, read_csv, reference
from tests.test_saving import VERSION_1


@pytest.fixture(scope="module")
def bfi():
    items = read_csv("bfi").filter(regex=r"^[ACENO]\d$").dropna().astype(float)
    return jp.rotate(jp.fit(KEY, jp.factor_analyzer(5), items, tol=1e-8).model), items


def test_oblimin_is_psychs(bfi):
    expected, found = reference("bfi_oblimin", "reference-2"), jp.oblique(bfi[0])
    assert_close(found.pattern.T, expected["pattern"], 1e-3)
    assert_close(found.factor_correlations, expected["factor_correlations"], 1e-3)


def test_promax_is_that_of_the_formula(bfi):
    varimax = np.asarray(bfi[0].loadings, float).T / bfi[1].std(ddof=0).to_numpy()[:, None]
    turn = np.linalg.lstsq(varimax, varimax**3 * abs(varimax))[0]
    pattern = varimax @ turn * np.diag(np.linalg.inv(turn.T @ turn)) ** 0.5
    found = jp.oblique(bfi[0], "promax")
    assert abs(found.pattern[:, None] - pattern.T[None]).max(2).min(1).max() < 1e-3
    assert_close(found.pattern.T @ found.structure, varimax @ varimax.T, 1e-3)


def test_factor_indices_are_psychs(bfi):
    expected, found = reference("bfi_oblimin", "reference-2"), jp.summary(*bfi, method=None)
    assert found.statistics["degrees_of_freedom"] == expected["dof"]
    for own, other in {"chi_squared": "chisq", "rmsea": "rmsea", "tli": "tli"}.items():
        np.testing.assert_allclose(found.statistics[own], expected[other], 1e-4)
    table = pd.DataFrame(found.parameters).query("parameter == 'communality'")
    pattern = np.array(expected["pattern"])
    assert_close(
        table.estimate.to_numpy(),
        np.diag(pattern @ expected["factor_correlations"] @ pattern.T),
        1e-3,
    )
    assert list(table.name) == list(bfi[1])


@pytest.mark.exhaustive
def test_rotated_loadings_have_errors(bfi):
    table = pd.DataFrame(jp.summary(*bfi).parameters).query("parameter == 'standardised loading'")
    assert table.standard_error.between(0.005, 0.06).all()


def test_latent_class_regression_is_polcas_under_its_names():
    expected = reference("cheating_covariate", "reference-2")
    frame = read_csv("cheating").dropna()[[*expected["probs"], "GPA"]]
    table = jp.schema(frame, covariates="GPA")
    family = jp.mixture(table.family, 2, gating=True)
    fit = jp.fit(KEY, family, table.encode(frame), covariates=table.covariates(frame), restarts=3)
    found = jp.summary(fit, frame, table, method="scores")
    honest = int(np.argmax(found.statistics["class_sizes"]))
    assert_close(found.statistics["class_sizes"][honest] / 315, expected["shares"][0], 2e-3)
    assert_close(found.statistics["bic"], 10 * np.log(315) - 2 * expected["loglik"])
    records = pd.DataFrame(found.parameters).set_index(["component", "name", "by"]).sort_index()
    for name, probs in expected["probs"].items():
        own = records.loc[honest, name, 2]
        assert_close(own.estimate, probs[0][1], 2e-3)
        assert_close(own.standard_error, expected["probs_errors"][name][0][1], 1e-3)
    assert "GPA" in str(found)


def test_g_squared_and_entropy_are_those_of_the_formulas():
    x = pd.DataFrame({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]})
    model, counts = (
        jp.Mixture([0.5, 0.5], jp.Bernoulli([[0.2, 0.2], [0.8, 0.8]])),
        np.array([40, 10, 20, 30]),
    )
    found = jp.summary(model, x, weights=counts, method=None).statistics
    assert_close(found["g_squared"], 2 * counts @ np.log(counts / [34, 16, 16, 34]))
    shares = np.array([1, 8.5, 8.5, 16]) / 17
    assert_close(
        found["entropy"],
        1 + counts @ (shares * np.log2(shares) + (1 - shares) * np.log2(1 - shares)) / 100,
    )
    assert_close(found["class_sizes"], [counts @ (1 - shares), counts @ shares])


@pytest.mark.parametrize("name", VERSION_1)
def test_every_model_has_one(name):
    found = jp.summary(VERSION_1[name])
    records = pd.DataFrame(found.parameters)
    assert np.isfinite(records.estimate).all()
    assert not records.drop(columns="estimate").duplicated().any()
    assert all(own in str(found) and own in found._repr_html_() for own in records.parameter)


def test_states_and_their_moves_have_names():
    chain = jp.MarkovChain([1.0, 0.0], [[0.75, 0.25], [0.5, 0.5]], names=("dry", "wet"))
    records = pd.DataFrame(jp.summary(chain, [[0, 0, 0, 0, 1, 1, 0]] * 3).parameters)
    own = records.set_index(["name", "by"]).sort_index().loc["dry", "wet"]
    assert_close((own.estimate, own.standard_error), (0.25, (0.75 * 0.25 / 12) ** 0.5))


@pytest.mark.exhaustive
def test_one_sequence_has_errors_beside_its_certain_first_state():
    x = read_csv("earthquakes").iloc[:, -1].to_numpy()
    found = jp.summary(jp.fit(KEY, jp.hmm(jp.poisson(), 2), x, restarts=1), x)
    rates = pd.DataFrame(found.parameters).query("parameter == 'rates'")
    # Those of known states are a lower bound.
    least = np.sqrt(rates.estimate / found.statistics["class_sizes"])
    assert (rates.standard_error / least).between(1, 2).all()


class Reader(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@given(name=st.sampled_from(["<script>x</script>", "$a$ & $b$", "\x1b[2J\n"]) | st.text(min_size=1))
def test_any_name_stays_text(name):
    table = jp.schema(pd.DataFrame({name: [1.5, 2.5], "other one": [0.5, 1.0]}))
    found = jp.summary(jp.Gaussian([0.0, 0.0], [1.0, 1.0]), schema=table)
    page = Reader(found._repr_html_())
    assert page.tags <= {"div", "p", "table", "thead", "tbody", "tr", "th", "td", "span"}
    assert name in page.text or not name.isprintable()
    assert str(found).replace("\n", "").isprintable()
    assert found.parameters[0]["name"] == name


def test_oblique_factors_have_scores_a_table_and_a_picture(bfi):
    (model, items), expected = bfi, reference("bfi_oblimin", "reference-2")
    found, pattern = jp.oblique(model), np.array(expected["pattern"])
    structure = pattern @ expected["factor_correlations"]
    implied = structure @ pattern.T
    np.fill_diagonal(implied, 1)
    standard = ((items - items.mean()) / items.std(ddof=0)).to_numpy()
    scores = jp.transform(found, items)
    assert_close(scores, standard @ np.linalg.solve(implied, structure), 5e-3)
    assert_close(jp.reconstruct(found, scores), jp.reconstruct(model, jp.transform(model, items)))

    table = pd.DataFrame(jp.summary(found).parameters).set_index("parameter").estimate
    assert_close(table["standardised loading"].to_numpy(), pattern.ravel(), 1e-3)
    assert_close(table["factor correlation"].iloc[0], expected["factor_correlations"][0][1], 1e-3)
    ax = jp.plot.loadings(found)
    assert_close(np.asarray(ax.images[0].get_array()), pattern, 1e-3)
    assert ax.get_yticklabels()[0].get_text() == "A1"


@pytest.mark.exhaustive
def test_the_errors_of_an_oblique_pattern_are_those_of_repeated_samples():
    loadings = [[0.8, 0.7, 0.6, 0.3, 0.3, 0.2], [0, 0, 0.1, 0.6, 0.5, 0.4]]
    truth = jp.FactorAnalyzer(np.zeros(6), loadings, np.full(6, 0.4))
    x = np.asarray(jp.sample(KEY, truth, 301 * 2000)).reshape(301, 2000, 6)
    patterns = [jp.oblique(jp.fit(KEY, jp.factor_analyzer(2), rows).model) for rows in x]
    table = pd.DataFrame(jp.summary(patterns[0], x[0]).parameters)
    errors = table.query("parameter == 'standardised loading'").standard_error.to_numpy()
    spread = np.std([found.pattern.T.ravel() for found in patterns], 0)
    assert_close(errors / spread, np.ones(12), 0.1)


def test_a_table_goes_class_by_class_with_intervals_inside_the_bounds():
    x = np.repeat([1, 3, 30], [1, 1, 8])
    found = jp.summary(jp.Mixture([0.2, 0.8], jp.Poisson([[2.0], [30.0]])), x, level=0.9)
    assert [record["component"] for record in found.parameters] == [0, 0, 1, 1]
    assert str(found).index("class 0") < str(found).index("class 1") < str(found).rindex("95%")
    weight, rate = found.parameters[:2]
    assert_close(weight["lower"], special.expit(np.log(0.25) - 1.6449 / np.sqrt(10 * 0.16)))
    assert np.isnan([[own["z"], own["p_value"]] for own in found.parameters]).all()
    assert " z " not in str(found) and "n/a" not in str(found)
    assert_close(rate["upper"], 2 * np.exp(1.6449 / 2))


def test_variances_get_no_test_and_stay_positive_beside_covariances_that_do():
    x = np.array([[0, 1], [2, 2], [-1, 0.5], [3, -1], [1, 0]])
    spread = np.cov(x.T, ddof=0)
    found = jp.summary(jp.Gaussian(x.mean(0), spread), x)
    first, between, second = found.parameters[2:]
    for record, variance in zip((first, second), spread.diagonal(), strict=True):
        assert np.isnan(record["p_value"])
        assert_close(record["lower"], variance * np.exp(-1.96 * (2 / 5) ** 0.5), 1e-3)
    error = ((spread[0, 0] * spread[1, 1] + spread[0, 1] ** 2) / 5) ** 0.5
    assert_close(between["p_value"], 2 * stats.norm.sf(abs(spread[0, 1]) / error), 1e-3)


@pytest.mark.parametrize("name", VERSION_1)
def test_no_model_tests_a_boundary_or_has_an_interval_beyond_it(name):
    found = jp.summary(VERSION_1[name])
    wide = [(array, 1 + abs(array.values)) for array, _ in found._arrays]
    for record in dataclasses.replace(found, _arrays=wide).parameters:
        kind = record["parameter"]
        is_variance = record["by"] is None or str(record["name"]).startswith(str(record["by"]))
        is_spread = kind.endswith(("variance", "noise", "scale", "bandwidth"))
        is_signed = kind.endswith(("mean", "coefficient", "log-odds", "loading", "location"))
        is_signed |= kind.startswith("log-odds")
        is_signed |= kind in ("mixing", "offset", "state offset") or (is_spread and not is_variance)
        is_signed |= kind == "transition" and not isinstance(
            getattr(VERSION_1[name], "components", VERSION_1[name]), jp.HMM | jp.MarkovChain
        )
        is_signed &= not (kind == "mean" and "negative_binomial" in name)
        # A posterior has credible intervals, and no tests.
        assert np.isnan(record["z"]) != (is_signed and "bayesian" not in name), record
        assert is_signed or not record["lower"] < 0, record
        if kind in ("weight", "probability", "standardised loading", "extra zeros"):
            assert not (record["lower"] < -1 or record["upper"] > 1), record


def test_select_gives_the_table_by_which_classes_are_chosen():
    x = np.repeat([1, 3, 30, 32], [1, 1, 4, 4])
    found = jp.select(KEY, [jp.mixture(jp.poisson(), k) for k in (1, 2)], x)
    best = found.table[0]
    total = np.log([0.2] * 2 + [0.8] * 8).sum() + stats.poisson([2] * 2 + [31] * 8).logpmf(x).sum()
    assert_close((best.aic, best.bic), (6 - 2 * total, 3 * np.log(10) - 2 * total))
    assert_close((best.entropy, best.smallest_class), (1.0, 0.2))
    assert "aic  entropy  smallest class" in str(found)


def test_coefficients_have_one_table_with_the_ratios_of_statsmodels():
    import statsmodels.api as sm

    z = pd.DataFrame({"dose": np.arange(60.0) / 30, "unused": np.cos(np.arange(60))})
    y = pd.DataFrame({"visits": np.random.default_rng(0).poisson(np.exp(z.dose))})
    fit = jp.fit(KEY, jp.regression("poisson", covariates=["dose"]), y, covariates=z)
    found = jp.summary(fit, y, covariates=z)
    table, peer = found.to_frame("coefficients"), sm.Poisson(y, sm.add_constant(z.dose)).fit(disp=0)
    assert table.index.tolist() == [("visits", "intercept"), ("visits", "dose")]
    expected = np.exp(np.column_stack([peer.params, peer.conf_int()]))
    assert_close(table[["ratio", "ratio_lower", "ratio_upper"]].to_numpy(), expected, 1e-3)
    assert "rate ratio" in str(found) and "unused" not in str(found)
    assert_close(found.statistics["adjusted_bic"], 2 * np.log(62 / 24) - 2 * peer.llf)


def test_a_column_of_two_levels_prints_one():
    found = jp.summary(jp.Categorical([[0.25, 0.75, 0], [0.25, 0.25, 0.5]], (2, 3)))
    assert found.to_frame().estimate.tolist() == [0.75, 0.25, 0.25, 0.5]
    assert len(found.parameters) == 5 and str(found).count("0.250") == 2


def test_select_lists_its_rows_in_the_order_given():
    families, x = [jp.mixture(jp.poisson(), k) for k in (1, 2)], [0, 1, 2, 30, 31, 32]
    found = jp.select(KEY, families, x, criterion="adjusted_bic", sort=False)
    frame = found.to_frame()
    assert found.family.k == 2 and frame.index.tolist() == ["k=1", "k=2"]
    assert [line.split()[0] for line in str(found).splitlines()] == ["family", "k=1", "k=2"]
    expected = np.array([1, 3]) * np.log(8 / 24) - 2 * frame.log_likelihood
    assert_close(frame.adjusted_bic.to_numpy(), expected.to_numpy())
