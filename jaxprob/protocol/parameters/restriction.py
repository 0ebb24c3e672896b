"""`Restriction`, the record of the parameters that a user has fixed by the option `fixed=`.

The verbs that take that option read it by `Restriction.of`, and a `Fit` keeps the result. The
solvers in `fitting/restricted/` apply it, as do the standard errors and the count of parameters.

A field's *path* is its name after those of the wrappers around it, such as `"components.mean"`. A
*mask* flags the fixed entries of a field. A restriction holds no values: the fixed entries keep
those of the model that it is applied to. Methods that walk through nested models pass down a
`prefix`, which is the path of the model in hand with a dot after it.
"""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from jaxprob.numerics.constraints.domains import Derived, Fixed
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.parameters.declared import Declared, Submodel
from jaxprob.protocol.parameters.fields import static
from jaxprob.protocol.parameters.parametric import Masks, Parametric, count_parameters, values_of
from jaxprob.protocol.parameters.pytree import pytree, stack
from jaxprob.runtime.programs import light_program
from jaxprob.runtime.tracing import at_once, is_traced, namespace

# Fixed entries that should be equal may differ by this share of the largest entry of their field.
_TIE_TOLERANCE = 1e-3

_Model = TypeVar("_Model", bound=Parametric)


@pytree
class Restriction:
    """Which entries of a model are fixed. `Fit.fixed` is one, and `fixed=` takes it back.

    Attributes:
        whole: the paths of the fields that are fixed as a whole.
        masks: for each field that is partly fixed, 1 at its fixed entries and 0 elsewhere. They are
            floats, so that they can travel among a model's constants. Each broadcasts to its field.
    """

    whole: tuple[str, ...] = static(default=())
    masks: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, model: Parametric, fixed: Any) -> "Restriction | None":
        """Read the option `fixed=` for a checked `model`. Return `None` if it fixes nothing.

        It raises for a name that the model lacks, a mask that does not fit its field, and fixed
        values that contradict a tie.
        """
        fields = array_fields(model)
        flags: dict[str, Any] = {}
        for name, mask in _pairs(fixed):
            for path in _paths_under(name, fields):
                field, given = fields[path], _as_flags(name, mask)
                shaped = _shaped_mask(path, field, given, is_of_submodel=path != name)
                flags[path] = shaped | flags.get(path, False)
        whole, masks = [], {}
        for path, mask in sorted(flags.items()):
            field = fields[path]
            if isinstance(field.domain, Fixed) or (not is_traced(mask) and not mask.any()):
                continue
            linked = field.domain.linked(path, field.values, mask)
            _require_ties(path, field, linked)
            if not is_traced(mask) and (mask.all() or linked.all()):
                whole.append(path)
            else:
                masks[path] = linked.astype(working_dtype())
        return cls(tuple(whole), masks) if whole or masks else None

    def with_whole(self, paths: Sequence[str]) -> "Restriction":
        """Return a copy in which the fields at these `paths` are wholly fixed too."""
        return Restriction(tuple(sorted({*self.whole, *paths})), self.without(paths).masks)

    def without(self, paths: Sequence[str]) -> "Restriction":
        """Return a copy in which the fields at these `paths` are wholly free."""
        masks = {path: mask for path, mask in self.masks.items() if path not in paths}
        return Restriction(tuple(path for path in self.whole if path not in paths), masks)

    def masks_of(self, model: Parametric, prefix: str = "") -> Masks:
        """Return the masks of the model's own fields by name, with `True` for a whole field."""
        paths = {field.name: prefix + field.name for field in model.declared_fields()}
        return {
            name: path in self.whole or self.masks[path] > 0.5
            for name, path in paths.items()
            if path in self.whole or path in self.masks
        }

    def touches(self, model: Parametric, prefix: str = "") -> bool:
        """Return whether anything is fixed in `model`, or in the models that it holds."""
        return bool(array_fields(model, prefix).keys() & {*self.whole, *self.masks})

    def covers(self, model: Parametric, prefix: str = "") -> bool:
        """Return whether every parameter of `model`, and of the models that it holds, is fixed."""
        fields = array_fields(model, prefix).items()
        return all(path in self.whole or isinstance(field.domain, Fixed) for path, field in fields)

    def restored(self, model: _Model, source: _Model, prefix: str = "") -> _Model:
        """Return `model` with the fixed entries of `source`, to which the other entries give way.

        The result is valid: the free probabilities of a row, say, share what the fixed ones leave.
        Both models may have any leading axes, if the masks have them too.
        """
        others = values_of(source)
        inner = {
            name: self.restored(values, others[name], f"{prefix}{name}.")
            for name, values in inner_models(model).items()
        }
        model = model.with_parameters(inner) if inner else model
        masks = self.masks_of(model, prefix)
        return model.with_fixed_entries(source, masks) if masks else model

    def overwritten(self, model: _Model, source: _Model, prefix: str = "") -> _Model:
        """Return `model` with the fixed entries of `source`, and all the others as they are.

        This suits a model that obeys the restriction already, but for rounding. It makes the fixed
        entries exact, and gives them the derivatives of the source's.
        """
        own, others = values_of(model), values_of(source)
        changes = {
            name: self.overwritten(values, others[name], f"{prefix}{name}.")
            for name, values in inner_models(model).items()
        }
        for name, mask in self.masks_of(model, prefix).items():
            changes[name] = jnp.where(mask, others[name], own[name])
        return model.with_parameters(changes) if changes else model

    def __repr__(self) -> str:
        """List the paths, and say of each that has a mask that it is only partly fixed."""
        return ", ".join([*self.whole, *(f"some of {path}" for path in self.masks)])


def inner_models(model: Parametric) -> dict[str, Any]:
    """Return the models that `model` holds directly, by the names of their fields."""
    fields = model.declared_fields()
    return {field.name: field.values for field in fields if isinstance(field.domain, Submodel)}


def array_fields(model: Parametric, prefix: str = "") -> dict[str, Declared]:
    """Return each field of `model` that holds an array, at any depth, under its path."""
    fields: dict[str, Declared] = {}
    for field in model.declared_fields():
        if isinstance(field.domain, Submodel):
            fields |= array_fields(field.values, f"{prefix}{field.name}.")
        else:
            fields[prefix + field.name] = field
    return fields


def with_arrays(model: _Model, arrays: Mapping[str, Any], prefix: str = "") -> _Model:
    """Return `model` with new `arrays` for the fields at their paths, at any depth."""
    changes = {
        name: with_arrays(values, arrays, f"{prefix}{name}.")
        for name, values in inner_models(model).items()
    }
    changes |= {name: arrays[prefix + name] for name in values_of(model) if prefix + name in arrays}
    return model.with_parameters(changes) if changes else model


def count_free_parameters(model: Parametric, fixed: Restriction | None) -> Any:
    """Return the number of parameters of `model` that are not `fixed`, for criteria such as BIC.

    It is a Python number unless the model or the masks are traced.
    """
    if fixed is None:
        return count_parameters(model)
    lost = at_once(_fixed_count, model, fixed)
    return count_parameters(model) - (lost if is_traced(lost) else int(lost))


@light_program
def _fixed_count(model: Parametric, fixed: Restriction) -> Any:
    """Return how many of the parameters of `model`, which is not stacked, `fixed` takes away."""

    arrays = array_fields(model)

    def of_stack(inner: Parametric, prefix: str) -> Any:
        """Count for one stack of models, whose leading axes have been flattened into one."""
        masks, total = {}, 0
        for name, values, domain, _ in inner.declared_fields():
            path = prefix + name
            if isinstance(domain, Submodel):
                total += of_stack(domain.stack_of(values), f"{path}.")
            elif path in fixed.whole or path in fixed.masks:
                mask = jnp.broadcast_to(fixed.masks.get(path, 1) > 0.5, arrays[path].values.shape)
                masks[name] = mask.reshape(values.shape)
        return total + (inner.fixed_parameter_count(masks) if masks else 0)

    return jnp.asarray(of_stack(stack(model), ""))


def _pairs(fixed: Any) -> list[tuple[str, Any]]:
    """Return the option `fixed=`, in any of its forms, as pairs of a name and a mask."""
    if isinstance(fixed, Restriction):
        return [*_pairs(fixed.whole), *((path, mask > 0.5) for path, mask in fixed.masks.items())]
    if isinstance(fixed, Mapping):
        pairs = list(fixed.items())
    elif isinstance(fixed, list | tuple | set | frozenset):
        pairs = [(name, True) for name in fixed]
    else:
        pairs = [] if fixed is None else [(fixed, True)]
    if not all(isinstance(name, str) for name, _ in pairs):
        raise TypeError(
            "fixed must be a list of names, such as ['components.mean'], or a dict from names to "
            f"masks, not {fixed!r}"
        )
    return pairs


def _paths_under(name: str, fields: dict[str, Declared]) -> list[str]:
    """Return the paths of the fields that `name` means: one field, or all those of an inner model.

    It raises if there is none, and lists the names that there are. A field that follows from the
    others, as a stationary first state does, cannot be fixed by itself.
    """
    known = {path: field for path, field in fields.items() if not isinstance(field.domain, Derived)}
    if name in known:
        return [name]
    if under := [path for path in known if path.startswith(f"{name}.")]:
        return [path for path in under if not isinstance(known[path].domain, Fixed)]
    free = [path for path, field in known.items() if not isinstance(field.domain, Fixed)]
    wrappers = [path[:end] for path in free for end in range(len(path)) if path[end] == "."]
    names = sorted({*free, *wrappers})
    near = [path for path in names if path.endswith(f".{name}")]
    near = near or difflib.get_close_matches(name, names, 1)
    why = "follows from the other parameters" if name in fields else "is no parameter of this model"
    hint = f" Did you mean {near[0]!r}?" if near else ""
    raise ValueError(f"cannot fix {name!r}, which {why}: the names are {names}.{hint}")


def _as_flags(name: str, mask: Any) -> Any:
    """Return the user's `mask` for `name` as an array of booleans: NumPy's, unless it is traced.

    Integers that are all 0 or 1 will do. Other numbers are refused, since they are more likely the
    values that the user wants, or positions.
    """
    flags = namespace(mask).asarray(mask)
    is_binary = flags.dtype.kind in "iu" and (is_traced(flags) or np.isin(flags, (0, 1)).all())
    if flags.dtype != bool and not is_binary:
        raise ValueError(
            f"the mask for {name!r} must hold True for each fixed entry and False for the others, "
            f"and not {flags.dtype} numbers: the fixed values are those in the model"
        )
    return flags.astype(bool)


def _shaped_mask(path: str, field: Declared, mask: Any, is_of_submodel: bool) -> Any:
    """Return `mask` with as many axes as the field at `path` has, or raise if it does not fit.

    A mask with fewer axes stands for the first ones, such as the components, or for the last ones,
    such as the columns. If it could be either, it is refused. The mask of a whole inner model
    always stands for the first ones.
    """
    shape = np.shape(field.values)
    ones = (1,) * (len(shape) - mask.ndim)
    ways = {mask.shape + ones} if is_of_submodel else {mask.shape + ones, ones + mask.shape}
    fits = sorted(
        way
        for way in ways
        if len(way) == len(shape) and all(a in (1, b) for a, b in zip(way, shape, strict=True))
    )
    if len(fits) == 1:
        return mask.reshape(fits[0])
    fault = f"is ambiguous: reshape it to {fits[0]} or {fits[-1]}" if fits else "does not fit"
    raise ValueError(f"{path} has the shape {shape}, so a mask of the shape {mask.shape} {fault}")


def _require_ties(path: str, field: Declared, linked: Any) -> None:
    """Raise if entries under the mask `linked` must be equal, or share a structure, and do not.

    No model of that kind could then keep the fixed values. Traced ones cannot be checked.
    """
    if is_traced((field.values, linked)):
        return
    values = np.asarray(field.values)
    tied = np.asarray(at_once(field.domain.tie, values))
    if tied is values:
        return
    is_off = linked & (abs(tied - values) > _TIE_TOLERANCE * abs(values).max())
    if is_off.any():
        place = ", ".join(map(str, np.argwhere(is_off)[0]))
        raise ValueError(
            f"no model can keep the fixed entries of {path}: its options tie {path}[{place}] to "
            "entries that differ from it; make them agree, or drop the tie"
        )
