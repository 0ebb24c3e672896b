"""`load_rows`, which turns data in memory into validated `Rows`. Verbs and solvers call it.

It takes four steps:

1. Read what the user holds into arrays of numbers (`data/reading/inputs.py`).
2. Check their shapes, pad them, and put them on the device (`data/reading/storing.py`).
3. Check their values, and assemble them into `Rows` (`data/checking/chunks.py`).
4. Apply the option `unlabelled_weight`, with the functions below.

Solvers then ask here whether the rows that are left with weight are enough for their components. A
stream takes the same steps a chunk at a time (`data/containers/stream.py`).

`Rows` are padded to a `capacity`, and the first `count` are in use, or all if that is `None`. Their
`labels` give the class of each row, or -1 or NaN for none, while `states` label the positions of
sequences. `unlabelled_weight` lets a few labelled rows count for more against many unlabelled ones.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.data.checking.chunks import Validation
from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.inputs import Inputs, Owner
from jaxprob.data.reading.storing import stored_on_device
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Block
from jaxprob.runtime.errors import non_negative
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import in_place, is_traced


def load_rows(
    owner: Owner,
    given: Block,
    *,
    unlabelled_weight: Any = 1.0,
    for_start: bool = False,
    name: str = "x",
    pad: bool = True,
    by_row: bool = True,
    missing: bool = True,
    may_pack: bool = True,
) -> Rows:
    """Read and validate data, and return it as `Rows` on the device.

    Args:
        owner: the family, model or `Support` that says what the data may be.
        given: the user's own objects for the values, covariates, weights and labels.
        unlabelled_weight: a factor on the weight of each row that has no label.
        for_start: whether a family will be fitted to the data from nothing, which adds some checks.
        name: what messages call the values.
        pad: whether rows may be padded to a capacity, so that other numbers of them share programs.
        by_row: whether the caller returns a result for each row. If not, a frame's blank rows are
            dropped for a model that takes no missing values, and are not refused.
        missing: the user's option of that name. `False` makes a missing value an error.
        may_pack: whether uneven sequences may stay packed, and sparse matrices sparse.
    """
    inputs = Inputs.read(owner, given, name, missing)
    is_frame = len(inputs.titles.get(name, ())) > 1
    if missing and not by_row and is_frame and inputs.supports[0].complete_for:
        inputs = inputs.without_blank_rows()

    inputs = stored_on_device(inputs, pad, may_pack)

    checks = Validation(for_start)
    rows = checks.check(inputs)
    checks.conclude()
    rows = rows if missing else rows.as_complete()

    return weigh_unlabelled(rows, unlabelled_weight)


def reweigh(rows: Rows, factor: Any) -> Rows:
    """Multiply the weight of each row that has no label by `factor`, the `unlabelled_weight`.

    A concrete factor of 1 returns `rows` itself. Any other needs labels of whole rows.
    """
    if not is_traced(factor) and (factor := non_negative("unlabelled_weight", factor)) == 1:
        return rows
    if rows.states is not None:
        raise ValueError("unlabelled_weight is for labels of whole rows, and not of positions")
    if rows.labels is None:
        raise ValueError("unlabelled_weight needs labels")
    return dataclasses.replace(rows, weights=_reweighed(rows, factor))


@program
def _reweighed(rows: Rows, factor: Array) -> Array:
    """Return the weights `(capacity, 1)`, times `factor` if unlabelled, and 0 in the padding.

    This is the arithmetic of `reweigh`, and `factor` is the `unlabelled_weight`. Rows that have no
    weights begin with ones.
    """
    assert rows.labels is not None
    weights = jnp.where(rows.labels >= 0, 1, factor).astype(working_dtype())
    if rows.count is not None:
        weights = jnp.where(jnp.arange(rows.capacity)[:, None] < rows.count, weights, 0)
    return weights if rows.weights is None else weights * rows.weights


def weigh_unlabelled(rows: Rows, factor: Any) -> Rows:
    """Multiply the weight of unlabelled `rows` by `factor`, and raise if no row keeps any weight.

    `rows` are all of the data, and `factor` is the `unlabelled_weight`. A trace cannot raise, so
    there the verdict goes into `Rows.is_valid`, as does a negative `factor`. Weights that are split
    among devices (`shards`) are tested where they lie.
    """
    with jax.ensure_compile_time_eval():
        weighed = reweigh(rows, factor)
        if weighed is rows or weighed.weights is None:
            return rows
        weights = weighed.weights if rows.shards else in_place(weighed.weights)
        is_valid: Any = (weights > 0).any() & (factor >= 0)
    if is_traced(is_valid):
        is_valid = is_valid if rows.is_valid is None else is_valid & rows.is_valid
        return dataclasses.replace(weighed, is_valid=is_valid)
    require_labelled_weight(bool(is_valid))
    return weighed


def require_labelled_weight(is_any_left: bool) -> None:
    """Raise unless some row still has weight, as `is_any_left` says.

    Callers ask once they have applied `unlabelled_weight`, which if it is 0 leaves only labelled
    rows.
    """
    if not is_any_left:
        raise ValueError("unlabelled_weight is 0, and no row of positive weight has a label")


def require_enough_rows(rows: Rows, components: int) -> None:
    """Raise if there are more components than rows, or than rows of positive weight.

    The second test is skipped if the weights are traced, or split among devices.
    """
    require_components_fit(components, len(rows))
    if rows.weights is not None and rows.shards is None and not is_traced(rows.weights):
        count = int((in_place(rows.weights) != 0).sum())
        require_components_fit(components, count, "of positive weight ")


def require_components_fit(components: int, count: int, which: str = "") -> None:
    """Raise if `components` exceeds `count` rows, which the message qualifies with `which`.

    `which` is empty, or words such as "of positive weight ".
    """
    if components > count:
        raise ValueError(
            f"k = {components} components are more than the {count} row(s) {which}in x"
        )
