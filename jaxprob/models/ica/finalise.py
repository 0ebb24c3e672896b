"""From a method's last state to an `ICA` model, with sources in a fixed order, sign and scale."""

import jax.numpy as jnp
from jax import Array

from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.models.ica import densities
from jaxprob.models.ica.model import ICA, log_stretch
from jaxprob.models.ica.shapes import Shapes
from jaxprob.models.ica.state import Separation
from jaxprob.numerics.algebra.linalg import leading_signs, matmul, svd
from jaxprob.protocol.results.fit import Fit, Status
from jaxprob.runtime.tracing import if_concrete, on_host


def finalise(
    fit: Fit, rows: Rows, by_likelihood: bool, extended: bool, components: int | None
) -> Fit[ICA]:
    """A concrete fit is also cut down to the rank of the data."""
    model, total, flags = _model_of(fit.model, rows, fit.log_likelihood, by_likelihood, extended)
    fit = fit._replace(model=model, log_likelihood=total, status=fit.status | on_host(flags))
    if Status.EMPTY_COMPONENT not in Status(if_concrete(int, fit.status) or 0):
        return fit
    concrete = on_host(model)
    rank = int(concrete.unmixing.any(1).sum())
    if components or not rank:
        raise ValueError(
            f"x has rank {rank} once centred, too low for {components or 'any'} sources: "
            "its columns are constant or collinear; leave components as None to use the rank"
        )
    parts = (
        concrete.unmixing[:rank],
        concrete.mixing[:, :rank],
        concrete.scales[:rank],
        concrete.light[:rank],
    )
    status = fit.status & ~int(Status.EMPTY_COMPONENT)
    return fit._replace(model=ICA(concrete.mean, *parts), status=status)


@reduces_rows
def _model_of(
    state: Separation, rows: Rows, total: Array, by_likelihood: bool, extended: bool
) -> tuple[ICA, Array, Array]:
    """One last pass finds the kurtoses that order the sources, the likelihood and the status."""
    whitening, is_live = state.whitening, state.whitening.is_live
    lengths = jnp.linalg.norm(state.turn, axis=1)
    turn = state.turn / lengths[:, None]
    shapes = Shapes.of(state._replace(turn=turn), rows, with_densities=not by_likelihood)
    left, values, right = svd(turn)
    unmixing = matmul(turn, whitening.forward)
    mixing = matmul(whitening.backward, state.among_live(matmul(right.T / values[None], left.T)))

    if by_likelihood:
        light, scales = state.memory.light, 1 / lengths
    else:
        is_light = densities.needs_light_tails(shapes.slope, shapes.second, shapes.product)
        light = (is_light & is_live).astype(turn.dtype)
        scales = 1 / densities.deviation(light).astype(turn.dtype)
        log_cosh = jnp.where(is_light, shapes.light_log_cosh, shapes.heavy_log_cosh)
        logs = densities.log_density(light, log_cosh, shapes.second / scales**2)
        each = jnp.where(is_live, logs, 0).sum() - log_stretch(mixing * scales[None])
        total = whitening.weight * each

    order = jnp.argsort(jnp.where(is_live, -shapes.kurtoses, jnp.inf))
    signs = leading_signs(mixing.T)
    unmixing, mixing = (unmixing * signs)[order], (mixing * signs.T)[:, order]
    status = int(Status.UNIDENTIFIED) * shapes.are_unidentified(state)
    status |= int(Status.EMPTY_COMPONENT) * ~is_live.all()
    if not extended:
        status |= int(Status.LIGHT_TAILS) * shapes.have_light_tails(state)
    model = ICA(whitening.mean, unmixing, mixing, scales[order], light[order])
    return model, total, status
