"""Going on from a model while some of its entries stay fixed, as the option `fixed=` asks.

`em`, `fit_stream` and `bootstrap` call `fit_restricted`. It has two ways to the same maximum:

- If the models' own M-steps can allow for the fixed entries, it is ordinary EM on a wrapper
  (`exact.py`). That keeps EM's speed, its floors and its statuses.
- Otherwise it climbs the gradient of the objective by a quasi-Newton method (`ascent.py`), in free
  parameters that leave the fixed entries alone (`coordinates.py`). That serves any model at all.

A `Restriction` says which entries are fixed, and the model that the fit starts from has their
values. The *working units* have the covariates whitened and far columns centred (`units.py`).
"""

from typing import Any

from jax import Array
from jax.tree_util import Partial

from jaxprob.data.checking.angles import require_radians
from jaxprob.data.containers.stream import Data
from jaxprob.data.transforms.basis import bases_of, with_basis
from jaxprob.fitting.loop.driver import solve
from jaxprob.fitting.options import Settings
from jaxprob.fitting.pipeline import fit_data
from jaxprob.fitting.restricted.ascent import ascent_solver
from jaxprob.fitting.restricted.derivative import differentiable
from jaxprob.fitting.restricted.exact import WithFixedEntries, has_exact_m_step
from jaxprob.fitting.units import in_working_units, model_in_users_units, with_converted_model
from jaxprob.protocol.e_step import Hard
from jaxprob.protocol.model import M, Model
from jaxprob.protocol.parameters.restriction import Restriction
from jaxprob.protocol.results.fit import Fit
from jaxprob.runtime.programs import light_program
from jaxprob.runtime.tracing import is_traced, without_gradient


def fit_restricted(
    key: Array | None,
    model: Any,
    fixed: Restriction | None,
    data: Data,
    settings: Settings,
    hard: Hard,
) -> Fit:
    """Return the maximum on checked `data` that `model` leads to, given its `fixed` entries.

    Those come back exactly as they went in, and the `Fit` records which they are. If nothing is
    fixed this is `fit_data`, so `model` may then be a family, whose starts take the `key`.
    """
    if fixed is None:
        return fit_data(key, model, data, settings, hard)
    if has_exact_m_step(model, fixed):
        wrapped = WithFixedEntries(model, model, fixed)
        fit: Any = fit_data(key, wrapped, data, settings, hard)
        return fit._replace(model=_overwritten(fixed, fit.model.model, model), fixed=fixed)
    require_radians(model.data_support(), data)
    # The fit sets a redundant covariate to zero. The way back must keep it, since to fix another
    # coefficient may be just how the user has settled which of them takes the effect.
    whole_basis = bases_of(model, data)[1]
    start, data = in_working_units(model, data)
    make = Partial(ascent_solver, *without_gradient((start, fixed, whole_basis)), hard, settings)
    fit = solve(make, without_gradient(data), settings)
    if is_traced((start, data)):
        fit = differentiable(fit, start, fixed, whole_basis, data, hard)
    return restricted_in_users_units(fit, model, fixed, with_basis(data, whole_basis))


def checked_restriction(origin: Any, fixed: Any) -> Restriction | None:
    """Read the option `fixed=` of a verb whose `origin` is a checked model or a family.

    A family has no values to keep, so with one the option is refused.
    """
    if isinstance(origin, Model):
        return Restriction.of(origin, fixed)
    if fixed is not None:
        raise ValueError(
            "fixed entries keep the values that they have in a model, and a family has none: "
            "build a model, or change one from init, and pass that"
        )
    return None


def restricted_in_users_units(fit: Fit, source: M, fixed: Restriction, data: Data) -> Fit[M]:
    """Return a `fit` in the working units of `data`, converted and with its `fixed` entries exact.

    `source` has those entries in the user's units. The likelihood is that of the model returned.
    """
    model = _overwritten(fixed, model_in_users_units(fit.model, data), source)
    return with_converted_model(fit, model, data)._replace(fixed=fixed)


@light_program
def _overwritten(fixed: Restriction, model: M, source: M) -> M:
    """Return `model` with the fixed entries of `source`, which a change of units has rounded."""
    return fixed.overwritten(model, source)
