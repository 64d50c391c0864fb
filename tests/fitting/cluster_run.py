"""Start a Ray cluster on loopback, fit on it, and kill its worker node after the first part.

The model comes from two files that are deleted before any worker starts.
"""

import importlib
import pickle
import sys
import time
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

import jaxmap as jm
from jaxmap.fitting.store import Store
from tests.fitting.stored_runs import fit_many, table

FILES = {
    "my_terms.py": """
import jax.numpy as jnp

def normal(y, mu, sigma):
    return -(((y - mu) / sigma) ** 2) / 2 - jnp.log(sigma)
""",
    "my_model.py": """
import jaxmap as jm
import my_terms
from numpyro.distributions import constraints

def log_joint(p, data):
    return jm.Terms(0.0, my_terms.normal(data["y"], p["mu"], p["sigma"]))

params = {"mu": jm.Param(), "sigma": jm.Param(constraints.positive)}
model = jm.Model(log_joint, params, lambda p, data: {"twice": 2 * p["mu"]})
""",
}
NODE = {"node_ip_address": "127.0.0.1", "include_dashboard": False}


def vanished_model(directory):
    for name, source in FILES.items():
        (directory / name).write_text(source)
    sys.path.insert(0, str(directory))
    model = importlib.import_module("my_model").model
    for name in FILES:
        (directory / name).unlink()
    return model


def settled_nodes():
    """Ray lists a killed node as alive until it has missed several heartbeats."""
    deadline = time.monotonic() + 120
    while all(node["Alive"] for node in ray.nodes()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return ray.nodes()


def main(directory):
    model, data, cluster = vanished_model(directory), table(1500), Cluster()
    try:
        cluster.add_node(num_cpus=0, **NODE)
        # JAX cannot use this GPU, and a task that asked for it could not move to the next node.
        doomed, write = [cluster.add_node(num_cpus=1, num_gpus=1, **NODE)], Store.write

        def write_and_kill(*args):
            write(*args)
            if doomed:
                cluster.remove_node(doomed.pop(), allow_graceful=False)
                cluster.add_node(num_cpus=1, **NODE)

        Store.write = write_and_kill
        fit_many(model, data, by="id", cluster=cluster.address, out=directory / "run")
        found = {"disconnected": not ray.is_initialized()}

        ray.init(cluster.address)
        nodes = settled_nodes()
        found["alive"] = sorted(node["Alive"] for node in nodes)
        found["hosts"] = {node["NodeManagerAddress"] for node in nodes}
        found["kept"] = fit_many(model, data, by="id", cluster=cluster.address)
        found["twice"] = found["kept"].derived["twice"]
        try:
            fit_many(model, data, by="id", cluster=cluster.address, coordinates={"mu": "square"})
        except jm.ModelError as error:
            found["error"] = str(error)
        found["connected"] = ray.is_initialized()
        (directory / "found.pickle").write_bytes(pickle.dumps(found))
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
