"""The family `autoregression`, and the models that its fits start from.

`fitting/` and the wrappers ask it for starts, and `verbs/selection/select.py` for its lags. The
model is in `autoregression.py`.

Alone or in a mixture, the family gets sequences `(rows, length, d)`. Under an HMM it gets single
positions as *windows* `(rows, (1 + given_positions) * d + 1)`: a position's values, those before
it, and a flag for a sequence's first (`numerics/lags.py`). A start turns both into a table of
windows.

The family holds the `order`, or number of lags, and `given`: how many complete positions must
precede one that is scored, if that is more than the order. A start's `sample.weights` `(k, rows)`
is the weight that each of `k` *groups* takes from each row, and each group starts one component.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxprob.models.sequences.linear_gaussian.autoregression import Autoregression, checked_given
from jaxprob.models.sequences.linear_gaussian.autoregression_e_step import AutoregressionEStep
from jaxprob.models.tables.regression.family import regression
from jaxprob.numerics.algebra.linalg import diagonal_matrix
from jaxprob.numerics.columns import column_variances, group_means, standardize
from jaxprob.numerics.constraints.floors import variance_floor
from jaxprob.numerics.execution import loops
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.lags import as_windows
from jaxprob.protocol.blocks import Block, Sample
from jaxprob.protocol.capabilities import HasLags, HasPriorOption
from jaxprob.protocol.family import Family
from jaxprob.protocol.support import REALS, Support
from jaxprob.runtime.errors import whole_number

# A group starts with this share of all the rows too, so that a few positions do not collapse it.
_START_SMOOTHING = 0.05
# An empty group is smoothed as if it had this share of the weight, so that it has rows to fit.
_LEAST_SHARE = 0.01
# A start takes this many steps: the first finds the whitening, and the second solves in it.
_START_STEPS = 2


@dataclasses.dataclass(frozen=True)
class autoregression(Family[Autoregression], HasPriorOption, HasLags):
    """The family of `Autoregression` models, whose likelihood takes first positions as given.

    Data is `(n, length, d)`, a list of sequences `(length, d)` of any lengths, or one `(length,)`.
    A mixture of them clusters sequences, and `hmm(autoregression(order), k)` switches among them.

    Args:
        order: how many earlier positions each depends on; 0 is white noise.
        given: as in `Autoregression`. `select` sets it, to score all orders on the same positions.

    >>> x = np.random.default_rng(0).normal(size=5000).cumsum()
    >>> jp.fit(jax.random.key(0), jp.autoregression(1), x).model.coefficients.round(2).tolist()
    [[[1.0]]]
    """

    order: int
    given: int | None = None

    def __post_init__(self) -> None:
        """Raise unless `order` is a whole number, and `given` is `None` or at least as large."""
        object.__setattr__(self, "order", whole_number("order", self.order, 0))
        object.__setattr__(self, "given", checked_given(self.given, self.order))

    @property
    def given_positions(self) -> int:
        """How many complete positions must come before one that is scored."""
        return self.order if self.given is None else self.given

    def conditioned_on_lags(self, lags: int) -> "autoregression":
        """Return the same family, scoring only the positions that follow `lags` complete ones.

        `select` thereby compares different orders on the same positions.
        """
        return autoregression(self.order, None if lags == self.order else lags)

    def data_support(self) -> Support:
        """Describe the data for `data/` to read: real series, with the lags that scoring needs."""
        return Support.of_series(REALS, lags=self.given_positions)

    def _table(self, values: Array, weights: Array) -> tuple[Array, Array, int]:
        """Return the windows of `values` as rows, the weights of those, and the columns `d`.

        `weights` is `(..., rows)`, and each window takes the weight of its own row. The results are
        the arguments of `_least_squares`, which then treats sequences and an HMM's windows alike.
        """
        rows = as_windows(values, self.given_positions)
        table, d = (
            rows.reshape(-1, rows.shape[2]),
            (rows.shape[2] - 1) // (1 + self.given_positions),
        )
        return table, jnp.repeat(weights, rows.shape[1], -1), d

    def _least_squares(self, table: Array, weights: Array, d: int) -> Autoregression:
        """Fit a stack of models to the windows in `table`, under `weights` `(k, windows)`.

        It takes `_START_STEPS` steps of EM from white noise about each group's mean. `d` is the
        number of the series' columns, which come first in a window.
        """
        mean = group_means(table[:, :d], weights)
        variances = column_variances(table[:, :d], weights.sum(0))[None] + variance_floor(mean**2)
        slopes = jnp.zeros((len(mean), self.order, d, d), mean.dtype)
        white = Autoregression(
            intercept=mean,
            coefficients=slopes,
            noise=diagonal_matrix(variances),
            given=self.given,
            center=mean,
        )

        def step(_: Array, model: Autoregression) -> Autoregression:
            """Take one step of EM. The first finds the whitening, and the next solves in it."""
            e_step = model.block_e_step()
            return model.block_m_step(e_step.statistics(e_step.infer(Block(table))[1], weights))[0]

        return loops.fori_loop(0, _START_STEPS, step, white)

    def start_features(self, block: Block, weights: Array) -> Array:
        """Return centred features `(rows, f)` by which positions or sequences are grouped.

        A mixture or an HMM runs k-means on them to make its start. `block.values` holds the rows,
        and `weights` `(rows,)` weights them. One autoregression is fitted to all the rows. A
        position then has the features of a regression's row: its residual, and that times each
        whitened lag. A sequence has the means of its positions' features, and the mean size of each
        column's residual.
        """
        table, of_windows, d = self._table(block.values, weights)
        e_step = AutoregressionEStep(self._least_squares(table, of_windows[None], d))
        positions = e_step.positions(table)
        earlier = jnp.where(
            positions.is_scored, e_step.regression.whitened(positions.earlier)[0], 0
        )
        residuals = jnp.where(positions.is_scored, positions.residuals[0], jnp.nan)
        features = regression().start_features(Block(residuals, earlier), of_windows)
        if block.values.ndim == 2:
            return features
        features = jnp.concatenate([features, abs(features[:, :d])], 1)
        return standardize(
            jnp.nanmean(features.reshape(len(weights), -1, features.shape[1]), 1), weights
        )

    def block_start(self, key: Array, sample: Sample) -> Autoregression:
        """Return least squares for each group, which borrows a little weight from all the rows.

        The result is the stack of `k` models that EM starts from. The borrowed weight keeps a group
        of few positions from collapsing. Nothing is random, so `key` is not used.
        """
        if sample.values.ndim == 3 and sample.values.shape[1] <= self.given_positions:
            raise ValueError(
                f"no sequence of x is longer than the {self.given_positions} position(s) that are "
                "given"
            )
        overall = sample.weights.sum(0, keepdims=True)
        shares = ratio(sample.weights.sum(1, keepdims=True), overall.sum(), 1.0)
        smoothed = sample.weights + _START_SMOOTHING * jnp.maximum(shares, _LEAST_SHARE) * overall
        return self._least_squares(*self._table(sample.values, smoothed))
