"""The family `gaussian_chain`: the data that it takes, and the models that EM starts from.

`fit` and the wrappers call its methods. `gaussian_chain.py` has the model `GaussianChain`, and
explains its fields. A start is a *stack*: its arrays have a first axis of `k` components, one for
each row of the sample's weights `(k, rows)`. The sample's values are sequences `(rows, length, d)`,
with NaN for gaps and after the end of a sequence. Each row of the weights is a *group* of
sequences. A *move* goes from one position to the next, and a *step* is the parameters that it
follows. A `homogeneous` chain has one step for all its moves, and `initial` is the rule for its
first state.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.models.sequences.linear_gaussian.gaussian_chain import GaussianChain
from jaxprob.models.sequences.linear_gaussian.lag_regression import white_moments
from jaxprob.models.tables.gaussian import covariance as covariances
from jaxprob.models.tables.gaussian.quadratic import Moments
from jaxprob.numerics.algebra.linalg import diagonal_matrix
from jaxprob.numerics.columns import standardize
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.branching import choose
from jaxprob.numerics.lags import sequence_features
from jaxprob.protocol.blocks import Block, Sample
from jaxprob.protocol.capabilities import HasPriorOption
from jaxprob.protocol.family import Family
from jaxprob.protocol.support import REALS, RowShape, Support
from jaxprob.runtime.errors import one_of

# Each group of a start borrows this share of the groups' mean weight from a chain common to all.
_START_SHRINKAGE = 0.02
# The common chain is fitted to all the groups if they hold over this many times `d + 1` moves.
_ENOUGH_MOVES = 5
# That fit takes this many steps: the first finds the whitening, and the second solves in it.
_POOLED_STEPS = 2


@dataclasses.dataclass(frozen=True)
class gaussian_chain(Family[GaussianChain], HasPriorOption):
    """The family of `GaussianChain` models.

    Data is `(n, length, d)`, or a list of sequences of any lengths. With `d = 1` it may be
    `(n, length)`, or one sequence `(length,)`.

    Args:
        homogeneous: whether all steps share their parameters, so that any length can be scored.
        initial: with `None`, fewer than `5 (d + 1)` sequences are joined by an imaginary one, whose
            first state is spread as all the states are. `"free"` is plain maximum likelihood, as it
            is for a chain that changes with time, and needs more than `d` sequences.

    >>> x = np.random.default_rng(0).normal(size=(100, 50)).cumsum(1)
    >>> jp.fit(jax.random.key(0), jp.gaussian_chain(), x).model.transition.round(1).tolist()
    [[1.0]]
    """

    homogeneous: bool = True
    initial: str | None = None

    def __post_init__(self) -> None:
        one_of("homogeneous", self.homogeneous, (False, True))
        one_of("initial", self.initial, (None, "free"))

    def data_support(self) -> Support:
        """Describe the data for `data/` to read: real sequences, of any number of columns.

        `is_by_position` forbids padding their length, since each step then has its own parameters.
        """
        return Support(REALS, RowShape(order=1, is_by_position=not self.homogeneous))

    def start_features(self, block: Block, weights: Array) -> Array:
        """Return features `(rows, f)` to group sequences by: their level, spread and memory.

        A mixture runs k-means on them to make its start. `block.values` holds the sequences
        `(rows, length, d)`, and `weights` `(rows,)` weights them. A chain that changes with time
        takes all the values of a sequence, standardised.
        """
        x = block.values
        if not self.homogeneous:
            return standardize(x.reshape(len(x), -1), weights)
        return sequence_features(x, weights)

    def block_start(self, key: Array, sample: Sample) -> GaussianChain:
        """Fit each group, with a little weight borrowed from a chain that is common to all.

        The result is the stack that EM starts from, and `key` is not used. The borrowed weight
        keeps a small group away from singular. The common chain has no memory, unless there are
        several groups of a homogeneous chain to tell apart. It is then fitted to all the rows,
        since without memory a trend would swamp the groups' noise, and make them all alike.
        """
        sample = jax.lax.stop_gradient(sample)
        d, k = sample.values.shape[2], len(sample.weights)
        overall = sample.weights.sum(0, keepdims=True)
        common = self._without_memory(sample.values, overall)
        mean, spread = common.initial_mean, common.initial_covariance

        # Only wholly observed moves count here, so a partial state takes its sequence's means.
        is_missing, levels = jnp.isnan(sample.values), jnp.nanmean(sample.values, 1, keepdims=True)
        levels = jnp.where(jnp.isnan(levels), mean[None], levels)
        filled = jnp.where(is_missing & ~is_missing.all(2, keepdims=True), levels, sample.values)

        def pooled_step(_: Array, chain: GaussianChain) -> GaussianChain:
            """Take a step of EM on all the rows, but keep the wide first state.

            `chain` is a stack of one, and `overall` `(1, rows)` is each sequence's weight in all
            groups. A column that is never observed was filled with a constant, so it keeps its wide
            noise too. On the floor it would look like a collapse.
            """
            following = chain.block_m_step(chain.block_e_step().statistics(filled, overall))[0]
            noise = following.noise + spread * is_missing.all((0, 1))[None, None]
            changes = {"initial_mean": mean, "initial_covariance": spread, "noise": noise}
            return following.with_parameters(changes)

        if k > 1 and self.homogeneous:
            is_seen = ~is_missing.all(2) & (overall.T > 0)
            has_enough = (is_seen[:, 1:] & is_seen[:, :-1]).sum() > _ENOUGH_MOVES * (d + 1)
            pooled = loops.fori_loop(0, _POOLED_STEPS, pooled_step, common)
            common = choose(has_enough, pooled, common)
        chains = jax.tree.map(lambda array: jnp.repeat(array, k, 0), common)

        def shrunk(moments: Moments, inputs: int, noise: Array) -> Moments:
            """Return the groups' `moments`, plus a few imaginary rows that follow the common chain.

            `moments.share` `(k, steps or 1, 1)` is the weight that each group has at each step, and
            the imaginary rows weigh `_START_SHRINKAGE` times its mean over groups and steps.
            `white_moments` gives their sums, for vectors of mean zero in two uncorrelated parts:
            `inputs` entries of unit covariance, and then a residual of covariance `noise`
            `(1, steps or 1, d, d)`.

            A move's inputs are the `d` entries of the whitened state that it leaves. A first state
            has none, and its residual is its deviation from `initial_mean`.
            """
            extra = _START_SHRINKAGE * moments.share.mean((0, 1), keepdims=True)
            return jax.tree.map(jnp.add, moments, white_moments(extra, inputs, noise))

        # `infer` would only hand the values on, so `statistics` can take them directly.
        first, pairs = chains.block_e_step().statistics(filled, sample.weights)
        noise = common._with_axis_of_steps(common.noise)
        return chains.block_m_step((shrunk(first, 0, spread[:, None]), shrunk(pairs, d, noise)))[0]

    def _without_memory(self, x: Array, weights: Array) -> GaussianChain:
        """Return a stack of one chain whose states are independent, and spread as all of `x` is.

        Each has the columns' means and variances under the sequences' `weights` `(1, rows)`. `x` is
        `(rows, length, d)`. `block_start` begins from this chain, whose transition is zero.
        """
        _, length, d = x.shape
        table, weights = x.reshape(-1, d), jnp.repeat(weights, length, 1)
        mean, variances = covariances.start(table, weights, "diag", tied=False)
        steps, spread = (1,) if self.homogeneous else (1, length - 1), diagonal_matrix(variances)
        noise = jnp.broadcast_to(spread, (*steps, d, d))
        offset = jnp.broadcast_to(mean, (*steps, d))
        return GaussianChain(
            initial_mean=mean,
            initial_covariance=spread,
            transition=jnp.zeros_like(noise),
            offset=offset,
            noise=noise,
            initial_rule=self.initial,
        )
