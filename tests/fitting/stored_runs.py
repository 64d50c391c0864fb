"""The model and table that the tests of stored, streamed and distributed runs share.

Run as a module, this fits the table into a directory, and pauses for good during the third write.
"""

import sys
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow.parquet as pq

import jaxmap as jm
from tests.support import POSITIVE, REAL, declare, quietly

ROWS = 12
STORED = Path(__file__).parent / "stored"


def log_joint(p, data):
    z = (data["y"] - p["mu"]) / p["sigma"]
    return jm.Terms(0.0, -(z**2) / 2 - jnp.log(p["sigma"]))


NORMAL = declare(log_joint, lambda p, d: {"first": d["y"][0] - p["mu"]}, mu=REAL, sigma=POSITIVE)


def fit_many(*args, **options):
    return quietly(jm.fit_many, *args, **options)


def read_contents(directory):
    files = filter(Path.is_file, directory.iterdir())
    return {file.name: (file.read_bytes(), file.stat().st_mtime_ns) for file in files}


def table(count, ragged=False):
    """Shuffled rows of ``count`` groups. The fourth group has a missing value."""
    group, day = np.divmod(np.arange(count * ROWS), ROWS)
    # Plain arithmetic, so that no release of NumPy changes the data of the stored fixtures.
    scramble = (np.arange(len(group)) ** 3 * 7919 + 13) % 1009
    y = np.where((group == 3) & (day == 5), np.nan, scramble / 128 + group % 5)
    frame = pd.DataFrame({"id": group, "name": [f"{g:03}" for g in group], "y": y})
    frame["date"] = pd.Timestamp("2020-01-05") + pd.to_timedelta(day, "D")
    kept = day < ROWS - (group % 3) * ragged
    return frame[kept].iloc[np.argsort(scramble[kept], kind="stable")].reset_index(drop=True)


def assert_identical(one, other):
    assert len(one) == len(other) and one.counts() == other.counts()
    for name in ("mode", "last", "pinned", "sd", "cov", "keys", "levels", "status", "message"):
        np.testing.assert_equal(getattr(one, name), getattr(other, name), name)
    for name in ("ok", "log_density", "distance", "n_evals", "dropped"):
        np.testing.assert_equal(getattr(one, name), getattr(other, name), name)
    ends = [[[vars(end) for end in ends] for ends in f[:20].modes] for f in (one, other)]
    np.testing.assert_equal(*ends)
    pd.testing.assert_frame_equal(pd.DataFrame(one.keys), pd.DataFrame(other.keys))


def assert_alike(one, other):
    """The same within the tolerance, as runs with different pilots are."""
    pd.testing.assert_frame_equal(one.to_frame(), other.to_frame(), rtol=2e-3, atol=1e-3)
    for name in ("message", "dropped", "levels"):
        np.testing.assert_equal(getattr(one, name), getattr(other, name), name)


if __name__ == "__main__":
    written, write = [], pq.write_table

    def write_and_pause(content, path, **options):
        write(content, path, **options)
        written.append(path)
        if len(written) == 3:
            path.write_bytes(path.read_bytes()[:100])
            print("writing", flush=True)
            time.sleep(600)

    pq.write_table = write_and_pause
    fit_many(NORMAL, table(1000), by="id", out=sys.argv[1])
