"""The `gaussian` family, and the form of it in which all structures share their programs.

A family says what to fit. Its `data_support` describes the data that it takes, so that the user's
arrays can be read and checked: here a table of real numbers, of any width. Its `block_start` makes
the first model of EM from a `Sample`, which holds rows `values` `(rows, d)` and the `weights`
`(k, rows)` of `k` groups of them. That model is a *stacked* `Gaussian` (`model.py`), whose arrays
have a first axis with a component for each group.

A *code* is one of mclust's names for what the components' covariances share, such as `"VEV"`, and a
`Structure` holds its letters as numbers (`structures.py`). The `PLAIN` codes amount to a *kind* of
covariance (full, diagonal or spherical) that is tied or not. The `ITERATED` ones need an M-step of
their own. A *prior* adds imaginary rows of a *target* covariance to each component (`prior.py`).
The option `prior` is their number, or `True` for the *weak* prior of one row.

Each code would compile programs of its own. So when `select` compares several, it asks
`sharing_programs_with` for `_any_structure`. That family's `_AnyStructure` models hold every
covariance as a full matrix, and the code as the array `letters`, so that one program serves all.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.tables.gaussian import covariance as covariances
from jaxprob.models.tables.gaussian.model import Gaussian
from jaxprob.models.tables.gaussian.prior import ShrinkingFamily, pooled_covariance
from jaxprob.models.tables.gaussian.structures import ITERATED, PLAIN, Structure
from jaxprob.numerics.columns import column_variances
from jaxprob.numerics.constraints.floors import variance_floor
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Sample
from jaxprob.protocol.capabilities import Adjusted, HasPriorOption, SharesPrograms
from jaxprob.protocol.family import Family
from jaxprob.protocol.parameters.fields import constant
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.support import MEASUREMENTS, Support
from jaxprob.runtime.errors import numeric_option, one_of
from jaxprob.runtime.numeric_options import is_number

# Programs are shared only among this many structures or more. Fewer are quicker in their own.
_FEWEST_SHARING = 3
# Programs are shared only up to this many columns. On more, each structure is quicker in its own.
_WIDEST_SHARING = 8


@dataclasses.dataclass(frozen=True)
class gaussian(ShrinkingFamily[Gaussian], SharesPrograms):
    """The family of `Gaussian` models, for data `(n, d)`.

    Args:
        covariance: `"full"`, `"diag"` or `"spherical"`; or one of mclust's 14 codes, such as
            `"VEV"`. Its letters say whether the volume, the shape and the orientation are equal
            among the components, varying, or the identity.
        tied: whether the components of a mixture share one covariance.
        prior: a number of rows, by which each component's covariance is drawn toward the pooled
            one within the groups. It may be traced. `True` is a weak prior, scaled to all the data,
            which keeps components from collapsing.

    >>> jp.fit(jax.random.key(0), jp.gaussian("diag"), [[0.0, 1.0], [2.0, 5.0]]).model.covariance
    Array([1., 4.], dtype=float32)
    """

    covariance: str = "full"
    tied: bool = False
    prior: Any = False
    # Whether `prior` is a number of rows. As `1 == True` in Python, a family with a prior of one
    # row would otherwise equal one with the weak prior.
    _is_pooled: bool = dataclasses.field(default=False, init=False)

    def __post_init__(self) -> None:
        """Check the options, and store `prior` as a flag or as a positive number of rows.

        A code already says what is shared, so it is refused together with `tied`. A prior of 0 rows
        becomes `False`. `_is_pooled` marks a number, since `1 == True` would otherwise make a prior
        of one row equal to the weak one.
        """
        one_of("covariance", self.covariance, (*covariances.STRUCTURES, *PLAIN, *ITERATED))
        one_of("tied", self.tied, (False, True))
        is_flag = isinstance(self.prior, bool | np.bool_)
        prior = bool(self.prior) if is_flag else numeric_option("prior", self.prior)
        vars(self).update(
            prior=prior if is_number(prior) else bool(prior), _is_pooled=is_number(prior)
        )
        if self.tied and self.covariance not in covariances.STRUCTURES:
            raise ValueError(f"{self.covariance!r} says what is shared: leave tied out")

    def __repr__(self) -> str:
        """Show the options, but `prior` only if there is one."""
        prior = f", prior={self.prior!r}" * (self.prior is not False)
        return f"gaussian(covariance={self.covariance!r}, tied={self.tied}{prior})"

    @property
    def _code(self) -> str:
        """The three-letter code that the options `covariance` and `tied` amount to.

        `PLAIN` maps codes to those pairs of options, and a `covariance` that is already a code is
        kept. Starts and the sharing of programs go by this, so both spellings act alike.
        """
        codes = (code for code, options in PLAIN.items() if options == (self.covariance, self.tied))
        return next(codes, self.covariance)

    def data_support(self) -> Support:
        return Support.of_table(MEASUREMENTS)

    def block_start(self, key: Array, sample: Sample) -> Gaussian:
        """Start each component from its group's mean and covariance, and give it any prior.

        A prior of some number of rows takes the covariance pooled within the groups as its target.
        The pooling needs the weights as rows of the data, and `sample.unit` is how many rows a
        weight of 1 stands for. `prior_of_a_start` gives such a prior's fields, and `_weak_prior`
        the weak one's target. `_in_structure` then makes the covariances obey an iterated code.
        Nothing is random, so `key` is unused.
        """
        kind, tied, structure = _options(self._code)
        mean, covariance = covariances.start(sample.values, sample.weights, kind, tied)
        pooled = partial(
            pooled_covariance, sample.values, sample.weights * sample.unit, kind == "full"
        )
        prior = self.prior_of_a_start(pooled, len(mean))
        prior = {"prior": _weak_prior(sample)} if self.prior is True else prior
        return _in_structure(Gaussian(mean, covariance, tied, structure, **prior), sample)

    def sharing_programs_with(self, others: Sequence[Family], width: int) -> Family:
        """Return this family as an `_any_structure` if that saves time, and otherwise as it is.

        `others` are the families that `select` compares, on data of `width` columns. Sharing pays
        on narrow data, if those that are Gaussians with the same `prior` have enough different
        codes. A family whose prior is a number of rows (`_is_pooled`) never shares.
        """
        codes = {
            other._code for other in others if type(other) is gaussian and other.prior is self.prior
        }
        if self._is_pooled or len(codes) < _FEWEST_SHARING or width > _WIDEST_SHARING:
            return self
        return _any_structure(np.array(Structure.of(self._code), working_dtype()), self.prior)


def _options(code: str) -> tuple[str, bool, str | None]:
    """Return the kind of covariance of `code`, and a `Gaussian`'s `tied` and `structure`.

    Starts and `plain_form` build a `Gaussian` from these. Only an iterated code gives a
    `structure`. It is diagonal if any of its letters is an I.
    """
    return (
        (*PLAIN[code], None) if code in PLAIN else ("diag" if "I" in code else "full", False, code)
    )


def _weak_prior(sample: Sample) -> Array:
    """Return the target `(k, d)` of `prior=True`: the data's variances, divided by `k**(2 / d)`.

    That is the spread of a component that fills one `k`-th of the data's volume. Groups with no
    rows do not count toward `k`, and get zeros, which mean no prior.
    """
    x, overall = sample.values, sample.weights.sum(0)
    variances = column_variances(x, overall)
    is_used = sample.weights.any(1)[:, None]
    return is_used * variances[None] / is_used.sum(dtype=x.dtype) ** (2 / x.shape[1])


def _in_structure(model: Gaussian, sample: Sample) -> Any:
    """Return a stacked start with the nearest covariances that obey its structure, if it has one.

    EM is only sure to gain from a model that obeys it. Each component counts by its group's weight.
    No variance counts as less than `floor`, the least that floating point resolves beside the mean.
    """
    if (structure := model._structure) is None:
        return model
    covariance, floor = model.covariance, variance_floor(model.mean**2)
    return model.with_ellipsoids(
        model.mean, structure.nearest(covariance, sample.weights.sum(1), covariance, floor)[0]
    )


@pytree
class _AnyStructure(Gaussian, Adjusted):
    """Full covariances, whose structure is an input to programs."""

    letters: Any = constant("real", 3, default=None)  # the `Structure`, as three numbers

    @property
    def _structure(self) -> Structure:
        """The `Structure` that the M-step imposes, from the first component's copy of `letters`.

        All the copies are equal. `Gaussian` reads its static code here instead, which would make
        each code a program of its own.
        """
        return Structure(*self.letters.reshape(-1, 3)[0])

    def plain_form(self) -> Gaussian:
        """Return the `Gaussian` components that the family of this code would have given.

        `select` returns those to the user. The full matrices, and any full target of a prior, are
        cut down to the code's own kind of covariance. The arrays must be concrete, and have a first
        axis of components.
        """
        kind, tied, structure = _options("".join("IEV"[int(letter)] for letter in self._structure))
        variances = np.diagonal(self.covariance, axis1=-2, axis2=-1)
        covariance: Any = {"spherical": variances[..., 0], "diag": variances}.get(
            kind, self.covariance
        )
        covariance = np.broadcast_to(covariance[:1], covariance.shape) if tied else covariance
        prior = self.prior
        if prior is not None and prior.ndim > 2 and kind != "full":
            prior = np.diagonal(prior, axis1=-2, axis2=-1)
        return Gaussian(self.mean, covariance, tied, structure, prior, self.prior_rows)


@dataclasses.dataclass(frozen=True)
class _any_structure(Family[_AnyStructure], HasPriorOption):
    """The family of `_AnyStructure` models, which stands in for a `gaussian` during `select`."""

    letters: Any  # (3,): the `Structure`. As a numeric option, it is an input to programs.
    prior: bool  # whether the components get the weak prior

    numeric_options = ("letters",)
    has_shrinkable_covariance = True

    @property
    def has_given_prior(self) -> bool:
        """Whether the user asked for the weak prior.

        A fit that races many starts otherwise adds a prior of its own, to keep components from
        collapsing.
        """
        return self.prior

    def data_support(self) -> Support:
        return Support.of_table(MEASUREMENTS)

    def block_start(self, key: Array, sample: Sample) -> _AnyStructure:
        """Start from full covariances, and fit them to the structure.

        A plain `gaussian` gives the means, the covariances and any weak prior. Each component gets
        a copy of `letters`, and `_in_structure` takes the nearest covariances that obey them.
        """
        plain = gaussian(prior=self.prior).block_start(key, sample)
        letters = jnp.broadcast_to(self.letters, (len(plain.mean), 3))
        model = _AnyStructure(plain.mean, plain.covariance, prior=plain.prior, letters=letters)
        return _in_structure(model, sample)
