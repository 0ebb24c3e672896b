"""The E-step of a stack of mixtures, from their class prior and the E-step of their classes."""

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
    counts: Array  # (mixtures, classes)
    prior: Any
    components: Any


class _Hidden(NamedTuple):
    posterior: Array  # (mixtures, classes, rows)
    prior: Any
    components: Any


class MixtureEStep(ClassEStep):
    """`inner` is that of all classes as one stack."""

    spreads: Array | None = None

    def __init__(self, prior: ClassPrior, inner: EStep, form: Form, hard: Hard) -> None:
        self.prior, self.inner, self.form, self.hard = prior, inner, form, hard
        self.mixtures, self.classes = prior.shape
        self.row_cost = inner.row_cost + prior.row_cost + self.mixtures * self.classes
        self.entry_cost, self.cancellation = inner.entry_cost, inner.cancellation

    def tempered(self, spreads: Array) -> "MixtureEStep":
        found = copy.copy(self)
        found.spreads = spreads
        return found

    def infer(self, block: Block) -> tuple[Array, _Hidden]:
        labels = block.labels
        log_weights, work = self.prior.log_weights(block.covariates, self.form.whitened)
        scores, hidden = self.inner.infer(block._replace(labels=None))
        joint = scores.reshape(self.mixtures, self.classes, -1) + log_weights
        classes = jnp.arange(self.classes)[None, :, None]
        if labels is not None:
            labels = labels[None, None]
            joint = jnp.where((labels < 0) | (labels == classes), joint, -jnp.inf)
        if self.spreads is not None:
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
        scores, hidden = self.infer(block)
        return hidden.posterior[0].T, scores[0]

    def likeliest_classes(self, block: Block) -> tuple[Array, Array]:
        scores, hidden = self.infer(block)
        index, probability = first_max(hidden.posterior[0], 0)
        return jnp.where(probability > 0, index, -1), scores[0]

    def _of_classes(self, hidden: _Hidden, responsibilities: Array) -> Array:
        shares = hidden.posterior * responsibilities[:, None]
        return shares.reshape(self.mixtures * self.classes, -1)

    def statistics(self, hidden: _Hidden, responsibilities: Array) -> MixtureStatistics:
        of_classes = self._of_classes(hidden, responsibilities)
        return MixtureStatistics(
            of_classes.sum(1).reshape(self.mixtures, self.classes),
            self.prior.statistics(hidden.prior, hidden.posterior, responsibilities),
            self.inner.statistics(hidden.components, of_classes),
        )

    def finish(self, statistics: MixtureStatistics) -> MixtureStatistics:
        return statistics._replace(components=self.inner.finish(statistics.components))

    def class_sampler(self, length: int | None) -> ClassSampler:
        return partial(self._draw, self.inner.sampler(length))

    def _draw(
        self, inner: Sampler, key: Array, component: Array, covariates: Array | None
    ) -> tuple[Values, Array]:
        class_key, row_key = jax.random.split(key)
        choice = self.prior.draw(class_key, component, covariates)
        return inner(row_key, component * self.classes + choice, covariates), choice

    def fill(self, hidden: _Hidden, responsibilities: Array) -> Values:
        return self.inner.fill(hidden.components, self._of_classes(hidden, responsibilities))

    def fill_at_random(self, key: Array, hidden: _Hidden, component: Array) -> Values:
        class_key, row_key = jax.random.split(key)
        posterior = jnp.take_along_axis(hidden.posterior, component[None, None], axis=0)[0]
        choice = component * self.classes + pick_in_rows(class_key, posterior.T)
        return self.inner.fill_at_random(row_key, hidden.components, choice)


def _narrowed(joint: Array, spreads: Array) -> Array:
    """Scale down each row's scores `(mixtures, classes, rows)` until they lie within `spreads`."""
    is_possible = joint > -jnp.inf
    deviations = jnp.where(is_possible, joint, 0).std(1, keepdims=True, where=is_possible)
    return joint * jnp.fmin(ratio(spreads[:, None, None], deviations, 1.0), 1)
