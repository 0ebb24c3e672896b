"""What solvers return: a `Fit` with its `Status`, and the `Statistics` of one E-step.

Each M-step reports `Diagnostics`. `fitting/loop/state.py` turns the last of them into a status, and
`fitting/reporting.py` turns the status into warnings. A value is *concrete* if it is not traced.
The *floor* is the least variance that a component may have, which is set by the rounding of its
data.

A `Status` is a set of bits, of which each names one fault. A `Fit` may be a batch of fits, as under
`vmap`, and its arrays then have leading axes. `restarts` counts the starts that it tried, and
`restarts_at_best` those that reached its optimum.

The search among starts may end under a prior that keeps components from collapsing. Whether it does
is unknown under a trace, so a `Fit` holds the model without it, and the prior's fields apart in
`kept_prior`, as zeros if it was not needed (`kept_prior.py`). Reading `Fit.model` joins the two if
the prior is concrete and not zero.
"""

import copy
import dataclasses
import enum
import operator
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jax import Array

from jaxprob.protocol.parameters.fields import shown_as, static
from jaxprob.protocol.parameters.indexing import Batched
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.kept_prior import is_surely_unused, is_surely_used, with_fields
from jaxprob.runtime.errors import ConvergenceWarning, DegenerateFitWarning, warn
from jaxprob.runtime.printing import outline
from jaxprob.runtime.tracing import if_concrete, is_readable

M = TypeVar("M")


class Status(enum.IntFlag):
    """The bits of `Fit.status`. Several can be set, and zero means that all is well.

    `Fit.message` explains those that are set, and says what to do about them.

    >>> jp.Status(3)
    <Status.NOT_CONVERGED|ON_FLOOR: 3>
    """

    OK = 0
    NOT_CONVERGED = 1
    ON_FLOOR = 2
    EMPTY_COMPONENT = 4
    NOT_FINITE = 8
    INVALID_INPUT = 16
    UNIDENTIFIED = 32
    LIGHT_TAILS = 64
    COLLINEAR = 128
    SEPARATED = 256
    CONSTANT_RESPONSE = 512
    ROUNDED = 1024
    OVERPARAMETERIZED = 2048
    WEAK_PRIOR = 4096
    SPURIOUS = 8192


# What each bit means, and what to do about it, for warnings and for `Fit.message`.
_EXPLANATIONS = {
    Status.NOT_CONVERGED: (
        "the fit did not converge before its steps ran out: raise max_steps or tol, or go on with "
        "em(fit.model, x)"
    ),
    Status.ON_FLOOR: (
        "a variance sits on the floor, the least value allowed, so the likelihood is too high to "
        "trust: a column is constant or collinear with others, or a component has too few distinct "
        "rows; drop such columns, or use fewer components or a simpler covariance"
    ),
    Status.EMPTY_COMPONENT: (
        "a component is empty, so the data supports fewer than were asked for: use fewer "
        "components or another start"
    ),
    Status.NOT_FINITE: "the likelihood is not finite: check the start, and rescale extreme data",
    Status.INVALID_INPUT: "the data, weights or labels are invalid: call outside jit to see where",
    Status.UNIDENTIFIED: (
        "two or more sources look Gaussian, and those cannot be identified: any rotation of them "
        "fits as well (they have an excess kurtosis near 0); use fewer components or more rows, "
        "and check that each row is a sample"
    ),
    Status.LIGHT_TAILS: (
        "some sources have light tails (a negative excess kurtosis), and extended=False cannot "
        "separate those: use extended=True"
    ),
    Status.COLLINEAR: (
        "the covariates are collinear, with each other or with the intercept, in all the rows or "
        "in those of a component, so some coefficients are arbitrary: drop a constant or "
        "redundant covariate, and centre one such as a year before you take its powers"
    ),
    Status.SEPARATED: (
        "the covariates separate the responses or the classes perfectly, so some coefficients "
        "have no finite optimum, and were stopped where probabilities or rates reach about 0: "
        "drop or merge the covariate that does so"
    ),
    Status.CONSTANT_RESPONSE: (
        "a response is always 0, or a flag always 1, so its intercept has no finite optimum and "
        "its coefficients mean nothing: drop that column"
    ),
    Status.ROUNDED: (
        "some measurements or covariates lie so far from 0, beside their spread, that the working "
        "precision cannot hold them, the means or the coefficients, and the likelihood is not the "
        "optimum's: centre those columns before you take any powers, take the differences of a "
        "series, or enable float64"
    ),
    Status.OVERPARAMETERIZED: (
        "the parameters are not identified, so other values fit as well: a factor model needs "
        "(columns - rank)**2 >= columns + rank, and latent classes need fewer parameters than "
        "their items have patterns; use fewer factors or classes, or more columns"
    ),
    Status.WEAK_PRIOR: (
        "a component would have lost its rows, or collapsed onto a few until a variance reached "
        "the floor (the least allowed), so the fit kept a weak prior on the covariances: if a "
        "component is very small, use fewer; for plain maximum likelihood, pass a number of "
        "restarts"
    ),
    Status.SPURIOUS: (
        "this family owes its score to a component that is narrow around a few rows or values, so "
        "it is ranked lower than that score suggests"
    ),
}


# This is printed under a fit whose optimum only one of several starts reached.
_NO_AGREEMENT = (
    "\n  The work ran out before two starts agreed, so a better optimum may exist."
    "\n  Raise effort=, or restarts= if you gave it."
)


class Diagnostics(NamedTuple):
    """What an M-step found wrong with the model that it made. Those of several add with `+`.

    The diagnostics of a fit's last step go into its `Status`. Each field is an integer scalar, for
    all the components together, and may be traced.

    Attributes:
        floored: how many variances sit on the floor, or components have collapsed. Any at all sets
            `ON_FLOOR`.
        empty: how many components have next to no weight. Any at all sets `EMPTY_COMPONENT`.
        flags: any other bits of `Status`.

    >>> jp.protocol.Diagnostics(floored=1) + jp.protocol.Diagnostics(floored=2, empty=1)
    Diagnostics(floored=3, empty=1, flags=0)
    """

    floored: Any = 0
    empty: Any = 0
    flags: Any = 0

    def __add__(self, other: "Diagnostics") -> "Diagnostics":  # type: ignore[override]
        """Join the diagnostics of two M-steps: add their counts, and unite their flags."""
        return Diagnostics(
            floored=self.floored + other.floored,
            empty=self.empty + other.empty,
            flags=self.flags | other.flags,
        )


def status_of(converged: Any, diagnostics: Diagnostics, objective: Any) -> Any:
    """Return the bits of `Fit.status` at the end of a run, from NumPy or JAX scalars.

    `converged` says whether the stopping rule was met. `diagnostics` come from the last M-step, and
    count its floored variances and its empty components. `objective` is the last value of what the
    run maximised.
    """
    status = (
        int(Status.NOT_CONVERGED) * ~converged
        + int(Status.ON_FLOOR) * (diagnostics.floored > 0)
        + int(Status.EMPTY_COMPONENT) * (diagnostics.empty > 0)
        + int(Status.NOT_FINITE) * ~(abs(objective) < np.inf)
        + diagnostics.flags
    )
    return status.astype(jax.dtypes.canonicalize_dtype(int))


def explain(status: Array | int) -> str:
    """Return a concrete status in words, with the advice for each of its bits."""
    return "; ".join(_EXPLANATIONS[flag] for flag in Status(int(status))) or "converged"


def name_of(status: Array | int) -> str:
    """Return the names of the bits of a concrete status, such as `"not converged, on floor"`.

    It is the short form, for the title of a printed `Fit` and for the tables of `select`.
    """
    return str(Status(int(status)).name).lower().replace("_", " ").replace("|", ", ")


def warn_about(
    status: Array, wanted_convergence: bool, floor_cause: Callable[[], str | None] = lambda: None
) -> None:
    """Give a warning for each bit of a concrete `status`. A traced one gives none.

    Args:
        status: the bits of `Status`.
        wanted_convergence: whether `NOT_CONVERGED` deserves a warning.
        floor_cause: called only for `ON_FLOOR`. It may return the cause in words, which then
            replaces the general advice.
    """
    for flag in Status(if_concrete(int, status) or 0):
        if flag == Status.ON_FLOOR and (cause := floor_cause()):
            warn(
                f"a variance sits on the floor (the least allowed), because {cause}",
                DegenerateFitWarning,
            )
        elif flag != Status.NOT_CONVERGED:
            warn(explain(flag), DegenerateFitWarning)
        elif wanted_convergence:
            warn(explain(flag), ConvergenceWarning)


def _shown_model(fit: "Fit", model: M) -> M:
    """Return what `fit.model` reads as: the `model` that it holds, with any prior that it needs.

    This is the getter of that field. `with_fields` puts the arrays of `fit.kept_prior` into the
    model, if they are concrete and not zero.
    """
    prior = fit.kept_prior
    return with_fields(model, prior) if prior and is_surely_used(prior) else model


@pytree
class Fit(Batched, Generic[M]):
    """A fitted model, and how the solver got there.

    From `vmap` it is a batch, whose arrays have leading axes. `fits[i]` is then one of its fits.

    Attributes:
        model: the model after the last step.
        log_likelihood: its weighted total over the rows; a labelled row gives `log p(x, label)`.
        steps: how many steps were taken.
        history: `(max_steps,)`, the objective after each step. The last value fills the rest.
        converged: whether the stopping rule was met.
        status: the bits of `Status`.
        restarts: how many starts were tried.
        restarts_at_best: how many of them reached this optimum.
        made_with: which of `"weights"`, `"labels"` and `"covariates"` came with the data; `None` if
            that is unknown. `summary`, `standard_errors` and `bootstrap` ask for the same.
        fixed: `None`, or which entries the option `fixed=` held. Given this `Fit`, the standard
            errors, the bootstrap and the criteria allow for them. `fixed=` takes it back.
        kept_prior: private to fitting. A search leaves its prior there, as zeros if the status is
            not `WEAK_PRIOR`. Outside a trace, `model` includes it when it is needed.

    >>> fit = jp.fit(jax.random.key(0), jp.gaussian(), [1.0, 2.0, 6.0])
    >>> fit
    Fit: converged
      steps: 1
      log_likelihood: -6.57
      model: Gaussian
        mean: [3]
        covariance: [[4.667]]
    """

    model: M = shown_as(_shown_model)
    log_likelihood: Array
    steps: Array
    history: Array
    converged: Array
    status: Array
    restarts: Any = 1
    restarts_at_best: Any = 1
    made_with: tuple[str, ...] | None = static(default=None)
    fixed: Any = None
    kept_prior: Any = dataclasses.field(default=None, init=False)

    def __post_init__(self) -> None:
        """Store an empty `kept_prior` on the instance, where flattening the pytree looks for it."""
        vars(self)["kept_prior"] = None

    @property
    def _plain_model(self) -> M:
        """The model as the `Fit` holds it, without the `kept_prior`.

        Its structure is the same whether or not the prior was needed. So code that checks or copies
        a `Fit` reads this, and not `model`.
        """
        return vars(self)["model"]

    @property
    def _optimum(self) -> M:
        """The model whose objective the fit maximised, for a verb that goes on from it.

        The bootstrap and the standard errors take it. It differs from `model` only if the prior is
        not concrete, and then includes that prior, which may turn out to be zero.
        """
        if not self.kept_prior or is_surely_unused(self.kept_prior):
            return self._plain_model
        return with_fields(self._plain_model, self.kept_prior)

    def _shaped_as_model(self, like_optimum: M) -> M:
        """Empty the prior's fields in `like_optimum`, unless `Fit.model` includes them too.

        `like_optimum` is a tree of standard errors or of refits. It has the structure of
        `_optimum`, the model that was maximised, which under a trace includes the prior. This gives
        it the structure of the model that the user sees.
        """
        if not self.kept_prior or is_surely_used(self.kept_prior):
            return like_optimum
        return with_fields(like_optimum, dict.fromkeys(self.kept_prior))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The sizes of the axes that `vmap` has added, which are `()` for one fit."""
        return np.shape(self.status)

    @property
    def on_floor(self) -> Array:
        """Whether a variance sits on the floor, or columns are collinear within a component."""
        return self.status & int(Status.ON_FLOOR) != 0

    @property
    def has_empty_component(self) -> Array:
        """Whether a component has next to no weight."""
        return self.status & int(Status.EMPTY_COMPONENT) != 0

    @property
    def message(self) -> str:
        """The status in words; for a batch of fits, that of all of them together."""
        return explain(np.bitwise_or.reduce(np.asarray(self.status), axis=None))

    def _replace(self, **changes: Any) -> Self:
        """Return a copy with new values for some fields.

        A new `model` is taken to hold any prior that it needs, so the old `kept_prior` is dropped.
        """
        changed = copy.copy(self)
        vars(changed).update({"kept_prior": None} if "model" in changes else {}, **changes)
        return changed

    def _figures(self) -> dict[str, Any]:
        """Return the figures that `repr` prints above the model, by name.

        One concrete fit has its log-likelihood rounded, and shows its restarts if it had several.
        """
        total = self.log_likelihood
        is_one = is_readable(total) and not total.ndim
        figures = {
            "steps": self.steps,
            "log_likelihood": round(float(total), 2) if is_one else total,
        }
        if self.fixed is not None:
            figures["fixed"] = self.fixed
        if is_one and int(self.restarts) > 1:
            figures |= {"restarts": self.restarts, "restarts_at_best": self.restarts_at_best}
        return figures

    def __repr__(self) -> str:
        """Outline the status, the figures and the model. A batch gives a tally of its statuses.

        A note follows if only one of several starts reached the optimum.
        """
        title = "Fit"
        if is_readable(self.status):
            statuses, counts = np.unique(np.asarray(self.status), return_counts=True)
            names = [name_of(status) if status else "converged" for status in statuses]
            tally = "; ".join(f"{n:,} {name}" for n, name in zip(counts, names, strict=True))
            title += f"s {self.status.shape}: {tally}" if self.status.ndim else f": {names[0]}"
        text = outline(title, (self._figures() | {"model": self.model}).items())
        return text + _NO_AGREEMENT * self._is_unconfirmed()

    def _is_unconfirmed(self) -> bool:
        """Return whether this is one concrete fit, whose optimum only one of its starts reached.

        It must have tried several. `repr` then notes that a better optimum may exist.
        """
        counts = np.asarray(self.restarts) if is_readable(self.restarts) else np.ones(())
        return counts.ndim == 0 and int(counts) > 1 and int(self.restarts_at_best) == 1


@pytree
class Statistics:
    """What `e_step` returns. Those taken under the same model add with `+`.

    Attributes:
        log_likelihood: the weighted total over the rows.
        weight: the rows' total weight.
        sums: the sufficient statistics, in a form that is private to each family.

    >>> model = jp.Gaussian([0.0], [[1.0]])
    >>> float((jp.e_step(model, [1.0, 2.0]) + jp.e_step(model, [6.0])).weight)
    3.0
    """

    log_likelihood: Array
    weight: Array
    sums: Any

    def __add__(self, other: "Statistics") -> "Statistics":
        """Return the statistics of both sets of rows. Both must be taken under one model."""
        return jax.tree.map(operator.add, self, other)

    def __radd__(self, other: int) -> "Statistics":
        """Return these statistics for `0 + self`, so that the built-in `sum` can add several."""
        return self if other == 0 else NotImplemented
