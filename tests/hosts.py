"""One of the two processes of `test_shards.py`: `python -m tests.hosts PORT FOLDER RANK`."""

import sys
import warnings

import jax
import numpy as np

import jaxprob as jp

ROWS = 10_000


def clusters():
    """In order of cluster, so that no process sees them all."""
    rng = np.random.default_rng(0)
    centers = np.array([[0, 0], [9, 0], [0, 9]])[np.sort(rng.integers(3, size=ROWS))]
    return (centers + rng.standard_normal((ROWS, 2))).astype(np.float32)


def results(x):
    key, labels = jax.random.key(0), np.where(np.arange(ROWS) == 0, 2, -1)
    mixture = jp.fit(key, jp.mixture(jp.gaussian("diag"), 3), x, labels=labels)
    found = mixture.model, mixture.log_likelihood, jp.kmeans(key, x, 3).centers
    return jax.tree.leaves((found, jp.fit(key, jp.ica(), x).model))


if __name__ == "__main__":
    port, folder, rank = sys.argv[1:]
    warnings.simplefilter("error", UserWarning)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("rows",)), jax.P("rows"))
    x = jax.make_array_from_process_local_data(sharding, np.split(clusters(), 2)[int(rank)])
    np.savez(f"{folder}/{rank}.npz", *results(x))
