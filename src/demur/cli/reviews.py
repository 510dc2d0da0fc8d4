"""The commands that work on a review database directly."""

import contextlib
import time

import click

from demur.errors import DemurError

database = click.argument("database", envvar="DEMUR_REVIEWS")
model = click.option("--model", metavar="NAME", help="Needed if the database has several.")


@click.group()
def reviews() -> None:
    """Export or cancel the cases in a review database."""


@reviews.command()
@database
@click.option("--out", required=True, metavar="FILE", help="A table, or .json for joints.")
@model
@click.option("--audits", is_flag=True, help="Write the audits, for `calibrate` and `evaluate`.")
def export(database: str, out: str, model: str | None, audits: bool) -> None:
    """Write the corrected cases, for `train --corrections`."""
    from demur.service.reviews.export import export as write
    from demur.service.reviews.store import Store

    with contextlib.closing(Store(database, create=False)) as store:
        counts = write(store, out, model, audits)
    click.echo(f"Wrote {counts.rows:,} {'audits' if audits else 'corrected cases'} to {out}.")
    if counts.unreadable:
        click.echo(f"Left out {counts.unreadable:,} whose inputs the model cannot read.", err=True)
    if counts.audits:
        click.echo(
            f"Left out {counts.audits:,} that are audits too, to keep those for calibrating.",
            err=True,
        )
    if counts.unanswered:
        biased = "If those are the hard ones, these flatter the model."
        click.echo(f"{counts.unanswered:,} more audits have no real value. {biased}", err=True)


@reviews.command()
@database
@model
@click.option("--version", help="Only this model version's cases.")
@click.option("--older-than-days", type=click.FloatRange(0), help="Only cases this old.")
@click.option("--all", "everything", is_flag=True, help="Every open case of the model.")
def cancel(
    database: str,
    model: str | None,
    version: str | None,
    older_than_days: float | None,
    everything: bool,
) -> None:
    """Close open cases without a decision. Pipelines see them as cancelled."""
    from demur.service.reviews.export import only_model
    from demur.service.reviews.store import Outcome, Store

    if everything == (version is not None or older_than_days is not None):
        raise DemurError("choose the cases with --version or --older-than-days, or else say --all")
    before = time.time() - 86_400 * (older_than_days or 0)
    with contextlib.closing(Store(database, create=False)) as store:
        count = store.cancel(
            Outcome("cancelled", "operator"), only_model(store, model), version, before
        )
    click.echo(f"Cancelled {count:,} cases.")
