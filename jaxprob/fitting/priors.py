"""Finding and removing the priors of families and models, at any depth of wrapping.

`plan.py` asks whether a search should add its prior (`shrinkage.py`). The M-step in `loop/em.py`
takes that prior off again after each step, and `pipeline.py` sets it apart in the final `Fit`.

A prior takes one of two forms. A model that `TakesPrior` has fields for one on its covariance, and
its family `HasPriorOption`. Any other model of measurements can be wrapped with *imaginary rows*,
which are made-up rows that each component must explain too. `families_in` yields a family and all
those inside it.
"""

from typing import Any

from jaxprob.models.wrappers.kept_rows import without_imaginary_rows
from jaxprob.protocol.capabilities import HasPriorOption, TakesPrior
from jaxprob.protocol.model import M, map_models
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.results.kept_prior import prior_fields
from jaxprob.runtime.numeric_options import families_in


def has_own_prior(family: Any) -> bool:
    """Return whether the user gave a prior to any part. The search then adds none of its own."""
    return any(
        isinstance(inner, HasPriorOption) and inner.has_given_prior for inner in families_in(family)
    )


def has_shrinkable_part(family: Any) -> bool:
    """Return whether a model of `family` has a covariance or a variance for a prior to act on.

    `plan.py` gives the search of such a family a prior, since its components could collapse.
    """
    return any(
        isinstance(inner, HasPriorOption) and inner.has_shrinkable_covariance
        for inner in families_in(family)
    )


def without_priors(model: M) -> M:
    """Return `model` with no prior on any covariance, and no imaginary rows.

    The M-step uses this to take the search's prior off again, and `with_prior_apart` to find the
    fields that hold one.
    """
    model = without_imaginary_rows(model)
    return map_models(lambda inner: inner.with_covariance_prior(None, None), model, only=TakesPrior)


def with_prior_apart(fit: Fit) -> Fit:
    """Move the search's prior from the model of `fit` to its `kept_prior`.

    Every `Fit` of a family then has one structure, whether or not it needed the prior.
    """
    plain = without_priors(fit.model)
    return fit._replace(model=plain, kept_prior=prior_fields(fit.model, plain) or None)
