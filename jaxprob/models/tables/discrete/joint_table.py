"""The general distribution over rows of levels: the model and its family.

A *cell* is one possible row of `d` levels. The model `JointTable` *lists* some cells in `m`
*slots*: `rows` `(m, d)`, with -1 in an unused slot, and their `log_probs` `(m,)`. Each of the
unlisted cells, or *vacancies*, has the one log-probability `log_unlisted`. `levels` is the number
of levels, for all columns or for each, and `pseudocount` is what fitting adds to every cell's
count. A slot's *mass* is its probability, and that of the vacancies is their total.

A *stack* is a model whose arrays have a first axis of `k` components. `_table` gives one as a
`Table` (`table.py`), which has the arithmetic, and `_with_table` turns that back into a model. A
`Table` has the logs `log_cells` and `log_vacancies` of its numbers of cells and of vacancies, and
flags `is_used` of its slots. The methods that fit and count get a stack. The moments, `marginal`
and `condition` get one component, and serve the *verbs* (the public functions), so they make a
stack of one and undo it. Accelerated EM measures and applies a `change`, which has the form of a
model but holds differences of the arrays.

The family `joint_table` has the options `levels` and `pseudocount`. It chooses the cells to list.
`is_number(pseudocount)` is false for a plain 0.0, for which no smoothing is compiled.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.tables.discrete import levels as level_tools
from jaxprob.models.tables.discrete.levels import LevelFamily
from jaxprob.models.tables.discrete.row_index import merge_repeats
from jaxprob.models.tables.discrete.table import Table, TableEStep
from jaxprob.numerics.algebra.linalg import diagonal_matrix, einsum, outer
from jaxprob.numerics.constraints.bijectors import Free
from jaxprob.numerics.constraints.domains import Domain, Fixed
from jaxprob.numerics.constraints.requirements import require, require_distributions
from jaxprob.numerics.functions.logspace import normalize, ratio, safe_log
from jaxprob.numerics.precision import largest_exact_integer, working_dtype
from jaxprob.protocol.blocks import Block, Columns, Sample
from jaxprob.protocol.capabilities import Restrictable
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import Model, as_stack
from jaxprob.protocol.parameters.declared import Declared, excess_of, refined
from jaxprob.protocol.parameters.fields import constant, parameter, static, strength
from jaxprob.protocol.parameters.parametric import Masks
from jaxprob.protocol.parameters.pytree import pytree, unstack
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import Support
from jaxprob.runtime.errors import level_counts
from jaxprob.runtime.numeric_options import is_number
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import namespace
from jaxprob.runtime.types import AnyArray

# A table this small lists every cell, however few rows it saw.
_SMALL_TABLE = 4096


@pytree
class JointTable(Model, Restrictable):
    """One probability for each whole row. Rows that are not listed share one.

    Probabilities are kept as logarithms, since those of wide rows underflow.

    Attributes:
        rows: `(m, d)`, the listed rows, each once. A row of -1 is an unused slot.
        log_probs: `(m,)`.
        log_unlisted: `()`, that of any one row that is not listed.
        levels: how many levels every column has, or a number for each column.
        pseudocount: what fitting adds to the count of every possible row.

    >>> same = jp.JointTable([[0, 0], [1, 1]], np.log([0.25, 0.75]), -np.inf, levels=2)
    >>> jp.impute(same, [[0, -1], [-1, -1]]).tolist()
    [[0, 0], [1, 1]]
    """

    rows: Array = constant("real", "m", "d")
    log_probs: Array = parameter("real", "m")
    log_unlisted: Array = parameter("real")
    levels: int | tuple[int, ...] = static()
    pseudocount: Any = strength()

    def __post_init__(self) -> None:
        """Check `levels`, and hold it as a number or a tuple, which can be hashed."""
        super().__post_init__()
        object.__setattr__(self, "levels", level_counts(self.levels))

    @property
    def probs(self) -> Array:
        """The probabilities `(m,)` of the listed `rows`, for users, summaries and the moments."""
        return _probabilities(self.log_probs)

    @property
    def _sizes(self) -> tuple[int, ...]:
        """The number of levels of each column, as a tuple even if `levels` is one number for all.

        A `Table` takes them so, and their product is the number of cells.
        """
        return _column_sizes(self.levels, self.rows.shape[-1])

    @property
    def _table(self) -> Table:
        """This stack as a `Table`, on which the E-step, the M-step and marginals do their work."""
        return Table(self.rows, self.log_probs, self.log_unlisted, self._sizes)

    def declared_fields(self) -> list[Declared]:
        """List the fields with their domains and axes, from which checks and moves are derived.

        `rows` is never fitted, and must be as wide as `levels` if that has a number for each
        column. `refined` gives it that domain and those axes, in place of the declared ones.
        """
        width = len(self.levels) if isinstance(self.levels, tuple) else "d"
        return refined(super().declared_fields(), rows=(Fixed(Domain()), ("m", width)))

    def check_values(self) -> None:
        """Raise unless each slot is unused or holds a distinct valid cell, and the total is 1.

        Verbs check the models that they receive by this, on NumPy arrays with any leading axes.
        """
        rows, is_used = self.rows, self.rows[..., 0] >= 0
        is_level = (rows >= 0) & (rows < np.array(self._sizes)) & (rows == rows.round())
        require("rows", rows, np.where(is_used[..., None], is_level, rows == -1), "levels")
        for table in rows.reshape(-1, *rows.shape[-2:]):
            used = table[table[:, 0] >= 0]
            if len({row.tobytes() for row in used}) < len(used):
                raise ValueError("rows must list each row once")
        require_distributions("the probabilities", self._masses(np))

    def _masses(self, xp: Any) -> AnyArray:
        """Return the probabilities `(..., m + 1)` of each slot, and then of all vacancies together.

        The checks need them to sum to 1, and accelerated EM weighs a change by them. `xp` is
        `numpy` or `jax.numpy`.
        """
        is_used, log_cells = self.rows[..., 0] >= 0, sum(map(math.log, self._sizes))
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            # `unlisted` is the share of all the cells that are vacancies.
            unlisted = xp.maximum(1 - is_used.sum(-1) * math.exp(-log_cells), 0)
            mass = xp.exp(self.log_unlisted + log_cells + xp.log(unlisted))
            listed = xp.where(is_used, xp.exp(self.log_probs), 0)
        return xp.concatenate([listed, mass[..., None]], axis=-1)

    def with_normalized_probabilities(self) -> "JointTable":
        """Divide the probabilities by their total, unless that is 1 to within rounding.

        Verbs call this on the models they receive, since users type probabilities to a few
        decimals. `excess_of` gives the divisor, or `None` if none is needed.
        """
        xp = namespace(self)
        table = jax.tree.map(xp.asarray, self)
        # The logarithms of wide rows are large, and round coarsely.
        excess = excess_of(table._masses(xp).sum(-1), rounding=1e-4)
        if excess is None:
            return self
        logs = table.log_probs - xp.log(excess)[..., None], table.log_unlisted - xp.log(excess)
        return self._with_table(Table(self.rows, *logs, self._sizes))

    def data_support(self) -> Support:
        """Describe the data that it takes: `d` columns of levels that floats hold exactly."""
        return _held_in_floats(Support.of_levels(self.levels, self.rows.shape[-1]))

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Return the E-step that scores and counts rows under this stack.

        `form.missing` says whether values may be missing, and `hard.missing` whether hard EM fills
        them in. The defaults `COMPLETE` and `SOFT` set neither flag.
        """
        return TableEStep(self._table, form, hard)

    def block_m_step(self, statistics: tuple[Array, Array]) -> tuple["JointTable", Diagnostics]:
        """Set each cell's probability in proportion to its expected count plus `pseudocount`.

        `statistics` holds the counts of the slots `(k, m)`, and that of all vacancies together
        `(k,)`, which they share evenly. A table with no counts keeps its probabilities. The result
        is the next stack, and empty diagnostics.
        """
        table, (listed, unlisted) = self._table, statistics
        extra = jnp.zeros_like(unlisted) + self.pseudocount
        log_listed = jnp.where(table.is_used, safe_log(listed + extra[:, None]), -jnp.inf)
        log_per_vacancy = jnp.where(
            table.log_vacancies > -jnp.inf, safe_log(unlisted) - table.log_vacancies, -jnp.inf
        )
        log_unlisted = (
            jnp.logaddexp(log_per_vacancy, safe_log(extra))
            if is_number(self.pseudocount)
            else log_per_vacancy
        )
        counts = Table(jax.lax.stop_gradient(self.rows), log_listed, log_unlisted, table.sizes)
        return self._with_table(counts.normalized(table)), Diagnostics()

    def _with_table(self, table: Table) -> "JointTable":
        """Return the model of `table`, which may have fewer columns, with this pseudocount.

        The M-step, the moves, marginals and conditioning all work on a `Table`, and return through
        this.
        """
        levels = self.levels if isinstance(self.levels, int) else table.sizes
        # The attribute shows one number, while `vars` has the copy that each component holds.
        pseudocount = vars(self)["pseudocount"]
        return JointTable(table.rows, table.log_probs, table.log_unlisted, levels, pseudocount)

    def prior_log_density(self) -> Array | float:
        """Return what fits add to the log-likelihood, so that the smoothed M-step is optimal.

        Up to a constant, it is `pseudocount * sum(log p)` over all cells. With `q = p * cells`, it
        is taken as `-pseudocount * sum(q - 1 - log q)`. That is zero for the uniform table, so it
        is of ordinary size however many cells exist. From `2**24` cells up, only the listed ones
        are summed.
        """
        if not is_number(self.pseudocount):
            return 0.0
        table = self._table

        def deviance(log_probs: Array) -> Array:
            """Return `q - 1 - log q`, where `q` is a cell's probability over the uniform one."""
            log_ratio = log_probs + table.log_cells
            return jnp.expm1(log_ratio) - log_ratio

        total = jnp.where(table.is_used, deviance(self.log_probs), 0).sum(1)
        if table.log_cells < math.log(2**24):
            vacancies = jnp.exp(table.log_vacancies)
            total += jnp.where(vacancies > 0, vacancies * deviance(self.log_unlisted), 0)
        return -(self.pseudocount * jnp.where(self.pseudocount == 0, 0, total)).sum()

    def standardized_change(self, change: "JointTable") -> "JointTable":
        """Return `change` in standard errors of one row, by which acceleration measures steps.

        Each log-probability's change is multiplied by the root of its mass, as in Fisher's metric.
        All the other arrays of the result are zeros.
        """
        roots = jnp.sqrt(self._masses(jnp))
        logs = change.log_probs * roots[:, :-1], change.log_unlisted * roots[:, -1]
        zeros = jax.tree.map(jnp.zeros_like, self)
        return zeros._with_table(Table(zeros.rows, *logs, self._sizes))

    def moved_by(self, change: "JointTable") -> "JointTable":
        """Add `change` to the log-probabilities, by at most 1 each, and normalise them again.

        Accelerated EM takes its extrapolated step by this. `moved_by_free` adds and normalises.
        """
        moves = {"log_probs": change.log_probs, "log_unlisted": change.log_unlisted}
        return self.moved_by_free(lambda name, _: jnp.clip(moves[name], -1, 1))

    def moved_by_free(self, free: Free) -> "JointTable":
        """Return the model moved by unconstrained parameters, which gradient fits work in.

        `free(name, shape)` gives those of each field. They are added to the log-probabilities,
        which are then normalised again. Any leading axes are flattened into one stack for that, and
        restored.
        """
        listed = self.log_probs + free("log_probs", self.log_probs.shape)
        unlisted = self.log_unlisted + free("log_unlisted", self.log_unlisted.shape)
        rows = self.rows.reshape(-1, *self.rows.shape[-2:])
        table = Table(rows, listed.reshape(rows.shape[:2]), unlisted.ravel(), self._sizes)
        stacked = self._with_table(table.normalized(table))
        return jax.tree.map(lambda new, old: new.reshape(old.shape), stacked, self)

    def with_fixed_entries(self, source: "JointTable", masks: Masks) -> "JointTable":
        """Put back the fixed probabilities of `source`, and have the others share what is left.

        The listed rows and the unlisted ones form one distribution, although they are two fields.
        """
        is_listed = jnp.broadcast_to(masks.get("log_probs", False), self.log_probs.shape)
        is_unlisted = jnp.broadcast_to(masks.get("log_unlisted", False), self.log_unlisted.shape)
        is_fixed = jnp.concatenate([is_listed, is_unlisted[..., None]], -1)
        left, taken = (jnp.where(is_fixed, 0, each._masses(jnp)).sum(-1) for each in (source, self))
        shift = safe_log(ratio(left, taken, 1.0))
        return self.with_parameters(
            {
                "log_probs": jnp.where(
                    is_listed, source.log_probs, self.log_probs + shift[..., None]
                ),
                "log_unlisted": jnp.where(
                    is_unlisted, source.log_unlisted, self.log_unlisted + shift
                ),
            }
        )

    def fixed_parameter_count(self, masks: Mapping[str, Array]) -> Array:
        """Count the cells whose probability is fixed, but for the last one of a table."""
        cells, is_used = float(math.prod(self._sizes)), self.rows[..., 0] >= 0
        listed = (masks.get("log_probs", False) & is_used).sum(-1)
        unlisted = masks.get("log_unlisted", False) * (cells - is_used.sum(-1))
        return jnp.minimum(listed + unlisted, cells - 1).sum()

    def free_parameter_count(self) -> float:
        """Count `cells - 1` for each table of the stack, for BIC; inf from `2**100` cells up."""
        cells = math.prod(self._sizes)
        return len(self.rows) * (float(cells) - 1) if cells < 2**100 else math.inf

    def mean_vector(self) -> Array:
        """Return the mean `(d,)` of a row, with the levels 0, 1, 2, ... taken as numbers."""
        return as_stack(self)._moments()[0][0]

    def covariance_matrix(self) -> Array:
        """Return the covariance `(d, d)` of a row, with the levels taken as numbers."""
        return as_stack(self)._moments()[1][0]

    def marginal(self, columns: Columns) -> "JointTable":
        """Return the table of `columns` alone, by summing over the other columns."""
        return unstack(self._with_table(as_stack(self)._table.project(columns)))

    def condition(self, columns: Columns, values: Array, rest: Columns) -> "JointTable":
        """Return the table of the columns `rest`, given that `columns` hold `values`.

        `project` keeps the cells that agree with the `evidence`, and those are then normalised. If
        none of them can occur, the result is uniform.
        """
        evidence = jnp.full(self.rows.shape[-1], jnp.nan, float).at[np.array(columns)].set(values)
        table = as_stack(self)._table.project(rest, evidence)
        return unstack(self._with_table(table.normalized(table.uniform())))

    def _moments(self) -> tuple[Array, Array]:
        """Return the means `(k, d)` and the covariances `(k, d, d)` of a stack.

        They treat the levels 0, 1, 2, ... as numbers, and serve `mean_vector` and
        `covariance_matrix`. The table is split into a uniform one, in which every cell has a
        vacancy's probability, and the `excess` of each listed cell over that. The moments of the
        first have a closed form.
        """
        table, sizes = self._table, np.array(self._sizes, self.rows.dtype)[None]
        uniform = jnp.exp(self.log_unlisted + table.log_cells)[:, None]
        excess = jnp.where(table.is_used, self.probs - jnp.exp(self.log_unlisted)[:, None], 0)
        mean = uniform * (sizes - 1) / 2 + einsum("km,kmd->kd", excess, self.rows)
        offset, deviations = (sizes - 1) / 2 - mean, self.rows - mean[:, None]
        scatter = diagonal_matrix(jnp.asarray(sizes**2 - 1) / 12) + outer(offset, offset)
        listed = einsum("kmi,kmj->kij", excess[..., None] * deviations, deviations)
        return mean, uniform[..., None] * scatter + listed

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield the probability of each slot for `summary`, with intervals between 0 and 1.

        `at` knows the user's names of the levels, which label each slot by its cell.
        """
        yield at.table("probability", self.probs, self._cell_names(at.levels(self))).within("unit")

    def _cell_names(self, levels: list[list[Any]]) -> list[Any]:
        """Return a label for each slot in a summary: the names of its levels, joined by commas.

        `levels` has the names of each column's levels. The components are taken to list the same
        cells, so the first one's are read. Rows that are not NumPy's, such as traced ones, are only
        numbered.
        """
        if not isinstance(self.rows, np.ndarray):
            return list(range(self.rows.shape[-2]))
        rows = self.rows.reshape(-1, *self.rows.shape[-2:])[0].astype(int)
        return [
            "unused"
            if row[0] < 0
            else ", ".join(str(names[code]) for names, code in zip(levels, row, strict=True))
            for row in rows
        ]


def _held_in_floats(support: Support) -> Support:
    """Return the description of the data, `support`, if floats can hold all its levels exactly.

    Otherwise raise, since a table keeps its listed `rows` as floats.
    """
    if support.values.needs_integers:
        raise ValueError(
            f"a joint table lists its rows in {working_dtype()}, so a column can have at most "
            f"{largest_exact_integer():,} levels, not {np.max(support.values.levels):,}: number "
            "the levels that occur from 0, or enable float64"
        )
    return support


def _column_sizes(levels: int | tuple[int, ...], d: int) -> tuple[int, ...]:
    """Return the number of levels of each of `d` columns.

    `levels` is one number for all the columns, or has one for each already. The product of the
    result is the number of cells.
    """
    return levels if isinstance(levels, tuple) else (levels,) * d


class joint_table(LevelFamily[JointTable]):
    """The family of `JointTable` models, for whole numbers `(n, d)` from 0.

    A table with more than 4,096 cells, and more cells than rows, lists only the rows it saw. It
    lists an incomplete row as if each missing value were its column's commonest level.

    Args:
        levels: how many levels every column has, or a sequence with a number for each column.
        pseudocount: added to the count of every possible row. At 0, an unseen row scores `-inf`.

    >>> fit = jp.fit(jax.random.key(0), jp.joint_table(2), [[0, 1], [0, 1], [1, 0], [1, 1]])
    >>> np.exp(jp.log_prob(fit.model, [[0, 1], [0, 0]])).round(2).tolist()
    [0.5, 0.0]
    """

    def data_support(self) -> Support:
        """Describe the data that it takes: columns of `levels`, which floats must hold exactly."""
        return _held_in_floats(super().data_support())

    def keeps_all_rows(self, block: Array, count: int) -> bool:
        """Return whether the table lists the data's `count` rows, because its cells are too many.

        They are too many if they outnumber both the rows and `_SMALL_TABLE`. Otherwise every cell
        is listed. `block` is some of the data, and gives only the number of columns. If the answer
        is yes, the start gets all of the rows, as `Sample.source`.
        """
        sizes = _column_sizes(level_counts(self.levels), block.shape[1])
        return math.prod(sizes) > max(_SMALL_TABLE, count)

    def block_start(self, key: Array, sample: Sample) -> JointTable:
        """Return a first stack, whose listed cells have the probabilities of independent columns.

        `sample.weights` `(k, rows)` gives each component's group of rows, whose smoothed
        frequencies `(k, levels, d)` are `independent`. `sample.source` is `None` if every cell can
        be listed. Otherwise it holds all `n` rows of the data, and the distinct ones are listed,
        with each missing value as its column's commonest level.

        A tenth of the probability is spread evenly over the listed cells, since EM never leaves a
        zero. One M-step, as if each component had `n / k` rows, then applies the pseudocount. The
        start needs no random `key`.
        """
        n, d, k = sample.size, sample.values.shape[1], len(sample.weights)
        levels = level_counts(self.levels)
        sizes = _column_sizes(levels, d)
        independent = level_tools.start(
            sample.values, sample.weights, level_tools.valid_levels(levels, d)
        )
        if sample.source is None:
            # List every cell: the levels of cell i are the digits of i, in the bases `sizes`.
            places = np.cumprod((*sizes[1:], 1)[::-1])[::-1]
            cells = jnp.arange(math.prod(sizes))[:, None] // places[None] % np.array(sizes)[None]
            rows = cells.astype(independent.dtype)
        else:
            commonest = einsum("k,kld->ld", sample.weights.sum(1), independent).argmax(0)[None]
            rows = merge_repeats(jnp.where(jnp.isnan(sample.source), commonest, sample.source))[0]
        is_used = rows[None, :, 0] >= 0
        scores = level_tools.LevelEStep(independent, COMPLETE, SOFT).infer(Block(rows))[0]
        shares = normalize(jnp.where(is_used, scores, -jnp.inf), 1)[0]
        shares = 0.9 * shares + 0.1 * ratio(
            is_used.astype(rows.dtype), is_used.sum(dtype=rows.dtype)
        )
        nothing = jnp.zeros(k, rows.dtype)
        shell = JointTable(
            rows=jnp.broadcast_to(rows, (k, *rows.shape)),
            log_probs=safe_log(shares),
            log_unlisted=nothing - jnp.inf,
            levels=levels,
            pseudocount=self.pseudocount,
        )
        return shell.block_m_step((shares * (n / k), nothing))[0]


@program
def _probabilities(log_probs: Array) -> Array:
    """Return `exp(log_probs)`, for the property `probs`.

    `@program` compiles it through the package's own cache of programs, as `jax.jit` would.
    """
    return jnp.exp(log_probs)
