"""The distributions of a new row under a posterior, where the package has no such model already.

A *posterior predictive* averages a model over the posterior of its parameters, and so is wider than
any one model. That of flags and levels is an ordinary model, and that of a full or spherical
Gaussian is a `StudentT`. The three here serve the verbs, and are never fitted.

The two for counts score a row by the ordinary model of the mean parameters, plus a correction. Its
terms are `log_gamma_ratio(a, x)`, which is `lgamma(a + x) - lgamma(a) - x log a`.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.models.bayesian.conjugate import observed_sums
from jaxprob.models.tables.discrete.multinomial import MultinomialEStep, unseen_counts
from jaxprob.models.tables.discrete.poisson import Poisson
from jaxprob.numerics.algebra.linalg import outer
from jaxprob.numerics.algebra.sparse import Dense, as_counts
from jaxprob.numerics.functions.distribution_functions import student_log_tails
from jaxprob.numerics.functions.logspace import normalize, ratio
from jaxprob.numerics.functions.special import LOG_TWO_PI, log_gamma_ratio, relative_deviance
from jaxprob.numerics.functions.tails import Tails
from jaxprob.protocol.blocks import Block, Columns
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.fields import parameter
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.support import MEASUREMENTS, Support, ValueSet


class _ByColumn(Model):
    """A model whose arrays have an entry for each column, so that a marginal just selects some."""

    def marginal(self, columns: Columns) -> Self:
        return jax.tree.map(lambda array: array[np.array(columns)], self)

    def condition(self, columns: Columns, values: Array, rest: Columns) -> Self:
        return self.marginal(rest)


@pytree
class IndependentT(_ByColumn):
    """A Student's t for each column on its own, which a diagonal Gaussian's posterior predicts.

    Attributes:
        mean, scale, df: `(d,)`. `scale` is squared, as it is in a `StudentT`.
    """

    mean: Array = parameter("real", "d")
    scale: Array = parameter("positive", "d")
    df: Array = parameter("positive", "d")

    takes_missing = True

    def data_support(self) -> Support:
        return Support.of_table(MEASUREMENTS, self.mean.shape[-1])

    def log_density(self, row: Array) -> Array:
        is_seen = ~jnp.isnan(row)
        squared = (jnp.where(is_seen, row, self.mean) - self.mean) ** 2 / self.scale
        half = jnp.full_like(self.df, 0.5)
        constant = log_gamma_ratio(self.df / 2, half) - (jnp.log(self.scale) + LOG_TWO_PI) / 2
        return (constant - (self.df + 1) / 2 * jnp.log1p(squared / self.df)).sum(where=is_seen)

    def draw(self, key: Array) -> Array:
        return self.mean + jnp.sqrt(self.scale) * jax.random.t(key, self.df, self.df.shape)

    def impute(self, row: Array, key: Array | None) -> Array:
        return self.mean if key is None else self.draw(key)

    def mean_vector(self) -> Array:
        return jnp.asarray(self.mean)

    def covariance_matrix(self) -> Array:
        return jnp.diag(jnp.where(self.df > 2, self.scale * self.df / (self.df - 2), jnp.nan))

    def log_tails(self, row: Array) -> Tails:
        z = (row - self.mean) / jnp.sqrt(self.scale)
        return Tails.continuous(*student_log_tails(self.df, z))


@pytree
class GammaPoisson(_ByColumn):
    """Counts whose Poisson rates are gamma: a negative binomial for each column.

    Attributes:
        events, exposure: `(d,)`, the shape and the rate of each gamma.
    """

    events: Array = parameter("positive", "d")
    exposure: Array = parameter("positive", "d")

    def data_support(self) -> Support:
        return Poisson(self.events).data_support()

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        return _GammaPoissonEStep(self, form)

    def mean_vector(self) -> Array:
        return jnp.asarray(self.events / self.exposure)

    def covariance_matrix(self) -> Array:
        return jnp.diag(self.mean_vector() * (1 + 1 / self.exposure))


def _gamma_ratio_sums(table: Array, rows: Any) -> Array:
    """Return `(k, rows)`: `log_gamma_ratio(table, count)`, summed over a row's counts above 0."""

    def terms(counts: Array, entries: Array, _: Any = None) -> Array:
        counts = jnp.where(counts > 0, counts, 0).astype(entries.dtype)
        return jnp.where(counts > 0, log_gamma_ratio(entries, counts), 0)

    if isinstance(rows, Dense):
        return lax.map(lambda entries: terms(rows.x, entries[None]).sum(1), table)
    return rows.entry_sums(terms, table)


class _GammaPoissonEStep(EStep):
    """Scores, draws and fills rows under a stack of `GammaPoisson` models."""

    def __init__(self, model: GammaPoisson, form: Form) -> None:
        self.model, self.missing = model, form.missing
        self.plain = Poisson(model.events / model.exposure).block_e_step(Form(form.missing))
        self.row_cost = 2 * self.plain.row_cost

    def infer(self, block: Block) -> tuple[Array, Any]:
        """Score each observed count `x`, with `a` for the events and `b` for the exposure.

        log p(x) = log Poisson(x; a / b) + log_gamma_ratio(a, x) + a / b - (a + x) log(1 + 1 / b)
        """
        events, exposure, rows = self.model.events, self.model.exposure, as_counts(block.values)
        scores, hidden = self.plain.infer(block)
        of_zeros = events * relative_deviance(exposure + 1, exposure, jnp.ones_like(exposure))
        scores += observed_sums(of_zeros, block.values, self.missing)
        return scores + _gamma_ratio_sums(events, rows) - rows.times(
            jnp.log1p(1 / exposure)
        ), hidden

    def _at_drawn_rates(self, key: Array, component: Array) -> tuple[EStep, Array]:
        """Return the E-step of a Poisson for each row, at drawn rates, and the rows' indices."""
        rates = jax.random.gamma(key, self.model.events[component]) / self.model.exposure[component]
        return Poisson(rates).block_e_step(), jnp.arange(len(component))

    def draw(self, key: Array, component: Array, covariates: Array | None = None) -> Array:
        rates_key, counts_key = jax.random.split(key)
        poissons, rows = self._at_drawn_rates(rates_key, component)
        return poissons.sampler(None)(counts_key, rows, None)

    def fill(self, hidden: Any, responsibilities: Array) -> Array:
        return self.plain.fill(hidden, responsibilities)

    def fill_at_random(self, key: Array, hidden: Any, component: Array) -> Array:
        rates_key, counts_key = jax.random.split(key)
        poissons, rows = self._at_drawn_rates(rates_key, component)
        return poissons.fill_at_random(counts_key, hidden, rows)


@pytree
class DirichletMultinomial(_ByColumn):
    """Counts of a given total, whose multinomial shares are Dirichlet.

    Attributes:
        concentration: `(d,)`.
    """

    concentration: Array = parameter("positive", "d")

    def data_support(self) -> Support:
        values = ValueSet("count", has_total=True)
        return Support.of_table(values, self.concentration.shape[-1], may_be_sparse=True)

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        return _DirichletMultinomialEStep(self.concentration, form.missing)

    def mean_vector(self) -> Array:
        """Return the mean of a row whose total is 1, as a `Multinomial` does."""
        return jnp.asarray(self.concentration / self.concentration.sum())

    def covariance_matrix(self) -> Array:
        shares = self.mean_vector()
        return jnp.diag(shares) - outer(shares, shares)


class _DirichletMultinomialEStep(MultinomialEStep):
    """Scores, draws and fills rows under a stack of `DirichletMultinomial` models.

    A row's `mass` `(k, rows)` is the share of the concentration that its observed columns have.
    """

    def __init__(self, concentration: Array, missing: bool) -> None:
        self.concentration, self.total = concentration, concentration.sum(1, keepdims=True)
        super().__init__(concentration / self.total, missing)

    def infer(self, block: Block) -> tuple[Array, tuple[Any, Array, Array]]:
        scores, (rows, totals, mass) = super().infer(block)
        seen = jnp.where(totals[None] > 0, self.total * mass, 1)
        scores += _gamma_ratio_sums(self.concentration, as_counts(block.values))
        return scores - log_gamma_ratio(seen, totals[None]), (rows, totals, mass)

    def draw(self, key: Array, component: Array, covariates: Array | None = None) -> Array:
        """Draw the shares of each row, among which `sample` then divides the row's total."""
        return normalize(jax.random.loggamma(key, self.concentration[component]), 1)[0]

    def fill_at_random(self, key: Array, hidden: tuple[Any, Array, Array], component: Array) -> Any:
        """Draw shares for each row, and then the events in its missing columns."""
        shares_key, counts_key = jax.random.split(key)
        shares = self.draw(shares_key, component)
        seen = jnp.where(jnp.isnan(hidden[0]), 0, shares).sum(1, keepdims=True)
        return unseen_counts(counts_key, hidden[1], ratio(shares, seen))
