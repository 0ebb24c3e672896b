"""Measures of how well a model fits its data."""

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
from jaxprob.verbs.selection.criteria import parameter_count, penalty, total_score


class Data(NamedTuple):
    x: Any
    weights: Any
    labels: Any
    covariates: Any

    @property
    def block(self) -> Block:
        return Block(self.x, self.covariates, weights=self.weights, labels=self.labels)


def fit_statistics(model: Model, data: Data, missing: bool) -> dict[str, Any]:
    rows = load_rows(model, data.block, by_row=False, missing=missing)
    total, size = float(total_score(model, rows)), parameter_count(model)
    weights = np.ones(len(rows)) if rows.weights is None else np.asarray(rows.weights, float)
    weights, counts = weights.ravel()[: len(rows)], count_data(rows)
    found: dict[str, Any] = {"rows": int(counts.positions)}
    if any(support.shape.order for support in rows.supports):
        found |= {"sequences": int(counts.rows), "positions": int(counts.positions)}
    found |= {} if data.weights is None else {"total_weight": float(counts.observations)}
    found["log_likelihood"] = total
    if math.isnan(size):
        return found

    cost = float(penalty("bic", size, rows))
    found |= {"parameters": size, "aic": 2 * size - 2 * total, "bic": cost - 2 * total}
    if k := model.class_count():
        classes = classification(model, rows)
        found["icl"] = cost - 2 * float(total_score(model, rows, classified=True))
        found |= {"entropy": classes.entropy(k), "class_sizes": classes.sizes.tolist()}
    is_categorical = all(layout.has_patterns for layout in rows.layouts)
    if is_categorical and data.labels is data.covariates is None:
        found |= _deviance(model, data, rows, weights)
    while isinstance(model, Product) and len(model.parts) == 1:
        ((name, model),) = model.parts.items()
        data = data._replace(x=data.x[name])
    if isinstance(model, FactorAnalyzer):
        found |= _factor_indices(model, data, total, math.exp(cost / size))
    if (weights % 1).any():
        # Under sampling weights, neither statistic is chi-squared.
        found.pop("p_value", None)
    return found


def _p_value(statistic: float, freedom: float) -> float:
    from scipy.special import gammaincc  # slow to import

    return float(gammaincc(freedom / 2, max(statistic, 0) / 2)) if freedom > 0 else math.nan


def _deviance(model: Model, data: Data, rows: Rows, weights: np.ndarray) -> dict[str, Any]:
    """Against the table of all patterns, if every row is complete or blank."""
    table = rows.patterns()
    weights = np.where((table < 0).all(1), 0, weights)
    if (table[weights > 0] < 0).any():
        return {}
    _, first, pattern = np.unique(table, axis=0, return_index=True, return_inverse=True)
    seen, scores = np.bincount(pattern, weights), np.asarray(log_prob(model, data.x), float)[first]
    statistic = 2 * seen[seen > 0] @ (np.log(seen[seen > 0] / seen.sum()) - scores[seen > 0])
    sizes = (
        np.resize(a.values.levels, d) for a, d in zip(rows.supports, rows.lengths, strict=True)
    )
    cells = math.prod(float(size) for of_part in sizes for size in of_part)
    freedom = cells - 1 - parameter_count(model)
    found = {"g_squared": float(statistic), "degrees_of_freedom": freedom}
    # With fewer rows than cells, it is far from chi-squared.
    return found | ({"p_value": _p_value(statistic, freedom)} if cells <= seen.sum() else {})


def _factor_indices(model: FactorAnalyzer, data: Data, total: float, n: float) -> dict[str, Any]:
    """Against an unrestricted Gaussian, with Bartlett's correction, as R's psych has them."""
    rank, d = model.loadings.shape
    freedom, count = (
        d * (d + 3) // 2 - parameter_count(model),
        n - 1 - (2 * d + 5) / 6 - 2 * rank / 3,
    )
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
    misfit = max(2 * (best - total) / n, 0) / freedom
    null = 2 * (best - float(independent.log_likelihood)) / n / (d * (d - 1) / 2)
    return {
        "chi_squared": count * misfit * freedom,
        "degrees_of_freedom": freedom,
        "p_value": _p_value(count * misfit * freedom, freedom),
        "rmsea": math.sqrt(max(count * misfit / n - 1 / (n - 1), 0)),
        "tli": (null - misfit) / (null - 1 / count),
    }
