"""Pictures of values along steps, time or draws.

They are `history`, `sources`, `marginals` and `estimate` of `jaxprob.plot`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, ScalarFormatter

from jaxprob.models.sequences.linear_gaussian.marginals import GaussianMarginals
from jaxprob.montecarlo.expectation import Estimate
from jaxprob.plot.canvas import (
    Names,
    add_legend,
    as_table,
    axes_or_current,
    name_ticks,
    names_for,
    require_kind,
)
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.titles import column_names
from jaxprob.protocol.verb import verb

# With more lines than this, `marginals` has no legend.
_MOST_IN_A_LEGEND = 10
# With more signals than this and than samples, the table must be on its side.
_MOST_WIDE_SIGNALS = 64


@verb
def history(fit: Fit, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw the objective after each step of a fit, or of each fit in a batch.

    The objective is the log-likelihood, plus any prior's log-density. `label` names the lines in a
    legend, and `ax` is where to draw, by default the current axes.

    >>> fit = jp.em(jp.Poisson([1.0]), [2, 6], max_steps=3, tol=0)
    >>> jp.plot.history(fit).lines[0].get_xdata().tolist()
    [1, 2, 3]
    """
    steps, ax = np.ravel(require_kind(fit, Fit, "history").steps), axes_or_current(ax)
    for count, values in zip(steps, np.reshape(fit.history, (len(steps), -1)), strict=True):
        ax.plot(np.arange(1, count + 1), values[:count], ".-" if count < 50 else "-", label=label)
        label = None  # a batch gets one entry in the legend
    if ax.get_xscale() == "linear":
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if isinstance(formatter := ax.yaxis.get_major_formatter(), ScalarFormatter):
        formatter.set_useOffset(False)
    ax.set(xlabel="step", ylabel="objective")
    return ax


@verb
def sources(
    signals: Any, rate: float | None = None, names: Names = None, *, ax: Axes | None = None
) -> Axes:
    """Draw the columns of `signals` `(n, k)`, one under another, each scaled to its own range.

    Args:
        signals: sources, or the channels that mix them.
        rate: samples in a second.
        names: one for each column; by default a frame's own, or numbers.
        ax: where to draw.

    >>> len(jp.plot.sources(np.eye(3), rate=100).lines)
    3
    """
    table = as_table(signals, "signals")
    if table.shape[1] > max(len(table), _MOST_WIDE_SIGNALS):
        raise ValueError(f"signals has shape {table.shape}: each row is a sample, so transpose it")
    labels = names_for((column_names(signals) or None) if names is None else names, table.shape[1])
    if rate is not None and not rate > 0:
        raise ValueError(f"rate must be above 0, not {rate!r}")
    low, high, ax = np.fmin.reduce(table), np.fmax.reduce(table), axes_or_current(ax)
    # Each signal fills 90% of a strip of height 1, and the strips go downwards.
    scaled = 0.9 * (table - (low + high) / 2) / np.where(high > low, high - low, 1)
    offsets = -np.arange(len(labels))
    ax.plot(np.arange(len(table)) / (rate or 1), scaled + offsets, linewidth=0.6)
    name_ticks(ax.yaxis, offsets, labels)
    ax.margins(x=0, y=0.02)
    ax.set_xlabel("sample" if rate is None else "seconds")
    return ax


@verb
def marginals(found: Any, names: Names = None, *, ax: Axes | None = None) -> Axes:
    """Draw the result of `markov.marginals`, over the positions.

    Each state gets a line. For a Gaussian chain, each column gets its mean, in a band of two
    standard deviations.

    `found` is that result: the states' probabilities `(length, states)`, or `GaussianMarginals`.
    `names` label the lines, and `ax` is where to draw.

    >>> rain = jp.MarkovChain([1.0, 0.0], [[0.75, 0.25], [0.5, 0.5]])
    >>> len(jp.plot.marginals(jp.markov.marginals(rain, 7), names=["dry", "wet"]).lines)
    2
    """
    is_gaussian = isinstance(found, GaussianMarginals)
    table = as_table(found.mean if is_gaussian else found, "the marginals")
    labels, ax = names_for(names, table.shape[1]), axes_or_current(ax)
    for index, (values, label) in enumerate(zip(table.T, labels, strict=True)):
        (line,) = ax.plot(values, label=label)
        if is_gaussian:
            reach = 2 * np.sqrt(np.asarray(found.covariance)[:, index, index])
            _band(ax, np.arange(len(values)), values - reach, values + reach, line.get_color())
    if len(labels) <= _MOST_IN_A_LEGEND:
        add_legend(ax)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="position", ylabel="value" if is_gaussian else "probability")
    return ax


@verb
def estimate(
    found: Estimate | Sequence[Estimate],
    at: Any = None,
    exact: Any = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw a Monte Carlo estimate inside its interval.

    Args:
        found: an estimate of a vector `(m,)`, or `m` estimates of a number.
        at: `(m,)`, their places along the axis, such as the numbers of draws; by default 0, 1, ...
        exact: the true value, or `m` of them, to draw dashed.
        ax: where to draw.

    >>> runs = [jp.montecarlo.estimate(jax.random.key(0), jnp.square, jax.random.normal, 1000)]
    >>> len(jp.plot.estimate(runs, [1000], exact=1.0).lines)
    2
    """
    runs = [found] if isinstance(found, Estimate) else found
    bands = [(require_kind(run, Estimate, "estimate").value, run.lower, run.upper) for run in runs]
    # `stacked` is `(runs, 3)` or `(1, 3, m)`: the value, and the two ends of its interval.
    stacked = np.asarray(bands) if bands and not isinstance(bands[0][0], dict) else np.empty(0)
    if stacked.ndim not in (2, 3) or (stacked.ndim == 3 and len(stacked) > 1):
        raise ValueError("plot.estimate takes one estimate of a vector, or several of a number")
    value, lower, upper = stacked.swapaxes(0, 1).reshape(3, -1)
    places = np.arange(len(value)) if at is None else np.ravel(at)
    if len(places) != len(value):
        raise ValueError(f"at must have {len(value)} entries, not {len(places)}")
    ax = axes_or_current(ax)
    (line,) = ax.plot(places, value, ".-" if len(value) < 50 else "-", label="estimate")
    _band(ax, places, lower, upper, line.get_color())
    if exact is not None:
        ax.plot(places, np.broadcast_to(exact, places.shape), "--", color="0.2", label="exact")
        ax.legend()
    return ax


def _band(ax: Axes, places: np.ndarray, lower: np.ndarray, upper: np.ndarray, colour: Any) -> None:
    """Shade an interval from `lower` to `upper`, over the `places` along the horizontal axis.

    `marginals` and `estimate` put one around a line, in that line's `colour`. A lone place would
    have no area, so it gets a vertical line.
    """
    if len(places) == 1:
        ax.vlines(places, lower, upper, color=colour)
    else:
        ax.fill_between(places, lower, upper, color=colour, alpha=0.25, linewidth=0)
