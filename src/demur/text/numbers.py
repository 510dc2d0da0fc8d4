"""A number as people read it."""


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1_000 <= abs(value) < 1e15 else f"{value:.4g}"


def input_number(value: float) -> str:
    """A column's value, which may be a year, such as 2016.4."""
    return f"{value:.6g}" if 1_500 <= value <= 2_200 else number(value)
