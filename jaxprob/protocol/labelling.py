"""A model's parameters with a name for each entry, as `summary` lists them.

`Model.summary_arrays` gets a `Place`, and yields the `NamedArray`s that the place's methods make.
`summaries/summary.py` calls it on concrete values for the table, and on traced ones for the
standard errors. There are three records:

- `Names` holds what the user's data calls its `columns` (by the part of a product), the `levels` of
  each categorical column, the `classes` of its labels, and its `covariates`. Whatever has no name
  goes by its number.
- A `Place` says where a model lies among the mixtures, HMMs and products that *wrap* it. It holds
  the `names`, the product's `part` that the model explains, and in `classes` a list of class names
  for each mixture or HMM around it, outermost first. The `values` that its methods take have a
  leading axis for each of those lists, written `...`, and `parameter` is their title in the table.
- A `NamedArray` is one parameter, as `values` `(components, entries)`. Each entry has a *pair of
  names*, `(name, by)`. The first is usually a column, and the second a level, a covariate or
  another column. One that does not apply is `None`. The `constraint` is the range, such as
  `"positive"`, within which the summary keeps the confidence intervals.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxprob.protocol.parameters.choices import Used
from jaxprob.protocol.parameters.declared import Declared
from jaxprob.runtime.tracing import on_host
from jaxprob.runtime.types import AnyArray


class Names(NamedTuple):
    """The names of columns, levels, classes and covariates. Whatever has none gets its number."""

    columns: Mapping[str | None, list[Any]]  # by the name of a product's part, or under `None`
    levels: Mapping[Any, tuple[Any, ...]]  # by the name of the column
    classes: tuple[Any, ...]
    covariates: list[Any]

    def of_columns(self, part: str | None, count: int) -> list[Any]:
        """Name the `count` columns of that `part`, or raise if it has another number of names.

        `part` is `None` unless the model is a part of a product. Columns that have no names get
        their numbers.
        """
        known = self.columns.get(part) or range(count)
        if len(known) != count:
            raise ValueError(f"the model has {count} column(s) where the names are {list(known)}")
        return list(known)

    def of_levels(self, column: Any, count: int) -> list[Any]:
        """Name the `count` levels of that `column`, or raise if it has another number of names.

        `column` is the name of a categorical column. Levels that have no names get their numbers.
        """
        known = self.levels.get(column) or range(count)
        if len(known) != count:
            raise ValueError(f"the model has {count} levels of {column!r}, and the schema {known}")
        return list(known)

    def of_classes(self, count: int) -> list[Any]:
        """Name `count` classes. Those that no label names get their numbers.

        The user's labels name the first classes, and a model may have more than they mention.
        """
        return [*self.classes[:count], *range(len(self.classes), count)]

    def of_covariates(self, count: int) -> list[Any]:
        """Name `count` covariates, or number them if the known names are not as many."""
        return self.covariates if len(self.covariates) == count else list(range(count))


class Marginal(NamedTuple):
    """The posterior of each entry of a `NamedArray` on its own, in the shape of its values."""

    deviation: Any  # the standard deviations
    quantile: Callable[[float], Any]  # gives the quantiles at a level between 0 and 1


class NamedArray(NamedTuple):
    """One parameter in all the components, which becomes one table of a summary."""

    components: list[Any]  # the name of each
    part: str | None  # the part of a product that it belongs to
    parameter: str
    entries: list[tuple[Any, Any]]  # the name of each, and a second name or `None`
    values: Any  # (components, entries)
    # The range of all the entries, or of each: a constraint of `parameter`, or else "correlation".
    constraint: str | tuple[str, ...] = "real"
    marginal: Marginal | None = None  # a Bayesian model gives this, in place of standard errors
    covariate_key: str | None = None  # for coefficients, which name is the covariate: name or by
    ratio: str | None = None  # for coefficients, what their exponential is, such as "odds ratio"
    is_implied: Any = False  # flags of values that follow from others, and so are not printed

    def as_coefficients(self, covariate_key: str, ratio: str | None = None) -> "NamedArray":
        """Return a copy that is printed in the summary's one table of coefficients.

        `covariate_key` is `"name"` or `"by"`, whichever of an entry's names is the covariate.
        `ratio` says what the exponential of a coefficient is, if that means anything.
        """
        return self._replace(covariate_key=covariate_key, ratio=ratio)

    def within(self, constraint: str) -> "NamedArray":
        """Return a copy whose confidence intervals keep within that range, such as `"unit"`."""
        return self._replace(constraint=constraint)

    def as_covariances(self, rows: Any, columns: Any) -> "NamedArray":
        """Return a copy whose entries are a covariance's, at the indices `rows` and `columns`.

        The ones on the diagonal are variances, so their confidence intervals stay positive.
        """
        kinds = np.where(np.equal(rows, columns), "positive", "real")
        return self._replace(constraint=tuple(kinds.ravel().tolist()))


class Place(NamedTuple):
    """Where a model lies among its wrappers, with the names that it may give its entries.

    The arrays that its methods take have a leading axis for each entry of `classes`.

    >>> class Waits(jp.Model):
    ...     def summary_arrays(self, at):
    ...         yield at.table("mean wait", 1 / self.rates, at.columns(self)).within("positive")
    """

    names: Names
    classes: tuple[list[Any], ...] = ()  # for each wrapper around the model, its classes' names
    part: str | None = None
    oblique: Any = None  # the `Oblique` rotation of the one factor model, if the user gave one

    def columns(self, model: Any) -> list[Any]:
        """Name the columns of the data of `model`.

        They are the names that the user's data has for this `part`, or else numbers.
        """
        return self.names.of_columns(self.part, model.data_support().columns or 1)

    def levels(self, model: Any) -> list[list[Any]]:
        """Return a list of the names of its levels for each column of a categorical `model`."""
        columns = self.columns(model)
        counts = np.broadcast_to(model.data_support().values.levels, len(columns))
        return list(map(self.names.of_levels, columns, counts))

    def covariates(self, count: int, used: Used = None) -> list[Any]:
        """Name the `used` ones of the `count` covariates, or all of them."""
        names = self.names.of_covariates(count)
        return names if used is None else [names[place] for place in used]

    def class_names(self, count: int) -> list[Any]:
        """Name the `count` classes of a wrapper. Labels name only those of the outermost one."""
        return list(range(count)) if self.classes else self.names.of_classes(count)

    def within(self, classes: list[Any]) -> "Place":
        """Return the place of the components of a wrapper that has these `classes`.

        `classes` lists their names. The arrays at the new place have one more leading axis.
        """
        return self._replace(classes=(*self.classes, classes))

    def array(self, parameter: str, values: AnyArray, entries: list[tuple[Any, Any]]) -> NamedArray:
        """Return the `NamedArray` of `values` `(..., entries)`, given `(name, by)` for each entry.

        The leading axes are flattened into one of components. A component is named by its class, by
        a path such as `"0 / 1"` inside nested wrappers, or by `None` if no wrapper has classes.
        """
        components = [
            " / ".join(map(str, path)) if len(path) > 1 else path[0] if path else None
            for path in itertools.product(*self.classes)
        ]
        values = on_host(values).reshape(len(components), -1)
        return NamedArray(components, self.part, parameter, entries, values)

    def table(
        self, parameter: str, values: AnyArray, names: Any = (None,), by: Any = (None,)
    ) -> NamedArray:
        """Return the `NamedArray` of `values` `(..., names, by)`, given the names along both axes.

        Leave out `by` for a vector, and `names` too for a scalar.
        """
        return self.array(parameter, values, list(itertools.product(names, by)))

    def spread(self, parameter: str, values: AnyArray, columns: list[Any]) -> NamedArray:
        """Return the `NamedArray` of a covariance of the `columns`, with variances marked positive.

        `values` is full `(..., d, d)`, diagonal `(..., d)` or spherical `(...)`. A full one is
        symmetric, so only its upper triangle is listed.
        """
        axes = values.ndim - len(self.classes)
        if axes < 2:
            return self.table(parameter, values, columns if axes else [None]).within("positive")
        one, other = np.triu_indices(len(columns))
        entries = [(columns[a], columns[b]) for a, b in zip(one, other, strict=True)]
        return self.array(parameter, values[..., one, other], entries).as_covariances(one, other)

    def of_field(self, field: Declared, columns: list[Any]) -> NamedArray:
        """Return the `NamedArray` of any declared `field`, for the default `Model.summary_arrays`.

        `field` holds the `name`, the `values`, the `domain` and the names of the last `axes` of one
        array of a model. Its title is the field's name, and its constraint is the field's domain.
        An axis called `"d"` is named by `columns`, and the others are numbered. The first axis
        gives each entry's `name`, and the rest its `by`, as a tuple if there are several.
        """
        shape = field.values.shape[len(self.classes) :]
        axes: list[Any] = [
            columns if axis == "d" else range(size)
            for axis, size in zip(field.axes, shape, strict=True)
        ]
        by = [list(itertools.product(*axes[1:]))] if len(axes) > 2 else axes[1:]
        named = self.table(field.name, field.values, *axes[:1], *by)
        if field.domain.name == "covariance":
            return named.as_covariances(*np.indices(shape)[-2:])
        return named.within(field.domain.name)


def by_step(names: list[Any], steps: int | None) -> list[Any]:
    """Return names such as `"a at 0"` for a chain that has other parameters at each of its `steps`.

    `names` are those of its states or columns, and the result labels the entries of its parameters
    in a summary. All the `names` of one step come before those of the next. `steps` is `None` if
    the chain does not change with time, and the names are then left as they are.
    """
    return names if steps is None else [f"{name} at {t}" for t in range(steps) for name in names]
