"""The first and later call times of each public function, on a small and a large input."""

import jaxmap as jm
from bench.measure import best_time, timed
from bench.workloads import WORKLOADS

WORKLOAD = WORKLOADS["student_t"]

# Data sets: joined into one for jm.fit, in the batch, and sampled by NUTS.
INPUTS = {"small": (1, 10, 1), "large": (400, 2000, 32)}


def _value_at_risk(p, data):
    return p["mu"] - 2 * p["sigma"]


def _laplace(fit):
    found = jm.laplace(fit)
    return found.interval(0.9), found.pareto_k


def report(size, scale):
    """The later functions get the single fit when small, and the batch when large."""
    joined, count, sampled = (max(int(n * scale), 1) for n in INPUTS[size])
    model, batch = WORKLOAD.model(), WORKLOAD.data(count)
    one = {"r": WORKLOAD.data(joined)["r"].ravel()}

    def row(name, given, function, *args, **options):
        first = timed(function, *args, **options)[0]
        later, result = best_time(function, *args, budget=1.0, **options)
        print(f"{name:<12}{given:<28}first {first:7.3f} s   later {later:8.4f} s", flush=True)
        return result

    single, many = f"one fit, {len(one['r']):,} rows", f"{count:,} fits, 252 rows"
    fit = row("fit", single, jm.fit, model, one)
    fits = row("fit_many", many, jm.fit_many, model, batch)
    given, result = (single, fit) if size == "small" else (many, fits)
    row("to_frame", given, result.to_frame)
    row("laplace", given, _laplace, result)
    row("profile", given, jm.profile, result, "sigma")
    row("predict", given, jm.predict, result, _value_at_risk)
    row("audit", given, jm.audit, result)
    if size == "small":
        row("cross_check", given, jm.cross_check, result)
    else:
        row("cross_check", f"the worst {sampled} of them", jm.cross_check, fits, max_fits=sampled)
