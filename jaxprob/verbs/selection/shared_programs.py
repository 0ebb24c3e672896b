"""Forms of the families that `select` compares, in which one compiled program serves several.

Mixtures with different numbers of components have arrays of different shapes, so each would be
compiled anew. `verbs/selection/select.py` therefore fits them as `padded_mixture`s, whose arrays
all have the same number of *slots*. The spare slots hold components of no weight.
"""

from typing import Any

from jaxprob.data.containers.rows import Rows
from jaxprob.models.wrappers.mixture.family import mixture
from jaxprob.models.wrappers.mixture.padded import padded_mixture
from jaxprob.numerics.powers import power_of_four
from jaxprob.protocol.capabilities import SharesPrograms
from jaxprob.protocol.family import Family

# All mixtures of up to this many components share programs. Larger ones share with those that round
# up to the same power of four.
_SHARED_COMPONENTS = 32
# On data of more entries than this, the steps of spare components cost more than compiling does.
_MOST_SHARING_ENTRIES = 2**21


def sharing_programs(family: Family, families: list[Family], rows: Rows) -> Family:
    """Return a form of `family` that shares programs with others among `families`.

    A mixture is padded to the largest of its kind that has not many more components. On small data
    its components may also take a form whose options are inputs to a program (`SharesPrograms`), so
    that Gaussians with different structures of covariance count as one kind. The result is `family`
    itself if there is nothing to share, or if the `rows` are too many to repay it. Their `capacity`
    counts them with their padding. Rows that are split among devices as `shards` share nothing
    either.
    """

    def rung(k: int) -> int:
        """Return a number that is the same for all the sizes `k` that may be padded together."""
        return power_of_four(k) if k > _SHARED_COMPONENTS else _SHARED_COMPONENTS

    def is_kin(other: Family) -> bool:
        """Return whether `other` is a mixture with the same gating, noise and rung as `family`."""
        if type(other) is not mixture or not isinstance(family, mixture):
            return False
        is_alike = (other.gating, other.noise) == (family.gating, family.noise)
        return is_alike and rung(other.k) == rung(family.k)

    if rows.shards is not None or rows.capacity * rows.width > _MOST_SHARING_ENTRIES:
        return family
    # The class of noise comes after all the slots, so padding would change the label that names it.
    if type(family) is not mixture or (family.noise and rows.labels is not None):
        return family
    kin: list[Any] = list(filter(is_kin, families))
    inner = family.family
    if isinstance(inner, SharesPrograms) and rows.is_small:
        inner = inner.sharing_programs_with([other.family for other in kin], rows.width)
    sizes = {other.k for other in kin if type(other.family) is type(family.family)}
    if inner is family.family:
        sizes = {other.k for other in kin if other.family == inner}
        if len(sizes) == 1:
            return family
    return padded_mixture(inner, family.k, family.gating, family.noise, slots=max(sizes))
