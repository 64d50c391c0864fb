"""Cores, hopeless members, first calls and single fits, each beside its target."""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace

import jax
import numpy as np

import jaxmap as jm
from bench import function_times
from bench.density import Density, take
from bench.judge import Judge
from bench.measure import beside_target, best_time, fresh, machine, parser_of, timed
from bench.peers import scipy_lbfgs
from bench.tuning import Field
from bench.workloads import REAL, WORKLOADS, regression_data

SMALL = WORKLOADS["student_t"]


def _scaled(count, scale):
    return max(int(count * scale), 2)


def _batch_seconds(scale, hopeless_shares):
    model, seconds = SMALL.model(), []
    for share in hopeless_shares:
        data = SMALL.data(count := _scaled(SMALL.count, scale))
        # One return stays, since jaxmap would fit identical data sets only once.
        data["r"][np.random.default_rng(0).permutation(count)[: round(share * count)], 1:] = 0.0
        jm.fit_many(model, data)
        seconds.append(best_time(jm.fit_many, model, data, calls=5)[0])
    return seconds


def cores(scale):
    if len(os.sched_getaffinity(0)) < 2:
        print("Two cores against one: skipped, since only one can be used")
        return
    (one,), (two,) = (fresh(_batch_seconds, scale, [0], cores=n) for n in (1, 2))
    value = f"{one / two:.2f}x the rate, {two:.3f} s against {one:.3f} s"
    beside_target("Two cores against one", value, "at least 1.7x", one / two >= 1.7)


def hopeless(scale):
    clean, spoiled = fresh(_batch_seconds, scale, [0, 0.01])
    value = f"{spoiled / clean:.2f}x the time, {spoiled:.3f} s against {clean:.3f} s"
    beside_target("1% hopeless members against none", value, "at most 2x", spoiled <= 2 * clean)


def _first_call(scale, cache):
    if cache:
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.devices()  # neither side is charged for starting JAX
    return timed(jm.fit_many, SMALL.model(), SMALL.data(_scaled(SMALL.count, scale)))[0]


def _plain_compile():
    data = SMALL.data(64)
    return Field(Judge(Density(SMALL), data), data).compile_plain()[0]


def first_call(scale):
    first, plain = fresh(_first_call, scale, None), fresh(_plain_compile)
    value = f"{first / plain:.2f}x the time, {first:.2f} s against {plain:.2f} s"
    label = "First fit_many against the compile of vmap(jaxopt.LBFGS)"
    beside_target(label, value, "at most 1.5x", first <= 1.5 * plain)
    with tempfile.TemporaryDirectory() as cache:
        fresh(_first_call, scale, cache)
        second = fresh(_first_call, scale, cache)
    value = f"{second:.2f} s against {first:.2f} s"
    beside_target("A second process, with the compilation cache", value, "quicker", second < first)


def _repeated(scale):
    data, model, density = SMALL.data(count := _scaled(50, scale)), SMALL.model(), Density(SMALL)
    members, scipy = [take(data, index) for index in range(count)], scipy_lbfgs(density)
    starts = np.tile(density.start, (16, 1))
    starts[1:] += np.random.default_rng(0).normal(size=(15, 3)) * [0.01, 1, 1]  # as the data vary

    def each(fit):
        fit(members[0])
        return best_time(lambda: [fit(member) for member in members])[0] / count

    auto, single = each(lambda m: jm.fit(model, m)), each(lambda m: jm.fit(model, m, starts=1))
    from_one, from_16 = each(lambda m: scipy(m, starts[:1])), each(lambda m: scipy(m, starts))
    for label, ours, theirs, least in (
        ("jm.fit(starts=1) against SciPy from 1 start", single, from_one, 2),
        ("jm.fit against SciPy from 16 starts", auto, from_16, 2),
        ("jm.fit against SciPy from 1 start", auto, from_one, 1),
    ):
        value = f"{theirs / ours:.2f}x the rate, {1e3 * ours:.2f} ms against {1e3 * theirs:.2f} ms"
        beside_target(label, value, f"at least {least}x", theirs >= least * ours)


def _many_parameters(scale):
    """Poisson counts with an effect for each of many groups, five rows to a group."""
    groups, rng = _scaled(10_000, scale) - 2, np.random.default_rng(0)
    group, t = np.arange(5 * groups) % groups, rng.uniform(size=5 * groups)
    y = rng.poisson(np.exp(2 + rng.normal(0, 0.5, groups)[group] + 0.3 * t)).astype(float)
    base = WORKLOADS["seasonal_counts"]
    workload = replace(base, params=base.params | {"hour": (REAL, (groups,), 0.0)})
    return f"{groups + 2:,} parameters", workload, take({"hour": group, "t": t, "y": y}, None)


def _many_rows(scale):
    rows, base = _scaled(1_000_000, scale), WORKLOADS["regression"]
    workload = replace(base, params=base.params | {"beta": (REAL, (9,), 0.0)})
    return f"{rows:,} rows", workload, regression_data(np.random.default_rng(0), 1, rows, 9)


def _large(problem, scale):
    title, workload, data = problem(scale)
    model, density = workload.model(), Density(workload)
    first = timed(jm.fit, model, take(data, 0))[0]
    ours, fit = best_time(jm.fit, model, take(data, 0))
    judge = Judge(density, data)
    point = density.flat({name: np.asarray(value)[None] for name, value in fit.mode.items()})
    is_accurate = bool(fit.ok and judge.accurate(point)[0])
    field = Field(judge, data, seconds_per_peer=12)
    peer = field.time(field.tune()[0])
    value = (
        f"{ours:.3f} s ({'accurate' if is_accurate else 'NOT accurate'}; first call {first:.1f} s) "
        f"against {1 / peer.rate:.3f} s for {peer.peer}"
        f"{'' if peer.qualifies else ' (NOT accurate)'}"
    )
    is_met = is_accurate and (ours <= 1 / peer.rate or not peer.qualifies)
    beside_target(f"One fit of {title}", value, "no slower", is_met)


_IMPORTS = """
import time, numpyro
began = time.perf_counter()
import jaxmap
print(time.perf_counter() - began)
jaxmap.fit
print(time.perf_counter() - began)
"""


def _imports():
    # An installed package has its bytecode, which the first run writes here.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-X", f"pycache_prefix={cache}", "-c", _IMPORTS]
        runs = [subprocess.check_output(command, env=env).split() for _ in range(4)]
    alone, with_fit = np.array(runs, float).min(0)
    value = f"{alone:.3f} s, and {with_fit:.3f} s up to the first use of jm.fit"
    beside_target("Importing jaxmap, beyond NumPyro", value, "at most 0.2 s", alone <= 0.2)


def functions(scale):
    for size in function_times.INPUTS:
        fresh(function_times.report, size, scale)


CHECKS = {
    "cores": cores,
    "hopeless": hopeless,
    "first_call": first_call,
    "repeated": lambda scale: fresh(_repeated, scale),
    "many_parameters": lambda scale: fresh(_large, _many_parameters, scale),
    "many_rows": lambda scale: fresh(_large, _many_rows, scale),
    "imports": lambda scale: fresh(_imports),
    "functions": functions,
}


def main():
    parser = parser_of(__doc__, CHECKS)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every input's size")
    args = parser.parse_args()
    print(fresh(machine, "scipy", "jaxopt", "optax", "optimistix"), flush=True)
    for name in args.names or CHECKS:
        CHECKS[name](args.scale)


if __name__ == "__main__":
    main()
