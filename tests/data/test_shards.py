"""Rows that are sharded give what one device gives, and are never gathered."""

import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxprob as jp
from tests import hosts
from tests.kinds import EM_KINDS, KINDS, assert_same_fit, kind_of, kinds
from tests.support import KEY, ROOT, assert_close, normal


def mesh_of(shape=(4,), names=("rows",), kind=AxisType.Explicit):
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))


def shard(tree, mesh=None, axes="rows"):
    return jax.device_put(tree, NamedSharding(mesh or mesh_of(), P(axes)))


@kinds(*EM_KINDS, "ica", "likelihood")
def test_a_sharded_fit_equals_the_plain_one(name):
    kind = kind_of(name)
    assert_same_fit(kind.fit(x=shard(kind.x)), kind.fitted, kind.x)


@pytest.mark.parametrize(
    "family",
    [jp.ppca(1), jp.factor_analyzer(1), jp.markov_chain(3), jp.ica(method="kurtosis")],
    ids=str,
)
@pytest.mark.exhaustive
def test_the_routes_for_complete_rows(family):
    x = np.random.default_rng(0).integers(3, size=(2000, 3))
    x = x if isinstance(family, jp.markov_chain) else x @ [[1.0, 1, 2], [0, 1, 0], [0, 0, 1]]
    assert_same_fit(jp.fit(KEY, family, shard(x)), jp.fit(KEY, family, x), x)


@pytest.mark.parametrize(
    ("mesh", "axes"),
    [
        ({"kind": AxisType.Auto}, "rows"),
        ({"shape": (2, 2), "names": ("hosts", "chips")}, ("hosts", "chips")),
        ({"shape": (2, 2), "names": ("rows", "spare")}, "rows"),
    ],
)
@pytest.mark.exhaustive
def test_kmeans_seeds_from_the_same_sample_on_any_mesh(mesh, axes):
    x, weights = hosts.clusters(), np.random.default_rng(0).integers(3, size=hosts.ROWS)
    found = jp.kmeans(KEY, shard(x, mesh_of(**mesh), axes), 3, weights=weights)
    assert_close(found, jp.kmeans(KEY, x, 3, weights=weights))
    assert not found.labels.is_fully_replicated


@pytest.mark.exhaustive
def test_the_verbs_on_rows_keep_them_sharded():
    kind = kind_of("gaussians")
    x, model = shard(kind.x), kind.fit(x=shard(kind.x)).model
    for verb in (jp.log_prob, jp.posterior, jp.predict, jp.impute):
        assert_close(verb(model, x), verb(model, kind.x))
        assert not verb(model, x).is_fully_replicated
    assert_close(jp.bic(model, x), jp.bic(model, kind.x))
    assert_close(jp.m_step(model, jp.e_step(model, x)), jp.m_step(model, jp.e_step(model, kind.x)))
    draws = np.asarray(jp.impute(model, shard(np.full((8, 3), np.nan)), key=KEY))
    assert len(np.unique(draws[:, 0])) == 8
    assert jp.sample(KEY, model, 5).shape == (5, 3)


def test_data_or_a_model_may_lie_whole_on_any_devices():
    x, family = normal(100, 2), jp.gaussian("diag")
    expected, last = jp.fit(KEY, family, x), jax.devices("cpu")[-1]
    for place in last, NamedSharding(mesh_of(), P()):
        there, model = jax.device_put((x, expected.model), place)
        assert_close(jp.fit(KEY, family, there), expected)
        assert_close(jp.em(model, x).model, expected.model)
        assert_close(jp.log_prob(model, there), jp.log_prob(expected.model, x))
    assert jp.log_prob(expected.model, jax.device_put(x, last)).devices() == {last}
    with jax.set_mesh(mesh_of()):
        assert_close(jp.fit(KEY, family, x), expected)
        assert_close(jp.fit(KEY, family, shard(x)), expected)


@pytest.mark.exhaustive
def test_no_exchange_grows_with_the_rows():
    def fit(x, weights):
        return jp.fit(KEY, jp.mixture(jp.gaussian("diag"), 3), x, weights=weights).model

    x, weights = shard((normal(80_000, 2), np.ones(80_000, np.float32)))
    with jax.set_mesh(mesh_of()):
        program = jax.jit(fit).lower(x, weights).compile().as_text()
    exchanged = re.findall(r"= (.*?) (?:all-\w+|collective-\w+)(?:-start)?\(", program)
    sizes = [int(size) for shapes in exchanged for size in re.findall(r"[\[,](\d+)[,\]]", shapes)]
    assert max(sizes) == 4096
    assert "[80000" not in program


@pytest.mark.exhaustive
def test_gradients_and_batches_of_weights_go_through_shards():
    x, weights = normal(64, 2), np.linspace(1, 2, 64, dtype=np.float32)

    def spread(weights, x):
        return jp.fit(KEY, jp.gaussian("diag"), x, weights=weights).model.covariance.sum()

    with jax.set_mesh(mesh_of()):
        gradient = jax.grad(spread)(shard(weights), shard(x))
    assert_close(gradient, jax.grad(spread)(weights, x))
    elements = jax.vmap(spread, (0, None))(np.stack([weights, weights**2]), shard(x))
    assert_close(elements, [spread(weights, x), spread(weights**2, x)])


def test_batch_elements_that_are_sharded_stay_so():
    x, mesh = normal(8, 50, 2), jax.sharding.Mesh(jax.devices("cpu"), ("lanes",))
    fit = jax.jit(jax.vmap(lambda x: jp.fit(KEY, jp.gaussian("diag"), x).model.mean))
    means = fit(jax.device_put(x, NamedSharding(mesh, P("lanes"))))
    assert_close(means, x.mean(1))
    assert not means.is_fully_replicated


def test_invalid_values_and_what_cannot_be_sharded_are_named():
    x = normal(400, 4)
    with pytest.raises(ValueError, match="only its rows may be split"):
        jp.fit(KEY, jp.gaussian(), jax.device_put(x, NamedSharding(mesh_of(), P(None, "rows"))))
    with pytest.raises(ValueError, match="put them on one device"):
        jp.fit(KEY, KINDS["kde"][0], shard(x))
    x[333, 2] = np.inf
    with pytest.raises(ValueError, match="row 333, column 2"):
        jp.fit(KEY, jp.gaussian(), shard(x))


@pytest.mark.exhaustive
def test_two_processes_equal_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.hosts", str(port), str(tmp_path)]
    workers = [subprocess.Popen([*command, rank], cwd=ROOT) for rank in "01"]
    try:
        expected = hosts.results(hosts.clusters())
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for rank in "01":
        with np.load(tmp_path / f"{rank}.npz") as found:
            assert_close(list(found.values()), expected, 1e-3)
