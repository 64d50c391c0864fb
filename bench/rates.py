"""Daily returns from the European Central Bank's file of euro reference rates."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

RATES = Path(os.environ.get("ECB_RATES", Path(__file__).parents[2] / "shared/data/ecb_rates.csv"))


def returns():
    """A long table of log returns: currency, date, year and r."""
    wide = pd.read_csv(RATES, parse_dates=["Date"]).rename(columns={"Date": "date"})
    long = wide.melt("date", var_name="currency", value_name="rate").dropna()
    long = long.sort_values(["currency", "date"], ignore_index=True)
    long["r"] = np.log(long["rate"]).groupby(long["currency"]).diff()
    long["year"] = long["date"].dt.year
    return long.dropna()[["currency", "date", "year", "r"]].reset_index(drop=True)
