"""From a method's last state to an `ICA` model, with sources in a fixed order, sign and scale."""

import dataclasses

import jax.numpy as jnp

from jaxprob.core.result import Fit, Status
from jaxprob.core.rows import Rows
from jaxprob.models.ica import densities
from jaxprob.models.ica.model import ICA, log_stretch
from jaxprob.models.ica.shapes import Shapes
from jaxprob.models.ica.state import Separation
from jaxprob.numerics.linalg import leading_signs, matmul, svd


def finish(fit: Fit, rows: Rows, by_likelihood: bool) -> Fit:
    """One last pass finds the kurtoses that order the sources, and the likelihood."""
    state: Separation = fit.model
    whitening, is_live = state.whitening, state.whitening.is_live
    lengths = jnp.linalg.norm(state.turn, axis=1)
    turn = state.turn / lengths[:, None]
    shapes = Shapes.of(state._replace(turn=turn), rows, with_densities=not by_likelihood)
    left, values, right = svd(turn)
    unmixing = matmul(turn, whitening.forward)
    mixing = matmul(whitening.backward, state.among_live(matmul(right.T / values[None], left.T)))

    if by_likelihood:
        light, scales, total = state.memory.light, 1 / lengths, fit.log_likelihood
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
    status = fit.status | int(Status.UNIDENTIFIED) * shapes.are_unidentified(state)
    status |= int(Status.EMPTY_COMPONENT) * ~is_live.all()
    model = ICA(whitening.mean, unmixing, mixing, scales[order], light[order])
    return dataclasses.replace(fit, model=model, log_likelihood=total, status=status)
