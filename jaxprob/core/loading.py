"""From what the user passes to checked `Rows`."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxprob.core.protocol import Domain
from jaxprob.core.pytree import is_traced
from jaxprob.core.reading import read_array, read_parts, to_device
from jaxprob.core.rows import Rows
from jaxprob.core.shards import Shards
from jaxprob.core.survey import GAP, is_sound, report, survey, survey_sequences


class Inputs(NamedTuple):
    """The parts of the data, then any weights and labels, each with its name and domain."""

    structure: Any  # of the parts
    names: list[str]
    domains: list[Domain]
    arrays: list[Any]

    @classmethod
    def read(cls, owner: Any, x: Any, weights: Any, labels: Any, name: str = "x") -> "Inputs":
        is_bare = isinstance(owner, Domain)
        domain, classes = (owner, None) if is_bare else (owner._domain(), owner._classes())
        paths, structure = jax.tree_util.tree_flatten_with_path(domain)
        arrays = jax.tree.leaves(read_parts(domain, x, name))
        names = [name + jax.tree_util.keystr(path) for path, _ in paths]
        domains = [leaf for _, leaf in paths]
        if labels is not None and classes is None:
            raise ValueError("labels name the components of a mixture: use mixture(family, k)")
        extras = {
            "weights": (weights, Domain("weight", 1)),
            "labels": (labels, Domain("level", 1, classes or 0)),
        }
        for name, (value, extra_domain) in extras.items():
            if value is not None:
                names.append(name)
                domains.append(extra_domain)
                arrays.append(read_array(value, name))
        return cls(structure, names, domains, arrays)

    def converted(self, convert: Any) -> "Inputs":
        """With each array as `convert(array, domain, name)`, which must leave equal lengths."""
        arrays = list(map(convert, self.arrays, self.domains, self.names))
        for name, array in zip(self.names, arrays, strict=True):
            if len(array) != len(arrays[0]):
                raise ValueError(
                    f"{name} has {len(array)} rows, but {self.names[0]} has {len(arrays[0])}"
                )
        return self._replace(arrays=arrays)

    def surveyed(self, shards: Shards | None = None) -> tuple[list[Any], Any]:
        """The bits of each array's columns, and whether any part has gaps."""
        pairs = list(zip(self.domains, self.arrays, strict=True))
        seen = [_at_once(survey, *pair, shards) for pair in pairs]
        gaps = [_has_gaps(*pairs[i], seen[i], shards) for i in range(self.structure.num_leaves)]
        return seen, functools.reduce(operator.or_, gaps)

    def as_rows(self, has_gaps: Any, is_valid: Any = True, shards: Shards | None = None) -> Rows:
        count = self.structure.num_leaves
        named = dict(zip(self.names[count:], self.arrays[count:], strict=True))
        return Rows(
            values=jax.tree.unflatten(self.structure, self.arrays[:count]),
            weights=named.get("weights"),
            labels=named.get("labels"),
            traced_gaps=has_gaps if is_traced(has_gaps) else None,
            is_valid=is_valid if is_traced(is_valid) else None,
            domains=tuple(self.domains[:count]),
            may_have_gaps=is_traced(has_gaps) or bool(has_gaps),
            shards=shards,
        )


def load_rows(
    owner: Any,
    x: Any,
    weights: Any = None,
    labels: Any = None,
    *,
    for_start: bool = False,
    name: str = "x",
) -> Rows:
    """Read and check data for `owner`: a family, a model or a bare `Domain`."""
    inputs = Inputs.read(owner, x, weights, labels, name)
    shards = Shards.of(inputs.arrays, inputs.names)
    # Data that a jitted function closes over is concrete, and gets the same errors as any other.
    with jax.ensure_compile_time_eval():
        inputs = inputs.converted(to_device)
        if shards is not None:
            inputs = inputs._replace(arrays=list(map(shards.place, inputs.arrays)))
    seen, has_gaps = inputs.surveyed(shards)
    for own, domain, array, columns in zip(*inputs[1:], seen, strict=True):
        if not is_traced(columns):
            report(own, domain, array, columns, for_start)
    is_valid = functools.reduce(operator.and_, map(is_sound, inputs.domains, seen))
    return inputs.as_rows(has_gaps, is_valid, shards)


def _at_once(function: Any, domain: Domain, array: Array, shards: Shards | None) -> Any:
    """Look at a concrete array now, and at a traced one as part of the program."""
    if shards is not None:
        function = functools.partial(_on_every_device, function, shards)
    if is_traced(array):
        return function(domain, array)
    with jax.core.eval_context():
        return np.asarray(function(domain, array))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _on_every_device(function: Any, shards: Shards, domain: Domain, array: Array) -> Array:
    def look(own: Array) -> Array:
        found = lax.all_gather(function(domain, own), shards.axes)
        return lax.reduce(found, np.zeros((), found.dtype), lax.bitwise_or, (0,))

    return shards.run(look, True, False)(lax.stop_gradient(array))


def _has_gaps(domain: Domain, array: Array, columns: Any, shards: Shards | None) -> Any:
    """The padding of a sequence is no gap: it needs no inference."""
    if domain.complete_for:
        return False
    found = (columns & GAP).any()
    if domain.order and (is_traced(found) or found or array.shape[1] < domain.order):
        return _at_once(survey_sequences, domain, array, shards)
    return found
