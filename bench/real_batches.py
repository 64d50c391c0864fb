"""Measure fit_many on real batches: python -m bench.real_batches [names] [--scale FRACTION]

Each measurement runs in a fresh process, whose time includes imports and compiling unless the line
says otherwise. The targets hold for a scale of 1.
"""

import argparse
import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import jaxmap as jm
from bench import rates
from bench.workloads import POSITIVE, student_t

MODEL = jm.Model(
    student_t, {"mu": jm.Param(), "sigma": jm.Param(POSITIVE), "nu": jm.Param(POSITIVE)}
)

# Rows in a group, the type of the keys, and whether a group's rows lie together in the file.
LAYOUTS = [(100, "text", False)]


def command(function, *arguments):
    call = json.dumps([function.__name__, *arguments], default=str)
    return [sys.executable, "-m", "bench.real_batches", "--child", call]


def fresh(function, *arguments):
    """What the function returns in a process of its own, with the seconds and peak gigabytes."""
    start = time.perf_counter()
    output = subprocess.run(command(function, *arguments), check=True, stdout=subprocess.PIPE)
    return json.loads(output.stdout) | {"seconds": time.perf_counter() - start}


def peak_gigabytes():
    # On Linux, getrusage would count the memory of the parent that this process was forked from.
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def report(what, figure, target, is_met):
    print(f"{what:<62}{figure:>14}   target {target:<12}{'' if is_met else 'MISSED'}", flush=True)


def some_returns(scale):
    table = rates.returns()
    names = table["currency"].unique()
    return table[table["currency"].isin(names[: max(round(scale * len(names)), 1)])]


def fit_years(scale):
    return {"fits": len(jm.fit_many(MODEL, some_returns(scale), by=["currency", "year"]))}


def check_years(scale):
    table = some_returns(scale)
    fits = jm.fit_many(MODEL, table, by=["currency", "year"])
    pegged, converged, different = 0, 0, 0
    for fit, (_, group) in zip(fits, table.groupby(["currency", "year"])["r"], strict=True):
        alone = jm.fit(MODEL, {"r": group.to_numpy()})
        is_far = any(abs(fit.mode[n] - alone.mode[n]) > 1e-3 * alone.sd[n] for n in alone.mode)
        different += fit.status != alone.status or is_far
        if not group.any():
            pegged, converged = pegged + 1, converged + (fit.status == "converged")
    return {"pegged": pegged, "converged": converged, "different": different}


def years(scale, folder):
    run = fresh(fit_years, scale)
    report(f"{run['fits']} currency-years", f"{run['seconds']:.1f} s", "15 s", run["seconds"] <= 15)
    run = fresh(check_years, scale)
    report(f"  converged among {run['pegged']} pegged", run["converged"], 0, not run["converged"])
    report("  different from jm.fit", run["different"], 0, not run["different"])


def fit_windows(scale):
    fits = jm.fit_many(MODEL, some_returns(scale), by="currency", order="date", window=252)
    return {"fits": len(fits.to_frame())}


def windows(scale, folder):
    run = fresh(fit_windows, scale)
    report(f"{run['fits']:,} windows", f"{run['seconds']:.1f} s", "30 s", run["seconds"] <= 30)
    report("  peak memory", f"{run['peak']:.2f} GB", "1.5 GB", run["peak"] < 1.5)


def draw(rng, lengths):
    scales = np.exp(rng.uniform(np.log(0.003), np.log(0.03), len(lengths)))
    return scales.repeat(lengths) * rng.standard_t(5, lengths.sum())


def fit_lengths(count, is_ragged):
    rng = np.random.default_rng(0)
    lengths = rng.integers(20, 2001, count) if is_ragged else np.full(count, 1010)
    table = pd.DataFrame({"id": np.arange(count).repeat(lengths), "r": draw(rng, lengths)})
    speeds = {}
    for call in ("first", "second"):
        start = time.perf_counter()
        jm.fit_many(MODEL, table, by="id")
        speeds[call] = len(table) / (time.perf_counter() - start)
    return speeds


def ragged(scale, folder):
    count = round(10_000 * scale)
    uneven, even = fresh(fit_lengths, count, True), fresh(fit_lengths, count, False)
    for call, note in ("first", "with compiling"), ("second", "once compiled"):
        ratio = uneven[call] / even[call]
        what = f"{count:,} ragged groups, rows/s against equal, {note}"
        report(what, f"{ratio:.2f}x", ">= 0.5x", ratio >= 0.5)


def write_parquet(path, count, rows, keys, is_grouped):
    rng = np.random.default_rng(0)
    names = pa.array([f"series-{n}" for n in range(count)] if keys == "text" else np.arange(count))
    scales = np.exp(rng.uniform(np.log(0.003), np.log(0.03), count))
    with pq.ParquetWriter(path, pa.schema({"id": names.type, "r": pa.float64()})) as writer:
        for start in range(0, count * rows, 1 << 20):
            row = np.arange(start, min(start + (1 << 20), count * rows))
            group = row // rows if is_grouped else row % count
            r = scales[group] * rng.standard_t(5, len(row))
            writer.write_table(pa.table({"id": names.take(group), "r": r}))


def fit_parquet(path, out):
    return {"fits": len(jm.fit_many(MODEL, path, by="id", out=out))}


def parquet(scale, folder, layouts=LAYOUTS):
    for rows, keys, is_grouped in layouts:
        runs = []
        for count in (round(100_000 * scale), round(1_000_000 * scale)):
            write_parquet(folder / "data.parquet", count, rows, keys, is_grouped)
            runs.append(fresh(fit_parquet, folder / "data.parquet", folder / "out"))
            shutil.rmtree(folder / "out")
        small, large = runs
        print(
            f"{small['fits']:,} to {large['fits']:,} fits from Parquet: {rows} rows each, {keys} "
            f"keys, {'grouped' if is_grouped else 'interleaved'}"
        )
        for name, what, unit, most in ("seconds", "time", "s", 11), ("peak", "memory", "GB", 1.5):
            ratio = large[name] / small[name]
            what = f"  {what}, {small[name]:.2f} to {large[name]:.2f} {unit}"
            report(what, f"{ratio:.2f}x", f"{most}x", ratio <= most)


def parts_in(folder):
    return {part.name: part.read_bytes() for part in folder.glob("part-*.parquet")}


def kills(scale, folder):
    """Each kill falls in a resumed run. When one finishes first, the next starts from nothing."""
    rng, path = np.random.default_rng(0), folder / "data.parquet"
    write_parquet(path, round(200_000 * scale), 50, "integer", True)
    start = time.time()
    seconds = fresh(fit_parquet, path, folder / "unbroken")["seconds"]
    claimed = (folder / "unbroken/_manifest.json").stat().st_mtime - start
    expected, out = parts_in(folder / "unbroken"), folder / "killed"
    wanted, killed, lost, finished, different = max(round(20 * scale), 2), 0, 0, 0, 0
    while killed < wanted or out.exists():
        before = parts_in(out)
        with subprocess.Popen(command(fit_parquet, path, out), stdout=subprocess.DEVNULL) as child:
            try:
                code = child.wait(rng.uniform(0.8 * claimed, seconds) if killed < wanted else None)
            except subprocess.TimeoutExpired:
                child.kill()
                code, killed = None, killed + 1
        lost += len(before.items() - parts_in(out).items())
        if code is not None:
            finished, different = finished + 1, different + (code != 0 or parts_in(out) != expected)
            shutil.rmtree(out)
    report(f"Finished parts lost or changed in {killed} kills", lost, 0, not lost)
    report(f"  of {finished} resumed runs, unlike an unbroken one", different, 0, not different)


MEASUREMENTS = {f.__name__: f for f in (years, windows, ragged, parquet, kills)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(MEASUREMENTS)}; default all")
    parser.add_argument("--scale", type=float, default=1.0, help="the share of each size to run")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        warnings.simplefilter("ignore", jm.FitWarning)
        found = globals()[arguments.child[0]](*arguments.child[1:])
        print(json.dumps(found | {"peak": peak_gigabytes()}))
        return
    if unknown := set(arguments.names) - MEASUREMENTS.keys():
        parser.error(f"no measurement is named {unknown.pop()!r}")
    for name in arguments.names or MEASUREMENTS:
        with tempfile.TemporaryDirectory() as folder:
            MEASUREMENTS[name](arguments.scale, Path(folder))


if __name__ == "__main__":
    main()
