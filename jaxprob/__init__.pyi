from . import markov, montecarlo, plot, protocol, sklearn, testing
from .data.reading.batches import Batch
from .fitting.fit import e_step, em, fit, fit_stream, init, m_step
from .fitting.solvers.gradient import fit_gradient, unconstrain
from .fitting.solvers.kmeans import KMeans, kmeans
from .fitting.solvers.online import fit_online
from .frames.inspection import schema
from .frames.multiple_imputation import multiple_impute
from .frames.schema import Schema
from .models.bayesian.family import bayesian_mixture
from .models.bayesian.model import BayesianMixture
from .models.ica.family import ica
from .models.ica.model import ICA
from .models.kde.family import kde
from .models.kde.model import KDE, leave_one_out
from .models.sequences.discrete_chain.family import markov_chain
from .models.sequences.discrete_chain.model import MarkovChain
from .models.sequences.hmm.family import hmm
from .models.sequences.hmm.gated import GatedHMM
from .models.sequences.hmm.model import HMM
from .models.sequences.linear_gaussian.autoregression import Autoregression
from .models.sequences.linear_gaussian.autoregression_family import autoregression
from .models.sequences.linear_gaussian.gaussian_chain import GaussianChain
from .models.sequences.linear_gaussian.gaussian_chain_family import gaussian_chain
from .models.sequences.linear_gaussian.state_space.family import state_space
from .models.sequences.linear_gaussian.state_space.model import StateSpace
from .models.tables.discrete.bernoulli import Bernoulli, bernoulli
from .models.tables.discrete.categorical import Categorical, categorical
from .models.tables.discrete.joint_table import JointTable, joint_table
from .models.tables.discrete.multinomial import Multinomial, multinomial
from .models.tables.discrete.poisson import Poisson, poisson
from .models.tables.factors.families import factor_analyzer, ppca
from .models.tables.factors.model import FactorAnalyzer
from .models.tables.factors.oblique import Oblique, oblique
from .models.tables.factors.rotation import rotate
from .models.tables.gaussian.family import gaussian
from .models.tables.gaussian.model import Gaussian, multiply
from .models.tables.gaussian.student_t import StudentT, student_t
from .models.tables.regression.family import regression
from .models.tables.regression.model import Regression
from .models.tables.univariate.family import univariate
from .models.tables.univariate.model import Univariate
from .models.tables.univariate.shipped import beta, exponential, gamma, negative_binomial, von_mises
from .models.tables.zero_inflated.family import zero_inflated
from .models.tables.zero_inflated.gated import GatedZeroInflated
from .models.tables.zero_inflated.model import ZeroInflated
from .models.wrappers.mixture.family import mixture
from .models.wrappers.mixture.model import GatedMixture, Mixture, NoisyMixture
from .models.wrappers.product import Product, product
from .protocol.family import Family
from .protocol.model import Model
from .protocol.parameters.fields import parameter, static
from .protocol.parameters.pytree import pytree
from .protocol.results.fit import Fit, Statistics, Status
from .runtime.errors import ConvergenceWarning, DataWarning, DegenerateFitWarning
from .storage import load, save
from .summaries.record import Summary
from .summaries.summary import summary
from .verbs.alignment import align
from .verbs.class_models.order import reorder
from .verbs.class_models.outcomes import Relation, relate
from .verbs.class_models.residuals import bivariate_residuals
from .verbs.columns import condition, marginal
from .verbs.imputation import impute
from .verbs.jacobian import log_jacobian
from .verbs.latent import reconstruct, transform
from .verbs.moments import covariance, mean
from .verbs.sampling import sample
from .verbs.scoring import log_prob, posterior, predict
from .verbs.selection.criteria import aic, bic, icl, parameter_count
from .verbs.selection.result import Selection
from .verbs.selection.select import select
from .verbs.sources.causes import CausalOrder, causal_order
from .verbs.sources.editing import remove_sources, source_stability
from .verbs.sources.measures import (
    Match,
    amari_distance,
    excess_kurtosis,
    match_sources,
    negentropy,
)
from .verbs.uncertainty.bootstrap import Bootstrap, bootstrap
from .verbs.uncertainty.likelihood_ratio import LikelihoodRatio, likelihood_ratio_test
from .verbs.uncertainty.pooling import Pooled, pool
from .verbs.uncertainty.standard_errors import standard_errors

__all__ = [
    "HMM",
    "ICA",
    "KDE",
    "Autoregression",
    "Batch",
    "BayesianMixture",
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
    "GatedZeroInflated",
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
    "Pooled",
    "Product",
    "Regression",
    "Relation",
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
    "align",
    "amari_distance",
    "autoregression",
    "bayesian_mixture",
    "bernoulli",
    "beta",
    "bic",
    "bivariate_residuals",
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
    "multiple_impute",
    "multiply",
    "negative_binomial",
    "negentropy",
    "oblique",
    "parameter",
    "parameter_count",
    "plot",
    "poisson",
    "pool",
    "posterior",
    "ppca",
    "predict",
    "product",
    "protocol",
    "pytree",
    "reconstruct",
    "regression",
    "relate",
    "remove_sources",
    "reorder",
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
