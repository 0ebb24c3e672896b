"""Textbook answers for Bayesian mixtures, in float64 and from SciPy alone.

Each function takes one component's posterior, whose arrays are NumPy's, and rows with NaN for gaps.
"""

import jax
import numpy as np
from scipy import special, stats


def kind(model):
    return type(model).__name__


def by_row(function, x):
    """`function(values, is_seen)` for each row, and 0 for a row with nothing observed."""
    return np.array(
        [function(a[b], b) if b.any() else 0.0 for a, b in zip(x, ~np.isnan(x), strict=True)]
    )


def expected_logs(concentration):
    with np.errstate(invalid="ignore"):
        return special.digamma(concentration) - special.digamma(
            concentration.sum(-1, keepdims=True)
        )


def predictive_scores(model, x):
    """`(n,)`: the log-density of each row, averaged over the posterior."""
    if kind(model) == "Product":
        return sum(predictive_scores(part, x[name]) for name, part in model.parts.items())

    def of_row(row, seen):
        if kind(model) == "BayesianPoisson":
            odds = model.exposure[seen] / (model.exposure[seen] + 1)
            return stats.nbinom.logpmf(row, model.events[seen], odds).sum()
        if kind(model) == "BayesianMultinomial":
            counts = row.astype(int)
            law = stats.dirichlet_multinomial(model.concentration[seen], max(counts.sum(), 1))
            return law.logpmf(counts) if counts.any() else 0.0
        if kind(model) != "BayesianGaussian":
            shares = model.concentration / model.concentration.sum(1, keepdims=True)
            return np.log(shares[np.flatnonzero(seen), row.astype(int)]).sum()
        widening, mean = 1 + 1 / model.mean_rows, model.mean[seen]
        if model.covariance.ndim == 1:
            scale = np.sqrt(widening * model.covariance)[seen]
            return stats.t.logpdf(row, model.df[seen], mean, scale).sum()
        df, shape = model.df, np.diag(np.broadcast_to(widening, seen.shape)) * model.covariance
        if model.covariance.ndim == 2:
            df = model.df - len(seen) + 1
            shape = widening * model.covariance * model.df / df
        return stats.multivariate_t(mean, shape[seen][:, seen], float(df)).logpdf(row)

    return by_row(of_row, x)


def expected_scores(model, x):
    """`(n,)`: each row's expected log-density, or its log-integral over any missing values."""
    if kind(model) == "Product":
        return sum(expected_scores(part, x[name]) for name, part in model.parts.items())

    def of_row(row, seen):
        if kind(model) == "BayesianPoisson":
            logs = special.digamma(model.events) - np.log(model.exposure)
            rates = model.events / model.exposure
            return (row * logs[seen] - rates[seen] - special.gammaln(row + 1)).sum()
        if kind(model) == "BayesianMultinomial":
            # The events in the missing columns are summed out, as a negative multinomial's are.
            logs, total = expected_logs(model.concentration), row.sum()
            ways = special.gammaln(total + 1) - special.gammaln(row + 1).sum()
            return ways + row @ logs[seen] - total * np.log1p(-np.exp(logs[~seen]).sum())
        if kind(model) != "BayesianGaussian":
            return expected_logs(model.concentration)[np.flatnonzero(seen), row.astype(int)].sum()
        if model.covariance.ndim < 2:
            variances = np.broadcast_to(model.covariance, seen.shape)
            gap = special.digamma(model.df / 2) - np.log(model.df / 2)
            offsets = gap - 1 / model.mean_rows - model.blur / variances
            plain = stats.norm.logpdf(row, model.mean[seen], variances[seen] ** 0.5)
            return (plain + offsets[seen] / 2).sum()
        d = len(seen)
        gap = special.digamma((model.df - np.arange(d)) / 2).sum() - d * np.log(model.df / 2)
        offset = gap - d / model.mean_rows - np.trace(np.linalg.solve(model.covariance, model.blur))
        law = stats.multivariate_normal(model.mean[seen], model.covariance[seen][:, seen])
        return law.logpdf(row) + offset / 2

    return by_row(of_row, x)


def joint_scores(mixture, x, expected=False):
    """`(n, k)`: each row with each component, by the predictive or as the E-step scores it."""
    mixture, x = jax.tree.map(lambda array: np.asarray(array, float), (mixture, x))
    logs = np.log(mixture.concentration / mixture.concentration.sum())
    logs = expected_logs(mixture.concentration) if expected else logs
    scores = expected_scores if expected else predictive_scores
    components = (jax.tree.map(lambda a, i=i: a[i], mixture.components) for i in range(len(logs)))
    return np.stack([scores(component, x) for component in components], 1) + logs


def at_prior(model):
    """The posterior of one component before it has seen any row."""
    if kind(model) == "Product":
        return type(model)({name: at_prior(part) for name, part in model.parts.items()})
    names = [name for name in vars(model) if name.startswith("prior")]
    return model.with_parameters(
        {
            name.removeprefix("prior_").replace("prior", "concentration"): getattr(model, name)
            for name in names
        }
    )


def after_row(model, row):
    """The posterior of one component once it has seen one more `row`, which is complete."""
    if kind(model) == "Product":
        return type(model)({name: after_row(part, row[name]) for name, part in model.parts.items()})
    if kind(model) == "BayesianPoisson":
        changes = {"events": model.events + row, "exposure": model.exposure + 1}
    elif kind(model) == "BayesianMultinomial":
        changes = {"concentration": model.concentration + row}
    elif kind(model) != "BayesianGaussian":
        levels = np.arange(model.concentration.shape[1])
        changes = {"concentration": model.concentration + (row[:, None] == levels)}
    else:
        gap, rows, axes = row - model.mean, model.mean_rows, model.covariance.ndim
        scatter = rows / (rows + 1) * (np.outer(gap, gap) if axes == 2 else gap**2)
        df = model.df + (1 if axes else len(row))
        covariance = (model.df * model.covariance + (scatter if axes else scatter.sum())) / df
        mean = model.mean + gap / (rows + 1)
        changes = {"mean": mean, "covariance": covariance, "mean_rows": rows + 1, "df": df}
    return jax.tree.map(np.asarray, model.with_parameters(changes))


def exact_evidence(component, x):
    """The log-evidence of complete rows, as the sum of each one's score given those before it."""
    model, x = jax.tree.map(lambda array: np.asarray(array, float), (at_prior(component), x))
    total = 0.0
    for index in range(len(jax.tree.leaves(x)[0])):
        row = jax.tree.map(lambda part, index=index: part[index], x)
        total += predictive_scores(model, jax.tree.map(lambda part: part[None], row))[0]
        model = after_row(model, row)
    return total
