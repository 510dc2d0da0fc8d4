"""Finds the header in a grid of text, among titles, comments and a row of units."""

import collections
import itertools
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from demur.errors import DemurError, listed, quoted
from demur.io.tables import cells
from demur.io.tables.options import ReadOptions

SAMPLE_ROWS = 200
Row = Sequence[str]
Grid = Sequence[Row]

_ROWS_FOR_TYPES = 20
_YEAR = re.compile(r"(?:1[7-9]|2[01])\d\d(?:\.0)?")
_UNIT = re.compile(
    r"[(\[].*[)\]]|.*(?:[a-z\d]/[a-z]|[°º%‰²³^μ$€£¥₹]| per ).*|(?:deg|sq|cu)\W?\w*"
    r"|[kmgcdhnu]?(?:[mgslnjwvatkcfhb]|pa|hz|wh|va|ah|nm|bar|mol|ohm|cal)[23]?"
    r"|(?:unit|sec|second|min|minute|hr|hour|day|week|month|yr|year|mile|lb|ton|tonne|inche|pound"
    r"|count|pc|piece|person|dollar|euro|cycle|thousand|million|micron|amp|ampere)s?"
    r"|\w*(?:meter|metre|liter|litre|gram|volt|watt|newton|joule|pascal|hertz|byte)s?"
    r"|ft|feet|oz|ha|psi|rpm|mph|kph|mpg|b?hp|pp[mb]|db|rad|mmhg|bpm|pct|percent|usd|eur|gbp"
    r"|in|celsius|fahrenheit|kelvin|[-=_]{2,}"
)


@dataclass
class Header:
    last_row: int
    """The rows of data come after it."""
    names: dict[int, str]
    """By position. A column with neither a name nor values is left out."""
    unnamed: frozenset[str]
    """The names that were made up for the header's empty cells."""
    numeric: set[int]
    """The positions of the columns that start with numbers or dates."""
    comments: int
    notices: list[str]


def find_header(grid: Grid, options: ReadOptions, row_names: bool = False) -> Header:
    """With `row_names`, the header lacks a cell for the first column."""
    if not any(map(_filled, grid)):
        raise DemurError("it is empty")
    rows, last, notices = without_comments(grid), options.header_row, []
    if last is None:
        last = _header_row(rows, usual_width(rows) if row_names else 0)
    if last > len(grid):
        raise DemurError(f"--header-row is {last}, but it has only {len(grid)} rows")
    header = [""] * row_names + list(rows[last - 1] or grid[last - 1]) if last else []
    # NumPy and gnuplot write the header as a comment.
    header[:1] = [re.sub(r"^# +(?!of )(?=\S)", "", name) for name in header[:1]]
    numeric = _numeric_columns(rows[last + 1 :] or rows[last:])
    if options.header_row is None and (two := _two_rows(rows, last, header, numeric)):
        last, header = two
        notices.append(f"Read rows {last - 1} and {last} as one header.")
    if 0 < last < len(rows) and _holds_units(rows[last], numeric):
        last += 1
        notices.append(f"Skipped row {last}, which holds units.")
    width = len(header) or usual_width(rows)
    used = sorted(set().union(*map(_filled, [header, *rows[last:]])) & set(range(width)))
    given = [header[at] if header and header[at].strip() else None for at in used]
    names = checked_names([n or f"column_{at + 1}" for at, n in enumerate(given)], options)
    is_named = options.names or not header
    unnamed = frozenset(() if is_named else (n for n, g in zip(names, given, strict=True) if not g))
    comments = sum(bool(old and not new) for old, new in zip(grid[:last], rows, strict=False))
    return Header(last, dict(zip(used, names, strict=True)), unnamed, numeric, comments, notices)


def checked_names(names: Sequence[str], options: ReadOptions) -> list[str]:
    if options.names and len(options.names) != len(names):
        raise DemurError(f"--names gives {len(options.names)} names for {len(names)} columns")
    names = list(options.names or names)
    counts = collections.Counter(name.strip() for name in names)
    for name, count in counts.items():
        if count > 1:
            places = [at + 1 for at, other in enumerate(names) if other.strip() == name]
            raise DemurError(
                f"columns {listed(places)} of the header are all named {quoted(name)}; "
                "rename them, or list every column's name with --names"
            )
    return names


def usual_width(grid: Grid) -> int:
    widths = collections.Counter(len(row) for row in grid if any(map(str.strip, row)))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def without_comments(grid: Grid) -> Grid:
    """Empties the # lines at the top, but not the last of them if the table has no other header."""

    def is_comment(row: Row) -> bool:
        first = row[0].strip()
        is_data = not first.startswith("# ") and has_value(row[1:])
        return first[:1] == "#" and not is_data and (first != "#" or len(_filled(row)) == 1)

    top = list(itertools.takewhile(lambda row: not _filled(row) or is_comment(row), grid))
    rest, width = grid[len(top) :], usual_width(grid[len(top) :])
    if not any(map(_filled, top)):
        return grid
    emptied: list[Row] = [[] for _ in top]
    below = [row for row in rest if len(row) == width][:_ROWS_FOR_TYPES]
    numeric = _numeric_columns(below[1:])
    is_header = below and numeric and not _holds_units(below[0], numeric)
    if not (is_header and (not has_value(below[0]) or _names_periods(below[0], below[1:]))):
        names = [at for at, row in enumerate(top) if len(row) == (width or len(row)) > 0]
        for at in [at for at in names if not _holds_units(top[at], numeric)][-1:] or names[-1:]:
            emptied[at] = top[at]
    return [*emptied, *rest]


def is_value(cell: str) -> bool:
    text = cells.fold(cell)
    return bool(cells.number_readings(text) or cells.date_readings(text))


def has_value(row: Row) -> bool:
    return any(map(is_value, row))


def is_measure(cell: str) -> bool:
    """A value, or a number with a unit."""
    return is_value(cell) or bool(cells.split_unit(cells.fold(cell))[1])


def _filled(row: Row) -> set[int]:
    return {at for at, cell in enumerate(row) if cell.strip()}


def _header_row(grid: Grid, short_of: int) -> int:
    """The fullest row of words above the first full row of values."""
    if short_of:
        return 1 + next(at for at, row in enumerate(grid) if len(row) == short_of - 1)
    tally = collections.Counter(map(len, filter(None, map(_filled, grid))))
    usual = max(tally, key=lambda count: (tally[count], count), default=0)
    best, words = None, 0
    full = next((at for at, row in enumerate(grid) if len(_filled(row)) >= usual), 0)
    if usual and _names_periods(grid[full], grid[full + 1 :]):
        return full + 1
    for at, row in enumerate(grid):
        values = list(filter(is_value, row))
        count = sum(bool(text) and not text.startswith("```") for text in map(cells.fold, row))
        if values and ((best is not None and words >= usual - 1) or count >= usual):
            if best is None or 2 * words <= usual:
                raise DemurError(
                    f"row {at + 1} has the value {quoted(values[0])} where column names belong; "
                    f"give --no-header if it has no header, or --header-row {at + 1} if that is it"
                )
            if words >= min(usual, 2):
                break
        if not values and count > words and not row[0].startswith("sep="):
            best, words = at, count
    if best is None:
        raise DemurError("no row looks like a header; give --header-row or --no-header")
    return best + 1


def _names_periods(row: Row, below: Grid) -> bool:
    """Whether its values are a run of years or dates, above columns that hold something else."""

    def period(cell: str) -> float | None:
        text = cells.fold(cell)
        if _YEAR.fullmatch(text):
            return (float(text) - 1970) * 365.25 * cells.DAY
        days = {} if cells.number_readings(text) else cells.date_readings(text)
        return days.get("mdy", days.get("dmy"))

    places = [at for at, cell in enumerate(row) if is_value(cell)]
    periods = [found for at in places if (found := period(row[at])) is not None]
    if not places or len(set(periods)) < len(places):
        return False
    rows = [r for r in below[:_ROWS_FOR_TYPES] if len(r) == len(row)]
    share = statistics.fmean([period(r[at]) is not None for r in rows for at in places] or [1])
    if len(places) == 1:
        words = (cells.fold(row[at]) for at in _numeric_columns(rows) - {*places})
        return share < 0.25 and any(word not in cells.MISSING for word in words)
    steps = {later - earlier for earlier, later in itertools.pairwise(periods)}
    is_even = len(places) > 2 and len(steps) == 1
    return share < (0.9 if is_even else 0.25) and (min(steps) * max(steps) > 0 or len(places) > 3)


def _numeric_columns(rows: Grid) -> set[int]:
    votes: collections.Counter[int] = collections.Counter()
    for row in itertools.islice(filter(_filled, rows), _ROWS_FOR_TYPES):
        for at, cell in enumerate(row if len(_filled(row)) > 1 or len(row) == 1 else ()):
            if cells.fold(cell) not in cells.MISSING:
                votes[at] += 1 if is_measure(cell) else -1
    return set(+votes)


def _words(row: Row, numeric: set[int]) -> dict[int, str]:
    """In a row without values: what stands where the rows below have them."""
    texts = {} if any(map(is_measure, row)) else dict(enumerate(map(cells.fold, row)))
    return {at: text for at, text in texts.items() if at in numeric and text not in cells.MISSING}


def _holds_units(row: Row, numeric: set[int]) -> bool:
    # A quantity without a dimension has the unit 1.
    words = _words(["" if cell.strip() == "1" else cell for cell in row], numeric).values()
    units = [w for w in words if not cells.is_error(w) and _UNIT.fullmatch(w.removeprefix("in "))]
    return len(units) > ("1" in row)


def _two_rows(
    grid: Grid, last: int, header: Row, numeric: set[int]
) -> tuple[int, list[str]] | None:
    """If a neighbouring row tells apart the header's empty or repeated names: the joint header."""
    counts = collections.Counter(map(str.strip, header))
    unclear = {at for at, name in enumerate(header) if not name.strip() or counts[name.strip()] > 1}
    above, below = grid[last - 2] if last > 1 else [], grid[last] if last < len(grid) else []
    if (unclear - {0}) & set(_words(below, numeric)):
        last, upper, lower = last + 1, header, below
    elif len(above) == len(header) and len(_filled(above)) > 1 and unclear & _filled(above):
        upper, lower = above, header
    else:
        return None
    pairs = [(a.strip(), b.strip()) for a, b in itertools.zip_longest(upper, lower, fillvalue="")]
    groups = [pairs[0][0]]
    for top, _ in pairs[1:]:
        groups.append(top or groups[-1])
    counts = collections.Counter(name for _, name in pairs)
    return last, [
        f"{group} {name}".strip() if name and counts[name] > 1 and name != group else name or top
        for group, (top, name) in zip(groups, pairs, strict=True)
    ]
