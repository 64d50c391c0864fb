"""Fits per second of jm.fit_many beside tuned peers, at equal accuracy."""

import json

import jaxmap as jm
from bench import speed_report
from bench.density import Density, take
from bench.judge import Judge
from bench.measure import RESULTS, backend, best_time, fresh, machine, parser_of, timed
from bench.tuning import Field, Trial, member_bytes
from bench.workloads import WORKLOADS, Workload

_MAY_LACK_MODES = {"exchange_rates"}
_MOST_BYTES = 18e9  # of data on the host


def measure(name, count, trials):
    workload = WORKLOADS[name]
    scale = workload.count / Workload.count
    count = int(max(min(count * scale, _MOST_BYTES / member_bytes(workload.data(1))), 1))
    data, model = workload.data(count), workload.model()
    first = timed(jm.fit_many, model, data)[0]
    later, fits = best_time(jm.fit_many, model, data)

    density, judged = Density(workload), slice(int(2560 * scale))
    judge = Judge(density, take(data, judged), name in _MAY_LACK_MODES)
    accurate = judge.accurate(density.flat(take(fits.mode, judged))) & fits.ok[judged]

    field = Field(judge, data)
    plain_compile, run = field.compile_plain()
    plain = field.time_plain(run)
    trials = [Trial(**trial) for trial in trials] if trials else field.tune()
    best = field.time(trials[0])
    return {
        "machine": machine("jaxopt", "optax", "optimistix"),
        "count": count,
        "first": first,
        "rate": count / later,
        "accuracy": judge.share(accurate),  # last, since a peer may have found further modes
        "judged": judge.count,
        "with_mode": int(judge.has_mode.sum()),
        "evals": float(fits.n_evals.mean()),
        "gradient_rate": field.gradient_rate(),
        "copy_rate": None if backend() == "cpu" else field.copy_rate(),
        "peer": best._asdict(),
        "plain": plain._asdict() | {"compile": plain_compile},
        "trials": [trial._asdict() for trial in trials],
    }


def main():
    parser = parser_of(__doc__, WORKLOADS)
    add = parser.add_argument
    add("--count", type=int, default=Workload.count, help="fits; the regression gets a tenth")
    add("--cores", type=int, help="default: one on a CPU, all beside a GPU")
    add("--reuse-tuning", action="store_true", help="time the peers with their stored settings")
    add("--stored", action="store_true", help="measure nothing; report the stored results")
    add("--write", action="store_true", help="rewrite the table and the chart in docs/")
    args = parser.parse_args()

    device = fresh(backend)
    cores = args.cores or (1 if device == "cpu" else None)
    path = RESULTS / f"speed-{device}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for name in () if args.stored else args.names or WORKLOADS:
        trials = results.get(name, {}).get("trials") if args.reuse_tuning else None
        results[name] = fresh(measure, name, args.count, trials, cores=cores)
        path.write_text(json.dumps(results, indent=1))
        print(speed_report.progress(name, results[name]), flush=True)
    if not (results := {name: results[name] for name in WORKLOADS if name in results}):
        parser.error("there are no stored results")
    print(f"\n{speed_report.text(results)}")
    if args.write:
        speed_report.write(results, device)


if __name__ == "__main__":
    main()
