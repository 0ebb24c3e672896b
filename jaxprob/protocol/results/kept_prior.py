"""Holding a search's prior beside a model, so that every `Fit` of a family has one structure.

The *search* runs EM from many starts, under a prior that keeps components from collapsing. The
final model holds that prior only if it would collapse without it. Under `jit` or `vmap` that is not
known while the structure of the result is being fixed. So a `Fit` holds the two apart: a model
without the prior, and a `KeptPrior` that is all zeros if none was needed. `fitting/priors.py`
splits them, and `Fit.model` joins them again once it can see that the prior is in use.

A `KeptPrior` maps the paths of a model's fields, such as `".components.prior_rows"`, to their
values. An array *can be read* if it is not traced, and this process can see all its entries.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.tree_util import keystr

from jaxprob.runtime.tracing import is_readable

KeptPrior = Mapping[str, Any]
"""The values of some fields of a model, by their paths, such as `".components.prior_rows"`."""

_Model = TypeVar("_Model")


def prior_fields(model: Any, plain: Any) -> KeptPrior:
    """Return the fields that `model` has and that are `None` in `plain`, its copy with no prior.

    They are the `KeptPrior` of `model`, which a `Fit` holds beside `plain`.
    """
    places, structure = jax.tree.flatten_with_path(plain, is_leaf=lambda node: node is None)
    pairs = zip(places, structure.flatten_up_to(model), strict=True)  # type: ignore[attr-defined]
    return {keystr(path): own for (path, left), own in pairs if left is None and own is not None}


def with_fields(model: _Model, fields: KeptPrior) -> _Model:
    """Return `model` with the values that `fields` names. A value of `None` empties its field.

    `fields` maps paths to values, so this puts a `KeptPrior` back into a model, or takes it out.
    """

    def is_field(path: Any, _: object) -> bool:
        """Stop at each field that `fields` names, even if it holds `None` or a whole dict."""
        return keystr(path) in fields

    return jax.tree.map_with_path(
        lambda path, own: fields.get(keystr(path), own),
        model,
        is_leaf=is_field,
        is_leaf_takes_path=True,
    )


def is_surely_used(prior: KeptPrior) -> bool:
    """Return whether `prior` can be read and is not zero. Of a batch, one such member is enough.

    `Fit.model` includes the prior only then.
    """
    return any(map(_is_seen_to_be_nonzero, jax.tree.leaves(prior)))


def is_surely_unused(prior: KeptPrior) -> bool:
    """Return whether all of `prior` can be read, and is zero.

    A verb that goes on from a fit may then leave the prior out. A traced prior is neither surely
    used nor surely unused.
    """
    return all(map(is_readable, jax.tree.leaves(prior))) and not is_surely_used(prior)


def _is_seen_to_be_nonzero(leaf: Any) -> bool:
    """Return whether `leaf`, an array of a prior, can be read and has an entry other than zero.

    One such array shows that the prior is in use. A traced one shows nothing, and gives `False`.
    """
    return is_readable(leaf) and bool(np.any(np.asarray(leaf)))
