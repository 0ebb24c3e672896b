"""Random draws, and estimates made from them."""

from jaxprob.montecarlo.acceptance import rejection
from jaxprob.montecarlo.expectation import Estimate, estimate
from jaxprob.montecarlo.indices import AliasTable, CdfTable, alias_table, cdf_table, discrete
from jaxprob.montecarlo.inversion import invert, normal_quantile
from jaxprob.montecarlo.samplers import ancestral, inverse_transform
from jaxprob.montecarlo.univariate import cdf, quantile

__all__ = [
    "AliasTable",
    "CdfTable",
    "Estimate",
    "alias_table",
    "ancestral",
    "cdf",
    "cdf_table",
    "discrete",
    "estimate",
    "inverse_transform",
    "invert",
    "normal_quantile",
    "quantile",
    "rejection",
]
