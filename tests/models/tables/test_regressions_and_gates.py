"""Regressions and gates, against statsmodels, R and float64 formulas."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import jaxprob as jp
from tests import oracle
from tests.cases import assert_same_statistics
from tests.data.test_shards import shard
from tests.support import KEY, assert_close, read_csv, reference

ROWS = 400
rng = np.random.default_rng(0)
# A year, an income and a flag.
AWKWARD = np.column_stack(
    [rng.integers(2015, 2021, ROWS), rng.lognormal(10, 1, ROWS), rng.random(ROWS) < 0.3]
)
LINE = (AWKWARD - [2018, 0, 0]) @ [0.2, 5e-6, -1]
RESPONSES = {
    "gaussian": (LINE + rng.normal(size=ROWS), sm.families.Gaussian()),
    "poisson": (1.0 * rng.poisson(np.exp(LINE)), sm.families.Poisson()),
    "bernoulli": (1.0 * (rng.random(ROWS) < special.expit(LINE)), sm.families.Binomial()),
}
LINES = jp.Regression([[0.0], [5.0]], [[[1.0]], [[-1.0]]], [[1.0], [0.5]])
EXPERTS = jp.GatedMixture([0.0, 0.5], [[0.0, 1.5]], LINES)
COUNTS = jp.Regression([0.0], [[1.0]], response="poisson")


def terms(model):
    return np.append(model.intercept, model.coefficients)


@pytest.mark.parametrize("response", RESPONSES)
def test_a_lone_regression_in_awkward_units_equals_statsmodels(response):
    y, law = RESPONSES[response]
    y, weights = np.where(np.arange(ROWS) % 9, y, np.nan), np.arange(ROWS) % 3
    kept = np.repeat(np.arange(ROWS), weights * ~np.isnan(y))
    expected = sm.GLM(y[kept], sm.add_constant(AWKWARD[kept]), law).fit()
    options = {"covariates": AWKWARD, "weights": weights}
    fit = jp.fit(KEY, jp.regression(response), y, **options)
    assert_close(terms(fit.model) / expected.params, np.ones(4), 2e-5)
    assert_close(fit.log_likelihood, expected.llf, 1e-6)
    # statsmodels gives a Gaussian's variance its degrees of freedom.
    factor = (1 - 4 / len(kept)) ** 0.5 if response == "gaussian" else 1
    assert_close(terms(jp.standard_errors(fit, y, **options)) / expected.bse, [factor] * 4)


@pytest.mark.filterwarnings("ignore::jaxprob.DegenerateFitWarning")
@settings(max_examples=10)
@given(intercept=st.floats(-12, 6), slope=st.floats(-2, 2), outlier=st.floats(1, 15))
def test_the_objective_never_falls_from_any_start(intercept, slope, outlier):
    z, y = np.append(outlier, LINE[1:]), np.append(40, RESPONSES["poisson"][0][1:])
    start = jp.Regression([intercept], [[slope]], response="poisson")
    first = stats.poisson.logpmf(y, np.exp(intercept + slope * z)).sum()
    history = np.append(first, jp.em(start, y, covariates=z, max_steps=100, tol=0).history)
    assert (np.diff(history) >= -2e-6 * abs(history[:-1])).all()
    assert_close(history[-1], sm.GLM(y, sm.add_constant(z), sm.families.Poisson()).fit().llf, 1e-5)


def test_collinear_covariates_and_separation_are_reported_and_stay_finite():
    (y, law), family = RESPONSES["bernoulli"], jp.regression("bernoulli")
    options = {"covariates": AWKWARD[:, [1, 1, 2]] * [1, 3.3, 1], "weights": np.ones(ROWS)}
    with pytest.warns(jp.DegenerateFitWarning, match="collinear"):
        fit = jp.fit(KEY, family, y, **options)
    expected = sm.GLM(y, sm.add_constant(AWKWARD[:, 1:]), law).fit().llf
    assert_close(jp.log_prob(fit.model, y, covariates=options["covariates"]).sum(), expected, 1e-5)
    for separated in LINE > 0, y * (1 - AWKWARD[:, 2]):
        with pytest.warns(jp.DegenerateFitWarning, match="separate"):
            fit = jp.fit(KEY, family, 1.0 * separated, **options | {"covariates": AWKWARD})
        assert fit.status == jp.Status.SEPARATED
        assert np.isfinite(terms(fit.model)).all()


def test_two_lines_through_the_tone_data():
    frame = read_csv("tone")
    fit = jp.fit(
        KEY, jp.mixture(jp.regression(), 2), frame.tuned, covariates=frame.stretchratio, restarts=1
    )
    assert fit.log_likelihood > 141.197


def test_two_poisson_regressions_of_the_biochemists(tmp_path):
    frame = read_csv("biochemists")
    jp.save(tmp_path / "table", jp.schema(frame, covariates=frame.columns[1:]))
    table = jp.load(tmp_path / "table")
    assert table.covariate_names == ["fem[Women]", "mar[Single]", "kid5", "phd", "ment"]
    family = jp.mixture(jp.regression("poisson"), 2)
    fit = jp.fit(KEY, family, frame.art, covariates=table.covariates(frame), restarts=1)
    assert abs(fit.log_likelihood + 1561.071) < 2e-3


def test_cheating_on_grades_has_the_answers_and_errors_of_polca():
    frame, expected = read_csv("cheating"), reference("cheating_covariate", "reference-2")
    table = jp.schema(frame, covariates=["GPA"])
    with pytest.raises(ValueError, match="'GPA' is missing in row 0"):
        table.covariates(frame)
    x, z = table.encode(frame.dropna()), table.covariates(frame.dropna())
    fit = jp.fit(KEY, jp.mixture(table.family, 2, gating=True), x, covariates=z, restarts=1)
    assert abs(fit.log_likelihood - expected["loglik"]) < 1e-3
    assert abs(abs(fit.model.coefficients[0, 1]) - 0.8425) < 2e-3
    assert jp.parameter_count(fit.model) == expected["parameters"]
    errors = jp.standard_errors(fit, x, covariates=z, method="scores")
    assert_close(
        terms(errors), [0, expected["log_odds_errors"][0], 0, expected["log_odds_errors"][1]], 1e-3
    )
    probs = np.array(list(expected["probs_errors"].values())).swapaxes(0, 1)
    assert_close(np.sort(errors.components.parts["category"].probs, 0), probs, 1e-3)


def experts_data():
    z = np.random.default_rng(1).normal(size=(ROWS, 1))
    return *map(np.array, jp.sample(KEY, EXPERTS, ROWS, covariates=z, return_states=True)), z


def test_experts_score_predict_and_draw_as_the_formulas():
    y, classes, z = experts_data()
    prior, means = special.softmax([0, 0.5] + z * [0, 1.5], 1), [0, 5] + z * [1, -1]
    joint = prior * stats.norm.pdf(y, means, np.sqrt([1, 0.5]))
    assert_close(jp.log_prob(EXPERTS, y, covariates=z), np.log(joint.sum(1)), 1e-5)
    assert_close(jp.posterior(EXPERTS, y, covariates=z), joint / joint.sum(1)[:, None])
    assert_close(jp.mean(EXPERTS, covariates=z)[:, 0], (prior * means).sum(1))
    assert_close(jp.impute(EXPERTS, y * np.nan, covariates=z)[:, 0], (prior * means).sum(1))
    residuals = (y[:, 0] - means[range(ROWS), classes]) / np.sqrt([1, 0.5])[classes]
    assert stats.kstest(residuals, "norm").pvalue > 1e-3
    assert abs(z[:, 0] @ (classes - prior[:, 1])) < 4 * np.sqrt(z[:, 0] ** 2 @ prior.prod(1))


@settings(max_examples=5)
@given(seed=st.integers(0, 2**32))
def test_experts_obey_the_laws_of_weights(seed):
    (y, _, z), rng = experts_data(), np.random.default_rng(seed)
    y[::7], rows, is_left = np.nan, rng.integers(ROWS, size=ROWS), rng.random(ROWS) < 0.5
    weights = 1.0 * np.bincount(rows, minlength=ROWS)
    repeated = jp.e_step(EXPERTS, y[rows], covariates=z[rows], weights=np.ones(ROWS))
    halves = [
        jp.e_step(EXPERTS, y, covariates=z, weights=weights * own) for own in (is_left, ~is_left)
    ]
    assert_same_statistics(EXPERTS, sum(halves), repeated)
    later = jp.e_step(jp.m_step(EXPERTS, repeated), y, covariates=z, weights=weights)
    assert later.log_likelihood > repeated.log_likelihood


@pytest.mark.exhaustive
def test_a_gate_on_labelled_rows_is_a_multinomial_regression_in_memory_streams_and_shards():
    labels = (LINE + np.random.default_rng(2).logistic(size=ROWS) > [[-0.5], [0.7]]).sum(0)
    x, family = RESPONSES["poisson"][0], jp.mixture(jp.poisson(), 3, gating=True)
    expected = sm.MNLogit(labels, sm.add_constant(AWKWARD)).fit(disp=0).params
    batches = [jp.Batch(x[own], None, labels[own], AWKWARD[own]) for own in np.s_[:150, 150:]]
    options = {"max_steps": 12, "tol": 0}
    for fit in (
        jp.fit_stream(KEY, family, batches, **options),
        jp.fit(KEY, family, shard(x), labels=labels, covariates=AWKWARD, **options),
    ):
        found = np.vstack([fit.model.intercept, fit.model.coefficients])
        assert_close(found[:, 1:] / expected, np.ones((4, 2)), 2e-4)


@pytest.mark.exhaustive
def test_the_gradient_of_a_batch_of_fits_is_that_of_least_squares():
    z, y = LINE[:20], np.stack([RESPONSES["gaussian"][0][:20]] * 2)

    def slope(y):
        return jp.fit(KEY, jp.regression(), y, covariates=z).model.coefficients[0, 0]

    expected = np.linalg.pinv(sm.add_constant(z))[1]
    assert_close(jax.jit(jax.vmap(jax.grad(slope)))(y), np.stack([expected] * 2))


@pytest.mark.exhaustive
def test_a_switching_regression_equals_enumeration():
    parts = jp.Product({"measurement": LINES})
    model = jp.HMM([0.6, 0.4], [[0.9, 0.1], [0.2, 0.8]], parts)
    frame = pd.DataFrame({"id": [0, 0, 0, 1], "y": [0.5, np.nan, 4.0, 2.5], "z": [1, -1, 0, 2]})
    table = jp.schema(frame, sequence="id", covariates=["z"], measurements=jp.regression())
    x, z = table.encode(frame), table.covariates(frame)
    scores = np.nan_to_num(
        stats.norm.logpdf(frame[["y"]], [0, 5] + frame[["z"]].values * [1, -1], [1, 0.5**0.5])
    )
    paths = oracle.all_rows([2] * 3).astype(int)
    steps = np.log(model.transition)[paths[:, :-1], paths[:, 1:]].sum(1)
    joint = np.log(model.initial)[paths[:, 0]] + steps + scores[range(3), paths].sum(1)
    expected = [special.logsumexp(joint), np.log(model.initial @ np.exp(scores[3]))]
    assert_close(jp.log_prob(model, x, covariates=z), expected, 1e-5)
    assert_close(
        table.impute(model, frame).y[1], special.softmax(joint) @ np.array([-1, 6])[paths[:, 1]]
    )
    z[0][2] = np.nan
    with pytest.raises(ValueError, match="missing value in sequence 0, position 2"):
        jp.log_prob(model, x, covariates=z)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: jp.log_prob(COUNTS, [1, 2]), "depends on covariates"),
        (lambda: jp.sample(KEY, EXPERTS, 2), "depends on covariates"),
        (lambda: jp.mean(COUNTS), "depends on covariates"),
        (lambda: jp.fit(KEY, jp.poisson(), [1, 2], covariates=[0, 1]), "takes no covariates"),
        (lambda: jp.select(KEY, [jp.poisson()], [1, 2], covariates=[0, 1]), "takes no covariates"),
        (lambda: jp.bic(COUNTS, [1, 2], covariates=[0, np.nan]), "row 1.*cannot be missing"),
        (lambda: jp.log_prob(COUNTS, [1, 2], covariates=[0]), "covariates has 1 rows"),
        (lambda: jp.log_prob(COUNTS, [1], covariates=[[0, 1]]), "wrong width"),
        (lambda: jp.sample(KEY, COUNTS, 3, covariates=[0, 1]), "each of the 3 draw"),
        (lambda: jp.Regression([0.0], [[1.0]]), "need a variance"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()
