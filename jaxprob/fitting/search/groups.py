"""Going between a model and the groups of a sample: from groups to a start, and back.

Groups are held as *members* `(1, slots, rows)`: the weight that each component takes from each
sampled row. `slots` counts the `k` components, and any spare ones that `select` has added. For an
HMM the rows are the positions of its sequences. `grouping/` finds the groups.

The search of a mixture or an HMM makes its starts through `Groups`, and `verbs/selection/` uses it
to start narrow components again. `Groups` holds the family, the sample, and as `rows` the sampled
rows with their features. A *start* is the first model of a run of EM. A *fresh* one has groups from
k-means, and a *move* makes new groups from those of a fitted model, by dropping one and splitting
another. Each of the two kinds is numbered through the search, and a start's `number` sets its
random choices. The `form` of the E-step says whether values may be missing, and whether any
covariates are whitened, as those of data with a `basis` are.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.containers.stream import Data
from jaxprob.fitting.loop.passes import ROUGH_CANCELLATION, expanded_if_accurate
from jaxprob.grouping.moves import regrouped
from jaxprob.grouping.separation import are_well_separated
from jaxprob.numerics.execution.working_memory import count_entries
from jaxprob.numerics.random.draws import key_words
from jaxprob.protocol.blocks import Block, Sample, Values
from jaxprob.protocol.capabilities import HasGroups
from jaxprob.protocol.e_step import EStep, Form
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.declared import Submodel
from jaxprob.protocol.parameters.parametric import values_of
from jaxprob.runtime.programs import light_program, program
from jaxprob.runtime.tracing import SMALL_ENTRIES, certainly, namespace, on_host, possibly
from jaxprob.runtime.types import AnyArray, Flag, Integer

# Groups are clear-cut only if each component of their start takes this share of its own group. Two
# normals of equal weight do so when their means are 4.3 standard deviations apart.
_CLEAR_CUT_OVERLAP = 0.97


class Groups:
    """A family, with the sample of `data` that its starts are made from."""

    def __init__(self, key: Array, family: HasGroups, sample: Sample, data: Data) -> None:
        """Find the features of the `sample`, and the form of E-step that suits `data`.

        Every start of a search reuses these. The features are what k-means sees of each row.
        """
        self.key, self.family, self.sample, self.data = key, family, sample, data
        self.words = key_words(key)  # the key in a form that NumPy can draw from too
        self.rows = family.groupable_rows(sample)  # whatever has a class, with its features
        self.k, self.slots = family.group_counts
        self.form = Form(data.may_have_missing, whitened=data.basis is not None)

    @property
    def is_decided(self) -> Flag:
        """Whether labels leave nothing to search for.

        That is so if every sampled row with weight has a label, and no component is itself a
        mixture. The search then ends after its first round.
        """
        labels, weights = on_host((self.rows.sample.labels, self.rows.sample.weights))
        if labels is None or self.family.family.component_count() > 1:
            return np.False_
        return ((labels >= 0) | (weights[0] == 0)).all()

    def are_clear_cut(self, members: Array, start: Model) -> Flag:
        """Return whether the groups `members` lie far apart, and their `start` agrees with them.

        It agrees if each component takes `_CLEAR_CUT_OVERLAP` of its own group's weight. With
        labels the answer is no, since k-means does not see what they do to the likelihood.
        Clear-cut groups let the search take their start as the winner, with no race.
        """
        if self.rows.sample.labels is not None:
            return np.False_
        are_apart = are_well_separated(self.rows, members, self.k)
        if not possibly(are_apart):
            return are_apart
        own, taken = on_host((members, self.members(start)))
        kept = namespace().minimum(own, taken).sum(-1)
        return are_apart & (kept >= _CLEAR_CUT_OVERLAP * own.sum(-1)).all()

    def fresh(self, number: Integer) -> Array:
        """Return the members `(1, slots, rows)` of the fresh start with that number.

        k-means finds the groups in the rows' features. `words` is the key, in a form that NumPy can
        draw from too.
        """
        return self.rows.for_restart(number).groups(self.words, self.k, self.slots)

    def moved(self, members: Array, number: Integer) -> tuple[Array, Array]:
        """Return `members` after the move with that number, and which groups it leaves alone.

        `regrouped` drops some group and splits another, by the rows' features and the key in
        `words`. The flags are `(slots,)`, and `start_beside` keeps the components that they mark.
        """
        return regrouped(self.words, self.rows, members, self.k, number)

    def fresh_start(self, number: Integer) -> Model:
        """Return the fresh start with that number.

        `fresh` finds its groups by k-means, and `start` makes a component from each. The search
        calls this for each run that does not come from a move.
        """
        return self.start(self.fresh(number), number)

    def start(self, members: Array, number: Integer, values: Values = None) -> Model:
        """Return the start with that `number`, which has a component made from each group.

        `values` may replace those of the sampled rows. `select` passes them with repeated values
        spread out, to get wider components.
        """
        rows = self.rows.for_restart(number)
        if values is not None:
            block = rows.sample.block._replace(values=values)
            rows = rows._replace(sample=rows.sample._replace(block=block))
        return self.family.start_from_members(self.key, rows, members)

    def start_beside(self, old: Model, is_kept: AnyArray, members: Array, number: Integer) -> Model:
        """Return a `start` in which the components that `is_kept` flags stay as in `old`.

        After a move, the components that it left alone so keep their fitted parameters. `is_kept`
        is `(slots,)`, and `members` and `number` are as in `start`.
        """
        start = self.start(members, number)
        return start if certainly(~on_host(is_kept).any()) else with_components(start, old, is_kept)

    def members(self, model: Model, sample: Sample | None = None) -> Array:
        """Return the weight `(1, slots, rows)` that each component takes from each sampled row.

        These are the groups of a fitted `model`, from which a move begins. `sample` may give other
        values for the same rows, such as the true ones where the search has spread rounded values
        out. `places` picks an HMM's sampled positions out of the block's sequences.
        """
        known = (sample or self.sample).block, self.rows.sample.weights, self.rows.places
        return _members(model, *known, self.form, self.slots)


@program
def _members(
    model: Model, block: Block, weights: Array, places: Array | None, form: Form, slots: int
) -> Array:
    """Return the members `(1, slots, rows)`: the posteriors of a `block`, times its `weights`.

    For sequences, `places` picks the sampled positions from among all those of the block. A last
    class of noise is left out. A large block takes the expanded form of the E-step if that gives a
    few digits, and otherwise the direct `form`. The expanded form multiplies squares out, which is
    faster but rounds more.
    """

    def classified(e_step: EStep, _: Form) -> Array:
        """Return the posteriors `(rows, classes)`, or `(rows, length, classes)` for an HMM."""
        return e_step.classify(block)[0]

    if count_entries(block.values) > SMALL_ENTRIES:
        posterior = expanded_if_accurate(classified, model.lone_e_step, form, ROUGH_CANCELLATION)
    else:
        posterior = classified(model.lone_e_step(form), form)
    posterior = posterior.reshape(-1, posterior.shape[-1])[:, :slots]
    posterior = posterior if places is None else posterior[places]
    # A row of no weight may be impossible, and then its posterior may be NaN.
    return (jnp.where(posterior > 0, posterior, 0).T * weights)[None]


@light_program
def with_components(model: Model, other: Model, flags: AnyArray) -> Model:
    """Return `model`, with the components that `flags` `(slots,)` marks taken from `other`.

    The weights or transitions stay those of `model`. A wrapper with no axis of components hands the
    work on to the model inside it. A move keeps the components that it left alone in this way, and
    `select` swaps in wider ones. The components are the one field of the model that is a
    `Submodel`.
    """
    (field,) = (field for field in model.declared_fields() if isinstance(field.domain, Submodel))
    theirs = values_of(other)[field.name]
    if not field.axes:
        return model.with_parameters({field.name: with_components(field.values, theirs, flags)})

    def chosen(ours: Array, new: Array) -> Array:
        """Merge one array `(slots, ...)` of the components: `new` where flagged, else `ours`."""
        return jnp.where(jnp.expand_dims(flags, range(1, new.ndim)), new, ours)

    return model.with_parameters({field.name: jax.tree.map(chosen, field.values, theirs)})
