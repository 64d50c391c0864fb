"""Fit models with planted answers, and count wrong statuses and wrong points."""

import argparse
import time
import warnings
from typing import NamedTuple

import numpy as np

import jaxmap as jm
from bench.planted_models import FAMILIES


class Score(NamedTuple):
    wrong_points: list  # the draws that are ok beside a point that is not the mode
    wrong_statuses: list  # (draw, planted status, status found)


def score(family, count, seed=0):
    model, draw = FAMILIES[family]
    planted = [draw(np.random.default_rng([seed, number])) for number in range(count)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jm.FitWarning)
        fits = jm.fit_many(model, [one.data for one in planted], seed=seed)

    def is_at_mode(number, one):
        return one.mode is not None and all(
            np.all(np.abs(fits.mode[name][number] - value) <= 1e-3 * one.sd[name])
            for name, value in one.mode.items()
        )

    numbered = list(enumerate(planted))
    return Score(
        [n for n, one in numbered if fits.ok[n] and not is_at_mode(n, one)],
        [
            (n, one.status, str(fits.status[n]))
            for n, one in numbered
            if fits.status[n] != one.status
        ],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--count", type=int, default=2000, help="fits of each family")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for family in args.families:
        began = time.perf_counter()
        found = score(family, args.count, args.seed)
        print(
            f"{family}: {args.count} fits in {time.perf_counter() - began:.0f} s, "
            f"{len(found.wrong_points)} ok beside a wrong point {found.wrong_points[:5]}, "
            f"{len(found.wrong_statuses)} with another status {found.wrong_statuses[:5]}",
            flush=True,
        )


if __name__ == "__main__":
    main()
