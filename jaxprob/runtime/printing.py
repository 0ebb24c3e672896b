"""Short printed forms of models and results, and progress bars."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Self

import jax
import numpy as np

from jaxprob.runtime.tracing import is_readable

_MOST_ENTRIES_SHOWN, _MOST_PARTS_SHOWN = 12, 6


def outline(title: str, entries: Iterable[tuple[str, Any]]) -> str:
    """A title, and under it a line for each named value."""
    lines = [title, *(f"{name}: {_describe(value)}" for name, value in entries)]
    return "\n".join(lines).replace("\n", "\n  ")


def summarise(node: Any) -> str:
    """The `outline` of a dataclass, without the options that are at their defaults."""
    fields = [(field, vars(node)[field.name]) for field in dataclasses.fields(node) if field.repr]
    entries = [
        (field.name, getattr(node, field.name))
        for field, value in fields
        if not (field.metadata.get("static") and value == field.default) and value is not None
    ]
    return outline(type(node).__name__, entries)


def _describe(value: object) -> str:
    if isinstance(value, Mapping):
        shown = list(value.items())[:_MOST_PARTS_SHOWN]
        rest = "" if len(shown) == len(value) else f", of which the first {len(shown)}"
        return outline(f"{len(value)} in all{rest}", shown)
    if isinstance(value, tuple) and len(value) > _MOST_ENTRIES_SHOWN:
        return f"({', '.join(map(repr, value[:3]))}, and {len(value) - 3} more)"
    if not is_readable(value):
        return str(jax.typeof(value)) if isinstance(value, jax.Array) else repr(value)
    array = np.asarray(value)
    if array.size <= _MOST_ENTRIES_SHOWN:
        return _entries(array.tolist())
    low, high = (_entries(end.item()) for end in (array.min(), array.max()))
    return f"shape {array.shape}, from {low} to {high}"


def _entries(nested: Any) -> str:
    if isinstance(nested, list):
        return f"[{', '.join(map(_entries, nested))}]"
    if not isinstance(nested, float):
        return str(nested)
    return f"{nested:.0f}" if 1e4 <= abs(nested) < 1e7 else f"{nested:.4g}"


class _NoBar(contextlib.nullcontext):
    """Importing tqdm would add a twentieth to the time of a small first fit."""

    n = 0

    def __enter__(self) -> Self:
        return self

    def __getattr__(self, name: str) -> Any:
        return lambda *_, **__: None


def progress_bar(is_shown: bool, **options: Any) -> Any:
    """A tqdm bar, on the first process alone."""
    if not is_shown or jax.process_index() > 0:
        return _NoBar()
    from tqdm import tqdm

    return tqdm(**options)


_compilations: ContextVar[Iterator[int] | None] = ContextVar("compilations", default=None)


@contextlib.contextmanager
def showing_compilations(is_shown: bool) -> Iterator[None]:
    """Number the programs that are compiled inside, unless a caller does."""
    token = _compilations.set(_compilations.get() or (itertools.count(1) if is_shown else None))
    try:
        yield
    finally:
        _compilations.reset(token)


def compilation_notice() -> Any:
    """A line that stands while one program compiles."""
    numbers = _compilations.get()
    line = f"compiling program {next(numbers)}" if numbers else ""
    return progress_bar(bool(line), bar_format=line, leave=False)
