"""Models in files. Those in `saved/v1` stand for files in users' hands: never write them again."""

import itertools
import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jaxprob as jp
from jaxprob.models.bayesian.dirichlet import (
    BayesianBernoulli,
    BayesianCategorical,
    BayesianMultinomial,
)
from jaxprob.models.bayesian.normal import BayesianGaussian
from jaxprob.models.bayesian.rates import BayesianPoisson
from tests.kinds import KINDS, kind_of, kinds

SHAPE = [[2.0, 0.5], [0.5, 1.0]]
STEP = [[0.75, 0.25], [0.5, 0.5]]
PAIR = jp.Gaussian([[0.0], [3.0]], [1.5, 1.5], tied=True)
TWOS = np.full((2, 1), 2.0)
POSTERIORS = {
    "size": BayesianGaussian(TWOS, 2 * TWOS, 3 * TWOS, 4 * TWOS, *[TWOS] * 5, TWOS / 2),
    "flag": BayesianBernoulli(np.array(SHAPE)[:, None], np.full((2, 1, 2), 0.5)),
    "level": BayesianCategorical(np.array(SHAPE)[:, None], np.full((2, 1, 2), 0.5)),
    "words": BayesianMultinomial(SHAPE, np.full((2, 2), 0.25)),
    "count": BayesianPoisson(3 * TWOS, 2 * TWOS, TWOS, TWOS),
}
VERSION_1 = {
    "bayesian_mixture": jp.BayesianMixture(
        [2.5, 1.5], [0.5, 0.5], jp.Product(POSTERIORS), [[1.0, 1.0], [0.0, 0.0]]
    ),
    "bernoulli": jp.Bernoulli([0.25, 1.0], 0.5),
    "categorical": jp.Categorical([[0.5, 0.5, 0], [0.25, 0.25, 0.5]], (2, 3), 1.0),
    "factor_analyzer": jp.FactorAnalyzer([0.0, 1.0], [[1.0, 2.0]], [0.5, 0.5], isotropic=True),
    "gated_zero_inflated": jp.GatedZeroInflated(
        [0.5],
        [[0.0], [2.0]],
        jp.Regression([0.5], [[1.0], [0.0]], response="poisson", used_covariates=[0]),
        used_covariates=[1],
    ),
    "gated_mixture": jp.GatedMixture([0.0, 1.0], [[0.0, -2.0]], PAIR),
    "gaussian": jp.Gaussian([0.1, 1.0], SHAPE),
    "gaussian_chain": jp.GaussianChain([0.0, 1.0], SHAPE, STEP, [1.0, 2.0], SHAPE),
    "hmm": jp.HMM([1.0, 0.0], STEP, PAIR, 0.5),
    "ica": jp.ICA([0.0, 1.0], [[1.0, 0], [-1, 1]], [[1.0, 0], [1, 1]], [2.0, 0.5], [0.0, 1.0]),
    "joint_table": jp.JointTable([[0, 0], [1, 2]], np.log([0.25, 0.75]), -np.inf, (2, 3)),
    "kde": jp.KDE(STEP, SHAPE, [1.0, 3.0], "epanechnikov"),
    "markov_chain": jp.MarkovChain(np.full((2, 2), 0.25), [STEP, STEP], 2, 0.5),
    "mixture": jp.Mixture([0.25, 0.75], PAIR),
    "noisy_mixture": jp.NoisyMixture(
        [0.25, 0.5, 0.25], jp.Gaussian(STEP, STEP, structure="EVI", prior=STEP), [0, 1], [2, 3]
    ),
    "poisson": jp.Poisson(np.float32([0.1, 7])),
    "product": jp.Product({"größe/cm": jp.Mixture([0.5, 0.5], PAIR), "header": jp.Poisson([1.0])}),
    "regression": jp.Regression([0.0, 1.0], SHAPE, response="poisson"),
    "univariate": jp.Univariate({"shape": [2.0, 0.5], "scale": [1.0, 3.0]}, jp.gamma()),
    "student_t": jp.StudentT([0.0, 1.0], [1.0, 2.0], 4.0, fixed_df=True),
    "autoregression": jp.Autoregression([0.0, 1.0], [STEP], SHAPE, given=2),
    "gated_hmm": jp.GatedHMM([1.0, 0.0], [[0, -1.0], [-2, 0]], [[[0, 0.5], [1, 0]]], PAIR),
    "logits": jp.Mixture(logits=[0.0, 9.0], components=jp.Bernoulli(logits=SHAPE)),
    "multinomial": jp.Multinomial([0.25, 0.75], 0.5),
    "pooled_prior": jp.Gaussian([0.1, 1.0], SHAPE, prior=SHAPE, prior_rows=np.float32(8)),
    "state_space": jp.StateSpace([0.0, 1.0], SHAPE, STEP, SHAPE, [[1.0, 2.0]], [3.0], [0.5]),
    "driven_state_space": jp.StateSpace(
        [0.0],
        [[0.0]],
        [[1.0]],
        [[0.5]],
        [[2.0]],
        [3.0],
        [0.5],
        state_offset=[0.25],
        state_coefficients=[[1.0], [-1.0]],
        coefficients=[[0.5], [2.0]],
    ),
    "zero_inflated": jp.ZeroInflated(
        [0.25], jp.Regression([0.5], [[1.0]], None, "negative_binomial", [0.5], offset=0)
    ),
}


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for own, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(own), np.asarray(other), strict=True)


def test_every_model_has_a_file_of_version_1():
    models = {name for name in jp.__all__ if hasattr(getattr(jp, name), "block_e_step")}
    assert {type(model).__name__ for model in VERSION_1.values()} == models - {"Model"}


@pytest.mark.parametrize("name", VERSION_1)
def test_version_1_opens_whole(name):
    assert_identical(jp.load(Path(__file__).parent / f"saved/v1/{name}.npz"), VERSION_1[name])


TABLE = pd.DataFrame(
    {"größe": [1.5, 2.5], 0: [0, 9], "wet": [True, False], "town": ["b", "a"], "class": [7, 3]}
)


def test_a_schema_of_version_1_opens_whole():
    table = jp.load(Path(__file__).parent / "saved/v1/schema.npz")
    measurements = jp.mixture(jp.student_t(4.0), 2)
    assert table == jp.schema(TABLE, label="class", measurements=measurements, pseudocount=0.5)
    assert table.encode(TABLE[:1])["category"].tolist() == [[1]]
    assert table.decode(table.encode(TABLE)).wet.dtype == bool


@pytest.mark.parametrize(
    "family", [jp.gaussian("diag"), jp.student_t(), jp.ppca(1), jp.factor_analyzer(1, True)]
)
def test_a_schema_comes_back_as_it_was(family, tmp_path):
    table = jp.schema(TABLE, measurements=family)
    jp.save(tmp_path / "table", table)
    assert jp.load(tmp_path / "table") == table


def test_what_has_no_format_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"column 'band'.*to text"):
        jp.save(tmp_path / "table", jp.schema(pd.DataFrame({"band": pd.cut([1, 5], 2)})))
    with pytest.raises(TypeError, match="the path first"):
        jp.save(PAIR, tmp_path / "model")
    assert not list(tmp_path.iterdir())


@kinds(quick=KINDS)
def test_a_model_and_a_batch_come_back_as_they_were(name, tmp_path):
    model = kind_of(name).fitted.model
    for own in (model, jax.tree.map(lambda array: np.stack([array, np.nan + array]), model)):
        jp.save(tmp_path / "model", own)
        assert_identical(jp.load(tmp_path / "model"), own)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    jp.save(tmp_path / "fit", fit := kind_of(name).fitted)
    loaded = jp.load(tmp_path / "fit")
    for field in "model", "log_likelihood", "steps", "history", "converged", "status", "restarts":
        assert_identical(getattr(loaded, field), getattr(fit, field))


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(share=st.floats(0, 1, exclude_max=True), is_cut=st.booleans())
def test_damage_is_noticed_or_harmless(share, is_cut, tmp_path):
    path, model = tmp_path / "model.npz", VERSION_1["product"]
    jp.save(path, model)
    data = path.read_bytes()
    place = int(share * len(data))
    path.write_bytes(
        data[:place] + (b"" if is_cut else bytes([data[place] ^ 85]) + data[place + 1 :])
    )
    try:
        assert_identical(jp.load(path), model)
        assert not is_cut
    except ValueError as error:
        assert "damaged" in str(error) or "something else" in str(error)


def test_foreign_files_are_refused(tmp_path):
    (tmp_path / "pickle").write_bytes(pickle.dumps(VERSION_1["poisson"]))
    np.save(tmp_path / "array.npy", np.zeros(3))
    np.savez(tmp_path / "arrays.npz", x=np.zeros(3))
    np.savez(tmp_path / "objects.npz", header=np.array({}, object))
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="not a jaxprob model file"):
            jp.load(path)
    np.savez(tmp_path / "later.npz", header=json.dumps({"format": "jaxprob model", "version": 2}))
    with pytest.raises(ValueError, match=r"version 2.*upgrade"):
        jp.load(tmp_path / "later.npz")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(file, **_):
        file.write(b"PK")
        raise OSError("the disk is full")

    jp.save(tmp_path / "model", VERSION_1["poisson"])
    monkeypatch.setattr(np, "savez", fail)
    with pytest.raises(OSError, match="full"):
        jp.save(tmp_path / "model", VERSION_1["kde"])
    with pytest.raises(TypeError, match="expected a model"):
        jp.save(tmp_path / "model", jp.poisson())
    assert_identical(jp.load(*tmp_path.iterdir()), VERSION_1["poisson"])


def test_any_flipped_bit_in_the_header_of_a_large_array_is_noticed(tmp_path):
    path = tmp_path / "model"
    jp.save(path, jp.Poisson(np.arange(10_000.0)))
    data = path.read_bytes()
    start = data.rindex(b"\x93NUMPY")
    for place, bit in itertools.product(range(start, start + 80), (1, 2, 16)):
        path.write_bytes(data[:place] + bytes([data[place] ^ bit]) + data[place + 1 :])
        with pytest.raises(ValueError, match="damaged"):
            jp.load(path)


def test_a_save_keeps_the_mode_and_clears_up_after_a_killed_one(tmp_path, monkeypatch):
    path = tmp_path / "model"
    jp.save(path, VERSION_1["poisson"])
    path.chmod(0o600)
    with monkeypatch.context() as killed:
        killed.setattr(Path, "replace", lambda *_: None)
        killed.setattr(Path, "unlink", lambda *_, **__: None)
        jp.save(path, VERSION_1["kde"])
    assert [own.stat().st_mode & 0o777 for own in tmp_path.iterdir()] == [0o600] * 2
    jp.save(path, VERSION_1["kde"])
    assert list(tmp_path.iterdir()) == [path]
    assert path.stat().st_mode & 0o777 == 0o600
