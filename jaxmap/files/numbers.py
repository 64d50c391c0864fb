"""Numbers written with a decimal point or a decimal comma."""

import pandas as pd
import pyarrow as pa

from jaxmap.files.layout import refuse_cells

OTHER_MARK = {".": ",", ",": "."}
DIGIT_SPACERS = " '\u00a0\u202f\u2009\u2019"
CURRENCY = "[$€£¥]"
# Spreadsheet and typographic spellings of a sign, as (pattern, plain form).
SIGN_SPELLINGS = [
    ("[\u2212\u2013]", "-"),
    (r"^\((.*)\)$", r"-\1"),
    (r"^(.*[0-9])-$", r"-\1"),
    (rf"^([-+]?){CURRENCY}[{DIGIT_SPACERS}]*", r"\1"),
    (rf"[{DIGIT_SPACERS}]*{CURRENCY}$", ""),
]


def _number_pattern(mark: str) -> str:
    # [0-9] rather than \d, which would admit digits that Arrow cannot convert.
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{OTHER_MARK[mark]}{DIGIT_SPACERS}][0-9]{{3}})+)"
    digits = rf"(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
    return rf"[-+]?(?:{digits}(?:[eE][-+]?[0-9]+|[{DIGIT_SPACERS}]?%)?|(?i:inf|infinity))"


class NumberCells:
    """A column's non-missing cells, indexed by line, and the decimal marks that fit each."""

    def __init__(self, text: pd.Series) -> None:
        self.text = self._plain = text
        if text.str.contains(f"[(\u2212\u2013]|-$|{CURRENCY}").any():
            for pattern, plain in SIGN_SPELLINGS:
                self._plain = self._plain.str.replace(pattern, plain, regex=True)
        self._fits = {mark: self._plain.str.fullmatch(_number_pattern(mark)) for mark in ".,"}
        self.is_number = self._fits["."] | self._fits[","]
        self.mostly_numeric = 2 * self.is_number.sum() >= len(text)
        counts = {mark: fits.sum() for mark, fits in self._fits.items()}
        self._best_mark = "," if counts[","] > counts["."] else "."
        shows_mark = self.mostly_numeric and counts["."] != counts[","]
        self.shown_mark = self._best_mark if shows_mark else None

    def parse(self, given: str | None, file_mark: str | None, usual: str | None) -> pd.Series:
        """Return int64 or float64 values, or raise an error that names the line and the fix."""
        mark = given or self.shown_mark or file_mark or "."
        refuse_cells(self.text, ~self.is_number, "is not a number; correct it or leave it empty")
        refuse_cells(
            self.text,
            ~self._fits[mark],
            f"does not fit the decimal mark {mark!r}; correct it or pass "
            f"decimal={OTHER_MARK[mark]!r}",
        )
        if given is None:
            unsettled = set() if self.shown_mark or file_mark else {".", ","} - {usual}
            # Other cells cannot turn the format's usual decimal mark into a thousands separator.
            if usual is not None and mark != usual:
                unsettled.add(usual)
            for doubtful in sorted(unsettled):
                refuse_cells(
                    self.text,
                    self._plain.str.contains(doubtful, regex=False),
                    "could hold a decimal mark or a thousands separator; pass decimal=',' or "
                    "decimal='.' to say which mark is the decimal one",
                )
        self._refuse_mixed_units()
        digits = self._plain.str.replace(
            rf"^\+|[{OTHER_MARK[mark]}{DIGIT_SPACERS}]", "", regex=True
        )
        # An exponent keeps 1.1% exact, where dividing by 100 would round twice.
        strings = pa.array(digits.str.replace(",", ".").str.replace("%", "e-2"))
        is_whole = len(digits) > 0 and digits.str.fullmatch(r"-?[0-9]+").all()
        try:
            values = strings.cast(pa.int64() if is_whole else pa.float64())
        except pa.ArrowInvalid:  # beyond int64
            values = strings.cast(pa.float64())
        return values.to_pandas().set_axis(self.text.index)

    def _refuse_mixed_units(self) -> None:
        for unit in "%$€£¥":
            has_unit = self.text.str.contains(unit, regex=False)
            if has_unit.any():
                refuse_cells(
                    self.text, ~has_unit, f"lacks the {unit} of other cells; write them all alike"
                )
