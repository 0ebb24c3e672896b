"""Probabilistic models in JAX: families say what to fit, models are pytrees, and verbs are pure."""

import importlib as _importlib

from jaxprob import markov, montecarlo
from jaxprob.compose.hmm.family import hmm
from jaxprob.compose.hmm.model import HMM
from jaxprob.compose.mixture import GatedMixture, Mixture, NoisyMixture
from jaxprob.compose.mixture_family import mixture
from jaxprob.compose.product import Product, product
from jaxprob.core.errors import ConvergenceWarning, DataWarning, DegenerateFitWarning
from jaxprob.core.family import Family
from jaxprob.core.fields import parameter, static
from jaxprob.core.model import Model
from jaxprob.core.pytree import pytree
from jaxprob.core.result import Fit, Statistics, Status
from jaxprob.data.batches import Batch
from jaxprob.density.family import kde
from jaxprob.density.model import KDE, leave_one_out
from jaxprob.families.discrete.bernoulli import Bernoulli, bernoulli
from jaxprob.families.discrete.categorical import Categorical, categorical
from jaxprob.families.discrete.joint_table import JointTable, joint_table
from jaxprob.families.discrete.poisson import Poisson, poisson
from jaxprob.families.factors.families import factor_analyzer, ppca
from jaxprob.families.factors.model import FactorAnalyzer
from jaxprob.families.factors.oblique import Oblique, oblique
from jaxprob.families.factors.rotation import rotate
from jaxprob.families.gaussian.family import gaussian
from jaxprob.families.gaussian.model import Gaussian, multiply
from jaxprob.families.gaussian.student_t import StudentT, student_t
from jaxprob.families.regression import Regression, regression
from jaxprob.families.univariate.family import univariate
from jaxprob.families.univariate.model import Univariate
from jaxprob.families.univariate.shipped import (
    beta,
    exponential,
    gamma,
    negative_binomial,
    von_mises,
)
from jaxprob.frames.inspection import schema
from jaxprob.frames.schema import Schema
from jaxprob.inference.bootstrap import Bootstrap, bootstrap
from jaxprob.inference.columns import condition, marginal
from jaxprob.inference.criteria import aic, bic, icl, parameter_count
from jaxprob.inference.imputation import impute
from jaxprob.inference.jacobian import log_jacobian
from jaxprob.inference.latent import reconstruct, transform
from jaxprob.inference.likelihood_ratio import LikelihoodRatio, likelihood_ratio_test
from jaxprob.inference.moments import covariance, mean
from jaxprob.inference.sampling import sample
from jaxprob.inference.scoring import log_prob, posterior, predict
from jaxprob.inference.selection import Selection, select
from jaxprob.inference.standard_errors import standard_errors
from jaxprob.markov.discrete_chain import MarkovChain
from jaxprob.markov.discrete_family import markov_chain
from jaxprob.markov.gaussian_chain import GaussianChain, gaussian_chain
from jaxprob.solvers.fitting import e_step, em, fit, fit_stream, init, m_step
from jaxprob.solvers.gradient import fit_gradient, unconstrain
from jaxprob.solvers.kmeans import KMeans, kmeans
from jaxprob.solvers.online import fit_online
from jaxprob.sources.causes import CausalOrder, causal_order
from jaxprob.sources.editing import remove_sources, source_stability
from jaxprob.sources.family import ica
from jaxprob.sources.measures import (
    Match,
    amari_distance,
    excess_kurtosis,
    match_sources,
    negentropy,
)
from jaxprob.sources.model import ICA
from jaxprob.storage import load, save
from jaxprob.summaries.summary import Summary, summary

__all__ = [
    "HMM",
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
    "Family",
    "Fit",
    "GatedMixture",
    "Gaussian",
    "GaussianChain",
    "JointTable",
    "KMeans",
    "LikelihoodRatio",
    "MarkovChain",
    "Match",
    "Mixture",
    "Model",
    "NoisyMixture",
    "Oblique",
    "Poisson",
    "Product",
    "Regression",
    "Schema",
    "Selection",
    "Statistics",
    "Status",
    "StudentT",
    "Summary",
    "Univariate",
    "aic",
    "amari_distance",
    "bernoulli",
    "beta",
    "bic",
    "bootstrap",
    "categorical",
    "causal_order",
    "condition",
    "covariance",
    "e_step",
    "em",
    "excess_kurtosis",
    "exponential",
    "factor_analyzer",
    "fit",
    "fit_gradient",
    "fit_online",
    "fit_stream",
    "gamma",
    "gaussian",
    "gaussian_chain",
    "hmm",
    "ica",
    "icl",
    "impute",
    "init",
    "joint_table",
    "kde",
    "kmeans",
    "leave_one_out",
    "likelihood_ratio_test",
    "load",
    "log_jacobian",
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
    "negative_binomial",
    "negentropy",
    "oblique",
    "parameter",
    "parameter_count",
    "poisson",
    "posterior",
    "ppca",
    "predict",
    "product",
    "pytree",
    "reconstruct",
    "regression",
    "remove_sources",
    "rotate",
    "sample",
    "save",
    "schema",
    "select",
    "source_stability",
    "standard_errors",
    "static",
    "student_t",
    "summary",
    "transform",
    "unconstrain",
    "univariate",
    "von_mises",
]


def __getattr__(name: str) -> object:
    """These need extras or are slow to import, so that waits for their first use."""
    if name not in ("plot", "sklearn", "testing"):
        raise AttributeError(f"module 'jaxprob' has no attribute {name!r}")
    return _importlib.import_module(f"jaxprob.{name}")
