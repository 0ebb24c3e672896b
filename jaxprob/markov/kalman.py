"""The verb `kalman_smoother`: Kalman's filter and smoother, on plain arrays.

It serves users who build the matrices themselves: from a few parameters, from a network, or from
the times between irregular samples. There is one sequence of `T` positions, with `d` observed
columns and `m` states. The recursions are those of a `StateSpace`, which take its parameters as a
`System` (`models/sequences/linear_gaussian/kalman`).
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxprob.data.reading.conversion import read_array
from jaxprob.models.sequences.linear_gaussian.kalman.dynamics import Dynamics, Sensor, Step, reach
from jaxprob.models.sequences.linear_gaussian.kalman.system import System
from jaxprob.models.sequences.linear_gaussian.marginals import GaussianMarginals
from jaxprob.models.sequences.linear_gaussian.state_space.domains import (
    Semidefinite,
    require_density,
)
from jaxprob.numerics.constraints.requirements import require
from jaxprob.numerics.execution.branching import nan_unless
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.parameters.pytree import unstack
from jaxprob.protocol.verb import verb
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import is_near_host, namespace

_COVARIANCES = "initial_covariance", "transition_covariance", "noise"


class KalmanSmoother(NamedTuple):
    """What `kalman_smoother` returns.

    Attributes:
        log_likelihood: `()`, that of all the observed values.
        filtered: the states' `.mean` `(T, m)` and `.covariance` `(T, m, m)`, given the values up to
            each position.
        smoothed: the same, given all the values.

    >>> one = np.eye(1)
    >>> found = jp.markov.kalman_smoother([0.0], one, one, one, one, one, [2.0])
    >>> found.filtered.mean.round(3).tolist()
    [[1.0]]
    """

    log_likelihood: Array
    filtered: GaussianMarginals
    smoothed: GaussianMarginals


@verb
def kalman_smoother(
    initial_mean: ArrayLike,
    initial_covariance: ArrayLike,
    transition: ArrayLike,
    transition_covariance: ArrayLike,
    loadings: ArrayLike,
    noise: ArrayLike,
    x: ArrayLike,
    *,
    state_offset: ArrayLike = 0,
    offset: ArrayLike = 0,
    missing: bool = True,
) -> KalmanSmoother:
    """Filter and smooth one sequence, with gradients in every argument. Batches go by `vmap`.

    The model is `z[t + 1] = transition @ z[t] + state_offset + e` for the states, and
    `x[t] = loadings @ z[t] + offset + u` for the data. Each array of the moves may have a leading
    axis of `T - 1`, and each array of the observations one of `T`. Any covariance may be singular,
    so long as the data has a density. A variance of exactly zero has no gradient.

    Args:
        initial_mean, initial_covariance: `(m,)` and `(m, m)`, of the first state.
        transition, transition_covariance: `(m, m)`; the second is that of `e`.
        loadings: `(d, m)`.
        noise: the covariance `(d, d)` of `u`, or its variances `(d,)` if they do not change in
            time.
        x: `(T, d)`, or `(T,)` for one column, with NaN for missing values.
        state_offset, offset: `(m,)` and `(d,)`, or one number for all their entries.
        missing: whether `x` may have missing values.

    Here a random walk is sampled at the times 0, 1 and 4, with no noise, and the middle is missing.

    >>> one, waits = np.eye(1), np.reshape([1.0, 3.0], (2, 1, 1))
    >>> found = jp.markov.kalman_smoother([0.0], one, one, waits, one, [0.0], [0.0, np.nan, 8.0])
    >>> [round(array[1].item(), 3) for array in found.smoothed]
    [2.0, 0.75]
    """
    given = {
        "x": x,
        "initial_mean": initial_mean,
        "initial_covariance": initial_covariance,
        "transition": transition,
        "transition_covariance": transition_covariance,
        "state_offset": state_offset,
        "loadings": loadings,
        "noise": noise,
        "offset": offset,
    }
    arrays = _shaped(
        {name: read_array(given[name], name).astype(working_dtype()) for name in given}
    )
    readable = {
        name: np.asarray(arrays[name], float) for name in given if is_near_host(arrays[name])
    }
    _check_values(readable)
    if not missing and "x" in readable:
        require("x", readable["x"], ~np.isnan(readable["x"]), "a number, with missing=False")
    step = Step(arrays["transition"], arrays["state_offset"], arrays["transition_covariance"])
    chain = Dynamics(arrays["initial_mean"], arrays["initial_covariance"], step)
    system = System(chain, Sensor(arrays["loadings"], arrays["noise"]), arrays["offset"])
    return _smoothed(system, arrays["x"], np.bool_(missing))


def _shaped(arrays: dict[str, Any]) -> dict[str, Any]:
    """Give `x` its axis of columns and the offsets their entries, and raise on any wrong shape."""
    x, first = arrays["x"], arrays["initial_mean"]
    if x.ndim not in (1, 2) or first.ndim != 1 or not (x.size and first.size):
        raise ValueError(
            f"x must have shape (T, d) or (T,), and initial_mean (m,), not {x.shape} and "
            f"{first.shape}: a batch goes through vmap"
        )
    x = x.reshape(len(x), -1)
    (length, d), m = x.shape, len(first)
    shapes: dict[str, list[tuple[int, ...]]] = {
        "initial_covariance": [(m, m)],
        "transition": [(m, m), (length - 1, m, m)],
        "transition_covariance": [(m, m), (length - 1, m, m)],
        "state_offset": [(m,), (length - 1, m), ()],
        "loadings": [(d, m), (length, d, m)],
        "noise": [(d, d), (length, d, d), (d,)],
        "offset": [(d,), (length, d), ()],
    }
    for name, allowed in shapes.items():
        if arrays[name].shape not in allowed:
            raise ValueError(
                f"for {m} state(s) and x {x.shape}, {name} must have shape "
                f"{' or '.join(map(str, allowed))}, not {arrays[name].shape}"
            )
    numbers = [name for name in shapes if not arrays[name].ndim]
    xp = namespace([arrays[name] for name in numbers])
    return arrays | {"x": x} | {name: xp.full(shapes[name][0], arrays[name]) for name in numbers}


def _check_values(arrays: dict[str, np.ndarray]) -> None:
    """Raise on an invalid value in any of the `arrays`, which are those that NumPy may read.

    Whether the data has a density is judged by the average of the moves.
    """
    if "noise" in arrays and arrays["noise"].ndim == 1:
        arrays = arrays | {"noise": np.diag(arrays["noise"])}
    for name, values in arrays.items():
        known = np.where(np.isnan(values), 0, values) if name == "x" else values
        require(name, known, np.isfinite(known), "a finite number")
        if name in _COVARIANCES and values.size:
            Semidefinite().check(name, values)
    if not {*_COVARIANCES, "transition", "loadings"} <= arrays.keys():
        return
    noise, loadings = (
        array.reshape(-1, *array.shape[-2:]) for array in (arrays["noise"], arrays["loadings"])
    )
    require_density(noise[0], loadings[0], arrays["initial_covariance"], "initial_covariance")
    moves = [arrays["transition"], arrays["transition_covariance"]]
    if all(array.size for array in moves):
        usual: Any = (array.mean(0) if array.ndim == 3 else array for array in moves)
        later = np.broadcast_arrays(noise, loadings @ loadings.mT)[0]
        require_density(later, loadings, np.asarray(reach(*usual)[-1]), "transition_covariance")


@program
def _smoothed(system: System, x: Array, missing: Any) -> KalmanSmoother:
    """Run the filter and the smoother. All is NaN if a traced `x` has an invalid value."""
    found = system.filter(x[None])
    result = KalmanSmoother(found.log_likelihoods, found.filtered(), found.smoothed())
    return nan_unless((jnp.isfinite(x) | (missing & jnp.isnan(x))).all(), unstack(result))
