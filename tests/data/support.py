"""A model whose mode is the mean of ``y``, and the same table in each kind of frame."""

import jax
import polars as pl
import pyarrow as pa

import jaxmap as jm
from jaxmap.data.collect import collect_many
from jaxmap.data.grouping import Grouping
from jaxmap.files.options import TextFormat
from jaxmap.fitting.compiled import Outliner
from tests.support import REAL, declare

MEAN = declare(lambda p, d: jm.Terms(0.0, -((d["y"] - p["mu"]) ** 2) / 2), mu=REAL)
BACKENDS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "pyarrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
}


def collect(data, model=MEAN, per_group=None, text_format=None, **grouping):
    """What ``fit_many`` would fit, without compiling anything."""
    text_format = TextFormat(**text_format or {})
    with jax.enable_x64():
        return collect_many(
            data, None, per_group, Grouping(**grouping), Outliner(model), text_format=text_format
        )


def get_column(collection, name="y"):
    return collection.batches[0].columns[name]
