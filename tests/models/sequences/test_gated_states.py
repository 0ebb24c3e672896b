"""The recursions on plain arrays, transitions with covariates, and residuals."""

import itertools

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import jaxprob as jp
from jaxprob.numerics.execution.platform import tracing_for
from tests.support import KEY, assert_close, grouped, read_csv

RNG = np.random.default_rng(0)
MOVES = 1 - np.eye(3)
GATED = jp.GatedHMM(
    [0.2, 0.5, 0.3],
    MOVES * RNG.normal(-2, 0.5, (3, 3)),
    MOVES * RNG.normal(size=(2, 3, 3)),
    jp.Gaussian([[0.0], [2.5], [5.0]], np.ones((3, 1))),
)


def by_enumeration(initial, moves, scores):
    """The log-likelihood, the posterior and the best path."""
    length, k = scores.shape
    paths, moves = (
        np.array(list(itertools.product(range(k), repeat=length))),
        moves + 0 * scores[1:, None, :1],
    )
    with np.errstate(divide="ignore"):
        steps = np.log(moves[range(length - 1), paths[:, :-1], paths[:, 1:]])
        joint = np.log(initial[paths[:, 0]]) + steps.sum(1) + scores[range(length), paths].sum(1)
    posterior = np.einsum("p,ptk->tk", special.softmax(joint), np.eye(k)[paths])
    return special.logsumexp(joint), posterior, paths[joint.argmax()]


def by_recursion(initial, moves, scores):
    forward, backward, best = scores.copy(), np.zeros_like(scores), np.log(initial) + scores[0]
    forward[0], logs = best, np.log(moves)
    for t in range(1, len(scores)):
        forward[t] += np.logaddexp.reduce(forward[t - 1][:, None] + logs[t - 1])
        backward[-t - 1] = np.logaddexp.reduce(logs[-t] + scores[-t] + backward[-t], axis=1)
        best = (best[:, None] + logs[t - 1]).max(0) + scores[t]
    return special.logsumexp(forward[-1]), special.softmax(forward + backward, 1), best.max()


def arrays_of(model, x, covariates):
    odds = model.intercept + np.einsum("tp,pij->tij", covariates[1:], model.coefficients)
    scores = np.nan_to_num(stats.norm.logpdf(x, model.emissions.mean.T))
    return np.float64(model.initial), special.softmax(odds, 2), scores


@jax.jit
def with_gradients(*arrays):
    def total(*arrays):
        found = jp.markov.forward_backward(*arrays)
        return found.log_likelihood, found.smoothed

    return jax.value_and_grad(total, (0, 1, 2), has_aux=True)(*arrays), jp.markov.viterbi(*arrays)


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.booleans(), st.sampled_from([1, 300]))
def test_the_recursions_equal_enumeration_with_zeros_and_far_likelihoods(seed, varies, spread):
    rng = np.random.default_rng(seed)
    moves = rng.random((4, 3, 3)[not varies :]) * np.triu(np.ones((3, 3)))
    arrays = np.array([0.4, 0.6, 0]), moves, spread * rng.normal(size=(5, 3))
    (found, gradients), path = with_gradients(*arrays)
    expected = by_enumeration(*arrays)
    assert_close((*found, path), expected, 2e-4)
    assert_close(gradients[2], expected[1], 2e-4)
    assert all(np.isfinite(each).all() for each in gradients)


@grouped(("cpu", "gpu"), ())
def test_a_long_gated_sequence_in_pieces_is_as_one_in_turn(name):
    covariates = RNG.normal(size=(1, 16001, 2))
    x = np.float64(jp.sample(KEY, GATED, 1, covariates=covariates))
    initial, moves, scores = arrays = arrays_of(GATED, x[0], covariates[0])
    total, posterior, best = by_recursion(*arrays)
    with tracing_for(name):
        (found, gradients), path = with_gradients(*arrays)
        assert_close((*found, gradients[2]), (total, posterior, posterior))
        assert_close(jp.posterior(GATED, x, covariates=covariates)[0], posterior)
        paths = np.asarray(path), np.asarray(jp.predict(GATED, x, covariates=covariates)[0])
        fit = jp.em(GATED, x, covariates=covariates)
    for path in paths:
        steps = np.log(moves[range(16000), path[:-1], path[1:]]).sum()
        assert_close(
            np.log(initial[path[0]]) + steps + scores[range(16001), path].sum(), best, 1e-6
        )
    assert 0 < fit.log_likelihood - total < 30
    assert_close(fit.model.coefficients, GATED.coefficients, 0.2)


def test_bad_arrays_are_named_and_an_impossible_sequence_shows():
    with pytest.raises(ValueError, match=r"\(2, 2\) or \(3, 2, 2\), not"):
        jp.markov.viterbi([1, 0], np.ones((4, 2, 2)), np.zeros((4, 2)))
    with pytest.raises(ValueError, match="transition must be a probability"):
        jp.markov.forward_backward([1, 0], np.log([[0.5, 0.5]] * 2), np.zeros((4, 2)))
    arrays = [1, 0], np.eye(2), [[0, 0], [-np.inf, 0]]
    assert jp.markov.forward_backward(*arrays).log_likelihood == -np.inf
    assert jp.markov.viterbi(*arrays).tolist() == [-1, -1]


def test_gated_verbs_equal_enumeration_on_ragged_sequences_with_gaps():
    xs, known = (
        [RNG.normal(2, 2, (n, 1)) for n in (5, 3)],
        [RNG.normal(size=(n, 2)) for n in (5, 3)],
    )
    xs[0][2], known[0][2] = np.nan, known[0][1]
    expected = [by_enumeration(*arrays_of(GATED, *pair)) for pair in zip(xs, known, strict=True)]
    future = [np.vstack([each, [[1, -1]]]) for each in known]
    known[0][2] = np.nan
    for place, verb in enumerate([jp.log_prob, jp.posterior, jp.predict]):
        assert_close(list(verb(GATED, xs, covariates=known)), [each[place] for each in expected])
    move = special.softmax(GATED.intercept + GATED.coefficients[0] - GATED.coefficients[1], 1)
    ahead = np.array([[posterior[-1] @ move] for _, posterior, _ in expected])
    assert_close(jp.markov.forecast(GATED, xs, 1, covariates=future), ahead)
    shares = jp.markov.stationary(GATED, covariates=[1, -1])
    assert_close(shares @ move, shares)
    with pytest.raises(ValueError, match="to come too"):
        jp.markov.forecast(GATED, xs, 1, covariates=known)


@pytest.mark.exhaustive
def test_the_bill_rate_switches_as_statsmodels_has_it():
    table = sm.datasets.macrodata.load_pandas().data
    y, known = table.tbilrate.values, table[["infl", "unemp"]].values
    fit = jp.fit(KEY, jp.hmm(jp.gaussian(), 2, gating=True), y, covariates=known)
    model, design = jax.tree.map(np.float64, fit.model), sm.add_constant(known)
    peer = sm.tsa.MarkovRegression(y, 2, exog_tvtp=design, switching_variance=True)
    table = np.concatenate([model.intercept[None], model.coefficients])
    odds = np.column_stack([-table[:, 0, 1], table[:, 1, 0]]).ravel()
    ours = np.concatenate([odds, model.emissions.mean.ravel(), model.emissions.covariance.ravel()])
    # It takes the first state as two moves on from the one that it is told.
    first = np.linalg.matrix_power(peer.regime_transition_matrix(ours)[..., 0], 2)
    peer.initialize_known(np.array([0.9, 0.1]))
    same = jp.GatedHMM(first @ [0.9, 0.1], model.intercept, model.coefficients, model.emissions)
    assert abs(jp.log_prob(same, y, covariates=known)[0] - peer.loglike(ours)) < 5e-3
    expected = peer.smooth(ours).smoothed_marginal_probabilities
    assert_close(jp.posterior(same, y, covariates=known), expected, 2e-3)
    assert peer.fit(ours, em_iter=0).llf < fit.log_likelihood + 0.5
    errors = jp.standard_errors(fit.model, y, covariates=known, of=lambda model: model.coefficients)
    assert ((errors > 0) == ~np.eye(2, dtype=bool)[None]).all()
    assert "0 to 1" in str(jp.summary(fit, y, covariates=known))
    assert len(jp.plot.stationary(fit.model, known, 1).lines) == 2


EMISSIONS = {
    "gaussian": jp.Gaussian([[0.0, 1], [2, -1]], [[[1, 0.5], [0.5, 1]]] * 2),
    "poisson": jp.Poisson([[0.5], [6.0]]),
    "student_t": jp.StudentT([[0.0], [3.0]], [1.0, 2.0], [3.0, 8.0]),
    "multinomial": jp.Multinomial([[0.2, 0.8], [0.6, 0.4]]),
    "switching": jp.Autoregression([[0.0], [2.0]], [[[[0.8]]], [[[-0.3]]]], [[[1.0]], [[0.2]]]),
    "regression": jp.Regression(
        [[0.0], [2.0]], [[[0.5]], [[-0.3]]], None, "negative_binomial", [[0.5], [0.1]]
    ),
    "movement": jp.Product(
        {
            "step": jp.ZeroInflated(
                [[0.4], [0.05]],
                jp.Univariate({"shape": [[1.0], [4]], "scale": [[1.0], [2]]}, jp.gamma()),
            ),
            "turn": jp.Univariate(
                {"location": [[3.0], [0]], "concentration": [[1.0], [9]]}, jp.von_mises()
            ),
            "dive": jp.Categorical([[[0.7, 0.2, 0.1]], [[0.1, 0.3, 0.6]]]),
        }
    ),
}


@grouped(EMISSIONS, ("poisson",))
def test_residuals_are_independent_normals_under_the_true_model(name):
    moves, covariates = 1 - np.eye(2), np.random.default_rng(1).normal(size=(8, 500, 1))
    model = jp.GatedHMM([0.5, 0.5], -2 * moves, [moves], EMISSIONS[name])
    x = jp.sample(KEY, model, 8, covariates=covariates, total=5)
    found = jp.markov.residuals(model, x, key=jax.random.key(1), covariates=covariates)
    for column in np.moveaxis(np.concatenate(jax.tree.leaves(found), 2)[:, 1:], 2, 0):
        assert stats.kstest(column.ravel(), "norm").pvalue > 1e-3
        assert abs((column[:, 1:] * column[:, :-1]).mean()) < 0.05


def test_mid_points_and_far_values_are_exact():
    model, x = jp.HMM([1.0], [[1.0]], jp.Poisson([[3.0]])), np.array([0, 3, 9, 25])
    expected = stats.norm.isf(stats.poisson.sf(x, 3) + stats.poisson.pmf(x, 3) / 2)
    assert_close(jp.markov.residuals(model, x), expected)
    assert len(jp.plot.residuals(model, x)) == 2
    model, x = jp.HMM([1.0], [[1.0]], jp.Gaussian([[0.0]], [1.0])), np.array([-40, -8, 11, 300.0])
    assert_close(jp.markov.residuals(model, x), x)


@pytest.mark.exhaustive
def test_lagged_covariates_give_the_gated_optimum_of_depmixs4():
    series = [own for _, own in read_csv("speed").groupby("series")]
    x = {
        "time": [own.rt.values for own in series],
        "correct": [1.0 * (own["corr"] == "cor").values for own in series],
    }
    payoffs = [own.Pacc.values for own in series]
    family = jp.hmm(
        jp.product(time=jp.gaussian(), correct=jp.bernoulli()), 2, initial="free", gating=True
    )
    fit = jp.fit(KEY, family, x, covariates=[np.concatenate([c[:1], c[:-1]]) for c in payoffs])
    assert abs(fit.log_likelihood + 248.97) < 0.01
