"""Short printed forms of models and results, and progress bars.

`summarise` is the `repr` of every model, and `outline` that of a `Fit`. The bars, and the notices
of compilation, show only if a verb was asked for its progress. Otherwise a `_NoBar` stands in for
tqdm's bar, so that callers need not ask.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Self

import jax
import numpy as np

from jaxprob.runtime.tracing import is_readable

# An array or a tuple with more entries than this is abridged.
_MOST_ENTRIES_SHOWN = 12
# A mapping, such as the parts of a product, shows only this many of its items.
_MOST_PARTS_SHOWN = 6


def outline(title: str, entries: Iterable[tuple[str, Any]]) -> str:
    """Return the `title`, with an indented line under it for each name and value in `entries`.

    Each value is abridged by `_describe`, and the lines of a nested outline are indented further.
    """
    lines = [title, *(f"{name}: {_describe(value)}" for name, value in entries)]
    return "\n".join(lines).replace("\n", "\n  ")


def summarise(node: Any) -> str:
    """Return the `repr` of the model `node`: its class, with an indented line for each field.

    A model is a dataclass. Fields that are `None`, and static options at their defaults, are left
    out.
    """
    # The stored value decides whether a field is shown, and the attribute is what is printed.
    fields = [(field, vars(node)[field.name]) for field in dataclasses.fields(node) if field.repr]
    entries = [
        (field.name, getattr(node, field.name))
        for field, value in fields
        if not (field.metadata.get("static") and value == field.default) and value is not None
    ]
    return outline(type(node).__name__, entries)


def _describe(value: object) -> str:
    """Return a short text for the value of one field, as `outline` prints it.

    A small array is written in full, and a large one as its shape and range. One that is traced or
    split over hosts, and so is not `is_readable`, is written as its type. A mapping shows its first
    few items, and a long tuple its first three.
    """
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
    """Format a number, or nested lists of them, with about four digits to each float.

    `_describe` prints a small array in this way, and the ends of the range of a large one.
    """
    if isinstance(nested, list):
        return f"[{', '.join(map(_entries, nested))}]"
    if not isinstance(nested, float):
        return str(nested)
    return f"{nested:.0f}" if 1e4 <= abs(nested) < 1e7 else f"{nested:.4g}"


class _NoBar(contextlib.nullcontext):
    """A progress bar that shows nothing, and accepts any of tqdm's calls.

    Importing tqdm for a disabled bar would add a twentieth to the time of a small first fit.
    """

    n = 0  # tqdm's count of the steps so far

    def __enter__(self) -> Self:
        """Give the bar itself to a `with` statement, as tqdm does."""
        return self

    def __getattr__(self, name: str) -> Any:
        """Answer any of tqdm's methods, such as `update`, with a function that does nothing."""
        return lambda *_, **__: None


def progress_bar(is_shown: bool, **options: Any) -> Any:
    """Return a tqdm bar with these `options` if it `is_shown`, and else one that does nothing.

    In a run on several hosts, only the first process shows it.
    """
    if not is_shown or jax.process_index() > 0:
        return _NoBar()
    from tqdm import tqdm

    return tqdm(**options)


# The counter that numbers the notices of compilation, or `None` while they are not shown.
_compilations: ContextVar[Iterator[int] | None] = ContextVar("compilations", default=None)


@contextlib.contextmanager
def showing_compilations(is_shown: bool) -> Iterator[None]:
    """Inside this context, show a numbered notice for each compilation if `is_shown`.

    If an outer context already shows them, they go on with its numbers.
    """
    token = _compilations.set(_compilations.get() or (itertools.count(1) if is_shown else None))
    try:
        yield
    finally:
        _compilations.reset(token)


def compilation_notice() -> Any:
    """Return a context that shows a line while one program compiles, if notices are being shown.

    `executables.py` compiles inside it. `_compilations` holds the counter that numbers the notices,
    or `None` unless a verb was asked for its progress.
    """
    numbers = _compilations.get()
    line = f"compiling program {next(numbers)}" if numbers else ""
    return progress_bar(bool(line), bar_format=line, leave=False)
