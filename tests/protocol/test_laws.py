"""Laws that every EM family obeys through the public verbs, on data with missing values."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxprob as jp
from tests import oracle
from tests.cases import (
    BAYESIAN,
    CASES,
    DRAWS,
    EVERY_E_STEP,
    ROW_CASES,
    ROWS,
    case_of,
    cases,
    fitted,
    integrated,
    objective,
    series,
    trending,
    walks,
)
from tests.support import KEY, assert_close, compilations

# These share a variance among their columns or positions.
ONE_UNIT = "nested", "mixed-ppca", "mixed-gaussian_chain"


def blank(x, columns):
    return jax.tree.map(lambda part: np.where(np.isin(range(3), columns), np.nan, part), x)


def each_part(x, value):
    return dict.fromkeys(x, value) if isinstance(x, dict) else value


@cases()
def test_scores_equal_the_float64_formula(name):
    case = case_of(name)
    assert_close(jp.log_prob(case.start, case.x), oracle.log_prob(case.start, case.x), 2e-5)


# These laws do not suit a wrapped autoregression. It has no marginal model, and its likelihood
# leaves out the first values, by which a refit to its own draws can tell the classes apart.
@cases(*(name for name in CASES if CASES[name][1] is not integrated))
def test_the_published_laws(name):
    jp.testing.check_family(CASES[name][0], case_of(name).x)


@cases(*ROW_CASES, "hmm")
def test_a_missing_column_equals_the_marginal_model(name):
    x, model = case_of(name).x, fitted(name)
    smaller = jp.marginal(model, each_part(x, [2, 0]))
    expected = oracle.log_prob(smaller, jax.tree.map(lambda part: part[..., [2, 0]], x))
    assert_close(jp.log_prob(model, blank(x, [1])), expected, 2e-5)


# A multinomial is scored given the total of what is seen, which is another for each set of columns.
@cases(*(name for name in ROW_CASES if "multinomial" not in name))
def test_the_conditional_is_the_joint_over_the_marginal(name):
    model, x = fitted(name), case_of(name).x
    x = jax.tree.map(lambda part: np.column_stack([part[:, 0], np.ones(ROWS), part[:, 2]]), x)
    rest = jp.condition(model, each_part(x, [1]), each_part(x, [1.0]))
    expected = oracle.log_prob(model, x) - oracle.log_prob(model, blank(x, [0, 2]))
    assert_close(oracle.log_prob(rest, jax.tree.map(lambda part: part[:, [0, 2]], x)), expected)


@cases()
def test_the_objective_never_falls(name):
    case = case_of(name)
    fit = case.em(case.start)
    history = np.append(objective(case.start, case.e_step(case.start).log_likelihood), fit.history)
    assert np.diff(history).min() >= -1e-6 * abs(history[-1])
    assert history[-1] > history[0]
    total = case.e_step(fit.model).log_likelihood
    if name in BAYESIAN:
        assert_close(history[-1], objective(fit.model, total), 1e-6)
    else:
        assert_close(fit.log_likelihood, total, 1e-6)


@cases(*EVERY_E_STEP, "mixed-hmm")
def test_hard_em_maximises_the_density_of_the_completed_rows(name):
    case = case_of(name)
    fit = case.em(case.start, hard=True)
    assert np.diff(fit.history).min() >= -1e-6 * abs(fit.history[-1])
    assert_close(fit.log_likelihood, case.e_step(fit.model).log_likelihood, 1e-6)


@cases(*ROW_CASES)
def test_samples_agree_with_the_moments(name):
    model = fitted(name)
    draws = jax.device_get(jp.sample(KEY, model, DRAWS))
    draws = np.hstack(jax.tree.leaves(draws)).astype(float)
    mean = np.hstack(jax.tree.leaves(jp.mean(model)))
    assert (abs(draws.mean(0) - mean) < 4 * draws.std(0) / np.sqrt(DRAWS)).all()
    covariance = jp.covariance(model)
    if isinstance(covariance, dict):
        covariance = np.block(
            [[np.asarray(row[b]) for b in sorted(row)] for _, row in sorted(covariance.items())]
        )
    products = (draws - mean)[:, :, None] * (draws - mean)[:, None]
    assert (abs(products.mean(0) - covariance) < 5 * products.std(0) / np.sqrt(DRAWS)).all()


@cases(
    "full",
    "mixed-full",
    "mixed-diag",
    "mixed-student_t",
    "mixed-factor_analyzer",
    "tied-full",
    "nested",
    "mixed-ppca",
    "mixed-gaussian_chain",
    "hmm",
)
@settings(max_examples=5)
@given(powers=st.lists(st.integers(-12, 12), min_size=3, max_size=3), shift=st.floats(-100, 100))
@example(powers=[-12, 12, -12], shift=0)
@example(powers=[12, 12, -12], shift=0)
def test_new_units_move_the_fit_with_them(name, powers, shift):
    case, family = case_of(name), CASES[name][0]
    scale = 10.0 ** np.array(powers[:1] * 3 if name in ONE_UNIT else powers)
    x = (case.x + shift) * scale
    moved = case.em(
        jp.init(KEY, family, x, weights=case.weights**12, labels=case.labels), x=x
    ).model
    jacobian = (~np.isnan(x) @ np.log(scale)).reshape(ROWS, -1).sum(1)
    assert_close(
        jp.log_prob(moved, x) + jacobian, jp.log_prob(case.em(case.start).model, case.x), 1e-3
    )


@cases(*(name for name in CASES if CASES[name][1] in (series, walks, trending, integrated)))
def test_a_shift_of_a_series_only_moves_the_fit(name):
    case, family = case_of(name), CASES[name][0]
    # On this grid float32 holds the shifted values exactly.
    x, totals = np.round(64 * case.x) / 64, []
    for own in (x, x + 1e4):
        start = jp.init(KEY, family, own, weights=case.weights, labels=case.labels)
        totals.append(case.em(start, x=own).log_likelihood)
    assert abs(totals[1] - totals[0]) < 0.5


@cases(
    "full",
    "mixed-full",
    "tied-full",
    "mixed-diag",
    "mixed-student_t",
    "tied-student_t",
    "factor_analyzer",
    "mixed-factor_analyzer",
    "mixed-poisson",
    "mixed-bernoulli",
    "mixed-joint_table",
)
@settings(max_examples=3)
@given(size=st.floats(1e-3, 1e6))
@example(size=0)
@pytest.mark.exhaustive
def test_a_constant_column_leaves_the_others_alone(name, size):
    case, family = case_of(name), CASES[name][0]
    constant = {"real": size, "count": size // 1000, "level": size > 0}[
        family.data_support().values.kind
    ]
    is_missing = np.isnan(case.x[:, 1])

    def others(column):
        x = np.column_stack([case.x[:, 0], column, case.x[:, 2]])
        with warnings.catch_warnings(action="ignore"):
            start = jp.init(KEY, family, x, weights=case.weights, labels=case.labels)
            return jp.log_prob(case.em(start, x=x).model, blank(x, [1]))

    found = others(np.where(is_missing, np.nan, constant))
    pair = case._replace(x=case.x[:, ::2])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*not identified")  # a factor of two columns
        alone = pair.em(jp.init(KEY, family, pair.x, weights=case.weights, labels=case.labels))
    assert_close(
        case.weights @ found / ROWS, case.weights @ jp.log_prob(alone.model, pair.x) / ROWS, 1e-3
    )


@cases(*EVERY_E_STEP, "mixed-hmm")
@pytest.mark.exhaustive
def test_each_element_of_a_traced_batch_equals_the_plain_call(name):
    case = case_of(name)
    elements = [case, case.take(np.arange(ROWS) // 2), case._replace(weights=-case.weights)]
    batch = jax.tree.map(lambda *arrays: np.stack(arrays), *elements)
    fits = jax.jit(jax.vmap(lambda element: element.em(element.start)))(batch)
    for index in (0, 1):
        assert_close(
            fits.log_likelihood[index], elements[index].em(case.start).log_likelihood, 1e-5
        )
    assert fits.status[2] == jp.Status.INVALID_INPUT
    assert jnp.isnan(fits.log_likelihood[2])


@cases()
def test_a_refit_to_another_number_of_rows_compiles_nothing(name):
    case, family = case_of(name), CASES[name][0]
    case.em(jp.init(KEY, family, case.x, weights=case.weights, labels=case.labels))
    other, key = case.take(np.arange(3 * ROWS)[::-1] % ROWS), jax.random.key(1)
    equal = (
        jp.product(**family.parts)
        if isinstance(family, jp.product)
        else dataclasses.replace(family)
    )
    with compilations() as compiled:
        other.em(
            other.em(jp.init(key, equal, other.x, weights=other.weights, labels=other.labels)).model
        )
    assert not compiled


@cases(*EVERY_E_STEP, "nested", "hurdle", "mixed-zero_inflated")
def test_imputation_follows_the_conditional(name):
    model, x = fitted(name), case_of(name).x
    x = blank(jax.tree.map(lambda part: np.ones((4000, 3)), x), [0, 2])
    rest = jp.condition(model, each_part(x, [1]), each_part(x, [1.0]))
    drawn, expected = jp.impute(model, x, key=KEY), jp.mean(rest)
    for part, mean in zip(*map(jax.tree.leaves, jax.device_get((drawn, expected))), strict=True):
        assert (part[:, 1] == 1).all()
        missing = part[:, [0, 2]]
        assert (abs(missing.mean(0) - mean) < 4 * missing.std(0) / np.sqrt(len(missing))).all()
    if not isinstance(x, dict):
        products = (missing - mean)[:, :, None] * (missing - mean)[:, None]
        error = abs(products.mean(0) - jp.covariance(rest))
        assert (error < 5 * products.std(0) / np.sqrt(len(missing))).all()


@cases("mixed-full", "mixed-student_t", "mixed-joint_table", "mixed-product", "mixed-bernoulli")
@pytest.mark.exhaustive
def test_every_product_asks_for_full_precision(name):
    case, family = case_of(name), CASES[name][0]
    large = case.take(np.arange(2**16) % ROWS)

    def verbs(x):
        model = jp.fit(KEY, family, x, weights=large.weights, labels=large.labels).model
        given = jp.condition(model, each_part(x, [1]), each_part(x, [1.0]))
        filled = jp.impute(model, x), jp.impute(model, x, key=KEY)
        return jp.log_prob(model, x), jp.sample(KEY, model, 9), jp.covariance(given), filled

    program = str(jax.make_jaxpr(verbs)(large.x))
    assert program.count("dot_general[") == program.count("precision=(Precision.HIGHEST,") > 0
