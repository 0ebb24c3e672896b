"""What the engine asks of models and families, and what it hands to them.

`Model` and `Family` are at the top of the package. The names here serve their second level, in
which a model works on all its components and a whole block of rows at once. The built-in models are
written at that level. `docs/adding-a-family.md` explains it, with examples.
"""

from jaxprob.numerics.algebra.sparse import as_counts
from jaxprob.numerics.functions.tails import Tails
from jaxprob.protocol.blocks import Basis, Block, Sample
from jaxprob.protocol.capabilities import Alignable, HasResiduals, LinearInCovariates, Restrictable
from jaxprob.protocol.e_step import EStep, Form, Hard
from jaxprob.protocol.labelling import Place
from jaxprob.protocol.lagged import LaggedEStep, Positions
from jaxprob.protocol.parameters.predictors import Linear
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import Support, ValueSet

__all__ = [
    "Alignable",
    "Basis",
    "Block",
    "Diagnostics",
    "EStep",
    "Form",
    "Hard",
    "HasResiduals",
    "LaggedEStep",
    "Linear",
    "LinearInCovariates",
    "Place",
    "Positions",
    "Restrictable",
    "Sample",
    "Support",
    "Tails",
    "ValueSet",
    "as_counts",
]
