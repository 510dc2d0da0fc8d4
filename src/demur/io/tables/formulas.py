"""Text that a spreadsheet would run as a formula has an apostrophe before it in a CSV file.

Reading takes that apostrophe off again, so such text comes back exactly as it was.
"""

import polars as pl

# Text that has apostrophes there already gets one more, or reading could not tell the two apart.
_FORMULA = r"^'*(?:\s*[=+\-@].|[\t\r])"
_NUMBER = r"^\s*[+-]?[$€£]?[\d.,' ]*\d[.,]?(?:[eE][+-]?\d+)? ?[%$€£]?\s*$"


def escaped(column: pl.Series) -> pl.Series:
    if column.dtype != pl.String:
        return column
    if not (formula := column.str.contains(_FORMULA)).any():
        return column
    formula &= ~column.str.contains(_NUMBER)
    return ("'" + column).zip_with(formula.fill_null(False), column).alias(column.name)


def unescaped(column: pl.Series) -> pl.Series:
    is_escaped = column.str.starts_with("'") & column.str.contains(_FORMULA)
    return column.str.slice(1).zip_with(is_escaped.fill_null(False), column)
