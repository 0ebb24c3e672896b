"""The family `state_space`: the data that it takes, and the models that EM starts from.

`fit` and the wrappers call its methods. `state_space.py` has the model `StateSpace`, and explains
its fields. A start is a *stack*: its arrays have a first axis of `k` components, one for each row
of the sample's weights `(k, rows)`. The sample's values are sequences `(rows, length, d)`, with NaN
for gaps and after the end of a sequence. Each row of the weights is a *group* of sequences. The
family holds the number `m` of hidden `states`, whether the `noise` of the `d` columns is full or
diagonal, and the rule `initial` for the first state.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.models.sequences.linear_gaussian.least_squares import ridge_regression
from jaxprob.models.sequences.linear_gaussian.state_space import StateSpace
from jaxprob.numerics.algebra.linalg import diagonal, diagonal_matrix, factor_of, matmul, outer, svd
from jaxprob.numerics.columns import column_variances, group_means
from jaxprob.numerics.constraints.floors import variance_floor
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.lags import held_through_gaps, shifted
from jaxprob.numerics.limits import MOST_PARAMETERS, require_size
from jaxprob.protocol.blocks import Sample
from jaxprob.protocol.capabilities import HasPriorOption
from jaxprob.protocol.family import Family
from jaxprob.protocol.support import REALS, Support
from jaxprob.runtime.errors import one_of, whole_number

# A start adds this to the variances of standardised values, before it inverts their covariance.
_RIDGE = 1e-3
# A start raises each variance of its two noises by this share, which keeps them from singular.
_SPARE_NOISE = 0.02
# Each group of a start borrows this share of the groups' mean weights, so that none is empty.
_START_SMOOTHING = 0.02
# A start compares a past and a future of at least this many positions each.
_FEWEST_LAGS = 3


@dataclasses.dataclass(frozen=True)
class state_space(Family[StateSpace], HasPriorOption):
    """The family of `StateSpace` models, for series with any entries missing.

    Data is `(n, length, d)`, a list of sequences `(length, d)` of any lengths, or one `(length,)`.

    Args:
        states: how many.
        noise: `"full"`, or `"diag"` for errors of measurement that are independent.
        initial: as in `gaussian_chain`, for the first hidden state.

    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=2000).cumsum() + 3 * rng.normal(size=2000)
    >>> round(float(jp.fit(jax.random.key(0), jp.state_space(1), x).model.noise[0, 0]))
    9
    """

    states: int
    noise: str = "full"
    initial: str | None = None

    def __post_init__(self) -> None:
        """Check the options, and refuse so many states that even one model would be too large."""
        object.__setattr__(self, "states", whole_number("states", self.states, 1))
        self._require_size(1)
        one_of("noise", self.noise, ("full", "diag"))
        one_of("initial", self.initial, (None, "free"))

    def _require_size(self, components: int) -> None:
        """Refuse too many states before a start is traced, which takes time for each of them.

        `components` is the number of models in the stack. `require_size` raises if their square
        matrices would together hold more than `MOST_PARAMETERS` entries.
        """
        # The transition, its covariance and the first covariance are each (states, states).
        entries = 3 * components * self.states**2
        require_size("the matrices of the states", entries, MOST_PARAMETERS, "use fewer states")

    def data_support(self) -> Support:
        """Describe the data for `data/` to read and check: real series, of any width."""
        return Support.of_series(REALS)

    def block_start(self, key: Array, sample: Sample) -> StateSpace:
        """Return the stack that EM starts from, with a model for each group of sequences.

        `_from_subspace` finds each by subspace identification. A group borrows a little of the
        others' weights, so that none is empty.

        `sample.restart` numbers the fit's starts, which differ in the share of the unexplained
        variance that they give to errors of measurement. The first gives a half, and the others
        draw it from `key`, between 0.1 and 0.9.
        """
        self._require_size(len(sample.weights))
        x, weights = lax.stop_gradient((sample.values, sample.weights))
        weights += _START_SMOOTHING * weights.mean(0, keepdims=True)
        drawn = jax.random.uniform(jax.random.fold_in(key, sample.restart), (), x.dtype, 0.1, 0.9)
        share = jnp.where(sample.restart == 0, 0.5, drawn)
        return lax.map(lambda of_group: self._from_subspace(x, of_group, share), weights)

    def _from_subspace(self, x: Array, weights: Array, share: Array) -> StateSpace:
        """Return one model of `x` `(rows, length, d)`, under the sequences' `weights` `(rows,)`.

        This is subspace identification, on standardised columns. The states are the `m`
        combinations of a position's past that best predict its future: the canonical variates of
        the two. Regressions on those states then give the transition and the loadings. Errors of
        measurement get that `share` of what the past leaves unexplained.
        """
        (_, length, d), m = x.shape, self.states
        table, weights = x.reshape(-1, d), jnp.repeat(weights, length)
        mean = group_means(table, weights[None])[0]
        variances = jnp.maximum(column_variances(table, weights), variance_floor(mean**2))
        x = (x - mean[None, None]) * lax.rsqrt(variances)[None, None]
        is_seen, lags = ~jnp.isnan(x).all(2), max(math.ceil(2 * m / d), _FEWEST_LAGS)
        weights = weights * is_seen.ravel()
        weights = ratio(weights, weights.sum())

        def side_by_side(shifts: range) -> Array:
            """Return a row for each position, with the values that lie each of `shifts` before it.

            Beyond the ends of a sequence they are zero, which is the mean.
            """
            copies = [shifted(filled, shift) for shift in shifts]
            return jnp.nan_to_num(jnp.concatenate(copies, 2)).reshape(len(weights), -1)

        def products(left: Array, right: Array) -> Array:
            """Return the weighted mean of `outer(left, right)` over the positions, their rows."""
            return matmul(left.T * weights[None], right)

        def whitening(rows: Array) -> Array:
            """Return the inverse Cholesky factor of the second moments of `rows`, with a ridge."""
            return factor_of(products(rows, rows) + _RIDGE * jnp.eye(rows.shape[1], dtype=x.dtype))

        def fitted(outputs: Array) -> tuple[Array, Array]:
            """Regress `outputs` on the states `z`, and return the slopes and a widened noise.

            The noise is the residuals' covariance, with its diagonal raised to keep it from
            singular.
            """
            slope = ridge_regression(spread, products(z, outputs), _RIDGE**2)
            errors = outputs - matmul(z, slope)
            left = products(errors, errors)
            return slope.T, left + _SPARE_NOISE * diagonal_matrix(
                diagonal(left) + _RIDGE * diagonal(left).mean() + _RIDGE**2
            )

        # Each column holds its last value through a gap, which would otherwise look like a leap to
        # the mean and back.
        filled = jax.vmap(lambda column: held_through_gaps(column[..., None])[..., 0], 2, 2)(x)
        past, future = side_by_side(range(1, lags + 1)), side_by_side(range(0, -lags, -1))
        of_past = whitening(past)
        axes = svd(matmul(matmul(whitening(future), products(future, past)), of_past.T))[2][:m]
        to_states = matmul(axes, of_past).T
        z = matmul(past, to_states)
        spread = products(z, z) + _RIDGE**2 * jnp.eye(m, dtype=x.dtype)
        # The past of the next position, which ends at this one, gives the next state.
        transition, moves = fitted(matmul(side_by_side(range(lags)), to_states))
        loadings, noise = fitted(future[:, :d])
        deviations = jnp.sqrt(variances)
        noise = share * noise * outer(deviations, deviations)
        return StateSpace(
            initial_mean=jnp.zeros(m, x.dtype),
            initial_covariance=spread + moves,
            transition=transition,
            transition_covariance=moves,
            noise=noise if self.noise == "full" else diagonal(noise),
            loadings=loadings * deviations[:, None],
            mean=mean,
            initial_rule=self.initial,
        )
