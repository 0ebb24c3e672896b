"""The laws of the E-step and the M-step, in each form that the data of the other laws skips."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import jaxprob as jp
from jaxprob.data.reading.loading import load_rows
from jaxprob.fitting.loop import passes
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import SOFT, Form
from tests import bayesian_oracle, oracle
from tests.cases import (
    CASES,
    QUICK,
    ROWS,
    STEPS,
    assert_same_statistics,
    case_of,
    cases,
    objective,
)
from tests.support import assert_close, normal, with_missing

DIAGONAL = (
    "mixed-diag",
    "mixed-spherical",
    "shared-shape",
    "mixed-poisson",
    "mixed-product",
    "tied-student_t",
    "nested",
    "mixed-hmm",
)
COMPLETE_ONLY = "full", "bernoulli", "mixed-full", "mixed-bernoulli", "mixed-student_t", "tied-full"
COMPLETE_ONLY += (
    "ppca",
    "factor_analyzer",
    "mixed-ppca",
    "mixed-factor_analyzer",
    "hmm",
    "shared-axes",
)
COMPLETE_ONLY += "gaussian_chain", "mixed-gaussian_chain"
DIAGONAL += "bayesian-spherical", "bayesian-product"
COMPLETE_ONLY += "bayesian-full", "bayesian-tied", "bayesian-bernoulli"
FORMS = [(name, Form()) for name in CASES]
FORMS += [(name, Form(expanded=True)) for name in DIAGONAL + COMPLETE_ONLY]
FORMS += [(name, Form(missing=True, expanded=True)) for name in DIAGONAL]
FORMS += [("autoregression", Form(missing, expanded=True)) for missing in (False, True)]
# On nearly collinear lags the expanded form must decline, by a cancellation that is infinite.
COLLINEAR = [name for name in CASES if name.startswith(("trending", "integrated"))]

every_form = pytest.mark.parametrize(
    ("name", "form"),
    [
        pytest.param(
            name,
            form,
            marks=[pytest.mark.xdist_group(name), *[pytest.mark.exhaustive] * (name not in QUICK)],
            id="-".join(
                [name, "missing" if form.missing else "complete", *["expanded"] * form.expanded]
            ),
        )
        for name, form in FORMS
    ],
)


def case_for(name, form):
    return case_of(name) if form.missing else case_of(name, 0)


def rows_of(case, model):
    return load_rows(model, Block(case.x, weights=case.weights, labels=case.labels))


def e_step(form, case, model, **changes):
    """`jp.e_step` in this very form, on rows that are padded as a user's are."""
    rows = rows_of(case._replace(**changes), model)
    assert rows.may_have_missing == form.missing
    return passes._statistics(model, rows, SOFT, form)


def exact_scores(model, case):
    if isinstance(model, jp.BayesianMixture):
        joint = bayesian_oracle.joint_scores(model, case.x, expected=True)
        is_blank = np.isnan(np.hstack(jax.tree.leaves(case.x))).all(1)
        unlabelled = np.where(is_blank, 0, special.logsumexp(joint, 1))
        return np.where(case.labels < 0, unlabelled, joint[range(ROWS), case.labels])
    scores = oracle.log_prob(model, case.x)
    if case.labels is None:
        return scores
    return np.where(
        case.labels < 0, scores, oracle.joint_scores(model, case.x)[range(ROWS), case.labels]
    )


@cases(*COLLINEAR)
def test_no_expanded_form_takes_collinear_lags(name):
    case = case_of(name, 0)
    model = jp.m_step(case.start, case.e_step(case.start))
    assert passes._cancellation(model, Form(expanded=True), SOFT) == np.inf


@cases(*(name for name in CASES if name not in COLLINEAR))
def test_every_expanded_form_is_listed(name):
    model = case_of(name).start
    for form in Form(expanded=True), Form(missing=True, expanded=True):
        factor = jax.eval_shape(lambda own, form=form: own.lone_e_step(form).cancellation, model)
        assert (factor is not None) == ((name, form) in FORMS)


@every_form
def test_each_row_scores_as_the_float64_formula(name, form):
    case = case_for(name, form)
    expected = exact_scores(case.start, case)
    assert_close(e_step(form, case, case.start).log_likelihood, case.weights @ expected, 1e-5)
    for row in 0, 1, 255, 256, ROWS - 1:
        alone = e_step(form, case, case.start, weights=np.eye(ROWS)[row])
        assert_close(alone.log_likelihood, expected[row], 2e-5)


@every_form
# The few labels of a short part may happen to be of class 1 alone, which rightly warns.
@pytest.mark.filterwarnings("ignore:labels holds only -1 and")
@settings(max_examples=5)
@given(cut=st.integers(20, ROWS - 20))
def test_statistics_of_two_parts_add_to_the_whole_whatever_their_padding(name, form, cut):
    case = case_for(name, form)
    parts = [e_step(form, case.take(rows), case.start) for rows in np.split(np.arange(ROWS), [cut])]
    assert_same_statistics(case.start, sum(parts), e_step(form, case, case.start))


@every_form
@settings(max_examples=5)
@given(seed=st.integers(0, 2**32))
def test_whole_weights_repeat_rows_and_zero_removes_them(name, form, seed):
    case, rows = case_for(name, form), np.random.default_rng(seed).integers(ROWS, size=700)
    weighted = e_step(form, case, case.start, weights=1.0 * np.bincount(rows, minlength=ROWS))
    repeated = e_step(form, case.take(rows), case.start, weights=np.ones(700))
    assert_same_statistics(case.start, weighted, repeated)


@every_form
def test_a_step_is_that_of_the_general_form(name, form):
    case = case_for(name, form)
    rows = rows_of(case, case.start)
    general = passes._statistics(
        case.start, dataclasses.replace(rows, may_have_missing=True), SOFT, Form(missing=True)
    )
    assert_same_statistics(case.start, e_step(form, case, case.start), general)


@every_form
def test_the_objective_never_falls(name, form):
    case, history = case_for(name, form), []
    model = case.start
    for _ in range(STEPS):
        statistics = e_step(form, case, model)
        history.append(objective(model, statistics.log_likelihood))
        model = jp.m_step(model, statistics)
    assert np.diff(history).min() >= -1e-6 * abs(history[-1])
    assert history[-1] > history[0]


@pytest.mark.parametrize("width", [3, 20])
def test_rows_sorted_into_tiles_take_the_textbook_step(width):
    """The other cases are too small for that route."""
    x = with_missing(normal(300, width) + 3 * (np.arange(300) % 2)[:, None], 0.2)
    spread = np.stack([np.eye(width) + 0.5] * 2)
    start = jp.Mixture([0.5, 0.5], jp.Gaussian(np.outer([0.5, 2.5], np.ones(width)), spread))
    copies = 30 if width == 3 else 1
    statistics = jax.jit(jp.e_step)(start, np.tile(x, (copies, 1)))
    expected = oracle.gaussian_em_step(start, x, np.ones(300), np.full(300, -1))
    assert_close(jp.m_step(start, statistics), expected)
    assert_close(statistics.log_likelihood / copies, oracle.log_prob(start, x).sum(), 1e-5)
