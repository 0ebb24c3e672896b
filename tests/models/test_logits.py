"""Models that are given by logits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import jaxprob as jp
from tests.support import KEY, assert_close, normal

LOGITS = st.lists(st.sampled_from([-100.0, -18.0, -0.5, 0.0, 2.0, 100.0]), min_size=3, max_size=3)
RATES = np.float32([[1], [5], [150]])


@jax.jit
@jax.value_and_grad
def flags(logits, x):
    return jp.log_prob(jp.Bernoulli(logits=logits), x[None])[0]


@jax.jit
@jax.value_and_grad
def level(logits, x):
    return jp.log_prob(jp.Categorical(logits=logits[None]), x[None, None])[0]


@jax.jit
@jax.value_and_grad
def mixed(logits, x):
    return jp.log_prob(jp.Mixture(logits=logits, components=jp.Poisson(RATES)), x[None])[0]


@given(LOGITS, st.integers(0, 2))
def test_values_and_gradients_are_exact_at_any_logit(logits, chosen):
    logits, x = np.array(logits), np.arange(3) == chosen
    expected = special.log_expit(np.where(x, logits, -logits)).sum(), x - special.expit(logits)
    assert_close(flags(logits, x), expected, 1e-6)
    logs = special.log_softmax(logits)
    assert_close(level(logits, np.int32(chosen)), (logs[chosen], x - np.exp(logs)), 1e-6)
    count, rates = RATES[chosen, 0], np.float64(RATES[:, 0])
    joint = logs + count * np.log(rates) - rates - special.gammaln(count + 1.0)
    expected = special.logsumexp(joint), special.softmax(joint) - np.exp(logs)
    assert_close(mixed(logits, count), expected, 2e-5)


def test_a_batch_from_a_network_is_read_and_scored_and_its_nan_shows():
    logits, x = 30 * normal(5, 3), normal(5, 1, 3, seed=1) > 0
    logits[4, 0] = np.nan
    models = jp.Bernoulli(logits=logits)
    assert_close(models.probs[:4], special.expit(logits[:4]))
    scores = jax.vmap(jp.log_prob)(models, x)[:, 0]
    assert_close(scores[:4], special.log_expit(np.where(x[:, 0], logits, -logits)).sum(1)[:4])
    assert np.isnan(scores[4])


@pytest.mark.exhaustive
def test_every_verb_agrees_with_the_probabilities(tmp_path):
    logits = {"flags": normal(2, 4), "kind": normal(2, 2, 3, seed=1)}
    parts = {
        "flags": jp.Bernoulli(logits=logits["flags"], pseudocount=1),
        "kind": jp.Categorical(logits=logits["kind"], levels=(2, 3)),
    }
    model = jp.Mixture(logits=[1.0, 2.0], components=jp.Product(parts))
    plain = {
        "flags": jp.Bernoulli(parts["flags"].probs, 1),
        "kind": jp.Categorical(parts["kind"].probs, (2, 3)),
    }
    plain = jp.Mixture(model.weights, jp.Product(plain))
    x = jp.sample(KEY, plain, 2000)
    jp.save(tmp_path / "model.npz", model)
    model = jp.load(tmp_path / "model.npz")
    assert "logits" in repr(model)
    for verb in (
        lambda each: jp.sample(KEY, each, 50),
        lambda each: (jp.posterior(each, x), jp.mean(each), jp.parameter_count(each)),
        lambda each: jp.mean(jp.marginal(each, {"kind": [0], "flags": [1, 2]})),
        lambda each: jp.condition(each, {"flags": [0]}, {"flags": [1]}).weights,
        lambda each: jp.em(each, x, max_steps=5, tol=0).model.weights,
        lambda each: jp.em(each, x).log_likelihood,
    ):
        assert_close(verb(model), verb(plain))
    assert "probability" in str(jp.summary(model, x))


def test_a_large_table_is_scored_exactly_too():
    x = normal(2**15, 8) > 0
    scores = jp.log_prob(jp.Bernoulli(logits=jnp.full(8, 100.0)), x)
    assert_close(scores, -100.0 * (~x).sum(1), 1e-6)


def test_bad_logits_are_refused():
    with pytest.raises(TypeError, match="probs or logits, not both"):
        jp.Bernoulli([0.5], logits=[0.0])
    with pytest.raises(TypeError, match="needs the argument weights, or logits"):
        jp.Mixture(components=jp.Poisson(RATES))
    with pytest.raises(TypeError, match="needs the argument components"):
        jp.Mixture(logits=[0.0])
    with pytest.raises(ValueError, match=r"logits must be a number.*at \(0, 1\)"):
        jp.log_prob(jp.Categorical(logits=[[0.0, np.nan]]), [0])
    assert jp.log_prob(jp.Categorical(logits=[[0.0, -np.inf]]), [0]) == 0
