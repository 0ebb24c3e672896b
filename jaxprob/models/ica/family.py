"""The `ica` family, which builds the `Solver` of one of three methods.

Each method whitens the rows once, and then looks for the square matrix that turns white rows into
independent sources. The iterate is a `Separation` (`state.py`). `fitting/loop/driver.py` runs the
solver, and `finalise.py` makes the model.

The options of `ica` are the number of sources, `components`, and the `method`. FastICA also takes a
`contrast` and `deflation`, the likelihood takes `extended`, and the kurtosis takes an `optimizer`.
A `Solver` is the three functions that the driver calls: `init` for the first iterate of a restart,
`step` for each pass over the rows, and `finalise` for the user's `Fit`. A `Separation` holds the
`whitening`, the matrix `turn` from white rows to sources, and the method's memory.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.tree_util import Partial

from jaxprob.data.containers.rows import Rows
from jaxprob.data.transforms.whitening import Whitening, whiten
from jaxprob.models.ica import fastica, kurtosis, likelihood
from jaxprob.models.ica.finalise import finalise
from jaxprob.models.ica.model import ICA, SUPPORT
from jaxprob.models.ica.state import Separation
from jaxprob.numerics.algebra.linalg import gram_schmidt
from jaxprob.protocol.capabilities import HasSolver
from jaxprob.protocol.family import Family
from jaxprob.protocol.results.solver import Solver, Step
from jaxprob.protocol.support import Support
from jaxprob.runtime.errors import checked_optimizer, one_of, whole_number
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import certainly
from jaxprob.runtime.types import Flag

# The default `tol` of each method. The docstring of `ica` says what each one bounds.
_TOLERANCES = {"fastica": 1e-7, "kurtosis": 1e-4, "likelihood": 1e-5}

SHORT_STEP_ENTRIES = 2**20
"""On data of up to so many entries a step takes a few milliseconds, so several go to one call."""

# The one method that each option applies to. With another, the option must keep its default.
_METHOD_OF_OPTION = {
    "contrast": "fastica",
    "deflation": "fastica",
    "extended": "likelihood",
    "optimizer": "kurtosis",
}


@dataclasses.dataclass(frozen=True)
class ica(Family[ICA], HasSolver):
    """The family of `ICA` models, for complete data `(n, d)`.

    Sources have variance 1 and come in order of falling excess kurtosis. The largest entry of
    each column of `mixing` is positive. In `fit`, `tol` bounds the quantity named below.

    Args:
        components: how many sources, from the leading principal directions. By default, the rank
            of the data. Under `jit` or `vmap` the shapes cannot follow the rank, so sources past
            it are zero, and the status has `EMPTY_COMPONENT`.
        method: `"fastica"`, until a step turns no source by more than `1 - cos = 1e-7`;
            `"kurtosis"`, until no scaled gradient exceeds 1e-4; or `"likelihood"`, until no entry
            of the relative gradient exceeds 1e-5.
        contrast: for FastICA: `"logcosh"`, `"exp"` or `"kurtosis"`.
        deflation: for FastICA: fit each source in the space that the earlier ones leave.
        extended: for the likelihood: switch to a light-tailed density for sources that need it.
        optimizer: for the kurtosis: any optax optimiser. Each new one is compiled anew.

    >>> x = np.random.default_rng(0).laplace(size=(2000, 2)) @ [[1.0, 1.0], [0.0, 2.0]]
    >>> model = jp.fit(jax.random.key(0), jp.ica(), x).model
    >>> bool(jp.amari_distance(model.unmixing, [[1.0, 0.0], [1.0, 2.0]]) < 0.05)
    True
    """

    components: int | None = None
    method: str = "fastica"
    _: dataclasses.KW_ONLY
    contrast: str = "logcosh"
    deflation: bool = False
    extended: bool = True
    optimizer: Any = None

    is_fitted_by_em = False

    def __post_init__(self) -> None:
        """Check the options, and refuse one that was set for a method that does not use it.

        An option counts as set if it differs from the class's default.
        """
        if self.components is not None:
            object.__setattr__(self, "components", whole_number("components", self.components, 1))
        one_of("method", self.method, tuple(_TOLERANCES))
        one_of("contrast", self.contrast, tuple(fastica.CONTRASTS))
        one_of("deflation", self.deflation, (False, True))
        one_of("extended", self.extended, (False, True))
        if self.optimizer is not None:
            checked_optimizer(self.optimizer)
        for option, method in _METHOD_OF_OPTION.items():
            if method != self.method and getattr(self, option) != getattr(ica, option):
                raise ValueError(f"{option} is an option of method={method!r}, not {self.method!r}")

    def data_support(self) -> Support:
        """Describe the data that it takes: real columns of any number, with no missing value."""
        return SUPPORT

    def default_tolerance(self) -> float:
        """Return the default of a fit's `tol`, which bounds a different residual in each method."""
        return _TOLERANCES[self.method]

    def own_solver(self, key: Array, rows: Rows) -> Solver:
        """Whiten the `rows` of data, and return the solver that `fit` runs in place of EM.

        `key` seeds the random starts. This raises if there are more sources than columns, or no
        more rows than sources. `certainly` is false for a traced number of rows, which cannot be
        checked.

        `is_small` lets the driver put several short steps into one compiled call. The flag is set
        if the rows are not split into `shards` across devices, and have few entries. Those are
        counted from the rows' `capacity`, which is their number once they are padded to a standard
        size.
        """
        count = self.components or rows.width
        if count > rows.width:
            raise ValueError(f"components = {count} is more than the {rows.width} column(s) of x")
        if certainly(count >= rows.size):
            raise ValueError(
                f"{count} source(s) need more than the {len(rows)} row(s) of x: each row is one "
                "sample and each column one channel, so transpose x, or lower components"
            )
        by_likelihood = self.method == "likelihood"
        return Solver(
            init=partial(self._begin, key, whiten(rows)),
            step=Partial(ica._step, self, rows),
            finalise=partial(
                finalise,
                rows=rows,
                by_likelihood=by_likelihood,
                extended=self.extended,
                components=self.components,
            ),
            is_small=rows.shards is None and rows.capacity * rows.width <= SHORT_STEP_ENTRIES,
        )

    @program
    def _begin(self, key: Array, whitening: Whitening, restart: Array) -> Separation:
        """Return the first iterate of the restart with this number: a random rotation.

        `key` is shared by all the restarts. Only the leading `components` directions of the
        `whitening` are kept. The rotation is random noise made orthonormal, and `among_live` makes
        it the identity in any directions past the rank of the data. The method then adds its
        memory.
        """
        count = self.components or len(whitening.mean)
        noise = jax.random.normal(jax.random.fold_in(key, restart), (count, count))
        state = Separation(whitening.keep(count), noise)
        state = state._replace(turn=gram_schmidt(state.among_live(noise, 1.0))[1])
        if self.method == "kurtosis":
            return kurtosis.begin(state, self.optimizer)
        return (fastica if self.method == "fastica" else likelihood).begin(state)

    def _step(self, rows: Rows, state: Separation, _: Flag) -> Step:
        """Take one step of the chosen method from the iterate `state`, as the solver's `step`.

        The `Step` that it returns gives the driver the next iterate, the objective, and the
        residual that tests convergence. The last argument is the driver's request for full
        precision, which is ignored.
        """
        if self.method == "fastica":
            return fastica.step(state, rows, fastica.CONTRASTS[self.contrast], self.deflation)
        if self.method == "likelihood":
            return likelihood.step(state, rows, self.extended)
        return kurtosis.step(state, rows, self.optimizer)
