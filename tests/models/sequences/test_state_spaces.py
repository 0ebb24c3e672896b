"""State-space models as trackers and forecasters use them: vague starts, trends and inputs."""

import dataclasses
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import jaxprob as jp
from tests import oracle
from tests.support import KEY, assert_close

MACRO = sm.datasets.macrodata.load_pandas().data
VELOCITY = np.array([[1.0, 1.0], [0.0, 1.0]])
JOLT = np.outer([0.5, 1.0], [0.5, 1.0])  # A random acceleration, whose covariance has rank one.
DRIVEN = jp.StateSpace(
    [1.0, -1.0],
    [[2.0, 0.3], [0.3, 1.0]],
    [[0.9, 0.2], [-0.3, 0.6]],
    [[0.5, 0.1], [0.1, 0.8]],
    [[1.0, 0.0], [0.5, -1.0], [2.0, 0.7]],
    [10.0, -5.0, 0.0],
    [[0.6, 0.2, 0.0], [0.2, 0.9, -0.3], [0.0, -0.3, 1.1]],
    state_offset=[0.3, -0.2],
    state_coefficients=[[1.0, 0.5], [0.0, -2.0]],
    coefficients=[[0.5, 0.0, 1.0], [0.0, -1.0, 0.3]],
)


def tracker(first=1.0, steps=1e-4 * JOLT, noise=0.01):
    arrays = VELOCITY, steps, [[1.0, 0.0]], [0.0], [[noise]]
    return jp.StateSpace(np.zeros(2), first * np.eye(2), *arrays)


def exact_smoother(model, x):
    """The likelihood and the states' moments, by conditioning the joint Gaussian in fractions.

    Float64 would itself lose the answer beside a first variance of 1e12 times the noise.
    """
    exact = np.vectorize(lambda value: Fraction(float(value)), [object])
    model, length = jax.tree.map(exact, vars(model) | {"initial_rule": None}), len(x)
    m, steps = len(model["transition"]), [model["transition_covariance"]] * (length - 1)
    effects = np.zeros((length, m, length, m), object)
    sources = np.zeros_like(effects)
    for start, covariance in enumerate([model["initial_covariance"], *steps]):
        sources[start, :, start] = covariance
        for end in range(start, length):
            effects[end, :, start] = np.linalg.matrix_power(model["transition"], end - start)
    effects, sources = (array.reshape(length * m, -1) for array in (effects, sources))
    covariance, mean = effects @ sources @ effects.T, effects[:, :m] @ model["initial_mean"]
    total = 0.0
    for position, value in enumerate(exact(x)):
        row = np.zeros(length * m, object)
        row[position * m : (position + 1) * m] = model["loadings"][0]
        crossed, error = covariance @ row, value - row @ mean
        variance = row @ crossed + model["noise"][0, 0]
        total += stats.norm.logpdf(float(error), scale=float(variance) ** 0.5)
        mean = mean + crossed * (error / variance)
        covariance = covariance - np.outer(crossed, crossed) / variance
    return total, *(array.astype(float).reshape(-1, m) for array in (mean, np.diag(covariance)))


def assert_exact(model, x):
    total, mean, variance = exact_smoother(model, x)
    found = jp.markov.smooth(model, x)
    assert abs(jp.log_prob(model, x)[0] - total) < 2e-3
    assert (abs(found.mean - mean) <= 0.02 * variance**0.5 + 1e-5).all()
    np.testing.assert_allclose(np.diagonal(found.covariance, 0, 1, 2), variance, 0.02, 1e-8)


class TestFloat32:
    X = (0.5 * np.arange(10) + 0.1 * np.random.default_rng(0).normal(size=10)).astype(np.float32)

    @pytest.mark.parametrize("times_the_noise", [0, 1e-4, 1, 1e4, 1e8, 1e10, 1e12])
    def test_any_first_variance_gives_the_joint_gaussian(self, times_the_noise):
        assert_exact(tracker(0.01 * times_the_noise), self.X * (times_the_noise > 1))
        assert_exact(tracker(0.01 * times_the_noise, 0.1 * np.eye(2)), self.X)

    @pytest.mark.parametrize(
        ("steps", "noise"), [(JOLT, 0.01), (np.diag([0, 0.1]), 0.01), (0 * JOLT, 0.01), (JOLT, 0)]
    )
    def test_singular_noise_is_taken(self, steps, noise):
        assert_exact(tracker(1.0, steps, noise), self.X)

    def test_a_model_with_no_density_is_refused(self):
        for model in tracker(1.0, 0 * JOLT, 0), tracker(0.0, JOLT, 0):
            with pytest.raises(ValueError, match="no density"):
                jp.log_prob(model, self.X)
        with pytest.raises(ValueError, match="positive semidefinite"):
            jp.log_prob(tracker(steps=np.array([[1.0, 2.0], [2.0, 1.0]])), self.X)

    def test_a_chain_with_a_vague_start_is_smoothed(self):
        chain = jp.GaussianChain(
            np.zeros(2), 1e8 * np.eye(2), VELOCITY, np.zeros(2), 0.01 * np.eye(2)
        )
        found = jp.markov.marginals(chain, 10, np.column_stack([self.X, np.full(10, np.nan)]))
        _, mean, variance = exact_smoother(tracker(1e8, 0.01 * np.eye(2), 0), self.X)
        assert_close(
            (found.mean[:, 1], found.covariance[:, 1, 1]), (mean[:, 1], variance[:, 1]), 1e-3
        )

    def test_a_wide_batch_gives_what_one_sequence_does(self):
        """At this size JAX 0.10.2 miscompiles a chain of ordinary sums of products."""
        x = np.tile(np.where(np.arange(10) == 3, np.nan, self.X), (4096, 1))[..., None]

        def score(model, x):
            return jp.log_prob(model, x).mean()

        model = jax.tree.map(jnp.asarray, tracker(steps=0.1 * np.eye(2)))
        wanted = jax.value_and_grad(score)(model, x[:1])
        batch = jax.tree.map(lambda array: array[None], model)
        found = jax.jit(jax.vmap(jax.value_and_grad(score), (0, None)))(batch, x)
        assert_close(jax.tree.map(lambda array: array[0], found), wanted, 2e-3)


def least_squares_score(x, order):
    """What a least-squares autoregression gives the positions after its first `order`."""
    return sm.tsa.AutoReg(x, order).fit().llf


def score_after(model, x, given):
    """The log-likelihood of the later positions, given the first few."""
    opening = np.where(np.arange(len(x)) < given, x, np.nan)
    return -np.diff(jp.log_prob(model, np.stack([x, opening])[..., None]))[0]


class TestTrends:
    """The default fit. Most series have one of two lengths, so that they share programs."""

    def test_a_drift_is_found(self):
        x = (1 + np.random.default_rng(0).normal(size=203)).cumsum()
        fit = jp.fit(KEY, jp.state_space(1), x)
        assert fit.converged and fit.log_likelihood >= -283.7
        assert abs(jp.markov.forecast(fit.model, x, 20).observed.mean[-1, 0] - x[-1] - 20) < 4
        assert jp.fit(KEY, jp.state_space(1), MACRO["pop"]).log_likelihood >= 142.2

    @pytest.mark.parametrize("states", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
    def test_no_series_scores_below_least_squares(self, states):
        for name in MACRO.columns[2:]:
            x = MACRO[name].to_numpy()
            model = jp.fit(KEY, jp.state_space(states), x).model
            assert score_after(model, x, states) > least_squares_score(x, states) - 0.1, name

    def test_a_line_and_a_wandering_slope_keep_their_noise(self):
        for seed in range(3):
            rng = np.random.default_rng(seed)
            line = 50 + np.arange(100) + rng.normal(size=100)
            model = jp.fit(KEY, jp.state_space(2), line).model
            assert 0.6 < model.noise[0, 0] < 1.4
            assert abs(jp.markov.forecast(model, line, 20).observed.mean[-1, 0] - 169) < 1.5
            slope = (0.1 * rng.normal(size=100)).cumsum().cumsum() + 2 * rng.normal(size=100)
            assert 2.5 < jp.fit(KEY, jp.state_space(2), slope).model.noise[0, 0] < 5.5

    @pytest.mark.exhaustive
    def test_tracks_reach_the_optimum_from_the_truth(self):
        moves, steps = (
            np.kron(np.eye(2), VELOCITY),
            np.kron(np.eye(2), 0.1 * JOLT + 0.01 * np.eye(2)),
        )
        truth = jp.StateSpace(
            np.zeros(4), np.eye(4), moves, steps, np.eye(4)[::2], [0, 0], np.eye(2)
        )
        for seed in range(3):
            x = jp.sample(jax.random.key(seed), truth, 20, length=100)
            wanted = jp.em(truth, x).log_likelihood
            assert jp.fit(KEY, jp.state_space(4), x).log_likelihood > wanted - 1

    @pytest.mark.exhaustive
    def test_co2_is_forecast_as_well_as_by_a_structural_model(self):
        x = sm.datasets.co2.load_pandas().data["co2"].resample("MS").mean().to_numpy()
        seasons = [{"period": 12, "harmonics": 2}]
        peer = sm.tsa.UnobservedComponents(x[:-60], "lltrend", freq_seasonal=seasons)
        peer, model = peer.fit(disp=False), jp.fit(KEY, jp.state_space(6), x[:-60]).model
        # Both forecast a year ahead, from each month of the five years that neither has seen.
        origins = range(len(x) - 60, len(x) - 11)
        own = jp.markov.forecast(model, [x[:origin] for origin in origins], 12)
        forecasts = (
            [each.observed.mean[:, 0] for each in own],
            [peer.apply(x[:origin]).forecast(12) for origin in origins],
        )
        futures = np.array([x[origin : origin + 12] for origin in origins])
        errors = [np.mean((np.array(each) - futures) ** 2) ** 0.5 for each in forecasts]
        assert errors[0] < 1.1 * errors[1]

    def test_two_sharp_sensors_on_a_wide_walk(self):
        truth = jp.StateSpace(
            [0.0], [[1e4]], [[1.0]], [[1e4]], [[1.0], [1.0]], [0, 0], 0.01 * np.eye(2)
        )
        x = jp.sample(KEY, truth, 1, length=203)
        fit = jp.fit(KEY, jp.state_space(1, initial="free"), x)
        assert fit.log_likelihood >= jp.log_prob(truth, x)[0]

    @pytest.mark.exhaustive
    def test_a_batch_of_default_fits_under_jit(self):
        x = MACRO[["realgdp", "pop", "infl"]].to_numpy().T
        batch = jax.jit(jax.vmap(lambda x: jp.fit(KEY, jp.state_space(1), x).log_likelihood))(x)
        alone = [jp.fit(KEY, jp.state_space(1), series).log_likelihood for series in x]
        np.testing.assert_allclose(batch, alone, atol=0.2)

    @pytest.mark.exhaustive
    def test_a_long_series_is_raced_on_excerpts(self):
        rng = np.random.default_rng(0)
        x = (0.02 + rng.normal(size=70_000)).cumsum() + 2 * rng.normal(size=70_000)
        truth = jp.StateSpace(
            [0.0], [[1e4]], [[1.0]], [[1.0]], [[1.0]], [0.0], [[4.0]], state_offset=[0.02]
        )
        assert jp.fit(KEY, jp.state_space(1), x).log_likelihood > jp.log_prob(truth, x)[0] - 1


class TestKnownStructure:
    def test_the_local_level_of_the_nile(self):
        """The two variances are the textbook values for this series."""
        nile = sm.datasets.nile.load_pandas().data["volume"]
        start = jp.StateSpace([0.0], [[1e10]], [[1.0]], [[1e4]], [[1.0]], [0.0], [[1e4]])
        known = ["initial_mean", "initial_covariance", "transition", "loadings", "mean"]
        model = jp.em(start, nile, fixed=known).model
        np.testing.assert_allclose(model.noise, 15_099, 0.01)
        np.testing.assert_allclose(model.transition_covariance, 1_469, 0.03)

    @pytest.mark.exhaustive
    def test_a_tracker_learns_its_noise(self):
        x = jp.sample(KEY, tracker(1.0, 0.04 * JOLT, 4.0), 30, length=200)
        known = ["initial_mean", "initial_covariance", "transition", "loadings", "mean"]
        fit = jp.em(tracker(1.0, JOLT, 1.0), x, fixed=known)
        np.testing.assert_allclose(fit.model.noise, 4, 0.05)
        np.testing.assert_allclose(fit.model.transition_covariance, 0.04 * JOLT, 0.15)


def driven_data(length, seed=0, gaps=0.2):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(length, 2))
    x = np.array(jp.sample(jax.random.key(seed), DRIVEN, 1, covariates=inputs[None])[0], float)
    return np.where(rng.random(x.shape) < gaps, np.nan, x), inputs


def conditioned(x, inputs):
    """The mean and the covariance of all the states of `DRIVEN` and then all of `x`, given `x`."""
    joint = oracle.dense_system(DRIVEN, len(x), inputs)
    row = np.append(np.full(2 * len(x), np.nan), x)
    return oracle.gaussian_conditional(joint.mean, joint.covariance, row)


class TestInputs:
    @settings(max_examples=10, deadline=None, derandomize=True)
    @given(st.integers(0, 1000))
    def test_every_verb_follows_the_joint_gaussian(self, seed):
        x, inputs = driven_data(9, seed)
        x[6:] = np.nan
        mean, covariance = conditioned(x, inputs)
        own = {"covariates": inputs[:6]}
        joint = oracle.dense_system(DRIVEN, 9, inputs)
        wanted = oracle.log_prob(joint, np.append(np.full(18, np.nan), x)[None])
        assert_close(jp.log_prob(DRIVEN, [x[:6]], **own), wanted, 1e-3)
        assert_close(jp.markov.smooth(DRIVEN, [x[:6]], **own)[0].mean.ravel(), mean[:12], 1e-3)
        assert_close(jp.markov.filter(DRIVEN, x[None, :6], **own).mean[0, -1], mean[10:12], 1e-3)
        (filled,) = jp.impute(DRIVEN, [x[:6]], forecast=False, **own)
        assert_close(filled.ravel(), mean[18:36], 1e-3)
        (ahead,) = jp.markov.forecast(DRIVEN, [x[:6]], 3, covariates=[inputs])
        assert_close(ahead.observed.mean.ravel(), mean[36:], 1e-3)
        assert_close(ahead.observed.covariance[-1], covariance[-3:, -3:], 1e-3)

    def test_draws_and_paths_have_the_joint_moments(self):
        x, inputs = driven_data(4)
        many = np.broadcast_to(inputs, (20_000, 4, 2))
        values, states = jp.sample(KEY, DRIVEN, 20_000, covariates=many, return_states=True)
        drawn = np.hstack([np.reshape(each, (20_000, -1)) for each in (states, values)])
        joint = oracle.dense_system(DRIVEN, 4, inputs)
        assert_close((drawn.mean(0), np.cov(drawn.T)), (joint.mean, joint.covariance), 0.15)
        paths = jp.markov.sample_paths(KEY, DRIVEN, np.tile(x, (20_000, 1, 1)), covariates=many)
        paths, (mean, covariance) = np.reshape(paths, (20_000, -1)), conditioned(x, inputs)
        assert_close((paths.mean(0), np.cov(paths.T)), (mean[:8], covariance[:8, :8]), 0.02)

    def test_a_fit_finds_what_the_inputs_do(self):
        """The inputs are in units of their own, and the sequences are frames of two lengths."""
        x, inputs = driven_data(600, gaps=0.05)
        wanted = jp.log_prob(DRIVEN, [x[:250], x[250:]], covariates=[inputs[:250], inputs[250:]])
        frames = [
            pd.DataFrame(2000 + 100 * part, columns=["fuel", "wind"])
            for part in np.split(inputs, [250])
        ]
        fit = jp.fit(KEY, jp.state_space(2, inputs=True), [x[:250], x[250:]], covariates=frames)
        assert fit.log_likelihood > wanted.sum()
        effects = [
            model.state_coefficients @ model.loadings.T + model.coefficients
            for model in (fit.model, jax.tree.map(np.asarray, DRIVEN))
        ]
        np.testing.assert_allclose(100 * effects[0], effects[1], atol=0.25)
        assert "wind" in str(jp.summary(fit.model))

    def test_inputs_that_do_not_match_are_refused(self):
        x, inputs = driven_data(9, gaps=0)
        with pytest.raises(ValueError, match="pass covariates="):
            jp.markov.smooth(DRIVEN, [x])
        with pytest.raises(ValueError, match="8 position"):
            jp.log_prob(DRIVEN, [x], covariates=inputs[:8])
        with pytest.raises(ValueError, match=r"3 position\(s\) to come"):
            jp.markov.forecast(DRIVEN, [x], 3, covariates=inputs)
        with pytest.raises(ValueError, match="missing value in sequence 0, position 4"):
            jp.log_prob(
                DRIVEN, [x], covariates=np.where(np.arange(9)[:, None] == 4, np.nan, inputs)
            )
        with pytest.raises(ValueError, match="inputs=True"):
            jp.fit(KEY, jp.state_space(1), [x], covariates=inputs)

    @pytest.mark.exhaustive
    def test_uneven_lists_streams_and_traces_agree(self):
        parts = [driven_data(length, seed) for seed, length in enumerate([300, *[3] * 40])]
        x, inputs = map(list, zip(*parts, strict=True))
        alone = [jp.markov.smooth(DRIVEN, [a], covariates=b)[0].mean for a, b in parts[:2]]
        assert_close(
            [each.mean for each in jp.markov.smooth(DRIVEN, x, covariates=inputs)[:2]], alone
        )
        few = {"max_steps": 3, "tol": 0, "accelerate": False}
        whole = jp.em(DRIVEN, x, covariates=inputs, **few)
        assert (np.diff(whole.history) > 0).all()
        batches = [jp.Batch(x[part], covariates=inputs[part]) for part in (np.s_[:9], np.s_[9:])]
        assert_close(
            jp.fit_stream(KEY, DRIVEN, lambda: iter(batches), **few).model, whole.model, 2e-3
        )

        def verbs(x, inputs):
            own = {"covariates": inputs[None]}
            return (
                jp.em(DRIVEN, x[None], **own, **few).log_likelihood,
                jp.markov.sample_paths(KEY, DRIVEN, x[None], **own),
                jp.markov.forecast(DRIVEN, x[None, :-2], 2, **own).observed,
                jp.markov.residuals(DRIVEN, x[None], **own),
                jp.sample(KEY, DRIVEN, 1, return_states=True, **own),
            )

        batch = jax.jit(jax.vmap(verbs))(x[0].reshape(3, 100, 3), inputs[0].reshape(3, 100, 2))
        found = jax.tree.map(lambda array: np.nan_to_num(array[0]), batch)
        assert_close(found, jax.tree.map(np.nan_to_num, verbs(x[0][:100], inputs[0][:100])), 2e-3)


def changing_system(length=12, m=2, d=3):
    rng = np.random.default_rng(0)

    def covariances(count, size):
        roots = rng.normal(size=(count, size, size))
        return roots @ roots.mT + 0.1 * np.eye(size)

    x = np.where(rng.random((length, d)) < 0.2, np.nan, rng.normal(size=(length, d)))
    return {
        "initial_mean": rng.normal(size=m),
        "initial_covariance": covariances(1, m)[0],
        "transition": 0.7 * rng.normal(size=(length - 1, m, m)),
        "transition_covariance": covariances(length - 1, m),
        "loadings": rng.normal(size=(length, d, m)),
        "noise": covariances(length, d),
        "x": x,
        "state_offset": rng.normal(size=(length - 1, m)),
        "offset": rng.normal(size=(length, d)),
    }


def by_statsmodels(arrays):
    (length, d), m = arrays["x"].shape, len(arrays["initial_mean"])
    peer = KalmanSmoother(d, m, m)
    peer.bind(arrays["x"].copy())
    names = {
        "transition": "transition",
        "state_cov": "transition_covariance",
        "state_intercept": "state_offset",
        "design": "loadings",
        "obs_cov": "noise",
        "obs_intercept": "offset",
    }
    for theirs, ours in names.items():
        padded = np.concatenate([arrays[ours], arrays[ours][-1:]])[:length]
        peer[theirs] = np.moveaxis(padded, 0, -1).copy()
    peer["selection"] = np.eye(m)
    peer.initialize_known(arrays["initial_mean"], arrays["initial_covariance"])
    found = peer.smooth()
    filtered = found.filtered_state.T, found.filtered_state_cov.T
    return found.llf_obs.sum(), filtered, (found.smoothed_state.T, found.smoothed_state_cov.T)


class TestPlainArrays:
    def test_matrices_that_change_give_what_statsmodels_does(self):
        arrays = changing_system()
        assert_close(jp.markov.kalman_smoother(**arrays), by_statsmodels(arrays), 1e-3)
        pair = jax.tree.map(lambda array: np.stack([array, array]), arrays)
        found = jax.jit(jax.vmap(lambda own: jp.markov.kalman_smoother(**own)))(pair)
        assert_close(jax.tree.map(lambda array: array[1], found), by_statsmodels(arrays), 1e-3)

    def test_gradients_match_differences_of_statsmodels(self):
        arrays, rng = changing_system(), np.random.default_rng(1)

        def figure(total, filtered, smoothed):
            return total + smoothed[0].sum() + smoothed[1].sum() + filtered[0].sum()

        gradients = jax.grad(lambda own: figure(*jp.markov.kalman_smoother(**own)))(arrays)
        for name, array in arrays.items():
            change = rng.normal(size=array.shape)
            change = change + change.mT if name.endswith(("covariance", "noise")) else change
            ends = [
                figure(*by_statsmodels(arrays | {name: array + h * change})) for h in (1e-6, -1e-6)
            ]
            wanted = (ends[0] - ends[1]) / 2e-6
            np.testing.assert_allclose(
                (gradients[name] * change).sum(), wanted, 5e-3, 5e-3, err_msg=name
            )

    @pytest.mark.parametrize(
        ("change", "words"),
        [
            (
                {"transition": np.ones((12, 2, 2))},
                r"transition must have shape \(2, 2\) or \(11, 2, 2\)",
            ),
            ({"noise": -np.ones(3)}, "noise"),
            ({"loadings": np.full((3, 2), np.nan)}, "loadings"),
            ({"noise": np.zeros(3)}, "no density"),
            ({"x": np.ones((2, 12, 3))}, "vmap"),
        ],
    )
    def test_bad_arrays_are_refused(self, change, words):
        with pytest.raises(ValueError, match=words):
            jp.markov.kalman_smoother(**changing_system() | change)


class TestOneRowAtATime:
    def test_a_state_space_follows_its_filter(self):
        x, inputs = driven_data(9)
        x[4] = np.nan
        wanted = jp.markov.filter(DRIVEN, [x], covariates=inputs)[0]
        belief = None
        for position in range(9):
            belief = jp.markov.update(DRIVEN, belief, x[position], covariates=inputs[position])
            assert_close((belief.mean, belief.covariance), [each[position] for each in wanted])

        def step(belief, rows):
            return (jp.markov.update(DRIVEN, belief, rows[0], covariates=rows[1]),) * 2

        first = jp.markov.GaussianMarginals(wanted.mean[0], wanted.covariance[0])
        scanned = jax.vmap(lambda x: jax.lax.scan(step, first, (x, inputs[1:]))[1])(x[None, 1:])
        assert_close(scanned, [each[None, 1:] for each in wanted])

    def test_a_vague_belief_keeps_its_digits(self):
        model, belief = tracker(1e10), None
        for value in TestFloat32.X:
            belief = jp.markov.update(model, belief, value)
        _, mean, variance = exact_smoother(model, TestFloat32.X)
        np.testing.assert_allclose(
            (belief.mean, np.diag(belief.covariance)), (mean[-1], variance[-1]), 0.02
        )

    def test_hidden_markov_models_follow_their_filters(self):
        rng = np.random.default_rng(0)
        parts = {
            "size": jp.Gaussian([[0.0], [2.0]], np.ones((2, 1, 1))),
            "count": jp.Poisson([[1.0], [4.0]]),
        }
        plain = jp.HMM([0.3, 0.7], [[0.9, 0.1], [0.4, 0.6]], jp.Product(parts))
        odds = np.array([[0.0, -1.0], [-2.0, 0.0]])
        gated = jp.GatedHMM(plain.initial, odds, odds[None], plain.emissions)
        x = {"size": rng.normal(size=6), "count": np.array([0, 3, -1, 5, 1, 2])}
        x["size"][[2, 4]] = np.nan
        for model, inputs in (plain, None), (gated, rng.normal(size=(6, 1))):
            wanted, belief = jp.markov.filter(model, x, covariates=inputs), None
            step = jax.jit(
                lambda belief, row, u, model=model: jp.markov.update(
                    model, belief, row, covariates=u
                )
            )
            for position in range(6):
                row, own = jax.tree.map(lambda array, at=position: array[at], (x, inputs))
                assert_close(jp.markov.update(model, belief, row, covariates=own), wanted[position])
                belief = step(belief, row, own)
            assert_close(belief, wanted[-1])

    def test_what_does_not_suit_is_refused(self):
        lagged = jp.HMM([1.0], [[1.0]], jp.Autoregression([[0.0]], [[[[0.5]]]], [[[1.0]]]))
        wide = dataclasses.replace(jp.markov.update(tracker(), None, 0.0), mean=np.zeros(3))
        for error, words, arguments in [
            (ValueError, "earlier rows", (lagged, None, [0.0])),
            (TypeError, "an HMM or a StateSpace", (jp.Poisson([1.0]), None, [0])),
            (TypeError, "belief must be", (tracker(), np.zeros(2), [0.0])),
            (ValueError, "belief.mean must have shape", (tracker(), wide, [0.0])),
            (ValueError, r"shape \(1,\), not \(2,\)", (tracker(), None, [0.0, 1.0])),
            (ValueError, "markov.filter", (tracker(), None, np.zeros((4, 1)))),
        ]:
            with pytest.raises(error, match=words):
                jp.markov.update(*arguments)
