"""The arithmetic and the E-step of the joint tables of `joint_table.py`.

A *cell* is one possible row of `d` levels, and `sizes` has the number of levels of each column.
There may be far too many cells to store, so a table *lists* some of them in `m` *slots*, each with
its own probability. A slot whose row is -1 is unused. All the unlisted cells, or *vacancies*, have
one and the same probability. Probabilities and numbers of cells are kept as logarithms, since those
of wide rows would underflow and overflow.

A `Table` is a stack of `k` tables, one for each component. It holds the listed cells `rows`
`(k, m, d)`, their `log_probs` `(k, m)`, the log-probability `log_unlisted` `(k,)` of any one
vacancy, and `sizes`. `is_used` `(k, m)` flags the slots that list a cell, and `log_masses`
`(k, m + 1)` has the log-probability of each slot, and then of all vacancies together.

`TableEStep` does the work of such a `table` on blocks of data `(rows, d)`, which have NaN for
missing values only if `form.missing`. Its hidden variable is the slot that holds a row, where the
index `m` stands for all the vacancies. `infer` gives the *scores*, which are log-probabilities
`(k, rows)`, and the pair `hidden` that the other methods take. That pair is the data and its slots
`(k, rows)`, or with `form.missing` the data and a posterior over the slots `(k, m + 1, rows)`.
Responsibilities `(k, rows)` weigh each row in each component, and `component` `(rows,)` names the
table that each row is drawn from.

Three helpers recur. `_agreement` flags the listed cells that match the observed entries of each
row. `_log_vacancies` gives the log of the number of vacancies that match. `normalize` gives a
softmax and its log-sum-exp.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.models.tables.discrete.row_index import RowIndex, merge_repeats
from jaxprob.numerics.algebra.scatter import scatter_sum
from jaxprob.numerics.execution import loops
from jaxprob.numerics.functions.logspace import first_max, normalize, safe_log
from jaxprob.numerics.random.draws import pick, pick_in_rows
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import EStep, Form, Hard


def _log_vacancies(sizes: tuple[int, ...], is_free: Array, listed: Array) -> Array:
    """Return the log of the number of vacancies among the cells that match some known entries.

    `is_free` `(..., d)` flags the columns that are not known, and so may hold any level. The count
    is the number of ways to fill those, less the number `listed` `(...)` of matching cells that
    have a slot. The result is -inf if all of them have one. Adding `log_unlisted` to it gives the
    log-probability of the matching vacancies together.
    """
    choices = jnp.where(is_free, np.array(sizes, listed.dtype, ndmin=is_free.ndim), 1)
    cells = choices.prod(-1)
    # The product is exact while it is small enough to matter, and its logarithm never overflows.
    is_full = listed >= cells
    return jnp.log(choices).sum(-1) + safe_log(jnp.where(is_full, 0, 1 - listed / cells))


class Table(NamedTuple):
    """A stack of tables. Their probabilities need not sum to 1."""

    rows: Array  # (k, m, d): the listed cells
    log_probs: Array  # (k, m): their log-probabilities
    log_unlisted: Array  # (k,): the log-probability of any one unlisted cell
    sizes: tuple[int, ...]  # the number of levels of each column

    @property
    def is_used(self) -> Array:
        """Flags `(k, m)` of the slots that list a cell."""
        return self.rows[..., 0] >= 0

    @property
    def log_cells(self) -> float:
        """The log of the number of possible rows.

        Its negative is a cell's log-probability in a uniform table.
        """
        return sum(map(math.log, self.sizes))

    @property
    def log_vacancies(self) -> Array:
        """The log of the number of cells that are not listed, `(k,)`.

        The M-step shares their expected count among so many, and `log_masses` totals their
        probability.
        """
        listed = self.is_used.sum(1, dtype=self.rows.dtype)
        return _log_vacancies(self.sizes, jnp.ones((1, len(self.sizes)), bool), listed)

    @property
    def log_masses(self) -> Array:
        """The log-probabilities `(k, m + 1)` of each slot, and then of all vacancies together.

        Normalising a table sums these, and a draw picks a slot by them.
        """
        listed = jnp.where(self.is_used, self.log_probs, -jnp.inf)
        return jnp.concatenate([listed, (self.log_unlisted + self.log_vacancies)[:, None]], axis=1)

    def normalized(self, otherwise: "Table") -> "Table":
        """Scale each table to sum to 1, as the M-step and conditioning need.

        A table that sums to 0 takes the probabilities of `otherwise`, which lists the same cells.
        """
        total = normalize(self.log_masses, 1)[1]
        is_empty = total == -jnp.inf
        return self._replace(
            log_probs=jnp.where(
                is_empty[:, None], otherwise.log_probs, self.log_probs - total[:, None]
            ),
            log_unlisted=jnp.where(is_empty, otherwise.log_unlisted, self.log_unlisted - total),
        )

    def uniform(self) -> "Table":
        """Return tables that list the same cells, and make every cell equally likely.

        A model falls back on these when it is conditioned on values that cannot occur.
        """
        return self._replace(
            log_probs=jnp.where(self.is_used, -self.log_cells, -jnp.inf).astype(self.rows.dtype),
            log_unlisted=jnp.full_like(self.log_unlisted, -self.log_cells),
        )

    def project(self, columns: tuple[int, ...], evidence: Array | None = None) -> "Table":
        """Return the marginal tables of `columns`, by summing over the other columns.

        To condition, pass `evidence` `(d,)`, which fixes some of those others and is NaN elsewhere.
        Only the cells that agree with it are summed, and the result is not normalised again.
        `evidence` is NaN at `columns` too. `is_free` flags the columns that are summed over in
        full.
        """
        m, d = self.rows.shape[1:]
        evidence = jnp.full(d, jnp.nan, self.rows.dtype) if evidence is None else evidence
        is_free = jnp.isnan(evidence).at[np.array(columns)].set(False)
        agrees = _agreement(self.rows, evidence[None])[..., 0]

        def merge(
            rows: Array, log_probs: Array, log_unlisted: Array, agrees: Array
        ) -> tuple[Array, Array]:
            """Return one table's rows cut down to `columns`, and their log-probabilities.

            Rows that have become equal are merged into the first of their slots. That slot gets the
            sum of their probabilities, and of those of the unlisted cells that also project to it.

            `agrees` `(m,)` flags the slots that match the evidence. The others become unused.
            `merge_repeats` marks repeated rows as unused, and gives the `first` slot of each row.
            """
            rows, first = merge_repeats(jnp.where(agrees[:, None], rows[:, np.array(columns)], -1))
            log_probs = jnp.where(agrees, log_probs, -jnp.inf)
            # `total` is a log-sum-exp over the slots that share a `first` slot.
            lowest = jnp.finfo(log_probs.dtype).min
            peak = jnp.maximum(jax.ops.segment_max(lax.stop_gradient(log_probs), first, m), lowest)
            total = peak + safe_log(jax.ops.segment_sum(jnp.exp(log_probs - peak[first]), first, m))
            listed = jax.ops.segment_sum(agrees.astype(rows.dtype), first, m)
            unlisted = log_unlisted + _log_vacancies(self.sizes, is_free[None], listed)
            merged = normalize(jnp.stack([total, unlisted]), 0)[1]
            return rows, jnp.where(rows[:, 0] >= 0, merged, -jnp.inf)

        rows, log_probs = jax.vmap(merge)(self.rows, self.log_probs, self.log_unlisted, agrees)
        # A vacancy of the result stands for one vacancy for each way to fill the summed columns.
        log_ways = _log_vacancies(self.sizes, is_free, jnp.zeros((), rows.dtype))
        sizes = tuple(self.sizes[column] for column in columns)
        log_unlisted = self.log_unlisted + log_ways
        return Table(rows=rows, log_probs=log_probs, log_unlisted=log_unlisted, sizes=sizes)


def _agreement(rows: Array, block: Array) -> Array:
    """Return flags `(k, m, rows)`: whether a listed cell matches a row's observed entries.

    `rows` `(k, m, d)` are the listed cells, and `block` is the data. An unused slot matches none.
    The matching cells are the listed ways to complete a row that has missing values.
    """
    matches = (rows[:, :, None] == block[None, None]) | jnp.isnan(block)[None, None]
    return matches.all(3) & (rows[..., :1] >= 0)


class TableEStep(EStep):
    """The E-step of a stack of tables, in which the hidden variable is the slot that holds a row.

    The index `m` stands for all the vacancies. A complete row is looked up by its hash. If rows may
    have missing values, each is compared with every listed cell.
    """

    def __init__(self, table: Table, form: Form, hard: Hard) -> None:
        """Index each table's cells by their hashes, so that complete rows can be looked up.

        `hard.missing` is set by hard EM, and asks for the likeliest completion of a row, in place
        of the sum over them. `row_cost` is about how many numbers a row needs at once, and sets the
        size of a block.
        """
        k, m, d = table.rows.shape
        self.table, self.form, self.hard = table, form, hard
        self.index = jax.vmap(RowIndex.of)(table.rows)
        self.row_cost = 4 * k * d + (k * m * (4 + d // 4) + max(table.sizes)) * form.missing

    def _find(self, block: Array) -> Array:
        """Return the slot `(k, rows)` of each complete row in each table, or `m` if unlisted.

        `self.index` holds each table's sorted hashes, so no row is compared with every listed cell.
        """
        return jax.vmap(RowIndex.find, (0, None))(self.index, block)

    def infer(self, block: Block) -> tuple[Array, tuple[Array, Array]]:
        """Score each row by the total probability of the cells that agree with it.

        Under hard EM (`hard.missing`) it is that of the likeliest such cell. A complete row agrees
        with one cell only, whose slot `_find` looks up. Also return the block, paired with its
        slots `(k, rows)`, or with missing values the posterior over the slots `(k, m + 1, rows)`.
        """
        x = block.values
        table = self.table
        if not self.form.missing:
            slots = self._find(x)
            entries = jnp.concatenate([table.log_probs, table.log_unlisted[:, None]], axis=1)
            return jnp.take_along_axis(entries, slots, axis=1), (x, slots)
        agrees = _agreement(table.rows, x)
        listed = agrees.sum(1, dtype=x.dtype)
        vacancies = _log_vacancies(table.sizes, jnp.isnan(x)[None], listed)
        if self.hard.missing:
            # The likeliest cell is a single one, so the count of vacancies is capped at 1.
            vacancies = jnp.minimum(vacancies, 0)
        unlisted = (table.log_unlisted[:, None] + vacancies)[:, None]
        options = jnp.concatenate(
            [jnp.where(agrees, table.log_probs[..., None], -jnp.inf), unlisted], 1
        )
        if self.hard.missing:
            best, scores = first_max(options, 1)
            posterior = jax.nn.one_hot(best, options.shape[1], dtype=x.dtype, axis=1)
        else:
            posterior, scores = normalize(options, 1)
            scores = jnp.where(jnp.isnan(x).all(1)[None], 0, scores)
        # A row that the table rules out counts evenly toward whatever it could be.
        possible = jnp.concatenate([agrees, (vacancies > -jnp.inf)[:, None]], axis=1)
        even = possible.astype(x.dtype) / possible.sum(1, keepdims=True, dtype=x.dtype)
        return scores, (x, jnp.where((scores == -jnp.inf)[:, None], even, posterior))

    def statistics(
        self, hidden: tuple[Array, Array], responsibilities: Array
    ) -> tuple[Array, Array]:
        """Return the expected counts of the slots `(k, m)`, and of all vacancies together `(k,)`.

        Each row adds its responsibility, times its posterior probability of the slot. A complete
        row has one slot, at which `scatter_sum` adds it. The M-step normalises the totals of all
        the blocks.
        """
        if self.form.missing:
            counts = (hidden[1] * responsibilities[:, None]).sum(2)
        else:
            slots = self.table.rows.shape[1] + 1
            counts = jax.vmap(lambda r, s: scatter_sum(r[:, None], s, slots)[:, 0])(
                responsibilities, hidden[1]
            )
        return counts[:, :-1], counts[:, -1]

    def fill(self, hidden: tuple[Array, Array], responsibilities: Array) -> Array:
        """Impute `(rows, d)`: each column's likeliest level by itself, given the observed ones.

        The vacancies are too many to visit. But they are a uniform table, which favours no level,
        less the listed cells. So it is enough to add up each listed cell's `excess` over one
        vacancy.
        """
        block, posterior = hidden
        table, agrees = self.table, _agreement(self.table.rows, block)
        ways = _log_vacancies(table.sizes, jnp.isnan(block)[None], agrees.sum(1, dtype=block.dtype))
        per_vacancy = posterior[:, -1] * jnp.exp(-jnp.maximum(ways, 0))
        excess = (posterior[:, :-1] - agrees * per_vacancy[:, None]) * responsibilities[:, None]
        most = max(table.sizes)

        def likeliest(column: tuple[Array, Array]) -> Array:
            """Return one column's level `(rows,)` that has the greatest total `excess`.

            `column` is the level `(k, m)` that each listed cell has there, and its number of
            levels.
            """
            levels = column[0].ravel().astype(jnp.int32)
            totals = jax.ops.segment_sum(excess.reshape(len(levels), -1), levels, most)
            return jnp.where(jnp.arange(most)[:, None] < column[1], totals, -jnp.inf).argmax(0)

        return lax.map(likeliest, (jnp.moveaxis(table.rows, 2, 0), jnp.array(table.sizes))).T

    def draw(self, key: Array, component: Array, covariates: Array | None = None) -> Array:
        """Draw rows `(rows, d)`, each from the table of its `component`. No covariates are used.

        A slot is picked by its probability. `_complete` gives its cell, or for `m` a random
        vacancy.
        """
        slot_key, cell_key = jax.random.split(key)
        masses = lax.stop_gradient(normalize(self.table.log_masses, 1)[0])
        uniforms = jax.random.uniform(slot_key, component.shape, masses.dtype)
        slots = jnp.take_along_axis(jax.vmap(pick, (0, None))(masses, uniforms), component[None], 0)
        blank = jnp.full((len(component), len(self.table.sizes)), jnp.nan, masses.dtype)
        return self._complete(cell_key, blank, component, slots[0])

    def fill_at_random(self, key: Array, hidden: tuple[Array, Array], component: Array) -> Array:
        """Impute by a draw: pick a slot from each row's posterior under its `component`.

        `_complete` gives that slot's cell, or for `m` a random vacancy that matches the row.
        """
        slot_key, cell_key = jax.random.split(key)
        posterior = jnp.take_along_axis(hidden[1], component[None, None], axis=0)[0]
        return self._complete(cell_key, hidden[0], component, pick_in_rows(slot_key, posterior.T))

    def _complete(self, key: Array, block: Array, component: Array, slots: Array) -> Array:
        """Return the cells `(rows, d)` that `slots` name, in the table of each row's `component`.

        For the slot `m`, return a random unlisted cell that agrees with that row of `block`. It is
        found by rejection: the missing entries are drawn uniformly until the row is not listed.

        Drawing and imputation both end with this. `block` has NaN for the entries to draw, and
        `slots` is `(rows,)`. `_find` gives a row's slot in each table, and `self.index.rows` are
        the listed cells.
        """
        m, sizes = self.table.rows.shape[1], np.array(self.table.sizes)[None]
        block = lax.stop_gradient(block)

        def retry(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            """Draw the open rows again, and keep open those that prove to be listed.

            The state is a key, the cells so far, and flags `(rows,)` of the *open* rows, which
            still need a vacancy.
            """
            key, rows, is_open = state
            key, draw_key = jax.random.split(key)
            fresh = jax.random.randint(draw_key, block.shape, 0, sizes).astype(block.dtype)
            rows = jnp.where(is_open[:, None], jnp.where(jnp.isnan(block), fresh, block), rows)
            is_listed = jnp.take_along_axis(self._find(rows), component[None], axis=0)[0] < m
            return key, rows, is_open & is_listed

        listed = self.index.rows[component, jnp.minimum(slots, m - 1)]
        # Invalid parameters can pick the unlisted rows when there is none, which must not hang.
        taken = (
            _agreement(self.index.rows, block)
            if self.form.missing
            else self.table.is_used[..., None]
        )
        count = jnp.take_along_axis(taken.sum(1, dtype=block.dtype), component[None], axis=0)[0]
        has_room = _log_vacancies(self.table.sizes, jnp.isnan(block), count) > -jnp.inf
        return loops.while_loop(
            lambda state: state[2].any(), retry, (key, listed, (slots == m) & has_room)
        )[1]
