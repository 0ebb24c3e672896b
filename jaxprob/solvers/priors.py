"""What the solvers ask of models and families that can take a prior on their covariances."""

from typing import Any, Protocol, Self, runtime_checkable

from jax import Array

from jaxprob.compose.kept_rows import without_imaginary_rows
from jaxprob.core.model import M, map_models
from jaxprob.core.numeric_options import families_in


@runtime_checkable
class TakesPrior(Protocol):
    """A model whose M-step can add imaginary rows of a given covariance to each component.

    The methods take any leading axes of components, written `...` here.
    """

    @property
    def _shrinkable(self) -> Array | None:
        """The covariances `(..., d, d)` or variances `(..., d)` that a prior acts on, if any."""

    @property
    def _prior_fields(self) -> tuple[Array | None, Array | None]:
        """The covariance of the imaginary rows, and their number `(...)`. Either may be `None`."""

    def _with_prior(self, target: Array | None, rows: Array | None) -> Self:
        """Return a copy with these as its `_prior_fields`."""


@runtime_checkable
class HasPriorOption(Protocol):
    """A family with the option `prior`. A user's own field of that name is no such option."""

    @property
    def _has_prior(self) -> bool:
        """Whether the user asked for one."""

    @property
    def _is_shrinkable(self) -> bool:
        """Whether its models have something that a prior can act on."""


def has_own_prior(family: Any) -> bool:
    """Return whether the user gave a prior to any part. The search then adds none of its own."""
    return any(isinstance(part, HasPriorOption) and part._has_prior for part in families_in(family))


def may_keep_prior(family: Any) -> bool:
    """Return whether a model of `family` may hold a prior that the search gave it."""
    parts = [part for part in families_in(family) if isinstance(part, HasPriorOption)]
    return any(part._is_shrinkable for part in parts) and not has_own_prior(family)


def without_priors(model: M) -> M:
    """Return `model` with no prior on any covariance, and no imaginary rows."""
    model = without_imaginary_rows(model)
    return map_models(lambda part: part._with_prior(None, None), model, only=TakesPrior)


def with_priors_of(model: M, other: M) -> M:
    """Return `model` with the priors that the like parts of `other` have."""
    return map_models(
        lambda part, like: part._with_prior(*like._prior_fields), model, other, only=TakesPrior
    )
