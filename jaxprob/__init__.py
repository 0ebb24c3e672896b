"""Probabilistic models in JAX: families say what to fit, models are pytrees, and verbs are pure."""

import importlib as _importlib

from jaxprob import markov, montecarlo
from jaxprob.core.batches import Batch
from jaxprob.core.errors import ConvergenceWarning, DataWarning, DegenerateFitWarning
from jaxprob.core.result import Fit, Statistics, Status
from jaxprob.fitting.bootstrap import Bootstrap, bootstrap
from jaxprob.fitting.criteria import aic, bic, icl, parameter_count
from jaxprob.fitting.em import e_step, em, fit, init, m_step
from jaxprob.fitting.gradient import fit_gradient, unconstrain
from jaxprob.fitting.kmeans import KMeans, kmeans
from jaxprob.fitting.online import fit_online
from jaxprob.fitting.selection import Selection, select
from jaxprob.fitting.streams import fit_stream
from jaxprob.frames.schema import Schema, schema
from jaxprob.inference.columns import condition, marginal
from jaxprob.inference.latent import reconstruct, transform
from jaxprob.inference.moments import covariance, mean
from jaxprob.inference.sampling import impute, sample
from jaxprob.inference.scoring import log_prob, posterior, predict
from jaxprob.models.bernoulli import Bernoulli, bernoulli
from jaxprob.models.categorical import Categorical, categorical
from jaxprob.models.chains.gaussian_chain import GaussianChain, gaussian_chain
from jaxprob.models.chains.markov_chain import MarkovChain, markov_chain
from jaxprob.models.factors.families import factor_analyzer, ppca
from jaxprob.models.factors.model import FactorAnalyzer
from jaxprob.models.factors.rotation import rotate
from jaxprob.models.gaussian import Gaussian, gaussian, multiply
from jaxprob.models.ica.family import ica
from jaxprob.models.ica.model import ICA
from jaxprob.models.joint_table import JointTable, joint_table
from jaxprob.models.kde.family import kde
from jaxprob.models.kde.model import KDE, leave_one_out
from jaxprob.models.mixture import Mixture, mixture
from jaxprob.models.poisson import Poisson, poisson
from jaxprob.models.product import Product, product
from jaxprob.models.student_t import StudentT, student_t
from jaxprob.sources.causes import CausalOrder, causal_order
from jaxprob.sources.editing import remove_sources, source_stability
from jaxprob.sources.measures import (
    Match,
    amari_distance,
    excess_kurtosis,
    match_sources,
    negentropy,
)
from jaxprob.storage import load, save

__all__ = [
    "ICA",
    "KDE",
    "Batch",
    "Bernoulli",
    "Bootstrap",
    "Categorical",
    "CausalOrder",
    "ConvergenceWarning",
    "DataWarning",
    "DegenerateFitWarning",
    "FactorAnalyzer",
    "Fit",
    "Gaussian",
    "GaussianChain",
    "JointTable",
    "KMeans",
    "MarkovChain",
    "Match",
    "Mixture",
    "Poisson",
    "Product",
    "Schema",
    "Selection",
    "Statistics",
    "Status",
    "StudentT",
    "aic",
    "amari_distance",
    "bernoulli",
    "bic",
    "bootstrap",
    "categorical",
    "causal_order",
    "condition",
    "covariance",
    "e_step",
    "em",
    "excess_kurtosis",
    "factor_analyzer",
    "fit",
    "fit_gradient",
    "fit_online",
    "fit_stream",
    "gaussian",
    "gaussian_chain",
    "ica",
    "icl",
    "impute",
    "init",
    "joint_table",
    "kde",
    "kmeans",
    "leave_one_out",
    "load",
    "log_prob",
    "m_step",
    "marginal",
    "markov",
    "markov_chain",
    "match_sources",
    "mean",
    "mixture",
    "montecarlo",
    "multiply",
    "negentropy",
    "parameter_count",
    "poisson",
    "posterior",
    "ppca",
    "predict",
    "product",
    "reconstruct",
    "remove_sources",
    "rotate",
    "sample",
    "save",
    "schema",
    "select",
    "source_stability",
    "student_t",
    "transform",
    "unconstrain",
]


def __getattr__(name: str) -> object:
    """`jp.plot` and `jp.sklearn` need extras, so they are imported when first used."""
    if name not in ("plot", "sklearn"):
        raise AttributeError(f"module 'jaxprob' has no attribute {name!r}")
    return _importlib.import_module(f"jaxprob.{name}")
