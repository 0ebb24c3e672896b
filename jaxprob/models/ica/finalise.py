"""From a method's last iterate to an `ICA` model, with sources in a fixed order, sign and scale.

This is the `Solver.finalise` of `family.py` and of `sklearn/custom_ica.py`. The iterate is a
`Separation` (`state.py`): the `whitening` of the rows, and the matrix `turn` that maps white rows
to sources. The whitening has the maps `forward` `(k, d)` and `backward` `(d, k)` to white rows and
back, and the rows' total `weight`. A source is *live* if the data varies along it, and *absent* if
it lies past their rank. Each source has a heavy-tailed density or a `light` one (`densities.py`),
and `Shapes` (`shapes.py`) holds the means that choose between them.

Three bits of a fit's `Status` are set here. `EMPTY_COMPONENT` says that a source is absent.
`UNIDENTIFIED` says that two or more look Gaussian, and so cannot be told apart. `LIGHT_TAILS` says
that one needs the light-tailed density, which `extended=False` forbade.
"""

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
    """Return `fit` with an `ICA` in place of its `Separation`, and with its likelihood and status.

    A concrete fit is also cut down to the rank of the data, which a traced one cannot be: there
    `if_concrete` gives `None`. That raises if the rank is zero, or is less than the `components`
    that the user asked for.

    Args:
        fit: the result of the driver, whose model is the last iterate.
        rows: the data.
        by_likelihood: whether the method was maximum likelihood, which has chosen the densities and
            found the likelihood already.
        extended: whether that method could use the light-tailed density.
        components: the user's number of sources, or `None` for the rank of the data.
    """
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
    present = (
        concrete.unmixing[:rank],
        concrete.mixing[:, :rank],
        concrete.scales[:rank],
        concrete.light[:rank],
    )
    status = fit.status & ~int(Status.EMPTY_COMPONENT)
    return fit._replace(model=ICA(concrete.mean, *present), status=status)


@reduces_rows
def _model_of(
    state: Separation, rows: Rows, total: Array, by_likelihood: bool, extended: bool
) -> tuple[ICA, Array, Array]:
    """Return the model, its total log-likelihood and its bits of `Status`, by one last pass.

    Sources get variance 1, and are ordered by falling kurtosis, with the absent ones last. If the
    fit was `by_likelihood`, its densities, their scales and its `total` are kept. Otherwise each
    source gets the density that suits it, scaled to variance 1, and the total is found from those.
    `log_stretch` is the log-Jacobian of the map from sources to rows. Each source's sign makes the
    largest entry of its column of `mixing` positive. `extended` says whether the fit could use the
    light-tailed density.
    """
    whitening, is_live = state.whitening, state.whitening.is_live
    lengths = jnp.linalg.norm(state.turn, axis=1)
    turn = state.turn / lengths[:, None]
    shapes = Shapes.of(state._replace(turn=turn), rows, with_densities=not by_likelihood)
    # Maximum likelihood leaves a `turn` that is not orthogonal, so its SVD gives the inverse.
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
        of_a_row = jnp.where(is_live, logs, 0).sum() - log_stretch(mixing * scales[None])
        total = whitening.weight * of_a_row

    order = jnp.argsort(jnp.where(is_live, -shapes.kurtoses, jnp.inf))
    signs = leading_signs(mixing.T)
    unmixing, mixing = (unmixing * signs)[order], (mixing * signs.T)[:, order]
    status = int(Status.UNIDENTIFIED) * shapes.are_unidentified(state)
    status |= int(Status.EMPTY_COMPONENT) * ~is_live.all()
    if not extended:
        status |= int(Status.LIGHT_TAILS) * shapes.have_light_tails(state)
    model = ICA(whitening.mean, unmixing, mixing, scales[order], light[order])
    return model, total, status
