"""Making what is arbitrary in a model, such as the order of its components, match another's."""

from typing import Protocol, Self, TypeVar, runtime_checkable

from jaxprob.protocol.blocks import Sample

_Model = TypeVar("_Model")


@runtime_checkable
class Alignable(Protocol):
    """A model that has several forms of one distribution."""

    def aligned_with(self, reference: Self, sample: Sample | None) -> Self:
        """The form nearest to `reference`. Neither is stacked, nor are the sample's weights.

        Without a sample, components keep their order.
        """


def aligned(model: _Model, reference: _Model, sample: Sample | None) -> _Model:
    """The same distribution, in the form nearest to `reference`."""
    return model.aligned_with(reference, sample) if isinstance(model, Alignable) else model  # type: ignore[arg-type]
