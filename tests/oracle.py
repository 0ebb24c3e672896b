"""Slow float64 answers from SciPy and from enumeration, which share no code with the package."""

import itertools

import jax
import numpy as np
from scipy import linalg, special, stats

import jaxprob as jp
from tests import bayesian_oracle


def as_float64(tree):
    return jax.tree.map(lambda array: np.asarray(array, float), tree)


def component(mixture, index):
    return jax.tree.map(lambda array: array[index], mixture.components)


def as_matrix(spread, d):
    return spread if np.ndim(spread) == 2 else np.eye(d) * spread


def joint_scores(mixture, x):
    """`(n, k)`: log p(x, component)."""
    if isinstance(mixture, jp.BayesianMixture):
        return bayesian_oracle.joint_scores(mixture, x)
    with np.errstate(divide="ignore"):
        logs = np.log(np.asarray(mixture.weights, float))
    return np.stack([log + log_prob(component(mixture, i), x) for i, log in enumerate(logs)], 1)


def dense_table(model):
    """The probabilities of a `JointTable`, with an axis for each column."""
    sizes = np.broadcast_to(model.levels, model.rows.shape[1])
    table = np.full(sizes, np.exp(float(model.log_unlisted)))
    for row, log in zip(np.asarray(model.rows, int), np.asarray(model.log_probs), strict=True):
        if row[0] >= 0:
            table[tuple(row)] = np.exp(float(log))
    return table


def all_rows(sizes):
    return np.array(list(itertools.product(*map(range, sizes))), float)


def log_prob(model, x):
    model, x = as_float64(model), as_float64(x) if isinstance(x, dict) else np.asarray(x, float)
    if isinstance(model, jp.Mixture | jp.BayesianMixture):
        return special.logsumexp(joint_scores(model, x), axis=1)
    if isinstance(model, jp.Product):
        return sum(log_prob(part, x[name]) for name, part in model.parts.items())
    if isinstance(model, jp.MarkovChain):
        return (
            _sum_over_paths(model, x) if np.isnan(x).any() else _path_scores(model, x.astype(int))
        )
    if isinstance(model, jp.HMM):
        return special.logsumexp(hidden_paths(model, x)[1], axis=1)
    if isinstance(model, jp.GaussianChain):
        return log_prob(dense_chain(model, x.shape[1]), x.reshape(len(x), -1))
    if isinstance(model, jp.StateSpace):
        joint, hidden = dense_system(model, x.shape[1]), x.shape[1] * len(model.transition)
        blank = np.full((len(x), hidden), np.nan)
        return log_prob(joint, np.hstack([blank, x.reshape(len(x), -1)]))
    if isinstance(model, jp.Autoregression):
        return _autoregression_scores(model, x).sum(1)
    if isinstance(model, jp.ZeroInflated):
        return _inflated_scores(model, x)
    if type(model).__name__ == "IndependentT":
        return np.nansum(stats.t.logpdf(x, model.df, model.mean, model.scale**0.5), 1)
    if type(model).__name__ == "GammaPoisson":
        odds = model.exposure / (model.exposure + 1)
        return np.nansum(stats.nbinom.logpmf(x, model.events, odds), 1)
    scores = np.zeros(len(x))
    patterns, pattern_of_row = np.unique(~np.isnan(x), axis=0, return_inverse=True)
    for index, seen in enumerate(patterns):
        if seen.any():
            rows = pattern_of_row == index
            with np.errstate(divide="ignore"):
                scores[rows] = _observed(model, x[rows][:, seen], seen)
    return scores


def _observed(model, x, seen):
    if isinstance(model, jp.FactorAnalyzer):
        model = jp.Gaussian(model.mean, model.loadings.T @ model.loadings + np.diag(model.noise))
    if isinstance(model, jp.Gaussian | jp.StudentT):
        is_normal = isinstance(model, jp.Gaussian)
        spread = as_matrix(model.covariance if is_normal else model.scale, len(seen))
        scale = np.sqrt(np.diag(spread))[seen]
        shape = spread[seen][:, seen] / np.outer(scale, scale)
        law = (
            stats.multivariate_normal(cov=shape)
            if is_normal
            else stats.multivariate_t(shape=shape, df=float(model.df))
        )
        return law.logpdf((x - model.mean[seen]) / scale) - np.log(scale).sum()
    if isinstance(model, jp.Bernoulli):
        return stats.bernoulli.logpmf(x, model.probs[seen]).sum(1)
    if isinstance(model, jp.Poisson):
        return stats.poisson.logpmf(x, model.rates[seen]).sum(1)
    if isinstance(model, jp.Multinomial):
        return stats.multinomial.logpmf(x, x.sum(1), model.probs[seen] / model.probs[seen].sum())
    if type(model).__name__ == "DirichletMultinomial":
        counts = x.astype(int)
        return stats.dirichlet_multinomial.logpmf(counts, model.concentration[seen], counts.sum(1))
    if isinstance(model, jp.Categorical):
        return np.log(model.probs[np.flatnonzero(seen), x.astype(int)]).sum(1)
    return np.log(dense_table(model).sum(tuple(np.flatnonzero(~seen)))[tuple(x.astype(int).T)])


def _autoregression_scores(model, x):
    """`(n, length)`, with 0 where a position is taken as given."""
    order, length = len(model.coefficients), x.shape[1]
    errors = x[:, order:] - model.intercept
    for lag, matrix in enumerate(model.coefficients, 1):
        errors = errors - x[:, order - lag : length - lag] @ matrix.T
    scores = stats.multivariate_normal(cov=model.noise).logpdf(errors)
    return np.pad(np.nan_to_num(scores.reshape(len(x), -1)), ((0, 0), (order, 0)))


def lagged_least_squares(x, order):
    """For one series `(length, d)`: the likelihood, and the slopes `(order * d, d)` with errors."""
    x = np.asarray(x, float)
    lags = np.hstack([x[order - lag : len(x) - lag] for lag in range(1, order + 1)])
    basis, upper = np.linalg.qr(lags - lags.mean(0))
    outputs, inverse = x[order:] - x[order:].mean(0), np.linalg.inv(upper)
    residuals = outputs - basis @ (basis.T @ outputs)
    noise = residuals.T @ residuals / len(outputs)
    total = -len(outputs) / 2 * np.linalg.slogdet(2 * np.pi * np.e * noise)[1]
    errors = np.sqrt(np.outer((inverse**2).sum(1), noise.diagonal()))
    return total, inverse @ basis.T @ outputs, errors


def _inflated_scores(model, x):
    """A sum over the sets of entries that may be extra zeros, which the base then does not see."""
    is_hurdle, scores = not isinstance(model.base, jp.Poisson), []
    for is_extra in all_rows([2] * x.shape[1]) > 0:
        is_possible = ((x == 0) == is_extra if is_hurdle else (x == 0) | ~is_extra).all(1)
        odds = np.where(np.isnan(x), 0, np.log(np.where(is_extra, model.zeros, 1 - model.zeros)))
        rest = log_prob(model.base, np.where(is_extra, np.nan, x))
        scores.append(np.where(is_possible, odds.sum(1) + rest, -np.inf))
    return special.logsumexp(scores, 0)


def gaussian_conditional(mean, covariance, row):
    """`row` with conditional means for missing values, and their covariance, padded with zeros."""
    missing, filled, uncertainty = np.isnan(row), row.copy(), np.zeros_like(covariance)
    gain = covariance[missing][:, ~missing] @ np.linalg.inv(covariance[~missing][:, ~missing])
    filled[missing] = mean[missing] + gain @ (row - mean)[~missing]
    uncertainty[np.ix_(missing, missing)] = (
        covariance[missing][:, missing] - gain @ covariance[~missing][:, missing]
    )
    return filled, uncertainty


def gaussian_em_step(mixture, x, weights, labels, hard=False):
    """One textbook step for full covariances, a row at a time."""
    mixture = as_float64(mixture)
    parts = [component(mixture, index) for index in range(len(mixture.weights))]
    expected = [[gaussian_conditional(p.mean, p.covariance, row) for row in x] for p in parts]
    filled, uncertainty = (np.array([[e[i] for e in own] for own in expected]) for i in (0, 1))
    scores = joint_scores(mixture, x)
    if hard:
        completed = [log_prob(part, rows) for part, rows in zip(parts, filled, strict=True)]
        scores = np.log(mixture.weights) + np.stack(completed, 1)
    scores[(labels[:, None] >= 0) & (labels[:, None] != np.arange(len(parts)))] = -np.inf
    shares = np.eye(len(parts))[scores.argmax(1)] if hard else special.softmax(scores, axis=1)
    shares = shares.T * weights * (~np.isnan(x).all(1) | (labels >= 0))
    counts = shares.sum(1)
    means = np.einsum("kn,knd->kd", shares, filled) / counts[:, None]
    deviations = filled - means[:, None]
    spread = deviations[..., None] * deviations[..., None, :] + (0 if hard else uncertainty)
    covariances = np.einsum("kn,knij->kij", shares, spread) / counts[:, None, None]
    return jp.Mixture(counts / counts.sum(), jp.Gaussian(means, covariances))


def _path_scores(chain, x):
    """Of complete sequences."""
    order, scores = chain.order, np.log(chain.initial[tuple(x.T[: chain.order])])
    steps = x.shape[1] - order
    index = tuple(x[:, start : start + steps] for start in range(order + 1))
    if chain.transition.ndim > order + 1:
        index = (np.arange(steps), *index)
    return scores + np.log(chain.transition[index]).sum(1)


def _sum_over_paths(chain, x):
    paths = all_rows([chain.initial.shape[-1]] * x.shape[1])
    agrees = ((x[:, None] == paths) | np.isnan(x)[:, None]).all(2)
    return np.log(agrees @ np.exp(_path_scores(chain, paths.astype(int))))


def emission_scores(model, x):
    """`(n, length, states)`."""
    states = len(model.initial)
    if isinstance(model.emissions, jp.Autoregression):
        each = (jax.tree.map(lambda a, i=i: a[i], model.emissions) for i in range(states))
        return np.stack([_autoregression_scores(as_float64(own), x) for own in each], 2)
    rows = jax.tree.map(lambda part: np.asarray(part, float).reshape(-1, part.shape[-1]), x)
    scores = joint_scores(jp.Mixture(np.ones(states), model.emissions), rows)
    return scores.reshape(*jax.tree.leaves(x)[0].shape[:2], states)


def hidden_paths(model, x, labels=None):
    """An `HMM`'s paths, and `(n, paths)`: the log-probability of each with each sequence."""
    scores, chain = (
        emission_scores(model, x),
        as_float64(jp.MarkovChain(*jax.tree.leaves(model)[:2])),
    )
    paths = all_rows([scores.shape[2]] * scores.shape[1]).astype(int)
    with np.errstate(divide="ignore"):
        joint = _path_scores(chain, paths) + scores[:, range(scores.shape[1]), paths].sum(2)
    if labels is not None:
        joint[((labels[:, None] >= 0) & (labels[:, None] != paths)).any(2)] = -np.inf
    return paths, joint


def forward_backward(model, x):
    """For one sequence `(length, d)`: its score, the posterior, and the expected transitions."""
    model, scores = as_float64(model), emission_scores(model, x[None])[0]
    with np.errstate(divide="ignore"):
        logs, forward, backward = np.log(model.transition), scores.copy(), np.zeros_like(scores)
        forward[0] += np.log(model.initial)
    for t in range(1, len(x)):
        forward[t] += np.logaddexp.reduce(forward[t - 1][:, None] + logs)
        backward[-t - 1] = np.logaddexp.reduce(logs + scores[-t] + backward[-t], axis=1)
    total = special.logsumexp(forward[-1])
    pairs = forward[:-1, :, None] + logs + (scores + backward)[1:, None]
    return total, np.exp(forward + backward - total), np.exp(pairs - total).sum(0)


def dense_chain(chain, length):
    """The `Gaussian` over a whole flattened sequence, from its block-bidiagonal equations."""
    chain, d = as_float64(chain), len(chain.initial_mean)
    matrices, noises = (
        np.broadcast_to(own, (length - 1, d, d)) for own in (chain.transition, chain.noise)
    )
    system = np.eye(length * d)
    system[d:, :-d] -= linalg.block_diag(*matrices)
    solution = np.linalg.inv(system)
    offsets = np.append(chain.initial_mean, np.broadcast_to(chain.offset, (length - 1, d)))
    noise = linalg.block_diag(chain.initial_covariance, *noises)
    return jp.Gaussian(solution @ offsets, solution @ noise @ solution.T)


def dense_system(model, length, inputs=None):
    """The `Gaussian` of a `StateSpace` over all its states, and then all its observations."""
    model, m = as_float64(model), len(model.transition)
    pushes = np.zeros(m) if model.state_offset is None else model.state_offset
    levels = np.tile(model.mean, (length, 1))
    if inputs is not None:
        pushes = pushes + inputs[1:] @ model.state_coefficients
        levels = levels + inputs @ model.coefficients
    steps = model.transition, pushes, model.transition_covariance
    states = dense_chain(
        jp.GaussianChain(model.initial_mean, model.initial_covariance, *steps), length
    )
    reach = np.vstack([np.eye(length * m), np.kron(np.eye(length), model.loadings)])
    mean = reach @ states.mean + np.append(np.zeros(length * m), levels)
    noise = linalg.block_diag(np.zeros((length * m,) * 2), *[model.noise] * length)
    return jp.Gaussian(mean, reach @ states.covariance @ reach.T + noise)


def assert_frequencies(indices, weights):
    """A chi-squared test, with the rare cells pooled."""
    counts = np.bincount(indices, minlength=len(weights))
    expected = len(indices) * weights / weights.sum()
    assert not counts[weights == 0].any()
    cell = np.where(expected < 5, expected.argmax(), np.arange(len(weights)))
    counts, expected = np.bincount(cell, counts), np.bincount(cell, expected)
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3
