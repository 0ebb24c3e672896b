"""Sequences as people hold them: as text, in columns of lists, and of very different lengths."""

import tracemalloc

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxprob as jp
from jaxprob.data.layouts import layout_of
from jaxprob.data.reading.sequences import unpacked
from tests.support import KEY, assert_close

WORDS = [["rain", "sun", "sun", "fog"], ["sun", "sun", "rain"], ["fog", None, "fog", "rain"]]
CODES = [[1, 2, 2, 0], [2, 2, 1], [0, -1, 0, 1]]
WIDE = [[*own, None][:4] for own in WORDS]
COUNTS = [[0, 1, 0], [0, 0, 1], [1, 1, 2]]


@pytest.mark.parametrize(
    "x",
    [
        WORDS,
        pd.DataFrame(WIDE),
        pd.DataFrame(WIDE).astype("category"),
        pl.DataFrame(WIDE, orient="row"),
        pl.Series(WORDS),
        pl.Series(CODES),
        pl.DataFrame({"path": [*CODES, None]}),
        pa.array(CODES),
        pd.Series(CODES, dtype=pd.ArrowDtype(pa.list_(pa.int64()))),
        [np.ma.masked_less(own, 0) for own in CODES],
    ],
    ids=lambda x: type(x).__module__.partition(".")[0],
)
def test_states_have_one_coding_in_every_container(x):
    assert jp.markov.counts(x, 3).tolist() == COUNTS


def test_named_states_keep_their_codes_in_any_data(tmp_path):
    family = jp.markov_chain(3, names=["sun", "rain", "fog"], initial="free")
    jp.save(tmp_path / "weather", jp.fit(KEY, family, [WORDS[0] + WORDS[1]]).model)
    chain = jp.load(tmp_path / "weather")
    assert_close(jp.log_prob(chain, ["rain", "sun", "sun"]), [np.log(0.5)])
    assert_close(jp.markov.marginals(chain, 2, {0: "sun"})[1], [0.5, 0.25, 0.25])
    with pytest.raises(ValueError, match="'hail', which is none of"):
        jp.log_prob(chain, ["rain", "hail"])
    with pytest.raises(ValueError, match=r"2 different state.*names="):
        jp.fit(KEY, jp.markov_chain(3), WORDS[1])


def test_a_state_that_is_never_left_is_named_or_made_absorbing():
    funnel = [[0, 1], [0, 2], [0, 0, 1], [0, 2]]
    with pytest.warns(jp.DataWarning, match=r"never leaves the state\(s\) \[1, 2, 3\]"):
        jp.fit(KEY, jp.markov_chain(4), funnel)
    with pytest.warns(jp.DataWarning, match=r"state\(s\) \[1, 2, 3\]"):
        jp.fit(KEY, jp.markov_chain(4), [*funnel, [1, 2]], weights=[1, 1, 1, 1, 0])
    chain = jp.fit(KEY, jp.markov_chain(4, unseen="stay"), funnel).model
    assert_close(jp.markov.absorption(chain).probabilities[0], [0, 0.5, 0.5, 0])
    chain = jp.fit(KEY, jp.markov_chain(4, unseen="stay", pseudocount=1), funnel).model
    assert_close(chain.transition, np.vstack([np.array([2, 3, 3, 1]) / 9, np.eye(4)[1:]]))


def test_a_first_state_that_is_given_needs_no_support():
    table = np.array([[0.9, 0.1, 0], [0.2, 0.7, 0.1], [0, 0, 1]])
    chain = jp.MarkovChain([1, 0, 0], table)
    expected = [np.linalg.matrix_power(table, steps)[1] for steps in range(6)]
    assert_close(jp.markov.marginals(chain, 6, {0: 1}), expected)
    assert jp.markov.most_likely_path(chain, 3, {0: 2}).tolist() == [2, 2, 2]
    assert jp.markov.sample_given(KEY, chain, 1, 3, {0: 2}).tolist() == [[2, 2, 2]]
    assert_close(jp.condition(chain, [0], [1], length=3).initial, table[1])
    assert jp.impute(chain, [1, -1, 1]).tolist() == [1, 1, 1]
    assert jp.impute(chain, [2, -1, -1], key=KEY).tolist() == [2, 2, 2]
    assert jp.log_prob(chain, [1, 1]) == -np.inf
    with pytest.raises(ValueError, match="probability zero"):
        jp.markov.marginals(chain, 2, {1: 2})


def test_an_impossible_row_is_named():
    chain = jp.MarkovChain([1, 0], np.eye(2))
    with pytest.warns(jp.DataWarning, match="such as row 1, have probability zero"):
        jp.impute(chain, [[0, -1, 0], [0, -1, 1]])
    coins = jp.Mixture([0.5, 0.5], jp.Bernoulli([[0.0], [0.0]]))
    for classify in jp.predict, jp.posterior:
        with pytest.warns(jp.DataWarning, match="such as row 2, have probability zero"):
            classify(coins, [0, 0, 1])


def uneven(short=700, long=300):
    """Sticky and restless sequences, with a few that are long and one that is empty."""
    rng = np.random.default_rng(0)
    lengths = rng.permutation([0, long, long // 2, *rng.integers(1, 9, short)])
    moves = [rng.random(own) < (0.1, 0.8)[row % 2] for row, own in enumerate(lengths)]
    return [own.cumsum() % 2 for own in moves]


def as_array(family, x):
    packed = layout_of(family.data_support()).read(x, "x")
    assert not isinstance(packed, np.ndarray)
    return unpacked(packed)


@pytest.mark.exhaustive
def test_packed_sequences_give_what_padded_ones_do():
    x, family = uneven(), jp.mixture(jp.markov_chain(2), 2)
    padded, rng = as_array(family, x), np.random.default_rng(1)
    options = {
        "weights": rng.uniform(size=len(x)),
        "labels": np.where(rng.random(len(x)) < 0.2, np.arange(len(x)) % 2, -1),
    }
    fit, expected = (
        jp.fit(KEY, family, own, tol=0, max_steps=60, **options) for own in (x, padded)
    )
    assert_close(fit.model, expected.model, 1e-4)
    assert_close(jp.posterior(fit.model, x), jp.posterior(fit.model, padded), 1e-5)
    assert_close(jp.bic(fit.model, x), jp.bic(fit.model, padded), 1e-5)
    assert (jp.markov.counts(x, 2) == jp.markov.counts(padded, 2)).all()

    def batches():
        for own in np.s_[:300], np.s_[300:]:
            yield jp.Batch(x[own], options["weights"][own], options["labels"][own])

    streamed = jp.fit_stream(KEY, family, batches, tol=0, max_steps=60)
    assert_close(streamed.model, expected.model, 1e-4)


@pytest.mark.exhaustive
def test_packed_measurements_with_missing_values_are_scored_and_filled():
    x = [np.where(own > 0, np.nan, np.sin(np.arange(len(own)))) for own in uneven()]
    chain = jp.GaussianChain([0.0], [[1.0]], [[0.5]], [0.1], [[2.0]])
    padded = as_array(chain, x)
    assert_close(jp.log_prob(chain, x), jp.log_prob(chain, padded), 1e-5)
    filled, whole = jp.impute(chain, x, forecast=False), np.asarray(jp.impute(chain, padded))
    assert_close(filled, [row[: len(own)] for row, own in zip(whole, x, strict=True)])


def test_a_bad_value_among_packed_sequences_is_located():
    x = uneven()
    x[40] = [0, 1, 7]
    with pytest.raises(ValueError, match="holds 7 in sequence 40, position 2"):
        jp.fit(KEY, jp.markov_chain(2), x)


@pytest.mark.exhaustive
def test_memory_follows_the_total_length():
    x = uneven(20_000, 10_000)
    tracemalloc.start()
    chain = jp.fit(KEY, jp.markov_chain(2), x).model
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6
    pairs = np.concatenate([2 * own[:-1] + own[1:] for own in x])
    counts = np.bincount(pairs).reshape(2, 2)
    assert_close(chain.transition, counts / counts.sum(1, keepdims=True), 1e-6)
    program = jax.jit(jax.grad(lambda chain: jp.log_prob(chain, x).sum())).lower(chain).compile()
    assert program.memory_analysis().temp_size_in_bytes < 30e6
    assert_close(program(chain).transition * chain.transition, counts, 1e-4)


@pytest.mark.exhaustive
def test_a_state_before_only_missing_values_is_never_left_however_the_sequences_are_held():
    short = [[0, 1], [1, 0]] * 100 + [[0, 2, -1]]
    for x in short, [*short, [0, 1] * 5000]:
        with pytest.warns(jp.DataWarning, match=r"\b2\b"):
            jp.fit(KEY, jp.markov_chain(3), x)
