"""What the engine asks of a family, a model and its kernel.

Unless a method says otherwise, a model here is *stacked*: each array has a leading axis of `k`
components, and a lone model is `k = 1`. A *block* is `(rows, d)` floats with NaN in the gaps, or
a dict of blocks for a product. Scores and responsibilities are `(k, rows)`.
"""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.core.pytree import is_traced, pytree
from jaxprob.numerics.blocks import block_size
from jaxprob.numerics.charts import Free

TOL = 1e-6


@dataclasses.dataclass(frozen=True)
class Domain:
    """The values that an array of data may hold. A family leaves the width open."""

    kind: Literal["real", "count", "level", "weight"]
    width: int | None = None
    levels: int | tuple[int, ...] = 0
    order: int = 0  # of a chain: then a row is a sequence, and `width` is the longest allowed
    depth: int | None = None  # the measurements at each position of a sequence
    complete_for: str = ""  # the method that cannot take gaps, if any: then -1 is a number

    @classmethod
    def of_levels(cls, levels: int | tuple[int, ...]) -> "Domain":
        return cls("level", len(levels) if isinstance(levels, tuple) else None, levels)


class Mode(NamedTuple):
    """Which kernel to build."""

    gaps: bool = False  # blocks may hold NaN
    shortcut: bool = False  # a faster form that cancels is allowed
    hard_components: bool = False  # maximise over the component instead of summing
    hard_gaps: bool = False  # maximise over the gaps instead of integrating
    length: int | None = None  # of the sequences to draw


@pytree
class Health:
    """How many variances sit on the floor, and how many components are empty."""

    floored: Array | int = 0
    empty: Array | int = 0

    def __add__(self, other: "Health") -> "Health":
        return Health(self.floored + other.floored, self.empty + other.empty)


class Sample(NamedTuple):
    """The rows that a start is made from."""

    block: Any
    weights: Array  # (k, rows): each component's share of each row
    labels: Array | None
    attempt: Array  # which restart this is
    size: int  # how many rows it stands for
    source: Any  # all of those, at no cost unless used; `None` for a stream or for shards


class Kernel(ABC):
    """A stacked model, made ready to work on blocks."""

    row_cost: int
    """About how many working values a row takes."""

    entry_cost: int = 0
    """And how many more for each entry, when the model does not fix the width."""

    cancellation: Array | None = None
    """For a shortcut, the factor by which it magnifies rounding."""

    def block_rows(self, width: int) -> int:
        """How many rows of `width` entries to take at once."""
        return block_size(self.row_cost + self.entry_cost * width)

    @abstractmethod
    def infer(self, block: Any) -> tuple[Array, Any]:
        """Log-densities of the observed entries, and the posterior over what is hidden."""

    def statistics(self, hidden: Any, responsibilities: Array) -> Any:
        """Weighted sums, which add over blocks. A model that EM does not fit has none."""
        return ()

    def finish(self, sums: Any) -> Any:
        """Bring the total into the form that every kernel of the model shares."""
        return sums

    def draw(self, key: Array, component: Array) -> Any:
        """A block with one row from each entry of `component`."""
        raise NotImplementedError

    def fill(self, hidden: Any, responsibilities: Array) -> Any:
        """A block whose gaps hold the best guess. Needs `Mode.gaps`."""
        raise NotImplementedError

    def fill_at_random(self, key: Array, hidden: Any, component: Array) -> Any:
        """A block whose gaps hold a joint draw from each row's `component`. Needs `Mode.gaps`."""
        raise NotImplementedError

    def classify(self, block: Any, labels: Array | None) -> tuple[Array, Any, Array]:
        """`infer` given partial labels, and the posterior over classes. Needs `Model._classes`."""
        raise NotImplementedError


class Model(ABC):
    """A distribution over rows: a frozen dataclass of arrays, and a pytree."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if isinstance(value, list | tuple) and not field.metadata.get("static"):
                array = jnp.asarray(value, float) if is_traced(value) else np.asarray(value, float)
                object.__setattr__(self, field.name, array)

    @abstractmethod
    def _check(self, batch: tuple[int, ...]) -> None:
        """Raise unless the arrays have leading axes `batch` and agree in shape."""

    @abstractmethod
    def _check_values(self) -> None:
        """Raise unless the arrays, here NumPy ones with any leading axes, are valid parameters."""

    @abstractmethod
    def _domain(self) -> Any:
        """A `Domain`, or a dict of them. The model need not be stacked."""

    def _classes(self) -> int | None:
        """How many classes a label can name. The model need not be stacked."""
        return None

    @abstractmethod
    def _kernel(self, mode: Mode) -> Kernel: ...

    def _update(self, sums: Any) -> tuple[Self, Health]:
        """The M-step. A component that saw nothing keeps its parameters."""
        raise not_by_em(self)

    def _recentred(self, sums: Any, previous: Self) -> Any:
        """The `sums` that moved `previous` to this model, as if taken under this one."""
        return sums

    @abstractmethod
    def _moved(self, free: Free) -> Self:
        """A valid model, moved from this one by free parameters. It has any leading axes."""

    def _aligned(self, reference: Self, sample: Sample | None) -> Self:
        """The same distribution, with what is arbitrary in it made to match `reference`.

        Neither is stacked, nor are the sample's weights. Without one, components keep their order.
        """
        return self

    def _log_prior(self) -> Array | float:
        """What smoothing adds to the objective."""
        return 0.0

    @abstractmethod
    def _parameter_count(self) -> float:
        """Free parameters of all components together."""

    @abstractmethod
    def _marginal(self, columns: Any) -> "Model":
        """The model of `columns`: a tuple of indices, or a dict of them for a product."""

    def _condition(self, given: Any, values: Any, rest: Any) -> "Model":
        """The model of the columns `rest`, when those `given` hold the one-row block `values`.

        This default is for independent columns.
        """
        return self._marginal(rest)

    def _mean(self) -> Array:
        """`(k, d)`, with the parts of a product side by side in order of name."""
        raise ValueError("the moments of a chain depend on the position: use markov.marginals")

    def _covariance(self) -> Array:
        """`(k, d, d)`, laid out as `_mean` is."""
        return self._mean()

    def _encode(self, block: Array, gaps: bool) -> Array:
        """The factors or sources `(k, rows, rank)` of a block."""
        raise _no_factors(self)

    def _decoder(self) -> tuple[Array, Array]:
        """The mean and the matrix `(rank, d)` that turn factors into rows. Need not be stacked."""
        raise _no_factors(self)


def _no_factors(model: Model) -> ValueError:
    return ValueError(
        f"a {type(model).__name__} has no factors or sources: fit ppca, factor_analyzer or ica"
    )


def not_by_em(owner: object) -> ValueError:
    """The error for a verb or a wrapper that works through EM."""
    return ValueError(
        f"{type(owner).__name__} is not fitted by EM, so it takes no part in mixtures, products, "
        "streams, init, em or m_step: pass its family alone to fit"
    )


class Family(ABC):
    """What to fit. Hashable, and holds no arrays."""

    _is_em: ClassVar[bool] = True
    _keeps_rows: ClassVar[bool] = False  # the model is the data itself

    @abstractmethod
    def _domain(self) -> Any:
        """A `Domain`, or a dict of them."""

    def _classes(self) -> int | None:
        """How many classes a label can name."""
        return None

    def _components(self) -> int:
        """The fewest rows that a start needs."""
        return 1

    def _tolerance(self) -> float:
        """The default of `tol`."""
        return TOL

    def _route(self, key: Array, rows: Any, max_steps: int) -> Any:
        """For complete `Rows`, a way that is not EM's passes: a `Fit`, a `Solver`, or `None`."""
        return None

    def _present(self, fit: Any) -> Any:
        """Last touches to a `Fit`, outside the compiled program."""
        return fit

    def _embed(self, block: Any, weights: Array) -> Array:
        """Centred features `(rows, f)` whose distances do not depend on the columns' units."""
        raise not_by_em(self)

    def _start(self, key: Array, sample: Sample) -> Model:
        """A stacked model that EM can move away from in any direction.

        Every restart gets the same `key`: fold `sample.attempt` into it.
        """
        raise not_by_em(self)
