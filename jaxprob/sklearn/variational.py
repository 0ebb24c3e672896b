"""The steps of scikit-learn's variational mixture of Gaussians, for `bayesian_mixture.py`.

Its model is not that of `jaxprob.bayesian_mixture`. It has other default priors, it may have a
Dirichlet process over the weights, and it treats a tied, diagonal or spherical covariance as an
average of full ones. So its M-step is written here, in NumPy's float64, on a few small arrays. The
E-step, which does all the work on the rows, is the compiled one of an ordinary `Mixture`.

A *spread* is a covariance or a scatter. Each of the `k` components has its own here, which is
`(d, d)` for the kinds `"full"` and `"tied"`, and `(d,)` for `"diag"` and `"spherical"`. A missing
value is one more hidden variable, so every row counts in every column.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from jaxprob.data.containers.rows import Rows
from jaxprob.fitting.loop.passes import expect
from jaxprob.models.tables.gaussian.model import Gaussian
from jaxprob.models.wrappers.mixture.model import Mixture

MATRIX_KINDS = "full", "tied"
"""The values of `covariance_type` whose spreads are matrices."""

_SINGULAR = (
    "a component's covariance is singular, as when it has too few rows or a column is a "
    "combination of others: raise reg_covar, use fewer components, or pass X as float64"
)


class Sums(NamedTuple):
    """What an M-step needs of the rows, each weighted by its responsibility."""

    counts: np.ndarray  # (k,)
    centers: np.ndarray  # (k, d): the points from which the deviations below are measured
    first: np.ndarray  # (k, d): the sum of the deviations
    second: np.ndarray  # spreads: the sum of their products
    entropy: float = 0.0  # that of the responsibilities, and of any missing values


class Prior(NamedTuple):
    """The estimator's priors and options, once they are checked and given their defaults."""

    kind: str  # the `covariance_type`
    is_process: bool  # whether the weights have a Dirichlet process, and not a Dirichlet
    concentration: float
    mean_precision: float
    mean: np.ndarray  # (d,)
    df: float
    scatter: np.ndarray  # one spread
    ridge: float  # `reg_covar`, which is added to each row's variances


class Posterior(NamedTuple):
    """The fitted parameters, with an entry for each component even where they are tied."""

    concentration: np.ndarray  # (k,) for a Dirichlet, or (2, k) for the betas of a process
    mean_precision: np.ndarray  # (k,)
    means: np.ndarray  # (k, d)
    df: np.ndarray  # (k,)
    covariances: np.ndarray  # spreads: the inverses of the expected precisions

    @property
    def weights(self) -> np.ndarray:
        """The expected weights `(k,)`, scaled to a sum of 1."""
        if self.concentration.ndim == 1:
            return self.concentration / self.concentration.sum()
        return special.softmax(
            _stick_lengths(np.log(self.concentration / self.concentration.sum(0)))
        )

    @property
    def _shapes(self) -> np.ndarray:
        """The shapes `(k, d)` of the gammas from which each Wishart is built."""
        return (self.df[:, None] - np.arange(self.means.shape[1])) / 2

    @property
    def logits(self) -> np.ndarray:
        """What the E-step adds to the log-density of each component's Gaussian, `(k,)`.

        That is its expected log-weight, less a penalty for the doubt about its parameters.
        """
        logs = special.digamma(self.concentration) - special.digamma(self.concentration.sum(0))
        logs = logs if logs.ndim == 1 else _stick_lengths(logs)
        doubt = np.log(self.df / 2) + 1 / self.mean_precision
        return logs + (special.digamma(self._shapes) - doubt[:, None]).sum(1) / 2

    def lower_bound(self, entropy: float) -> float:
        """Return scikit-learn's bound, which has no constants, just after an M-step.

        It is the `entropy` of that step's `Sums`, plus the log-normalisers of the posteriors.
        """
        d, gammaln = self.means.shape[1], special.gammaln
        of_weights = gammaln(self.concentration).sum() - gammaln(self.concentration.sum(0)).sum()
        volumes = _log_determinants(self.covariances) + d * np.log(self.df / 2)
        of_precisions = gammaln(self._shapes).sum() - self.df @ volumes / 2
        return entropy + of_weights + of_precisions - d / 2 * np.log(self.mean_precision).sum()


def _stick_lengths(logs: np.ndarray) -> np.ndarray:
    """Return the log-weights `(k,)` of a stick that is broken `k` times.

    `logs` `(2, k)` has the log of the share that each break takes, and of the share that it leaves.
    """
    return logs[0] + np.cumsum(logs[1]) - logs[1]


def _products(vectors: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Return each of the `vectors` `(k, d)` times itself, shaped as the spreads `like`."""
    return vectors[:, :, None] * vectors[:, None] if like.ndim == 3 else vectors**2


def _log_determinants(spreads: np.ndarray) -> np.ndarray:
    """Return the log-determinant `(k,)` of each spread, or raise if any is singular."""
    try:
        roots = np.linalg.cholesky(spreads).diagonal(0, 1, 2) if spreads.ndim == 3 else None
    except np.linalg.LinAlgError:
        raise ValueError(_SINGULAR) from None
    variances = spreads if roots is None else roots**2
    if not (variances > 0).all():
        raise ValueError(_SINGULAR)
    return np.log(variances).sum(1)


def m_step(prior: Prior, sums: Sums) -> Posterior:
    """Return the posterior that the `prior` and the `sums` give."""
    counts, (k, d) = sums.counts, sums.first.shape
    axes = (k,) + (1,) * (sums.second.ndim - 1)
    gap, mean_precision = prior.mean - sums.centers, prior.mean_precision + counts
    shift = (sums.first + prior.mean_precision * gap) / mean_precision[:, None]
    ridge = prior.ridge * (np.eye(d) if prior.kind in MATRIX_KINDS else 1)
    scatter = prior.scatter + sums.second + counts.reshape(axes) * ridge
    scatter += prior.mean_precision * _products(gap, scatter)
    scatter -= mean_precision.reshape(axes) * _products(shift, scatter)
    df = prior.df + counts
    if prior.kind == "tied":
        scatter[:], df[:] = scatter.mean(0), df.mean()
    if prior.kind == "spherical":
        scatter[:] = scatter.mean(1, keepdims=True)
    concentration = prior.concentration + counts
    if prior.is_process:
        later = np.append(np.cumsum(counts[:0:-1])[::-1], 0)
        concentration = np.stack([1 + counts, prior.concentration + later])
    covariances = scatter / df.reshape(axes)
    return Posterior(concentration, mean_precision, sums.centers + shift, df, covariances)


def scoring_mixture(logits: np.ndarray, means: Any, spreads: Any, dtype: Any) -> Mixture:
    """Return the mixture of these Gaussians in `dtype`, whose weights are the `logits`' softmax."""
    logits, means, spreads = (np.asarray(array, dtype) for array in (logits, means, spreads))
    return Mixture(logits=logits, components=Gaussian(means, spreads))


def e_step(logits: np.ndarray, means: Any, spreads: Any, rows: Rows, dtype: Any) -> Sums:
    """Return the sums of the `rows`, which are shared among Gaussians by one compiled pass.

    The entropy needs no pass of its own. It is the total of the rows' scores, less the expected
    joint score of the rows and their components, and the moments give the latter.
    """
    logits = special.log_softmax(logits)
    model = scoring_mixture(logits, means, spreads, dtype)
    found, gaussians = jax.device_get(expect(model, rows)[0]), model.components
    if not np.isfinite(found.log_likelihood):
        raise ValueError(_SINGULAR)
    moments = found.sums.components
    counts, centers, spreads, seen, first, second = (
        np.asarray(array, float)
        for array in (found.sums.counts[0], gaussians.mean, gaussians.covariance, *moments[1:])
    )
    if spreads.ndim == 3:
        distances = np.trace(np.linalg.solve(spreads, second), axis1=1, axis2=2)
    else:
        # A diagonal form leaves missing values out. Each has its component's mean and variance.
        second = second + np.maximum(counts[:, None] - seen, 0) * spreads
        distances = (second / spreads).sum(1)
    normalizers = centers.shape[1] * np.log(2 * np.pi) + _log_determinants(spreads)
    joint = counts @ (np.where(counts > 0, logits, 0) - normalizers / 2) - distances.sum() / 2
    return Sums(counts, centers, first, second, float(found.log_likelihood) - joint)


def sums_of(x: np.ndarray, responsibilities: np.ndarray, kind: str) -> Sums:
    """Return the sums of the complete rows `x` `(n, d)`, for these `responsibilities` `(n, k)`."""
    counts = responsibilities.sum(0, dtype=float)
    centers = responsibilities.T @ x / np.where(counts > 0, counts, 1)[:, None]
    centers[counts == 0] = x[0]

    def scatter(shares: np.ndarray, center: np.ndarray) -> np.ndarray:
        """Return one component's spread, from the rows that it has any share of."""
        deviations, shares = x[shares > 0] - center, shares[shares > 0]
        return (
            shares * deviations.T @ deviations if kind in MATRIX_KINDS else shares @ deviations**2
        )

    second = np.stack(list(map(scatter, responsibilities.T, centers)))
    return Sums(counts, centers, np.zeros_like(centers), second)
