"""The public protocol, and the check of a family's laws."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxprob as jp
from tests.support import KEY, assert_close, normal


@jp.pytree
class LogNormal(jp.Model):
    """Written on the methods of a built-in model."""

    mean: jax.Array = jp.parameter("real", "d")
    covariance: jax.Array = jp.parameter("covariance", "d", "d")
    tags: tuple = jp.static(default=("a", 1))

    support = "positive"

    @property
    def logs(self):
        return jp.Gaussian(self.mean, self.covariance)

    def log_density(self, row):
        return self.logs.log_density(jnp.log(row)) - jnp.log(row).sum()

    def statistics(self, row):
        return self.logs.statistics(jnp.log(row))

    def m_step(self, means, weight):
        found = self.logs.m_step(means, weight)
        return LogNormal(found.mean, found.covariance)

    def draw(self, key):
        return jnp.exp(self.logs.draw(key))


@dataclasses.dataclass(frozen=True)
class log_normal(jp.Family[LogNormal]):
    model_class = LogNormal

    def start(self, key, x, weights):
        found = jp.gaussian().start(key, jnp.log(x), weights)
        return LogNormal(found.mean, found.covariance)


LOGS = normal(300, 2) @ np.array([[1, 0.6], [0, 0.5]])


@pytest.mark.exhaustive
def test_a_family_on_the_protocol_obeys_the_laws_and_has_the_textbook_fit(tmp_path):
    x = np.vstack([np.exp(LOGS), [np.nan, np.nan]])
    jp.testing.check_family(log_normal(), x)
    model = jp.fit(KEY, log_normal(), x).model
    assert_close(model.covariance, np.cov(LOGS.T, ddof=0))
    assert jp.parameter_count(model) == 5
    assert_close(jp.standard_errors(model, x).mean, LOGS.std(0) / 300**0.5, 1e-3)
    jp.save(tmp_path / "model", model)
    assert_close(jp.load(tmp_path / "model", [log_normal()]), model, 0)
    with pytest.raises(ValueError, match=r"'LogNormal'.*families="):
        jp.load(tmp_path / "model")


def test_what_is_wrong_or_absent_is_named():
    model = LogNormal([0.0, 0.0], np.eye(2))

    class Bare(jp.Model):
        pass

    for call, message in [
        (lambda: jp.log_prob(model, [[1, 1], [1, np.nan]]), r"row 1, column 1.*takes_missing"),
        (lambda: jp.log_prob(model, [[1, -2.0]]), r"row 0, column 1.*positive"),
        (lambda: jp.mean(model), "mean_vector"),
        (lambda: jp.marginal(model, [0]), "`marginal`"),
        (lambda: jp.mean(LogNormal([0.0], np.eye(2))), r"covariance must have shape \(1, 1\)"),
        (lambda: jp.mean(LogNormal([0.0], -np.eye(1))), "positive"),
        (lambda: jp.mean(Bare()), "pytree"),
        (lambda: jp.fit(KEY, jp.Family(), [1.0]), "frozen=True"),
        (lambda: type("Own", (jp.Gaussian,), {"m_step": None}), "ignore its own"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def rayleigh(offset=0.0, bias=1.0, stretch=1.0):
    return jp.univariate(
        "rayleigh",
        lambda p, x: jnp.log(x / p["scale"] ** 2) - (x / p["scale"]) ** 2 / 2 + offset,
        {"scale": "positive"},
        support="positive",
        statistics=lambda x: (x * x,),
        estimate=lambda m: {"scale": bias * jnp.sqrt(m[0] / 2)},
        exact=True,
        sample=lambda key, p: stretch * jax.random.rayleigh(key, p["scale"]),
    )


@pytest.mark.parametrize(
    ("fault", "law"),
    [({"offset": 0.02}, "normalised"), ({"bias": 1.02}, "M-step"), ({"stretch": 1.1}, "sampler")],
)
def test_the_check_names_the_law_that_a_small_fault_breaks(fault, law):
    with pytest.raises(AssertionError, match=f"law that the .*{law}"):
        jp.testing.check_family(rayleigh(**fault), stats.rayleigh.rvs(0, 3, 300, random_state=0))


MIXTURE = jp.Mixture([0.2, 0.8], jp.Gaussian([[0.0], [1e3]], [1e-2, 1e4]))


@pytest.fixture(scope="module")
def jacobian():
    return jp.log_jacobian(MIXTURE)


@given(moves=st.lists(st.floats(-2, 2), min_size=6, max_size=6))
def test_the_jacobian_is_that_of_the_formula(moves, jacobian):
    odds, means, logs = np.reshape(moves, (3, 2))
    free = {"weights": odds, "components.mean": means[:, None], "components.covariance": logs}
    weights = MIXTURE.weights * np.exp(odds) / (MIXTURE.weights @ np.exp(odds))
    expected = np.log(weights / MIXTURE.weights).sum() + logs.sum() - odds.sum() ** 2 / 4
    assert_close(jacobian(free), expected)


def test_optional_methods_that_give_the_wrong_shape_are_named():
    @jp.pytree
    class Careless(jp.Model):
        rates: jax.Array = jp.parameter("positive", "d")

        def marginal(self, columns):
            return Careless(self.rates[columns])

        def mean_vector(self):
            return self.rates.mean()

    model = jp.Mixture([0.5, 0.5], Careless(np.ones((2, 3))))
    with pytest.raises(ValueError, match="`marginal` gave a malformed model"):
        jp.marginal(model, [1])
    with pytest.raises(ValueError, match="mean_vector must give shape"):
        jp.mean(model)
