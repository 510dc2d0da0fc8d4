"""What the text in one cell means. Files, Python and HTTP all come here.

Some spellings have two readings: 1,234 by the decimal mark, and 01/02/2024 by the order of
day and month. `number_readings` and `date_readings` give each reading under the name of its
convention, and `settle` picks one or refuses.
"""

import contextlib
import datetime
import functools
import re
import unicodedata
from collections.abc import Mapping
from typing import Any, Literal

from demur.errors import DemurError, quoted

DecimalMark = Literal[".", ","]
DateOrder = Literal["dmy", "mdy", "ymd"]
DateForm = Literal[
    "digits", "years", "serial", "seconds", "milliseconds", "microseconds", "nanoseconds"
]
"""How a number stands for a date: 20240131, 2024.08, a spreadsheet's 45322, or Unix time."""
Readings = Mapping[str, float]

DAY = 86_400.0
MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "none", "?", "-", "\\n"}
)
TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1"), 1.0)
TRUTHS |= dict.fromkeys(("false", "f", "no", "n", "0"), 0.0)
PER_SECOND: dict[DateForm, float] = {
    "seconds": 1,
    "milliseconds": 1e3,
    "microseconds": 1e6,
    "nanoseconds": 1e9,
}
# The years 1678 to 2261, as pandas has them.
FURTHEST_SECONDS = 9.2e9
CURRENCIES = frozenset("$€£¥₹")
LONGEST_VALUE = 64
DATE_ORDERS = ("dmy", "mdy", "ymd")
# A fixed century for two-digit years, so that a cell means the same in every year to come.
FIRST_SHORT_YEAR = 50

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    name[:length]: str(number)
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for length in range(3, len(name) + 1)
}

# Full-width forms become ASCII. NFKC would do that too, but it also turns ten squared into 102.
_PLAIN = {0: None, 0xFEFF: None} | {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_WHOLE_NUMBER = re.compile(r"([+-]?)0*(\d+?)(?:[.,]0*)?")
_CURRENCY = re.compile(r"^([+-]?)[$€£¥₹] ?| ?[$€£¥₹]$")
_UNIT_LAST = re.compile(
    r"(.*?\d\.?) ?((?!(?:st|nd|rd|th|e\d*|[ap]\.?m\.?)$)(?:[^\W\d_]|[°‰/])"
    r"(?:[^\W\d_]|[°./ ²³·^*-]|(?<=/)100|\d(?![^\W_])){0,19}|[$€£¥₹])"
)
_UNIT_FIRST = re.compile(r"([+-]?)([$€£¥₹]|(?:usd|eur|gbp|chf|inr|[acn]z?\$|us\$|r\$|rs)\.?) ?(.+)")
_ERROR = re.compile(r"#+|#[a-z/\d_]+[!?]|#n/a")
_GROUPED = r"[1-9]\d{{0,2}}(?:{0}\d{{2,3}})*{0}\d{{3}}"
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?:\d*|{_GROUPED.format(f'[{group} ]')})(?:[{mark}]\d*)?(?:e[+-]?\d+)?", re.ASCII
    )
    for mark, group in ((".", ",'"), (",", ".'"))
}
_CLOCK = (
    r"(?P<hour>\d{1,2})(?:(?::|\.(?=\d\d\.))(?P<minute>\d\d)(?:[:.](?P<second>\d\d(?:[.,]\d+)?))?"
    r"|(?= ?[ap]m)) ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?(?:(?P<east>[+-]\d\d):?(?P<rest>\d\d)?)?"
)
_TIME = re.compile(_CLOCK, re.ASCII)
_DATE = re.compile(
    r"(?:[a-z]{3,9},? )??(?P<day>(?:\d{4}[-/.]\d\d?(?:[-/.]\d\d?)?|(?:19|20)\d{6})"
    r"|\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d)"
    r"|\d\d?(?:st|nd|rd|th|\.)?[- /]?[a-z]{3,9}\.?,?[- /]?(?:\d{4}|\d\d)"
    r"|[a-z]{3,9}\.? (?:\d\d?(?:st|nd|rd|th)?,? )?\d{4})"
    rf"(?:(?:t|,? ){_CLOCK})?",
    re.ASCII,
)


class Unreadable(DemurError):
    """A cell has no reading at all, as opposed to two."""


class Ambiguous(DemurError):
    """A cell has two readings."""


def fold(text: str) -> str:
    """Text without what does not change its meaning: case, padding, quotes, Unicode form."""
    plain = unicodedata.normalize("NFC", text).translate(_PLAIN)
    return " ".join(plain.casefold().split()).strip('"').strip()


def category_key(cell: object) -> str:
    """One name for a category, so that 7, 7.0 and "007" are the same."""
    text = fold(str(cell))
    whole = _WHOLE_NUMBER.fullmatch(text) if len(text) <= LONGEST_VALUE else None
    return whole[1].strip("+") + whole[2] if whole and not text.endswith(",000") else text


def number_readings(text: str) -> Readings:
    """The value of folded text under each decimal mark with which it is a number."""
    if len(text) > LONGEST_VALUE:
        return {}
    text = text.replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    divisor = 1
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    if text.endswith("%"):
        text, divisor = text[:-1].rstrip(), 100
    text = _CURRENCY.sub(r"\1", text)
    readings = {}
    for mark, pattern in _NUMBERS.items():
        if pattern.fullmatch(text):
            digits = re.sub(rf"[^\de+\-{mark}]", "", text).replace(",", ".")
            with contextlib.suppress(ValueError):
                readings[mark] = float(digits) / divisor
    return readings


def split_unit(text: str) -> tuple[str, str]:
    """The number and the unit in folded text such as "74 bhp". Any other text has no unit."""
    if len(text) <= LONGEST_VALUE:
        if (first := _UNIT_FIRST.fullmatch(text)) and number_readings(first[1] + first[3]):
            return first[1] + first[3], first[2]
        if (last := _UNIT_LAST.fullmatch(text)) and number_readings(last[1]):
            return last[1], last[2]
    return text, ""


def unit_key(unit: str) -> str:
    """One name for a unit, so that "Sq. Ft" is "sqft", and "years" is "year"."""
    key = re.sub(r"[ .^]", "", unicodedata.normalize("NFKC", fold(unit)))
    return key.removesuffix("s") if len(key) > 2 and key.isalpha() else key


def is_error(text: str) -> bool:
    """Whether folded text is what a spreadsheet shows in place of a value."""
    return bool(_ERROR.fullmatch(text))


def number_as_date(value: float, form: DateForm) -> float | None:
    """Seconds since 1970, if the number is a date in this form."""
    seconds = None
    if form == "digits":
        digits = f"{value:.0f}"
        if value % 1 == 0 and re.fullmatch(r"(?:19|20)(?:\d\d){2,6}", digits):
            with contextlib.suppress(ValueError):
                rest = re.findall("..", digits[4:] + "01" * (len(digits) == 6))
                seconds = _epoch(int(digits[:4]), *map(int, rest))
    elif form == "years":
        if 1 <= value < 9_999:
            start, end = (_epoch(int(value) + later, 1, 1) for later in (0, 1))
            seconds = round(start + value % 1 * (end - start))
    elif form == "serial":
        seconds = round((value - 25_569) * DAY) if 1 <= value < 1e6 else None
    elif abs(value / PER_SECOND[form]) < FURTHEST_SECONDS:
        seconds = value / PER_SECOND[form]
    return seconds


def date_readings(text: str) -> Readings:
    """Seconds since 1970 in UTC, under each order of day and month with which text is a date."""
    match = _DATE.fullmatch(text) if len(text) <= LONGEST_VALUE else None
    clock = _seconds_of_day(match) if match else None
    if match is None or clock is None:
        return {}
    days = _day_readings(match["day"])
    return {order: day + clock for order, day in days.items()}


def time_readings(text: str) -> Readings:
    """Seconds since midnight, if text is a time of day."""
    match = _TIME.fullmatch(text)
    # 12:00-13:00 is a slot, and not noon in a far time zone.
    is_slot = match is not None and match["east"] is not None and match["second"] is None
    clock = _seconds_of_day(match) if match and not is_slot else None
    return {} if clock is None else {"clock": clock % DAY}


def settle(readings: Readings, convention: str | None, cell: object, kind: str) -> float:
    """The one value that a cell can have."""
    if convention is not None and convention in readings:
        return readings[convention]
    values = set(readings.values())
    if len(values) == 1:
        return values.pop()
    if not values:
        raise Unreadable(f"{quoted(cell)} is not a {kind}")
    if "." in readings:
        raise Ambiguous(
            f"{quoted(cell)} could be {readings['.']:g} or {readings[',']:g}; "
            "write it without a thousands separator"
        )
    raise Ambiguous(
        f"{quoted(cell)} could be in the order {' or '.join(readings)}; write it as YYYY-MM-DD"
    )


def date_text(seconds: float) -> str:
    moment = datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=round(seconds))
    return moment.isoformat().removesuffix("T00:00:00")


def _epoch(*parts: Any) -> float:
    return datetime.datetime(*parts).replace(tzinfo=datetime.UTC).timestamp()


@functools.lru_cache(maxsize=16_384)
def _day_readings(text: str) -> Readings:
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text)
    numbers, name = re.findall(r"\d+", text), re.search("[a-z]{3,}", text)
    if name:
        month = _MONTHS.get(re.sub("^(?:st|nd|rd|th)(?=...)", "", name[0]), "0")
        days = dict.fromkeys(DATE_ORDERS, (numbers[-1], month, ["1", *numbers][-2]))
    elif len(numbers[0]) == 4:
        days = dict.fromkeys(DATE_ORDERS, (numbers[0], numbers[1], [*numbers, "1"][2]))
    else:
        first, second, last = numbers
        days = {"dmy": (last, second, first), "mdy": (last, first, second)}
        if re.fullmatch(r"\d\d-\d\d-\d\d", text):
            days["ymd"] = (first, second, last)
    readings = {}
    for order, (year, month, day) in days.items():
        century = 0 if len(year) > 2 else 2000 if int(year) < FIRST_SHORT_YEAR else 1900
        with contextlib.suppress(ValueError):
            date = datetime.date(century + int(year), int(month), int(day))
            readings[order] = (date - datetime.date(1970, 1, 1)).days * DAY
    return readings


def _seconds_of_day(match: re.Match[str]) -> float | None:
    hour, minute = int(match["hour"] or 0), int(match["minute"] or 0)
    second = float((match["second"] or "0").replace(",", "."))
    latest = 12 if match["half"] else 23 if minute or second else 24
    if hour > latest or minute > 59 or second >= 61:
        return None
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "pm")
    east = match["east"] or "+0"
    offset = int(east) * 60 + int(east[0] + (match["rest"] or "0"))
    return (hour * 60 + minute - offset) * 60 + second
