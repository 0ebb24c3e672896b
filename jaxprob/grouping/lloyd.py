"""Lloyd's steps on a small sample, with missing values, weights and partial labels.

The components of a model start from the groups that k-means finds. A step gives each row to its
nearest centre, and moves each centre to the mean of its rows. `group` `(rows,)` is the number of
each row's group, and `members` `(k, rows)` is the weight that each group takes from each row. A
`Clustering` holds the `centers` `(k, features)`, the `group`, and the `inertia`, which is the
weighted sum of squared distances to the centres.

`Points` holds the rows for this and for the other files of the folder:

- `values` `(features, rows)` has zeros for what is missing. `observed` has ones where a value is
  there, and is `None` if it is known that all are.
- `norms` and `weights` `(rows,)` are the rows' squared lengths and their weights.
- `labels` `(rows,)` is the group that a row must be in, or negative. `emphasis` `(rows,)` is a
  factor by which labelled rows pull harder on the centres. Both are `None` without labels.

The code runs in NumPy or inside a program (`placement.py`), and `namespace()` gives NumPy or
`jax.numpy` to suit. `ratio(a, b, otherwise)` is `a / b`, or `otherwise`, by default 0, where `b` is
zero. `first_max(scores, axis)[0]` is an argmax.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.columns import column_means
from jaxprob.numerics.execution.namespaces import is_numpy
from jaxprob.numerics.functions.logspace import first_max, ratio
from jaxprob.runtime.tracing import certainly, namespace, while_loop

# Up to this many features, distances are found without cancellation. One far outlier can leave
# all the other rows close together, and a matrix product in float32 would not tell them apart.
_NARROW = 8
# This is added to each feature's share of variance within the labelled classes. A few labelled rows
# can agree by accident, so no feature is stretched without bound.
_LEAST_WITHIN_SHARE = 0.1


class Clustering(NamedTuple):
    """The result of some of Lloyd's steps."""

    centers: Any  # (groups, features)
    group: Any  # (rows,): the number of each row's group
    inertia: Any  # the weighted sum of squared distances to the centres, before their last move

    def beats(self, other: "Clustering") -> Any:
        """Return whether this clustering is tighter than `other` by more than rounding.

        Seeding and swaps keep their best clustering by this test. Equal partitions differ by
        rounding alone, which must not decide their order. An infinite inertia marks a clustering
        that has no rows yet, which any other beats.
        """
        return (self.inertia < 0.9999 * other.inertia) | (other.inertia == np.inf)


class Points(NamedTuple):
    """The rows that k-means groups. They lie along the last axis of every array."""

    values: Any  # (features, rows), with zeros for what is missing
    observed: Any  # (features, rows), as ones and zeros; `None` if nothing is missing
    norms: Any  # (rows,): the squared length of each row
    weights: Any  # (rows,)
    labels: Any  # (rows,): the group that a row must be in, or negative; `None` without labels
    emphasis: Any  # (rows,): a factor on the weights, for the centres alone; `None` without labels

    @classmethod
    def of(cls, features: Any, weights: Any, labels: Any, k: int) -> "Points":
        """Prepare centred `features` `(rows, f)` for at most `k` groups.

        `weights` and any `labels` are `(rows,)`, and NaN marks a missing feature. With `labels`,
        the features that tell the labelled classes apart are stretched first.
        """
        xp, emphasis = namespace(), None
        if labels is not None:
            features = _stress_class_differences(features, weights, labels, k)
            # However few, labelled rows pull as hard as the rest, so groups stay with their class.
            share = ratio(weights.sum(), weights.sum(where=labels >= 0))
            emphasis = xp.where(labels >= 0, share, 1)
        values, observed = features.T, None
        if is_numpy(values) and len(values) <= _NARROW:
            # Float64 keeps the distances between close rows from cancelling.
            values = np.ascontiguousarray(values, np.float64)
        if not certainly(~(is_nan := xp.isnan(values)).any()):
            values, observed = xp.where(is_nan, 0, values), (~is_nan).astype(values.dtype)
        norms = (values**2).sum(0)
        return cls(values, observed, norms, weights, labels, emphasis)

    def distances(self, centers: Any) -> Any:
        """Return the squared distances `(centers, rows)`, over the observed features.

        `centers` is `(centers, features)`. Lloyd's steps give each row to the nearest, and seeding
        draws rows by these distances. Up to `_NARROW` features are taken without cancellation,
        since one far outlier can leave all the other rows too close together for a product in
        float32.
        """
        xp, (values, observed) = namespace(), self[:2]
        if len(values) <= _NARROW and not is_numpy(values):
            # Written out, these fuse into one kernel. NumPy takes the product in float64 instead.
            squares = [(x[None] - centers[:, i, None]) ** 2 for i, x in enumerate(values)]
            if observed is not None:
                squares = [each * seen[None] for each, seen in zip(squares, observed, strict=True)]
            return sum(squares[1:], squares[0])
        # Otherwise the square is expanded, as `|x|**2 - 2 c.x + |c|**2`.
        squares = centers**2
        squared = matmul(-2 * centers, values)
        squared += self.norms[None]
        squared += squares.sum(1, keepdims=True) if observed is None else matmul(squares, observed)
        return xp.maximum(squared, 0)

    def means(self, members: Any, otherwise: Any) -> Any:
        """Return the centres `(k, features)` of the groups that have these `members`.

        Where a group has no weight on any observed value of a feature, its centre is `otherwise`.
        """
        if self.observed is None:
            return ratio(matmul(members, self.values.T), members.sum(1, keepdims=True), otherwise)
        return ratio(matmul(members, self.values.T), matmul(members, self.observed.T), otherwise)

    def emphasized(self, members: Any) -> Any:
        """Return `members`, with the further weight that labelled rows have on the centres.

        The centres are the means under these weights, so that a few labelled rows keep a group with
        its class.
        """
        return members if self.emphasis is None else members * self.emphasis[None]

    def members(self, group: Any, k: int) -> Any:
        """Return the weight `(k, rows)` that each group takes from each row.

        `group` `(rows,)` names one of `k` groups for each row, which takes its whole weight. A row
        with a negative number goes to none.
        """
        return (group[None] == namespace().arange(k)[:, None]) * self.weights[None]

    def deviations(self, centers: Any, group: Any) -> Any:
        """Return `(rows, features)`: each row less its group's centre, or zero where missing.

        The groups' scatters and longest axes are found from these.
        """
        differences = self.values.T - centers[group]
        return differences if self.observed is None else differences * self.observed.T

    def along(self, axes: Any, centers: Any) -> Any:
        """Return `(k, rows)`: each row's offset from each of `centers`, times that centre's axis.

        `axes` and `centers` are `(k, features)`. Missing features add nothing. `moves.py` judges
        from these coordinates whether a group is skewed or flat along its axis.
        """
        offsets = axes * centers
        if self.observed is None:
            return matmul(axes, self.values) - offsets.sum(1, keepdims=True)
        return matmul(axes, self.values) - matmul(offsets, self.observed)

    def refined(self, centers: Any, is_used: Any, steps: Any) -> Clustering:
        """Take so many of Lloyd's `steps` from `centers`, or stop sooner once no row moves.

        Only the centres that `is_used` flags take rows. A labelled row stays in the group of its
        label.
        """
        xp = namespace()

        def refine(state: tuple[Any, Clustering]) -> tuple[Any, Clustering]:
            """Take one step, and leave no steps to go if every row kept its group.

            The state is the number of steps that are left, and the clustering so far.
            """
            steps_left, now = state
            distances = self.distances(now.centers)
            group = first_max(xp.where(is_used[:, None], -distances, -np.inf), 0)[0]
            if self.labels is not None:
                group = xp.where(self.labels >= 0, self.labels, group)
            members = self.members(group, len(centers))
            moved = self.means(self.emphasized(members), now.centers)
            steps_left = (steps_left - 1) * (group != now.group).any()
            return steps_left, Clustering(moved, group, (members * distances).sum())

        first = xp.asarray(steps, np.int32), self.unassigned(centers)
        return while_loop(lambda state: state[0] > 0, refine, first)[1]

    def unassigned(self, centers: Any) -> Clustering:
        """Return a clustering with these `centers` and no rows, which any other beats.

        It is the first state of a loop that keeps the best so far.
        """
        xp = namespace()
        group = xp.full(len(self.weights), -1, np.int32)
        return Clustering(centers, group, xp.full((), np.inf, centers.dtype))


def _stress_class_differences(features: Any, weights: Any, labels: Any, k: int) -> Any:
    """Stretch the features that vary little within a labelled class, so others cannot mislead.

    `features` is `(rows, f)` and centred, and a label below 0 marks an unlabelled row. Each feature
    is divided by the root of `within / total + _LEAST_WITHIN_SHARE`, where those are its variances
    within the classes and over all the rows.
    """
    members = (labels[None] == namespace().arange(k)[:, None]) * weights[None]
    # A label past the groups is that of the noise, whose rows have no weight here.
    residuals = features - column_means(features, members)[labels.clip(0, k - 1)]
    total = column_means(features**2, weights)
    within = column_means(residuals**2, members.sum(0), total)
    return features * ((ratio(within, total, 1.0) + _LEAST_WITHIN_SHARE) ** -0.5)[None]
