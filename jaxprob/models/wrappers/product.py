"""Products: models of data with named *parts*, which are independent of each other.

The data is a dict, and so are the supports, the statistics and the draws. Nearly every method calls
the same method of each part's model, and gathers the results by name. Scores add. In a stacked
product, the model of every part has the stack's axis.

`Product` is the model, `_ProductEStep` its E-step, and `product` its family, which makes the
starts. Each holds its like for every part, in `parts`. The methods override those of `protocol/`:

- `data_support` and `covariate_support` describe the data. All parts read the same covariates.
- `block_e_step` prepares a *stack* of `k` components for blocks of rows. `form` says whether they
  may hold NaN, and which arithmetic to use. `hard` says what hard EM maximises over. The defaults,
  `COMPLETE` and `SOFT`, mean no NaN and ordinary EM.
- `infer` gives the log-densities, or *scores*, `(k, rows)`, and the `hidden` values that the other
  methods of the E-step need. `statistics` sums over a block under the `responsibilities`
  `(k, rows)`. `finish` converts the total for `block_m_step`, which gives the next stack.
- `sampler` gives a function that draws each row from the component that `component` `(rows,)`
  indexes. `fill` guesses the missing values of a block, and `fill_at_random` draws them.
- `mean_vector`, `covariance_matrix`, `marginal`, `condition` and `log_tails` see one component.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.protocol.blocks import Block, Sample, Values, covariates_of
from jaxprob.protocol.capabilities import Alignable, Restrictable, aligned
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard, Sampler
from jaxprob.protocol.family import Family
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.declared import Declared, Submodel
from jaxprob.protocol.parameters.fields import submodel
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.row_e_step import mean_points
from jaxprob.protocol.support import Support
from jaxprob.protocol.validation import checked_em_family

Parts = dict[str, Any]
"""Something for each part, by the part's name."""


def _total(terms: Iterable[Any]) -> Any:
    """Add up `terms`, which are the scores or the `Diagnostics` of the parts.

    The built-in `sum` would start from 0, to which `Diagnostics` cannot be added.
    """
    return functools.reduce(operator.add, terms)


def _keys_for(key: Array, parts: Parts) -> dict[str, Array]:
    """Split `key` into one for each part, in order of name, so the dict's order has no effect.

    The parts then draw, or start, independently of each other.
    """
    return dict(zip(sorted(parts), jax.random.split(key, len(parts)), strict=True))


def _part_of(sample: Sample, name: str) -> Sample:
    """Return `sample` with the values, and any `source`, of the part `name` alone.

    A sample holds the weighted rows from which a model is started or aligned. Its `source` holds
    all the rows of the data, for a model that keeps them.
    """
    source = sample.source and sample.source[name]
    return sample._replace(block=sample.block.part(name), source=source)


@pytree
class Product(Model, Alignable, Restrictable):
    """Independent models of named parts. Its data is a dict with the same keys.

    Attributes:
        parts: a dict of models.

    >>> row = jp.Product({"smokes": jp.Bernoulli([0.25]), "visits": jp.Poisson([2.0])})
    >>> jp.log_prob(row, {"smokes": [1, 0], "visits": [3, -1]}).shape
    (2,)
    """

    parts: Parts = submodel()

    def declared_fields(self) -> list[Declared]:
        """Declare each part as a field of its own name, which holds a model and adds no axis.

        The engine checks, counts and moves a model's parameters by this list.
        """
        if not isinstance(self.parts, Mapping) or not self.parts:
            raise TypeError("parts must be a dict of models, with at least one")
        return [Declared(name, part, Submodel(0), ()) for name, part in self.parts.items()]

    def with_parameters(self, parameters: Parts) -> "Product":
        """Return a copy in which the parts that `parameters` names have those new models.

        The engine moves a model's parameters through this, and a product's fields are its parts.
        """
        return Product(self.parts | parameters)

    def map_submodels(self, function: Callable[[Model, Any], Model], by_part: Parts) -> "Product":
        """Return a copy with `function(model, its entry of by_part)` as the model of each part.

        The engine hands each part its own setting in this way, such as a prior or the offsets that
        centre its columns.
        """
        return Product({name: function(part, by_part[name]) for name, part in self.parts.items()})

    def data_support(self) -> Parts:
        return {name: part.data_support() for name, part in self.parts.items()}

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        return _ProductEStep(self.parts, form, hard)

    def covariate_support(self) -> Support | None:
        """Describe the covariates that serve all the parts, or return `None` if none reads any.

        `covariates_of` joins the parts' descriptions, and raises if their numbers of covariates
        differ.
        """
        return covariates_of(*(part.covariate_support() for part in self.parts.values()))

    def block_m_step(self, statistics: Parts) -> tuple["Product", Diagnostics]:
        """Take each part's M-step on its own statistics, and join their `Diagnostics`.

        Those report faults, such as a variance on its floor, and become the status of the fit.
        """
        updates = {name: part.block_m_step(statistics[name]) for name, part in self.parts.items()}
        parts = {name: part for name, (part, _) in updates.items()}
        return Product(parts), _total(diagnostics for _, diagnostics in updates.values())

    def aligned_with(self, reference: "Product", sample: Sample | None) -> "Product":
        """Make what is arbitrary in each part, such as an order of classes, match `reference`.

        The bootstrap can then compare the two. The rows of any `sample` show which classes
        correspond.
        """

        def align(name: str, part: Model) -> Model:
            return aligned(part, reference.parts[name], sample and _part_of(sample, name))

        return Product({name: align(name, part) for name, part in self.parts.items()})

    def mean_vector(self) -> Array:
        """Return the means of the parts side by side, in order of name.

        The verb `mean` uses it. `mean_points` gives the mean of an angle as `E[exp(1j x)]`, so that
        a mixture can average it.
        """
        return jnp.concatenate([mean_points(self.parts[name]) for name in sorted(self.parts)])

    def covariance_matrix(self) -> Array:
        """Return a block-diagonal matrix, with the parts in order of name."""
        blocks = [self.parts[name].covariance_matrix() for name in sorted(self.parts)]
        return jax.scipy.linalg.block_diag(*blocks)

    def marginal(self, columns: Parts) -> "Product":
        """Keep the parts that `columns` names, each with the columns that are given for it.

        The result is the marginal distribution of those columns, which are a tuple of indices for
        each part.
        """
        return Product({name: self.parts[name].marginal(kept) for name, kept in columns.items()})

    def condition(self, columns: Parts, values: Values, rest: Parts) -> "Product":
        """Return the model of the columns `rest`, given the `values` of the known `columns`.

        Each argument is a dict by part. Only the parts that `rest` names are kept, and since they
        are independent, each is conditioned only on its own known columns.
        """

        def remainder(name: str) -> Model:
            if name in columns:
                return self.parts[name].condition(columns[name], values[name], rest[name])
            return self.parts[name]

        return Product({name: remainder(name) for name in rest})

    def log_tails(self, row: Any) -> Any:
        """Return the log-probabilities below and above each entry of each part, for residuals.

        `row` is a dict with a `(d,)` for each part. `markov.residuals` checks an HMM's emissions by
        the result.
        """
        return {name: part.log_tails(row[name]) for name, part in self.parts.items()}

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield each part's named parameters for `summary`, with its name in the place `at`."""
        for name, part in self.parts.items():
            yield from part.summary_arrays(at._replace(part=name))


class _ProductEStep(EStep):
    """The E-steps of the parts together. Scores add, and all else is a dict by the parts' names.

    Every part gets the same responsibilities. The `cancellation` is that of the worst part.
    """

    def __init__(self, models: dict[str, Model], form: Form, hard: Hard) -> None:
        """Build each part's E-step, and combine the figures by which a pass is planned.

        `row_cost` and `entry_cost` say how many numbers a row and each of its entries need, and
        size the blocks. `cancellation` is the factor by which a fast form magnifies rounding.
        """
        self.parts = parts = {
            name: model.block_e_step(form, hard) for name, model in models.items()
        }
        self.row_cost = sum(part.row_cost for part in parts.values())
        self.entry_cost = max(part.entry_cost for part in parts.values())
        factors = [part.cancellation for part in parts.values() if part.cancellation is not None]
        self.cancellation = functools.reduce(jnp.maximum, factors) if factors else None

    def infer(self, block: Block) -> tuple[Array, Parts]:
        results = {name: part.infer(block.part(name)) for name, part in self.parts.items()}
        hidden = {name: inferred for name, (_, inferred) in results.items()}
        return _total(scores for scores, _ in results.values()), hidden

    def statistics(self, hidden: Parts, responsibilities: Array) -> Parts:
        parts = self.parts.items()
        return {name: part.statistics(hidden[name], responsibilities) for name, part in parts}

    def finish(self, statistics: Parts) -> Parts:
        return {name: part.finish(statistics[name]) for name, part in self.parts.items()}

    def sampler(self, length: int | None) -> Sampler:
        """Return a sampler that draws every part from the same components, with a key for each.

        `length` is that of any sequences to draw, or `None` for single rows.
        """
        samplers = {name: part.sampler(length) for name, part in self.parts.items()}

        def draw(key: Array, component: Array, covariates: Array | None) -> Parts:
            keys = _keys_for(key, self.parts)
            return {
                name: sampler(keys[name], component, covariates)
                for name, sampler in samplers.items()
            }

        return draw

    def fill(self, hidden: Parts, responsibilities: Array) -> Parts:
        return {
            name: part.fill(hidden[name], responsibilities) for name, part in self.parts.items()
        }

    def fill_at_random(self, key: Array, hidden: Parts, component: Array) -> Parts:
        keys = _keys_for(key, self.parts)
        return {
            name: part.fill_at_random(keys[name], hidden[name], component)
            for name, part in self.parts.items()
        }


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class product(Family[Product]):
    """The family of `Product` models, with a family for each named part.

    In a mixture the parts are independent given the component, which is what relates them.

    >>> jp.product(visits=jp.poisson(), sex=jp.categorical(2))
    product(sex=categorical(levels=2, pseudocount=0.0), visits=poisson())
    """

    _parts: tuple[tuple[str, Family], ...]  # in order of name, as a tuple so that it is hashable

    def __init__(self, /, **parts: Family) -> None:
        """Check that EM fits each family, and hold them in order of name, as a hashable tuple."""
        if not parts:
            raise ValueError("a product needs at least one part, as in product(size=gaussian())")
        named = tuple((name, checked_em_family(parts[name])) for name in sorted(parts))
        object.__setattr__(self, "_parts", named)

    @property
    def parts(self) -> dict[str, Family]:
        """A copy of the families, by name."""
        return dict(self._parts)

    def __repr__(self) -> str:
        return f"product({', '.join(f'{name}={part!r}' for name, part in self._parts)})"

    def data_support(self) -> Parts:
        return {name: part.data_support() for name, part in self._parts}

    def component_count(self) -> int:
        """Return the most components that any part has, since a fit needs a row for each."""
        return max(part.component_count() for _, part in self._parts)

    def keeps_all_rows(self, values: Parts, count: int) -> Parts:
        """Return, by part, whether its model would hold all `count` rows, as a KDE does.

        `values` holds some of the rows, of which only the shapes matter.
        """
        return {name: part.keeps_all_rows(values[name], count) for name, part in self._parts}

    def start_features(self, block: Block, weights: Array) -> Array:
        """Return the features `(rows, f)` of all the parts side by side, under `weights` `(rows,)`.

        A mixture or an HMM runs k-means on them, to find the groups that its components start from.
        """
        features = [part.start_features(block.part(name), weights) for name, part in self._parts]
        return jnp.concatenate(features, 1)

    def covariate_support(self) -> Support | None:
        """Describe the covariates that serve all the parts, or return `None` if none reads any."""
        return covariates_of(*(part.covariate_support() for _, part in self._parts))

    def block_start(self, key: Array, sample: Sample) -> Product:
        """Return a stack of `k` first models, one for each row of `sample.weights` `(k, rows)`.

        Each part is started from its own values, under the same weights.
        """
        keys = _keys_for(key, self.parts)
        return Product(
            {
                name: part.block_start(keys[name], _part_of(sample, name))
                for name, part in self._parts
            }
        )
