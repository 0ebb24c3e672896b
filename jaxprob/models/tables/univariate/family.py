"""The `univariate` family, which a user builds from a few functions of one number.

`shipped.py` builds the package's own in the same way. The models are `Univariate` (`model.py`),
whose columns are independent. With `p` for a dict of one column's parameters, the family holds
`log_prob(p, x)`, `statistics(x)`, and `estimate(means)`, which gives `p` from the means of those
statistics. `_extras` has any of the optional `sample`, `mean` and `variance`. `constraints` pairs
each parameter's name with its domain, and `_support_name` is the domain of the data. A *domain* is
a set of allowed values, such as `"positive"`. Its entry in `DOMAINS` maps it `to_line` and back
`from_line`, and has a `stand_in`: one valid value, to put in place of a missing one.

A family is part of the key of every compiled program that uses it. So it is hashed and compared by
its `_identity`: two families are equal if their options are, and their functions trace to the same
program, even if those are different Python objects.
"""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.tables.univariate.column import Column, Density, Parameters
from jaxprob.models.tables.univariate.exactness import estimate_is_exact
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
from jaxprob.protocol.verb import guards_lifted
from jaxprob.runtime.errors import NotDefined, one_of, tracing_users_function

# The domains that a parameter may have: those of one number that a free step can move within.
_CONSTRAINTS = "real", "positive", "unit", "angle"
# A density of angles is integrated by Gauss-Legendre quadrature on this many nodes.
_NODES = 96
# For each optional function, how the error begins when a verb needs it and the family lacks it.
_NEEDED_FOR = {
    "sample": "sample, and impute with a key, need",
    "mean": "mean, covariance, and impute without a key, need",
    "variance": "covariance needs",
}


class univariate(Family[Univariate], Density):
    """A family of independent columns, from functions of one entry. Its models are `Univariate`.

    Write the functions for one number, with `jax.numpy` in place of NumPy. `p` is a dict of the
    parameters.

    Args:
        name: for messages and files.
        log_prob: `(p, x)`, the normalised log-density.
        parameters: from each name to `"real"`, `"positive"`, `"unit"` or `"angle"`.
        support: of the data: one of those, `"nonnegative"` or `"count"`.
        statistics: `(x)`, a tuple of numbers.
        estimate: `(m)`, the parameters, from the weighted means of those.
        exact: whether that is the maximum of the likelihood. If not, it starts Newton's steps.
            By default the family finds out, by trying `estimate` on a few small samples.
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
        exact: bool | None = None,
        sample: Callable[[Array, Parameters], Array] | None = None,
        mean: Callable[[Parameters], Array] | None = None,
        variance: Callable[[Parameters], Array] | None = None,
    ) -> None:
        """Check the arguments, and trace the functions once to check and to identify them.

        `name` is for messages and files. `parameters` maps each name to its domain, and `support`
        is the domain of the data. `sample(key, p)` gives one draw, and `mean(p)` and `variance(p)`
        its moments. `exact` says whether `estimate` maximises the likelihood. If not, it gives only
        a start, and each M-step is a Newton step. `None` leaves that to `exactness.py`.
        """
        if not isinstance(name, str) or not name:
            raise TypeError(f"name must be text, not {name!r}")
        is_named = isinstance(parameters, Mapping) and all(isinstance(a, str) for a in parameters)
        if not is_named or not parameters:
            raise TypeError("parameters must be a dict such as {'scale': 'positive'}")
        for parameter, constraint in parameters.items():
            one_of(f"the constraint of {parameter!r}", constraint, _CONSTRAINTS)
        one_of("support", support, (*_CONSTRAINTS, "nonnegative", "count"))
        one_of("exact", exact, (None, False, True))
        self._name, self._support_name = name, support
        self.constraints = tuple(sorted(parameters.items()))
        self.log_prob, self.statistics, self.estimate = log_prob, statistics, estimate
        given: dict[str, Any] = {"sample": sample, "mean": mean, "variance": variance}
        self._extras = {role: function for role, function in given.items() if function is not None}
        with guards_lifted(), tracing_users_function(f"each function of {self}"):
            fingerprint = self._fingerprint()
            self.is_exact = estimate_is_exact(self, fingerprint) if exact is None else exact
        self._identity = name, support, self.is_exact, self.constraints, *self._extras, fingerprint

    @property
    def name(self) -> str:
        """The name that the family was given, by which messages and files refer to it."""
        return self._name

    def __repr__(self) -> str:
        """Show the family as a call of its name, such as `gamma()`."""
        return f"{self.name}()"

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, univariate) and self._identity == other._identity

    def _fingerprint(self) -> str:
        """Return a hash of what the functions compute, so that equal ones share compiled programs.

        It is the hash of the text of one program that calls them all, which is lowered but never
        compiled. The hash becomes part of `_identity`.
        """

        def everything(p: Parameters, x: Array, key: Array) -> Any:
            """Call the user's functions on scalars, and raise if a result has the wrong form."""
            statistics = self.statistics(x)
            estimates = self.estimate(statistics)
            if not isinstance(estimates, Mapping) or estimates.keys() != p.keys():
                raise ValueError(f"estimate must give a dict with the keys {list(p)}")
            results = {"log_prob": self.log_prob(p, x), "estimate": dict(estimates)} | {
                name: function(key, p) if name == "sample" else function(p)
                for name, function in self._extras.items()
            }
            for name, value in results.items():
                if value is None or any(map(jnp.ndim, jax.tree.leaves(value))):
                    raise ValueError(f"{name} must give scalars, since it is given scalars")
            return results, statistics

        scalar = jax.ShapeDtypeStruct((), working_dtype())
        p = {name: scalar for name, _ in self.constraints}
        with jax.core.eval_context():
            lowered = jax.jit(everything).lower(p, scalar, jax.eval_shape(jax.random.key, 0))
        return hashlib.sha256(lowered.as_text().encode()).hexdigest()

    def optional_function(self, name: str) -> Callable[..., Array]:
        """Return the function `name` of `_extras`, or raise an error that says who needs it."""
        if name not in self._extras:
            raise NotDefined(
                f"{_NEEDED_FOR[name]} a function that {self} lacks: pass {name}= to univariate"
            )
        return self._extras[name]

    def data_support(self) -> Support:
        """Describe the data that it takes: a table of any width, of values in its support."""
        return Support.of_table(self._support_name)

    def start_features(self, block: Block, weights: Array) -> Array:
        """Return the features by which k-means groups the weighted rows, to start a mixture.

        `block.values` is `(rows, d)`, and `weights` `(rows,)`. The features are centred coordinates
        in which all components are about as wide. Angles become points on a circle. Counts and
        other values that may be zero become logarithms, after a small shift. The rest are mapped
        from their domain to the whole line.
        """
        x = block.values
        if self._support_name == "angle":
            points = 2**0.5 * jnp.concatenate([jnp.cos(x), jnp.sin(x)], 1)
            return points - column_means(points, weights)[None]
        if self._support_name in ("count", "nonnegative"):
            least = 1 if self._support_name == "count" else column_means(x, weights)[None] / 1e3
            return standardize(jnp.log(x + least + jnp.finfo(x.dtype).tiny), weights)
        return standardize(DOMAINS[self._support_name].to_line(x), weights)

    def start(self, key: Array, x: Array, weights: Array) -> Univariate:
        """Return one first component: each column of `x` `(n, d)` at the family's `estimate`.

        `weights` `(n,)` picks out the component's group of rows. The start needs no random `key`.
        """

        def of_column(values: Array) -> Parameters:
            """Return the estimate from one column's observed `values` `(n,)`.

            `Column.settled` clips it into the domains. If it is not finite, each parameter falls
            back to the middle of its domain: 0, 1 or 0.5.
            """
            counted = jnp.where(jnp.isnan(values), 0, weights)
            # Entries of no weight get a harmless value, so that their statistics are finite.
            values = jnp.where(
                counted > 0, values, DOMAINS[self.data_support().values.domain].stand_in
            )
            means = jax.tree.map(
                lambda terms: einsum("r,r...->...", counted / counted.sum(), terms.astype(x.dtype)),
                jax.vmap(self.statistics)(values),
            )
            fallback = {
                name: DOMAINS[constraint].from_line(jnp.zeros((), x.dtype))
                for name, constraint in self.constraints
            }
            return Column(self, fallback).settled(self.estimate(means))[0]

        return Univariate(jax.vmap(of_column, 1)(x), self)

    def log_tails(self, parameters: Parameters, row: Array) -> Tails:
        """Return the log-probabilities below and above each angle of `row` `(d,)`, for residuals.

        A user gives no distribution function, so the density under `parameters` `(d,)` is
        integrated by Gauss-Legendre quadrature. That is done only for angles, and any other support
        raises.
        """
        if self._support_name != "angle":
            raise NotDefined(f"residuals need a distribution function, which {self} lacks")
        # The arcs run from -pi and to pi, as angles are usually wrapped.
        row = row - 2 * np.pi * jnp.round(row / (2 * np.pi))
        nodes, weights = (
            jnp.asarray(a, row.dtype) for a in np.polynomial.legendre.leggauss(_NODES)
        )
        density = jax.vmap(self.log_prob)

        def log_integral(low: Array, high: Array) -> Array:
            """Return the log of each column's probability between the angles `low` and `high`."""
            half = (high - low) / 2
            logs = jax.vmap(lambda node: density(parameters, low + half * (1 + node)))(nodes)
            return safe_log(half * (weights[:, None] * jnp.exp(logs)).sum(0))

        ends = jnp.full_like(row, np.pi)
        return Tails.continuous(log_integral(-ends, row), log_integral(row, ends))
