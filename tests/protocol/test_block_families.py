"""With public names alone, a user can write a family of each kind of data at the block level."""

import ast
import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import sparse, stats
from sklearn.metrics import adjusted_rand_score

import jaxprob as jp
from jaxprob.protocol import Diagnostics, EStep, Linear, LinearInCovariates, Support, as_counts
from tests.support import KEY, ROOT, assert_close, normal

exhaustive = pytest.mark.exhaustive
TINY = 1e-8


@functools.cache
def manual_example():
    """Return the names that the manual's Poisson autoregression defines, and its source."""
    page = (ROOT / "docs/adding-a-family.md").read_text()
    (source,) = (a for a in re.findall(r"```python\n(.*?)```", page, re.S) if "class Counts" in a)
    names = {"jax": jax, "jnp": jnp, "jp": jp, "dataclasses": dataclasses, "__name__": __name__}
    exec(source, names)
    return names, source


def counts_with_memory(length, base, carry, seed=0):
    rng, counts = np.random.default_rng(seed), [base]
    for _ in range(length - 1):
        counts.append(rng.poisson(base + carry * counts[-1]))
    return np.array(counts, float)


def test_the_example_uses_no_private_name():
    for node in ast.walk(ast.parse(manual_example()[1])):
        assert not isinstance(node, ast.Attribute) or not node.attr.startswith("_")
        assert not isinstance(node, ast.FunctionDef) or not node.name.startswith("_")
        if isinstance(node, ast.ImportFrom):
            assert {alias.name for alias in node.names} <= set(jp.protocol.__all__)


@pytest.mark.filterwarnings("ignore:The Identity link")
def test_a_poisson_autoregression_with_gaps_is_the_glm_on_its_complete_windows():
    x = counts_with_memory(600, 2, 0.5)
    x[[50, 51, 300]] = np.nan
    fit = jp.fit(KEY, manual_example()[0]["poisson_autoregression"](), x)
    identity = sm.families.Poisson(sm.families.links.Identity())
    peer = sm.GLM(x[1:], np.c_[np.ones(599), x[:-1]], identity, missing="drop").fit(method="newton")
    assert_close(np.r_[fit.model.base, fit.model.carry[0]], peer.params, 5e-3)
    assert_close(fit.log_likelihood, peer.llf, 1e-5)
    errors = jp.standard_errors(fit, x)
    assert_close(np.r_[errors.base, errors.carry[0]], peer.bse, 5e-3)


@exhaustive
def test_a_mixture_of_them_clusters_series_of_any_lengths_and_draws_more():
    classes = np.arange(40) % 2
    x = [counts_with_memory(60 + i, *[(4, 0.1), (1, 0.8)][c], i) for i, c in enumerate(classes)]
    fit = jp.fit(KEY, jp.mixture(manual_example()[0]["poisson_autoregression"](), 2), x)
    assert adjusted_rand_score(classes, jp.predict(fit.model, x)) == 1
    drawn, chosen = jp.sample(KEY, fit.model, 200, length=400, return_states=True)
    base, carry = fit.model.components.base.ravel(), fit.model.components.carry.ravel()
    means = [np.asarray(drawn)[np.asarray(chosen) == c, 50:].mean() for c in range(2)]
    assert drawn.dtype == np.int32
    assert_close(means, list(base / (1 - carry)), 0.05)
    with pytest.raises(ValueError, match="needs the method `fill`"):
        jp.impute(fit.model, np.array([1.0, np.nan, 2.0]))


class Sums(EStep):
    """An E-step that is made of two functions of the model and a block."""

    def __init__(self, model):
        self.model = model

    def infer(self, block):
        return self.model.scores(block), block

    def statistics(self, hidden, responsibilities):
        return self.model.sums(hidden, responsibilities)


class Blockwise(jp.Model):
    def block_e_step(self, form=None, hard=None):
        return Sums(self)


class FromOneStep(jp.Family):
    """It starts with one M-step from the model that `flat` gives."""

    def block_start(self, key, sample):
        model = self.flat(len(sample.weights), sample.block)
        weights = sample.weights + 0.01 * sample.weights.mean(0, keepdims=True)
        return model.block_m_step(model.sums(sample.block, weights))[0]


@jp.pytree
class Ratings(Blockwise):
    """Each column is a binomial rating from 0 to 4."""

    probs: jax.Array = jp.parameter("unit", "d")

    def data_support(self):
        return Support.of_levels(5, self.probs.shape[-1])

    def scores(self, block):
        each = jax.scipy.stats.binom.logpmf(
            jnp.nan_to_num(block.values)[None], 4, self.probs[:, None]
        )
        return jnp.where(jnp.isnan(block.values)[None], 0, each).sum(2)

    def sums(self, block, weights):
        return weights @ jnp.nan_to_num(block.values), weights @ (4.0 * ~jnp.isnan(block.values))

    def block_m_step(self, sums):
        return Ratings((sums[0] + TINY) / (sums[1] + 2 * TINY)), Diagnostics()


@dataclasses.dataclass(frozen=True)
class ratings(FromOneStep):
    def data_support(self):
        return Support.of_levels(5)

    def flat(self, k, block):
        return Ratings(jnp.full((k, block.values.shape[1]), 0.5))


@exhaustive
def test_a_family_of_levels_takes_gaps_and_refuses_other_codes():
    rng, classes = np.random.default_rng(0), np.arange(400) % 2
    x = rng.binomial(4, np.where(classes[:, None] == 0, 0.15, 0.8), (400, 6))
    x[::7, 2] = -1
    model = jp.fit(KEY, jp.mixture(ratings(), 2), x).model
    expected = [np.ma.masked_equal(x[classes == c], -1).mean(0).data / 4 for c in range(2)]
    assert_close(np.sort(model.components.probs, 0), np.array(expected), 1e-3)
    with pytest.raises(ValueError, match="row 0"):
        jp.log_prob(model, [[5, 0, 0, 0, 0, 0]])


@jp.pytree
class Geometric(Blockwise):
    """Counts with `P(x) = (1 - odds) * odds**x`."""

    odds: jax.Array = jp.parameter("unit", "d")

    def data_support(self):
        columns = self.odds.shape[-1]
        return Support.of_table("count", columns, may_be_sparse=True, complete_for="Geometric")

    def scores(self, block):
        constant = jnp.log1p(-self.odds).sum(1, keepdims=True)
        return as_counts(block.values).times(jnp.log(self.odds)) + constant

    def sums(self, block, weights):
        return as_counts(block.values).summed(weights), weights.sum(1, keepdims=True)

    def block_m_step(self, sums):
        return Geometric((sums[0] + TINY) / (sums[0] + sums[1] + 2 * TINY)), Diagnostics()


@dataclasses.dataclass(frozen=True)
class geometric(FromOneStep):
    def data_support(self):
        return Support.of_table("count", may_be_sparse=True, complete_for="Geometric")

    def flat(self, k, block):
        return Geometric(jnp.full((k, as_counts(block.values).width), 0.5))


@exhaustive
def test_a_family_of_sparse_rows_scores_as_scipy_does():
    rng, classes = np.random.default_rng(0), np.arange(300) % 2
    x = rng.geometric(np.where((np.arange(60) % 2)[None] == classes[:, None], 0.6, 0.98)) - 1
    fit = jp.fit(KEY, jp.mixture(geometric(), 2), sparse.csr_array(x))
    assert adjusted_rand_score(classes, jp.predict(fit.model, x)) == 1
    means = np.array([x[classes == c].mean(0) for c in range(2)])
    expected = stats.geom.logpmf(x + 1, 1 / (1 + means[classes] + 1e-12)).sum() + 300 * np.log(0.5)
    assert_close(fit.log_likelihood, expected)


@jp.pytree
class UnitLine(Blockwise, LinearInCovariates):
    """A regression whose noise has a known variance of 1."""

    intercept: jax.Array = jp.parameter("real", "d")
    coefficients: jax.Array = jp.parameter("real", "p", "d")

    def data_support(self):
        return Support.of_table("real", 1, complete_for="UnitLine")

    def covariate_support(self):
        return Support.of_covariates(self.coefficients.shape[-2])

    def in_covariate_basis(self, basis, undo):
        return UnitLine(*Linear(self.intercept, self.coefficients).in_basis(basis, undo))

    def scores(self, block):
        means = Linear(self.intercept, self.coefficients).at(block.row_covariates)[:, 0]
        return jax.scipy.stats.norm.logpdf(block.values.T, means)

    def sums(self, block, weights):
        inputs = jnp.pad(block.row_covariates, ((0, 0), (1, 0)), constant_values=1)
        gram = jnp.einsum("kr,ri,rj->kij", weights, inputs, inputs)
        return gram, jnp.einsum("kr,ri,rd->kid", weights, inputs, block.values)

    def block_m_step(self, sums):
        table = jnp.linalg.solve(sums[0] + TINY * jnp.eye(sums[0].shape[1])[None], sums[1])
        return UnitLine(table[:, 0], table[:, 1:]), Diagnostics()


@dataclasses.dataclass(frozen=True)
class unit_line(FromOneStep):
    def data_support(self):
        return Support.of_table("real", 1, complete_for="UnitLine")

    def covariate_support(self):
        return Support.of_covariates()

    def flat(self, k, block):
        return UnitLine(jnp.zeros((k, 1)), jnp.zeros((k, block.row_covariates.shape[1], 1)))


@exhaustive
def test_a_family_with_covariates_has_least_squares_in_the_users_units():
    classes, years = np.arange(300) % 2, np.float64(2000 + 10 * normal(300))
    y = np.where(classes == 0, 0.5, -0.2) * (years - 2000) + 40 * classes + normal(300, seed=1)
    model = jp.fit(KEY, jp.mixture(unit_line(), 2), y, covariates=years).model
    expected = [np.polyfit(years[classes == c], y[classes == c], 1) for c in (1, 0)]
    found = np.c_[model.components.coefficients.ravel(), model.components.intercept.ravel()]
    assert_close(found[found[:, 0].argsort()], np.array(expected), 1e-3)


def test_a_model_with_covariates_that_cannot_change_their_basis_is_refused():
    @jp.pytree
    class Careless(Blockwise):
        coefficients: jax.Array = jp.parameter("real", "p", "d")
        data_support, covariate_support = UnitLine.data_support, UnitLine.covariate_support

    with pytest.raises(TypeError, match=r"Careless takes covariates.*LinearInCovariates"):
        jp.em(Careless([[1.0]]), normal(20), covariates=normal(20, seed=1))


@jp.pytree
class Flips(Blockwise):
    """Sequences of bits, each of which differs from the one before with this probability."""

    rate: jax.Array = jp.parameter("unit")

    def data_support(self):
        return Support.of_series(jp.protocol.ValueSet("level", 2), 1)

    def tallies(self, block):
        changes = abs(jnp.diff(block.values[..., 0], axis=1))
        return (changes == 1).sum(1), (changes == 0).sum(1)

    def scores(self, block):
        flips, stays = self.tallies(block)
        return jnp.outer(jnp.log(self.rate), flips) + jnp.outer(jnp.log1p(-self.rate), stays)

    def sums(self, block, weights):
        return tuple(weights @ tally for tally in self.tallies(block))

    def block_m_step(self, sums):
        return Flips((sums[0] + TINY) / (sum(sums) + 2 * TINY)), Diagnostics()


@dataclasses.dataclass(frozen=True)
class flips(FromOneStep):
    data_support = Flips.data_support

    def flat(self, k, block):
        return Flips(jnp.full(k, 0.5))


@exhaustive
def test_a_family_of_whole_sequences_clusters_a_list_of_them():
    rng, classes = np.random.default_rng(0), np.arange(60) % 2
    changes = [rng.random(80 + i) < [0.05, 0.6][c] for i, c in enumerate(classes)]
    model = jp.fit(KEY, jp.mixture(flips(), 2), [each.cumsum() % 2 for each in changes]).model
    expected = [np.concatenate([each[1:] for each in changes[c::2]]).mean() for c in range(2)]
    assert_close(np.sort(model.components.rate), np.array(expected), 1e-3)
