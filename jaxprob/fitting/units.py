"""The units that a fit works in, and the way back to those of the user.

A fit whitens the covariates (`data/transforms/basis.py`) and centres the measurements that lie far
from zero (`data/transforms/centering.py`). The rows stay as they are in memory, and are converted
as they are read: converted data carries a `basis` and `centers`, each of which may be `None`.

`pipeline.py` converts before its first stage and after its last, as does `solvers/online.py`.

Those are the *working units*. The *origin* of a fit is its family, or the model that it goes on
from. `into` and `out_of` convert a model to a basis of the covariates and back. The status
`ROUNDED` tells the user that the model scores noticeably worse in their units than it did in the
fit.
"""

from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.data.containers.stream import Data
from jaxprob.data.transforms.basis import in_own_basis, into, magnifies_rounding, out_of, with_basis
from jaxprob.data.transforms.centering import centered, with_centers
from jaxprob.data.transforms.rounding import Rescored, score_with_last_bit
from jaxprob.fitting.loop.passes import expect, predictive_log_likelihood
from jaxprob.numerics.constraints.floors import is_costly
from jaxprob.protocol.blocks import Values
from jaxprob.protocol.model import M, Model
from jaxprob.protocol.posteriors import holds_posterior
from jaxprob.protocol.results.fit import Fit, Status
from jaxprob.runtime.programs import light_program
from jaxprob.runtime.tracing import any_of, on_host, switch, without_gradient

_Data = TypeVar("_Data", bound=Data)


def in_working_units(origin: Any, data: _Data) -> tuple[Any, _Data]:
    """Return `origin` and `data` in working units. A family has no units, but a model does.

    The basis and the centres are measured on `data`, and a model is converted to match them.
    """
    data = centered(origin.data_support(), in_own_basis(origin, data))
    origin = into(data.basis, origin)
    if isinstance(origin, Model) and data.centers is not None:
        origin = _shifted(origin, data.centers, -1.0)
    return origin, data


def in_units_of(converted: Data, data: _Data) -> _Data:
    """Return further `data` in the working units that were chosen for `converted`.

    Online EM uses it to put every later chunk in the units of the first.
    """
    return with_centers(with_basis(data, converted.basis), converted.centers)


def model_in_users_units(model: M, data: Data) -> M:
    """Undo `in_working_units` for a model that was fitted to the converted `data`."""
    if data.centers is not None:
        model = _shifted(model, data.centers, 1.0)
    return out_of(data.basis, model)


def in_users_units(fit: Fit[M], data: Data) -> Fit[M]:
    """Return `fit` with its model in the user's units, and the likelihood of that very model.

    That likelihood is always the one that `log_prob` gives. So a model that holds a posterior is
    scored once more, by its predictive, and its lower bound stays in the `history`.
    """
    if data.basis is not None or data.centers is not None:
        fit = with_converted_model(fit, model_in_users_units(fit.model, data), data)
    if not holds_posterior(fit.model):
        return fit
    raw = with_centers(with_basis(data, None), None)
    total = raw.sum(partial(predictive_log_likelihood, fit.model))
    return fit._replace(log_likelihood=jax.device_put(total))


def with_converted_model(fit: Fit, model: M, data: Data) -> Fit[M]:
    """Return the `fit` to the converted `data`, with `model`, which is its own in the user's units.

    The conversion rounds the parameters. Where that could show in the scores, one more pass scores
    the converted model, and the status gains `ROUNDED` if it lost much, or if the rounding of the
    covariates themselves may have.
    """
    raw = with_centers(with_basis(data, None), None)
    fixed, raw, kept = without_gradient((model, raw, (fit.log_likelihood, fit.status)))

    def rescored() -> tuple[Array, Array]:
        """Score the converted model on the user's rows, and return the likelihood and status.

        `score_with_last_bit` also measures how much the rounding of any covariates sways the score.
        """
        if data.basis is not None:
            return _rescored(*kept, raw.sum(partial(score_with_last_bit, fixed)))
        statistics = raw.sum(partial(expect, fixed))[0]
        return _rescored(*kept, Rescored(statistics.log_likelihood, statistics.weight))

    # The extra pass is taken only if a column was shifted, or the basis magnifies rounding.
    may_differ = any_of((part != 0).any() for part in jax.tree.leaves(on_host(data.centers)))
    if data.basis is not None:
        may_differ |= magnifies_rounding(data.basis)
    total, status = switch(may_differ, [lambda: kept, rescored])
    if kept[0] is not fit.log_likelihood:
        # The likelihood is traced. This difference is zero, and carries its gradient.
        total += fit.log_likelihood - kept[0]
    return fit._replace(model=model, log_likelihood=total, status=status)


@light_program
def _shifted(model: M, centers: Values, sign: float) -> M:
    """Return the model of rows to which `sign * centers` has been added.

    A `sign` of -1 takes a model to working units, and 1 takes it back.
    """
    return model.shifted_by(jax.tree.map(lambda center: sign * center, centers))


@light_program
def _rescored(total: Array, status: Array, rescored: Rescored) -> tuple[Array, Array]:
    """Return the likelihood and the status of a fit whose converted model has been `rescored`.

    `total` and `status` are those in working units. The status gains `ROUNDED` if the loss from
    `total`, with its uncertainty, is enough to matter. A `total` of NaN stays NaN. The uncertainty
    is how far the rounding of the covariates themselves may have moved the likelihood.
    """
    is_worse = is_costly(total - rescored.log_likelihood + rescored.uncertainty, rescored.weight)
    flag = jnp.where(is_worse, int(Status.ROUNDED), 0).astype(status.dtype)
    return jnp.where(jnp.isnan(total), total, rescored.log_likelihood), status | flag
