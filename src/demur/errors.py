"""The exceptions that demur raises for something a user can put right."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Sequence


class DemurError(ValueError):
    """A fault that you can put right. The message says what is wrong, where, and what to do."""


class Faults(DemurError):
    """Several faults in one file, each on a line, so that one run shows all there is to mend."""

    MOST_LISTED = 500


def refuse(label: str, faults: Sequence[str]) -> None:
    if len(faults) == 1:
        raise DemurError(faults[0])
    if faults:
        rest = [f"and {len(faults) - Faults.MOST_LISTED:,} more"] * (
            len(faults) > Faults.MOST_LISTED
        )
        lines = (one_line(fault, 1_000) for fault in (*faults[: Faults.MOST_LISTED], *rest))
        raise Faults("\n  ".join([f"{label} has {len(faults):,} faults:", *lines]))


class Unreachable(DemurError):
    """A service gave no answer, even after the retries. The same call may work later."""


@contextlib.contextmanager
def errors_at(place: object) -> Iterator[None]:
    """Starts the message of any DemurError in the block with where it happened."""
    try:
        yield
    except DemurError as error:
        raise DemurError(f"{place}: {error}") from None


def one_line(error: object, limit: int = 300) -> str:
    """A library's message, as part of demur's."""
    return " ".join(str(error).split())[:limit]


def quoted(value: object, limit: int = 60) -> str:
    """A user's value as it appears in a message: on one line, and short."""
    try:
        text = repr(value)
    except (RecursionError, ValueError):
        text = f"a huge {type(value).__name__}"
    return text if len(text) <= limit else f"{text[: limit - 4]}...{text[-1]}"


def listed(names: Iterable[object], limit: int = 8) -> str:
    shown = [quoted(name) for name in names]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest


def suggestion(name: str, choices: Iterable[str]) -> str:
    """The closest of the choices to a misspelt name, or all of them."""
    by_case = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(name[:200].casefold(), by_case, n=1)
    if close:
        return f"did you mean {quoted(by_case[close[0]])}?"
    return f"choose from {listed(by_case.values())}"
