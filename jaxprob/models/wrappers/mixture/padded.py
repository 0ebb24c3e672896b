"""Any mixture with spare components of no weight, so that several values of `k` share programs.

`verbs/selection/shared_programs.py` pads the candidates of `select` to the same number of *slots*.
A slot is a place for a component in the arrays, whether it is used or spare.

`padded_mixture` is the family, of `k` components in `slots`. Its models are `Padded`: a `mixture`,
and `is_used` `(slots,)`, with ones and then zeros for the spare components. A weight of zero stays
zero under EM, so only diagnostics and priors need `is_used`. The other methods hand the engine's
questions (`protocol/model.py`) on to the mixture: what data it takes, how many classes it has with
the spare ones, and its E-step for blocks of rows. `statistics` are the sums from that E-step.
"""

import dataclasses
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.grouping.fresh import Groupable
from jaxprob.models.wrappers.mixture.base import MixtureBase
from jaxprob.models.wrappers.mixture.family import mixture
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.capabilities import Adjusted
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.fields import constant, submodel
from jaxprob.protocol.parameters.pytree import pytree, stack
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import Support


@pytree
class Padded(Model, Adjusted):
    """A mixture whose last components are spare, and a record of which are in use.

    A weight of zero stays zero under EM, so only diagnostics and priors need `is_used`. All else is
    handed on to the mixture.
    """

    mixture: MixtureBase = submodel()
    is_used: Any = constant("real", "slots")  # ones, and then zeros for the spare components

    def data_support(self) -> Any:
        return self.mixture.data_support()

    def class_count(self) -> int:
        return self.mixture.class_count()

    def covariate_support(self) -> Support | None:
        return self.mixture.covariate_support()

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Return the mixture's own E-step, in which the spare components take no weight.

        `form` says whether blocks may hold NaN, and which arithmetic to use. `hard` says what hard
        EM maximises over. The defaults mean no NaN and ordinary EM.
        """
        return self.mixture.block_e_step(form, hard)

    def block_m_step(self, statistics: Any) -> tuple["Padded", Diagnostics]:
        """Take the mixture's M-step, but do not count the spare components as empty.

        The mixture's diagnostics count every component of no weight, so the spare ones are
        subtracted.
        """
        following, diagnostics = self.mixture.block_m_step(statistics)
        spare = Diagnostics(empty=-(self.is_used == 0).sum())
        return Padded(following, self.is_used), diagnostics + spare

    def prior_log_density(self) -> Array:
        """Return what the priors of the components in use add to EM's objective, as a scalar.

        `component_stack` has all the slots along one axis, and each is asked for its own term.
        """
        of_each = jax.vmap(lambda component: jnp.asarray(stack(component).prior_log_density()))
        return jnp.where(self.is_used.ravel() > 0, of_each(self.mixture.component_stack), 0).sum()

    def weight_of_positions(self, statistics: Any) -> Array | None:
        """Return the total weight of the positions, if the components model sequences, or `None`.

        A fit stops when a step gains less than `tol` for each unit of that weight. With `None` it
        uses the weight of the rows.
        """
        return self.mixture.weight_of_positions(statistics)

    def recentred_statistics(self, statistics: Any, previous: "Padded") -> Any:
        """Convert `statistics` taken under `previous` to this model, for online EM to average."""
        return self.mixture.recentred_statistics(statistics, previous.mixture)

    def plain_form(self) -> MixtureBase:
        """Return the mixture without its spare components.

        `select` hands this to the user, and any class of noise stays last. The model is not
        stacked, and holds NumPy arrays, since `is_used` sets the new shapes.
        """
        used = np.flatnonzero(self.is_used)
        noise = np.arange(len(self.is_used), self.class_count())
        return self.mixture.with_classes(used, np.concatenate([used, noise]))


@dataclasses.dataclass(frozen=True)
class padded_mixture(mixture):
    """A `mixture` of `k` components, in arrays of `slots`. Any noise comes after all the slots."""

    slots: int = dataclasses.field(kw_only=True)

    @property
    def group_counts(self) -> tuple[int, int]:
        """How many groups a start splits the rows into, and how many slots its arrays have."""
        return self.k, self.slots

    def start_from_members(self, key: Array, rows: Groupable, members: Array) -> Padded:
        """Start a mixture with a component for each slot, and mark the first `k` as used.

        `members` `(1, slots, rows)` is the weight that each component takes from each of the
        `rows`.
        """
        is_used = (np.arange(self.slots) < self.k).astype(working_dtype())
        return Padded(cast(MixtureBase, super().start_from_members(key, rows, members)), is_used)
