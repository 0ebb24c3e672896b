"""The verbs `marginal` and `condition`: the model of some columns, alone or given the others.

Users call them, and `plot/` and `testing/` call `marginal`. The models do the mathematics, in
methods of the same names. This file reads the user's choice of columns and checks the values.

The data of a product is a dict of named *parts*, so its `support` is a dict of `Support`
(`protocol/support.py`). A *choice* of columns has the same structure: `_Indices` for a plain model,
and for a product a dict of choices, with only the parts that are chosen. `_Indices.values` is the
tuple of the chosen columns. The columns of a chain are its positions. *Titles* are the names of the
columns of the frame that a model was fitted to.
"""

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
from jaxprob.protocol.validation import checked_distribution
from jaxprob.protocol.verb import verb
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import if_concrete, require_concrete
from jaxprob.verbs.adjustments import given_start, unadjusted
from jaxprob.verbs.covariates import model_at, rows_of_covariates


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Indices:
    """The chosen columns of one part.

    They fix the shapes of the result, so they are static: each choice compiles its own program.
    """

    values: tuple[int, ...]


@verb
def marginal(model: Model, columns: Any) -> Any:
    """Return the model of `columns` alone, in the order given.

    Args:
        model: any model.
        columns: an index, a sequence of them, a slice or a boolean mask. For a product: a name, a
            sequence of names, or a dict from names to their columns.

    >>> jp.marginal(jp.Poisson([1.0, 2.0, 3.0]), [2, 0]).rates
    Array([3., 1.], dtype=float32)
    """
    titles, model = titles_of(model), checked_distribution(model)
    chosen = _resolve(model.data_support(), columns)
    return titled(_marginal(model, chosen), titles | _titles_of_columns(titles, chosen))


def _titles_of_columns(titles: Titles, chosen: Any) -> Titles:
    """Return the titles of the `chosen` columns, for each part that has any.

    Titles are keyed by the path of their part, such as `x` or `x['age']`. `marginal` and
    `condition` put these on their result, so that it names its own columns.
    """
    leaves = jax.tree_util.tree_flatten_with_path(chosen, lambda node: isinstance(node, _Indices))[
        0
    ]
    places = {"x" + jax.tree_util.keystr(path): indices.values for path, indices in leaves}
    return {
        path: tuple(titles[path][index] for index in places[path])
        for path in places.keys() & titles.keys()
    }


@program
def _marginal(model: Model, chosen: Any) -> Model:
    """Return the model of the `chosen` columns alone, from the model's own method `marginal`.

    The result's shapes are checked, since a user may have written that method. The verb `marginal`
    runs this program, and `condition` takes only the shapes of its result.
    """
    columns = _as_tuples(chosen)
    result = model.marginal(columns)
    try:
        result.check_shapes(())
    except ValueError as error:
        raise ValueError(
            f"the method `marginal` gave a malformed model ({error}): its columns are a tuple of "
            "indices, so take them as array[np.array(columns)]"
        ) from None
    return result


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
    """Return the model of the other columns, in their order, given that `columns` hold `values`.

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
    titles, model = titles_of(model), checked_distribution(model)
    if any(support.shape.is_emitted for support in jax.tree.leaves(model.data_support())):
        raise ValueError("an HMM given some values is no longer an HMM: use posterior or impute")
    if (rows := rows_of_covariates(model, covariates)) is not None:
        if len(rows) != 1:
            raise ValueError(
                f"covariates must be one row, not {len(rows)}: many go through jax.vmap"
            )
        model = model_at(model, rows[0])
    length = resolve_length(model.data_support(), length)
    # A chain has as many columns as `length` says.
    support = jax.tree.map(
        lambda support: support.with_shape(width=length) if support.shape.order else support,
        model.data_support(),
    )
    given = _resolve(support, columns)
    rest = _complement(support, given)
    if rest is None:
        raise ValueError("no column is left when all are given: log_prob scores a whole row")
    # The values are validated against the model of their own columns. Only its shapes are needed.
    given_model = jax.eval_shape(_marginal, model, given)
    if isinstance(columns, str) and not isinstance(values, Mapping):
        values = {columns: values}
    row = jax.tree.map(
        _as_row,
        given_model.data_support(),
        read_values(given_model.data_support(), values, "values"),
    )
    result, log_evidence = _condition(
        model,
        given,
        load_rows(given_model, Block(row), name="values", pad=False, missing=missing),
        rest,
    )
    if if_concrete(np.isneginf, log_evidence):
        raise ValueError("the values have probability zero under the model, so nothing follows")
    return titled(result, _titles_of_columns(titles, rest))


def _as_row(support: Support, values: Any) -> Any:
    """Return the given `values` of one part as a single row `(1, columns)`, or raise.

    `condition` loads that row as data for the model of the given columns.
    """
    if values.size != support.shape.width:
        raise ValueError(
            f"values must hold one number for each of the {support.shape.width} column(s), not "
            f"shape {values.shape}; many rows go through jax.vmap"
        )
    # Measurements become floats, so that an integer -1 is read as a number and not as missing.
    return (values * 1.0 if support.values.kind == "real" else values).reshape(1, -1)


@program
def _condition(model: Model, given: Any, rows: Rows, rest: Any) -> tuple[Model, Array]:
    """Return the model of the columns `rest` given the others, and the log-density of those values.

    `given` and `rest` are choices of columns, and `rows` holds one row, with the values of `given`.
    If those are impossible or invalid, the model is filled with NaN, since a program cannot raise.

    `given_start` lets a chain be conditioned on a first state of probability zero, and `unadjusted`
    undoes that form. The values are scored by the form of the E-step that allows gaps,
    `INCOMPLETE`.
    """
    model, given, block = given_start(model), _as_tuples(given), rows.decode(rows.parts)
    log_evidence = model.marginal(given).lone_e_step(INCOMPLETE).infer(block)[0][0, 0]
    result = unadjusted(model.condition(given, unstack(block.values), _as_tuples(rest)))
    return nan_unless((log_evidence > -jnp.inf) & rows.valid_rows(block)[0], result), log_evidence


def _as_tuples(chosen: Any) -> Any:
    """Return a choice with plain tuples in place of `_Indices`, as a model's methods take it.

    The wrapper `_Indices` serves only to make a choice static on its way into a program.
    """
    if isinstance(chosen, _Indices):
        return chosen.values
    return {name: _as_tuples(of_part) for name, of_part in chosen.items()}


def _resolve(support: Any, columns: Any) -> Any:
    """Check the user's `columns` against `support`, and return them as a choice.

    For a product, a name alone stands for all the columns of that part. The columns of an HMM are
    those of its emissions, and not its positions. A support has those as its `depth`, and any other
    part's as its `width`. A homogeneous chain has no width, so it counts as just long enough.
    """
    if isinstance(support, Support):
        width = support.shape.depth if support.shape.is_emitted else support.shape.width
        return _resolve_indices(width or _positions_needed(columns), columns)
    if isinstance(columns, slice) and columns == slice(None):
        columns = list(support)
    if not isinstance(columns, Mapping):
        columns = dict.fromkeys(np.atleast_1d(columns).tolist(), slice(None))
    if not columns or any(name not in support for name in columns):
        raise ValueError(
            f"columns must name some of the parts {list(support)}, not {list(columns)}"
        )
    return {name: _resolve(support[name], of_part) for name, of_part in columns.items()}


def _positions_needed(columns: Any) -> int:
    """Return how many positions a chain must have to hold `columns`.

    A homogeneous chain has no length of its own, so this number stands in for its width.
    """
    ends = np.atleast_1d((columns.stop or 0) - 1 if isinstance(columns, slice) else columns)
    if not ends.size or ends.min() < 0:
        raise ValueError("a homogeneous chain has no end: give its positions from 0 up")
    return len(ends) if ends.dtype == bool else int(ends.max()) + 1


def _resolve_indices(width: int, columns: Any) -> _Indices:
    """Return the indices that `columns` picks out of `width`, by NumPy's rules of indexing.

    It raises unless there is at least one, and none is repeated.
    """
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
    """Return the choice of all the columns that `chosen` leaves out, or `None` if none is left.

    These are the columns whose model `condition` returns.
    """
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
