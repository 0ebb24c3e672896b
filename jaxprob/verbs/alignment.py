"""The verb `align`, which makes a fitted model comparable with a reference, entry by entry.

Much in a model is arbitrary: the order of components or states, the rotation of factors, the order
and signs of sources, and the basis of a hidden state. A model that has such a choice is `Alignable`
(`protocol/capabilities.py`), and settles it itself. This verb checks that the two models can be
compared, and draws the sample of rows by which their classes are paired.
"""

from typing import Any

import jax
from numpy.typing import ArrayLike

from jaxprob.data.reading.loading import load_rows
from jaxprob.data.subsets.subsample import subsample
from jaxprob.protocol.blocks import Block, Sample
from jaxprob.protocol.capabilities import Alignable, aligned
from jaxprob.protocol.model import M, Model
from jaxprob.protocol.parameters.declared import axis_sizes
from jaxprob.protocol.parameters.restriction import inner_models
from jaxprob.protocol.titles import titled, titles_of
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.programs import program
from jaxprob.runtime.types import DataLike


@verb
def align(
    model: M,
    reference: Model,
    x: DataLike,
    *,
    weights: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
    missing: bool = True,
) -> M:
    """Return the same distribution as `model`, in the form that is nearest to `reference`.

    Components and hidden states take the order in which they share the most rows of `x` with those
    of the reference. Factors are rotated to the reference's, sources take its order and signs, and
    a state space takes its basis. Use it to compare an estimate with the truth, or two estimates.

    Args:
        model: any model. One in which nothing is arbitrary comes back as it is.
        reference: a model of the same data, with as many classes, factors or sources. Its
            components may be of another family.
        x: as in `fit`, as are `weights` and `covariates`. Of large data only a sample is read.

    >>> truth = jp.Mixture([0.3, 0.7], jp.Poisson([[1.0], [9.0]]))
    >>> found = jp.Mixture([0.6, 0.4], jp.Poisson([[8.0], [2.0]]))
    >>> jp.align(found, truth, [0, 1, 8, 10]).components.rates.tolist()
    [[2.0], [8.0]]
    """
    titles, model, reference = titles_of(model), checked_model(model), checked_model(reference)
    if model.class_count() != reference.class_count():
        raise _unlike(model, reference)
    _require_comparable(model, reference)
    given = Block(x, covariates, weights=weights)
    # The reference scores the same rows, so they must suit it too.
    load_rows(reference, given, missing=missing)
    rows = load_rows(model, given, missing=missing)
    classes = 1 if model.has_hidden_states else model.class_count() or 1
    sample = subsample(jax.random.key(0), rows, classes)
    return titled(rows.unless_invalid(_aligned(model, reference, sample)), titles)


@program
def _aligned(model: M, reference: Any, sample: Sample) -> M:
    """Align `model` on `sample`, whose weights lose the leading axis that only a start needs."""
    return aligned(model, reference, sample._replace(weights=sample.weights[0]))


def _require_comparable(model: Model, reference: Model) -> None:
    """Raise unless each model in `model` that has something to align has a like in `reference`.

    Where either has nothing arbitrary, such as Gaussian components, the two need not be alike.
    """
    if not (isinstance(model, Alignable) and isinstance(reference, Alignable)):
        return
    ours, theirs = inner_models(model), inner_models(reference)
    if type(model).aligned_with is not type(reference).aligned_with or ours.keys() != theirs.keys():
        raise _unlike(model, reference)
    if model.class_count() != reference.class_count() or _sizes(model) != _sizes(reference):
        raise _unlike(model, reference)
    for name, inner in ours.items():
        _require_comparable(inner, theirs[name])


def _sizes(model: Model) -> dict[str | int, int]:
    """Return the sizes of the named axes of a model that holds no other, such as its rank."""
    return {} if inner_models(model) else axis_sizes(model.declared_fields())


def _unlike(model: Model, reference: Model) -> ValueError:
    """Return the error for two models, or inner models, that cannot be aligned."""

    def described(each: Model) -> str:
        """Name a model, with its number of classes or the sizes of its axes."""
        sizes: Any = {"classes": each.class_count()} if each.class_count() else _sizes(each)
        return f"{type(each).__name__}({', '.join(f'{name}={sizes[name]}' for name in sizes)})"

    return ValueError(
        f"cannot align a {described(model)} with a {described(reference)}: the two need as many "
        "classes, factors or sources, and the same parts"
    )
