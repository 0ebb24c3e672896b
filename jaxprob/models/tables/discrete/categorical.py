"""Independent columns of unordered levels: the model, its domains and its family.

The model `Categorical` holds `probs` `(..., d, levels)`, or else `logits`, and a `pseudocount` that
smooths its fit. Columns may differ in their number of levels, which the option `levels` then lists.
The array is as wide as the most, and the rest of a row is *padding*. The arithmetic is in
`levels.py`, which takes `(k, levels, d)`, so the arrays are transposed on the way. `_is_valid`
flags the real levels in that layout.

The methods named `block_...` and `prior_log_density` get a stack of `k` components. The moments,
`marginal`, `condition` and `log_tails` get one component, and serve the *verbs* (the public
functions). The moments treat the codes 0, 1, 2, ... of the levels as numbers.

A *domain* checks, moves and counts the `values` of one parameter, whose `name` is for errors and
look-up. `_Levels` is that of `probs`, and `_LevelLogits` that of `logits`. They know the padding
from `model._is_level`, which flags the entries that are real levels. The family `categorical`
starts a fit.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.tables.discrete.levels import (
    PROBABILITY_FLOOR,
    LevelEStep,
    LevelFamily,
    estimate,
    log_prior,
    require_table,
    start,
    valid_levels,
)
from jaxprob.numerics.constraints.bijectors import Free
from jaxprob.numerics.constraints.domains import Distributions, Logits
from jaxprob.numerics.constraints.requirements import require
from jaxprob.numerics.functions.logspace import safe_log
from jaxprob.numerics.functions.tails import Tails
from jaxprob.protocol.blocks import Columns, Sample
from jaxprob.protocol.capabilities import Restrictable
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.declared import Declared, refined
from jaxprob.protocol.parameters.fields import replaceable, stand_in, static, strength
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import Support
from jaxprob.runtime.errors import level_counts


@pytree
class Categorical(Model, Restrictable):
    """Independent columns that hold the levels 0, 1, 2 and so on.

    Attributes:
        probs: `(d, levels)`; each row sums to 1. A column with fewer levels ends in zeros.
        logits: their logarithms, up to a constant for each row, if those were given in their
            place. Scores are then exact however extreme they are.
        levels: the number of levels in each column; `None` when all have the full number.
        pseudocount: what fitting adds to the count of each level.

    >>> jp.impute(jp.Categorical([[0.2, 0.7, 0.1]]), [2, -1])
    Array([2, 1], dtype=int32)
    """

    probs: Array = replaceable(
        Distributions(), "d", "levels", by="logits", shown_from=lambda model: jnp.exp(model._logs)
    )
    logits: Any = stand_in(Logits(), "d", "levels", default=None, kw_only=True)
    levels: tuple[int, ...] | None = static(default=None)
    pseudocount: Any = strength()

    def __post_init__(self) -> None:
        """Check `levels`, and hold it as a tuple, or as `None` if it is one number for all."""
        super().__post_init__()
        if self.levels is not None:
            counts = level_counts(self.levels)
            object.__setattr__(self, "levels", counts if isinstance(counts, tuple) else None)

    @property
    def _shape(self) -> tuple[int, ...]:
        """The shape `(..., d, levels)` of the probabilities or logits that the model holds.

        The support and the flags of the padding take their sizes from it. Reading `probs` would not
        do, since a model of logits needs those flags to work its `probs` out.
        """
        return (self.probs if self.logits is None else self.logits).shape

    @property
    def _is_valid(self) -> np.ndarray:
        """Flags `(1, levels, d)` of the levels that each column has, as `levels.py` takes them.

        The M-step and the prior use them to leave out the padding.
        """
        d, most = self._shape[-2:]
        return valid_levels(self.levels or most, d)

    @property
    def _is_level(self) -> np.ndarray:
        """Flags of the levels that each column has, in the shape of `probs`.

        The domains use them to check, move and count only the real levels, and `_logs` to mask the
        padding.
        """
        return np.broadcast_to(self._is_valid[0].T, self._shape)

    @property
    def _logs(self) -> Array:
        """The log-probabilities of a model that holds logits, with -inf for the padding.

        Its `probs` come from these. Scores and tails use them directly, so that extreme logits do
        not underflow.
        """
        return jax.nn.log_softmax(jnp.where(self._is_level, self.logits, -jnp.inf))

    def declared_fields(self) -> list[Declared]:
        """List the fields with their domains and axes, from which checks and moves are derived.

        `probs` and `logits` get domains that ignore the padding, and any sizes that `levels` fixes.
        `refined` puts those in place of the declared ones.
        """
        axes = (len(self.levels), max(self.levels)) if self.levels else ("d", "levels")
        domains = {"probs": (_Levels(self), axes), "logits": (_LevelLogits(self), axes)}
        return refined(super().declared_fields(), **domains)

    def data_support(self) -> Support:
        """Describe the data that it takes: `d` columns, each with its number of levels."""
        return Support.of_levels(self.levels or self._shape[-1], self._shape[-2])

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Return the E-step that scores and counts rows under this stack.

        `form.missing` says whether values may be missing, and `hard.missing` whether hard EM fills
        them in. The defaults `COMPLETE` and `SOFT` set neither flag. Logits give their logarithms
        directly, so that extreme ones do not underflow.
        """
        return LevelEStep(self.probs.mT, form, hard, None if self.logits is None else self._logs.mT)

    def block_m_step(self, statistics: Array) -> tuple["Categorical", Diagnostics]:
        """Set `probs = (counts + pseudocount) / sum(counts + pseudocount)`, in each column.

        `statistics` holds the weighted counts `(k, levels, d)`. No level falls to zero. A model
        that holds logits gets new logits. The result is the next stack, and empty diagnostics.
        """
        probs = estimate(statistics, self.pseudocount, self._is_valid, self.probs.mT).mT
        changes = {"probs": probs} if self.logits is None else {"logits": safe_log(probs)}
        return self.with_parameters(changes), Diagnostics()

    def prior_log_density(self) -> Array | float:
        """Return `pseudocount * sum(log(probs))`, over the real levels of all the components.

        Fits add this to the log-likelihood, so that the smoothed M-step maximises their objective.
        """
        return log_prior(self.probs.mT, self.pseudocount, self._is_valid)

    def mean_vector(self) -> Array:
        return (self.probs * self._codes).sum(1)

    def covariance_matrix(self) -> Array:
        return jnp.diag((self.probs * (self._codes - self.mean_vector()[:, None]) ** 2).sum(1))

    def marginal(self, columns: Columns) -> "Categorical":
        """Return the model of `columns`, without the padding that none of them needs.

        The first declared field is `probs` or `logits`, whichever the model holds.
        """
        name, values, *_ = self.declared_fields()[0]
        levels = self.levels and tuple(self.levels[column] for column in columns)
        kept = values[np.array(columns), : max(levels) if levels else None]
        return self.with_parameters({name: kept, "levels": levels})

    def condition(self, columns: Columns, values: Array, rest: Columns) -> "Categorical":
        """Return the model of `rest` given the `values` of `columns`, which are independent."""
        return self.marginal(rest)

    @property
    def _codes(self) -> Array:
        """The levels 0, 1, 2, ... as floats `(1, levels)`.

        `mean_vector` and `covariance_matrix` take them as the values of a column.
        """
        return jnp.arange(self.probs.shape[-1], dtype=float)[None]

    def log_tails(self, row: Array) -> Tails:
        """Return the log-probabilities below and above each code of `row`, for residuals."""
        return Tails.of_levels(safe_log(self.probs) if self.logits is None else self._logs, row)

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield the probabilities for `summary`, without the padding.

        `at` knows the user's names, which label each entry by its column and its level. Intervals
        keep between 0 and 1. Of two levels, only the second is printed.
        """
        columns, levels = at.columns(self), at.levels(self)
        counts = np.array(list(map(len, levels)))
        column, level = np.nonzero(np.arange(self.probs.shape[-1]) < counts[:, None])
        entries = [(columns[a], levels[a][b]) for a, b in zip(column, level, strict=True)]
        array = at.array("probability", self.probs[..., column, level], entries).within("unit")
        yield array._replace(is_implied=(counts[column] == 2) & (level == 0))


class _Levels(Distributions):
    """The distributions of columns that may have fewer levels than the array."""

    def __init__(self, model: Categorical) -> None:
        """Keep `model`, whose `_is_level` shows the padding, and set the least probability.

        Accelerated EM takes no probability below `least`, which is the floor of the M-step too.
        """
        super().__init__(least=PROBABILITY_FLOOR)
        self.model = model

    def check(self, name: str, values: Any) -> None:
        """Raise unless each column's `values` are a distribution, with zeros in the padding."""
        super().check(name, values)
        require(name, values, self.model._is_level | (values == 0), "0 past the last level")

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        """Return `values` moved by unconstrained parameters, which gradient fits work in.

        The base class adds `free(name, shape)` to the logarithms and normalises them, ignoring the
        scale `unit`. A zero stays zero there, so the padding is set to zero first.
        """
        return super().constrain(free, name, jnp.where(self.model._is_level, values, 0), unit)

    def free_count(self, values: Array) -> int:
        """Count the free parameters, as BIC needs: one fewer than its levels for each column."""
        return int((self.model._is_level.sum(-1) - 1).sum())

    def fixed_count(self, values: Array, mask: Array) -> Array:
        """Count the fixed probabilities of real levels, but for the last of a column."""
        is_level = self.model._is_level
        return (mask & is_level).sum() - (mask | ~is_level).all(-1).sum()


class _LevelLogits(Logits):
    """The domain of a `Categorical`'s logits, where those past a column's last level are idle."""

    def __init__(self, model: Categorical) -> None:
        self.model = model

    def free_count(self, values: Array) -> int:
        """Count one fewer than its levels for each column, as for the probabilities."""
        return _Levels(self.model).free_count(values)

    def linked(self, name: str, values: Any, mask: Any) -> Any:
        """Leave the padding out of the user's `mask`, since those logits mean nothing."""
        return super().linked(name, values, mask) & self.model._is_level

    def fixed_count(self, values: Array, mask: Array) -> Array:
        """Count the fixed logits as any are counted, but only those of real levels."""
        return super().fixed_count(values, mask & self.model._is_level)


class categorical(LevelFamily[Categorical]):
    """The family of `Categorical` models, for whole numbers `(n, d)` from 0.

    Args:
        levels: how many levels every column has, or a sequence with a number for each column.
        pseudocount: added to the count of each level.

    >>> fit = jp.fit(jax.random.key(0), jp.categorical([2, 3], 1), [[0, 2], [1, 2]])
    >>> np.round(fit.model.probs.tolist(), 2).tolist()
    [[0.5, 0.5, 0.0], [0.2, 0.2, 0.6]]
    """

    def __post_init__(self) -> None:
        """Check the options, and refuse at once so many `levels` that no table could hold them."""
        super().__post_init__()
        levels = level_counts(self.levels)
        require_table(levels, np.size(levels))

    def block_start(self, key: Array, sample: Sample) -> Categorical:
        """Return a first stack, from the frequencies of the levels in each component's group.

        `sample.weights` `(k, rows)` gives the groups of rows. Their frequencies are drawn toward
        those of all rows, since EM never leaves a zero. `start` does both, and gives
        `(k, levels, d)`. The start needs no random `key`.
        """
        levels = level_counts(self.levels)
        probs = start(sample.values, sample.weights, valid_levels(levels, sample.values.shape[1]))
        return Categorical(
            probs.mT, levels if isinstance(levels, tuple) else None, self.pseudocount
        )
