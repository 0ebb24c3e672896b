"""Sums and scatter of weighted draws, which merge block by block without drift or overflow.

`montecarlo/expectation.py` makes a `Tally` of each block of draws, and merges them. Each draw gives
*values*, which are the entries of the user's `g`, and *companions*: the control variates, and last
a constant 1. All are multiplied by the draw's importance weight, so the last companion is the
weight itself. A draw's *partners* are itself and any antithetic twin, and they are averaged.

Each quantity is held in a *unit* of its own, near its largest size, so that it can be squared
whatever its scale. Its true sum is `sums * exp(log_unit)`.

A `Tally` has the number of `draws`, and for the values and then the companions their `log_unit`,
their `sums`, and what rounding has `lost` from those. A *scatter* is a sum of products of
deviations from the means. `squares` `(values,)` is each value's own, and `all_cross` is that of
every quantity with each companion. `is_binary` marks the values that have been only 0 or 1, and
`is_zero` the quantities that have been only 0. `estimate` takes its mean from the sums, and its
standard error and its regression on the controls from the scatters.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import matmul, outer
from jaxprob.numerics.execution.blocks import long_sum
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.units import log_unit_of

# The most by which a change of unit may multiply a sum, as a logarithm. Only zeros move to a
# smaller unit, so the cap changes no result. It keeps the square of the factor finite.
_LARGEST_LOG_FACTOR = 40.0


class Tally(NamedTuple):
    """The sums of the weighted values and their companions, and their scatter about the means."""

    draws: Array  # how many have been counted
    log_unit: Array  # (values + companions,): the logarithm of the unit of each
    sums: Array  # (values + companions,)
    lost: Array  # (values + companions,): what rounding has dropped from `sums`
    squares: Array  # (values,): the sums of squared deviations
    all_cross: Array  # (values + companions, companions): the sums of products of deviations
    is_binary: Array  # (values,): whether only 0 and 1 have been seen
    is_zero: Array  # (values + companions,): whether only 0 has, so that the unit says nothing

    @classmethod
    def of(
        cls, values: Array, controls: Array, log_weights: Array | None, is_counted: Array
    ) -> "Tally":
        """Return the tally of one block of draws.

        Args:
            values: `(partners, values, draws)`.
            controls: `(partners, controls, draws)`.
            log_weights: `(partners, draws)`, or `None` without importance weights.
            is_counted: `(draws,)`, which is false for the spare draws that fill the last block.
        """
        size, limits = values.shape[1], jnp.finfo(values.dtype)
        is_binary = ((values == 0) | (values == 1) | ~is_counted[None, None]).all((0, 2))
        terms = jnp.concatenate([values, controls, jnp.ones_like(values[:, :1])], axis=1)
        # Log-sizes are clipped to this, since a factor that brought the most extreme values to 1
        # would itself overflow.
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
        # A quantity of only zeros has no size, so it takes its unit from the largest weight.
        is_zero = (terms == 0).all((0, 2))
        log_unit = log_unit_of(
            jnp.where(is_zero, jnp.maximum(logs.max(), limits.min / 2), log_size)
        )
        # One factor applies both the weight and the unit. The partners are then averaged.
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
            draws=count,
            log_unit=log_unit,
            sums=sums,
            lost=0 * sums,
            squares=long_sum(deviations[:size] ** 2),
            all_cross=cross,
            is_binary=is_binary,
            is_zero=is_zero,
        )

    def emptied(self) -> "Tally":
        """Turn a tally whose arrays are all zeros into that of no draws, which a merge ignores.

        The scan over the blocks starts from this. Its units are the lowest, so that any block's
        win, and its flags become true, since no draw has yet contradicted them.
        """
        lowest = jnp.finfo(self.log_unit.dtype).min / 2
        return self._replace(
            log_unit=self.log_unit + lowest, is_binary=~self.is_binary, is_zero=~self.is_zero
        )

    def _in_unit(self, log_unit: Array) -> "Tally":
        """Return the same tally in the units `exp(log_unit)`, so that `merge` can add two."""
        factor = jnp.exp(jnp.minimum(self.log_unit - log_unit, _LARGEST_LOG_FACTOR))
        size = len(self.squares)
        return self._replace(
            log_unit=log_unit,
            sums=self.sums * factor,
            lost=self.lost * factor,
            squares=self.squares * factor[:size] ** 2,
            all_cross=self.all_cross * outer(factor, factor[size:]),
        )

    def merge(self, block: "Tally") -> "Tally":
        """Return the tally of these draws together with those of `block`, which has at least one.

        Each quantity takes the larger of its two units, unless one side holds only zeros. The sums
        are compensated, as in Kahan's method. The scatters add, with `n m / (n + m)` times the
        product of the differences between the means of the `n` old draws and the `m` new ones.
        """
        log_unit, size = jnp.maximum(self.log_unit, block.log_unit), len(self.squares)
        log_unit = jnp.where(self.is_zero & ~block.is_zero, block.log_unit, log_unit)
        log_unit = jnp.where(block.is_zero & ~self.is_zero, self.log_unit, log_unit)
        old, new = self._in_unit(log_unit), block._in_unit(log_unit)
        count, term = old.draws + new.draws, new.sums + old.lost
        sums = old.sums + term
        shift = new.sums / new.draws - ratio(old.sums, old.draws)
        pairs = old.draws / count * new.draws
        return Tally(
            draws=count,
            log_unit=log_unit,
            sums=sums,
            lost=lax.stop_gradient(term - (sums - old.sums)),
            squares=old.squares + (new.squares + pairs * shift[:size] * shift[:size]),
            all_cross=old.all_cross + (new.all_cross + outer(pairs * shift, shift[size:])),
            is_binary=old.is_binary & new.is_binary,
            is_zero=old.is_zero & new.is_zero,
        )

    @property
    def totals(self) -> Array:
        """The sums `(values,)` of the weighted values, in their units."""
        return self.sums[: len(self.squares)]

    @property
    def companion_totals(self) -> Array:
        """The sums `(companions,)` of the weighted controls and the weights, in their units.

        `estimate` corrects the values by the controls' means, and may divide by the mean weight.
        """
        return self.sums[len(self.squares) :]

    @property
    def cross(self) -> Array:
        """The scatter `(values, companions)` between the values and the companions.

        `estimate` needs it to regress the values on the controls, and for the error of a ratio to
        the weights.
        """
        return self.all_cross[: len(self.squares)]

    @property
    def companion_cross(self) -> Array:
        """The scatter `(companions, companions)` among the companions.

        `estimate` needs it to whiten the controls, and for the error of a ratio to the weights.
        """
        return self.all_cross[len(self.squares) :]

    def effective_size(self, n: float) -> Array:
        """Return `sum(w)**2 / sum(w**2)` for `n` draws, as `n / (1 + var(w) / mean(w)**2)`.

        This is the effective sample size of the importance weights `w`, which are the last
        companion. Without weights it is `n`.
        """
        return n / (1 + self.all_cross[-1, -1] / n / (self.sums[-1] / n) ** 2)
