"""`GatedZeroInflated`, whose extra zeros follow the covariates.

Whether an entry is an extra zero is a logistic regression, the `_gate`. Its response is hidden, so
the E-step gives it the posterior probability in its place. The M-step, the whitening of the
covariates and the choice among them are all that regression's.
"""

from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.tables.regression.model import Regression
from jaxprob.models.tables.zero_inflated.e_step import Statistics
from jaxprob.models.tables.zero_inflated.model import ZeroInflated, ZeroInflatedBase
from jaxprob.numerics.constraints.domains import DOMAINS
from jaxprob.protocol.blocks import Basis, Block, Columns, by_row, covariates_of
from jaxprob.protocol.capabilities import LinearInCovariates
from jaxprob.protocol.e_step import Form
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.parameters.choices import OnChosen, Used, used_by
from jaxprob.protocol.parameters.declared import Declared, refined
from jaxprob.protocol.parameters.fields import parameter, static, submodel
from jaxprob.protocol.parameters.predictors import Linear
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import Support


@pytree
class GatedZeroInflated(ZeroInflatedBase, LinearInCovariates):
    """A `ZeroInflated` model in which the odds of an extra zero depend on the covariates.

    Attributes:
        intercept: `(d,)`.
        coefficients: `(p, d)`. With the intercept they give the log-odds of an extra zero.
        base: as in a `ZeroInflated`. It may be a `Regression` on the same covariates.
        used_covariates: as in a `GatedMixture`.

    >>> model = jp.GatedZeroInflated([0.0], [[30.0]], jp.Poisson([4.0]))
    >>> jp.mean(model, covariates=[-1.0, 0.0]).tolist()
    [[4.0], [2.0]]
    """

    intercept: Array = parameter("real", "d")
    coefficients: Array = parameter("real", "p", "d")
    base: Any = submodel()
    used_covariates: Used = static(default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "used_covariates", used_by(self.used_covariates))

    @property
    def _gate(self) -> Regression:
        """The logistic regression of whether each entry is an extra zero."""
        used = self.used_covariates
        return Regression(
            self.intercept, self.coefficients, response="bernoulli", used_covariates=used
        )

    def _with_gate(self, gate: Regression) -> Self:
        return self.with_parameters(
            {"intercept": gate.intercept, "coefficients": gate.coefficients}
        )

    def declared_fields(self) -> list[Declared]:
        slopes = OnChosen(DOMAINS["real"], self.used_covariates, -2)
        return refined(super().declared_fields(), coefficients=slopes)

    def check_shapes(self, batch: tuple[int, ...]) -> None:
        """Check the fields, and that the gate and the base take as many covariates."""
        super().check_shapes(batch)
        covariates: Any = self.covariate_support()
        covariates.require_positions(covariates.columns)

    def covariate_support(self) -> Support | None:
        return covariates_of(self._gate.covariate_support(), self.base.covariate_support())

    def zero_logs(self, covariates: Any, form: Form) -> tuple[Array, Array]:
        odds = Linear(self.intercept, self.coefficients).at(by_row(covariates), form.whitened)
        return jax.nn.log_sigmoid(odds), jax.nn.log_sigmoid(-odds)

    def zero_statistics(
        self, block: Block, extra: Array, responsibilities: Array, form: Form
    ) -> Any:
        """Return the gate's statistics, with `extra` as its responses wherever one is observed."""
        e_step = self._gate.block_e_step(form)
        flags = block._replace(values=jnp.where(jnp.isnan(block.values), jnp.nan, 0 * block.values))
        return e_step.statistics(e_step.infer(flags)[1]._replace(y=extra), responsibilities)

    def with_next_zeros(self, statistics: Any) -> tuple[Self, Diagnostics]:
        gate, diagnostics = self._gate.block_m_step(statistics)
        return self._with_gate(gate), diagnostics

    def with_safe_step(self, previous: Self, radius: Array) -> tuple[Self, Any]:
        gate, reach = self._gate.with_safe_step(previous._gate, radius)
        return self._with_gate(gate), reach

    def recentred_statistics(self, statistics: Statistics, previous: Self) -> Statistics:
        zeros = self._gate.recentred_statistics(statistics.zeros, previous._gate)
        return super().recentred_statistics(statistics._replace(zeros=zeros), previous)

    def row_information(self) -> dict[str, Array]:
        return self._gate.row_information()

    def in_covariate_basis(self, basis: Basis, undo: bool) -> Self:
        return self._with_gate(self._gate.in_covariate_basis(basis, undo))

    def at_covariates(self, covariates: Array) -> ZeroInflated:
        odds = Linear(self.intercept, self.coefficients).at(covariates)
        return ZeroInflated(jax.nn.sigmoid(odds), self.base)

    def marginal(self, columns: Columns) -> Self:
        kept = {"intercept": self.intercept, "coefficients": self.coefficients}
        kept = {name: array[..., np.array(columns)] for name, array in kept.items()}
        return self.with_parameters(kept | {"base": self.base.marginal(columns)})

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield the base's arrays, and then the gate's coefficients."""
        yield from self.base.summary_arrays(at)
        (coefficients,) = self._gate.summary_arrays(at)
        yield coefficients._replace(parameter="log-odds of an extra zero")
