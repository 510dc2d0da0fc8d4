"""A model, its policy and its scores in plain words."""

from collections.abc import Mapping, Sequence

from demur.manifest import Manifest
from demur.methods import METHODS
from demur.text.numbers import number

# An error this close to a constant's is no gain worth having.
NO_BETTER = 0.97
NO_BETTER_WORDS = "This model does not beat a constant: the inputs tell it little or nothing."


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share * 100:.1f}".removesuffix(".0") + "%"


def duration(seconds: float) -> str:
    units = (("days", 86_400), ("hours", 3_600), ("minutes", 60))
    name, size = next((unit for unit in units if seconds >= 2 * unit[1]), ("seconds", 1))
    return f"{seconds / size:.0f} {name}" if seconds >= 2 else "a moment"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table's lines: the first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    ]


def method_line(manifest: Manifest) -> str:
    passes = (
        f"{manifest.members} dropout masks" if manifest.sampling == "mc_dropout" else "one pass"
    )
    targets = [
        t.name + (f" (through its {'root' if t.transform.power else 'log'})" if t.transform else "")
        for t in manifest.targets
    ]
    how = METHODS[manifest.method].summary if manifest.method in METHODS else "unknown method"
    what = ", ".join(targets) + manifest.layout.words()
    return f"Predicts {what} with {manifest.method}: {how}, {passes}."


def policy_line(manifest: Manifest) -> str:
    policy, names = manifest.policy, [target.name for target in manifest.targets]
    if policy is None or policy.status == "uncertified":
        return "Its policy is not certified, so it cannot be served before `demur calibrate`."
    novel = "A case goes to a person when it is unlike the training data, or"
    if policy.kind == "budget":
        relative = " for its size" * any(target.transform for target in manifest.targets)
        return (
            f"{novel} among the most uncertain{relative}: about {percent(policy.review_budget)} "
            "of ordinary cases in all. That promises a workload, not an accuracy."
        )
    if policy.kind == "thresholds":
        limits = [
            f"{name}'s {part.replace('uncertainty', 'total')} uncertainty is over {limit:g}"
            for part, values in policy.limits.items()
            for name, limit in zip(names, values, strict=True)
            if limit is not None
        ]
        return f"{novel} when {' or '.join(limits)}."
    misses = manifest.layout.tolerance_words(policy.tolerance or [], names)
    promise = f"at most {percent(policy.risk)} of the accepted answers"
    if policy.status == "backtest":
        return (
            f"{novel} too uncertain. In a backtest on the latest rows, {promise} were off by more "
            f"than {misses}. That is not a certificate: the future may differ."
        )
    return (
        f"{novel} too uncertain. Certified: with 95% confidence, {promise} are off by more "
        f"than {misses}, while new cases resemble the held-out ones."
    )


def score_lines(name: str, scores: Mapping[str, float | None], level: float) -> list[str]:
    shown = {key: number(value) for key, value in scores.items()}
    lines = [
        f"  {name}",
        f"    error      RMSE {shown['rmse']}, MAE {shown['mae']}"
        f" (a constant: {shown['rmse_of_constant']}, {shown['mae_of_constant']})",
        f"    MAE        {shown['mae_accepted']} when accepted,"
        f" {shown['mae_deferred']} when deferred",
        f"    coverage   {percent(scores['coverage'])} of {percent(level)} intervals,"
        f" {percent(scores['coverage_accepted'])} when accepted",
    ]
    if not beats_a_constant(scores):
        lines.append(f"    {NO_BETTER_WORDS}")
    return lines


def beats_a_constant(scores: Mapping[str, float | None]) -> bool:
    pairs = [(scores[name], scores[f"{name}_of_constant"]) for name in ("rmse", "mae")]
    return any(error is None or not best or error < NO_BETTER * best for error, best in pairs)


def joints_line(scores: Mapping[str, float | None]) -> str:
    return f"PCK@0.2 {percent(scores['pck'])}, MPJPE {number(scores['mpjpe'])}"


def held_out_lines(manifest: Manifest) -> list[str]:
    held, calibration = manifest.held_out, manifest.calibration
    if held is None or calibration is None:
        return []
    lines = [f"On {held.rows:,} held-out rows, {percent(held.deferred)} were deferred."]
    if held.joints:
        lines.append(f"  {joints_line(held.joints)}")
    for name, scores in held.targets.items():
        lines += score_lines(name, scores, calibration.level)
    return lines
