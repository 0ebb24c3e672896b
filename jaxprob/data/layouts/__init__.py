"""How each part of the data lies in its array: as a table, or as sequences."""

from jaxprob.core.support import Support
from jaxprob.data.layouts.base import Layout
from jaxprob.data.layouts.chains import Chains
from jaxprob.data.layouts.emissions import Emissions
from jaxprob.data.layouts.table import Table


def layout_of(support: Support) -> Layout:
    """The one place that chooses among them."""
    return (Emissions if support.is_emitted else Chains if support.order else Table)(support)
