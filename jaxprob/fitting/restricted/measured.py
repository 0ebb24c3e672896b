"""The fields that a climb by gradients must leave to the model's own M-step.

Some fields have no maximum to climb to. A *derived* one, such as the whitening of a series, only
describes the data. A first state under the rule `initial=None` is *widened* on purpose, so that a
new sequence may begin anywhere. Both kinds are *measured*: `ascent.py` gives them the values of an
M-step, as EM would. A field's *path* is its name after those of the wrappers around it.
"""

from jax import Array

from jaxprob.fitting.loop.em import maximise
from jaxprob.fitting.restricted.coordinates import models_by_prefix
from jaxprob.numerics.constraints.domains import Derived
from jaxprob.protocol.capabilities import HasFirstState
from jaxprob.protocol.model import M, Model
from jaxprob.protocol.parameters.restriction import Restriction, array_fields, with_arrays
from jaxprob.protocol.results.fit import Statistics
from jaxprob.runtime.programs import light_program


def measured_paths(model: Model, fixed: Restriction) -> list[str]:
    """Return the paths of the fields that follow the M-step, and not the gradient."""
    fields = array_fields(model).items()
    derived = [path for path, field in fields if isinstance(field.domain, Derived)]
    return [*derived, *widened_paths(model, fixed)]


def widened_paths(model: Model, fixed: Restriction) -> list[str]:
    """Return the paths of the first states that fitting widens, but for those that are fixed.

    A first mean is left to the climb. It trades off against other parameters, and the two would
    crawl if they took turns.
    """
    return [
        prefix + name
        for prefix, inner in models_by_prefix(model)
        if isinstance(inner, HasFirstState) and inner.initial_rule is None
        for name, _, domain, _ in inner.declared_fields()
        if name in inner.first_state_fields() and not domain.is_unbounded
        if prefix + name not in fixed.whole
    ]


def measurements(following: Model, model: Model, fixed: Restriction) -> dict[str, Array]:
    """Return the measured fields of `following`, which is an M-step from `model`, by their paths.

    Any fixed entries among them are restored first.
    """
    fields = array_fields(fixed.restored(following, model))
    return {path: fields[path].values for path in measured_paths(model, fixed)}


@light_program
def remeasured(model: M, fixed: Restriction, statistics: Statistics) -> M:
    """Return `model` with its measured fields as the M-step from `statistics` gives them."""
    return with_arrays(model, measurements(maximise(model, statistics).following, model, fixed))
