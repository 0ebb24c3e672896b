"""Checks on the options that the solvers share."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxprob.core.errors import non_negative, one_of, whole_number
from jaxprob.core.parameters import checked_family
from jaxprob.core.protocol import TOL, Family, Mode
from jaxprob.core.pytree import is_traced, pytree, static, working_dtype
from jaxprob.core.rows import Rows

MAX_STEPS = 1000

Hard = bool | Literal["assignments"]


@pytree
class Settings:
    """How to solve. `tol` and `restarts` are inputs, so that changing them compiles nothing."""

    tol: Any
    restarts: Any
    mode: Mode = static()
    max_steps: int = static()

    @property
    def wants_convergence(self) -> bool:
        return not is_traced(self.tol) and bool(self.tol > 0)


def settings(
    hard: Hard = False, max_steps: int = MAX_STEPS, tol: Any = TOL, restarts: int = 1
) -> Settings:
    """Checked `Settings`."""
    one_of("hard", hard, (False, True, "assignments"))
    return Settings(
        tol=tol if is_traced(tol) else working_dtype().type(non_negative("tol", tol)),
        restarts=np.int32(whole_number("restarts", restarts, 1)),
        mode=Mode(hard_components=bool(hard), hard_gaps=bool(hard) and hard != "assignments"),
        max_steps=whole_number("max_steps", max_steps, 1),
    )


def settings_for(family: Family, hard: Hard, max_steps: int, tol: Any, restarts: int) -> Settings:
    """Checked `Settings` that suit `family`. A `tol` of `None` is the family's own."""
    if not checked_family(family)._is_em and hard:
        raise ValueError(f"hard is an option of EM, which does not fit {family}")
    return settings(hard, max_steps, family._tolerance() if tol is None else tol, restarts)


def require_enough_rows(rows: Rows, components: int) -> None:
    """Refuse more components than rows."""
    count, which = len(rows), "row(s)"
    if rows.weights is not None and not is_traced(rows.weights):
        count, which = int(np.count_nonzero(np.asarray(rows.weights))), "row(s) of positive weight"
    if components > count:
        raise ValueError(f"k = {components} components are more than the {count} {which} in x")


def weigh_unlabelled(rows: Rows, factor: Any) -> Rows:
    """Multiply the weight of the rows that have no label by `factor`."""
    if not is_traced(factor) and non_negative("unlabelled_weight", factor) == 1:
        return rows
    if rows.labels is None:
        raise ValueError("unlabelled_weight needs labels")
    with jax.ensure_compile_time_eval():
        weights = jnp.where(rows.labels >= 0, 1, factor).astype(working_dtype())
        weights = weights if rows.weights is None else weights * rows.weights
        is_valid = (weights > 0).any() & (factor >= 0)
    if is_traced(is_valid):
        is_valid = is_valid if rows.is_valid is None else is_valid & rows.is_valid
        return dataclasses.replace(rows, weights=weights, is_valid=is_valid)
    if not is_valid:
        raise ValueError("unlabelled_weight is 0, and no row of positive weight has a label")
    return dataclasses.replace(rows, weights=weights)
