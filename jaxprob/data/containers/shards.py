"""Rows that the user has spread over several devices, each of which holds one *shard*.

`data/reading/storing.py` finds from the user's arrays how they are split, and keeps that in
`Rows.shards`. `data/containers/row_programs.py` then runs each program on every shard.

`Shards` holds JAX's `mesh` of devices, and the names of the mesh's `axes` that the rows are split
along.
"""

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
    """Return the sharding of the first array that the user has put on one device, or `None`.

    The loaded data goes to that device, and not to the default one.
    """
    concrete = (array for array in arrays if isinstance(array, Array) and not is_traced(array))
    placed = (array for array in concrete if array.committed and len(array.devices()) == 1)
    return next((array.sharding for array in placed), None)


@dataclasses.dataclass(frozen=True)
class Shards:
    """The axes of a mesh that the rows are split along."""

    mesh: Any  # a `Mesh`, or for traced rows an `AbstractMesh`
    axes: tuple[str, ...]  # the names of those axes

    @classmethod
    def of(cls, arrays: Sequence[Any], names: Sequence[str]) -> "Shards | None":
        """Return how the first of `arrays` that is split among devices is split, or `None`.

        Raise, using its name in `names`, if an array is split along any axis but its rows. A traced
        array shows its split only along the mesh's explicit axes.
        """
        found = []
        for array, name in zip(arrays, names, strict=True):
            holder = jax.typeof(array) if is_traced(array) else array
            # NumPy's arrays, packed sequences and sparse matrices have no sharding.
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
        """The number of shards."""
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def place(self, array: Any) -> Array:
        """Return `array` with its rows split in this way.

        Loading uses this so that all the arrays of the data are split alike. Under a trace JAX
        takes such a request only for the mesh's explicit axes. Along others the array comes back as
        it is, and the compiler decides.
        """
        sharding = NamedSharding(self.mesh, self.spec(is_split=True))
        if is_traced(array) or not isinstance(self.mesh, jax.sharding.Mesh):
            is_explicit = set(self.axes) <= set(self.mesh.explicit_axes)
            return jax.sharding.reshard(array, sharding) if is_explicit else array
        return jax.device_put(array, sharding)

    def spec(self, is_split: bool) -> PartitionSpec:
        """Return the spec of an array whose rows are split, or that each device has whole.

        `is_split` chooses the first. `place` and `run` tell JAX with this how an array lies.
        """
        return PartitionSpec(self.axes) if is_split else PartitionSpec()

    def run(self, function: Callable[..., Any], takes_rows: Any, gives_rows: Any) -> Any:
        """Return a function that runs `function` on each device.

        `takes_rows` has a flag for each argument, or one for all, which is true if the argument is
        split by rows and false if each device gets it whole. `gives_rows` says that of the result.
        """
        in_specs, out_specs = (jax.tree.map(self.spec, flags) for flags in (takes_rows, gives_rows))
        # Each device repeats the small work on the model, so JAX need not track which values vary
        # between devices.
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def add_up(self, tree: Any) -> Any:
        """Return the total of `tree` over the devices, in one exchange. Call it within `run`."""
        flat, unravel = ravel_pytree(tree)
        return unravel(lax.psum(flat, self.axes))
