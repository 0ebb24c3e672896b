"""Which of the covariates each part of a model uses. Gates and regressions all go through this.

All the parts of a model read one array of `p` covariates. A *choice* lists those that one part
uses. A family holds the user's option, which is `True` for all of them, `False` for none, or a
tuple of positions and names. `with_positions` turns the names into positions before a fit.

A model holds its choice as `used_covariates`: a sorted tuple of positions, or `None` for all. Its
coefficients still have a row for each of the `p` covariates, with zeros in those that it does not
use. So predictions need no care. Only the M-step, which works on the `chosen` rows and puts them
back by `among_all`, and the domain `OnChosen` must know the choice.

A fit whitens the covariates so that each choice keeps its own positions (`transforms/basis.py`).
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.numerics.constraints.bijectors import Free
from jaxprob.numerics.constraints.domains import Domain
from jaxprob.numerics.constraints.requirements import require
from jaxprob.runtime.errors import whole_number
from jaxprob.runtime.numeric_options import HasOptions, map_families

Choice = bool | Sequence[int | str]
"""A family's option: all the covariates, none, or those with these positions or names."""

Used = tuple[int, ...] | None
"""A model's sorted positions, or `None` if it uses all the covariates."""


def checked_covariate(option: str, covariate: Any) -> Any:
    """Return one `covariate` of the `option` as a name or a position, or raise if it is neither."""
    return str(covariate) if isinstance(covariate, str) else whole_number(option, covariate, 0)


def checked_choice(option: str, choice: Any) -> Any:
    """Return the user's `choice` as a flag or a tuple. An empty list is `False`."""
    if isinstance(choice, bool | np.bool_):
        return bool(choice)
    if not isinstance(choice, Iterable):
        raise ValueError(
            f"{option} must be True, False or a list of the covariates' positions or names, and "
            f"not {choice!r}"
        )
    listed = [choice] if isinstance(choice, str) else choice
    return tuple(dict.fromkeys(checked_covariate(option, each) for each in listed)) or False


def used_by(choice: Any) -> Used:
    """Return what a model holds for a family's checked `choice`, or for a user's own list."""
    if choice is True or choice is None:
        return None
    listed = checked_choice("used_covariates", choice) or ()
    return tuple(sorted(listed, key=lambda each: (isinstance(each, str), each)))


def with_positions(family: Any, names: Sequence[Any]) -> Any:
    """Return `family` with a position for each name in its choices, and in those of inner families.

    `names` are those of the covariates. A name such as `"sex"` also stands for all the flags that a
    schema made from that column, such as `"sex[m]"`. Without `names`, nothing changes.
    """
    titles = list(map(str, names))

    def positions(option: str, covariate: Any) -> list[int]:
        """Return the positions that one entry of the `option` stands for."""
        if not isinstance(covariate, str):
            return [covariate]
        found = [place for place, title in enumerate(titles) if title == covariate]
        found = found or [i for i, title in enumerate(titles) if title.startswith(f"{covariate}[")]
        if not found:
            raise ValueError(f"{option} names {covariate!r}, but the covariates are {titles}")
        return found

    def resolved(option: str, value: Any) -> Any:
        """Return the `value` of an option, which is a choice or one covariate, as an offset."""
        if isinstance(value, tuple):
            return tuple(dict.fromkeys(i for each in value for i in positions(option, each)))
        if not isinstance(value, str):
            return value
        if len(found := positions(option, value)) > 1:
            raise ValueError(f"{option} must be one covariate, and {value!r} names {len(found)}")
        return found[0]

    def of_family(inner: HasOptions) -> HasOptions:
        changes = {name: resolved(name, getattr(inner, name)) for name in inner.covariate_options}
        return inner.with_options(**changes) if changes else inner

    return map_families(of_family, family) if titles else family


def chosen(array: Any, used: Used, axis: int) -> Any:
    """Keep the `used` entries along the `axis` of the covariates, or of their coefficients."""
    return array if used is None else array[_index(array, used, axis)]


def among_all(array: Array, used: Used, count: int, axis: int) -> Array:
    """Undo `chosen`: give the `axis` all its `count` entries again, with zeros for the unused."""
    if used is None:
        return array
    shape = list(array.shape)
    shape[axis] = count
    return jnp.zeros(shape, array.dtype).at[_index(array, used, axis)].set(array)


def _index(array: Any, used: tuple[int, ...], axis: int) -> tuple[Any, ...]:
    """Return the index that picks the positions `used` along an `axis` of `array`."""
    return (*[slice(None)] * (axis % array.ndim), np.array(used, int))


class OnChosen(Domain):
    """The domain of coefficients that are zero but for the `used` covariates, along a last `axis`.

    The coefficients of those lie in the domain `inner`.
    """

    def __init__(self, inner: Domain, used: Used, axis: int) -> None:
        self.inner, self.used, self.axis = inner, used, axis

    def _chosen(self, values: Any) -> Any:
        return chosen(values, self.used, self.axis)

    def check(self, name: str, values: np.ndarray) -> None:
        """Raise unless the used coefficients lie in their domain, and all others are zero."""
        self.inner.check(name, self._chosen(values))
        if self.used is not None:
            is_fine = values == 0
            is_fine[_index(values, self.used, self.axis)] = True
            require(name, values, is_fine, "0 outside used_covariates")

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        """Move only the used coefficients, which alone have free parameters."""
        moved = self.inner.constrain(free, name, self._chosen(values), unit)
        return among_all(moved, self.used, values.shape[self.axis], self.axis)

    def standardize(self, values: Array, change: Array) -> Array:
        return self.inner.standardize(values, change)

    def free_count(self, values: Array) -> float:
        return self.inner.free_count(self._chosen(np.broadcast_to(False, values.shape)))

    def fixed_count(self, values: Array, mask: Array) -> Array:
        return self.inner.fixed_count(self._chosen(values), self._chosen(mask))
