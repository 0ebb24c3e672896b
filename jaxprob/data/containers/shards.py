"""Rows that are spread over devices."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.sharding import NamedSharding, PartitionSpec

from jaxprob.runtime.tracing import is_traced


def chosen_device(arrays: Sequence[Any]) -> Any:
    """Return the sharding of the first array that its owner has put on one device, or `None`."""
    concrete = (array for array in arrays if isinstance(array, Array) and not is_traced(array))
    placed = (array for array in concrete if array.committed and len(array.devices()) == 1)
    return next((array.sharding for array in placed), None)


@dataclasses.dataclass(frozen=True)
class Shards:
    """The axes of a mesh that the rows are split along."""

    mesh: Any
    axes: tuple[str, ...]

    @classmethod
    def of(cls, arrays: Sequence[Any], names: Sequence[str]) -> "Shards | None":
        """The layout of the first of `arrays` that is split. A tracer shows only explicit axes."""
        found = []
        for array, name in zip(arrays, names, strict=True):
            holder = jax.typeof(array) if is_traced(array) else array
            sharding = getattr(holder, "sharding", None)
            if not isinstance(sharding, NamedSharding) or sharding.mesh.size <= 1:
                continue
            first, *others = tuple(sharding.spec) or (None,)
            if any(others):
                raise ValueError(
                    f"{name} is sharded as {sharding.spec}, but only its rows may be split: "
                    "shard it along its first axis alone"
                )
            if first:
                found.append(cls(sharding.mesh, first if isinstance(first, tuple) else (first,)))
        return found[0] if found else None

    @property
    def count(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def place(self, array: Any) -> Array:
        """`array` with its rows split as the others are."""
        sharding = NamedSharding(self.mesh, self.spec(True))
        if is_traced(array) or not isinstance(self.mesh, jax.sharding.Mesh):
            is_explicit = set(self.axes) <= set(self.mesh.explicit_axes)
            return jax.sharding.reshard(array, sharding) if is_explicit else array
        return jax.device_put(array, sharding)

    def spec(self, is_split: bool) -> PartitionSpec:
        return PartitionSpec(self.axes) if is_split else PartitionSpec()

    def run(self, function: Callable[..., Any], takes_rows: Any, gives_rows: Any) -> Any:
        """`function` on each device. The flags say which arguments and results are split."""
        in_specs, out_specs = (jax.tree.map(self.spec, flags) for flags in (takes_rows, gives_rows))
        # Each device repeats the small work on the model, so it needs no record of what varies.
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def add_up(self, tree: Any) -> Any:
        """Within `run`, the total over the devices, in one exchange."""
        flat, unravel = ravel_pytree(tree)
        return unravel(lax.psum(flat, self.axes))
