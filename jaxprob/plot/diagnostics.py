"""`plot.residuals` and `plot.stationary`: pictures for checking and reading a model of series.

Both draw the result of the function of the same name in `jaxprob.markov`. A *pseudo-residual* is a
value's error of prediction as a standard normal score. Under the right model they are independent.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from matplotlib import pyplot
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from scipy.special import ndtri

from jaxprob.data.reading.sequences import as_list
from jaxprob.markov import residuals as pseudo_residuals
from jaxprob.numerics.limits import MOST_STEPS
from jaxprob.plot.canvas import (
    add_legend,
    class_style,
)
from jaxprob.protocol.model import Model
from jaxprob.protocol.named import names_in
from jaxprob.protocol.titles import titles_of
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import whole_number
from jaxprob.runtime.types import DataLike

# The most residuals of one column that are drawn against the normal's quantiles.
_MOST_POINTS = 2000


@verb
def residuals(
    model: Model,
    x: DataLike,
    *,
    key: Array | None = None,
    lags: int = 20,
    covariates: ArrayLike | None = None,
    ax: Sequence[Axes] | None = None,
) -> Any:
    """Draw the quantiles of `markov.residuals` against the normal's, and their autocorrelation.

    Under a right model the first lie along the line, and 19 in 20 of the second within the band.

    Args:
        model, x, covariates: as in `markov.residuals`.
        key: places each count or level at random within its own probability, without which even
            the right model would show a staircase. By default it is fixed, and so is the picture.
        lags: the longest lag. No pair crosses from one sequence to the next.
        ax: a pair of axes to draw on, which it returns; by default those of a new figure.

    >>> model = jp.Autoregression([0.0], [[[0.5]]], [[1.0]])
    >>> jp.plot.residuals(model, np.sin(np.arange(50.0)))[1].get_xlabel()
    'lag'
    """
    lags = whole_number("lags", lags, 1, MOST_STEPS)
    axes = pyplot.subplots(1, 2, figsize=(9, 4), layout="tight")[1] if ax is None else ax
    if isinstance(axes, Axes) or len(axes) != 2:
        raise ValueError("ax must be a pair of axes, as plt.subplots(1, 2) gives")
    key = jax.random.key(0) if key is None else key
    errors = pseudo_residuals(model, x, key=key, covariates=covariates)
    parts = errors if isinstance(errors, Mapping) else {"": errors}
    given = (
        {f"x[{part!r}]": each for part, each in x.items()} if isinstance(x, Mapping) else {"x": x}
    )
    titles = {path: names_in(each) for path, each in given.items()} | titles_of(model)
    columns = [pair for part in parts.items() for pair in _columns(*part, titles, lags)]
    fewest = np.inf  # the shortest column sets the width of the band
    for index, (name, values) in enumerate(columns):
        ranked, style = np.sort(values[~np.isnan(values)]), class_style(index)
        if len(ranked) < 2:
            continue
        _draw_quantiles(axes[0], ranked, name, style)
        # The bars of the columns stand side by side at each lag.
        places = np.arange(1, lags + 1) + 0.6 * ((index + 0.5) / len(columns) - 0.5)
        heights = _autocorrelations(values - ranked.mean(), lags)
        axes[1].vlines(places, 0, heights, style["color"], lw=2)
        fewest = min(fewest, len(ranked))
    axes[0].axline((0, 0), slope=1, color="0.4", lw=0.8, zorder=0)
    axes[0].set(xlabel="normal quantile", ylabel="residual")
    # The autocorrelation of `n` independent values has a standard error of `1 / sqrt(n)`.
    axes[1].axhspan(-1.96 / fewest**0.5, 1.96 / fewest**0.5, color="0.9", zorder=0)
    axes[1].axhline(0, color="0.4", lw=0.8)
    axes[1].set(xlabel="lag", ylabel="autocorrelation")
    axes[1].xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    if len(columns) > 1:
        add_legend(axes[0])
    return axes


def _draw_quantiles(ax: Axes, ranked: np.ndarray, name: str, style: dict[str, Any]) -> None:
    """Draw the sorted residuals `ranked` against the standard normal's quantiles.

    `name` is the column's entry in the legend, and `style` its colour and marker. The points that
    are shown lie evenly along the normal's axis, so that all of the tails show.
    """
    quantiles = ndtri((np.arange(len(ranked)) + 0.5) / len(ranked))
    shown = np.unique(
        np.searchsorted(quantiles, np.linspace(quantiles[0], quantiles[-1], _MOST_POINTS))
    )
    ax.plot(quantiles[shown], ranked[shown], ls="", ms=3, label=name, **style)


def _autocorrelations(centred: np.ndarray, lags: int) -> np.ndarray:
    """Return the autocorrelations of a `centred` series at 1 to `lags`. A NaN counts as 0.

    `residuals` draws them as bars for each column, where the right model leaves them near zero.
    """
    centred = np.nan_to_num(centred)
    products = [centred[lag:] @ centred[:-lag] for lag in range(1, lags + 1)]
    return np.array(products) / (centred @ centred)


def _columns(part: str, errors: Any, titles: Any, lags: int) -> list[tuple[str, np.ndarray]]:
    """Return the name and the residuals of each column of a `part`, which is "" without a product.

    `errors` are that part's residuals, and `titles` the names that the model kept from its fit. The
    sequences go end to end, with `lags` NaNs after each, so that no lag can span two of them.
    `residuals` draws each pair in a colour of its own.
    """
    sequences = as_list(errors) or (list(np.asarray(errors)) if np.ndim(errors) > 1 else [errors])
    tables = [np.asarray(item, float).reshape(len(item), -1) for item in sequences if len(item)]
    table = np.vstack([np.pad(a, ((0, lags), (0, 0)), constant_values=np.nan) for a in tables])
    numbered = [f"{part} {j}".strip() for j in range(table.shape[1])]
    names = titles.get(f"x[{part!r}]" if part else "x") or (
        [part] if len(numbered) == 1 else numbered
    )
    return list(zip(map(str, names), table.T, strict=True))
