"""The `ica` family."""

import dataclasses
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxprob.core.errors import checked_optimizer, one_of, whole_number
from jaxprob.core.loop import Solver
from jaxprob.core.protocol import Domain, Family, Health
from jaxprob.core.pytree import is_traced
from jaxprob.core.result import Fit, Status
from jaxprob.core.rows import Rows
from jaxprob.core.whitening import whiten
from jaxprob.models.ica import fastica, kurtosis, likelihood
from jaxprob.models.ica.finish import finish
from jaxprob.models.ica.model import DOMAIN, ICA
from jaxprob.models.ica.state import Separation
from jaxprob.numerics.linalg import gram_schmidt

_TOLERANCES = {"fastica": 1e-7, "kurtosis": 1e-4, "likelihood": 1e-5}
_METHOD_OF_OPTION = {
    "contrast": "fastica",
    "deflation": "fastica",
    "extended": "likelihood",
    "optimizer": "kurtosis",
}


@dataclasses.dataclass(frozen=True)
class ica(Family):
    """The family of `ICA` models, for complete data `(n, d)`.

    Sources have variance 1 and come in order of falling excess kurtosis. The largest entry of
    each column of `mixing` is positive. In `fit`, `tol` bounds the quantity named below.

    Args:
        components: how many sources, from the leading principal directions. By default, the rank
            of the data. Under `jit` or `vmap` the shapes cannot follow the rank, so sources past
            it are zero, and the status has `EMPTY_COMPONENT`.
        method: `"fastica"`, until a step turns no source by more than `1 - cos = 1e-7`;
            `"kurtosis"`, until no scaled slope exceeds 1e-4; or `"likelihood"`, until no entry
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

    _is_em = False

    def __post_init__(self) -> None:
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

    def _domain(self) -> Domain:
        return DOMAIN

    def _tolerance(self) -> float:
        return _TOLERANCES[self.method]

    def _steps(self, rows: Rows) -> tuple[Any, Any]:
        """The method's way to begin and to evaluate."""
        if self.method == "fastica":
            return fastica.begin, partial(
                fastica.evaluate, rows=rows, contrast=self.contrast, deflation=self.deflation
            )
        if self.method == "likelihood":
            return likelihood.begin, partial(likelihood.evaluate, rows=rows, extended=self.extended)
        optimizer = self.optimizer or kurtosis.default_optimizer()
        return (
            partial(kurtosis.begin, optimizer=optimizer),
            partial(kurtosis.evaluate, rows=rows, optimizer=optimizer),
        )

    def _route(self, key: Array, rows: Rows, max_steps: int) -> Solver:
        count = self.components or rows.width
        if count > rows.width:
            raise ValueError(f"components = {count} is more than the {rows.width} column(s) of x")
        if count >= len(rows):
            raise ValueError(
                f"{count} source(s) need more than the {len(rows)} row(s) of x: each row is one "
                "sample and each column one channel, so transpose x, or lower components"
            )
        whitening, (begin, evaluate) = whiten(rows).keep(count), self._steps(rows)

        def start(attempt: Array) -> Separation:
            noise = jax.random.normal(jax.random.fold_in(key, attempt), (count, count))
            state = Separation(whitening, noise)
            return begin(state._replace(turn=gram_schmidt(state.among_live(noise, 1.0))[1]))

        return Solver(
            start,
            lambda state, _: evaluate(state),
            lambda _, following: (following, Health()),
            partial(finish, rows=rows, by_likelihood=self.method == "likelihood"),
        )

    def _present(self, fit: Fit) -> Fit:
        """Cut a concrete fit down to the rank."""
        if is_traced(fit) or Status.EMPTY_COMPONENT not in Status(int(fit.status)):
            return fit
        own = fit.model
        rank = int(np.asarray(own.unmixing).any(1).sum())
        if self.components or not rank:
            raise ValueError(
                f"x has rank {rank} once centred, too low for {self.components or 'any'} sources: "
                "its columns are constant or collinear; leave components as None to use the rank"
            )
        parts = own.unmixing[:rank], own.mixing[:, :rank], own.scales[:rank], own.light[:rank]
        status = fit.status & ~int(Status.EMPTY_COMPONENT)
        return dataclasses.replace(fit, model=ICA(own.mean, *parts), status=status)
