"""Every verb, `grad` and `vmap` on the fit of each kind of model, with no options set.

A product holds the families that have no case of their own, which saves compiling each alone.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxprob as jp
from jaxprob.fitting.fit import rows_for_start
from jaxprob.fitting.loop.passes import statistics_of_stack
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import INCOMPLETE
from tests import cases, kinds
from tests.support import KEY, assert_close, grouped, normal

pytestmark = pytest.mark.filterwarnings(
    "ignore::jaxprob.DegenerateFitWarning", "ignore::jaxprob.ConvergenceWarning"
)
ROWS = 120
GROUP = np.arange(ROWS) % 2
COVARIATES = normal(ROWS, 1, seed=5) + np.float32(GROUP[:, None])


@jp.pytree
class Waits(jp.Model):
    """A user's model, whose fields have names that the package's own models use too."""

    weights: jax.Array = jp.parameter("positive", "d")
    prior_rows: jax.Array = jp.parameter("positive", "d")

    support = "positive"

    def log_density(self, row):
        logs = jnp.log(row)
        scores = jax.scipy.stats.norm.logpdf(logs, jnp.log(self.weights), self.prior_rows)
        return (scores - logs).sum()

    def statistics(self, row):
        return jnp.log(row), jnp.log(row) ** 2

    def m_step(self, means, weight):
        return Waits(jnp.exp(means[0]), jnp.sqrt(means[1] - means[0] ** 2))

    def draw(self, key):
        return self.weights * jnp.exp(self.prior_rows * jax.random.normal(key, self.weights.shape))

    def mean_vector(self):
        return self.weights * jnp.exp(self.prior_rows**2 / 2)


@dataclasses.dataclass(frozen=True)
class waits(jp.Family[Waits]):
    prior: Any = False
    parts: int = 2

    model_class = Waits

    def start(self, key, x, weights):
        means = [jnp.average(jnp.log(x) ** power, 0, weights) for power in (1, 2)]
        return Waits(means[0], means[1]).m_step(means, weights.sum())


def angles(rng, group):
    return rng.vonmises(2.5 * group - 1, 6)[:, None]


def positive(rng, group):
    return rng.gamma(6, 1 + 6 * group)[:, None]


def columns(rng, group):
    return {
        "angle": angles(rng, group),
        "count": 1.0 * rng.negative_binomial(3, 0.5 - 0.4 * group)[:, None],
        "share": rng.beta(2 + 6 * group, 8 - 6 * group)[:, None],
        "size": positive(rng, group),
        "wait": rng.exponential(1 + 9 * group)[:, None],
    }


def lines(rng, group):
    return COVARIATES * (2 * group[:, None] - 1) + 5 * group[:, None] + normal(ROWS, 1, seed=2)


def responses(rng, group):
    rates = np.exp(0.3 * COVARIATES + 1.5 * group[:, None])
    return {
        "count": 1.0 * rng.poisson(rates),
        "flag": 1.0 * (rng.random((ROWS, 1)) < rates / (3 + rates)),
        "shares": 1.0 * rng.multinomial(9, [0.2, 0.3, 0.5], ROWS),
        "size": rng.gamma(5, rates),
        "spread": 1.0 * rng.negative_binomial(2, 2 / (2 + rates)),
    }


def tracks(make):
    """Thirty sequences, which are enough for the bootstrap to resample them whole."""

    def sequences(rng, _):
        path = (rng.random((30, 12)) < 0.15).cumsum(1) % 2
        return make(rng, path.ravel()).reshape(30, 12, -1)

    return sequences


def parts(**makers):
    return lambda rng, group: {name: make(rng, group) for name, make in makers.items()}


def two(family, **options):
    return jp.mixture(family, 2, **options)


COLUMNS = jp.product(
    angle=jp.von_mises(),
    count=jp.negative_binomial(),
    share=jp.beta(),
    size=jp.gamma(),
    wait=jp.exponential(),
)
RESPONSES = jp.product(
    count=jp.regression("poisson"),
    flag=jp.regression("bernoulli"),
    shares=jp.regression("multinomial"),
    size=jp.regression("gamma"),
    spread=jp.regression("negative_binomial"),
)
ZEROS = jp.product(
    counts=jp.zero_inflated(jp.poisson()),
    sizes=jp.zero_inflated(jp.gaussian("diag")),
    words=jp.multinomial(),
)
STRUCTURES = jp.product(
    pooled=jp.gaussian("spherical", tied=True), shaped=jp.gaussian("VEV"), turned=jp.gaussian("VVE")
)
FAMILIES = {
    "diagonal": (two(jp.gaussian("diag")), cases.reals),
    "full": (two(jp.gaussian(), noise=True), cases.reals),
    "structures": (
        two(STRUCTURES),
        parts(pooled=cases.reals, shaped=cases.reals, turned=cases.reals),
    ),
    "with-prior": (
        two(jp.product(own=waits(), size=jp.gaussian(prior=2))),
        parts(own=positive, size=cases.reals),
    ),
    "nested": (two(two(jp.gaussian("diag"))), cases.reals),
    "apart": (
        jp.product(a=two(jp.gaussian()), b=two(jp.poisson())),
        parts(a=cases.reals, b=cases.counts),
    ),
    "levels": kinds.KINDS["table"],
    "factors": kinds.KINDS["latent"],
    "columns": (two(COLUMNS), columns),
    "angles": (jp.von_mises(), angles),
    "zeros": (
        two(ZEROS),
        parts(
            counts=cases.inflated(cases.counts),
            sizes=cases.inflated(cases.reals),
            words=cases.counts,
        ),
    ),
    "experts": (two(jp.regression(), gating=True), lines),
    "responses": (two(RESPONSES), responses),
    "own": (two(waits()), positive),
    "walks": kinds.KINDS["chains"],
    "lags": (two(jp.autoregression(1)), cases.series),
    "state_space": (jp.state_space(1), cases.series),
    "regimes": (jp.hmm(jp.gaussian("diag"), 2), tracks(cases.reals)),
    "turns": (jp.hmm(jp.von_mises(), 2), tracks(angles)),
    "gated-states": (jp.hmm(jp.poisson(), 2, gating=True), tracks(cases.counts)),
    "switching": (jp.hmm(jp.autoregression(1), 2), tracks(cases.reals)),
}
WITH_COVARIATES = {
    "experts": COVARIATES,
    "responses": COVARIATES,
    "gated-states": normal(30, 12, 1),
}
LENGTHS = {"walks": 4, "lags": 3, "state_space": 3} | dict.fromkeys(
    ("regimes", "turns", "gated-states", "switching"), 12
)


class Problem(NamedTuple):
    family: Any
    x: Any
    known: dict

    def fit(self, key=KEY, **options):
        return jp.fit(key, self.family, self.x, **self.known, **options)


@functools.cache
def problem(name):
    family, make = FAMILIES[name]
    x = jax.tree.map(np.float32, make(np.random.default_rng(0), GROUP))
    known = {"covariates": WITH_COVARIATES[name]} if name in WITH_COVARIATES else {}
    return Problem(family, x, known)


@functools.cache
def fitted(name):
    return problem(name).fit()


def is_finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


@grouped(FAMILIES, quick=("angles",))
def test_every_verb_takes_the_default_fit(name, tmp_path):
    (family, x, known), fit = problem(name), fitted(name)
    model, total = fit.model, float(fit.log_likelihood)
    assert_close(jp.log_prob(model, x, **known).sum(), total)
    assert_close(jp.em(model, x, **known).log_likelihood, total)
    assert_close(jp.summary(fit, x, **known).statistics["bic"], jp.bic(model, x, **known))
    rows = len(jax.tree.leaves(x)[0])
    totals = {"total": 30} if name in ("zeros", "responses") else {}
    assert is_finite(jp.sample(KEY, model, rows, length=LENGTHS.get(name), **known, **totals))
    if name != "switching":
        assert_close(jp.impute(model, x, **known), x, 0)
    if isinstance(family, jp.mixture | jp.hmm):
        shares = jp.posterior(model, x, **known)
        assert_close(shares.sum(-1), np.ones(shares.shape[:-1]))
        assert jp.predict(model, x, **known).shape == shares.shape[:-1]
    spread = jp.bootstrap(KEY, fit, x, 6, **known).resamples.log_likelihood
    assert 0 < np.std(spread) < abs(total)
    jp.save(tmp_path / "model.npz", model)
    assert_close(jp.load(tmp_path / "model.npz", families=[waits()]), model, 0)


@grouped(FAMILIES, quick=("diagonal",))
def test_a_batch_of_default_fits_can_be_traced_and_differentiated(name):
    """Tracing alone finds every clash of structures, and takes a tenth of the time to compile."""
    family, x, known = problem(name)

    def total(key, x):
        fit = jp.fit(key, family, x, **known)
        return fit.log_likelihood + sum(leaf.sum() for leaf in jax.tree.leaves(fit.model))

    batch = jax.tree.map(lambda part: np.stack([part, part]), x)
    slopes = jax.eval_shape(jax.vmap(jax.grad(total, 1)), jax.random.split(KEY), batch)
    assert jax.tree.map(np.shape, slopes) == jax.tree.map(np.shape, batch)


@grouped(FAMILIES, quick=("zeros",))
def test_the_statistics_of_a_stack_can_be_cut_into_lanes(name):
    family, x, known = problem(name)
    rows = rows_for_start(family, Block(x, **known))

    def statistics(lanes, model):
        stacked = jax.tree.map(lambda array: jnp.stack([array] * lanes), model)
        return statistics_of_stack(stacked.block_e_step(INCOMPLETE), rows, INCOMPLETE).sums

    start = jax.eval_shape(lambda: jp.init(KEY, family, x, **known))
    one, many = (jax.eval_shape(functools.partial(statistics, n), start) for n in (1, 7))
    for alone, together in zip(jax.tree.leaves(one), jax.tree.leaves(many), strict=True):
        assert together.shape == (7 * alone.shape[0], *alone.shape[1:])


@grouped(("diagonal", "experts", "columns", "regimes"), quick=())
def test_a_batch_of_default_fits_has_the_gradient_of_its_likelihood(name):
    """At a maximum, a row's weight changes the likelihood by the row's own score."""
    _, x, known = problem(name)
    weights = np.ones((2, len(jax.tree.leaves(x)[0])), np.float32)

    def total(key, weights):
        fit = problem(name).fit(key, weights=weights)
        return fit.log_likelihood, fit.model

    with_slope = jax.value_and_grad(total, 1, has_aux=True)
    (totals, models), slopes = jax.jit(jax.vmap(with_slope))(jax.random.split(KEY), weights)
    for place in range(2):
        model = jax.tree.map(lambda leaf, place=place: leaf[place], models)
        scores = jp.log_prob(model, x, **known)
        assert_close(totals[place], scores.sum())
        # A prior, and the imaginary first sequence, keep a fit a little off the maximum.
        assert np.median(abs(slopes[place] - scores)) < 0.05


@pytest.mark.exhaustive
def test_the_bootstrap_of_angles_has_the_error_of_the_information():
    x = np.random.default_rng(0).vonmises(0.5, 4, 400)
    fit = jp.fit(KEY, jp.von_mises(), x)
    length = abs(np.exp(1j * x).mean())
    error = jp.bootstrap(KEY, fit, x, 400).standard_error(jp.mean)
    assert abs(error[0] * (400 * 4 * length) ** 0.5 - 1) < 0.15


@pytest.mark.exhaustive
def test_a_field_of_a_users_family_named_prior_is_no_prior():
    x = np.where(GROUP, 2.0, positive(np.random.default_rng(0), GROUP)[:, 0])
    fits = [jp.fit(KEY, two(waits(prior=value)), x) for value in (False, "unrelated")]
    # Half the rows are equal, so the search needs its own prior, which a user's would turn off.
    assert jp.Status.WEAK_PRIOR in jp.Status(int(fits[1].status))
    assert_close(fits[0], fits[1], 0)
