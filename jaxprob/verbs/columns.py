"""Models of some columns, alone or given the others."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.arrays import read_values
from jaxprob.data.reading.loading import load_rows
from jaxprob.data.reading.sequences import resolve_length
from jaxprob.numerics.execution.branching import nan_unless
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import INCOMPLETE
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.pytree import unstack
from jaxprob.protocol.support import Support
from jaxprob.protocol.titles import Titles, titled, titles_of
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import if_concrete, require_concrete
from jaxprob.verbs.adjustments import given_start, unadjusted
from jaxprob.verbs.covariates import model_at, rows_of_covariates


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Indices:
    """The columns of one part. They fix shapes, so they belong to the compiled program."""

    values: tuple[int, ...]


@verb
def marginal(model: Model, columns: Any) -> Any:
    """The model of `columns` alone, in the order given.

    Args:
        model: any model.
        columns: an index, a sequence of them, a slice or a boolean mask. For a product: a name, a
            sequence of names, or a dict from names to their columns.

    >>> jp.marginal(jp.Poisson([1.0, 2.0, 3.0]), [2, 0]).rates
    Array([3., 1.], dtype=float32)
    """
    titles, model = titles_of(model), checked_model(model)
    chosen = _resolve(model.data_support(), columns)
    return titled(_marginal(model, chosen), titles | _titles_of_columns(titles, chosen))


def _titles_of_columns(titles: Titles, chosen: Any) -> Titles:
    each = jax.tree_util.tree_flatten_with_path(chosen, lambda node: isinstance(node, _Indices))[0]
    places = {"x" + jax.tree_util.keystr(path): indices.values for path, indices in each}
    return {
        path: tuple(titles[path][index] for index in places[path])
        for path in places.keys() & titles.keys()
    }


@program
def _marginal(model: Model, chosen: Any) -> Model:
    columns = _plain(chosen)
    found = model.marginal(columns)
    try:
        found.check_shapes(())
    except ValueError as error:
        raise ValueError(
            f"the method `marginal` gave a malformed model ({error}): its columns are a tuple of "
            "indices, so take them as array[np.array(columns)]"
        ) from None
    return found


@verb
def condition(
    model: Model,
    columns: Any,
    values: Any,
    *,
    length: int | None = None,
    covariates: ArrayLike | None = None,
    missing: bool = True,
) -> Any:
    """The model of the other columns, in their order, given that `columns` hold `values`.

    Args:
        model: any model.
        columns: as in `marginal`.
        values: one for each of `columns`; for a product, a dict of those. A missing value is
            integrated out. For many rows of values, use `jax.vmap`.
        length: of the whole sequence, for a homogeneous chain. Its columns are its positions.
        covariates: one row `(p,)` of them, for a model that takes any. The result takes none.

    >>> model = jp.Gaussian([0.0, 0.0], [[1.0, 0.5], [0.5, 1.0]])
    >>> given = jp.condition(model, [0], [2.0])
    >>> given.mean.tolist(), given.covariance.tolist()
    ([1.0], [[0.75]])
    """
    titles, model = titles_of(model), checked_model(model)
    if any(support.shape.is_emitted for support in jax.tree.leaves(model.data_support())):
        raise ValueError("an HMM given some values is no longer an HMM: use posterior or impute")
    if (rows := rows_of_covariates(model, covariates)) is not None:
        if len(rows) != 1:
            raise ValueError(
                f"covariates must be one row, not {len(rows)}: many go through jax.vmap"
            )
        model = model_at(model, rows[0])
    length = resolve_length(model.data_support(), length)
    support = jax.tree.map(
        lambda support: support.with_shape(width=length) if support.shape.order else support,
        model.data_support(),
    )
    given = _resolve(support, columns)
    rest = _complement(support, given)
    if rest is None:
        raise ValueError("no column is left when all are given: log_prob scores a whole row")
    known = jax.eval_shape(_marginal, model, given)
    if isinstance(columns, str) and not isinstance(values, Mapping):
        values = {columns: values}
    row = jax.tree.map(
        _as_row, known.data_support(), read_values(known.data_support(), values, "values")
    )
    result, log_evidence = _condition(
        model, given, load_rows(known, Block(row), name="values", pad=False, missing=missing), rest
    )
    if if_concrete(np.isneginf, log_evidence):
        raise ValueError("the values have probability zero under the model, so nothing follows")
    return titled(result, _titles_of_columns(titles, rest))


def _as_row(support: Support, values: Any) -> Any:
    if values.size != support.shape.width:
        raise ValueError(
            f"values must hold one number for each of the {support.shape.width} column(s), not shape "
            f"{values.shape}; many rows go through jax.vmap"
        )
    # Here an integer -1 for a measurement is the number, and not a missing value.
    return (values * 1.0 if support.values.kind == "real" else values).reshape(1, -1)


@program
def _condition(model: Model, given: Any, rows: Rows, rest: Any) -> tuple[Model, Array]:
    model, given, block = given_start(model), _plain(given), rows.decode(rows.parts)
    log_evidence = model.marginal(given).lone_e_step(INCOMPLETE).infer(block)[0][0, 0]
    result = unadjusted(model.condition(given, unstack(block.values), _plain(rest)))
    return nan_unless((log_evidence > -jnp.inf) & rows.valid_rows(block)[0], result), log_evidence


def _plain(chosen: Any) -> Any:
    if isinstance(chosen, _Indices):
        return chosen.values
    return {name: _plain(of_part) for name, of_part in chosen.items()}


def _resolve(support: Any, columns: Any) -> Any:
    """`columns` as `_Indices`, or a dict of them."""
    if isinstance(support, Support):
        width = support.shape.depth if support.shape.is_emitted else support.shape.width
        return _resolve_indices(width or _reach(columns), columns)
    if isinstance(columns, slice) and columns == slice(None):
        columns = list(support)
    if not isinstance(columns, Mapping):
        columns = dict.fromkeys(np.atleast_1d(columns).tolist(), slice(None))
    if not columns or any(name not in support for name in columns):
        raise ValueError(
            f"columns must name some of the parts {list(support)}, not {list(columns)}"
        )
    return {name: _resolve(support[name], of_part) for name, of_part in columns.items()}


def _reach(columns: Any) -> int:
    """How far `columns` go into a homogeneous chain."""
    ends = np.atleast_1d((columns.stop or 0) - 1 if isinstance(columns, slice) else columns)
    if not ends.size or ends.min() < 0:
        raise ValueError("a homogeneous chain has no end: give its positions from 0 up")
    return len(ends) if ends.dtype == bool else int(ends.max()) + 1


def _resolve_indices(width: int, columns: Any) -> _Indices:
    require_concrete(columns, "columns fix the shape of the result, so they cannot be traced")
    index: Any = columns if isinstance(columns, slice) else np.atleast_1d(columns)
    try:
        chosen = np.arange(width)[index if np.size(index) else slice(0)]
    except IndexError as error:
        raise ValueError(
            f"columns {columns!r} do not fit a model of {width} column(s): give positions from 0"
        ) from error
    if chosen.ndim != 1 or not 0 < len(set(chosen)) == len(chosen):
        raise ValueError(
            f"columns must be a list of at least one, with no repeats, not {columns!r}"
        )
    return _Indices(tuple(chosen.tolist()))


def _complement(support: Any, chosen: Any) -> Any:
    """The other columns, or `None`."""
    if isinstance(support, Support):
        others = sorted(set(range(support.shape.width or 0)) - set(chosen.values))
        return _Indices(tuple(others)) if others else None
    parts = {
        name: _complement(of_part, chosen[name])
        if name in chosen
        else _resolve(of_part, slice(None))
        for name, of_part in support.items()
    }
    return {name: of_part for name, of_part in parts.items() if of_part is not None} or None
