"""One column of one component of a `Univariate` model: its statistics and its M-step.

`model.py` maps these over the columns, and `family.py` uses `Column.settled` for a start. Every
parameter is a scalar here. An *exact* family has its own statistics and a closed-form estimate. Any
other takes one Newton step in each M-step, from derivatives of its log-density.

Derivatives are taken in *steps*: a vector with an entry for each parameter, in the order of their
sorted names. A step moves its parameter as `Domain.move` does: it adds to a real number or an
angle, to the logarithm of a positive number, or to the log-odds of one between 0 and 1.

A `Column` holds the `family`, which is a `Density`, and a dict of `parameters`. The family's
`constraints` pair each name with its domain, which is the set of values that it may take. The
family's functions are `log_prob(parameters, x)` and `statistics(x)` of one entry, and
`estimate(means)`, which gives parameters from the means of those statistics. Newton's step works
from the `Derivatives` of an entry's log-density: the `gradient`, the `curvature`, which is minus
the Hessian, and the `squares` of the gradient. A column has *collapsed* if its estimate
degenerates, which the fit then reports in its status.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.models.tables.univariate.information import Information, fisher_information
from jaxprob.numerics.algebra.linalg import (
    diagonal,
    diagonal_matrix,
    eigh,
    factor_of,
    matmul,
    outer,
)
from jaxprob.numerics.constraints.domains import DOMAINS
from jaxprob.numerics.constraints.floors import rounding_of
from jaxprob.numerics.execution.branching import choose
from jaxprob.protocol.support import Support

Parameters = dict[str, Array]
"""The values of a family's parameters, by name."""

# Newton's step takes at least this share of the expected curvature. That also serves a density with
# a kink, whose second derivatives show no curvature there.
_LEAST_CURVATURE = 0.8
# With less information than this, a parameter that has no units no longer moves the density. So it
# is added to the information of each such parameter.
_LEAST_INFORMATION = 1e-9


class Density(ABC):
    """What columns and models use of a `univariate` family, which derives from this class.

    `family.py` imports them, so they cannot import the family itself.
    """

    constraints: tuple[tuple[str, str], ...]  # each parameter's name and domain, sorted by name
    _support_name: str  # the values that the data may hold, such as "positive" or "count"
    is_exact: bool  # whether `estimate` gives the maximum of the likelihood
    log_prob: Callable[[Parameters, Array], Array]  # the log-density of one entry
    statistics: Callable[[Array], Any]  # the statistics of one entry
    estimate: Callable[[Any], Parameters]  # the parameters, from the means of those statistics

    @abstractmethod
    def optional_function(self, name: str) -> Callable[..., Array]:
        """Return the user's function `"sample"`, `"mean"` or `"variance"`, or raise if lacking."""

    @abstractmethod
    def data_support(self) -> Support:
        """Describe the data that the family takes: a table of any width, and its allowed values."""

    @abstractmethod
    def log_tails(self, parameters: Parameters, row: Array) -> Any:
        """Return the log-probabilities below and above each entry of `row` `(d,)`, as `Tails`.

        The `parameters` are `(d,)` too. The residuals of an HMM are made from these.
        """


class Derivatives(NamedTuple):
    """The statistics of a family that is not exact: derivatives of its log-density in the steps."""

    gradient: Array  # (parameters,)
    curvature: Array  # (parameters, parameters): minus the Hessian
    squares: Array  # (parameters,): gradient**2, whose mean shows whether the rows differ at all


class Column(NamedTuple):
    """A family, with the scalar parameters of one column of one component."""

    family: Density
    parameters: Parameters

    @property
    def _zeros(self) -> Array:
        """The steps `(parameters,)` that leave the parameters where they are.

        The derivatives of the log-density and the Fisher information are taken at this point.
        """
        return jnp.zeros_like(jnp.stack(list(self.parameters.values())))

    @property
    def _is_real(self) -> Array:
        """Flags `(parameters,)` of the unconstrained parameters, whose steps have units.

        A fixed size means nothing for such a step. So Newton's step limits it by the parameter's
        standard error, and `information` adds no fixed ridge to it.
        """
        return jnp.array([constraint == "real" for _, constraint in self.family.constraints])

    def _moved(self, steps: Array) -> Parameters:
        """Return the parameters after each has moved by its entry of `steps`, within its domain.

        The M-step applies Newton's step by this, and `_log_prob` is differentiated through it.
        """
        return {
            name: DOMAINS[constraint].move(self.parameters[name], steps[index])
            for index, (name, constraint) in enumerate(self.family.constraints)
        }

    def _log_prob(self, steps: Array, x: Array) -> Array:
        """Return the log-density of the entry `x`, once the parameters have moved by `steps`.

        Its derivatives in `steps`, at zero, give Newton's step and the Fisher information.
        """
        return self.family.log_prob(self._moved(steps), x)

    def score_and_gradient(self, x: Array) -> tuple[Array, Array]:
        """Return the log-density of the entry `x`, and its gradient in the steps."""
        return self._log_prob(self._zeros, x), jax.jacfwd(self._log_prob)(self._zeros, x)

    def information(self) -> Information:
        """Return the Fisher information of one entry, which gives the steps their natural scale.

        The result has the `matrix` `(parameters, parameters)`, and a flag `is_narrow` for a density
        that the precision barely resolves. A ridge at the size of its rounding keeps it positive
        definite. A real parameter has units, so no fixed amount suits it: it gets 1 only if it has
        no information at all. No gradient passes through the result.
        """
        fixed = Column(self.family, lax.stop_gradient(self.parameters))
        fisher = fisher_information(fixed._log_prob, self._zeros, self.family.data_support())
        sizes = diagonal(fisher.matrix)
        least = jnp.where(self._is_real, sizes == 0, _LEAST_INFORMATION)
        return fisher._replace(
            matrix=fisher.matrix + diagonal_matrix(rounding_of(sizes) / 4 + least)
        )

    def statistics(self, x: Array) -> Any:
        """Return an exact family's statistics of the entry `x`, or else its `Derivatives`."""
        if self.family.is_exact:
            return self.family.statistics(x)
        # The gradient is returned twice: once to be differentiated again, and once to be kept.
        hessian_and_gradient = jax.jacfwd(
            lambda steps: (jax.jacfwd(self._log_prob)(steps, x),) * 2, has_aux=True
        )
        hessian, gradient = hessian_and_gradient(self._zeros)
        derivatives = Derivatives(gradient, *lax.stop_gradient((-hessian, gradient**2)))
        # A row that this component cannot have made has no weight, but would spread its NaN.
        return jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(leaf), leaf, 0), derivatives)

    def m_step(self, means: Any) -> tuple[Parameters, Array]:
        """Return the next parameters from the `means` of `statistics`, and whether they collapsed.

        An exact family gives `estimate(means)`, and any other takes a Newton step. A continuous
        density has collapsed onto a point if it is too narrow to resolve, and all its rows have the
        same gradient. It then keeps its parameters. `settled` clips either result into the domains,
        and flags one that is not finite or is on a bound.
        """
        if self.family.is_exact:
            return self.settled(self.family.estimate(means))
        fisher = self.information()
        following, has_failed = self.settled(self._moved(self._newton_step(means, fisher.matrix)))
        # `scatter` is the variance of the rows' gradients.
        scatter = means.squares - means.gradient**2
        is_point = fisher.is_narrow & (scatter <= 8 * rounding_of(means.squares)).all()
        is_point &= self.family.data_support().values.kind != "count"
        return choose(is_point, self.parameters, following), has_failed | is_point

    def _newton_step(self, means: Derivatives, information: Array) -> Array:
        """Return the steps `inverse(curvature) @ gradient`, with two safeguards.

        `means` has the mean gradient and curvature over the rows. The curvature is whitened by the
        Fisher `information`, and each eigenvalue is replaced by its size, or by `_LEAST_CURVATURE`
        if that is more. So the step always leads uphill. It is then shortened until no parameter
        moves by more than a factor of e, a radian or, if it is real, its standard error for one
        entry.
        """
        # `factor` whitens the information, which is first scaled to a unit diagonal.
        scale = lax.rsqrt(diagonal(information))
        factor = factor_of(information * outer(scale, scale)) * scale[None]
        curvature = matmul(matmul(factor, lax.stop_gradient(means.curvature)), factor.T)
        values, vectors = eigh(jnp.where(jnp.isfinite(curvature), curvature, 0))
        axes = matmul(vectors.T, factor)
        step = matmul(
            matmul(axes, means.gradient) / jnp.maximum(abs(values), _LEAST_CURVATURE), axes
        )
        reach = abs(lax.stop_gradient(step) / jnp.where(self._is_real, scale, 1)).max()
        return step / jnp.maximum(reach, 1)

    def settled(self, estimates: Parameters) -> tuple[Parameters, Array]:
        """Return `estimates` clipped into their domains, and whether they show a collapse.

        The M-step and the start pass their results through this. If any is not finite, this
        column's own parameters are returned instead. That counts as a collapse, and so does a
        positive or unit parameter near underflow or overflow, unless the data is counts.
        """
        following, is_on_bound = {}, jnp.bool_(False)
        for name, constraint in self.family.constraints:
            value = jnp.asarray(estimates[name], self._zeros.dtype)
            following[name] = DOMAINS[constraint].clip(value)
            if constraint in ("positive", "unit"):
                least = jnp.finfo(value.dtype).tiny / jnp.finfo(value.dtype).eps
                following[name] = jnp.clip(following[name], least, 1 / least)
                is_on_bound |= (value <= least) | (value >= 1 / least)
        is_lost = ~jnp.isfinite(jnp.stack(list(following.values()))).all()
        # The likelihood of counts is bounded, so there a bound is no collapse.
        is_on_bound &= self.family.data_support().values.kind != "count"
        return choose(is_lost, self.parameters, following), is_lost | is_on_bound
