"""The family `state_space`: the data that it takes, and the models that EM starts from.

`fit` and the wrappers call its methods. `model.py` has the model, and `starts.py` makes one start.
A *stack* of them has a first axis of `k` components, one for each row of the sample's weights
`(k, rows)`. Each such row is a *group* of sequences.
"""

import dataclasses

from jax import Array, lax

from jaxprob.models.sequences.linear_gaussian.state_space.model import StateSpace
from jaxprob.models.sequences.linear_gaussian.state_space.starts import KINDS, start
from jaxprob.numerics.algebra.linalg import diagonal
from jaxprob.numerics.lags import held_through_gaps
from jaxprob.numerics.limits import MOST_PARAMETERS, require_size
from jaxprob.protocol.blocks import Sample
from jaxprob.protocol.capabilities import HasPriorOption
from jaxprob.protocol.family import Family
from jaxprob.protocol.support import REALS, Support
from jaxprob.runtime.errors import one_of, whole_number

# Each group of a start borrows this share of the groups' mean weights, so that none is empty.
_START_SMOOTHING = 0.02


@dataclasses.dataclass(frozen=True)
class state_space(Family[StateSpace], HasPriorOption):
    """The family of `StateSpace` models, for series with any entries missing.

    Data is `(n, length, d)`, a list of sequences `(length, d)` of any lengths, or one `(length,)`.

    Args:
        states: how many.
        noise: `"full"`, or `"diag"` for errors of measurement that are independent.
        initial: `None` widens the first state's covariance if there are few sequences, so that a
            new one may begin elsewhere. `"free"` is plain maximum likelihood.
        inputs: whether it takes `covariates=` by position, which push the states and the data.

    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=2000).cumsum() + 3 * rng.normal(size=2000)
    >>> round(float(jp.fit(jax.random.key(0), jp.state_space(1), x).model.noise[0, 0]))
    9
    """

    states: int
    noise: str = "full"
    initial: str | None = None
    inputs: bool = False

    def __post_init__(self) -> None:
        """Check the options, and refuse so many states that even one model would be too large."""
        object.__setattr__(self, "states", whole_number("states", self.states, 1))
        self._require_size(1)
        one_of("noise", self.noise, ("full", "diag"))
        one_of("initial", self.initial, (None, "free"))
        one_of("inputs", self.inputs, (False, True))

    def _require_size(self, components: int) -> None:
        """Refuse too many states before a start is traced, which takes time for each of them.

        `components` is the number of models in the stack. `require_size` raises if their square
        matrices would together hold more than `MOST_PARAMETERS` entries.
        """
        # The transition, its covariance and the first covariance are each (states, states).
        entries = 3 * components * self.states**2
        require_size("the matrices of the states", entries, MOST_PARAMETERS, "use fewer states")

    def data_support(self) -> Support:
        """Describe the data for `data/` to read and check: real series, of any width."""
        return Support.of_series(REALS)

    def covariate_support(self) -> Support | None:
        """Describe the inputs, which have a row for each position, or return `None`."""
        return Support.of_inputs() if self.inputs else None

    def distinct_starts(self) -> int:
        """Return the size of one race, which has starts of every kind."""
        return len(KINDS)

    def block_start(self, key: Array, sample: Sample) -> StateSpace:
        """Return the stack that EM starts from, with a model for each group of sequences.

        A group borrows a little of the others' weights, so that none is empty. `sample.restart`
        chooses the kind of start.
        """
        self._require_size(len(sample.weights))
        x, covariates, weights = lax.stop_gradient(
            (sample.values, sample.block.covariates, sample.weights)
        )
        inputs = held_through_gaps(covariates[:, : x.shape[1]]) if self.inputs else None
        weights += _START_SMOOTHING * weights.mean(0, keepdims=True)
        arrays = lax.map(
            lambda own: start(key, sample.restart, x, inputs, own, self.states), weights
        )
        arrays["noise"] = arrays["noise"] if self.noise == "full" else diagonal(arrays["noise"])
        return StateSpace(**arrays, initial_rule=self.initial)
