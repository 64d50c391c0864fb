import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmap.errors import ModelError
from jaxmap.files.read import read_data
from jaxmap.files.write import check_writable, write_table

KEYS = st.text('aZé07,;"| \n\r', min_size=1, max_size=5).filter(lambda key: key == key.strip())


@pytest.mark.parametrize("extension", ["csv", "tsv", "parquet"])
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(rows=st.lists(st.tuples(KEYS, st.floats(), st.integers(-(2**63), 2**63 - 1)), min_size=1))
def test_tables_round_trip(tmp_path_factory, extension, rows):
    path = tmp_path_factory.mktemp("out") / f"fits.{extension}"
    frame = pd.DataFrame(rows, columns=["key", "x", "n"])
    write_table(frame, path)
    back = read_data(path, keys=["key"], decimal=".")
    pd.testing.assert_frame_equal(back, frame, check_exact=True)


@pytest.mark.parametrize(("extension", "separator"), [("csv", ","), ("TSV", "\t")])
@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_formulas_stay_text(tmp_path, extension, separator, dtype):
    formulas = ["=1+1", "+A1", "-1+A1", "@A1", "\t=1", "\r=1"]
    labels = pd.Series([*formulas, "-1", "a=b", None], dtype=dtype)
    frame = pd.DataFrame({"=key": labels, "x": np.full(len(labels), -0.1)})
    before = frame.copy()
    write_table(frame, tmp_path / f"fits.{extension}")
    with open(tmp_path / f"fits.{extension}", newline="") as file:
        header, *rows = csv.reader(file, delimiter=separator)
    assert header == ["'=key", "x"]
    assert rows == [[key, "-0.1"] for key in (*(f"'{f}" for f in formulas), "-1", "a=b", "")]
    pd.testing.assert_frame_equal(frame, before)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "fits.parquet"
    path.write_text("old")
    with pytest.raises(ModelError, match="Cannot write"):
        write_table(pd.DataFrame({"x": [1, "a"]}), path)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_overwriting_keeps_links_and_permissions(tmp_path):
    target, link = tmp_path / "fits.csv", tmp_path / "latest.csv"
    target.touch(mode=0o600)
    link.symlink_to(target)
    write_table(pd.DataFrame({"k": ["a"], "x": [1]}).set_index("k"), link)
    assert target.read_text() == "k,x\na,1\n"
    assert target.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a.xlsx", "unknown extension"), ("absent/a.csv", "does not exist"), ("d.csv", "directory")],
)
def test_check_writable_names_the_cause(tmp_path, name, cause):
    (tmp_path / "d.csv").mkdir()
    with pytest.raises(ModelError, match=cause):
        check_writable(tmp_path / name)
