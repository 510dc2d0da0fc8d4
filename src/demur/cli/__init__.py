"""The `demur` command. Each subcommand imports what it needs only when it runs."""

import os
import signal
import sys
from typing import NoReturn

import click

import demur
from demur.cli import modelling, serving
from demur.errors import DemurError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(demur.__version__, message="demur %(version)s")
def commands() -> None:
    """Regression that knows when to ask a person."""


for command in (*modelling.COMMANDS, *serving.COMMANDS):
    commands.add_command(command)


def main() -> None:
    # NumPy would start a thread for each of the host's cores, whatever the container's limit.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Leaving by an exception lets partial files and child processes be cleaned up.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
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
    except (DemurError, MemoryError) as error:
        _fail(str(error) or "out of memory")


def _fail(message: str, code: int = 1) -> NoReturn:
    click.echo(f"demur: {' '.join(message.splitlines())}", err=True)
    sys.exit(code)
