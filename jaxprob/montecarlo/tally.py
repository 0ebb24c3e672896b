"""Sums and scatter of weighted draws, which merge block by block without drift or overflow."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import matmul, outer
from jaxprob.numerics.execution.blocks import long_sum
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.units import log_unit_of

# Only zeros move to a smaller unit, and the square of the factor must stay finite.
_LARGEST_LOG_FACTOR = 40.0


class Tally(NamedTuple):
    """Of the weighted values, and of their *companions*: the weighted controls, then the weight.

    Each is in a unit of its own, in which it can be squared. Scatter is about the means.
    """

    draws: Array
    log_unit: Array  # of the values, then of the companions
    sums: Array  # likewise
    lost: Array  # what rounding has dropped from `sums`
    squares: Array  # (values,)
    all_cross: Array  # (values + companions, companions)
    is_binary: Array  # (values,): whether only 0 and 1 have been seen
    is_zero: Array  # as `sums`: whether only 0 has, so that the unit says nothing

    @classmethod
    def of(
        cls, values: Array, controls: Array, log_weights: Array | None, is_counted: Array
    ) -> "Tally":
        """Values and controls are `(partners, count, draws)`, and weights `(partners, draws)`."""
        size, limits = values.shape[1], jnp.finfo(values.dtype)
        is_binary = ((values == 0) | (values == 1) | ~is_counted[None, None]).all((0, 2))
        terms = jnp.concatenate([values, controls, jnp.ones_like(values[:, :1])], axis=1)
        # A factor that brought the most extreme values to 1 would itself overflow.
        reach = -0.8 * math.log(limits.tiny)
        if log_weights is None:
            terms, logs = jnp.where(is_counted[None, None], terms, 0), jnp.zeros((1, 1, 1))
            log_size = jnp.clip(jnp.log(abs(terms).max((0, 2))), -reach, reach)
        else:
            logs = jnp.where(is_counted[None], log_weights, -jnp.inf)[:, None]
            # Where the target has no density, `g` need not be defined.
            is_negligible = logs - logs.max() < math.log(limits.tiny)
            terms = jnp.where((logs == -jnp.inf) | (is_negligible & ~jnp.isfinite(terms)), 0, terms)
            log_sizes = logs + jnp.clip(jnp.log(abs(terms)), -reach, reach)
            log_size = log_sizes.max((0, 2), where=terms != 0, initial=limits.min)
        is_zero = (terms == 0).all((0, 2))
        log_unit = log_unit_of(
            jnp.where(is_zero, jnp.maximum(logs.max(), limits.min / 2), log_size)
        )
        factors = jnp.exp(jnp.minimum(logs - log_unit[None, :, None], 1.2 * reach))
        terms = (terms * factors).mean(0)
        count, sums = is_counted.sum(dtype=values.dtype), long_sum(terms)
        deviations = jnp.where(is_counted[None], terms - (sums / count)[:, None], 0)
        has_companions = log_weights is not None or controls.size
        cross = (
            matmul(deviations, deviations[size:].T)
            if has_companions
            else jnp.zeros_like(sums[:, None])
        )
        return cls(
            count,
            log_unit,
            sums,
            0 * sums,
            long_sum(deviations[:size] ** 2),
            cross,
            is_binary,
            is_zero,
        )

    def emptied(self) -> "Tally":
        """From a tally of zeros, the one that changes nothing in a merge."""
        lowest = jnp.finfo(self.log_unit.dtype).min / 2
        return self._replace(
            log_unit=self.log_unit + lowest, is_binary=~self.is_binary, is_zero=~self.is_zero
        )

    def _in_unit(self, log_unit: Array) -> "Tally":
        factor, size = (
            jnp.exp(jnp.minimum(self.log_unit - log_unit, _LARGEST_LOG_FACTOR)),
            len(self.squares),
        )
        linear = self.sums * factor, self.lost * factor
        quadratic = self.squares * factor[:size] ** 2, self.all_cross * outer(factor, factor[size:])
        return Tally(self.draws, log_unit, *linear, *quadratic, self.is_binary, self.is_zero)

    def merge(self, block: "Tally") -> "Tally":
        log_unit, size = jnp.maximum(self.log_unit, block.log_unit), len(self.squares)
        log_unit = jnp.where(self.is_zero & ~block.is_zero, block.log_unit, log_unit)
        log_unit = jnp.where(block.is_zero & ~self.is_zero, self.log_unit, log_unit)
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
            old.is_zero & new.is_zero,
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
