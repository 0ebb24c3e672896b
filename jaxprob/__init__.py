"""Probabilistic models in JAX: families say what to fit, models are pytrees, and verbs are pure."""

from jaxprob import markov, montecarlo
from jaxprob.core.errors import ConvergenceWarning, DataWarning, DegenerateFitWarning
from jaxprob.core.result import Fit, Statistics, Status
from jaxprob.fitting.criteria import aic, bic, icl, parameter_count
from jaxprob.fitting.em import e_step, em, fit, init, m_step
from jaxprob.fitting.kmeans import KMeans, kmeans
from jaxprob.fitting.selection import Selection, select
from jaxprob.frames.schema import Schema, schema
from jaxprob.inference.columns import condition, marginal
from jaxprob.inference.moments import covariance, mean
from jaxprob.inference.sampling import impute, sample
from jaxprob.inference.scoring import log_prob, posterior, predict
from jaxprob.models.bernoulli import Bernoulli, bernoulli
from jaxprob.models.categorical import Categorical, categorical
from jaxprob.models.chains.gaussian_chain import GaussianChain, gaussian_chain
from jaxprob.models.chains.markov_chain import MarkovChain, markov_chain
from jaxprob.models.gaussian import Gaussian, gaussian, multiply
from jaxprob.models.joint_table import JointTable, joint_table
from jaxprob.models.mixture import Mixture, mixture
from jaxprob.models.poisson import Poisson, poisson
from jaxprob.models.product import Product, product
from jaxprob.models.student_t import StudentT, student_t

__all__ = [
    "Bernoulli",
    "Categorical",
    "ConvergenceWarning",
    "DataWarning",
    "DegenerateFitWarning",
    "Fit",
    "Gaussian",
    "GaussianChain",
    "JointTable",
    "KMeans",
    "MarkovChain",
    "Mixture",
    "Poisson",
    "Product",
    "Schema",
    "Selection",
    "Statistics",
    "Status",
    "StudentT",
    "aic",
    "bernoulli",
    "bic",
    "categorical",
    "condition",
    "covariance",
    "e_step",
    "em",
    "fit",
    "gaussian",
    "gaussian_chain",
    "icl",
    "impute",
    "init",
    "joint_table",
    "kmeans",
    "log_prob",
    "m_step",
    "marginal",
    "markov",
    "markov_chain",
    "mean",
    "mixture",
    "montecarlo",
    "multiply",
    "parameter_count",
    "poisson",
    "posterior",
    "predict",
    "product",
    "sample",
    "schema",
    "select",
    "student_t",
]
