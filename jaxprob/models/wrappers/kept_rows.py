"""Keeping imaginary rows in a mixture or an HMM, so that later EM goes on under them.

*Imaginary rows*, or *probes*, are made-up rows that every component must also explain, so that none
collapses on a few real ones. They are the prior under which the search among starts runs.

A Gaussian keeps the search's prior in fields of its own. A gamma or a user's model has no such
fields, so the mixture or the HMM around it keeps the prior, in `imaginary_rows`. That is `None`, or
a dict with an entry for each part of the data that has a prior. A *part* is a named part of a
product's data, or the whole of any other data, and `part_models` lists the innermost model of each.
The key is the part's place in that list, as text, and the entry is a dict of these arrays:

    probes        (probes, d), with zeros for missing values
    is_present    (probes, d), as ones and zeros
    usual_scores  (probes,), the log-densities below which a component pays for the probes
    rows          (), the total weight of the probes in each component
    bend          (), by which a cost is levelled off to `log(1 + bend * cost) / bend`

They are plain dicts of finite numbers so that the model can be saved, stacked and extrapolated like
any other. `KeepsImaginaryRows` is the base of mixtures and HMMs, and `_inner` is their components.
A *stacked* one is `m` models at once, with a first axis `m` on every array, these among them.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.models.wrappers.imaginary_rows import ImaginaryRows, component_axes
from jaxprob.numerics.constraints.requirements import require_shape
from jaxprob.numerics.functions.logspace import levelled_off
from jaxprob.protocol.model import M, Model, map_models
from jaxprob.protocol.parameters.declared import Declared, merge_axes
from jaxprob.protocol.parts import map_parts, part_models
from jaxprob.runtime.tracing import namespace

# The keys of each entry of `imaginary_rows`.
_ARRAYS = {"probes", "is_present", "usual_scores", "rows", "bend"}


class KeepsImaginaryRows(Model):
    """The base of mixtures and HMMs. A subclass declares `imaginary_rows` as a `kept_prior`."""

    imaginary_rows: Any = None

    @property
    def _inner(self) -> Model:
        """The inner model: the components of a mixture, or the emissions of an HMM.

        The imaginary rows act on its parts. Each subclass overrides this, to name its own field.
        """
        raise NotImplementedError

    def declared_fields(self) -> list[Declared]:
        """List the fields that the engine checks, counts and moves, without `imaginary_rows`.

        That field is no array, so `check_shapes` checks it instead.
        """
        return [field for field in super().declared_fields() if field.name != "imaginary_rows"]

    def check_shapes(self, batch: tuple[int, ...]) -> None:
        """Check the fields, and that any `imaginary_rows` suit this model's parts and widths.

        `batch` is the leading axes that every array must have: `()` for a model as users hold it.
        """
        super().check_shapes(batch)
        if (kept := self.imaginary_rows) is None:
            return
        parts = {str(place): part for place, part in enumerate(part_models(self._inner))}
        is_known = isinstance(kept, Mapping) and kept.keys() <= parts.keys()
        if not (is_known and all(set(arrays) == _ARRAYS for arrays in kept.values())):
            raise ValueError("imaginary_rows must be None, or those of a fit of the same family")
        for place, arrays in kept.items():
            shape = "probes", parts[place].data_support().shape.width
            require_shape("the probes of imaginary_rows", arrays["probes"], batch, *shape)

    def inner_stack_for_m_step(self) -> Model:
        """Return the components of all stacked models as one stack, whose M-step adds the rows.

        The M-step of a mixture or an HMM calls `block_m_step` on it. The axes `(m, k)` are merged
        into one. `_under_rows` makes each part add the statistics of any probes to those of the
        data.
        """
        if self.imaginary_rows is None:
            return merge_axes(self._inner, 2)
        return merge_axes(jax.vmap(_under_rows)(self._inner, self.imaginary_rows)[0], 2)

    def prior_log_density(self) -> Array | float:
        """Return what priors add to the log-likelihood in EM's objective, for the whole stack.

        That is the inner models' own term, less what the imaginary rows cost the components.
        """
        if self.imaginary_rows is None:
            return super().prior_log_density()
        costs = jax.vmap(lambda *own: _under_rows(*own)[1])(self._inner, self.imaginary_rows)
        return super().prior_log_density() - costs.sum()


def _under_rows(components: Model, kept: Mapping[str, Any]) -> tuple[Model, Array]:
    """Return the `components` of one model with the rows added, and what those cost it in nats.

    `kept` is that model's `imaginary_rows`. The components that come back serve for one M-step.
    """
    costs = []

    def with_rows(part: Model, arrays: Mapping[str, Array]) -> Model:
        """Add the probes to the model of one part, and note their cost.

        The cost is levelled off, so the probes' weight is scaled by the slope of that levelling.
        """
        probes = jnp.where(arrays["is_present"] > 0, arrays["probes"], jnp.nan)
        rows = jnp.broadcast_to(arrays["rows"], component_axes(part))
        prior = ImaginaryRows(probes, arrays["usual_scores"], rows, arrays["bend"])
        cost, slope = levelled_off(prior.cost(part), prior.bend)
        costs.append(cost.sum())
        return prior.added_to(part, rows * slope)

    by_part = [kept.get(str(place)) for place in range(len(part_models(components)))]
    return map_parts(with_rows, components, by_part), jnp.stack(costs).sum()


def keeping_imaginary_rows(model: M, by_part: list[Any]) -> M:
    """Return `model` with the search's imaginary rows stored in its field `imaginary_rows`.

    `by_part` has a prior or `None` for each of the `part_models`. Only those that are
    `ImaginaryRows` are stored here. `fitting/shrinkage.py` calls this when the search ends.
    """
    if not isinstance(model, KeepsImaginaryRows):
        # `select` wraps its mixtures in `Padded`, so look inside.
        return model.map_submodels(keeping_imaginary_rows, by_part)
    kept = {
        str(place): _as_arrays(prior)
        for place, prior in enumerate(by_part)
        if isinstance(prior, ImaginaryRows)
    }
    return model.with_parameters({"imaginary_rows": kept or None})


def _as_arrays(prior: ImaginaryRows) -> dict[str, Array]:
    """Return `prior` as an entry of `imaginary_rows`, for a fitted model to keep.

    The NaN in its probes become zeros, and `is_present` records where they were.
    """
    xp, is_present = namespace(), prior.probes == prior.probes
    return {
        "probes": xp.where(is_present, prior.probes, 0),
        "is_present": is_present.astype(prior.probes.dtype),
        "usual_scores": prior.usual_scores,
        "rows": prior.rows.max(),  # the same in all components, but zero in spare ones
        "bend": prior.bend,
    }


def without_imaginary_rows(model: M) -> M:
    """Return `model` with no imaginary rows at any depth, so that EM fits it without them.

    `fitting/priors.py` calls this when it takes the search's prior off a model.
    """
    none = {"imaginary_rows": None}
    return map_models(lambda part: part.with_parameters(none), model, only=KeepsImaginaryRows)
