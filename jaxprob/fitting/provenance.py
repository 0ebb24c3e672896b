"""What a `Fit` remembers of its data: the names of the columns, and what came with them.

The verbs that return a `Fit` call `Provenance.record` on their result. Those that judge a fit, such
as `summary` and `standard_errors`, call `require_as_made` on the data that they are given.

A `Provenance` describes the data of one call. Its `titles` are the names of the columns of any data
frames, by the path of each part. Its `made_with` names the *extras* that were given, out of
weights, labels and covariates. The *origin* is the verb's family, or the model that it goes on
from. `unlabelled_weight` is the user's factor on the weight of rows that have no label.
"""

import math
from typing import Any, NamedTuple

import jax

from jaxprob.data.layouts import pattern_count
from jaxprob.data.reading.chunker import Chunker
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.parametric import count_parameters
from jaxprob.protocol.results.fit import Fit, Status
from jaxprob.protocol.titles import Titles, frame_titles, require_titles, titled, titles_of
from jaxprob.runtime.tracing import on_host, possibly

# What may come with the data, by the names of the verbs' arguments.
_EXTRAS = "weights", "labels", "covariates"


class Provenance(NamedTuple):
    """The description of the data in one call of a verb."""

    titles: Titles  # the names of the columns of each frame, if the data came in frames
    made_with: tuple[str, ...]  # those of `_EXTRAS` that were given

    @classmethod
    def of(cls, origin: Any, given: Block, unlabelled_weight: Any = 1.0) -> "Provenance":
        """Describe the data that a verb was `given`.

        `origin` is the verb's family, or the model that it goes on from, whose names of columns are
        kept. An `unlabelled_weight` other than 1 counts as weights.
        """
        x, covariates, _, weights, labels = given
        is_weighted = weights is not None or _reweighs(unlabelled_weight)
        flags = is_weighted, labels is not None, covariates is not None
        extras = tuple(name for name, is_given in zip(_EXTRAS, flags, strict=True) if is_given)
        return cls(titles_of(origin) | frame_titles(x, covariates), extras)

    @classmethod
    def of_stream(
        cls, origin: Family | Model, chunker: Chunker, unlabelled_weight: float
    ) -> "Provenance":
        """Describe the batches that `chunker` has read.

        If `origin` is a model, this raises unless their columns are those that it was fitted to.
        The chunker has noted the names of their columns in `titles`, and which extras they held in
        `names`.
        """
        titles = {path: tuple(map(str, names)) for path, names in chunker.titles.items()}
        require_titles(titles_of(origin), titles)
        given = chunker.names | ({"weights"} if _reweighs(unlabelled_weight) else set())
        return cls(titles_of(origin) | titles, tuple(name for name in _EXTRAS if name in given))

    def record(self, fit: Fit) -> Fit:
        """Return `fit` with these names of columns on its model, and with its `made_with`.

        Covariates are left out if the model reads none. The status gains `OVERPARAMETERIZED` if the
        model has more classes than its levels can identify, and no labels, covariates or fixed
        entries help. The `_plain_model` is the model without any prior that the search kept, which
        the `Fit` holds apart.
        """
        takes_covariates = fit._plain_model.covariate_support() is not None
        extras = tuple(name for name in self.made_with if takes_covariates or name != "covariates")
        is_helped = {"labels", "covariates"} & set(extras) or fit.fixed is not None
        if not is_helped and _has_too_many_classes(fit._plain_model, fit.status.ndim):
            status = on_host(fit.status) | int(Status.OVERPARAMETERIZED)
            fit = fit._replace(status=jax.device_put(status))
        model = titled(fit._plain_model, self.titles)
        return fit._replace(model=model, kept_prior=fit.kept_prior, made_with=extras)

    def require_as_made(self, fit: Family | Fit | Model | None) -> None:
        """Raise unless this data has the same extras, such as weights, as that which made `fit`.

        A verb would otherwise judge the model on data whose optimum it is not. A family, a model,
        or a `Fit` that does not know its data always passes.
        """
        made_with = fit.made_with if isinstance(fit, Fit) else None
        for name in () if made_with is None else _EXTRAS:
            if name in made_with and name not in self.made_with:  # type: ignore[operator]
                factor = ", times any unlabelled_weight" * (name == "weights")
                raise ValueError(f"the Fit was made with {name}: pass the same {name}={factor}")
            if name in self.made_with and name not in made_with:  # type: ignore[operator]
                raise ValueError(
                    f"the Fit was made without {name}, so it is no optimum with them: leave them "
                    "out, fit again with them, or pass fit.model"
                )


def _reweighs(unlabelled_weight: Any) -> bool:
    """Return whether `unlabelled_weight` may change any weight. A traced one may.

    The data then counts as weighted, even if no `weights` were given.
    """
    return possibly(unlabelled_weight != 1)


def _has_too_many_classes(model: Model, axes: int) -> bool:
    """Return whether a mixture of levels has as many parameters as there are patterns, or more.

    A pattern is one possible row. `axes` counts the leading axes of a batch of models, or is 0. The
    frequencies of the patterns cannot identify such a model, so `record` flags its fit.
    """
    patterns = pattern_count(model.data_support())
    is_finite = patterns < math.inf and (model.class_count() or 1) > 1
    return is_finite and count_parameters(model, axes) >= patterns
