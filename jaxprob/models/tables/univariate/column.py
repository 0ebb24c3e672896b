"""One column of one component: its statistics and its M-step. Every parameter is a scalar."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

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
# Newton's step takes at least this share of the expected curvature, which also serves at a kink.
_LEAST_CURVATURE = 0.8
# Below this, a parameter that has no units no longer moves the density.
_LEAST_INFORMATION = 1e-9


class Density(Protocol):
    """What its columns and models use of a `univariate` family."""

    _constraints: tuple[tuple[str, str], ...]
    _support_name: str
    _is_exact: bool
    _log_prob: Callable[[Parameters, Array], Array]
    _statistics: Callable[[Array], Any]
    _estimate: Callable[[Any], Parameters]

    def optional_function(self, name: str) -> Callable[..., Array]: ...

    def data_support(self) -> Support: ...

    def log_tails(self, parameters: Parameters, row: Array) -> Any: ...


class Derivatives(NamedTuple):
    """Of the log-density, in steps along each parameter's domain."""

    gradient: Array
    curvature: Array  # minus the Hessian
    squares: Array  # of the gradient


class Column(NamedTuple):
    family: Density
    parameters: Parameters

    @property
    def _zeros(self) -> Array:
        return jnp.zeros_like(jnp.stack(list(self.parameters.values())))

    @property
    def _is_real(self) -> Array:
        return jnp.array([constraint == "real" for _, constraint in self.family._constraints])

    def _moved(self, steps: Array) -> Parameters:
        return {
            name: DOMAINS[constraint].move(self.parameters[name], steps[index])
            for index, (name, constraint) in enumerate(self.family._constraints)
        }

    def _log_prob(self, steps: Array, x: Array) -> Array:
        return self.family._log_prob(self._moved(steps), x)

    def information(self) -> Information:
        """With a ridge at the size of its rounding."""
        fixed = Column(self.family, lax.stop_gradient(self.parameters))
        found = fisher_information(fixed._log_prob, self._zeros, self.family.data_support())
        sizes = diagonal(found.matrix)
        least = jnp.where(self._is_real, sizes == 0, _LEAST_INFORMATION)
        return found._replace(matrix=found.matrix + diagonal_matrix(rounding_of(sizes) / 4 + least))

    def statistics(self, x: Array) -> Any:
        if self.family._is_exact:
            return self.family._statistics(x)
        both = jax.jacfwd(lambda steps: (jax.jacfwd(self._log_prob)(steps, x),) * 2, has_aux=True)
        hessian, gradient = both(self._zeros)
        found = Derivatives(gradient, *lax.stop_gradient((-hessian, gradient**2)))
        # A row that this component cannot have made has no weight, but would spread its NaN.
        return jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(leaf), leaf, 0), found)

    def m_step(self, means: Any) -> tuple[Parameters, Array]:
        """Also gives whether it has collapsed."""
        if self.family._is_exact:
            return self.settled(self.family._estimate(means))
        found = self.information()
        following, has_failed = self.settled(self._moved(self._newton_step(means, found.matrix)))
        scatter = means.squares - means.gradient**2
        is_point = found.is_narrow & (scatter <= 8 * rounding_of(means.squares)).all()
        is_point &= self.family.data_support().values.kind != "count"
        return choose(is_point, self.parameters, following), has_failed | is_point

    def _newton_step(self, means: Derivatives, information: Array) -> Array:
        """No parameter moves by more than a factor of e, a radian or its standard deviation."""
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
        """`estimates` within their bounds, or for NaN these parameters; and any collapse."""
        following, is_on_bound = {}, jnp.bool_(False)
        for name, constraint in self.family._constraints:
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
