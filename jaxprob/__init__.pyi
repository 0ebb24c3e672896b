from . import markov, montecarlo, plot, sklearn, testing
from .compose.hmm.family import hmm
from .compose.hmm.gated import GatedHMM
from .compose.hmm.model import HMM
from .compose.mixture import GatedMixture, Mixture, NoisyMixture
from .compose.mixture_family import mixture
from .compose.product import Product, product
from .core.errors import ConvergenceWarning, DataWarning, DegenerateFitWarning
from .core.family import Family
from .core.fields import parameter, static
from .core.model import Model
from .core.pytree import pytree
from .core.result import Fit, Statistics, Status
from .data.batches import Batch
from .density.family import kde
from .density.model import KDE, leave_one_out
from .families.discrete.bernoulli import Bernoulli, bernoulli
from .families.discrete.categorical import Categorical, categorical
from .families.discrete.joint_table import JointTable, joint_table
from .families.discrete.multinomial import Multinomial, multinomial
from .families.discrete.poisson import Poisson, poisson
from .families.factors.families import factor_analyzer, ppca
from .families.factors.model import FactorAnalyzer
from .families.factors.oblique import Oblique, oblique
from .families.factors.rotation import rotate
from .families.gaussian.family import gaussian
from .families.gaussian.model import Gaussian, multiply
from .families.gaussian.student_t import StudentT, student_t
from .families.regression.family import regression
from .families.regression.model import Regression
from .families.univariate.family import univariate
from .families.univariate.model import Univariate
from .families.univariate.shipped import (
    beta,
    exponential,
    gamma,
    negative_binomial,
    von_mises,
)
from .families.zero_inflated import ZeroInflated, zero_inflated
from .frames.inspection import schema
from .frames.schema import Schema
from .inference.bootstrap import Bootstrap, bootstrap
from .inference.columns import condition, marginal
from .inference.criteria import aic, bic, icl, parameter_count
from .inference.imputation import impute
from .inference.jacobian import log_jacobian
from .inference.latent import reconstruct, transform
from .inference.likelihood_ratio import LikelihoodRatio, likelihood_ratio_test
from .inference.moments import covariance, mean
from .inference.sampling import sample
from .inference.scoring import log_prob, posterior, predict
from .inference.selection import select
from .inference.selection_result import Selection
from .inference.standard_errors import standard_errors
from .markov.autoregression import Autoregression, autoregression
from .markov.discrete_chain import MarkovChain
from .markov.discrete_family import markov_chain
from .markov.gaussian_chain import GaussianChain, gaussian_chain
from .markov.state_space import StateSpace, state_space
from .solvers.fitting import e_step, em, fit, fit_stream, init, m_step
from .solvers.gradient import fit_gradient, unconstrain
from .solvers.kmeans import KMeans, kmeans
from .solvers.online import fit_online
from .sources.causes import CausalOrder, causal_order
from .sources.editing import remove_sources, source_stability
from .sources.family import ica
from .sources.measures import (
    Match,
    amari_distance,
    excess_kurtosis,
    match_sources,
    negentropy,
)
from .sources.model import ICA
from .storage import load, save
from .summaries.summary import Summary, summary

__all__ = [
    "HMM",
    "ICA",
    "KDE",
    "Autoregression",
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
    "GatedHMM",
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
    "Multinomial",
    "NoisyMixture",
    "Oblique",
    "Poisson",
    "Product",
    "Regression",
    "Schema",
    "Selection",
    "StateSpace",
    "Statistics",
    "Status",
    "StudentT",
    "Summary",
    "Univariate",
    "ZeroInflated",
    "aic",
    "amari_distance",
    "autoregression",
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
    "multinomial",
    "multiply",
    "negative_binomial",
    "negentropy",
    "oblique",
    "parameter",
    "parameter_count",
    "plot",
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
    "sklearn",
    "source_stability",
    "standard_errors",
    "state_space",
    "static",
    "student_t",
    "summary",
    "testing",
    "transform",
    "unconstrain",
    "univariate",
    "von_mises",
    "zero_inflated",
]
