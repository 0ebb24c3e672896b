"""The verb `reorder`, which renumbers the classes of a mixture or the states of an HMM."""

from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxprob.protocol.capabilities import Reorderable
from jaxprob.protocol.model import Model
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.titles import titled, titles_of
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.programs import light_program
from jaxprob.runtime.tracing import is_traced

_Fitted = TypeVar("_Fitted", bound=Model | Fit)


@verb
def reorder(model: _Fitted, order: ArrayLike) -> _Fitted:
    """Return the same distribution, in which class `i` is the old class `order[i]`.

    The first class is the reference of a gate's log-odds, so this also chooses that.

    Args:
        model: a mixture or an HMM, or its `Fit`.
        order: `(k,)`, the numbers of all its components or states, as `np.argsort` gives them. A
            class of noise is left out, and stays last.

    >>> model = jp.Mixture([0.25, 0.75], jp.Poisson([[9.0], [1.0]]))
    >>> jp.reorder(model, np.argsort(model.components.rates[:, 0])).weights.tolist()
    [0.75, 0.25]
    """
    if isinstance(model, Fit):
        if model.fixed is not None:
            raise ValueError(
                "this Fit has fixed entries, which belong to the classes as they are numbered: "
                "reorder the model, and then fit it with fixed="
            )
        return model._replace(model=reorder(model._optimum, order))
    checked: Any = checked_model(model)
    if not isinstance(checked, Reorderable):
        raise ValueError(
            f"reorder needs a mixture or an HMM, and a {type(checked).__name__} has no classes"
        )
    count, places = checked.reorderable_count, jnp.asarray(order)
    is_permutation = places.shape == (count,) and places.dtype.kind in "iu"
    if not is_permutation or (not is_traced(order) and (np.sort(order) != np.arange(count)).any()):
        raise ValueError(f"order must list each of 0 to {count - 1} once, and not be {order!s}")
    return titled(_reordered(checked, places), titles_of(model))


@light_program
def _reordered(model: Any, order: Array) -> Any:
    return model.in_order(order)
