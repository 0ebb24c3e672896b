"""The verb `update`: a filter that takes one row at a time, as a tracker or a controller needs.

Only users call it. A *belief* is the distribution of the present hidden state, given the rows so
far. The row is read and checked as a sequence of one position, so it may hold whatever the model's
sequences may. `Rows` is that checked data, and decoding it gives floats with NaN for gaps.
"""

from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.conversion import read_array
from jaxprob.data.reading.loading import load_rows
from jaxprob.models.sequences.hmm.model import HMMBase
from jaxprob.models.sequences.linear_gaussian.marginals import Belief, GaussianMarginals
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.algebra.roots import semidefinite_root
from jaxprob.numerics.constraints.requirements import require
from jaxprob.numerics.execution.branching import nan_unless
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.capabilities import HasContinuousStates
from jaxprob.protocol.e_step import Form
from jaxprob.protocol.model import Model
from jaxprob.protocol.support import Support
from jaxprob.protocol.titles import is_dict_of_parts
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import is_near_host
from jaxprob.verbs.covariates import model_at, rows_of_covariates
from jaxprob.verbs.scoring import warn_if_impossible


@verb
def update(model: Model, belief: Any, row: Any, *, covariates: ArrayLike | None = None) -> Any:
    """Return the filter's belief about the hidden state after one more `row` `(d,)`.

    Row after row, this gives what `markov.filter` gives for the whole sequence. Wrap it in
    `jax.jit` for speed, or use it as the body of a `jax.lax.scan`.

    Args:
        model: an `HMM` or a `StateSpace`.
        belief: the last result, or `None` before the first row. For an HMM it is the states'
            probabilities `(k,)`. For a state space it is a `Belief`, with `.mean` and
            `.covariance`. One position of the result of `markov.filter` will do too.
        row: the new values, or a dict of them for a product. Any may be missing.
        covariates: `(p,)`, those of the new row, if the model takes any.

    >>> level = jp.StateSpace([0.0], [[1.0]], [[1.0]], [[1.0]], [[1.0]], [10.0], [1.0])
    >>> belief = jp.markov.update(level, None, [12.0])
    >>> belief = jp.markov.update(level, belief, [np.nan])
    >>> round(belief.mean.item(), 3), round(belief.covariance.item(), 3)
    (1.0, 1.5)
    """
    model = checked_model(model)
    if not isinstance(model, HMMBase | HasContinuousStates):
        raise TypeError(f"markov.update needs an HMM or a StateSpace, not a {type(model).__name__}")
    if any(support.shape.lags for support in jax.tree.leaves(model.data_support())):
        raise ValueError(
            "the emissions depend on earlier rows, which a belief does not hold: use markov.filter"
        )
    inputs = None
    if covariates is not None:
        inputs = _as_sequence(covariates, "covariates", model.covariate_support())
    # Loading lets covariates be missing beside a missing row, but here there are none to keep.
    rows_of_covariates(model, None if inputs is None else inputs[0])
    values = _as_sequence(row, "row", model.data_support())
    rows = load_rows(model, Block(values, inputs), name="row", pad=False)
    if not isinstance(model, HMMBase):
        return _next_normal(model, _checked_normal(model, belief), rows)
    if belief is not None:
        belief = _checked_array(belief, "belief", (model.class_count(),), lowest=0)
    return warn_if_impossible(*_next_probabilities(model, belief, rows))


def _as_sequence(row: Any, name: str, support: Any) -> Any:
    """Return a row `(d,)`, a number, or a dict of those, as one sequence `(1, 1, d)` of it.

    Raise if it lacks the columns of its `support`. Loading refuses a dict with the wrong keys.
    """
    if is_dict_of_parts(row):
        supports = support if isinstance(support, dict) else {}
        return {key: _as_sequence(row[key], f"{name}[{key!r}]", supports.get(key)) for key in row}
    array = read_array(row, name)
    columns = support.columns if isinstance(support, Support) else array.size
    if array.ndim > 1 or array.size != columns:
        raise ValueError(
            f"{name} must have shape ({columns},), not {array.shape}: a sequence goes through "
            "markov.filter, and a batch through vmap"
        )
    return array.reshape(1, 1, -1)


def _checked_array(given: Any, name: str, shape: tuple[int, ...], lowest: float = -np.inf) -> Any:
    """Return an array of a belief as floats. Raise on a wrong `shape`, or an entry below `lowest`.

    NaN passes, since an impossible row leaves a belief so.
    """
    array = read_array(given, name).astype(working_dtype())
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    if is_near_host(array):
        values = np.nan_to_num(np.asarray(array))
        require(name, values, values >= lowest, f"at least {lowest}")
    return array


def _checked_normal(model: Any, belief: Any) -> Belief | GaussianMarginals | None:
    """Return the user's `belief` about a vector of states, or raise if it does not suit `model`."""
    if belief is None:
        return None
    if not isinstance(belief, Belief | GaussianMarginals):
        raise TypeError(
            "belief must be None, the last result of markov.update, or markov.GaussianMarginals, "
            f"not a {type(belief).__name__}"
        )
    m, spread = len(model.initial_mean), belief.root if isinstance(belief, Belief) else belief[1]
    mean = _checked_array(belief.mean, "belief.mean", (m,))
    return type(belief)(mean, _checked_array(spread, "belief.covariance", (m, m)))


@program
def _next_normal(model: Any, belief: Belief | GaussianMarginals | None, rows: Rows) -> Any:
    """Return a state space's next belief. It has the type of the last, for a scan to carry.

    It is NaN if a traced row turns out to be invalid.
    """
    block, is_plain = rows.decode(rows.parts), isinstance(belief, GaussianMarginals)
    if isinstance(belief, GaussianMarginals):
        belief = Belief(belief.mean, semidefinite_root(belief.covariance))
    inputs = None if block.covariates is None else block.covariates[0, 0]
    new = nan_unless(rows.valid_rows(block)[0], model.updated(belief, block.values[0, 0], inputs))
    return GaussianMarginals(new.mean, new.covariance) if is_plain else new


@program
def _next_probabilities(model: HMMBase, belief: Array | None, rows: Rows) -> tuple[Array, Array]:
    """Return an HMM's next belief `(k,)`, and the log-density `(1,)` of the row.

    The belief after one move stands in for the model's `initial`, and the usual filter then takes
    the row as a first position.
    """
    block = rows.decode(rows.parts)
    if belief is not None:
        now: Any = model if block.covariates is None else model_at(model, block.covariates[0, 0])
        moved = matmul(belief, now.transition)
        model = model.with_parameters({"initial": moved / moved.sum()})
    e_step: Any = model.lone_e_step(Form(missing=rows.may_have_missing))
    filtered, scores = e_step.filtered(block)
    return nan_unless(rows.valid_rows(block)[0], filtered[0, 0]), scores
