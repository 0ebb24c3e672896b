"""Each verb, lowered for GPUs and TPUs with their block sizes. This needs no such device."""

import re

import jax
import numpy as np
import pytest

import jaxprob as jp
from jaxprob.numerics.execution.blocks import block_size
from jaxprob.numerics.execution.platform import tracing_for
from jaxprob.runtime.executables import measure
from jaxprob.runtime.programs import program
from tests.kinds import EM_KINDS, kind_of, kinds
from tests.support import KEY, normal


@pytest.fixture(autouse=True)
def _accelerator_blocks():
    with tracing_for("gpu"):
        yield


def assert_portable(function, *arguments):
    """`jax.export` itself refuses host callbacks, and operations that a platform lacks."""
    program = jax.export.export(jax.jit(function), platforms=("cuda", "tpu"))(*arguments)
    text = program.mlir_module()
    assert not re.search("custom_call @(lapack|.*callback)", text)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert products
    assert all("[HIGHEST, HIGHEST]" in line for line in products)


def enlarged(tree):
    """Shapes with enough rows for the expanded forms and for several blocks."""
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((2**21 + 1, *a.shape[1:]), "f"), tree)


@kinds()
def test_the_verbs_of_every_model(name):
    kind = kind_of(name)

    def verbs(x, weights, labels):
        model = kind.fit(x=x, weights=weights, labels=labels, restarts=2).model
        found = [
            jp.log_prob(model, x),
            jp.sample(KEY, model, 9, length=4 if name == "chains" else None),
        ]
        found.append(jp.fit_gradient(KEY, model, x))
        if name in EM_KINDS:
            found += [jp.posterior(model, x), jp.predict(model, x), jp.icl(model, x)]
            found += [jp.impute(model, x), jp.impute(model, x, key=KEY)]
            found.append(jp.m_step(model, jp.e_step(model, x)))
        if name in ("gaussians", "kde"):
            found.append(jp.covariance(jp.condition(model, [0], x[0, :1])))
        if name == "ica":
            found += [jp.reconstruct(model, jp.transform(model, x)), jp.remove_sources(model, x, 0)]
            found.append(jp.source_stability(KEY, kind.family, x, model))
        return found

    assert_portable(verbs, *enlarged((kind.x, kind.weights, kind.labels)))


@pytest.mark.exhaustive
def test_wide_rows_and_the_other_verbs():
    def verbs(x):
        factors = jp.rotate(jp.fit(KEY, jp.factor_analyzer(2), x).model)
        return [
            jp.transform(factors, x),
            jp.fit(KEY, jp.ppca(2), x),
            jp.fit(KEY, jp.ica(method="kurtosis"), x),
            jp.leave_one_out(jp.fit(KEY, jp.kde("loo"), x).model),
            jp.kmeans(KEY, x, 3),
            jp.bootstrap(KEY, jp.mixture(jp.gaussian(), 2), x),
            jax.grad(lambda x: jp.em(factors, x).log_likelihood)(x),
            jp.causal_order(KEY, x, bootstrap=2),
            jp.match_sources(x, x),
            jp.negentropy(x),
        ]

    assert_portable(verbs, enlarged(normal(1, 20)))


def test_chains_and_monte_carlo():
    def verbs(transition):
        chain, carlo = jp.MarkovChain(transition[0], transition), jp.montecarlo
        return [
            jp.markov.marginals(chain, 500, {3: 1}),
            jp.markov.marginals(chain, 500),
            jp.markov.distribution_at(chain, 10**6),
            jp.markov.most_likely_path(chain, 9, {3: 1}),
            jp.markov.sample_given(KEY, chain, 5, 9, {3: 1}),
            jp.markov.stationary(chain),
            jp.markov.absorption(chain),
            jp.markov.classes(chain),
            jp.markov.hitting_time_distribution(chain, 9, [2]),
            carlo.discrete(KEY, transition[0], 99),
            carlo.inverse_transform(KEY, jax.numpy.log, 99),
            carlo.estimate(KEY, jax.numpy.square, jax.random.normal, 10**7).value,
        ]

    assert_portable(verbs, np.full((40, 40), 1 / 40, np.float32))


def test_blocks_follow_the_device_of_the_data():
    @program
    def rows_to_a_block(x):
        return block_size(1)

    x = np.zeros(1, np.float32)
    assert rows_to_a_block(x) > rows_to_a_block(jax.device_put(x, jax.devices("cpu")[0]))


@pytest.mark.exhaustive
def test_a_bootstrap_plans_for_the_cost_of_its_model():
    def resampled(x):
        return jp.bootstrap(KEY, jp.mixture(jp.gaussian(), 16), x).resamples.log_likelihood

    assert measure(jax.make_jaxpr(resampled)(normal(4000, 40)).jaxpr)[1] <= 2**27
