"""What the solvers ask of models and families that can take a prior on their covariances."""

from typing import Any, Protocol, Self, runtime_checkable

from jax import Array

from jaxprob.models.wrappers.kept_rows import without_imaginary_rows
from jaxprob.protocol.kept_prior import prior_fields
from jaxprob.protocol.model import M, map_models
from jaxprob.protocol.result import Fit
from jaxprob.runtime.numeric_options import families_in


@runtime_checkable
class TakesPrior(Protocol):
    """A model whose M-step can add imaginary rows of a given covariance to each component.

    The methods take any leading axes of components, written `...` here.
    """

    @property
    def shrinkable_covariance(self) -> Array | None:
        """The covariances `(..., d, d)` or variances `(..., d)` that a prior acts on, if any.

        A component with several covariances, such as a chain, gives `(..., several, d, d)`.
        """

    @property
    def covariance_prior(self) -> tuple[Array | None, Array | None]:
        """The covariance of the imaginary rows, and their number. Either may be `None`."""

    def with_covariance_prior(self, target: Array | None, rows: Array | None) -> Self:
        """Return a copy with these as its `covariance_prior`."""


@runtime_checkable
class HasPriorOption(Protocol):
    """A family with the option `prior`. A user's own field of that name is no such option."""

    @property
    def has_given_prior(self) -> bool:
        """Whether the user asked for one."""

    @property
    def has_shrinkable_covariance(self) -> bool:
        """Whether its models have something that a prior can act on."""


def has_own_prior(family: Any) -> bool:
    """Return whether the user gave a prior to any part. The search then adds none of its own."""
    return any(
        isinstance(part, HasPriorOption) and part.has_given_prior for part in families_in(family)
    )


def has_shrinkable_part(family: Any) -> bool:
    """Return whether a model of `family` has a covariance or a variance for a prior to act on."""
    return any(
        isinstance(part, HasPriorOption) and part.has_shrinkable_covariance
        for part in families_in(family)
    )


def without_priors(model: M) -> M:
    """Return `model` with no prior on any covariance, and no imaginary rows."""
    model = without_imaginary_rows(model)
    return map_models(lambda part: part.with_covariance_prior(None, None), model, only=TakesPrior)


def with_prior_apart(fit: Fit) -> Fit:
    """Move the search's prior from the model of `fit` to its `kept_prior`."""
    plain = without_priors(fit.model)
    return fit._replace(model=plain, kept_prior=prior_fields(fit.model, plain) or None)
