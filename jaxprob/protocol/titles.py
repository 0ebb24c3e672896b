"""The *titles* of a model: the names of the columns of the frames that it was fitted to.

They lie beside the model's fields, as static data. `checked_model` takes them off, so that they
never shape a compiled program, and a verb that returns a model puts them on again with `titled`.
`@verb` compares them with the columns of the frames that a verb is given. The readers in `data/`
share the functions that recognise frames and their columns.

`Titles` is a dict of tuples of names. Its keys say whose columns they are: `"x"`, `"covariates"`,
or for a named part of a product's data the likes of `"x['size']"`.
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
"""Names of columns, under what messages call their part: `"x"`, `"x['size']"` or `"covariates"`."""

_Model = TypeVar("_Model")

# What pandas and polars call a column that has no header.
_NO_HEADER = re.compile(r"\s*|Unnamed: \d+|_duplicated_\d+")


class KeepsTitles:
    """The base of `Model` that gives it titles. It has none until `titled` puts some on."""

    # The sorted items of its `Titles`. As a tuple they can be the static data of a pytree.
    _titles: tuple[tuple[str, tuple[str, ...]], ...] = ()


def is_null(value: object) -> bool:
    """Return whether a cell of a frame is empty: `None`, NaN, or pandas' `NA` or `NaT`.

    `column_names` finds blank columns by it, and the readers of labels find the missing ones.
    """
    is_itself = value == value  # `NA` gives `NA`, which is neither true nor false
    return value is None or not (is_itself is True or is_itself is np.True_)


def is_dict_of_parts(x: object) -> TypeGuard[Mapping[Any, Any]]:
    """Return whether `x` is the data of a product. SciPy's DOK matrix is a dict, but is not.

    A product's data is a dict with an array or a frame for each named part.
    """
    return isinstance(x, Mapping) and not is_sparse_matrix(x)


def every_column(x: Any) -> list[Any]:
    """Return the column names of a pandas, polars or pyarrow table, and none for anything else."""
    return list(x.column_names if hasattr(x, "column_names") else getattr(x, "columns", ()))


def column_names(x: Any) -> list[Any]:
    """Return the column names of a table, without any column that has no header and no value.

    Spreadsheets leave such columns behind. Anything that is not a frame gives an empty list.
    """
    return [
        name
        for name in every_column(x)
        if not (_NO_HEADER.fullmatch(str(name)) and all(map(is_null, np.asarray(x[name]).flat)))
    ]


def frame_titles(x: DataLike | None, covariates: ArrayLike | None = None) -> Titles:
    """Return the titles of the frames in `x` and `covariates`. Arrays give none.

    A frame may be the argument itself, a part in a dict, or a sequence in a list.
    """
    return _titles_in(x, "x") | _titles_in(covariates, "covariates")


def _titles_in(data: Any, name: str) -> Titles:
    """Return the titles of the frames in `data`, which messages call `name`.

    Each part of a dict gets its own entry. The frames of a list are sequences, and share one entry,
    so this raises if their columns differ.
    """
    if is_dict_of_parts(data):
        parts = (_titles_in(part, f"{name}[{key!r}]") for key, part in data.items())
        return {path: titles for part in parts for path, titles in part.items()}
    is_listed = isinstance(data, list | tuple) and data and every_column(data[0])
    of_frames = (tuple(map(str, column_names(frame))) for frame in (data if is_listed else [data]))
    distinct = [titles for titles in dict.fromkeys(of_frames) if titles]
    if len(distinct) > 1:
        raise ValueError(
            f"the sequences in {name} must have the same columns in the same order, and not both "
            f"{list(distinct[0])} and {list(distinct[1])}"
        )
    return {name: distinct[0]} if distinct else {}


def titles_of(model: Any) -> Titles:
    """Return the titles of a model, or of the `.model` of a result. Anything else gives none."""
    # `Fit` is not the only result with a `model`, and the others lie in higher layers.
    return _own_titles(model) or _own_titles(getattr(model, "model", None))


def _own_titles(holder: object) -> Titles:
    """Return the titles that `holder` itself carries, which are none unless it is a model.

    `titles_of` tries this on an object and then on its `.model`, and `titled` asks whether a copy
    is needed.
    """
    return dict(holder._titles) if isinstance(holder, KeepsTitles) else {}


def titled(model: _Model, titles: Titles) -> _Model:
    """Return `model` with `titles` in place of its own. It is copied only if they differ.

    An entry is kept only if it has a name for each column of that part of the model. That drops the
    names of a chain's positions, for example. An empty dict takes all the titles off.
    """
    if titles:
        supports = {"x": model.data_support(), "covariates": model.covariate_support()}  # type: ignore[attr-defined]
        widths = {
            name + jax.tree_util.keystr(path): support.columns
            for name, tree in supports.items()
            for path, support in jax.tree_util.tree_flatten_with_path(tree)[0]
        }
        titles = {path: names for path, names in titles.items() if len(names) == widths.get(path)}
    if titles == _own_titles(model):
        return model
    model = copy.copy(model)
    vars(model).pop("_titles", None)
    vars(model).update({"_titles": tuple(sorted(titles.items()))} if titles else {})
    return model


def require_titles(expected: Titles, found: Titles) -> None:
    """Raise if the columns of the frames that were `found` differ from the `expected` titles.

    A frame that was never given names has the columns 0, 1, 2 and so on. If either side is like
    that, the columns go by position, unless the other side has the same numbers in another order.
    """
    for path in expected.keys() & found.keys():
        old, new = expected[path], found[path]
        is_reordered = sorted(old) == sorted(new)
        is_numbered = any(names == tuple(map(str, range(len(names)))) for names in (old, new))
        if old != new and (is_reordered or not is_numbered):
            raise ValueError(
                f"{path} has the columns {list(new)}, but the model was fitted to {list(old)}: "
                "pass those in that order, or an array to go by position"
            )
