"""Verbs that say how far columns are from Gaussian, and how alike two separations are.

`excess_kurtosis` and `negentropy` measure the columns of a table, and `amari_distance` and
`match_sources` compare a result of ICA with a reference. Users call them, and
`verbs/sources/editing.py` uses `match_correlations`.

A column is *standardised* to a weighted mean of 0 and a variance of 1. A row's *share* is its
weight divided by the total weight, so a sum of terms times shares is a mean.

A *separation* is a set of sources, or the matrix that gives them. A `Match` pairs each column of a
reference with its own source, by their `order`, their `signs` and their `correlations`. Each verb
loads its data, and a private program of the same name does the arithmetic.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.conversion import read_array
from jaxprob.data.reading.loading import load_rows
from jaxprob.data.transforms.whitening import mean_of
from jaxprob.models.ica.entropy import contrast_sums, negentropy_from
from jaxprob.numerics.algebra.linalg import einsum, matmul
from jaxprob.numerics.algebra.matching import cheapest_pairing
from jaxprob.numerics.execution.blocks import block_size
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.precision import working_dtype
from jaxprob.numerics.units import unit_of
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.support import REALS, Support
from jaxprob.protocol.verb import verb
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import namespace, on_host
from jaxprob.runtime.types import DataLike


def _signals(x: Any, weights: Any, caller: str, missing: bool, name: str = "x") -> Rows:
    """Load `x` as a table of real numbers with no gaps, and with any `weights` for its rows.

    The verbs here read their data by this. An error names the verb `caller`, and calls the argument
    `name`. `missing` is the verb's own option, though a missing value is refused either way.
    """
    return load_rows(
        Support.of_table(REALS, complete_for=caller),
        Block(x, weights=weights),
        name=name,
        missing=missing,
    )


def _expect_standardized(rows: Rows, function: Callable[[Array, Array], Any]) -> Any:
    """Return the sum of `function(z, shares)` over the blocks of the standardised `rows`.

    `z` is `(d, rows)` and `shares` is `(1, rows)`. A constant column gives NaN. It makes three
    passes: for a rough mean, for the variance and the error of that mean, and for `function`. Each
    column is first divided by a `unit` of about its size, so that its squares stay within range.
    The verbs here take their means of standardised columns by this.
    """
    (mean, magnitude, weight), size = mean_of(rows), block_size(4 * rows.width)
    unit = unit_of(magnitude)

    def total(of_block: Callable[[Array, Array], Any]) -> Any:
        """Sum `of_block` over the rows, less the rough mean and in units of about their size."""

        def of_centred(block: Block) -> Any:
            """Call `of_block` on one block's centred columns `(d, rows)` and its shares."""
            z = (block.values - mean[None]) / unit[None]
            return of_block(z.T, block.weights[None] / weight)

        return rows.total(of_centred, size)

    shift, second = total(lambda x, shares: ((x * shares).sum(1), (x * x * shares).sum(1)))
    variance = second - shift**2
    is_constant = variance <= 16 * jnp.finfo(second.dtype).eps * second
    scale = jnp.where(is_constant, jnp.nan, jax.lax.rsqrt(variance))
    result = total(lambda x, shares: function((x - shift[:, None]) * scale[:, None], shares))
    return rows.unless_invalid(result)


@verb
def excess_kurtosis(
    x: DataLike, *, weights: ArrayLike | None = None, missing: bool = True
) -> Array:
    """Return `(d,)`: the standardised fourth moment of each column of `x` `(n, d)`, less 3.

    It is 0 for a Gaussian. A constant column gives NaN.

    >>> jp.excess_kurtosis([-1.0, 1.0]).tolist()
    [-2.0]
    """
    return _excess_kurtosis(_signals(x, weights, "excess_kurtosis", missing))


@reduces_rows
def _excess_kurtosis(rows: Rows) -> Array:
    """Return `(d,)`: the mean fourth power of each standardised column, less a Gaussian's 3.

    This is the program of `excess_kurtosis`. Heavy tails give a positive value, and light ones a
    negative value.
    """
    return _expect_standardized(rows, lambda z, shares: (z**4 * shares).sum(1)) - 3


@verb
def negentropy(x: DataLike, *, weights: ArrayLike | None = None, missing: bool = True) -> Array:
    """Return `(d,)`: about how many nats less entropy each column of `x` has than a Gaussian.

    `x` is `(n, d)`. This is Hyvärinen's (1998) approximation from `log cosh z` and
    `z exp(-z**2 / 2)`, which outliers sway far less than the kurtosis. It is 0 for a Gaussian, and
    rough far from one.

    >>> x = np.random.default_rng(0).laplace(size=10_000)
    >>> round(float(jp.negentropy(x)[0]), 1)
    0.1
    """
    return _negentropy(_signals(x, weights, "negentropy", missing))


@reduces_rows
def _negentropy(rows: Rows) -> Array:
    """Return `(d,)`: about how many nats less entropy each column has than a Gaussian.

    The estimate comes from the means of an even and an odd function of the standardised column,
    which `contrast_sums` adds up.
    """
    return negentropy_from(*_expect_standardized(rows, contrast_sums))


@verb
def amari_distance(unmixing: Any, mixing: Any) -> Array:
    """Return how far `unmixing` `(k, d)` is from undoing `mixing` `(d, k)`, up to order and scale.

    With `P = |unmixing @ mixing|`, it sums `sum / max - 1` over the rows and the columns of `P`,
    and divides by `2 k (k - 1)`. So it is 0 for a perfect separation, and at most 1.

    >>> float(jp.amari_distance([[0.0, 2.0], [-1.0, 0.0]], np.eye(2)))
    0.0
    """
    unmixing, mixing = read_array(unmixing, "unmixing"), read_array(mixing, "mixing")
    if unmixing.ndim != 2 or unmixing.shape != mixing.shape[::-1]:
        raise ValueError(
            f"unmixing and mixing must have shapes (k, d) and (d, k), not {unmixing.shape} and "
            f"{mixing.shape}"
        )
    return _amari_distance(unmixing.astype(working_dtype()), mixing.astype(working_dtype()))


@program
def _amari_distance(unmixing: Array, mixing: Array) -> Array:
    """Return how far `unmixing @ mixing` `(k, k)` is from a scaled permutation, from 0 to 1.

    Each row and each column of the absolute product spills what it holds beside its largest entry,
    as a share of that entry. The total is divided by the most that it can be.
    """
    sizes, k = jnp.abs(matmul(unmixing, mixing)), len(unmixing)
    spills = [(sizes.sum(axis) / sizes.max(axis) - 1).sum() for axis in (0, 1)]
    return (spills[0] + spills[1]) / (2 * k * max(k - 1, 1))


@pytree
class Match:
    """What `match_sources` returns: `sources[:, order] * signs` lines up with the reference.

    Attributes:
        order: `(m,)`, the source that goes with each column of the reference.
        signs: `(m,)`, 1 or -1.
        correlations: `(m,)`, of the pairs so lined up.

    >>> x = np.random.default_rng(0).normal(size=(50, 2))
    >>> jp.match_sources(x, x).correlations.round(3).tolist()
    [1.0, 1.0]
    """

    order: Array
    signs: Array
    correlations: Array


@verb
def match_sources(sources: DataLike, reference: DataLike, *, missing: bool = True) -> Match:
    """Give each column of `reference` `(n, m)` its own one of `sources` `(n, k)`, for `k >= m`.

    The pairing has the largest total of absolute correlations.

    >>> x = np.random.default_rng(0).normal(size=(50, 2))
    >>> found = jp.match_sources(x[:, ::-1] * [3.0, -1.0], x)
    >>> found.order.tolist(), found.signs.tolist()
    ([1, 0], [-1.0, 1.0])
    """
    estimated = _signals(sources, None, "match_sources", missing, "sources")
    other = _signals(reference, None, "match_sources", missing, "reference")
    for rows in (estimated, other):
        rows.require_one_device("match_sources")
    if len(estimated) != len(other) or estimated.width < other.width:
        raise ValueError(
            "sources must have the rows of reference and at least its columns, but they have "
            f"shapes {len(estimated), estimated.width} and {len(other), other.width}"
        )
    parts = [on_host(rows.without_padding(rows.values)) for rows in (other, estimated)]
    both = namespace().concatenate(parts, axis=1, dtype=working_dtype())
    return _match_sources(_signals(both, None, "match_sources", missing), other.width)


@reduces_rows
def _match_sources(both: Rows, references: int) -> Match:
    """Return the `Match` that `match_sources` gives, from one table that holds both its inputs.

    The first `references` columns of `both` are the reference, and the rest are the sources. They
    lie side by side so that the same passes standardise them and sum their correlations.
    """

    def products(z: Array, shares: Array) -> Array:
        """Return one block's part of the correlations `(references, sources)`."""
        return einsum("ir,jr->ij", z[:references] * shares, z[references:])

    return match_correlations(_expect_standardized(both, products))


def match_correlations(correlations: Array) -> Match:
    """Return the `Match` with the largest total of absolute `correlations`.

    Those are `(m, k)`, of each column of the reference with each source, for `k >= m`. Each column
    gets a source of its own, by `cheapest_pairing`, and a sign that makes their correlation
    positive.
    """
    order = cheapest_pairing(-jnp.abs(correlations))
    paired = jnp.take_along_axis(correlations, order[:, None], axis=1)[:, 0]
    return Match(order, ratio(paired, jnp.abs(paired), 1.0), jnp.minimum(jnp.abs(paired), 1))
