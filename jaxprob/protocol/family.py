"""`Family`, which says what to fit: the data that it takes, and a model to start from.

A family has the two levels that `model.py` describes. At the row level it defines `start`, which
makes one component. At the block level it defines `block_start`, which makes a *stack*: a model
whose arrays have a first axis of `k` components. Each default is derived from the other level.
`fitting/starts.py` asks for the starts, and a wrapper such as `mixture` asks its inner family.

A start is made from a `Sample`: some rows of the data, with `weights` `(k, rows)` that give each
component its *group* of them. A *restart* is one of the several starts that a fit may try. A
`Support` describes the data that a family takes. A `product` is the family of data in named parts.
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
"""The default of `tol`: a fit stops when a step gains less than this for each unit of weight."""

# A group of a start borrows this share of its own weight from all the rows, so that it does not
# collapse if it has only a few distinct ones.
_START_SMOOTHING = 0.02
# An empty group is smoothed as if it had this share, so that it has rows to start from.
_LEAST_SHARE = 1e-3


def _usual_features(block: Block, weights: Array) -> Array:
    """Return the features `(rows, f)` by which k-means groups a block's rows for a start.

    They are the standardised columns of a table, or summaries of sequences or of sparse documents.
    `weights` is `(rows,)`. This is the default of `Family.start_features`.
    """
    if is_sparse(block.values):
        return profile_features(block.values, weights)
    if block.values.ndim > 2:
        return sequence_features(block.values, weights)
    return standardize(block.values, weights)


class Family(HasOptions, Generic[M]):
    """The base of every family, which says what to fit. It is hashable, and holds no data.

    For one of your own, make a frozen dataclass. At the row level, set `model_class` and define
    `start`. At the block level, define `data_support` and `block_start`.

    Attributes:
        model_class: on your class, that of its models.
        is_fitted_by_em: `False` for a family that has only a solver of its own, such as `ica`. It
            then takes no part in mixtures, products or streams.
        has_hidden_states: whether the classes of its models belong to the positions of a sequence,
            as an HMM's states do, and not to whole rows.
        start_features: a function from a `Block` and its weights `(rows,)` to centred features
            `(rows, features)`. A mixture or an HMM runs k-means on them, to find the groups that
            its components start from. Override it if standardised columns would not show them.

    >>> jp.poisson().start(jax.random.key(0), jnp.array([[2.0], [4.0]]), jnp.ones(2)).rates
    Array([3.], dtype=float32)
    """

    model_class: ClassVar[type[Model]]
    is_fitted_by_em: ClassVar[bool] = True
    has_hidden_states: ClassVar[bool] = False

    def start(self, key: Array, x: Array, weights: Array) -> M:
        """Return a first model of some weighted rows. It is one component, and is not stacked.

        The default `block_start` maps this over the groups of rows that a mixture finds, so it is
        traced by JAX. A family at the row level must override it. A family at the block level
        should not, and gets it from its own `block_start`.

        Args:
            key: a JAX random key, which differs between groups and between restarts.
            x: `(n, d)`, the rows.
            weights: `(n,)`, of which some are zero.
        """
        sample = Sample(Block(x), weights[None], restart=np.int32(0), size=len(weights))
        return unstack(self.block_start(key, sample))

    def data_support(self) -> Any:
        """Return the `Support` of the data that it takes, or for a product a dict of them.

        Sizes that the data will decide are left as `None`. The code in `data/` reads and checks the
        user's arrays by it. The default is the table that the attributes of `model_class` describe.
        A family of any other data must override it.
        """
        if not hasattr(self, "model_class"):
            raise TypeError(f"{type(self).__name__} must name its models' class, as model_class")
        return self.model_class.support_of_rows()

    def block_start(self, key: Array, sample: Sample) -> M:
        """Return a stack of `k` first models, which EM can move away from in any direction.

        `lone_start` calls this with `k = 1`, and a wrapper with a row of weights for each of its
        components. A family at the block level must override it. The default maps `start` over the
        groups, after lending each a little weight from all the rows.

        Args:
            key: a JAX random key. Every restart gets the same one, so fold `sample.restart` into
                it.
            sample: the rows, with `sample.weights` `(k, rows)`. A component may get no weight.
        """
        if not self.is_fitted_by_em:
            raise not_by_em(self)
        if type(self).start is Family.start:
            raise NotDefined(f"fitting needs the method `start`, which {self} does not define")
        # A wholly missing row gets a finite stand-in and no weight.
        x, is_present = without_blank_rows(sample.values, self.data_support())
        weights = sample.weights * is_present[None]
        # Each of several groups borrows from all the rows, in proportion to its share of the
        # weight, so that it does not collapse if it has only a few distinct ones.
        overall = weights.sum(0, keepdims=True)
        shares = jnp.maximum(ratio(weights.sum(1, keepdims=True), overall.sum()), _LEAST_SHARE)
        weights += _START_SMOOTHING * (len(weights) > 1) * shares * overall
        keys = jax.random.split(jax.random.fold_in(key, sample.restart), len(weights))
        # The gradient stops here, since `start` may hold a loop that has no reverse mode.
        models = jax.vmap(self.start, (0, None, 0))(keys, *jax.lax.stop_gradient((x, weights)))
        models = jax.tree.map(lambda array: array.astype(x.dtype), models)
        models.check_shapes((len(weights),))
        if models.data_support().shape.width != x.shape[1]:
            raise ValueError(
                f"x has {x.shape[1]} column(s), and {self} starts a model of "
                f"{models.data_support().shape.width}: name the axis of columns 'd' in its "
                "parameters"
            )
        return models

    def lone_start(self, key: Array, sample: Sample) -> M:
        """Return the first model of one restart. It is made by a compiled program, and not stacked.

        `fitting/starts.py` calls this for the outermost family. Mixtures and HMMs override it, to
        group the rows outside that program. Other families should not.

        Args:
            key: a JAX random key, which is the same for every restart.
            sample: the rows, with `sample.weights` `(1, rows)` and the number of the restart.
        """
        return compiled_start(self.block_start, key, sample)

    # This is one function for many families, so that they share the program that calls it.
    start_features: ClassVar[Callable[..., Array]] = staticmethod(_usual_features)

    def class_count(self) -> int | None:
        """Return how many classes a label can name, or `None` if its models have no classes.

        Labels are checked against it. A family must override this if its models override
        `Model.class_count`, as those of mixtures and HMMs do.
        """
        return None

    def covariate_support(self) -> Support | None:
        """Return the `Support` of the covariates that it takes, or `None` if it takes none.

        The code in `data/` reads the covariates by it. A family whose models read covariates must
        override this, and may leave their number open with `Support.of_covariates()`.
        """
        return None

    def component_count(self) -> int:
        """Return how many components its models have in all, counting those of nested mixtures.

        A fit needs a row for each, and sizes its subsample by this number. The default is 1. A
        family that wraps others may override it, as `mixture` and `product` do.
        """
        return 1

    def distinct_starts(self) -> int:
        """Return how many of its starts differ enough to be worth racing.

        With more than 1, a fit with no `restarts` makes at most that many runs, and goes on from
        the best. The family's `block_start` may tell them apart by `Sample.restart`. A family with
        classes that leaves this at 1, as mixtures and HMMs do, is searched for as long as it needs.
        """
        return 1

    def needs_column_ranges(self) -> bool:
        """Return whether its start reads `Sample.ranges`, which take a further pass over the data.

        Those are the least and the greatest value of each column in all the data.
        `fitting/starts.py` asks the outermost family. A family may override this, as a mixture with
        a uniform class of noise does, to bound that class.
        """
        return False

    def default_tolerance(self) -> float | None:
        """Return the default of the option `tol`, or `None` to use that of EM.

        `tol` is the threshold of the rule by which a fit stops. `fitting/options.py` calls this. A
        family whose own solver has another stopping rule may override it, as `ica` does.
        """
        return None

    def keeps_all_rows(self, values: Values, count: int) -> Any:
        """Return whether its model would hold every row: a bool, or for a product a dict of them.

        A fit then needs all the rows on one device, and gives them to the start as `Sample.source`.
        A family whose model grows with the data, as that of `kde` does, must override this. A
        wrapper hands the question on.

        Args:
            values: some rows, of which only the shapes matter.
            count: the number of rows in all the data.
        """
        return False


@program
def compiled_start(start: Callable[..., M], *args: Any) -> M:
    """Return the one model of the stack `start(*args)`, without the stack's axis.

    `start` is a function such as `Family.block_start`, which here runs as one compiled program. A
    model that is too large is refused while this is traced, so before any memory is taken for it.
    So is a model that reads covariates and is not `LinearInCovariates`, since a fit could not
    convert its coefficients back from whitened covariates.
    """
    model = start(*args)
    size = sum(leaf.size for leaf in jax.tree.leaves(model))
    advice = "use fewer components or columns, a diagonal covariance or a factor model"
    require_size("the model", size, MOST_PARAMETERS, advice)
    map_models(require_linear_in_covariates, model)
    return unstack(model)
