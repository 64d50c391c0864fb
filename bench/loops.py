"""For reference: a Python loop of one fit at a time, on the Student-t workload, with defaults."""

import logging
import warnings
from importlib.util import find_spec

import numpy as np

from bench.density import Density, take
from bench.judge import Judge
from bench.measure import RESULTS, fresh, machine, parser_of, timed
from bench.peers import scipy_lbfgs
from bench.workloads import WORKLOADS

WORKLOAD = WORKLOADS["student_t"]
START = {name: start for name, (*_, start) in WORKLOAD.params.items()}

STAN = """
data { int N; vector[N] r; }
parameters { real mu; real<lower=0> sigma; real<lower=0> nu; }
model { nu ~ gamma(2, 0.1); r ~ student_t(nu, mu, sigma); }
"""


class NotInstalled(Exception):
    pass


def scipy(density, example):
    fit, starts = scipy_lbfgs(density), [np.asarray(density.start)]
    return lambda member: fit(member, starts)


def cmdstanpy(density, example):
    import cmdstanpy

    try:
        cmdstanpy.cmdstan_path()
    except ValueError as error:
        raise NotInstalled("CmdStan is not found; set CMDSTAN to its folder") from error
    cmdstanpy.utils.get_logger().setLevel(logging.ERROR)
    source = RESULTS / "student_t.stan"
    if not source.exists() or source.read_text() != STAN:  # a newer file would be compiled again
        source.write_text(STAN)
    model = cmdstanpy.CmdStanModel(stan_file=source)

    def fit(member):
        data = member | {"N": len(member["r"])}
        # Stan's default of few printed digits would count against its accuracy.
        found = model.optimize(data, inits=START, sig_figs=17, require_converged=False)
        return found.optimized_params_dict

    return fit


def pymc(density, example):
    import pymc as pm

    warnings.filterwarnings("ignore", "`find_MAP` will", FutureWarning)  # one on every call
    with pm.Model() as model:
        r, nu = pm.Data("r", example["r"]), pm.Gamma("nu", 2, 0.1)
        pm.StudentT("seen", nu=nu, mu=pm.Flat("mu"), sigma=pm.HalfFlat("sigma"), observed=r)

    def fit(member):
        pm.set_data(member, model=model)
        return pm.find_MAP(
            initvals=START, jitter=False, return_inferencedata=False, model=model, progressbar=False
        )

    return fit


# By the package that each needs.
LOOPS = {
    "scipy": ("SciPy L-BFGS-B on a jitted gradient", scipy),
    "cmdstanpy": ("CmdStan optimize", cmdstanpy),
    "pymc": ("PyMC find_MAP", pymc),
}


def measure(name, count, budget):
    title, prepare = LOOPS[name]
    data, density = WORKLOAD.data(count), Density(WORKLOAD)
    try:
        setup, fit = timed(prepare, density, take(data, 0))
    except NotInstalled as reason:
        return f"{title}: skipped, since {reason}"
    setup += timed(fit, take(data, 0))[0]
    spent, points = 0.0, []
    while len(points) < count and spent < budget:
        seconds, point = timed(fit, take(data, len(points)))
        spent += seconds
        points.append(point)
    if isinstance(points[0], dict):
        points = density.flat({name: np.array([p[name] for p in points]) for name in START})
    accuracy = Judge(density, data).accurate(points).mean()
    return (
        f"{title}: {len(points) / spent:,.1f} fits/s, {accuracy:.1%} of {len(points):,} accurate; "
        f"{setup:.1f} s to set up and fit once\n    {machine(name)}"
    )


def main():
    parser = parser_of(__doc__, LOOPS)
    parser.add_argument("--count", type=int, default=1000, help="the most fits in each loop")
    parser.add_argument("--seconds", type=float, default=20, help="the most time in each loop")
    args = parser.parse_args()
    for name in args.names or LOOPS:
        if find_spec(name):
            print(fresh(measure, name, args.count, args.seconds), flush=True)
        else:
            print(f"{LOOPS[name][0]}: skipped, since {name} is not installed")


if __name__ == "__main__":
    main()
