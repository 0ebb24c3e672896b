"""The E-step of a stack of mixtures, from their class prior and the E-step of their classes.

`MixtureBase.block_e_step` builds it. To its caller, each mixture is one component of a stack, so
scores and responsibilities are `(mixtures, rows)`. The `inner` E-step sees all the classes of all
the mixtures as one stack, in which class `c` of mixture `m` has the index `m * classes + c`.

A *score* is a log-density, and a *responsibility* is the weight that a mixture takes from a row.
`prior` is the `ClassPrior`, which gives the weights of the classes. The methods override those of
`EStep` (`protocol/e_step.py`):

- `infer` scores a block. Its `hidden` holds the `posterior` `(mixtures, classes, rows)`, and what
  the prior and the inner E-step keep for their own statistics.
- `statistics` sums over a block, for the M-step, and `finish` converts the total of all blocks.
- `classify` and `likeliest_classes` serve the verbs `posterior` and `predict`, on a stack of one.
- `class_sampler` serves `sample`. `fill` and `fill_at_random` give rows from which `impute` takes
  the missing entries. `component` `(rows,)` indexes the mixture that each row comes from.
"""

import copy
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.models.class_priors import ClassPrior
from jaxprob.numerics.functions.logspace import first_max, normalize, ratio
from jaxprob.numerics.random.draws import pick_in_rows
from jaxprob.protocol.blocks import Block, Values
from jaxprob.protocol.e_step import ClassEStep, ClassSampler, EStep, Form, Hard, Sampler


class MixtureStatistics(NamedTuple):
    """The sums that the M-step of a stack of mixtures needs."""

    counts: Array  # (mixtures, classes): the weight that each class took
    prior: Any  # from `ClassPrior.statistics`, which is `None` for constant weights
    components: Any  # from the inner E-step, for all the components as one stack


class _Hidden(NamedTuple):
    """What `infer` finds of one block."""

    posterior: Array  # (mixtures, classes, rows)
    prior: Any  # the work that `ClassPrior.log_weights` gave
    components: Any  # what the inner E-step found to be hidden


class MixtureEStep(ClassEStep):
    """The E-step of mixtures with this `prior`, whose classes `inner` scores as one stack."""

    spreads: Array | None = None  # (mixtures,): the bounds of annealing, which `tempered` sets

    def __init__(self, prior: ClassPrior, inner: EStep, form: Form, hard: Hard) -> None:
        """Hold the two halves of the mixtures, and the figures by which a pass is planned.

        `form` says which arithmetic to use, and `hard` whether rows go wholly to one class. The
        costs count the numbers that a row and each of its entries need, and size the blocks.
        `cancellation` is the factor by which the inner E-step's fast form magnifies rounding.
        """
        self.prior, self.inner, self.form, self.hard = prior, inner, form, hard
        self.mixtures, self.classes = prior.shape
        self.row_cost = inner.row_cost + prior.row_cost + self.mixtures * self.classes
        self.entry_cost, self.cancellation = inner.entry_cost, inner.cancellation

    def tempered(self, spreads: Array) -> "MixtureEStep":
        """Return a copy for annealing, whose `infer` shares each row more evenly among the classes.

        `spreads` `(mixtures,)` bounds the standard deviation of a row's scores over the classes.
        """
        annealed = copy.copy(self)
        annealed.spreads = spreads
        return annealed

    def infer(self, block: Block) -> tuple[Array, _Hidden]:
        """Return each row's log-density `(mixtures, rows)`, and its posterior over the classes.

        The joint score of a class is its log-weight plus its component's score. A row's score is
        the log-sum-exp of those, and its posterior is their softmax. Under `hard.components` they
        are the maximum and its indicator. A label rules out all the other classes, so a labelled
        row scores `log p(x, label)`. `form.whitened` says whether a fit has whitened the
        covariates, so that a gate needs no extra precision. Under annealing, `_narrowed` first
        scales each row's joint scores down, to a standard deviation of at most `spreads`.
        """
        labels = block.labels
        log_weights, work = self.prior.log_weights(block.covariates, self.form.whitened)
        scores, hidden = self.inner.infer(block._replace(labels=None))
        joint = scores.reshape(self.mixtures, self.classes, -1) + log_weights
        classes = jnp.arange(self.classes)[None, :, None]
        if labels is not None:
            labels = labels[None, None]
            joint = jnp.where((labels < 0) | (labels == classes), joint, -jnp.inf)
        if self.spreads is not None:  # annealing, which flattens the posterior
            joint = _narrowed(joint, self.spreads)
        if self.hard.components:
            best, total = first_max(joint, 1)
            posterior = (best[:, None] == classes).astype(joint.dtype)
        else:
            posterior, total = normalize(joint, 1)
        if labels is not None:
            # A labelled row belongs to its class, even if that gives it probability zero.
            posterior = jnp.where(labels < 0, posterior, labels == classes)
        return total, _Hidden(posterior, work, hidden)

    def classify(self, block: Block) -> tuple[Array, Array]:
        """Return the posterior `(rows, classes)`, and the scores `(rows,)`."""
        scores, hidden = self.infer(block)
        return hidden.posterior[0].T, scores[0]

    def likeliest_classes(self, block: Block) -> tuple[Array, Array]:
        """Return each row's likeliest class, and its score over all the classes, both `(rows,)`.

        A tie goes to the first class, and a posterior of NaN gives -1.
        """
        scores, hidden = self.infer(block)
        index, probability = first_max(hidden.posterior[0], 0)
        return jnp.where(probability > 0, index, -1), scores[0]

    def _class_responsibilities(self, hidden: _Hidden, responsibilities: Array) -> Array:
        """Share `responsibilities` `(mixtures, rows)` among the classes, by the posterior.

        The result `(mixtures * classes, rows)` is the responsibilities of the inner E-step.
        """
        shares = hidden.posterior * responsibilities[:, None]
        return shares.reshape(self.mixtures * self.classes, -1)

    def statistics(self, hidden: _Hidden, responsibilities: Array) -> MixtureStatistics:
        """Return the weight that each class took, and the sums of the prior and the components.

        The components' sums are taken under each row's responsibility times its posterior.
        """
        of_classes = self._class_responsibilities(hidden, responsibilities)
        return MixtureStatistics(
            counts=of_classes.sum(1).reshape(self.mixtures, self.classes),
            prior=self.prior.statistics(hidden.prior, hidden.posterior, responsibilities),
            components=self.inner.statistics(hidden.components, of_classes),
        )

    def finish(self, statistics: MixtureStatistics) -> MixtureStatistics:
        return statistics._replace(components=self.inner.finish(statistics.components))

    def class_sampler(self, length: int | None) -> ClassSampler:
        """Return a function of a key, `component` and covariates, which draws rows and classes.

        `length` is that of any sequences to draw, or `None` for single rows.
        """
        return partial(self._draw, self.inner.sampler(length))

    def _draw(
        self, inner: Sampler, key: Array, component: Array, covariates: Array | None
    ) -> tuple[Values, Array]:
        """Draw a class for each row from the mixture `component`, and then a row from that class.

        Return the rows, and their classes `(rows,)`. `inner` is the sampler of all the classes.
        """
        class_key, row_key = jax.random.split(key)
        choice = self.prior.draw(class_key, component, covariates)
        return inner(row_key, component * self.classes + choice, covariates), choice

    def fill(self, hidden: _Hidden, responsibilities: Array) -> Values:
        """Let the classes fill each row, each with a share that follows its posterior.

        The result is the rows with the best guess for each missing value.
        """
        return self.inner.fill(
            hidden.components, self._class_responsibilities(hidden, responsibilities)
        )

    def fill_at_random(self, key: Array, hidden: _Hidden, component: Array) -> Values:
        """Draw a class for each row from its posterior, and let that class draw what is missing."""
        class_key, row_key = jax.random.split(key)
        posterior = jnp.take_along_axis(hidden.posterior, component[None, None], axis=0)[0]
        choice = component * self.classes + pick_in_rows(class_key, posterior.T)
        return self.inner.fill_at_random(row_key, hidden.components, choice)


def _narrowed(joint: Array, spreads: Array) -> Array:
    """Scale down each row's `joint` scores `(mixtures, classes, rows)`, for annealing.

    A joint score is a class's log-weight plus its component's score. Their standard deviation over
    the possible classes is then at most `spreads` `(mixtures,)`, so the posterior is flatter.
    """
    is_possible = joint > -jnp.inf
    deviations = jnp.where(is_possible, joint, 0).std(1, keepdims=True, where=is_possible)
    return joint * jnp.fmin(ratio(spreads[:, None, None], deviations, 1.0), 1)
