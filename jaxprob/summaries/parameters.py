"""A model's arrays, with a name for each entry. Their values may be traced."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxprob.models.ica.model import ICA
from jaxprob.models.kde.model import KDE
from jaxprob.models.linear.predictors import Linear
from jaxprob.models.sequences.discrete_chain.model import MarkovChain
from jaxprob.models.sequences.hmm.model import HMM, HMMBase
from jaxprob.models.sequences.linear_gaussian.autoregression import Autoregression
from jaxprob.models.sequences.linear_gaussian.gaussian_chain import GaussianChain
from jaxprob.models.sequences.linear_gaussian.state_space import StateSpace
from jaxprob.models.tables.discrete.bernoulli import Bernoulli
from jaxprob.models.tables.discrete.categorical import Categorical
from jaxprob.models.tables.discrete.joint_table import JointTable
from jaxprob.models.tables.discrete.multinomial import Multinomial
from jaxprob.models.tables.factors.model import FactorAnalyzer
from jaxprob.models.tables.factors.oblique import Oblique
from jaxprob.models.tables.gaussian.model import Gaussian
from jaxprob.models.tables.gaussian.student_t import StudentT
from jaxprob.models.tables.regression.model import Regression
from jaxprob.models.tables.zero_inflated import ZeroInflated
from jaxprob.models.wrappers.mixture.base import MixtureBase
from jaxprob.models.wrappers.mixture.model import GatedMixture
from jaxprob.models.wrappers.product import Product
from jaxprob.protocol.model import Model
from jaxprob.runtime.tracing import on_host
from jaxprob.runtime.types import AnyArray
from jaxprob.summaries.naming import Names


class Array(NamedTuple):
    """One parameter, in all the components."""

    components: list[Any]
    part: str | None
    parameter: str
    entries: list[tuple[Any, Any]]  # the name of each, and what it goes by, or `None`
    values: Any  # (components, entries)
    # The range of all the entries, or of each: as `parameter` names it, or else "correlation".
    constraint: str | tuple[str, ...] = "real"

    def within(self, constraint: str) -> "Array":
        return self._replace(constraint=constraint)

    def as_covariances(self, one: Any, other: Any) -> "Array":
        """Return it as entries of matrices, at those rows and columns. Variances are positive."""
        kinds = np.where(np.equal(one, other), "positive", "real")
        return self._replace(constraint=tuple(kinds.ravel().tolist()))


class _Place(NamedTuple):
    """Where in a nested model."""

    names: Names
    classes: tuple[list[Any], ...] = ()  # for each leading axis
    part: str | None = None
    oblique: Oblique | None = None  # of its one factor model

    def array(self, parameter: str, values: AnyArray, entries: list[tuple[Any, Any]]) -> Array:
        paths = itertools.product(*self.classes)
        components = [" / ".join(map(str, a)) if len(a) > 1 else a[0] if a else None for a in paths]
        values = on_host(values).reshape(len(components), -1)
        return Array(components, self.part, parameter, entries, values)

    def table(
        self, parameter: str, values: AnyArray, names: Any = (None,), by: Any = (None,)
    ) -> Array:
        return self.array(parameter, values, list(itertools.product(names, by)))

    def spread(self, parameter: str, values: AnyArray, columns: list[Any]) -> Array:
        """A covariance of any kind. Of a symmetric matrix, one triangle."""
        axes = values.ndim - len(self.classes)
        if axes < 2:
            return self.table(parameter, values, columns if axes else [None]).within("positive")
        one, other = np.triu_indices(len(columns))
        entries = [(columns[a], columns[b]) for a, b in zip(one, other, strict=True)]
        return self.array(parameter, values[..., one, other], entries).as_covariances(one, other)

    def within(self, classes: list[Any]) -> "_Place":
        return self._replace(classes=(*self.classes, classes))

    def class_names(self, count: int) -> list[Any]:
        return list(range(count)) if self.classes else self.names.of_classes(count)


def named_arrays(model: Model, names: Names, oblique: Oblique | None = None) -> list[Array]:
    return list(_of_any(model, _Place(names, oblique=oblique)))


def _of_any(model: Model, at: _Place) -> Iterator[Array]:
    if isinstance(model, Product):
        for name, part in model.parts.items():
            yield from _of_any(part, at._replace(part=name))
    elif isinstance(model, MixtureBase | HMMBase):
        yield from _of_classes(model, at)
    elif isinstance(model, ZeroInflated):
        columns = at.names.of_columns(at.part, model.zeros.shape[-1])
        yield at.table("extra zeros", model.zeros, columns).within("unit")
        yield from _of_any(model.base, at)
    elif isinstance(model, MarkovChain):
        yield from _of_chain(model, at)
    else:
        support = model.data_support()
        columns = at.names.of_columns(at.part, support.columns or 1)
        yield from (_of_levels if support.kind == "level" else _of_numbers)(model, at, columns)


def _of_classes(model: Any, at: _Place) -> Iterator[Array]:
    classes = at.class_names(model.class_count())
    each = at.within(classes)
    if isinstance(model, HMMBase):
        yield each.table("initial", model.initial).within("unit")
        yield from _of_transitions(model, at, classes)
        yield from _of_any(model.emissions, each)
        return
    clusters = classes[: model._size]
    each = at.within([*clusters, *["noise"] * model._has_noise])
    if isinstance(model, GatedMixture):
        yield each.table("log-odds", model.intercept, ["intercept"])
        covariates = at.names.of_covariates(model.coefficients.shape[-2])
        yield each.table("log-odds", model.coefficients.mT, covariates)
    else:
        yield each.table("weight", model.weights).within("unit")
    yield from _of_any(model.components, at.within(clusters))


def _of_transitions(model: Any, at: _Place, states: list[Any]) -> Iterator[Array]:
    if isinstance(model, HMM):
        yield at.table("transition", model.transition, states, states).within("unit")
        return
    origin, end = np.nonzero(~np.eye(len(states), dtype=bool))
    moves = [f"{states[a]} to {states[b]}" for a, b in zip(origin, end, strict=True)]
    covariates = ["intercept", *at.names.of_covariates(model.coefficients.shape[-3])]
    table = model._linear.table[..., origin, end, :].mT
    yield from [at.table("log-odds", table, covariates, moves)] if moves else []


def _of_chain(model: MarkovChain, at: _Place) -> Iterator[Array]:
    count, order, steps = model._layout
    states = model.names or next(iter(at.names.levels.values()), ()) or range(count)
    states = states if len(states) == count else range(count)
    pasts = [
        ", ".join(map(str, a)) if order > 1 else a[0]
        for a in itertools.product(states, repeat=order)
    ]
    yield at.table("initial", model.initial, pasts).within("unit")
    yield at.table("transition", model.transition, _by_step(pasts, steps), states).within("unit")


def _by_step(names: list[Any], steps: int | None) -> list[Any]:
    return names if steps is None else [f"{a} at {t}" for t in range(steps) for a in names]


def _of_levels(model: Model, at: _Place, columns: list[Any]) -> Iterator[Array]:
    counts = np.broadcast_to(model.data_support().levels, len(columns))
    levels = [at.names.of_levels(*pair) for pair in zip(columns, counts, strict=True)]
    if isinstance(model, Bernoulli):
        entries = [(name, names[1]) for name, names in zip(columns, levels, strict=True)]
        yield at.array("probability", model.probs, entries).within("unit")
    elif isinstance(model, Categorical):
        column, level = np.nonzero(np.arange(model.probs.shape[-1]) < counts[:, None])
        entries = [(columns[a], levels[a][b]) for a, b in zip(column, level, strict=True)]
        yield at.array("probability", model.probs[..., column, level], entries).within("unit")
    elif isinstance(model, JointTable):
        yield at.table("probability", model.probs, _cells(model, levels)).within("unit")
    else:
        yield from _of_numbers(model, at, columns)


def _cells(model: JointTable, levels: list[list[Any]]) -> list[Any]:
    """Traced rows have no names, and need none."""
    if not isinstance(model.rows, np.ndarray):
        return list(range(model.rows.shape[-2]))
    rows = model.rows.reshape(-1, *model.rows.shape[-2:])[0].astype(int)
    return [
        "unused"
        if row[0] < 0
        else ", ".join(str(names[a]) for names, a in zip(levels, row, strict=True))
        for row in rows
    ]


def _of_numbers(model: Model, at: _Place, columns: list[Any]) -> Iterator[Array]:
    if isinstance(model, Gaussian | StudentT | FactorAnalyzer | ICA):
        yield at.table("mean", model.mean, columns)
    if isinstance(model, Gaussian):
        is_full = model.covariance.ndim > model.mean.ndim
        yield at.spread("covariance" if is_full else "variance", model.covariance, columns)
    elif isinstance(model, StudentT):
        yield from (
            at.spread("scale", model.scale, columns),
            at.table("df", model.df).within("positive"),
        )
    elif isinstance(model, FactorAnalyzer):
        variances = model.noise + (model.loadings**2).sum(-2)
        factors = [f"factor {index}" for index in range(model.loadings.shape[-2])]
        if at.oblique is None:
            standardised = model.loadings.mT / variances[..., None] ** 0.5
            loadings = at.table("standardised loading", standardised, columns, factors)
            yield loadings.within("correlation")
        else:
            yield at.table("standardised loading", at.oblique.pattern.mT, columns, factors)
            one, other = np.triu_indices(len(factors), 1)
            pairs = [(factors[a], factors[b]) for a, b in zip(one, other, strict=True)]
            correlations = at.oblique.factor_correlations[..., one, other]
            if pairs:
                yield at.array("factor correlation", correlations, pairs).within("correlation")
        yield at.table("communality", 1 - model.noise / variances, columns).within("unit")
        yield at.table("noise", model.noise, columns).within("positive")
    elif isinstance(model, ICA):
        sources = [f"source {index}" for index in range(model.mixing.shape[-1])]
        yield at.table("mixing", model.mixing, columns, sources)
    elif isinstance(model, KDE):
        yield at.spread("bandwidth", model.bandwidth, columns)
    elif isinstance(model, Regression):
        covariates = ["intercept", *at.names.of_covariates(model.coefficients.shape[-2])]
        yield at.table("coefficient", model._linear.table, columns, covariates)
        if model.variance is not None:
            yield at.table("variance", model.variance, columns).within("positive")
        if model.dispersion is not None:
            yield at.table("dispersion", model.dispersion, columns).within("positive")
    elif isinstance(model, Multinomial):
        yield at.table("probability", model.probs, columns).within("unit")
    elif isinstance(model, Autoregression):
        lags = [f"{name}, lag {lag + 1}" for lag in range(model._order) for name in columns]
        table = Linear(model.intercept, model._slopes).table.mT
        yield at.table("coefficient", table, ["intercept", *lags], columns)
        yield at.spread("noise", model.noise, columns)
    elif isinstance(model, StateSpace):
        states = [f"state {index}" for index in range(model.transition.shape[-1])]
        yield at.table("mean", model.mean, columns)
        yield at.spread("noise", model.noise, columns)
        yield at.table("loading", model.loadings, columns, states)
        yield at.table("transition", model.transition, states, states)
        yield at.spread("transition covariance", model.transition_covariance, states)
        yield at.table("initial mean", model.initial_mean, states)
        yield at.spread("initial covariance", model.initial_covariance, states)
    elif isinstance(model, GaussianChain):
        yield from _of_gaussian_chain(model, at, columns)
    else:
        for field in model.declared_fields():
            shape = field.values.shape[len(at.classes) :]
            axes: list[Any] = [
                columns if axis == "d" else range(size)
                for axis, size in zip(field.axes, shape, strict=True)
            ]
            by = [list(itertools.product(*axes[1:]))] if len(axes) > 2 else axes[1:]
            named = at.table(field.name, field.values, *axes[:1], *by)
            if field.domain.name == "covariance":
                yield named.as_covariances(*np.indices(shape)[-2:])
            else:
                yield named.within(field.domain.name)


def _of_gaussian_chain(model: GaussianChain, at: _Place, columns: list[Any]) -> Iterator[Array]:
    steps = model.offset.shape[-2] if model.offset.ndim > model.initial_mean.ndim else None
    later = _by_step(columns, steps)
    yield at.table("initial mean", model.initial_mean, columns)
    yield at.spread("initial covariance", model.initial_covariance, columns)
    yield at.table("transition", model.transition, later, columns)
    yield at.table("offset", model.offset, later)
    places = np.indices((steps or 1, len(columns), len(columns)))[1:]
    yield at.table("noise", model.noise, later, columns).as_covariances(*places)
