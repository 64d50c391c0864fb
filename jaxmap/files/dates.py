"""Dates and times in the column that sorts the rows."""

import pandas as pd

from jaxmap.files.layout import refuse_cells

MONTH_DOT_YEAR = r"(?:0[1-9]|1[0-2])\.(?:19|20)\d\d"
DAY, MONTH, YEAR = r"(?:0[1-9]|[12]\d|3[01])", r"(?:0[1-9]|1[0-2])", r"(?:19|20)\d\d"
# A spreadsheet drops the leading zero of a date that it takes for a number.
YEAR_LAST = rf"(?:(?:{DAY}|[1-9]){MONTH}|(?:{MONTH}|[1-9]){DAY}){YEAR}"
YEAR_FIRST = YEAR + MONTH + DAY
ZONE = r"\s*(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)"
LOCAL_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:\s*[AaPp][Mm])?"
CLOCK = rf"{LOCAL_CLOCK}(?:{ZONE})?"
INVALID_CLOCK = "has no valid time of day; correct it"
# Applied in turn, these reduce a date to the fields of the formats below.
SIMPLIFICATIONS = [
    (r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*", ""),
    (r"(\d)(?:st|nd|rd|th)\b", r"\1"),
    (r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*", r" \1 "),
    (r"^(\d{4})[- ]?q(\d)$", r"q\2 \1"),
    *((f"^q{quarter + 1}[- ]", f"{3 * quarter + 1} ") for quarter in range(4)),
    (r"[-/.,\s]+", " "),
]
CLEAR_FORMATS = [
    *("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y"),
    *("%Y %m", "%m %Y", "%b %Y", "%Y %b"),
]
DAY_FIRST = ["%d %m %Y", "%d %m %y"]
MONTH_FIRST = ["%m %d %Y", "%m %d %y"]
# A year, the letter of a unit such as W for week, a number within the year, and perhaps a weekday.
PERIOD = r"([0-9]{4})[-_/ ]?({unit})([0-9][0-9]?)(?:-([1-7]))?"
PERIOD_UNITS = ("[Ww]", "[Mm]", "[Hh]")
# Without a letter, as in the fiscal year 2012-13. Such a column may also be one of months.
NUMBERED_PERIOD = r"([0-9]{4})(-)([0-9][0-9])()"
EPOCH = "1970-01-01"


def parse_dates(text: pd.Series, dayfirst: bool | None) -> pd.Series:
    """Parse a column indexed by line. Times with an offset come back in UTC."""
    # A long table repeats its dates, so only the distinct ones are parsed.
    codes, _ = text.factorize()
    return _parse_stamps(text.drop_duplicates(), dayfirst).iloc[codes].set_axis(text.index)


def _find_period_pattern(text: pd.Series) -> str | None:
    patterns = [PERIOD.replace("{unit}", unit) for unit in PERIOD_UNITS]
    if not text.str.fullmatch(rf"\d{{4}}-{MONTH}").all():
        patterns.append(NUMBERED_PERIOD)
    return next((pattern for pattern in patterns if text.str.fullmatch(pattern).all()), None)


def holds_time_labels(text: pd.Series) -> bool:
    """Whether the cells are numbered periods or times of day, which sort but name no date."""
    text = text.drop_duplicates()
    return bool(_find_period_pattern(text)) or text.str.fullmatch(LOCAL_CLOCK).all()


def rank_time_labels(text: pd.Series) -> pd.Series:
    if pattern := _find_period_pattern(text):
        numbers = text.str.extract(pattern)[[0, 2, 3]].fillna("").replace("", "0").astype(int)
        return numbers @ [1000, 10, 1]
    times = _parse_clocks(text)
    refuse_cells(text, times.isna(), INVALID_CLOCK)
    return times


def with_separators(text: pd.Series) -> pd.Series | None:
    """Dates such as 31012026 as 31/01/2026, or None if the column is of anything else."""
    if not text.str.fullmatch(YEAR_LAST).all() or text.str.fullmatch(YEAR_FIRST).all():
        return None
    return text.str.replace(r"^(\d\d?)(\d\d)(\d{4})$", r"\1/\2/\3", regex=True)


def _parse_stamps(text: pd.Series, dayfirst: bool | None) -> pd.Series:
    has_zone = text.str.contains(rf":\d\d(?:[.,]\d+)?(?:\s*[AaPp][Mm])?{ZONE}$")
    if has_zone.any():
        refuse_cells(
            text, ~has_zone, "lacks the time zone that other rows have; write them all alike"
        )
    date_text = text.str.replace(rf"(?:T|,?\s+){CLOCK}$", "", regex=True)
    stamps = _parse_days(date_text, dayfirst)
    has_clock = date_text != text
    if has_clock.any():
        clocks = text.str.replace(rf"^.*?[T\s]({CLOCK})$", r"\1", regex=True)
        stamps += _parse_clocks(clocks.where(has_clock, "00:00"))
        refuse_cells(text, stamps.isna(), INVALID_CLOCK)
    return stamps.dt.tz_localize("UTC") if has_zone.any() else stamps


def _parse_days(text: pd.Series, dayfirst: bool | None) -> pd.Series:
    codes, _ = text.factorize()
    distinct = text.drop_duplicates()
    fields = distinct.str.lower()
    for pattern, replacement in SIMPLIFICATIONS:
        fields = fields.str.replace(pattern, replacement, regex=True)
    fields = fields.str.strip()

    orders = {True: [DAY_FIRST], False: [MONTH_FIRST], None: [DAY_FIRST, MONTH_FIRST]}[dayfirst]
    if dayfirst is None and distinct.str.fullmatch(r"\d\d-\d\d-\d\d").all():
        orders.append(["%y %m %d"])
    readings = [_parse_formats(fields, CLEAR_FORMATS + formats) for formats in orders]
    days = max(readings, key=pd.Series.count)
    refuse_cells(
        distinct,
        days.isna(),
        "is not a number, nor a date in the column's day and month order; write it as 2026-01-31, "
        "or make the column an ordered categorical",
    )
    for other in readings:
        if other.notna().all():
            refuse_cells(
                distinct,
                other != days,
                "can be read as more than one date; pass dayfirst=True or dayfirst=False",
            )
    # Two-digit years wrap from 2068 to 1969, which would sort 1968 last.
    short_years = days.dt.year.where(~distinct.str.contains(r"\d{4}"))
    if short_years.min() < 2000:
        refuse_cells(distinct, short_years > 2050, "has an unclear century; write four-digit years")
    return days.iloc[codes].set_axis(text.index)


def _parse_formats(fields: pd.Series, formats: list[str]) -> pd.Series:
    days = pd.Series(pd.NaT, index=fields.index, dtype="datetime64[us]")
    for date_format in formats:
        unread = days.isna()
        days[unread] = pd.to_datetime(fields[unread], format=date_format, errors="coerce")
    return days


def _parse_clocks(clocks: pd.Series) -> pd.Series:
    """Return each time as its distance from midnight UTC."""
    codes, distinct = clocks.factorize()
    stamps = f"{EPOCH} " + distinct.str.replace(",", ".")
    moments = pd.to_datetime(stamps, format="mixed", utc=True, errors="coerce")
    return pd.Series((moments - pd.Timestamp(EPOCH, tz="UTC"))[codes], index=clocks.index)
