"""Cut ecb_returns.csv from the European Central Bank's history of euro reference rates.

python models/data/cut_ecb.py eurofxref-hist.csv
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

if __name__ == "__main__":
    rates = pd.read_csv(sys.argv[1], index_col="Date").sort_index().tail(253).dropna(axis="columns")
    returns = np.log(rates).diff().tail(252).rename_axis(index="date", columns="currency")
    table = returns.unstack().sort_index().round(7).rename("r")
    table.to_csv(Path(__file__).with_name("ecb_returns.csv"))
