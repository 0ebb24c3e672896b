"""Arrays drawn as shades: `plot.images`, `plot.loadings` and `plot.transition`.

`at_covariates` (`plot/regressions.py`) gives the plain model that one with covariates becomes at
their mean, and leaves any other as it is. A model's *titles* are the names of the columns that it
was fitted to.
"""

import itertools
import math
from typing import Any

import jax
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxprob.data.reading.conversion import read_array
from jaxprob.frames.schema import Schema
from jaxprob.markov.arguments import any_chain
from jaxprob.models.ica.model import ICA
from jaxprob.models.sequences.discrete_chain.model import MarkovChain
from jaxprob.models.sequences.hmm.gated import GatedHMM
from jaxprob.models.sequences.hmm.model import HMM, HMMBase
from jaxprob.models.tables.factors.model import FactorAnalyzer
from jaxprob.models.tables.factors.oblique import Oblique
from jaxprob.models.wrappers.mixture.model import Mixture
from jaxprob.models.wrappers.product import Product
from jaxprob.plot.canvas import (
    Names,
    axes_or_current,
    class_titles,
    name_ticks,
    names_for,
    require_kind,
    shown_classes,
)
from jaxprob.plot.regressions import at_covariates
from jaxprob.protocol.model import Model
from jaxprob.protocol.posteriors import posterior_mean
from jaxprob.protocol.titles import titles_of
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import whole_number
from jaxprob.verbs.moments import mean

# A matrix with at most this many cells has each value written in its cell.
_MOST_NUMBERS = 150
# An axis with more names than this shows only about ten of them.
_MOST_NAMES = 40
# `images` refuses to draw more than this many.
_MOST_IMAGES = 1000
# The pale blue of missing pixels, and of the lines between images.
_MISSING_COLOUR = "#cfe2f3"


@verb
def images(
    rows: Any,
    shape: tuple[int, int] | None = None,
    across: int = 10,
    *,
    covariates: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a grid of images on one grey scale, with high values dark and missing values blue.

    Args:
        rows: `(n, height * width)` or `(n, height, width)`; or a model, for its mean or the means
            of its components or states.
        shape: `(height, width)`; by default a square.
        across: how many images go in a row.
        covariates: for a model that takes them, which is drawn at their mean.
        ax: where to draw.

    >>> jp.plot.images(np.eye(4), across=2).images[0].get_array().shape
    (5, 5)
    """
    if isinstance(rows, Model):
        model = at_covariates(posterior_mean(shown_classes(checked_model(rows))[0]), covariates)
        if isinstance(model, Mixture | HMM):
            rows = jax.vmap(mean)(model.emissions if isinstance(model, HMM) else model.components)
        else:
            rows = mean(model)
        # A schema's family is a product, even of one part.
        if isinstance(rows, dict) and len(rows) == 1:
            (rows,) = rows.values()
    array = np.atleast_2d(np.asarray(read_array(rows, "rows"), float))
    count, pixels = len(array), math.prod(array.shape[1:])
    height, width = shape or (array.shape[1:] if array.ndim == 3 else (math.isqrt(pixels),) * 2)
    if height * width != pixels:
        raise ValueError(f"{pixels} pixels make no image of {height} x {width}: pass its shape")
    if not 0 < count <= _MOST_IMAGES:
        raise ValueError(f"plot.images draws 1 to {_MOST_IMAGES:,} images, not {count:,}")
    across = min(whole_number("across", across, 1), count)
    # Blank images fill the last row, and each image gets a line of NaN below and to its right.
    margins = (0, -count % across), (0, 1), (0, 1)
    tiles = np.pad(array.reshape(count, height, width), margins, constant_values=np.nan)
    grid = tiles.reshape(-1, across, height + 1, width + 1).swapaxes(1, 2)
    ax, shades = axes_or_current(ax), colormaps["gray_r"].with_extremes(bad=_MISSING_COLOUR)
    ax.imshow(grid.reshape(-1, across * (width + 1))[:-1, :-1], shades)
    ax.set_axis_off()
    return ax


@verb
def loadings(
    model: FactorAnalyzer | ICA | Oblique, names: Names | Schema = None, *, ax: Axes | None = None
) -> Axes:
    """Draw the correlation of each column with each factor or source.

    For the result of `oblique`, it draws the pattern, which is the coefficient of each correlated
    factor in each standardised column. The picture is a heat map on `ax`, with a row for each
    column of the data. `names` are the columns', or a `Schema`.

    >>> model = jp.FactorAnalyzer([0.0, 0.0], [[3.0, 0.0]], [16.0, 1.0])
    >>> jp.plot.loadings(model).images[0].get_array().round(2).tolist()
    [[0.6], [0.0]]
    """
    kept = next(iter(titles_of(model).values()), None)
    names = names.parts.get("measurement") if isinstance(names, Schema) else names
    if isinstance(model, Oblique):
        matrix, noun, unit = np.asarray(model.pattern, float).T, "factor", "pattern loading"
        if matrix.ndim > 2:
            raise ValueError("plot.loadings draws one factor model, and not a mixture of them")
    else:
        (matrix, noun), unit = _correlations(checked_model(model)), "correlation"
    labels = (
        names_for(kept if names is None else names, len(matrix)),
        names_for(None, matrix.shape[1]),
    )
    ax = _shade(ax, matrix, *labels, unit, cmap="RdBu_r", vmin=-1, aspect="auto")
    ax.set_xlabel(noun)
    return ax


def _correlations(model: Model) -> tuple[np.ndarray, str]:
    """Return each column's correlation `(d, rank)` with each factor or source, and that noun.

    The factors are independent with variance 1. So a correlation is a loading over the column's
    standard deviation, whose square is the sum of its squared loadings and its noise. `loadings`
    draws the matrix, and labels an axis with the noun.
    """
    if isinstance(model, Product) and len(model.parts) == 1:
        (model,) = model.parts.values()
    noise: Any
    if isinstance(model, ICA):
        # `_root` is the mixing matrix for sources of variance 1.
        matrix, noise, noun = np.asarray(model._root, float), 0.0, "source"
    else:
        model = require_kind(model, FactorAnalyzer, "loadings")
        matrix, noise, noun = np.asarray(model.loadings, float).T, np.asarray(model.noise), "factor"
    deviations = np.sqrt((matrix**2).sum(1) + noise)[:, None]
    return matrix / np.where(deviations > 0, deviations, 1), noun


@verb
def transition(
    chain: MarkovChain | HMMBase,
    names: Names | Schema = None,
    *,
    covariates: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the probability of each step of a homogeneous chain, or of an `HMM`'s hidden one.

    `names` are the states', or a `Schema` with labels, and by default the chain's own. A `GatedHMM`
    is drawn at the mean of its `covariates`, which may be one row.

    >>> rain = jp.MarkovChain([1.0, 0.0], [[0.75, 0.25], [0.5, 0.5]])
    >>> [text.get_text() for text in jp.plot.transition(rain).texts]
    ['0.75', '0.25', '0.50', '0.50']
    """
    model: Model = checked_model(chain)
    if covariates is not None or isinstance(model, GatedHMM):
        model = at_covariates(model, covariates)
    model = any_chain(model) if isinstance(model, HMM) else model
    chain = require_kind(model, MarkovChain, "transition")
    # `order` is how many earlier states a step depends on. Each such past gets a row.
    states, order, steps = chain.chain_sizes
    if steps is not None:
        raise ValueError(
            "plot.transition draws a homogeneous chain: for one step of this one, pass "
            "MarkovChain(chain.initial, chain.transition[step])"
        )
    labels = class_titles(
        chain.names or names if isinstance(names, Schema | None) else names, states
    )
    pasts = [", ".join(past) for past in itertools.product(labels, repeat=order)]
    matrix = np.reshape(chain.transition, (-1, states))
    ax = _shade(ax, matrix, pasts, labels, "probability", cmap="Blues", vmin=0, vmax=matrix.max())
    ax.set(xlabel="to", ylabel="from")
    return ax


def _shade(
    ax: Axes | None,
    matrix: np.ndarray,
    rows: list[str],
    columns: list[str],
    unit: str,
    **style: Any,
) -> Axes:
    """Draw `matrix` as a heat map, with named `rows` and `columns` and a colour bar for `unit`.

    `unit` is text that says what the values are, such as "probability". `style` goes to `imshow`,
    with a `vmax` of 1 by default. A small matrix also shows its numbers.
    """
    ax, style = axes_or_current(ax), {"vmax": 1} | style
    image = ax.imshow(matrix, interpolation="nearest", **style)
    ax.figure.colorbar(image, ax=ax, label=unit)
    for axis, labels in ((ax.yaxis, rows), (ax.xaxis, columns)):
        stride = 1 if len(labels) <= _MOST_NAMES else -(-len(labels) // 10)
        name_ticks(axis, range(0, len(labels), stride), labels[::stride])
    if matrix.size <= _MOST_NUMBERS:
        for (row, column), value in np.ndenumerate(matrix):
            colour = "white" if abs(value) > 0.6 * style["vmax"] else "black"
            ax.text(column, row, f"{value:z.2f}", ha="center", va="center", size=8, color=colour)
    return ax
