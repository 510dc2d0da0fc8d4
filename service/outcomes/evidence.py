"""What real values say about the answers that they belong to."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import msgspec
import numpy as np

from demur.arrays import Flags, Floats, Indices
from demur.manifest import Manifest
from demur.outputs.units import Units
from demur.policy import Decider
from demur.service.outcomes.adjustment import half_widths
from demur.service.outcomes.kept import Numbers

MOST_SITES = 32


class Finding(msgspec.Struct, array_like=True, gc=False):
    """One outcome against its answer. It is stored as JSON, with null for NaN."""

    number: int
    audit: int | None
    """Its place among the version's predictions, and among its audits."""
    real: bool
    """If not, it is a reviewer's estimate."""
    repeat: bool
    """The same case was predicted again later, and that answer stands for it."""
    minute: int
    """Of the prediction, since 1970."""
    accepted: bool
    score: float | None
    """Of a case that a tolerance policy accepted, before any adjustment."""
    missed: float | None
    """Whether it was outside the tolerance."""
    past: list[Any]
    """[3, sites, targets]: the value less the model's own ends and prediction, in half-widths."""
    outside: list[Any]
    """[2, targets]: the share of its sites below and above the interval that was served."""
    aims: list[float] | None
    """Of the adjustment under which it was served."""


@dataclass
class Evidence:
    """Findings as arrays, in the order of their predictions."""

    number: Floats
    audit: Floats
    real: Floats
    repeat: Floats
    minute: Floats
    accepted: Floats
    score: Floats
    missed: Floats
    past: Floats
    outside: Floats
    aims: Floats

    @classmethod
    def of(cls, findings: Sequence[Finding], targets: int) -> Self:
        findings = sorted(findings, key=lambda finding: finding.number)
        columns = {name: [getattr(f, name) for f in findings] for name in Finding.__struct_fields__}
        columns["aims"] = [aims or [None] * (2 * targets + 1) for aims in columns["aims"]]
        return cls(**{name: np.array(column, float) for name, column in columns.items()})

    def __len__(self) -> int:
        return len(self.number)

    def __getitem__(self, rows: slice | Flags | Indices) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    def distinct(self) -> Self:
        return self[self.repeat == 0]

    def complete(self) -> Self:
        """The outcomes that have a value for every target."""
        return self[~np.isnan(self.outside[:, 0].sum(axis=1))] if len(self) else self

    def of_target(self, at: int) -> Self:
        """Those that have a value for that target, and only what they say of it."""
        if not len(self):
            return self
        part = self[~np.isnan(self.outside[:, 0, at])]
        past = np.where(np.arange(part.past.shape[-1]) == at, part.past, np.nan)
        return replace(part, past=past, missed=np.full(len(part), np.nan))

    def uncovered(self) -> Floats:
        """[outcomes, targets]: the share of sites outside the model's own interval."""
        below, above = self.past[:, 0], self.past[:, 1]
        return mean_of_known(np.where(np.isnan(below), np.nan, (below < 0) | (above > 0)), axis=1)

    def misses(self) -> float:
        """Of the model's own intervals and of its tolerance, together."""
        return float(np.nansum(self.uncovered()) + np.nansum(self.missed)) if len(self) else 0

    def trials(self) -> Self:
        """The outcomes that the promised risk is about."""
        return self[~np.isnan(self.score + self.missed)]


@np.errstate(all="ignore")
def mean_of_known(values: Floats, axis: int = 0) -> Floats:
    return np.asarray(np.nansum(values, axis) / np.sum(~np.isnan(values), axis))


@np.errstate(all="ignore")
def compare(manifest: Manifest, numbers: Sequence[Numbers], truth: Floats) -> list[tuple[Any, ...]]:
    """The last five fields of each `Finding`. `truth` is [outcomes, sites, targets]."""
    layout, policy, count = manifest.layout, manifest.policy, len(truth)
    truth = truth[:, :: layout.stride]
    served = np.array([kept.served for kept in numbers], float).reshape(count, 3, *truth.shape[1:])
    ends = np.array([kept.unadjusted or kept.served[1:] for kept in numbers], float)
    ends, missed = ends.reshape(count, 2, *truth.shape[1:]), np.full(count, np.nan)
    if policy is not None and policy.tolerance is not None:
        windows = None if numbers[0].window is None else np.array([kept.window for kept in numbers])
        shape = (count, *(-1 for _ in layout.axes), truth.shape[-1])
        excess = Decider(policy).excess(
            served[:, 0].reshape(shape), truth.reshape(shape), layout, windows
        )
        missed = np.where(np.isnan(excess), np.nan, excess > 1)
    unit = half_widths(Units(manifest.targets), ends[:, 0], ends[:, 1])
    sites = np.unique(np.linspace(0, truth.shape[1] - 1, MOST_SITES).round().astype(int))
    marks = np.concatenate([ends, served[:, :1]], axis=1)
    past = ((truth[:, None] - marks) / unit[:, None])[:, :, sites]
    sides = np.stack([truth < served[:, 1], truth > served[:, 2]], axis=1)
    outside = mean_of_known(np.where(np.isnan(truth[:, None]), np.nan, sides), axis=2)
    found = zip(numbers, missed.tolist(), past.tolist(), outside.tolist(), strict=True)
    return [(kept.score, *rest, kept.aims) for kept, *rest in found]
