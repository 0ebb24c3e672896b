"""A model without a covariance keeps the search's prior as imaginary rows, and goes on under it."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from scipy import stats

import jaxprob as jp
from tests.fitting.test_default_fits import waits
from tests.support import KEY, assert_close, grouped

pytestmark = pytest.mark.filterwarnings("ignore:.*weak prior")

# One row lies so far from the rest that it gets a component, which plain EM would collapse.
X = np.r_[np.random.default_rng(0).gamma(10, 1, (99, 2)), [[3000, 5000]]]
COUNTS = np.random.default_rng(1).poisson(3, 100)
WITH_GAPS = np.where(np.arange(100)[:, None] % 9 == [3, 4], np.nan, X)
PROBLEMS = {
    "own": (jp.mixture(waits(), 2), X),
    "states": (jp.hmm(waits(), 2), X[None]),
    "product": (
        jp.mixture(jp.product(counts=jp.poisson(), sizes=jp.gamma()), 2),
        {"counts": COUNTS, "sizes": WITH_GAPS},
    ),
}


@functools.cache
def fitted(name):
    return jp.fit(KEY, *PROBLEMS[name])


@grouped(PROBLEMS, quick=("own",))
def test_em_goes_on_from_a_saved_model_without_collapsing(name, tmp_path):
    (family, x), fit = PROBLEMS[name], fitted(name)
    assert fit.status == jp.Status.WEAK_PRIOR
    jp.save(tmp_path / "model.npz", fit.model)
    again = jp.em(jp.load(tmp_path / "model.npz", family), x)
    assert again.status == 0
    assert abs(again.log_likelihood - fit.log_likelihood) < 0.05
    assert abs(again.history[-1] - fit.history[-1]) < 0.05


@grouped(["own"], quick=("own",))
def test_a_step_is_the_weighted_fit_to_the_rows_and_the_probes(name):
    model = jax.tree.map(np.float64, fitted(name).model)
    kept, parts = model.imaginary_rows["0"], model.components
    logs, probes = np.log(X), np.log(kept["probes"])

    def scores(rows):
        means, deviations = np.log(parts.weights[:, None]), parts.prior_rows[:, None]
        return (stats.norm.logpdf(rows[None], means, deviations) - rows[None]).sum(2)

    joint = scores(logs) + np.log(model.weights)[:, None]
    shares = np.exp(joint - np.logaddexp.reduce(joint)[None])
    costs = kept["rows"] * np.maximum((kept["usual_scores"][None] - scores(probes)).mean(1), 0)
    of_a_probe = kept["rows"] / (1 + kept["bend"] * costs) / len(probes)
    weights = np.c_[shares, np.repeat(of_a_probe[:, None], len(probes), 1)]
    expected = [np.average(np.r_[logs, probes], 0, own) for own in weights]
    found = jp.m_step(fitted(name).model, jp.e_step(fitted(name).model, X))
    assert_close(np.log(found.components.weights), np.array(expected))


@grouped(["own"], quick=("own",))
def test_rows_of_another_family_are_refused(name):
    model = fitted(name).model
    for rows in ({"1": model.imaginary_rows["0"]}, {"0": {}}, np.ones(2)):
        with pytest.raises(ValueError, match="imaginary_rows must be None, or those of a fit"):
            jp.log_prob(dataclasses.replace(model, imaginary_rows=rows), X)


@pytest.mark.filterwarnings("ignore:.*a component is empty")
@grouped(["product"], quick=())
def test_the_other_verbs_take_the_model(name):
    (family, x), fit = PROBLEMS[name], fitted(name)
    plain = dataclasses.replace(fit.model, imaginary_rows=None)
    assert jp.parameter_count(fit.model) == jp.parameter_count(plain) == 11
    assert jp.marginal(fit.model, {"sizes": [0]}).imaginary_rows is None
    # The lone row leaves its component's shape without any error, unless the prior counts.
    errors = jp.standard_errors(fit, x)
    assert np.isfinite(errors.components.parts["sizes"].parameters["shape"]).all()
    assert "imaginary" not in str(jp.summary(fit, x))
    resamples = jp.bootstrap(KEY, fit, x, 8).resamples
    assert not np.any(resamples.status & int(jp.Status.ON_FLOOR))
    table = jp.select(KEY, [family, dataclasses.replace(family, k=3)], x).table
    assert all(np.isfinite(row.score) for row in table)


@pytest.mark.exhaustive
def test_a_product_takes_both_kinds_of_prior():
    family = jp.mixture(jp.product(cost=jp.regression("gamma"), sizes=jp.gamma()), 2)
    rng, classes = np.random.default_rng(3), np.arange(200) % 2
    dose = rng.normal(size=200)
    cost = rng.gamma(20, np.exp(2 * classes + dose / 2) / 20)
    x = {"cost": cost, "sizes": rng.gamma(10, 1 + 4 * classes)}
    fit = jp.fit(KEY, family, x, covariates=dose)
    assert fit.status == 0
    assert_close(fit.model.components.parts["cost"].coefficients.ravel(), [0.5, 0.5], 0.05)


@grouped(["own"], quick=("own",))
def test_the_model_holds_only_the_means_of_each_columns_quarters(name):
    # From so few rows, any 64 probes that were blends of rows could be solved for the table.
    x = X[-64:]
    probes = np.asarray(jp.fit(KEY, PROBLEMS[name][0], x).model.imaginary_rows["0"]["probes"])
    quarters = np.sort(x, 0).reshape(4, 16, 2).mean(1)
    assert_close(np.sort(probes, 0), np.repeat(quarters, 16, 0))
    shuffled = np.r_[np.random.default_rng(2).permuted(x[:-1], axis=0), x[-1:]]
    again = jp.fit(KEY, PROBLEMS[name][0], shuffled).model.imaginary_rows["0"]["probes"]
    np.testing.assert_array_equal(again, probes)
