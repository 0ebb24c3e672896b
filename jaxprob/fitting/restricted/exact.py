"""EM with fixed entries, for models whose own M-steps can allow for them.

`WithFixedEntries` is an ordinary wrapper, written in the protocol of models, so the engine fits it
as it does any other: with acceleration, streams, devices and gradients. Its M-step is that of the
model that it wraps, after which the fixed entries are put back. `has_exact_m_step` says whether
that is the maximum given them, which each model declares by being `Restrictable`.

A `Restriction` says which entries are fixed. Its methods take the `prefix` of an inner model's
paths, such as `"components."`. A *stack* has a first axis of components on each array, and
`Diagnostics` are the faults that an M-step reports, such as a variance on its floor.
"""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.execution.branching import choose
from jaxprob.protocol.blocks import Sample, Values
from jaxprob.protocol.capabilities import Alignable, Restrictable, aligned
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.model import M, Model
from jaxprob.protocol.parameters.declared import Declared, Submodel
from jaxprob.protocol.parameters.fields import static
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.parameters.restriction import Restriction, array_fields, inner_models
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.row_e_step import defines
from jaxprob.protocol.support import Support

# An alignment keeps a fixed entry if it moves it by at most this share of its field's largest.
_KEPT = 1e-4


def has_exact_m_step(model: Model, fixed: Restriction, prefix: str = "") -> bool:
    """Return whether the M-step of `model`, with the fixed entries put back, is their maximum.

    That holds for any model that is left wholly free or wholly fixed. One that is partly fixed must
    say so itself, as must each wrapper around it. Only names and shapes are read.
    """
    if not fixed.touches(model, prefix) or fixed.covers(model, prefix):
        return True
    if not (
        isinstance(model, Restrictable) and model.has_exact_m_step(fixed.masks_of(model, prefix))
    ):
        return False
    inner = inner_models(model).items()
    return all(has_exact_m_step(each, fixed, f"{prefix}{name}.") for name, each in inner)


def aligned_if_allowed(model: M, reference: M, sample: Sample | None, fixed: Restriction) -> M:
    """Return `model` aligned with `reference`, unless that would move one of its `fixed` entries.

    Fixed entries often settle what is otherwise arbitrary, such as a rotation or which component
    comes first. The rows of `sample` show which components correspond.
    """
    candidate = aligned(model, reference, sample)
    restored = fixed.overwritten(candidate, model)
    is_kept = jnp.bool_(True)
    for new, old in zip(
        *(array_fields(each).values() for each in (candidate, restored)), strict=True
    ):
        size = abs(old.values).max(initial=0, where=jnp.isfinite(old.values))
        is_kept &= (
            (abs(new.values - old.values) <= _KEPT * size) | (new.values == old.values)
        ).all()
    return choose(is_kept, restored, model)


class Wrapper(Model):
    """The base of a wrapper that has the data and the distribution of its one inner `model`.

    Only that model's arrays are declared. Any others ride along as constants.
    """

    model: Any

    def __post_init__(self) -> None:
        """Check nothing, since only fitting builds a wrapper, from a model that it has checked."""

    def declared_fields(self) -> list[Declared]:
        return [Declared("model", self.model, Submodel(0), ())]

    def data_support(self) -> Any:
        return self.model.data_support()

    def covariate_support(self) -> Support | None:
        return self.model.covariate_support()

    def class_count(self) -> int | None:
        return self.model.class_count()

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        return self.model.block_e_step(form, hard)

    def weight_of_positions(self, statistics: Any) -> Array | None:
        return self.model.weight_of_positions(statistics)


@pytree
class WithFixedEntries(Wrapper, Alignable):
    """A `model` that EM moves everywhere but at the `fixed` entries, which `source` holds."""

    model: Any
    source: Any  # the model that the fit began from. Gradients reach the fixed values through it
    fixed: Restriction

    def block_m_step(self, statistics: Any) -> tuple[Self, Diagnostics]:
        """Take the model's M-step, with its inner models made ready, and restore what is fixed."""
        following, diagnostics = _made_ready(self.model, self.fixed, "").block_m_step(statistics)
        return self._holding(following), diagnostics

    def moved_by(self, change: Self) -> Self:
        """Apply an extrapolated `change`, whose renormalising may disturb the fixed entries."""
        return self._holding(self.model.moved_by(change.model))

    def _holding(self, model: Model) -> Self:
        """Return a copy that holds `model`, with the fixed entries restored."""
        return self.with_parameters({"model": self.fixed.restored(model, self.source)})

    def shifted_by(self, offsets: Values) -> Self:
        """Shift the fixed values along with the model, when a fit centres its columns."""
        models = {"model": self.model, "source": self.source}
        return self.with_parameters({name: models[name].shifted_by(offsets) for name in models})

    def aligned_with(self, reference: Self, sample: Sample | None) -> Self:
        """Align the model as far as its fixed entries allow. The fit's derivative needs that."""
        model = aligned_if_allowed(self.model, reference.model, sample, self.fixed)
        return self.with_parameters({"model": model})


def _made_ready(model: Model, fixed: Restriction, prefix: str) -> Model:
    """Return a stand-in for `model` in one M-step, in which inner models know what is fixed."""
    if not fixed.touches(model, prefix):
        return model
    if fixed.covers(model, prefix):
        return _Unreported(model)
    masks = fixed.masks_of(model, prefix)
    inner = inner_models(model).items()
    if changes := {name: _made_ready(each, fixed, f"{prefix}{name}.") for name, each in inner}:
        model = model.with_parameters(changes)
    if not defines(type(model), "restricted_statistics"):
        return model
    # The masks get their fields' leading axes, which a wrapper around this model will flatten.
    fields = {field.name: field for field in model.declared_fields()}
    partial_masks = {
        name: jnp.broadcast_to(mask, (*fields[name].batch, *mask.shape[len(fields[name].batch) :]))
        for name, mask in masks.items()
        if mask is not True
    }
    return _WithMasks(model, partial_masks, tuple(sorted(masks.keys() - partial_masks.keys())))


@pytree
class _Unreported(Wrapper):
    """A wholly fixed model. Its M-step will be undone, so its faults are not those of the fit."""

    model: Any

    def block_m_step(self, statistics: Any) -> tuple[Any, Diagnostics]:
        """Return the inner model's next stack, without this wrapper and with no diagnostics."""
        return self.model.block_m_step(statistics)[0], Diagnostics()


@pytree
class _WithMasks(Wrapper):
    """A partly fixed model, which restates its statistics before its M-step."""

    model: Any
    masks: dict[str, Array]  # those of the fields that are partly fixed
    whole: tuple[str, ...] = static()  # the names of the fields that are wholly fixed

    def block_m_step(self, statistics: Any) -> tuple[Any, Diagnostics]:
        """Return the inner model's next stack, without this wrapper, and its diagnostics."""
        masks = self.masks | dict.fromkeys(self.whole, True)
        return self.model.block_m_step(self.model.restricted_statistics(statistics, masks))
