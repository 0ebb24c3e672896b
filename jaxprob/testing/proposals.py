"""Rows from a wide, known density over a support, by which another can be integrated.

These are the proposals of the importance sampling in `testing/integrals.py`. The *entries* of a row
are its columns, or those of all its positions. `x` is always the real rows `(n, entries)`, which
show where the density lies, and `uniforms` is `(draws, entries)`, between 0 and 1.

A `Proposal` holds the drawn `values` and their `log_densities`, both `(draws, entries)`. The latter
add over a row's entries to its log-density. A `Support` says what a row may hold: its `values.kind`
is real, count or level, its `values.domain` is the range of real values, and its `shape.depth` is
the number of columns at each position of a sequence.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from jaxprob.data.checking.scanning import largest_value
from jaxprob.protocol.support import Support

# The degrees of freedom of the Student's t. Its heavy tails keep the importance weights moderate.
_TAILS = 2


class Proposal(NamedTuple):
    """Draws, and the density that they were drawn from."""

    values: np.ndarray  # (draws, entries)
    log_densities: np.ndarray  # (draws, entries): they add over the entries to that of a row


def propose(rng: np.random.Generator, x: np.ndarray, support: Support, draws: int) -> Proposal:
    """Return so many `draws` from a wide density over `support`, around the rows `x`.

    The draws are a Latin hypercube: each entry has one in every slice of equal probability. So an
    integral over one entry alone has little noise. NumPy's generator `rng` shuffles each entry's
    slices.
    """
    entries = x.shape[1]
    uniforms = rng.permuted(np.tile((np.arange(draws)[:, None] + 0.5) / draws, entries), axis=0)
    if not (support.values.may_be_zero and support.values.kind == "real"):
        return _from_uniforms(uniforms, x, support)
    # A hurdle has mass at zero beside its density. Half of the draws are zero, and the other
    # half follow the rows that are not.
    is_zero = uniforms < 0.5
    values, logs = _from_uniforms(2 * uniforms % 1, np.where(x == 0, np.nan, x), support)
    return Proposal(np.where(is_zero, 0, values), np.where(is_zero, 0, logs) - math.log(2))


def _from_uniforms(uniforms: np.ndarray, x: np.ndarray, support: Support) -> Proposal:
    """Turn `uniforms` into draws from the proposal that suits `support`.

    It is uniform over a bounded set of levels, angles, directions or shares, and otherwise
    Student's t. `propose` calls this once it has set aside any mass at zero.
    """
    entries = x.shape[1]
    if support.values.domain in ("direction", "simplex"):
        return _on_a_surface(uniforms, support)
    if support.values.kind == "level":
        levels = np.resize(support.values.levels, entries)
        return Proposal(np.floor(uniforms * levels), np.zeros_like(uniforms) - np.log(levels))
    if support.values.domain == "angle":
        return Proposal(math.tau * (uniforms - 0.5), np.full_like(uniforms, -math.log(math.tau)))
    with np.errstate(all="ignore"):
        return _student_about(uniforms, x, support)


def _on_a_surface(uniforms: np.ndarray, support: Support) -> Proposal:
    """Return uniform draws on the simplex or the unit sphere, one for each position of a row.

    They are normalised exponentials or normals. The log-density is minus the logarithm of the
    surface's area, and is shared equally among the `d` entries of a point.
    """
    d = support.shape.depth or uniforms.shape[1]
    shaped = uniforms.reshape(len(uniforms), -1, d)
    if support.values.domain == "simplex":
        values, log_area = np.log(shaped) / np.log(shaped).sum(2, keepdims=True), -math.lgamma(d)
    else:
        values = special.ndtri(shaped)
        values /= np.linalg.norm(values, axis=2, keepdims=True)
        log_area = math.log(2) + d / 2 * math.log(math.pi) - math.lgamma(d / 2)
    return Proposal(values.reshape(uniforms.shape), np.full_like(uniforms, -log_area / d))


def _student_about(uniforms: np.ndarray, x: np.ndarray, support: Support) -> Proposal:
    """Return draws from Student's t, with the mean and the spread of each entry of `x`.

    The t lies on a scale that spans the whole line: the log-odds for the unit interval, the
    logarithm for positive numbers and counts, and otherwise the value itself. The density includes
    that change of scale. A count is a draw rounded down, and has the mass from there to the next
    whole number.
    """
    name, is_count = support.values.domain, support.values.kind == "count"
    to_line: Any = special.logit if name == "unit" else np.log
    from_line: Any = special.expit if name == "unit" else np.exp
    if is_plain := name == "real" and not is_count:
        to_line = from_line = np.positive
    # A count stands for the middle of its unit interval, which also keeps 0 off the log's pole.
    places = np.ma.masked_invalid(to_line(x + is_count / 2))
    scale = np.maximum(places.std(0).filled(1), 0.5 / (1 + np.nanmax(x, 0)) if is_count else 1e-30)
    law = stats.t(_TAILS, places.mean(0).filled(0), scale)
    places = law.ppf(uniforms)
    values = from_line(places)
    if is_count:
        values = np.floor(values)
        logs = np.log(law.sf(np.log(values)) - law.sf(np.log1p(values)))
    else:
        slopes = 1 if is_plain else values * (1 - values) if name == "unit" else values
        logs = law.logpdf(places) - np.log(slopes)
    # A draw that the working precision cannot hold is replaced by a valid value. Its infinite
    # density gives it no weight.
    is_held = (abs(values) < largest_value()) & np.isfinite(logs)
    is_held &= is_plain | is_count | ((values > 1e-37) & ((name != "unit") | (values < 1 - 1e-7)))
    return Proposal(np.where(is_held, values, np.nanmax(x, 0)), np.where(is_held, logs, np.inf))
