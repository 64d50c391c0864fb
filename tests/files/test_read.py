import datetime
import decimal
import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.csv
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxmap.errors import ModelError
from jaxmap.files.read import read_data

CLEAN = "date,currency,r\n2026-01-02,007,-0.0123\n2026-01-13,NA,0.5\n2026-01-30,Zürich,\n"
GERMAN = "date;currency;r\n02.01.2026;007;-0,0123\n13.01.2026;NA;0,5\n30.01.2026;Zürich;\n"
NAMED = {"keys": ["currency"], "order": "date"}


@pytest.fixture
def read(tmp_path):
    def read_content(content, name="data.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_data(path, **options)

    return read_content


def assert_clean(frame):
    assert list(frame) == ["date", "currency", "r"]
    assert list(frame["date"]) == [pd.Timestamp(2026, 1, day) for day in (2, 13, 30)]
    assert list(frame["currency"]) == ["007", "NA", "Zürich"]
    np.testing.assert_array_equal(frame["r"], [-0.0123, 0.5, np.nan])
    assert list(frame.index) == [0, 1, 2]
    assert frame.attrs["problems"] == {}


SAVED_FORMS = {
    "clean": CLEAN,
    "german": GERMAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",\n", ",NA\n").replace(",", "   "),
    "padded": CLEAN.replace(",", " , "),
    "quoted": CLEAN.replace("-0.0123", ' "-0,0123"').replace("0.5", '"0,5"'),
    "title": "Returns, daily\nExported:,2026-02-01\n\n" + CLEAN,
    "padded title": "Returns;;\n;;\n" + GERMAN,
    "wide title": "Returns, daily, in logs\n" + CLEAN,
    "excel hint": "sep=;\n" + GERMAN,
    "comments": "# a, b, 3\n" + CLEAN + "# end\n",
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "repeated header": CLEAN.replace("0.5\n", "0.5\ndate,currency,r\n"),
    "header case": CLEAN.replace("date,currency", "DATE, Currency "),
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r"),
    "cp1252": GERMAN.encode("cp1252"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_saved_forms_give_the_clean_table(read, form):
    assert_clean(read(SAVED_FORMS[form], "DATA.CSV", **NAMED))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("key", ["é", "€", "São Paulo", "µg", "£", "Åland", "Côte d\u2019Or", "°C"])
def test_short_files_are_decoded(read, encoding, key):
    assert list(read(f"k,r\n{key},1\n".encode(encoding), keys=["k"])["k"]) == [key]


def test_encoding_overrides(read):
    assert list(read("k,r\nzłoty,1\n".encode("cp1250"), encoding="cp1250")["k"]) == ["złoty"]


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("r\n0,5\n\n  \n-1,25\n", [0.5, np.nan, np.nan, -1.25]),
        ("r\r\r\n1\r\r\n2\r\r\n", [1, 2]),
        ("Daily returns\n\nr\n0.5\n1\n", [0.5, 1]),
        ('r\n0.5\n""\n1\n', [0.5, np.nan, 1]),
        ("Returns, daily\n\nk,r\na,1\nb,2\n", [1, 2]),
        ("k,2020,r\na,1,2\n", [2]),
        (",r\n0,1.5\n1,2.5\n", [1.5, 2.5]),
        ("k,r\na,1.234\n", [1.234]),
        ("k;r\n0,5;1.234\n", [1234]),
        ("k;r\na;1.234,5\nb;1\u00a0000\n", [1234.5, 1000]),
        ('k,r\na,"1,234.5"\nb,1e-3\nc,+.5\nd,-Inf\n', [1234.5, 0.001, 0.5, -np.inf]),
        ("r\n\u22120.5\n(0.25)\n2-\n", [-0.5, -0.25, -2]),
        ("r\n1.1%\n-2 %\n", [0.011, -0.02]),
        ("r\n$1.50\n-$2\n", [1.5, -2]),
        ("r\n1\nN/A\n#N/A\nnull\nNaN\n-\n", [1, *[np.nan] * 5]),
        ("r\nTRUE\nNA\nfalse\n", [1, np.nan, 0]),
        ("r\n100000000000000000000\n", [1e20]),
        ("k,r\na,\n", [np.nan]),
        ("k,r\na;b,1\nc;d,2\n", [1, 2]),
    ],
)
def test_numbers(read, content, values):
    column = read(content)["r"]
    assert column.dtype.kind in "if"
    np.testing.assert_array_equal(column, values)


@pytest.mark.parametrize(
    "content",
    [
        "k,r\n東京,1\n".encode("shift_jis") + b"\x81\x40,2\n",
        "k,r\nété,1\n".encode("utf-8-sig") + b"\xe9,2\n",
        "k,r\na,1\n".encode("utf-16-le"),
        "k,r\na,1\n".encode("utf-16")[:-1],
    ],
)
@pytest.mark.parametrize("name", ["data.csv", "data.json"])
def test_bytes_that_cannot_be_decoded_name_the_option(read, content, name):
    with pytest.raises(ModelError, match="encoding="):
        read(content, name)


@given(
    values=st.lists(st.none() | st.integers(-9, 9), max_size=6).filter(any),
    writer=st.sampled_from(["polars", "pandas", "pyarrow"]),
)
def test_nulls_in_a_one_column_file_keep_their_rows(tmp_path_factory, values, writer):
    frame = pl.DataFrame({"y": values}, {"y": pl.Float64})
    path = tmp_path_factory.mktemp("nulls") / "data.csv"
    if writer == "polars":
        frame.write_csv(path)
    elif writer == "pandas":
        frame.to_pandas().to_csv(path, index=False)
    else:
        pyarrow.csv.write_csv(frame.to_arrow(), path)
    np.testing.assert_array_equal(read_data(path)["y"], frame["y"])


@pytest.mark.parametrize("offset", [0, 2])
def test_nulls_in_a_one_column_sheet_keep_their_rows(tmp_path, offset):
    values, path = [np.nan, 1, np.nan, 2], tmp_path / "data.xlsx"
    pd.DataFrame({"y": values}).to_excel(path, index=False, startrow=offset, startcol=offset)
    np.testing.assert_array_equal(read_data(path)["y"], values)


def test_column_types(read):
    frame = read("n,x,flag,sign\n9007199254740993,1.0,true,+\n-2,2,FALSE,-\n")
    assert list(frame.dtypes[:3]) == [np.int64, np.float64, bool]
    assert frame.iloc[0].tolist() == [9007199254740993, 1.0, True, "+"]
    assert frame.iloc[1].tolist() == [-2, 2.0, False, "-"]
    assert frame.attrs["problems"] == {}


@pytest.mark.parametrize(
    ("content", "explanation"),
    [
        ("k;r\na;12\nb;1.234\n", "line 3 .*'1.234'.*decimal=','"),
        ('k,r\na,"1,234"\n', "line 2 .*'1,234'.*decimal=','"),
        ('k,r\n"1,2",1.234\n', "line 2 .*'1.234'.*decimal=','"),
        ("k;r\na;0.5\nb;0.25\nc;0,5\n", "line 4 .*'0,5'"),
        ('Title\n\nk,r\n"a\nb",1\n\nc,oops\nd,2\n', "line 7 .*'oops'.*not a number"),
        ("r\n1\n\uff11\n", "line 3 .*not a number"),
        ("r\n1%\n0.02\n", "line 3 .*lacks the %"),
    ],
)
def test_doubtful_numbers_stay_text_with_an_explanation(read, content, explanation):
    frame = read(content)
    assert isinstance(frame["r"][0], str)
    assert re.search(explanation, frame.attrs["problems"]["r"])


@pytest.mark.parametrize(("mark", "value"), [(".", 1.234), (",", 1234)])
def test_decimal_settles_the_doubt(read, mark, value):
    assert list(read("k;r\na;1.234\n", decimal=mark)["r"]) == [value]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *[
            (cell, "2026-01-31")
            for cell in (
                *("2026/1/31", "31/01/2026", "1/31/2026", "31.01.2026", "1/31/26", "31 Jan 2026"),
                *("31-JAN-26", "31JAN2026", "Saturday, January 31st, 2026"),
            )
        ],
        ("2026-01-31T10:30:00.25", "2026-01-31 10:30:00.25"),
        ("1/31/2026 1:05 PM", "2026-01-31 13:05"),
        ("2026-01-31T00:30:00+01:00", "2026-01-30 23:30Z"),
        *[(cell, "2026-04-01") for cell in ("2026-04", "04.2026", "Apr 2026", "2026Q2")],
    ],
)
def test_date_spellings(read, cell, expected):
    assert list(read(f"t;r\n{cell};1\n", order="t")["t"]) == [pd.Timestamp(expected)]


def test_order_may_be_numbers(read):
    assert list(read("t,r\n10,1\n9,1\n", order="t")["t"]) == [10, 9]


@pytest.mark.parametrize(("dayfirst", "month"), [(True, 2), (False, 1)])
def test_dayfirst_settles_the_doubt(read, dayfirst, month):
    assert read("t,r\n01/02/2026,1\n", order="t", dayfirst=dayfirst)["t"][0].month == month


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("", {}, "empty"),
        ("\n \n", {}, "empty"),
        ("a,b\n", {}, "no data rows"),
        ("0.5,1\n0.25,2\n", {}, "no header"),
        ("a,0.5\nk,r\nb,0.25\n", {"keys": ["k"]}, "no header"),
        ("a,a\n1,2\n", {}, "duplicate header.*'a'"),
        (CLEAN, {"keys": ["pair"]}, "no column is named 'pair'.*currency"),
        ("Ab,aB\n1,2\n", {"keys": ["ab"]}, "exact spelling"),
        ("k,r\na,0,5\nb,1,5\n", {}, "line 2 .*decimal commas"),
        (CLEAN + "2026-02-01,0.5\n", {}, "line 5 has 2 cell"),
        ('r,k\n1,"a\n2,b\n3,c\n', {}, "line 2 has a quote"),
        ("t,r\n01/01/2026,1\n01/02/2026,1\n", {"order": "t"}, "'01/02/2026'.*dayfirst=False"),
        ("t,r\n26-01-30,1\n", {"order": "t"}, "more than one date"),
        ("t,r\n31/01/2026,1\n01/31/2026,1\n", {"order": "t"}, "line 3 .*'01/31/2026'"),
        ("t,r\n31/12/68,1\n31/01/69,1\n", {"order": "t"}, "century"),
        ("t,r\n2026-02-30,1\n", {"order": "t"}, "line 2 .*'2026-02-30'"),
        ("t,r\n2026-02-03 25:00,1\n", {"order": "t"}, "time of day"),
        ("t,r\n2026-02-03T01:00Z,1\n2026-02-04,1\n", {"order": "t"}, "time zone"),
        ("t,r\n1,1\n,2\n", {"order": "t"}, "line 3 has no 't'"),
        (CLEAN, {"encoding": "ascii"}, "encoding='ascii'"),
        (CLEAN, {"decimal": ";"}, "decimal=';'"),
        (CLEAN, {"name": "data.doc"}, "unknown extension '.doc'"),
        (CLEAN, {"name": "data.xlsx"}, "not a readable xlsx"),
        (CLEAN, {"name": "data.parquet"}, "not a readable Parquet"),
        ('{"y": [[1, 2], [3]]}', {"name": "data.json"}, "'y' is ragged"),
        ('{"y": 1, "y": 2}', {"name": "data.json"}, "duplicate name"),
        ('{"y": {"1": 2}}', {"name": "data.json"}, "'y' holds an object"),
        ('[{"y": 1}]', {"name": "data.json"}, "one object"),
        ('{"y": ', {"name": "data.json"}, "not valid JSON.*line 1"),
    ],
)
def test_errors_name_the_cause(read, content, options, cause):
    with pytest.raises(ModelError, match=cause):
        read(content, **options)


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(ModelError, match="does not exist"):
        read_data(tmp_path / "absent.csv")
    with pytest.raises(ModelError, match="is a directory"):
        read_data(tmp_path)


def test_stan_json(read):
    content = '{"N": 2, "s": "Inf", "k": [[1, 2], [3, 4]], "y": [0.1, "NaN", "-inf", null]}'
    data = read(content.encode("utf-8-sig"), "data.json")
    assert type(data["N"]) is int
    assert (data["N"], data["s"]) == (2, np.inf)
    np.testing.assert_array_equal(data["k"], np.array([[1, 2], [3, 4]]), strict=True)
    np.testing.assert_array_equal(data["y"], [0.1, np.nan, -np.inf, np.nan])


@pytest.fixture(params=["dates", "text"])
def typed_table(request):
    dates = [datetime.date(2026, 1, day) for day in (2, 13, 30)]
    return pd.DataFrame(
        {
            "Date": dates if request.param == "dates" else [f"{d:%d/%m/%Y}" for d in dates],
            "currency": ["007", "NA", "Zürich"],
            "r": [-0.0123, 0.5, None],
        }
    )


def test_parquet_with_an_index_and_decimals(tmp_path, typed_table):
    typed_table["r"] = [decimal.Decimal("-0.0123"), decimal.Decimal("0.5"), None]
    typed_table.set_index("Date").to_parquet(tmp_path / "data.parquet")
    assert_clean(read_data(tmp_path / "data.parquet", **NAMED))


def test_xlsx_with_notes_and_an_offset_table(tmp_path, typed_table):
    with pd.ExcelWriter(tmp_path / "data.xlsx") as book:
        pd.DataFrame({"About": ["Daily returns"]}).to_excel(book, sheet_name="Notes", index=False)
        typed_table.to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1)
    assert_clean(read_data(tmp_path / "data.xlsx", **NAMED))
    assert read_data(tmp_path / "data.xlsx", decimal=",")["r"][0] == -0.0123


def test_xlsx_with_two_data_sheets_is_refused(tmp_path, typed_table):
    with pd.ExcelWriter(tmp_path / "data.xlsx") as book:
        for name in ("2025", "2026"):
            typed_table.to_excel(book, sheet_name=name, index=False)
    with pytest.raises(ModelError, match="'2025', '2026'"):
        read_data(tmp_path / "data.xlsx")


@pytest.mark.parametrize(
    "days",
    [
        ("02012026", "13012026", "30012026"),
        ("2012026", "13012026", "30012026"),
        ("01022026", "01132026", "01302026"),
    ],
)
def test_dates_of_digits_alone_with_the_year_last(read, days):
    content = CLEAN
    for iso, day in zip(re.findall(r"2026-\S{5}", CLEAN), days, strict=True):
        content = content.replace(iso, day)
    assert_clean(read(content, **NAMED))


def test_other_digits_sort_as_numbers_and_unclear_dates_are_refused(read):
    for numbers in ([20101920, 20121231], [20120119, 20120120], [31012026, 31012027 + 100]):
        content = "t,r\n" + "".join(f"{number},0.5\n" for number in numbers)
        assert read(content, order="t")["t"].tolist() == numbers
    with pytest.raises(ModelError, match="dayfirst=True"):
        read("t,r\n01022026,0.5\n02012026,0.5\n", order="t")
