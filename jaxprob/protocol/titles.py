"""The names of a frame's columns, which a model that was fitted to it keeps.

They lie beside the model's fields, as static data. `checked_model` takes them off, so that they
never shape a compiled program, and a verb that returns a model puts them on again.
"""

import copy
import re
from collections.abc import Mapping
from typing import Any, TypeGuard, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxprob.numerics.algebra.sparse import is_sparse_matrix
from jaxprob.runtime.types import DataLike

Titles = dict[str, tuple[str, ...]]
"""By what messages call each part: `"x"`, `"x['size']"` or `"covariates"`."""

_Model = TypeVar("_Model")

# What pandas and polars call a column that has no header.
_NO_HEADER = re.compile(r"\s*|Unnamed: \d+|_duplicated_\d+")


def is_null(value: object) -> bool:
    """`None`, NaN, or pandas' `NA` or `NaT`."""
    is_itself = value == value  # `NA` gives `NA`, which is neither true nor false
    return value is None or not (is_itself is True or is_itself is np.True_)


def is_dict_of_parts(x: object) -> TypeGuard[Mapping[Any, Any]]:
    """Return whether `x` is the data of a product. SciPy's DOK matrix is a dict, but is not."""
    return isinstance(x, Mapping) and not is_sparse_matrix(x)


def every_column(x: Any) -> list[Any]:
    """The names in a pandas, polars or pyarrow table; none for anything else."""
    return list(x.column_names if hasattr(x, "column_names") else getattr(x, "columns", ()))


def column_names(x: Any) -> list[Any]:
    """`every_column`, but for those with no header and no value that a spreadsheet leaves."""
    return [
        name
        for name in every_column(x)
        if not (_NO_HEADER.fullmatch(str(name)) and all(map(is_null, np.asarray(x[name]).flat)))
    ]


def frame_titles(x: DataLike | None, covariates: ArrayLike | None = None) -> Titles:
    """Of the frames in `x`: itself, the parts of a dict, or the sequences of a list."""
    return _titles_in(x, "x") | _titles_in(covariates, "covariates")


def _titles_in(data: Any, name: str) -> Titles:
    if is_dict_of_parts(data):
        parts = (_titles_in(part, f"{name}[{key!r}]") for key, part in data.items())
        return {path: titles for part in parts for path, titles in part.items()}
    is_listed = isinstance(data, list | tuple) and data and every_column(data[0])
    each = (tuple(map(str, column_names(frame))) for frame in (data if is_listed else [data]))
    found = [titles for titles in dict.fromkeys(each) if titles]
    if len(found) > 1:
        raise ValueError(
            f"the sequences in {name} must have the same columns in the same order, and not both "
            f"{list(found[0])} and {list(found[1])}"
        )
    return {name: found[0]} if found else {}


def titles_of(model: Any) -> Titles:
    """Those that a model keeps, or that of a `Fit`."""
    holders = model, getattr(model, "model", None)
    return dict(next(filter(None, (getattr(holder, "_titles", ()) for holder in holders)), ()))


def titled(model: _Model, titles: Titles) -> _Model:
    """`model`, with those of `titles` that name its columns, and not a chain's positions."""
    if titles:
        supports = {"x": model.data_support(), "covariates": model.covariate_support()}  # type: ignore[attr-defined]
        widths = {
            name + jax.tree_util.keystr(path): support.columns
            for name, tree in supports.items()
            for path, support in jax.tree_util.tree_flatten_with_path(tree)[0]
        }
        titles = {path: names for path, names in titles.items() if len(names) == widths.get(path)}
    if titles == dict(getattr(model, "_titles", ())):
        return model
    model = copy.copy(model)
    vars(model).pop("_titles", None)
    vars(model).update({"_titles": tuple(sorted(titles.items()))} if titles else {})
    return model


def require_titles(expected: Titles, found: Titles) -> None:
    """Refuse frames whose columns are not those that a model was fitted to."""
    for path in expected.keys() & found.keys():
        old, new = expected[path], found[path]
        is_reordered = sorted(old) == sorted(new)
        is_numbered = any(names == tuple(map(str, range(len(names)))) for names in (old, new))
        if old != new and (is_reordered or not is_numbered):
            raise ValueError(
                f"{path} has the columns {list(new)}, but the model was fitted to {list(old)}: "
                "pass those in that order, or an array to go by position"
            )
