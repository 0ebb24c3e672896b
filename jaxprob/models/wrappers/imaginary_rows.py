"""The search's prior for a model of measurements that has no covariance to act on.

A gamma, a beta or a user's own model can narrow on a few rows just as a Gaussian can. The engine
knows only that such a model scores rows and is fitted from their statistics. So its prior is made
of rows: a few dozen *probes*, spread as the data is, of which every component must explain a
little. A narrow component scores them badly, and pays for that. `fitting/shrinkage.py` levels off
the cost, and `kept_rows.py` keeps the probes in a model that still needs them after the search.

An argument called `part` is the innermost model of one part of the data (`protocol/parts.py`). Its
arrays have a leading axis for each mixture or HMM around it, and `...` in a shape stands for those.

`ImaginaryRows` holds the `probes` `(probes, d)`, their `usual_scores` `(probes,)`, which are their
best log-densities under the first start, and `rows` `(...)`, their total weight in each component.
Its `bend` says how soon the cost levels off. `_WithSums` stands in for a `part` during one M-step,
and adds the probes' statistics, its `sums`, to those of the data.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.numerics.columns import column_means
from jaxprob.numerics.random.draws import pick
from jaxprob.protocol.blocks import Block, Sample, by_row
from jaxprob.protocol.e_step import INCOMPLETE, EStep
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.declared import merge_axes, split_axis
from jaxprob.protocol.parameters.fields import submodel
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import Support
from jaxprob.runtime.tracing import namespace, select
from jaxprob.runtime.types import Flag

# The number of imaginary rows. It is a power of two, which the pattern in `probes_of` relies on.
_PROBES = 64
# Each column is sorted and cut into this many slices of equal weight, of which probes take means.
_SLICES = 4
# The slices are found from this many rows, drawn evenly by their weights.
_SLICED_ROWS = 256
# A probe that a component cannot explain at all counts as this many nats worse than is usual.
_WORST_LOSS = 1e12


class ImaginaryRows(NamedTuple):
    """The prior on one part of the data."""

    probes: Array  # (probes, d), with NaN for what is missing
    usual_scores: Array  # (probes,): each one's best score among the first start's components
    rows: Array  # (...): what the probes weigh together, in the units of the rows' weights
    bend: Array  # (): the cost is levelled off to `log(1 + bend * cost) / bend`

    def cost(self, part: Model) -> Array:
        """Return what each component `(...)` of `part` pays for the probes, before any levelling.

        That is `rows` times the nats by which it scores the average probe below the usual scores.
        """
        losses = mean_losses(part, self.probes, self.usual_scores)
        return jnp.where(self.rows > 0, self.rows * losses, 0)

    def added_to(self, part: Model, rows: Array) -> Model:
        """Return a stand-in for `part`, whose M-step adds the probes with the total weights `rows`.

        `rows` `(...)` has a weight for each component, which its probes share equally.
        """
        e_step = _e_step(part)
        scores, hidden = e_step.infer(Block(self.probes))
        weights = jnp.broadcast_to(rows.reshape(-1, 1) / len(self.probes), scores.shape)
        sums = e_step.finish(e_step.statistics(hidden, weights))
        return _WithSums(part, split_axis(sums, rows.shape))

    def only_if(self, is_needed: Flag) -> "ImaginaryRows":
        """Return this prior if it is needed, and otherwise missing probes of no weight.

        A fitted model keeps the result, and `is_needed` says whether it would collapse without the
        prior. That may be traced, so both results have the same structure.
        """
        zeros = jax.tree.map(namespace().zeros_like, self)
        return select(is_needed, self, zeros._replace(probes=zeros.probes + np.nan))


def probes_of(values: Array, support: Support, sample: Sample) -> Array:
    """Make the probes `(probes, d)` of one part, whose `values` are those of `sample`.

    A fitted model may keep its probes, and must not disclose anybody's row when it is saved. So
    they hold only four means for each column, those of its quarters, in a fixed pattern. They say
    nothing of which values occurred together. A sequence gives its first position. `support`
    describes the part's data. If it `may_be_zero`, as under a hurdle, the zeros are left out, since
    the part never sees them. Directions and shares are normalised again at the end.
    """
    weights, values = sample.weights[0], by_row(values)
    values = jnp.where(values == 0, jnp.nan, values) if support.values.may_be_zero else values
    # Rows are picked at even steps of their cumulative weight, so each then counts the same.
    levels = (jnp.arange(_SLICED_ROWS, dtype=weights.dtype) + 0.5) / _SLICED_ROWS
    # Missing values are sorted last, past the slices.
    ordered = jnp.sort(values[pick(weights, levels)], axis=0)
    observed = (ordered == ordered).sum(0, keepdims=True)
    slices = _SLICES * jnp.arange(_SLICED_ROWS)[:, None] // jnp.maximum(observed, 1)
    is_in_slice = (slices[None] == jnp.arange(_SLICES)[:, None, None]) & (observed > 0)[None]
    means = jnp.broadcast_to(ordered, is_in_slice.shape).mean(1, where=is_in_slice)
    # A rarely observed column may have an empty slice.
    means = jnp.where(means == means, means, column_means(values, weights)[None])
    # An odd stride visits each probe once, so each column uses each of its slices equally often.
    strides = 2 * np.arange(values.shape[1]) + 1
    pattern = np.outer(np.arange(_PROBES), strides) % _PROBES * _SLICES // _PROBES
    probes = jnp.take_along_axis(means, pattern, axis=0)
    if support.values.domain == "direction":
        return probes / jnp.linalg.norm(probes, axis=1, keepdims=True)
    return probes / probes.sum(1, keepdims=True) if support.values.domain == "simplex" else probes


def possible_probes(part: Model, probes: Array) -> Array:
    """Replace each probe that no component of `part` can explain by the mean of all the probes.

    A user's model may tie its columns together, say with a start that comes before an end. A probe
    can break such a rule, and the mean keeps any rule that is linear.
    """
    is_possible = (scores_of(part, probes).reshape(-1, len(probes)) > -jnp.inf).any(0)
    return jnp.where(is_possible[:, None], probes, probes.mean(0, keepdims=True))


def scores_of(part: Model, probes: Array) -> Array:
    """Return the log-densities `(..., probes)` under each component of `part`.

    The search takes the `usual_scores` from these, and measures each component's cost by them.
    """
    return _e_step(part).infer(Block(probes))[0].reshape(*component_axes(part), len(probes))


def mean_losses(part: Model, probes: Array, usual_scores: Array) -> Array:
    """Return `(...)`: how many nats below `usual_scores` each component puts the average probe.

    A probe's loss is capped, so that an impossible one stays finite. A mean gain counts as zero. A
    component's cost under the prior is this loss times the weight of the probes.
    """
    scores = scores_of(part, probes)
    losses = jnp.fmin(jnp.broadcast_to(usual_scores, scores.shape) - scores, _WORST_LOSS)
    return jnp.maximum(losses.mean(-1), 0)


def component_axes(part: Model) -> tuple[int, ...]:
    """Return the sizes of the leading axes of `part`, which has one for each wrapper's classes.

    They are the `...` of this file's shapes: `(k,)` inside one mixture. Arrays with a value for
    each component are given this shape.
    """
    return part.declared_fields()[0].batch


def _e_step(part: Model) -> EStep:
    """Return the E-step of all the components of `part` as one stack, for probes with gaps.

    It scores the probes and sums their statistics. `INCOMPLETE` builds it to accept NaN.
    """
    return merge_axes(part, len(component_axes(part))).block_e_step(INCOMPLETE)


@pytree
class _WithSums(Model):
    """The model of a part, with further statistics `sums` that its M-step adds to the data's.

    It lasts for that one M-step, which returns a plain model.
    """

    part: Model = submodel()
    sums: Any

    def __post_init__(self) -> None:
        """Skip the base's conversion of tuples to arrays, which would destroy those in `sums`."""

    def data_support(self) -> Any:
        """Describe the data of `part`, so that the wrappers around the stand-in see no change."""
        return self.part.data_support()

    def covariate_support(self) -> Support | None:
        """Describe the covariates of `part`, so that the wrappers around it see no change."""
        return self.part.covariate_support()

    def block_m_step(self, statistics: Any) -> tuple[Any, Diagnostics]:
        """Take the M-step of `part`, on the data's `statistics` plus those of the probes.

        Return the next plain model, which has no `sums`, and the diagnostics of its faults.
        """
        return self.part.block_m_step(jax.tree.map(jnp.add, statistics, self.sums))
