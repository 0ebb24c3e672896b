"""Measures of how well a model fits its data, for `summary` in `summaries/summary.py`.

The dicts returned here are entries of `Summary.statistics`, which `docs/summaries.md` defines.
`Data` holds the user's `x`, `weights`, `labels` and `covariates` as they were given, and `Rows` is
the same data once it is checked and loaded. Loaded data has a `Support` and a layout for each part
of a product, or just one of each, which say what values and shapes it holds.
"""

import math
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxprob.data.containers.counts import count_data
from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.loading import load_rows
from jaxprob.fitting.fit import fit
from jaxprob.models.tables.factors.model import FactorAnalyzer
from jaxprob.models.tables.gaussian.family import gaussian
from jaxprob.models.wrappers.product import Product
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.model import Model
from jaxprob.verbs.classes import classification
from jaxprob.verbs.scoring import log_prob
from jaxprob.verbs.selection.criteria import penalty, total_score


class Data(NamedTuple):
    """The arguments of `summary` that hold the data, before they are loaded."""

    x: Any
    weights: Any  # `None` if it was not given, as are the two below
    labels: Any
    covariates: Any

    @property
    def block(self) -> Block:
        """The same four arguments as a `Block`, which is the form that `load_rows` takes."""
        return Block(self.x, self.covariates, weights=self.weights, labels=self.labels)


def fit_statistics(model: Model, size: float, data: Data, missing: bool) -> dict[str, Any]:
    """Return every statistic that applies to `model` on this `data`, by name.

    All models get the size of the data and the log-likelihood. Those with a count of parameters add
    the AIC and the BIC, and those with classes the ICL, the entropy and the sizes of the classes.
    Tables of levels and factor models add a test of fit. `missing` says whether the data may have
    gaps. The ICL is the BIC with each row scored in its likeliest class alone. `size` is the number
    of free parameters, or NaN.
    """
    rows = load_rows(model, data.block, by_row=False, missing=missing)
    total = float(total_score(model, rows))
    weights = np.ones(len(rows)) if rows.weights is None else np.asarray(rows.weights, float)
    weights, counts = weights.ravel()[: len(rows)], count_data(rows)
    figures: dict[str, Any] = {"rows": int(counts.positions)}
    # An `order` above 0 means that the data is sequences.
    if any(support.shape.order for support in rows.supports):
        figures |= {"sequences": int(counts.rows), "positions": int(counts.positions)}
    figures |= {} if data.weights is None else {"total_weight": float(counts.observations)}
    figures["log_likelihood"] = total
    if math.isnan(size):
        return figures

    cost = float(penalty("bic", size, rows))
    figures |= {"parameters": size, "aic": 2 * size - 2 * total, "bic": cost - 2 * total}
    figures["adjusted_bic"] = float(penalty("adjusted_bic", size, rows)) - 2 * total
    if k := model.class_count():
        classes = classification(model, rows)
        figures["icl"] = cost - 2 * float(total_score(model, rows, classified=True))
        figures |= {"entropy": classes.entropy(k), "class_sizes": classes.sizes.tolist()}
    is_categorical = all(layout.has_patterns for layout in rows.layouts)
    if is_categorical and data.labels is data.covariates is None:
        figures |= _deviance(model, size, data, rows, weights)
    # A schema wraps even a lone factor model in a product.
    while isinstance(model, Product) and len(model.parts) == 1:
        ((name, model),) = model.parts.items()
        data = data._replace(x=data.x[name])
    if isinstance(model, FactorAnalyzer) and size:
        # BIC's penalty is `size * log(n)`, so the last argument is its `n`.
        figures |= _factor_indices(model, size, data, total, math.exp(cost / size))
    if (weights % 1).any():
        # Under sampling weights, neither statistic is chi-squared.
        figures.pop("p_value", None)
    return figures


def _p_value(statistic: float, freedom: float) -> float:
    """Return the upper tail of chi-squared at `statistic`, or NaN with no degrees of `freedom`.

    This is the p-value of a test of fit, for both tables of levels and factor models.
    """
    from scipy.special import gammaincc  # slow to import

    return float(gammaincc(freedom / 2, max(statistic, 0) / 2)) if freedom > 0 else math.nan


def _deviance(
    model: Model, size: float, data: Data, rows: Rows, weights: np.ndarray
) -> dict[str, Any]:
    """Return the G-squared test of a model of levels, against the table of all patterns.

    A *pattern* is one combination of the columns' levels, and so one cell of that table. The
    statistic is `2 sum(seen * log(seen / expected))`, where `seen` adds the `weights` `(n,)` of the
    rows with each pattern. Blank rows are ignored. If any other row has a missing value, the result
    is empty. The model has `size` free parameters.
    """
    table = rows.patterns()
    # `table` has the codes `(n, columns)` of the levels, with -1 for a missing value.
    weights = np.where((table < 0).all(1), 0, weights)
    if (table[weights > 0] < 0).any():
        return {}
    _, first, pattern = np.unique(table, axis=0, return_index=True, return_inverse=True)
    seen, scores = np.bincount(pattern, weights), np.asarray(log_prob(model, data.x), float)[first]
    statistic = 2 * seen[seen > 0] @ (np.log(seen[seen > 0] / seen.sum()) - scores[seen > 0])
    # The table has a cell for every combination of the levels of all the parts' columns.
    sizes = (
        np.resize(a.values.levels, d) for a, d in zip(rows.supports, rows.lengths, strict=True)
    )
    cells = math.prod(float(count) for of_part in sizes for count in of_part)
    freedom = cells - 1 - size
    figures = {"g_squared": float(statistic), "degrees_of_freedom": freedom}
    # With fewer rows than cells, the statistic is far from chi-squared.
    return figures | ({"p_value": _p_value(statistic, freedom)} if cells <= seen.sum() else {})


def _factor_indices(
    model: FactorAnalyzer, size: float, data: Data, total: float, n: float
) -> dict[str, Any]:
    """Return a factor model's chi-squared test, its RMSEA and its Tucker-Lewis index.

    The model, whose log-likelihood on `n` rows is `total`, is compared with an unrestricted
    Gaussian that is fitted here. The formulas have Bartlett's correction, as in R's psych. The
    result is empty if there are no degrees of freedom or too few rows, or if that Gaussian's fit
    has a bad status. The model has `size` free parameters.
    """
    rank, d = model.loadings.shape
    # The unrestricted Gaussian has `d (d + 3) / 2` parameters.
    freedom = d * (d + 3) // 2 - size
    count = n - 1 - (2 * d + 5) / 6 - 2 * rank / 3  # the number of rows, as Bartlett corrects it
    if freedom <= 0 or n <= d or count <= 0:
        return {}
    with warnings.catch_warnings(action="ignore"):
        free, independent = (
            fit(jax.random.key(0), gaussian(kind), data.x, weights=data.weights)
            for kind in ("full", "diag")
        )
    if free.status:
        return {}
    best = float(free.log_likelihood)
    # The deviance for one row and one degree of freedom: of the model, and of independent columns.
    misfit = max(2 * (best - total) / n, 0) / freedom
    null = 2 * (best - float(independent.log_likelihood)) / n / (d * (d - 1) / 2)
    return {
        "chi_squared": count * misfit * freedom,
        "degrees_of_freedom": freedom,
        "p_value": _p_value(count * misfit * freedom, freedom),
        "rmsea": math.sqrt(max(count * misfit / n - 1 / (n - 1), 0)),
        "tli": (null - misfit) / (null - 1 / count),
    }
