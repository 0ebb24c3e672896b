"""`plot.rootogram`: how often each count was seen, beside how often a model expects it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxprob.data.reading.conversion import read_array
from jaxprob.data.reading.loading import load_rows
from jaxprob.models.sequences.hmm.model import HMMBase
from jaxprob.numerics.limits import require_size
from jaxprob.plot.bands import Fitted
from jaxprob.plot.canvas import add_legend, axes_or_current, column_titles, name_axis
from jaxprob.plot.regressions import as_mixture
from jaxprob.plot.series import as_sequences, side_by_side
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.model import Model
from jaxprob.protocol.posteriors import predictive
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.titles import titles_of
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.types import DataLike
from jaxprob.verbs.columns import marginal
from jaxprob.verbs.scoring import log_prob

# With more counts than this between the least and the greatest, neighbours share a bar.
_MOST_BARS = 50
# Beyond those bars, the picture leaves out the largest counts, and shows this share of the rows.
_SHOWN_SHARE = 0.995
# The most counts, from the least to the greatest, whose probabilities are computed.
_MOST_COUNTS = 10**6
# At most this many pairs of a count and a row of covariates are scored. Past it, rows are thinned.
_MOST_PAIRS = 2 * 10**6


@verb
def rootogram(
    model: Model | Fit,
    x: DataLike,
    column: Any = None,
    *,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Hang a bar for the frequency of each count from the curve of its expected frequency.

    Both are on the scale of square roots, on which chance moves a bar by about a half. Under a
    right model the bars end near zero. One that ends well below it is a count that the model
    expects too seldom, as zero often is.

    Args:
        model: a model with a column of counts, or its `Fit`. An HMM is taken as `density` takes it.
        x: the data, as are `weights` and `covariates`.
        column: its position or its name, by default the first. A product takes a name, or
            `{part: position}`.
        ax: where to draw.

    >>> bars = jp.plot.rootogram(jp.Poisson([1.0]), [0, 0, 0, 0, 2]).patches
    >>> [round(float(bar.get_height()), 1) for bar in bars]
    [2.0, 0.0, 1.0]
    """
    given = Fitted(model).model
    checked = predictive(checked_model(given))
    load_rows(checked, Block(x, covariates, weights=weights))  # this refuses bad data
    part, index, name, (table, _, lengths) = _chosen_column(checked, x, column, titles_of(given))
    counts = table[:, index]
    shares = (
        np.ones(len(counts))
        if weights is None
        else np.asarray(read_array(weights, "weights"), float)
    )
    if isinstance(checked, HMMBase):
        shares = shares if weights is None else np.repeat(shares, lengths)
        checked, covariates = as_mixture(checked, covariates, lengths), None
    is_seen = (counts >= 0) & (shares.ravel() > 0)
    if not is_seen.any():
        raise ValueError(f"the column {name!r} has no observed count")
    counts, shares = counts[is_seen], shares.ravel()[is_seen]
    first = 0 if counts.min() < _MOST_BARS else int(counts.min())
    # A few very large counts must not widen the bars, which would hide the zeros.
    last = int(min(counts.max(), max(first + _MOST_BARS - 1, np.quantile(counts, _SHOWN_SHARE))))
    require_size("the range of the counts", last - first, _MOST_COUNTS, "use density")
    width = -(-(last + 1 - first) // _MOST_BARS)
    bars = (last - first) // width + 1
    seen = np.bincount(np.minimum((counts - first) // width, bars).astype(int), shares, bars)[:bars]
    values = first + np.arange(bars * width, dtype=float)

    lone = marginal(checked, [index] if part is None else {part: [index]})
    known = None
    if lone.covariate_support():
        known = np.asarray(read_array(covariates, "covariates")).reshape(len(is_seen), -1)[is_seen]
    expected = _expected(lone, part, values, known, shares).reshape(-1, width).sum(1)

    ax, places = axes_or_current(ax), values.reshape(-1, width).mean(1)
    tops, heights = np.sqrt(expected), np.sqrt(seen)
    ax.bar(places, heights, 0.85 * width, tops - heights, color="0.75", label="observed")
    ax.plot(places, tops, "o-", color="C3", markersize=4, label="expected")
    ax.axhline(0, color="0.2", linewidth=0.8)
    ax.use_sticky_edges = False
    ax.set_ylabel("square root of the frequency")
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    name_axis(ax.xaxis, name)
    add_legend(ax, frameon=False)
    return ax


def _chosen_column(model: Model, x: Any, column: Any, titles: Any) -> tuple[Any, int, Any, Any]:
    """Find the `column` among those of counts. Return its part, its position and its name.

    The last result is the part's `side_by_side`: its table, its names and its sequences' lengths.
    """
    supports = model.data_support()
    parts: dict[Any, Any] = supports if isinstance(supports, dict) else {None: supports}
    found = []
    for part, support in parts.items():
        is_plain = not isinstance(support, dict) and (
            support.shape.is_emitted or not support.shape.order
        )
        if not is_plain or support.values.kind != "count" or support.values.has_total:
            continue
        values = x if part is None else x[part]
        sequences = as_sequences(values) if support.shape.is_emitted else [values]
        table = side_by_side(sequences)
        names = column_titles(
            sequences[0], table[0].shape[1], titles.get("x" if part is None else f"x[{part!r}]")
        )
        found += [(part, index, name, table) for index, name in enumerate(names)]
    if isinstance(column, Mapping):
        matches = [each for each in found if each[:2] in column.items()]
    else:
        matches = [each for each in found if column in (None, each[2], each[1])]
    if not matches:
        known = [each[2] for each in found] or "none"
        raise ValueError(f"plot.rootogram draws a column of counts, and the model has {known}")
    return matches[0]


def _expected(
    model: Model, part: Any, values: np.ndarray, known: Any, shares: np.ndarray
) -> np.ndarray:
    """Return how much weight `model` expects on each of the `values` of its one column.

    `shares` `(n,)` are the rows' weights, and `known` `(n, p)` their covariates, or `None`.
    """
    total, stride = shares.sum(), -(-len(shares) * len(values) // _MOST_PAIRS)
    shares = np.ones(1) if known is None else shares[::stride]
    rows = np.tile(values, len(shares))
    known = None if known is None else np.repeat(known[::stride], len(values), 0)
    scores = log_prob(model, rows if part is None else {part: rows}, covariates=known)
    probabilities = np.exp(np.asarray(scores, float)).reshape(len(shares), -1)
    return total * shares @ probabilities / shares.sum()
