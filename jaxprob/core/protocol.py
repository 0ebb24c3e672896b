"""What the engine asks of a family, a model and its E-step. Only abstract methods are required.

Unless a method says otherwise, a model here is *stacked*: each array has a leading axis of `k`
components, and a lone model is `k = 1`. A *block* is `(rows, d)` floats with NaN for missing
values, or a dict of blocks for a product. Scores and responsibilities are `(k, rows)`.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.core.blocks import Basis, Block, Sample
from jaxprob.core.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.core.programs import program
from jaxprob.core.pytree import is_traced, stack, unstack
from jaxprob.core.result import Diagnostics
from jaxprob.core.solver import Solver
from jaxprob.core.support import Support
from jaxprob.numerics.bijectors import Free
from jaxprob.numerics.columns import standardize
from jaxprob.numerics.limits import MOST_PARAMETERS, require_size

if TYPE_CHECKING:
    from jaxprob.data.rows import Rows

TOL = 1e-6


class Model(ABC):
    """A distribution over rows: a frozen dataclass of arrays, and a pytree."""

    _has_states: ClassVar[bool] = False  # its classes belong to positions, and not to rows

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if isinstance(value, list | tuple) and not field.metadata.get("static"):
                array = jnp.asarray(value, float) if is_traced(value) else np.asarray(value, float)
                object.__setattr__(self, field.name, array)

    @abstractmethod
    def _support(self) -> Any:
        """A `Support`, or a dict of them. The model need not be stacked."""

    @abstractmethod
    def _e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep: ...

    def _m_step(self, statistics: Any) -> tuple[Self, Diagnostics]:
        """The next model. A component that saw nothing keeps its parameters."""
        raise not_by_em(self)

    def _lone_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """That of a model that is not stacked."""
        return stack(self)._e_step(form, hard)

    def _check(self, batch: tuple[int, ...]) -> None:  # noqa: B027
        """Raise unless the arrays have leading axes `batch` and agree in shape."""

    def _check_values(self) -> None:  # noqa: B027
        """Raise unless the arrays, here NumPy ones with any leading axes, are valid parameters."""

    def _classes(self) -> int | None:
        """How many classes a label can name. The model need not be stacked."""
        return None

    def _covariates(self) -> Support | None:
        """Those that it takes; its blocks are then `Given`. The model need not be stacked."""
        return None

    def _in_basis(self, basis: Basis, undo: bool) -> Self:
        """With its own coefficients, not an inner model's, in that basis. Any leading axes."""
        return self

    def _at(self, covariates: Array) -> "Model":
        """Likewise: the model without covariates that it is at one row `(p,)` of them."""
        return self

    def _safeguarded(self, previous: Self, radius: Array) -> tuple[Self, Array | float]:
        """Likewise: with Newton's step from `previous` cut to a sure gain; and its reach."""
        return self, 0.0

    def _padded(self) -> Self:
        """The same distribution, with any rows that it holds padded as data is. Not stacked."""
        return self

    def _normalized(self) -> Self:
        """With its own probabilities, which may be typed to a few decimals, summing to 1."""
        return self

    def _given_start(self) -> Self:
        """The model to condition on data by, if that differs: see `MarkovChain`."""
        return self

    def _anchored(self, reference: Self) -> "Model":
        """The same model, made to settle any free choice as `reference` does: see `rotate`."""
        return self

    def _plain(self) -> "Model":
        """Undo either of those."""
        return self

    def _log_prior(self) -> Array | float:
        """What smoothing adds to the objective."""
        return 0.0

    def _positions(self, statistics: Any) -> Array | None:
        """The weight of the positions behind `statistics`, if that measures the data's size."""
        return None

    def _parameter_count(self) -> float:
        """Free parameters of all components together."""
        return sum(leaf.size for leaf in jax.tree.leaves(self))

    def _recentred(self, statistics: Any, previous: Self) -> Any:
        """The `statistics` that moved `previous` to this model, as if taken under this one."""
        return statistics

    def _standardized(self, change: Self) -> Self:
        """A `change` to the arrays, in the standard errors of one row with nothing hidden.

        Acceleration measures steps by it. A rough one serves, if it is linear in `change`.
        """
        return change

    def _moved(self, change: Self) -> Self:
        """With as much of `change` added to the arrays as their constraints allow."""
        return jax.tree.map(jnp.add, self, change)

    def _constrain(self, free: Free) -> Self:
        """The valid model that free parameters map to; zeros give this one. Any leading axes."""
        raise ValueError(f"a {type(self).__name__} has no bijector to free parameters")

    def _aligned(self, reference: Self, sample: Sample | None) -> Self:
        """The same distribution, with what is arbitrary in it made to match `reference`.

        Neither is stacked, nor are the sample's weights. Without one, components keep their order.
        """
        return self

    def _marginal(self, columns: Any) -> "Model":
        """The model of `columns`: a tuple of indices, or a dict of them for a product."""
        raise ValueError(f"a {type(self).__name__} has no model of some of its columns")

    def _condition(self, given: Any, values: Block, rest: Any) -> "Model":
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

    def _encode(self, block: Array, missing: bool) -> Array:
        """The factors or sources `(k, rows, rank)` of a block."""
        raise _no_factors(self)

    def _decoder(self) -> tuple[Array, Array]:
        """The mean and the matrix `(rank, d)` that turn factors into rows. Need not be stacked."""
        raise _no_factors(self)


M = TypeVar("M", bound=Model)


def map_models(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to each model in `tree`, innermost first, and to its likes in `others`."""

    def visit(node: Any, *likes: Any) -> Any:
        return map_models(function, node, *likes) if isinstance(node, Model) else node

    def is_inner_model(node: Any) -> bool:
        return isinstance(node, Model) and all(node is not own for own in (tree, *others))

    inner = jax.tree.map(visit, tree, *others, is_leaf=is_inner_model)
    return function(inner, *others) if isinstance(tree, Model) else inner


class Family(ABC, Generic[M]):
    """What to fit. Hashable, and holds no arrays."""

    _is_em: ClassVar[bool] = True
    _has_states: ClassVar[bool] = False

    @abstractmethod
    def _support(self) -> Any:
        """A `Support`, or a dict of them."""

    def _start(self, key: Array, sample: Sample) -> M:
        """A stacked model that EM can move away from in any direction.

        Every restart gets the same `key`: fold `sample.restart` into it.
        """
        raise not_by_em(self)

    def _lone_start(self, key: Array, sample: Sample) -> M:
        """`_start` for one group of rows, compiled and not stacked."""
        return compiled_start(self._start, key, sample)

    def _solver(self, key: Array, rows: "Rows") -> Solver | None:
        """A solver for complete rows, if there is a better one than EM's passes."""
        return None

    # Centred features `(rows, f)` of a block with weights, for k-means++ to cluster. As one
    # function for many families, it lets them share the program that does so.
    _embed: ClassVar[Callable[..., Array]] = staticmethod(standardize)

    def _classes(self) -> int | None:
        """How many classes a label can name."""
        return None

    def _covariates(self) -> Support | None:
        """Those that it takes."""
        return None

    def _components(self) -> int:
        """The fewest rows that a start needs."""
        return 1

    def _tolerance(self) -> float:
        """The default of `tol`."""
        return TOL

    def _lists_rows(self, block: Block, count: int) -> Any:
        """For each part of `block`, whether the model of `count` such rows holds them all."""
        return False


@program
def compiled_start(start: Callable[..., M], *args: Any) -> M:
    """The one model of the stack `start(*args)`. One that is too large is refused unmade."""
    model = start(*args)
    size = sum(leaf.size for leaf in jax.tree.leaves(model))
    advice = "use fewer components or columns, a diagonal covariance or a factor model"
    require_size("the model", size, MOST_PARAMETERS, advice)
    return unstack(model)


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
