"""Sums and scatter of weighted draws, which merge block by block without drift or overflow."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.blocks import long_sum
from jaxprob.numerics.linalg import matmul, outer
from jaxprob.numerics.logspace import ratio


class Tally(NamedTuple):
    """Of the weighted values, and of their *companions*: the weighted controls, then the weight.

    Weights are in units of `exp(log_unit)`. Scatter is about the means.
    """

    draws: Array
    log_unit: Array
    sums: Array  # of the values, then of the companions
    lost: Array  # what rounding has dropped from `sums`
    squares: Array  # (values,)
    all_cross: Array  # (values + companions, companions)
    is_binary: Array  # (values,): whether only 0 and 1 have been seen

    @classmethod
    def of(
        cls, values: Array, controls: Array, log_weights: Array | None, is_counted: Array
    ) -> "Tally":
        """Values and controls are `(partners, count, draws)`, and weights `(partners, draws)`."""
        size, log_unit = values.shape[1], jnp.zeros((), values.dtype)
        is_binary = ((values == 0) | (values == 1) | ~is_counted[None, None]).all((0, 2))
        terms = jnp.concatenate([values, controls, jnp.ones_like(values[:, :1])], axis=1)
        if log_weights is not None:
            log_weights = jnp.where(is_counted[None], log_weights, -jnp.inf)
            log_unit = lax.stop_gradient(
                jnp.maximum(log_weights.max(), jnp.finfo(values.dtype).min)
            )
            weights = jnp.exp(log_weights - log_unit)[:, None]
            # Where the target has no density, `g` need not be defined.
            terms = weights * jnp.where(weights == 0, 0, terms)
        terms = jnp.where(is_counted[None], terms.mean(0), 0)
        count, sums = is_counted.sum(dtype=values.dtype), long_sum(terms)
        deviations = jnp.where(is_counted[None], terms - (sums / count)[:, None], 0)
        has_companions = log_weights is not None or controls.size
        cross = (
            matmul(deviations, deviations[size:].T)
            if has_companions
            else jnp.zeros_like(sums[:, None])
        )
        return cls(
            count, log_unit, sums, 0 * sums, long_sum(deviations[:size] ** 2), cross, is_binary
        )

    def emptied(self) -> "Tally":
        """From a tally of zeros, the one that changes nothing in a merge."""
        lowest = jnp.finfo(self.log_unit.dtype).min
        return self._replace(log_unit=self.log_unit + lowest, is_binary=~self.is_binary)

    def _in_unit(self, log_unit: Array) -> "Tally":
        factor = jnp.exp(self.log_unit - log_unit)
        linear, quadratic = (
            (self.sums * factor, self.lost * factor),
            (self.squares * factor**2, self.all_cross * factor**2),
        )
        return Tally(self.draws, log_unit, *linear, *quadratic, self.is_binary)

    def merge(self, block: "Tally") -> "Tally":
        log_unit, size = jnp.maximum(self.log_unit, block.log_unit), len(self.squares)
        old, new = self._in_unit(log_unit), block._in_unit(log_unit)
        count, term = old.draws + new.draws, new.sums + old.lost
        sums = old.sums + term
        shift, pairs = (
            new.sums / new.draws - ratio(old.sums, old.draws),
            old.draws / count * new.draws,
        )
        return Tally(
            count,
            log_unit,
            sums,
            lax.stop_gradient(term - (sums - old.sums)),
            old.squares + (new.squares + pairs * shift[:size] * shift[:size]),
            old.all_cross + (new.all_cross + outer(pairs * shift, shift[size:])),
            old.is_binary & new.is_binary,
        )

    @property
    def totals(self) -> Array:
        return self.sums[: len(self.squares)]

    @property
    def companion_totals(self) -> Array:
        return self.sums[len(self.squares) :]

    @property
    def cross(self) -> Array:
        return self.all_cross[: len(self.squares)]

    @property
    def companion_cross(self) -> Array:
        return self.all_cross[len(self.squares) :]

    def effective_size(self, n: float) -> Array:
        return n / (1 + self.all_cross[-1, -1] / n / (self.sums[-1] / n) ** 2)
