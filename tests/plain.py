"""Every verb on one kind of model, compiled as a user's is: `python -m tests.plain KIND`.

It prints nothing, and fails if a result is wrong. No setting of `conftest.py` reaches it.
"""

import sys
import warnings

import jax
import numpy as np

import jaxprob as jp
from tests import cases
from tests.kinds import KINDS
from tests.support import KEY, assert_close, with_missing

ROWS = 200


def one_series(rng, group):
    path = (rng.random(107) < 0.1).cumsum() % 3
    return 1.0 * rng.poisson(np.array([4, 15, 40])[path])[None, :, None]


def several_series(rng, group):
    path = (rng.random((4, 30)) < 0.15).cumsum(1) % 2
    rows = {"size": cases.reals(rng, path.ravel()), "kind": cases.levels(rng, path.ravel())}
    return jax.tree.map(lambda part: part.reshape(4, 30, 3), rows)


def lines(rng, group):
    return (COVARIATES[:, 0] - 2020) * (2 * group - 1) + rng.standard_normal(ROWS)


def waits(rng, group):
    return rng.gamma(np.array([2, 40])[group])


COVARIATES = np.random.default_rng(1).uniform(2010, 2030, (ROWS, 1))
PLAIN = {
    "series": (jp.hmm(jp.poisson(), 3), one_series),
    "sequences": (
        jp.hmm(
            jp.product(size=jp.gaussian(), kind=jp.categorical([3, 2, 4], 0.5)), 2, 0, "stationary"
        ),
        several_series,
    ),
    "experts": (jp.mixture(jp.regression(), 2, gating=True), lines),
    "univariate": (jp.mixture(jp.gamma(), 2, noise=True), waits),
    **{name: KINDS[name] for name in ("gaussians", "table", "latent", "chains", "ica", "kde")},
}


def run_verbs(name):
    (family, make), rng = PLAIN[name], np.random.default_rng(0)
    x, is_em = make(rng, rng.integers(2, size=ROWS)), name not in ("ica", "kde")
    x = with_missing(x, 0.05) if is_em else x
    known = {"covariates": COVARIATES} if name == "experts" else {}
    fit = jp.fit(KEY, family, x, **known)
    model, total = fit.model, float(fit.log_likelihood)

    scores = jp.log_prob(model, x, **known)
    assert_close(scores.sum(), total)
    assert_close(jax.jit(jp.log_prob)(model, x, **known), scores)
    found = jp.summary(fit, x, **known)
    assert_close(found.statistics["log_likelihood"], total)
    errors = np.array([record["standard_error"] for record in found.parameters])
    assert name == "kde" or (errors > 0).mean() > 0.5
    is_sequence = name in ("series", "sequences", "chains")
    draws = jp.sample(KEY, model, ROWS, length=4 if is_sequence else None, **known)
    assert all(np.isfinite(part).all() for part in jax.tree.leaves(draws))
    climbed = jp.fit_gradient(KEY, model, x, steps=5, **known)
    assert np.isfinite(climbed.log_likelihood)
    spread = jp.bootstrap(KEY, fit if is_em else family, x, 8, **known).resamples.log_likelihood
    assert 0 < np.std(spread) < abs(total)

    if name == "ica":
        assert_close(jp.reconstruct(model, jp.transform(model, x)), x, 1e-3)
    if not is_em:
        return
    assert_close(np.sum(jp.posterior(model, x, **known), -1).min(), 1.0)
    assert np.min(jp.predict(model, x, **known)) == 0
    for key in None, KEY:
        filled = jp.impute(model, x, key=key, **known)
        assert all(np.isfinite(part).all() for part in jax.tree.leaves(filled))
    following = jp.m_step(model, jp.e_step(model, x, **known))
    assert_close(jp.log_prob(following, x, **known).sum(), total, 1e-3)
    if name in ("series", "sequences"):
        assert_close(jp.markov.filter(model, x)[:, -1], jp.posterior(model, x)[:, -1])
        assert_close(jp.markov.forecast(model, x, 2).sum(-1).min(), 1.0)
        assert jp.markov.sample_paths(KEY, model, x).min() == 0
    elif name != "chains":
        assert all(np.isfinite(part).all() for part in jax.tree.leaves(jp.mean(model, **known)))
    if name == "gaussians":
        assert_close(jp.mean(jp.marginal(model, [1])), jp.mean(model)[1:2])
        assert np.linalg.eigvalsh(jp.covariance(jp.condition(model, [0], [1.0]))).min() > 0


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_verbs(sys.argv[1])
