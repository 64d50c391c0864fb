"""Marginal modes of logistic mixed models, beside glmmTMB and lme4 where R has them."""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import jaxmap as jm
from tests.marginal.mixed_models import generalised, simulate

_R_LOOP = """
arguments <- commandArgs(TRUE)
suppressMessages(library(arguments[2], character.only = TRUE))
fit <- if (arguments[2] == "lme4") glmer else glmmTMB
sets <- split(read.csv(arguments[1]), ~set)
one <- function(d) as.numeric(logLik(suppressMessages(fit(y ~ x + (1 | g), d, family = binomial))))
invisible(one(head(sets[[1]], 200)))
seconds <- system.time(heights <- sapply(sets, one))[["elapsed"]]
cat(seconds, heights)
"""


def in_r(package, sets):
    """Seconds for a loop over the data sets, and each one's log likelihood."""
    if not shutil.which("Rscript"):
        return np.nan, np.nan
    with tempfile.TemporaryDirectory() as folder:
        data, script = Path(folder, "data.csv"), Path(folder, "loop.R")
        pd.concat([pd.DataFrame(one).assign(set=n) for n, one in enumerate(sets)]).to_csv(data)
        script.write_text(_R_LOOP)
        done = subprocess.run(["Rscript", script, data, package], capture_output=True, check=True)
    seconds, *heights = map(float, done.stdout.split())
    return seconds, np.array(heights)


def first_and_later(call):
    times = []
    for _ in range(2):
        began = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - began)
    return *times, result


def main():
    model, seconds = generalised("binomial"), {}
    for groups in (1_000, 10_000):
        data = simulate("binomial", groups, 10)
        first, seconds[groups], fit = first_and_later(
            lambda d=data: jm.fit(model, d, marginalize="u")
        )
        print(
            f"{groups:,} groups of 10: {seconds[groups]:.2f} s, first {first:.1f} s, {fit.status}"
        )
    peer, heights = in_r("glmmTMB", [data])
    print(f"glmmTMB: {peer:.2f} s; log likelihood off by {np.max(fit.log_density - heights):.1g}")
    print(f"Ten times the groups take {seconds[10_000] / seconds[1_000]:.1f} times as long")

    sets = [simulate("binomial", seed=seed) for seed in range(1000)]
    first, later, fits = first_and_later(lambda: jm.fit_many(model, sets, marginalize="u"))
    print(
        f"1,000 models of 30 groups of 6: {later:.2f} s, first call {first:.1f} s, {fits.counts()}"
    )
    for package in ("lme4", "glmmTMB"):
        peer, heights = in_r(package, sets[:50])
        gap = np.max(abs(fits.log_density[:50] - heights))
        print(f"{package}, from 50 of them: {20 * peer:.0f} s; log likelihoods differ by {gap:.1g}")


if __name__ == "__main__":
    main()
