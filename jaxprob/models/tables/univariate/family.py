"""A family from a few functions of one number."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.tables.univariate.column import Column, Parameters
from jaxprob.models.tables.univariate.model import Univariate
from jaxprob.numerics.algebra.linalg import einsum
from jaxprob.numerics.columns import column_means, standardize
from jaxprob.numerics.constraints.domains import DOMAINS
from jaxprob.numerics.functions.logspace import safe_log
from jaxprob.numerics.functions.tails import Tails
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.family import Family
from jaxprob.protocol.support import Support
from jaxprob.runtime.errors import NotDefined, one_of

_CONSTRAINTS = "real", "positive", "unit", "angle"
# A density of angles is integrated by Gauss-Legendre quadrature on this many nodes.
_NODES = 96
_NEEDED_FOR = {
    "sample": "sample, and impute with a key, need",
    "mean": "mean, covariance, and impute without a key, need",
    "variance": "covariance needs",
}


class univariate(Family[Univariate]):
    """A family of independent columns, from functions of one entry. Its models are `Univariate`.

    The functions are traced by JAX, on scalars. `p` is a dict of the parameters.

    Args:
        name: for messages and files.
        log_prob: `(p, x)`, the normalised log-density.
        parameters: from each name to `"real"`, `"positive"`, `"unit"` or `"angle"`.
        support: of the data: one of those, `"nonnegative"` or `"count"`.
        statistics: `(x)`, a tuple of numbers.
        estimate: `(m)`, the parameters, from the weighted means of those.
        exact: whether that is the maximum of the likelihood. If not, it starts Newton's steps.
        sample: `(key, p)`, one draw. For `sample`, and `impute` with a key.
        mean: `(p)`. For `mean`, and `impute` without a key. Of an angle, `E[exp(1j x)]`.
        variance: `(p)`. For `covariance`.

    >>> rayleigh = jp.univariate(
    ...     "rayleigh",
    ...     lambda p, x: jnp.log(x / p["scale"] ** 2) - (x / p["scale"]) ** 2 / 2,
    ...     {"scale": "positive"},
    ...     support="positive",
    ...     statistics=lambda x: (x * x,),
    ...     estimate=lambda m: {"scale": jnp.sqrt(m[0] / 2)},
    ... )
    >>> jp.fit(jax.random.key(0), rayleigh, [6.0, 8.0]).model.parameters["scale"].tolist()
    [5.0]
    """

    def __init__(
        self,
        name: str,
        log_prob: Callable[[Parameters, Array], Array],
        parameters: Mapping[str, str],
        *,
        support: str,
        statistics: Callable[[Array], Any],
        estimate: Callable[[Any], Parameters],
        exact: bool = True,
        sample: Callable[[Array, Parameters], Array] | None = None,
        mean: Callable[[Parameters], Array] | None = None,
        variance: Callable[[Parameters], Array] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"name must be text, not {name!r}")
        is_named = isinstance(parameters, Mapping) and all(isinstance(a, str) for a in parameters)
        if not is_named or not parameters:
            raise TypeError("parameters must be a dict such as {'scale': 'positive'}")
        for parameter, constraint in parameters.items():
            one_of(f"the constraint of {parameter!r}", constraint, _CONSTRAINTS)
        one_of("support", support, (*_CONSTRAINTS, "nonnegative", "count"))
        one_of("exact", exact, (False, True))
        self._name, self._support_name, self._is_exact = name, support, exact
        self._constraints = tuple(sorted(parameters.items()))
        self._log_prob, self._statistics, self._estimate = log_prob, statistics, estimate
        given: dict[str, Any] = {"sample": sample, "mean": mean, "variance": variance}
        self._extras = {role: function for role, function in given.items() if function is not None}
        self._identity = name, support, exact, self._constraints, *self._extras, self._fingerprint()

    @property
    def name(self) -> str:
        """As it was given."""
        return self._name

    def __repr__(self) -> str:
        return f"{self.name}()"

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, univariate) and self._identity == other._identity

    def _fingerprint(self) -> str:
        """Of what the functions compute, so that the same ones made again compile nothing."""

        def everything(p: Parameters, x: Array, key: Array) -> Any:
            statistics = self._statistics(x)
            estimates = self._estimate(statistics)
            if not isinstance(estimates, Mapping) or estimates.keys() != p.keys():
                raise ValueError(f"estimate must give a dict with the keys {list(p)}")
            found = {"log_prob": self._log_prob(p, x), "estimate": dict(estimates)} | {
                name: function(key, p) if name == "sample" else function(p)
                for name, function in self._extras.items()
            }
            for name, value in found.items():
                if value is None or any(map(jnp.ndim, jax.tree.leaves(value))):
                    raise ValueError(f"{name} must give scalars, since it is given scalars")
            return found, statistics

        scalar = jax.ShapeDtypeStruct((), working_dtype())
        p = {name: scalar for name, _ in self._constraints}
        with jax.core.eval_context():
            lowered = jax.jit(everything).lower(p, scalar, jax.eval_shape(jax.random.key, 0))
        return hashlib.sha256(lowered.as_text().encode()).hexdigest()

    def optional_function(self, name: str) -> Callable[..., Array]:
        if name not in self._extras:
            raise NotDefined(
                f"{_NEEDED_FOR[name]} a function that {self} lacks: pass {name}= to univariate"
            )
        return self._extras[name]

    def data_support(self) -> Support:
        return Support.of_table(self._support_name)

    def start_features(self, block: Block, weights: Array) -> Array:
        """In coordinates in which all components are about as wide."""
        x = block.values
        if self._support_name == "angle":
            points = 2**0.5 * jnp.concatenate([jnp.cos(x), jnp.sin(x)], 1)
            return points - column_means(points, weights)[None]
        if self._support_name in ("count", "nonnegative"):
            least = 1 if self._support_name == "count" else column_means(x, weights)[None] / 1e3
            return standardize(jnp.log(x + least + jnp.finfo(x.dtype).tiny), weights)
        return standardize(DOMAINS[self._support_name].to_line(x), weights)

    def start(self, key: Array, x: Array, weights: Array) -> Univariate:
        def of_column(values: Array) -> Parameters:
            counted = jnp.where(jnp.isnan(values), 0, weights)
            values = jnp.where(
                counted > 0, values, DOMAINS[self.data_support().values.domain].stand_in
            )
            means = jax.tree.map(
                lambda terms: einsum("r,r...->...", counted / counted.sum(), terms.astype(x.dtype)),
                jax.vmap(self._statistics)(values),
            )
            anywhere = {
                name: DOMAINS[constraint].from_line(jnp.zeros((), x.dtype))
                for name, constraint in self._constraints
            }
            return Column(self, anywhere).settled(self._estimate(means))[0]

        return Univariate(jax.vmap(of_column, 1)(x), self)

    def log_tails(self, parameters: Parameters, row: Array) -> Tails:
        """Return the tails at `row` `(d,)`. A user gives none, but a circle can be integrated over."""
        if self._support_name != "angle":
            raise NotDefined(f"residuals need a distribution function, which {self} lacks")
        # The arcs run from -pi and to pi, as angles are usually wrapped.
        row = row - 2 * np.pi * jnp.round(row / (2 * np.pi))
        nodes, weights = (
            jnp.asarray(a, row.dtype) for a in np.polynomial.legendre.leggauss(_NODES)
        )
        density = jax.vmap(self._log_prob)

        def log_integral(low: Array, high: Array) -> Array:
            half = (high - low) / 2
            logs = jax.vmap(lambda node: density(parameters, low + half * (1 + node)))(nodes)
            return safe_log(half * (weights[:, None] * jnp.exp(logs)).sum(0))

        ends = jnp.full_like(row, np.pi)
        return Tails.continuous(log_integral(-ends, row), log_integral(row, ends))
