"""The verb `multiple_impute`, which completes data several times and gives it back in its own form.

Each copy has parameters of its own. They come from a refit to a bootstrap resample, which needs no
normal approximation and respects every constraint. A Bayesian model draws them from its posterior.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxprob.data.reading.arrays import read_values
from jaxprob.data.reading.conversion import has_to_numpy, read_array
from jaxprob.data.reading.sequences import unpacked
from jaxprob.frames.inspection import schema as schema_of
from jaxprob.frames.plausible import made_plausible
from jaxprob.frames.schema import Schema
from jaxprob.numerics.limits import MOST_ENTRIES, require_size
from jaxprob.protocol.model import Model
from jaxprob.protocol.posteriors import drawn_model, holds_posterior
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.support import Support, minus_one_is_missing
from jaxprob.protocol.titles import column_names, every_column, titled
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import checked_key, one_of, whole_number
from jaxprob.runtime.tracing import on_host, require_concrete
from jaxprob.runtime.types import DataLike
from jaxprob.verbs.imputation import impute
from jaxprob.verbs.uncertainty.bootstrap import UNUSABLE, bootstrap


@verb
def multiple_impute(
    key: Array,
    fit: Fit | Model,
    x: DataLike,
    m: int = 20,
    *,
    schema: Schema | None = None,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
    plausible: bool = True,
    missing: bool = True,
) -> list[Any]:
    """Return `m` completed copies of `x`, each from another draw of the parameters.

    Analyse each copy as if it were complete, and combine the results with `pool`. The copies differ
    as much as the missing values are unknown, which the draws of one model would understate.

    Args:
        key: a random key.
        fit: the `Fit` to `x`, or its model.
        x: as in `fit`, as are `weights`, `labels` and `covariates`. Each copy has its form: an
            array, a frame, a dict or a list of sequences. Observed values stay exactly as they are.
        m: how many copies. Take about as many as the percentage of rows that have a gap.
        schema: the one that the model was fitted through, if `x` is its frame. By default that is
            `schema(x)`. It also gives the labels and the covariates.
        plausible: whether to keep measurements to values that their column can hold. They then
            keep its sign, stay whole if it is whole, stay below 1 if it holds shares, and do not
            pass an end on which its values pile up. `False` gives the model's own draws.

    >>> x = np.array([[1.0, 2.0], [2.0, np.nan], [3.0, 5.0], [4.0, 9.0], [5.0, 9.0]] * 9)
    >>> fit = jp.fit(jax.random.key(0), jp.gaussian(), x)
    >>> [bool(np.isnan(copy).any()) for copy in jp.multiple_impute(jax.random.key(1), fit, x, 2)]
    [False, False]
    """
    key, m = checked_key(key), whole_number("m", m, 1)
    one_of("plausible", plausible, (False, True))
    require_concrete((key, fit, x), "multiple_impute cannot run under jit or vmap: use impute")
    model = checked_model(fit.model if isinstance(fit, Fit) else fit)
    supports, data = model.data_support(), x
    if every_column(x) and (schema is not None or isinstance(supports, Mapping)):
        schema = _own_schema(model, x) if schema is None else schema
        data, labels, covariates = schema.arguments(fit, x, labels, covariates)
    else:
        schema = None
    observed = jax.tree.map(unpacked, read_values(supports, data))
    size = m * sum(np.size(part) for part in jax.tree.leaves(observed))
    require_size("the completed copies", size, MOST_ENTRIES, "use a smaller m")

    parameters_key, values_key = jax.random.split(key)
    given: Any = {
        "weights": weights,
        "labels": labels,
        "covariates": covariates,
        "missing": missing,
    }
    is_table = not any(support.shape.order for support in jax.tree.leaves(supports))
    copies = []
    for number, drawn in enumerate(_drawn_models(parameters_key, fit, data, m, given)):
        filled = impute(
            drawn,
            data,
            key=jax.random.fold_in(values_key, number),
            forecast=False,
            labels=labels if is_table else None,
            covariates=covariates,
        )
        filled = jax.tree.map(partial(_finished, plausible=plausible), supports, filled, observed)
        copies.append(
            schema.filled(x, filled) if schema else jax.tree.map(_in_form_of, supports, x, filled)
        )
    return copies


def _own_schema(model: Model, frame: Any) -> Schema:
    """Return the default schema of `frame`, or raise if `model` was not fitted through that."""
    proposed, supports = schema_of(frame), model.data_support()
    widths = {kind: len(names) for kind, names in proposed.parts.items()}
    if widths != {kind: getattr(part, "columns", None) for kind, part in supports.items()}:
        raise ValueError("pass the schema that the model was fitted through, as schema=")
    return proposed


def _drawn_models(key: Array, fit: Fit | Model, data: Any, m: int, given: Any) -> list[Model]:
    """Return `m` models whose parameters vary as much as the `data` leaves them unknown."""
    model = titled(fit.model if isinstance(fit, Fit) else fit, {})
    if holds_posterior(model):
        return [drawn_model(each, checked_model(model)) for each in jax.random.split(key, m)]
    refits = bootstrap(key, fit, data, max(m, 2), **given).resamples
    is_usable = np.asarray(refits.status) & UNUSABLE == 0
    if not is_usable.all():
        raise ValueError(
            f"{(~is_usable).sum()} of the {len(is_usable)} resamples of x could not be fitted, so "
            "it has too few observed values for this model: impute from a simpler one"
        )
    models = on_host(titled(refits.model, {}))
    return [jax.tree.map(lambda array, i=i: array[i], models) for i in range(m)]


def _finished(support: Support, filled: Any, observed: Any, plausible: bool) -> Any:
    """Return one `filled` part in NumPy, with its measurements made `plausible` if that is asked.

    `observed` is the part as it was read. A list of sequences stays a list.
    """
    if isinstance(filled, list):
        # The sequences go end to end, so that each column's limits are found only once.
        sequences = [np.asarray(sequence) for sequence in filled]
        joined = _finished(support, np.concatenate(sequences), observed, plausible)
        return np.split(joined, np.cumsum([len(sequence) for sequence in sequences])[:-1])
    if support.values.kind != "real":
        return np.asarray(filled)
    values, width = np.asarray(filled, float), support.columns or 1
    if not plausible or support.values.domain in ("angle", "direction", "simplex"):
        return values
    seen = np.asarray(observed, float).reshape(-1, width)
    seen = np.where((seen == -1) & (observed.dtype.kind == "i"), np.nan, seen)
    return made_plausible(values.reshape(-1, width), seen).reshape(values.shape)


def _in_form_of(support: Support, original: Any, filled: Any) -> Any:
    """Return the user's part `original` with only its gaps taken from `filled`."""
    if isinstance(filled, list):
        return [_in_form_of(support, *pair) for pair in zip(original, filled, strict=True)]
    if support.values.names:  # a chain's states may be text, and come back as codes
        return filled
    values = np.asarray(read_array(original, "x"))
    is_gap = np.isnan(values) | ((values == -1) & minus_one_is_missing(support, values.dtype))
    merged = np.where(is_gap, filled.reshape(values.shape), values)
    if has_to_numpy(original) or every_column(original):
        return _in_frame(original, merged.reshape(len(merged), -1), is_gap.reshape(len(merged), -1))
    holds_them = values.dtype.kind == "f" or not (merged % 1).any()
    merged = merged.astype(values.dtype) if holds_them else merged
    return jax.device_put(merged) if isinstance(original, jax.Array) else merged


def _in_frame(original: Any, merged: np.ndarray, is_gap: np.ndarray) -> Any:
    """Return a frame or a series, with each column that has a gap taken from `merged` `(n, d)`.

    A column keeps its type if that can hold the new values.
    """
    import narwhals as nw

    def replaced(series: Any, place: int) -> Any:
        if not is_gap[:, place].any():
            return series
        values = merged[:, place]
        new = nw.new_series(series.name, values, backend=series.implementation)
        is_whole = series.dtype.is_integer() or series.dtype == nw.Boolean
        fits = series.dtype.is_float() or (is_whole and not (values % 1).any())
        gaps = np.flatnonzero(is_gap[:, place]).tolist()
        return series.scatter(gaps, new.cast(series.dtype)[gaps]) if fits else new

    table: Any = nw.from_native(original, eager_only=True, allow_series=True)
    if isinstance(table, nw.Series):
        return replaced(table, 0).to_native()
    columns = [replaced(table.get_column(name), i) for i, name in enumerate(column_names(original))]
    return table.with_columns(columns).to_native()
