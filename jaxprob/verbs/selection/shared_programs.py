"""Forms of the families that `select` compares, in which one program serves several."""

from typing import Any

from jaxprob.data.containers.rows import Rows
from jaxprob.models.wrappers.mixture.family import mixture
from jaxprob.models.wrappers.mixture.padded import padded_mixture
from jaxprob.numerics.powers import power_of_four
from jaxprob.protocol.capabilities import SharesPrograms
from jaxprob.protocol.family import Family

# Mixtures of up to so many components share programs, and then those up to each power of four.
_SHARED_COMPONENTS = 32
# On more entries of data than this, the steps of spare components cost more than compiling does.
_MOST_SHARING_ENTRIES = 2**21


def sharing_programs(family: Family, families: list[Family], rows: Rows) -> Family:
    """A mixture is padded to the largest of its kind that has not many more components."""

    def rung(k: int) -> int:
        return power_of_four(k) if k > _SHARED_COMPONENTS else _SHARED_COMPONENTS

    def is_kin(other: Family) -> bool:
        if type(other) is not mixture or not isinstance(family, mixture):
            return False
        is_alike = (other.gating, other.noise) == (family.gating, family.noise)
        return is_alike and rung(other.k) == rung(family.k)

    if rows.shards is not None or rows.capacity * rows.width > _MOST_SHARING_ENTRIES:
        return family
    # Padding would change the label of the noise.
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
