"""Rows sort by what the order column means, and a window needs no memory of its own."""

import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmap as jm
from tests.data.support import BACKENDS, collect, get_column

# Each is in its true order, which is not that of its text.
ORDERS = {
    "weeks": ["2025-W53", "2026-W1", "2026-W2", "2026-W10"],
    "weeks spelt in two ways": ["2026W01", "2026-W02", "2026W03", "2026-W04"],
    "numbered months": ["2025M12", "2026M1", "2026M2", "2026M10"],
    "fiscal years": ["1999-00", "2010-11", "2011-12", "2012-13"],
    "quarters": ["2025Q4", "2026Q1", "2026-Q2", "2026Q3"],
    "numbers": ["-2", "-1", "9", "10"],
    "decimals": [Decimal(number) for number in (-2, -1, 9, 10)],
    "unpadded dates": ["2026-1-9", "2026-1-10", "2026-2-1", "2026-10-1"],
    "day first": ["30/12/2025", "31/12/2025", "01/01/2026", "02/01/2026"],
    "month names": ["Dec 2025", "Jan 2026", "Feb 2026", "Apr 2026"],
    "two separators": ["2026-01-01T08:00", "2026-01-01 09:00", "2026-01-01T10:00", "2026-01-02"],
    "offsets": [f"2026-01-01T{t}" for t in ("09:00+09:00", "01:00Z", "03:00+01:00", "00:00-05:00")],
    "times of day": ["9:30", "10:00", "11:00 AM", "1:00 PM"],
    "default categories": pd.Categorical(["1", "2", "10", "20"]),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ORDERS)
def test_rows_sort_by_meaning_and_keep_their_labels(kind, backend):
    table = pd.DataFrame({"t": ORDERS[kind], "y": range(4)}).iloc[[2, 0, 3, 1]]
    collection = collect(BACKENDS[backend](table), order="t", window=2)
    assert get_column(collection).tolist() == [0, 1, 2, 3]
    assert list(collection.keys()["t"]) == list(ORDERS[kind])[1:]


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_weeks_in_a_file(extension, tmp_path):
    table, path = (
        pd.DataFrame({"t": ORDERS["weeks"], "y": range(4)})[::-1],
        tmp_path / f"d.{extension}",
    )
    getattr(table, f"to_{extension}")(path, index=False)
    assert get_column(collect(path, order="t")).tolist() == [0, 1, 2, 3]


@given(st.lists(st.tuples(st.integers(1999, 2001), st.integers(0, 53)), min_size=1, max_size=9))
def test_weeks_sort_as_pairs_of_numbers_and_ties_keep_their_order(weeks):
    table = pd.DataFrame({"t": [f"{year}-W{week}" for year, week in weeks], "y": range(len(weeks))})
    expected = sorted(range(len(weeks)), key=weeks.__getitem__)
    assert get_column(collect(table, order="t")).tolist() == expected


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (["spring", "autumn"], "row 0 .*'spring'.*ordered categorical"),
        (pd.Categorical(["visit 9", "visit 10"]), "row 0 .*'visit 9'"),
        (["2026-01-01", "soon"], "row 1 .*'soon'"),
        (["01/02/2026", "02/01/2026"], "dayfirst=True"),
        (["2026.9", "2026.10"], "row 1 .*tenth month"),
        (["2026W1", "2026M2"], "row 0 .*'2026W1'"),
        ([str(10**20), str(10**20 + 1)], "too many digits"),
        ([b"9", b"10"], "binary"),
    ],
)
def test_text_with_no_provable_order_is_refused(labels, cause):
    with pytest.raises(jm.ModelError, match=cause):
        collect(pd.DataFrame({"t": labels, "y": 1.0}), order="t")


@pytest.mark.parametrize(("dayfirst", "expected"), [(True, [1, 0]), (False, [0, 1])])
def test_dayfirst_applies_to_a_frame(dayfirst, expected):
    table = pd.DataFrame({"t": ["01/02/2026", "02/01/2026"], "y": [0, 1]})
    collection = collect(table, order="t", text_format={"dayfirst": dayfirst})
    assert get_column(collection).tolist() == expected


def test_uint64_sorts_exactly_in_a_dict():
    data = {"t": np.array([[2**63 + 1, 2**63, 5]], np.uint64), "y": np.array([[2, 1, 0]])}
    assert get_column(collect(data, order="t")).tolist() == [0, 1, 2]


@pytest.mark.parametrize("window", [10**9, 10**30])
@pytest.mark.parametrize(
    "data", [pd.DataFrame({"y": np.ones(5)}), {"y": np.ones((2, 5))}, [{"y": np.ones(5)}]]
)
def test_a_huge_window_is_refused_before_it_is_allocated(data, window):
    tracemalloc.start()
    try:
        with pytest.raises(jm.ModelError, match=f"window={window:,} .* 5 rows"):
            collect(data, window=window)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("option", "ends"), [("step", [4]), ("latest", [2, 3, 4])])
def test_a_huge_step_or_latest_does_not_overflow(option, ends):
    collection = collect(pd.DataFrame({"y": np.ones(5)}), window=3, **{option: 10**30})
    assert collection.keys()["end"].tolist() == ends
