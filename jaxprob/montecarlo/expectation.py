"""`jaxprob.montecarlo.estimate`: expectations from random draws, in constant memory.

The draws go through in *blocks*. Each block's sums are merged into a `Tally`
(`montecarlo/tally.py`), and under importance weights its largest terms go into a `Maxima`
(`montecarlo/pareto.py`), which shows whether their tail is too heavy.

The pytree that the user's `g` returns is flattened into a vector of *values*. A draw's *partners*
are itself and any antithetic twin. A *control* is a quantity with a known mean of zero, on which
the values are regressed to lower their variance. `_Functions` holds the user's `g` and `sampler`,
and any `antithetic`, `control` and `log_weight`, as `estimate` describes them. With
`self_normalize` the estimate is divided by the mean importance weight, for weights that are known
only up to a factor.

The result is an `Estimate`: a named tuple of `value`, `standard_error`, `lower`, `upper` and
`effective_sample_size`, with three more attributes outside the tuple. Its `_Doubts` decide the
warnings: `is_noisy` says that some value has the relative error of under 20 draws, and
`heavy_shape` is a *Pareto k* that is clearly above 1/2, or else 0. That k is the shape of a tail,
whose variance is infinite above 1/2.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxprob.montecarlo.pareto import Maxima
from jaxprob.montecarlo.tally import Tally
from jaxprob.numerics.algebra.linalg import diagonal, matmul, outer, precision_cholesky
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import draw_plan, zeros_like_result
from jaxprob.numerics.functions.logspace import ratio, safe_log
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import DataWarning, checked_key, one_of, warn, whole_number
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import if_concrete, is_traced

# An estimate that rests on fewer draws than this has no standard error to speak of.
_FEWEST_EFFECTIVE = 20


class _Fields(NamedTuple):
    """The tuple inside `Estimate`, whose class is separate so that it can add attributes."""

    value: Any
    standard_error: Any
    lower: Any
    upper: Any
    effective_sample_size: Array


@jax.tree_util.register_pytree_node_class
class Estimate(_Fields):
    """What `estimate` returns: a named tuple of five. The first four are shaped as `g`'s value.

    Attributes:
        value, standard_error: the estimate, and its standard deviation.
        lower, upper: the interval. It is Wilson's for an event, so it has a width also when the
            event was never seen; otherwise it is the normal one.
        effective_sample_size: `sum(w)**2 / sum(w**2)` for importance weights, and else `n`.
        log_value: the logarithm of `value`, also where that underflows or overflows.
        pareto_k: the shape of the importance weights' upper tail. Their variance is infinite above
            0.5, and they are bounded below 0. It is `-inf` when there is no tail to fit: without
            weights, with equal ones, or with fewer than 50 draws.
        value_pareto_k: the same for the weights times `abs(g)`, shaped as `value`. The interval
            depends on this one, which is low for a sampler that is aimed at a rare event.

    The last three are no part of the tuple.

    >>> never = jp.montecarlo.estimate(jax.random.key(0), lambda z: z > 9, jax.random.normal, 1000)
    >>> float(never.value), round(float(never.upper), 4)
    (0.0, 0.0038)
    """

    log_value: Any = None
    pareto_k: Any = None
    value_pareto_k: Any = None

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        """Give JAX the five fields and then the three attributes, so that `jit` keeps all."""
        return (*self, self.log_value, self.pareto_k, self.value_pareto_k), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "Estimate":
        """Rebuild an estimate for JAX from `children`: five fields, then three attributes."""
        result = cls(*children[:-3])
        result.log_value, result.pareto_k, result.value_pareto_k = children[-3:]
        return result


class _Doubts(NamedTuple):
    """The signs that an interval from importance weights cannot be trusted."""

    is_noisy: Array  # whether some value has the error of one that rests on few draws
    heavy_shape: Array  # the largest Pareto k that is clearly above 1/2, or else 0


class _Progress(NamedTuple):
    """What is kept from one block of draws to the next."""

    tally: Tally  # the sums of the draws so far
    maxima: Maxima | None  # their largest sizes, only under importance weights
    block: Array  # the index of the next block


class _Functions(NamedTuple):
    """The user's functions, which `estimate` describes. Each takes one draw, or one key."""

    g: Callable[[Any], Any]
    sampler: Callable[[Array], Any]
    antithetic: Callable[[Any], Any] | None
    control: Callable[[Any], Any] | None
    log_weight: Callable[[Any], Array] | None


@verb
def estimate(
    key: Array,
    g: Callable[[Any], Any],
    sampler: Callable[[Array], Any],
    n: int,
    *,
    antithetic: Callable[[Any], Any] | None = None,
    control: Callable[[Any], Any] | None = None,
    log_weight: Callable[[Any], Array] | None = None,
    self_normalize: bool = False,
    level: float = 0.95,
) -> Estimate:
    """Estimate the expectation of `g`, or the probability of an event, from `n` draws.

    Args:
        key: a random key.
        g: maps one draw to a pytree of numbers or booleans.
        sampler: maps a key to one draw.
        n: how many draws. Memory does not grow with it.
        antithetic: maps a draw to a partner with the same distribution, such as `jnp.negative`.
            Each of the `n` draws is averaged with its partner.
        control: maps a draw to a pytree whose expectation is known to be zero. Its best linear
            fit to `g` is taken off.
        log_weight: maps a draw to its log-density under the target less that under the sampler.
            It warns if the weighted values have a tail of infinite variance, or if few draws
            count. Under `jit` and `vmap` it cannot: read `Estimate.value_pareto_k` there.
        self_normalize: divide by the sum of the weights, when they are known only up to a factor.
        level: the coverage of the interval.

    >>> found = jp.montecarlo.estimate(jax.random.key(0), jnp.square, jax.random.normal, 10**5)
    >>> round(float(found.value), 1), round(float(found.standard_error), 3)
    (1.0, 0.004)
    """
    one_of("self_normalize", self_normalize, (False, True))
    if self_normalize and log_weight is None:
        raise ValueError("self_normalize needs log_weight")
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, not {level!r}")
    given = g, sampler, antithetic, control, log_weight
    functions = jax.tree.map(jax.tree_util.Partial, _Functions(*given), is_leaf=callable)
    result, doubts = _estimate(
        checked_key(key), functions, whole_number("n", n, 2), self_normalize, float(level)
    )
    pairs = zip(*map(jax.tree.leaves, (result.value, result.log_value)), strict=True)
    if not is_traced(result) and not all((np.isfinite(a) | np.isfinite(b)).all() for a, b in pairs):
        raise ValueError(
            "the estimate is not finite: g, control or log_weight gave NaN or infinity, "
            "or all weights are zero"
        )
    if log_weight is not None:
        if_concrete(_warn_of_weights, result, doubts, n, self_normalize)
    return result


def _warn_of_weights(result: Estimate, doubts: _Doubts, n: int, self_normalize: bool) -> None:
    """Warn if few draws carry the estimate, or if their tail is too heavy for a variance.

    `estimate` calls this under importance weights, once the `result` of its `n` draws is concrete.
    A small effective sample size warns only with `self_normalize`, or if some value is noisy too.
    """
    size, shape = float(result.effective_sample_size), float(doubts.heavy_shape)
    causes = []
    # A sampler aimed at a rare event has few effective draws, but many that add to the value.
    if (self_normalize or doubts.is_noisy) and size < min(_FEWEST_EFFECTIVE, n / 2):
        causes.append(f"the effective sample size is {size:.3g} of {n:,} draws")
    if shape:
        causes.append(
            f"the weighted draws have a tail with a Pareto k of {shape:.2f}, where above 0.5 the "
            "variance is infinite"
        )
    if causes:
        warn(
            f"{', and '.join(causes)}, so the estimate and its standard error cannot be trusted: "
            "use a wider sampler, or one nearer to the target",
            DataWarning,
        )


def _floats(tree: Any) -> Any:
    """Cast each leaf to the working float type, so that booleans and integers can be averaged."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, working_dtype()), tree)


def _evaluate(functions: _Functions, key: Array) -> tuple[Array, Array, Array]:
    """Make one draw from `key`, and return its values, its controls and its log-weight.

    They are `(partners, values)`, `(partners, controls)` and `(partners,)`. Without the user's
    functions for them, there are no controls and the log-weight is 0.
    """

    def at_draw(draw: Any) -> tuple[Array, Array, Array]:
        """Return the flattened values and controls of one draw, and its scalar log-weight."""
        values, controls = (
            ravel_pytree(_floats(() if function is None else function(draw)))[0]
            for function in (functions.g, functions.control)
        )
        log_weight = _floats(0 if functions.log_weight is None else functions.log_weight(draw))
        return values, controls.astype(values.dtype), log_weight.reshape(())

    draw = functions.sampler(key)
    draws = [draw] if functions.antithetic is None else [draw, functions.antithetic(draw)]
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(at_draw, draws))


@program
def _estimate(
    key: Array, functions: _Functions, n: int, self_normalize: bool, level: float
) -> tuple[Estimate, _Doubts]:
    """Add up `n` draws block by block, and return the estimate with any reasons to doubt it.

    This is the compiled part of `estimate`, and `level` is the coverage of the interval.
    `draw_plan` chooses how many draws go in a block, from the memory that one takes.
    """
    one_draw = jax.eval_shape(functions.sampler, key)
    # `template` is zeros `(values,)`, and `unravel` gives such a vector the form of `g`'s result.
    template, unravel = ravel_pytree(_floats(zeros_like_result(functions.g, one_draw)))
    row_cost = 8 * (template.size + sum(leaf.size for leaf in jax.tree.leaves(one_draw)))
    plan, is_weighted = draw_plan(row_cost, n), functions.log_weight is not None
    size = plan.size * plan.together
    blocks = -(-n // size)

    def evaluate(index: Array, together: int) -> tuple[Array, Array, Array]:
        """Return what `_evaluate` gives for the block at `index`, with a last axis of draws.

        A block joins `together` runs of `plan.size` draws, and each run folds its own number into
        the key. So the draws are the same however many runs a device takes at once.
        """
        numbers = index * together + jnp.arange(together, dtype=jnp.int32)
        keys = jax.vmap(
            lambda number: jax.random.split(jax.random.fold_in(key, number), plan.size)
        )(numbers)
        keys = keys.reshape(-1, *keys.shape[2:])
        return jax.vmap(partial(_evaluate, functions), out_axes=-1)(keys)

    # A ratio of sums cancels unless the values that weigh most are first brought near zero. So with
    # `self_normalize` they are measured from those of the heaviest early draw, and else from zero.
    origin = template
    if self_normalize:
        values, _, log_weights = lax.stop_gradient(evaluate(jnp.int32(0), 1))
        origin = jnp.nan_to_num(values[0, :, log_weights[0].argmax()], posinf=0, neginf=0)

    @jax.jit
    def summarise(index: Array) -> tuple[Tally, Array]:
        """Return the `Tally` of the block at `index`, and its `_log_sizes` for the tails.

        The last block may reach past the `n` draws, and its spare ones are not counted.
        """
        values, controls, log_weights = evaluate(index, plan.together)
        is_counted = jnp.arange(size) < jnp.where(
            index == blocks - 1, n - (blocks - 1) * size, size
        )
        tally = Tally.of(
            values - origin[None, :, None],
            controls,
            log_weights if is_weighted else None,
            is_counted,
        )
        return tally, jnp.where(is_counted[None], _log_sizes(values, log_weights), -jnp.inf)

    def add(state: _Progress, _: None) -> tuple[_Progress, None]:
        """Merge the next block's draws into the tally and any maxima, as one step of the scan.

        `state` holds the tally and any maxima so far, and the index of the next block.
        """
        tally, log_sizes = summarise(state.block)
        maxima = state.maxima and state.maxima.add(state.block, log_sizes)
        return _Progress(state.tally.merge(tally), maxima, state.block + 1), None

    first = jnp.int32(0)
    maxima = Maxima.empty(template.size + 1, n, size, working_dtype()) if is_weighted else None
    start = _Progress(zeros_like_result(summarise, first)[0].emptied(), maxima, first)
    tally, maxima, _ = loops.scan(jax.checkpoint(add, prevent_cse=False), start, length=blocks)[0]
    # The estimate and its error, both in units of `exp(log_unit)`, come from the totals.
    mean, deviation, log_unit = _adjust(tally, float(n), self_normalize)
    # The unit is applied as two square roots, since it alone may be out of range.
    root = jnp.exp(log_unit / 2)
    value, error = mean * root * root + origin, deviation * root * root
    log_value = jnp.where(origin == 0, safe_log(mean) + log_unit, safe_log(value))

    z = jax.scipy.special.ndtri((1 + level) / 2)
    # An event's values are all 0 or 1, and get Wilson's interval. Partners, controls and weights
    # make the estimate no plain share of the draws, so then only an event with no spread does.
    is_plain = functions.antithetic is None and functions.control is None and not is_weighted
    if self_normalize:
        is_event = (deviation == 0) & ((origin == 0) | (origin == 1))
    else:
        is_event = tally.is_binary & (is_plain or deviation == 0)
    lower, upper = _wilson(value, z**2 / float(n))
    # A sampler that never reaches the event says nothing about its probability under the target.
    lower, upper = (jnp.zeros_like(value), jnp.ones_like(value)) if is_weighted else (lower, upper)
    lower, upper = (
        jnp.where(is_event, lower, value - z * error),
        jnp.where(is_event, upper, value + z * error),
    )
    size_in_effect = tally.effective_size(float(n))
    shapes, heavy_shape = _tail_shapes(maxima, template.size, n, self_normalize)
    fields = *map(unravel, (value, error, lower, upper)), size_in_effect
    extras = unravel(log_value), shapes[-1], unravel(shapes[:-1])
    # The relative error of a value that rests on `m` draws is about `1 / sqrt(m)`.
    is_noisy = (_FEWEST_EFFECTIVE**0.5 * deviation > abs(mean)).any()
    return Estimate.tree_unflatten(None, (*fields, *extras)), _Doubts(is_noisy, heavy_shape)


def _log_sizes(values: Array, log_weights: Array) -> Array:
    """Return the logarithms `(values + 1, draws)` of each weighted value's size, and the weight's.

    `values` is `(partners, values, draws)`, and `log_weights` lacks the middle axis. The larger of
    the partners counts. `Maxima` keeps the largest of these, to fit the shape of each one's tail.
    """
    sizes = abs(jnp.concatenate([values, jnp.ones_like(log_weights[:, None])], axis=1))
    # Where the target has no density, `g` need not be defined.
    logs = jnp.log(jnp.where(jnp.isfinite(sizes), sizes, 0)) + log_weights[:, None]
    return lax.stop_gradient(logs.max(0))


def _tail_shapes(
    maxima: Maxima | None, count: int, n: int, self_normalize: bool
) -> tuple[Array, Array]:
    """Return the Pareto k `(count + 1,)` of each weighted value and last of the weights.

    `count` is the number of values, and `n` that of the draws. Also return `_Doubts.heavy_shape`:
    the largest k that matters and lies above 1/2 by more than its standard error, or else 0. The
    weights' own k matters only with `self_normalize`. Without weights `maxima` is `None`, and every
    k is `-inf`.
    """
    if maxima is None:
        return jnp.full(count + 1, -jnp.inf, working_dtype()), jnp.zeros((), working_dtype())
    shapes, errors = maxima.shapes(n)
    is_heavy = shapes > 0.5 + errors
    # The weights' own tail matters only when their sum divides the estimate.
    matters = (jnp.arange(count + 1) < count) | self_normalize
    # Weights that are bounded, or whose variance is clearly finite, are not to blame for a tail.
    may_be_the_weights = shapes[-1] > jnp.maximum(0.5 - 2 * errors[-1], 0)
    return shapes, jnp.where(is_heavy & matters & may_be_the_weights, shapes, 0).max()


def _adjust(tally: Tally, n: float, self_normalize: bool) -> tuple[Array, Array, Array]:
    """Return the estimate `(values,)` from `n` draws, its standard error, and their log unit.

    The true figures are the first two times `exp(log_unit)`. The best linear fit of any controls is
    taken off the mean and off the variance, and `self_normalize` divides both results by the mean
    weight. The tally's companions are the controls, and last the weight. Its `squares`, `cross` and
    `companion_cross` are sums of products of deviations: of each value with itself, of values with
    companions, and among companions.
    """
    mean, others = tally.totals / n, tally.companion_totals / n
    squares, cross, inner = tally.squares, tally.cross, tally.companion_cross
    if self_normalize:
        # By the delta method, a ratio varies as the weighted values less `value` times the weight.
        value = mean / others[-1]
        squares += value * (value * inner[-1, -1] - 2 * cross[:, -1])
        cross -= outer(value, inner[-1])
    if len(others) > 1:
        # Regress the values on the controls. `factor` whitens the controls.
        scale = ratio(jnp.ones_like(others), jnp.sqrt(diagonal(inner)))[:-1]
        # The ridge lets controls repeat each other, or be constant.
        ridge = 16 * jnp.finfo(mean.dtype).eps * jnp.eye(len(scale))
        factor = (
            precision_cholesky((inner[:-1, :-1] * outer(scale, scale) + ridge)[None])[0]
            * scale[None]
        )
        explained = matmul(cross[:, :-1], factor.T)
        mean -= matmul(explained, matmul(factor, others[:-1]))
        squares -= (explained**2).sum(1)
    log_unit, share = tally.log_unit[: len(mean)], jnp.ones_like(others[-1])
    if self_normalize:
        log_unit, share = log_unit - tally.log_unit[-1], 1 / others[-1]
    variance = squares / max(n - len(others), 1)
    deviation = jnp.where(variance <= 0, 0, jnp.sqrt(jnp.where(variance <= 0, 1, variance)))
    return mean * share, deviation * share / n**0.5, log_unit


def _wilson(share: Array, pull: Array) -> tuple[Array, Array]:
    """Return the ends of Wilson's interval for an event that was seen in this `share` of draws.

    `pull` is `z**2 / n`, for `n` draws and the normal quantile `z`. It draws the centre towards
    1/2. Unlike the normal interval, this one has a width even if the event was never seen.
    """
    share = jnp.clip(share, 0, 1)
    reach = jnp.sqrt(pull * (share * (1 - share) + pull / 4))
    lower, upper = ((share + pull / 2 + side * reach) / (1 + pull) for side in (-1, 1))
    return jnp.where(share == 0, 0, lower), jnp.where(share == 1, 1, upper)
