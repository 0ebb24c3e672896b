"""EM on more rows than memory holds: each step is a pass over the batches."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxprob.core.archive import FilePath
from jaxprob.core.batches import Chunker, Inspection, read_batches
from jaxprob.core.errors import checked_key
from jaxprob.core.loading import Inputs
from jaxprob.core.loop import Ascent
from jaxprob.core.parameters import checked_origin
from jaxprob.core.protocol import TOL, Family, Mode, Model
from jaxprob.core.pytree import stack, unstack, working_dtype
from jaxprob.core.result import Fit, Statistics, warn_about
from jaxprob.core.rows import Rows
from jaxprob.fitting import options
from jaxprob.fitting.checkpoint import Checkpoint, checksum, fingerprint
from jaxprob.fitting.driver import drive, progress_bar, require_concrete
from jaxprob.fitting.engine import evaluation_of, start_from, update
from jaxprob.fitting.passes import cancellation_limit, gather
from jaxprob.fitting.subsample import Census, Reservoir, Subsample, anchors_of, sample_size
from jaxprob.numerics.blocks import chunk_size


def fit_stream(
    key: Array,
    family: Family | Model,
    batches: Any,
    *,
    restarts: int = 1,
    hard: options.Hard = False,
    max_steps: int = options.MAX_STEPS,
    tol: float = TOL,
    unlabelled_weight: float = 1.0,
    progress: bool = False,
    checkpoint: FilePath | None = None,
) -> Fit:
    """What `fit` gives, from data that is read a batch at a time, once for each step.

    Args:
        key: a random key, for the starts.
        family: an EM family; or a model to go on from, as in `em`.
        batches: a function that returns a fresh iterator of batches, or a list of them. A batch
            is data as `fit` takes it, with any number of rows, or a `Batch` to add weights and
            labels. One array, such as a `numpy.memmap`, or one `Batch` of them also works.

    The other arguments are as in `fit`.

    >>> def batches():
    ...     yield from ([1, 2, 3], [6])
    >>> jp.fit_stream(jax.random.key(0), jp.poisson(), batches).model.rates
    Array([3.], dtype=float32)
    """
    key, origin = checked_key(key), checked_origin(family, restarts)
    settings = options.settings(hard, max_steps, tol, restarts)
    require_concrete(key, origin, settings, unlabelled_weight)
    stream = _Stream(origin, batches, unlabelled_weight, progress)
    begin: Callable[[Any], Ascent]
    if isinstance(origin, Family):
        drawn = stream.subsample(key, origin._components())
        begin = partial(_begin, key, origin, drawn, stream.count, settings.max_steps)
    else:
        stream.inspect(lambda rows: ())
        begin = partial(_begin_at, origin, settings.max_steps)

    def step(ascent: Ascent) -> Ascent:
        found = stream.gather(ascent.model, settings.mode, _must_be_exact(ascent))
        return _advance(ascent, *found, settings.tol)

    saved = None
    if checkpoint is not None:
        identity = fingerprint(key, origin, settings, stream.count, stream.checksum)
        saved = Checkpoint(checkpoint, identity)
    fit = drive(begin(np.int32(0)), begin, step, settings, progress, saved)
    total = fit.log_likelihood
    if settings.mode != Mode():
        total = jax.device_put(stream.gather(fit.model, Mode(), np.True_)[0].log_likelihood)
    warn_about(fit.status, settings.wants_convergence)
    return dataclasses.replace(fit, model=unstack(fit.model), log_likelihood=total)


class _Stream:
    """Passes over the batches. The first finds only their shapes, and the second checks them."""

    def __init__(self, owner: Any, batches: Any, unlabelled_weight: float, progress: bool) -> None:
        if isinstance(batches, Iterator):
            raise TypeError(
                "batches is an iterator, which can be read only once: pass the function that "
                "makes it, or use fit_online"
            )
        self.chunker, self.batches, self.progress = Chunker(owner), batches, progress
        self.count, self.checksum, self.has_gaps = 0, 0, False
        for batch in read_batches(owner, batches):
            self.chunker.learn(batch)
            self.count += len(batch.arrays[0])
        if not self.count:
            raise ValueError("batches gave no rows")
        self.unlabelled_weight = unlabelled_weight
        self.size = min(chunk_size(self.chunker.width), 1 << (self.count - 1).bit_length())

    def _chunks(self) -> Iterator[tuple[Inputs, int]]:
        count, style = 0, {"unit": " rows", "unit_scale": True, "leave": False, "delay": 1}
        with progress_bar(self.progress, total=self.count, **style) as bar:
            for chunk, real in self.chunker.chunks(self.batches, self.size):
                yield chunk, real
                count += real
                bar.update(real)
        if count != self.count:
            raise ValueError(
                f"batches gave {self.count:,} rows in one pass and {count:,} in another: it must "
                "return a fresh iterator over the same rows each time"
            )

    def _rows(self, chunk: Inputs, has_gaps: bool) -> Rows:
        return options.reweigh(chunk.as_rows(has_gaps), self.unlabelled_weight)

    def __iter__(self) -> Iterator[Rows]:
        return (self._rows(chunk, self.has_gaps) for chunk, _ in self._chunks())

    def inspect(self, function: Callable[[Rows], Any]) -> Any:
        """Check every row, and on the same pass add up `function`."""
        inspection = Inspection(self.chunker)

        def terms() -> Iterator[Any]:
            for chunk, count in self._chunks():
                inspection.check(chunk, count)
                rows = self._rows(chunk, True)
                self.checksum += int(checksum(rows))
                yield function(rows), np.count_nonzero(np.asarray(rows.weights))

        total, self.weighty_rows = _precise_sum(terms())
        inspection.conclude(isinstance(self.chunker.owner, Family))
        options.require_labelled_weight(self.weighty_rows > 0)
        self.has_gaps = bool(inspection.has_gaps)
        return total

    def subsample(self, key: Array, components: int) -> Subsample:
        """The sample that `fit` would draw from the same rows."""
        size = sample_size(self.count, components)
        anchors: list[Array] = []

        def count(rows: Rows) -> Census:
            anchors[:] = anchors or _anchors(rows)
            return _census(rows, anchors, components)

        census, kept = self.inspect(count), None
        options.require_components_fit(components, int(self.weighty_rows), "of positive weight ")
        for number, rows in enumerate(self):
            first_row = np.uint32(number * self.size % 2**32)
            found = _reservoir(key, rows, first_row, anchors, census, size)
            kept = jax.block_until_ready(found if kept is None else _merge(kept, found))
        return jax.jit(Reservoir.sample)(kept)

    def gather(self, model: Model, mode: Mode, must_be_exact: Any) -> tuple[Statistics, Any]:
        """The E-step of a stacked model, and whether it is rough."""
        found, rough = _precise_sum(_gather(model, rows, mode, must_be_exact) for rows in self)
        return found, rough > 0


def _precise_sum(terms: Iterable[Any]) -> Any:
    """Added in float64, one term behind, so that the device works while the host reads."""

    def add(total: Any, term: Any) -> Any:
        term = jax.tree.map(lambda array: np.asarray(array, float), term)
        return term if total is None else jax.tree.map(np.add, total, term)

    total = pending = None
    for term in terms:
        total, pending = total if pending is None else add(total, pending), term
    return jax.tree.map(lambda array: np.asarray(array, working_dtype()), add(total, pending))


_anchors = jax.jit(anchors_of)
_census = jax.jit(Census.of, static_argnames="classes")
_reservoir = jax.jit(Reservoir.of, static_argnames="size")
_merge = jax.jit(Reservoir.merge)
_must_be_exact = jax.jit(lambda ascent: ascent.must_be_exact)


@partial(jax.jit, static_argnames=("family", "count", "max_steps"))
def _begin(
    key: Array, family: Family, drawn: Subsample, count: int, max_steps: int, attempt: Array
) -> Ascent:
    return Ascent.begin(start_from(key, family, drawn, count, None, attempt), max_steps)


@partial(jax.jit, static_argnames="max_steps")
def _begin_at(model: Model, max_steps: int, _: Array) -> Ascent:
    return Ascent.begin(stack(model), max_steps)


@partial(jax.jit, static_argnames="mode")
def _gather(model: Model, rows: Rows, mode: Mode, must_be_exact: Array) -> tuple[Statistics, Array]:
    return gather(model._kernel, rows, mode, cancellation_limit(must_be_exact))


@jax.jit
def _advance(ascent: Ascent, found: Statistics, is_rough: Array, tol: Array) -> Ascent:
    return ascent.advance(evaluation_of(ascent.model, found, is_rough), update, tol)
