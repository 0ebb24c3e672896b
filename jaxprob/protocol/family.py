"""What the engine asks of a family: the data that it takes, and a model to start from.

A family defines the public `start`, for one component, or for speed `block_start`, for a stack of them.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Generic

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.numerics.algebra.sparse import is_sparse
from jaxprob.numerics.columns import standardize
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.lags import sequence_features
from jaxprob.numerics.limits import MOST_PARAMETERS, require_size
from jaxprob.numerics.profiles import profile_features
from jaxprob.protocol.blocks import Block, Sample, Values
from jaxprob.protocol.model import M, Model, map_models, not_by_em, require_linear_in_covariates
from jaxprob.protocol.parameters.pytree import unstack
from jaxprob.protocol.row_e_step import without_blank_rows
from jaxprob.protocol.support import Support
from jaxprob.runtime.errors import NotDefined
from jaxprob.runtime.numeric_options import HasOptions
from jaxprob.runtime.programs import program

TOL = 1e-6
# A group starts with this share of all the rows, so that a few distinct rows do not collapse it.
_START_SMOOTHING = 0.02
# An empty group is smoothed as if it had this share, so that it has rows to start from.
_LEAST_SHARE = 1e-3


def _usual_features(block: Block, weights: Array) -> Array:
    """Return features for k-means: standardised columns, or summaries of sequences or documents."""
    if is_sparse(block.values):
        return profile_features(block.values, weights)
    if block.values.ndim > 2:
        return sequence_features(block.values, weights)
    return standardize(block.values, weights)


class Family(HasOptions, Generic[M]):
    """The base of every family, which says what to fit. It is hashable, and holds no data.

    For one of your own, make a frozen dataclass, set `model_class`, and define `start`.

    Attributes:
        model_class: on your class, that of its models.

    >>> jp.poisson().start(jax.random.key(0), jnp.array([[2.0], [4.0]]), jnp.ones(2)).rates
    Array([3.], dtype=float32)
    """

    model_class: ClassVar[type[Model]]
    is_fitted_by_em: ClassVar[bool] = True
    has_hidden_states: ClassVar[bool] = False

    def start(self, key: Array, x: Array, weights: Array) -> M:
        """A first model of the rows `x` `(n, d)`, with `weights` `(n,)` of which some are zero.

        A mixture calls it for each group of rows that it finds. It is traced by JAX.
        """
        sample = Sample(Block(x), weights[None], np.int32(0), len(weights))
        return unstack(self.block_start(key, sample))

    def data_support(self) -> Any:
        """A `Support`, or a dict of them."""
        if not hasattr(self, "model_class"):
            raise TypeError(f"{type(self).__name__} must name its models' class, as model_class")
        return self.model_class.support_of_rows()

    def block_start(self, key: Array, sample: Sample) -> M:
        """A stacked model that EM can move away from in any direction.

        Every restart gets the same `key`: fold `sample.restart` into it.
        """
        if not self.is_fitted_by_em:
            raise not_by_em(self)
        if type(self).start is Family.start:
            raise NotDefined(f"fitting needs the method `start`, which {self} does not define")
        x, is_present = without_blank_rows(sample.values, self.data_support())
        weights = sample.weights * is_present[None]
        overall = weights.sum(0, keepdims=True)
        shares = jnp.maximum(ratio(weights.sum(1, keepdims=True), overall.sum()), _LEAST_SHARE)
        weights += _START_SMOOTHING * (len(weights) > 1) * shares * overall
        keys = jax.random.split(jax.random.fold_in(key, sample.restart), len(weights))
        # It may hold a loop that has no reverse mode.
        models = jax.vmap(self.start, (0, None, 0))(keys, *jax.lax.stop_gradient((x, weights)))
        models = jax.tree.map(lambda array: array.astype(x.dtype), models)
        models.check_shapes((len(weights),))
        if models.data_support().shape.width != x.shape[1]:
            raise ValueError(
                f"x has {x.shape[1]} column(s), and {self} starts a model of "
                f"{models.data_support().shape.width}: name the axis of columns 'd' in its parameters"
            )
        return models

    def lone_start(self, key: Array, sample: Sample) -> M:
        """`block_start` for one group of rows, compiled and not stacked."""
        return compiled_start(self.block_start, key, sample)

    # Centred features `(rows, f)` of a block with weights, for k-means++ to cluster. As one
    # function for many families, it lets them share the program that does so.
    start_features: ClassVar[Callable[..., Array]] = staticmethod(_usual_features)

    def class_count(self) -> int | None:
        """How many classes a label can name."""
        return None

    def covariate_support(self) -> Support | None:
        """Those that it takes."""
        return None

    def component_count(self) -> int:
        """How many components its models have in all. A start needs a row for each."""
        return 1

    def needs_column_ranges(self) -> bool:
        """Whether its start takes `Sample.ranges`."""
        return False

    def default_tolerance(self) -> float | None:
        """The default of `tol`, if it is not that of EM."""
        return None

    def keeps_all_rows(self, values: Values, count: int) -> Any:
        """For each part of `values`, whether the model of `count` such rows holds them all."""
        return False


@program
def compiled_start(start: Callable[..., M], *args: Any) -> M:
    """The one model of the stack `start(*args)`. One that is too large is refused unmade."""
    model = start(*args)
    size = sum(leaf.size for leaf in jax.tree.leaves(model))
    advice = "use fewer components or columns, a diagonal covariance or a factor model"
    require_size("the model", size, MOST_PARAMETERS, advice)
    map_models(require_linear_in_covariates, model)
    return unstack(model)
