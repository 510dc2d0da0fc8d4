"""The `demur` command: its signals, and its errors as one line each."""

import atexit
import gc
import os
import signal
import sys
from typing import NoReturn

import click

from demur.cli.subcommands import commands
from demur.collector import few_full_collections
from demur.errors import DemurError, Faults


@few_full_collections()
def main() -> None:
    # NumPy would start a thread for each of the host's cores, whatever the container's limit.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Leaving by an exception lets partial files and child processes be cleaned up.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    # The collector would otherwise take a second to walk torch once more, on the way out.
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        commands(prog_name="demur", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except click.Abort:
        _fail("interrupted", 130)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except Faults as error:
        sys.exit(f"demur: {error}")
    except (DemurError, MemoryError) as error:
        _fail(str(error) or "out of memory")


def _fail(message: str, code: int = 1) -> NoReturn:
    click.echo(f"demur: {' '.join(message.splitlines())}", err=True)
    sys.exit(code)
