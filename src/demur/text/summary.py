"""A model, its policy and its scores in plain words."""

import math
from collections.abc import Mapping, Sequence

from demur.manifest import Leakage, Manifest
from demur.methods import METHODS
from demur.text.numbers import number

# An error this close to a constant's is no gain worth having.
NO_BETTER = 0.97
# A box alone says much about a pose, so a model has to be this many times as close.
BARELY_BETTER = 1.5
NO_BETTER_WORDS = (
    "This model does not beat a constant on these rows. Either the inputs tell it little, or the "
    "data has changed since it was trained."
)
MOSTLY_ONE_VALUE = (
    "Most true values are the same, so `prediction`, the median, seldom leaves that value. "
    "Read `mean`, or ask for the probability above it."
)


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
    how += " and a ladder of quantiles" * manifest.targets[0].lopsided
    verb = "Predicts" if manifest.leakage is None else "Keeps your model's predictions of"
    what += "" if manifest.leakage is None else ", and adds uncertainty"
    return f"{verb} {what} with {manifest.method}: {how}, {passes}."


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
    thresholds = {"known": policy.threshold, "new": policy.new_group_threshold}
    for case, threshold in thresholds.items():
        novel += f" of a {case} group, or" * (threshold == 0)
    if policy.status == "backtest":
        return (
            f"{novel} too uncertain. In {backtest_words(manifest)}, {promise} were off by more "
            f"than {misses}. That is not a certificate: the future may differ."
        )
    return (
        f"{novel} too uncertain. Certified: with 95% confidence, {promise} are off by more "
        f"than {misses}, while new cases resemble the held-out ones."
    )


def backtest_words(manifest: Manifest) -> str:
    split = manifest.calibration and manifest.calibration.split
    if split and split.period:
        return f"a backtest from {split.period[0]} to {split.period[1]}"
    return "a backtest on the latest rows"


def split_lines(manifest: Manifest) -> list[str]:
    split = manifest.calibration and manifest.calibration.split
    if not split or not split.found:
        return []
    return [f"Split: {split.found}.".replace("a backtest", backtest_words(manifest))]


def score_lines(
    name: str, scores: Mapping[str, float | None], level: float, relative: bool
) -> list[str]:
    """`relative` is for a policy that ranks errors by their share of the value."""
    shown = {key: number(value) for key, value in scores.items()}
    label, key, show = (
        ("rel. error", "relative_error", percent) if relative else ("MAE", "mae", number)
    )
    lines = [
        f"  {name}",
        f"    error      RMSE {shown['rmse']}, MAE {shown['mae']}"
        f" (a constant: {shown['rmse_of_constant']}, {shown['mae_of_constant']})",
        f"    {label:10} {show(scores[f'{key}_accepted'])} when accepted,"
        f" {show(scores[f'{key}_deferred'])} when deferred",
        f"    coverage   {percent(scores['coverage'])} of {percent(level)} intervals,"
        f" {percent(scores['coverage_accepted'])} when accepted",
    ]
    return lines + [f"    {words}" for words in [caution(scores)] if words]


def caution(scores: Mapping[str, float | None]) -> str | None:
    """What to say of predictions that are no closer than a constant."""
    pairs = [("rmse", "rmse"), ("mae", "mae")] + [("rmse_of_mean", "rmse")] * (
        "rmse_of_mean" in scores
    )
    errors = [(scores[name], scores[f"{constant}_of_constant"]) for name, constant in pairs]
    better = [error is None or not best or error < NO_BETTER * best for error, best in errors]
    if (scores.get("share_at_median") or 0) > 0.5:
        return None if any(better[:2]) else MOSTLY_ONE_VALUE
    return None if any(better) else NO_BETTER_WORDS


def joints_line(scores: Mapping[str, float | None]) -> str:
    line = f"PCK@0.2 {percent(scores['pck'])}, MPJPE {number(scores['mpjpe'])}"
    if (usual := scores.get("mpjpe_of_mean_pose")) is None:
        return line
    line += f" (the mean pose in the box: {number(usual)}), NME {percent(scores['nme'])}"
    gain = usual / (scores["mpjpe"] or math.ulp(1))
    verdict = "barely beats" if gain > 1 else "does not beat"
    return line + f". This model {verdict} the mean pose" * (gain < BARELY_BETTER)


def held_out_lines(manifest: Manifest) -> list[str]:
    held, calibration = manifest.held_out, manifest.calibration
    if held is None or calibration is None:
        return []
    rows = f"On {held.rows:,} held-out rows"
    if calibration.split and calibration.split.backtest:
        rows = f"In {backtest_words(manifest)}, on {held.rows:,} rows"
    lines = [f"{rows}, {percent(held.deferred)} were deferred."]
    if held.risk_accepted is not None:
        lines.append(
            f"  Of the accepted answers, {percent(held.risk_accepted)} missed the tolerance."
        )
    for case, scores in (held.groups or {}).items():
        lines.append(
            f"  Of {number(scores['rows'])} in {case} groups, {percent(scores['deferred'])} were "
            f"deferred and {percent(scores['coverage_accepted'])} of the rest covered."
        )
    if held.joints:
        lines.append(f"  {joints_line(held.joints)}")
    for at, (name, scores) in enumerate(held.targets.items()):
        relative = "relative_error_accepted" in scores and ranks_by_share(manifest, at)
        lines += score_lines(name, scores, calibration.level, relative)
    return lines + leakage_lines(manifest)


def leakage_words(leakage: Leakage) -> str:
    pairs = [(e, own) for e, own in zip(leakage.error, leakage.own_error, strict=True) if own]
    error, own = min(pairs, key=lambda pair: pair[0] / pair[1])
    return (
        "your model's predictions are far closer than demur's own fit to these rows can explain "
        f"(MAE {number(error)} against {number(own)})"
    )


def leakage_lines(manifest: Manifest) -> list[str]:
    if (leakage := manifest.leakage) is None or not leakage.suspected:
        return []
    if leakage.new_rows:
        return [f"Note: {leakage_words(leakage)}. You affirmed that it was not trained on them."]
    return [
        f"Warning: {leakage_words(leakage)}. Either it is that much better, or it was trained on "
        "these rows, and then every interval is too narrow."
    ]


def ranks_by_share(manifest: Manifest, target: int) -> bool:
    policy = manifest.policy
    if policy is not None and policy.tolerance:
        return policy.tolerance[target].relative
    return (
        policy is not None and policy.kind == "budget" and bool(manifest.targets[target].transform)
    )
