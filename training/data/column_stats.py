"""Completes each column's description from the fitted rows."""

import numpy as np
from scipy import stats

from demur.arrays import Flags, Floats, Indices, Singles
from demur.inputs.columns import CategoryColumn, Column, DateColumn, NumberColumn, Rows
from demur.inputs.encoding import CYCLES, Encoder
from demur.io.tables.cells import DAY
from demur.training.data.column_types import FEWEST_OF_A_LEVEL

# In standard deviations: where a column without a long tail starts to be compressed.
KNEE = 4.0
MOST_GROUP_INPUTS, MOST_ADJUSTED, RIDGE = 128, 200, 10.0
SKEWED, EVEN = 1.0, 0.5
STRAY_SHARE, MARGINS = 0.005, (0.1, 0.5)


def describe_all(drafts: list[Column], values: Floats, fit: Flags, ranks: Floats) -> list[Column]:
    """`ranks` are the targets as normal scores, and NaN for a row that may not teach a level."""
    # With exponential tails, a new row passes some column's range by this share of that range
    # with a chance of about STRAY_SHARE. Few rows in many columns need the widest margin.
    rows = int(fit.sum())
    margin = np.clip(np.log(2 * max(len(drafts), 1) / rows / STRAY_SHARE) / np.log(rows), *MARGINS)
    return [_describe(c, values[:, at], fit, ranks, margin) for at, c in enumerate(drafts)]


def _describe(
    draft: Column, values: Floats, fit: Flags, target_ranks: Floats, margin: float
) -> Column:
    """A category's `values` are renumbered in place, to match the column that is returned."""
    present = values[fit & ~np.isnan(values)]
    # A handful of rows cannot teach what a missing value means, so it stays novel.
    optional = int(fit.sum()) - len(present) >= FEWEST_OF_A_LEVEL
    if isinstance(draft, CategoryColumn):
        return _category(draft, values, fit, target_ranks, optional)
    if isinstance(draft, DateColumn) and draft.drifts:
        values = np.where(stray_dates(values), np.nan, values)
        present = values[fit & ~np.isnan(values)]
    present = present if len(present) else np.zeros(1)
    numbers: dict[str, object] = {"low": present.min(), "high": present.max()}
    if isinstance(draft, NumberColumn):
        numbers |= _number_scale(present, margin)
    if isinstance(draft, DateColumn):
        first, last = np.nanmin(values), np.nanmax(values)
        numbers |= {"earliest": 2 * first - last, "latest": 2 * last - first}
        numbers["cycles"] = _cycles(present)
    return draft.model_validate(draft.model_dump() | numbers | {"optional": optional})


def stray_dates(dates: Floats) -> Flags:
    """A few dates far from the rest, such as a mistyped year, 1900-01-01 or 9999-12-31.

    Counted in the data's span, one would stop later dates from being wide or novel.
    """
    return _long_after(dates) | _long_after(-dates)


def _long_after(dates: Floats) -> Flags:
    first, last = np.nanquantile(dates, [0.01, 0.99], method="lower")
    core, tail = np.unique(dates[(dates >= first) & (dates <= last)]), np.sort(dates[dates >= last])
    longest = max((last - first) / 4, 3 * np.diff(core).max(initial=0)) or np.inf
    return np.asarray(dates > tail[:-1][np.diff(tail) > longest].min(initial=np.inf))


def trimmed(values: Floats) -> Floats:
    """Without the pull of outliers, unless they are all that varies."""
    low, high = np.quantile(values, [0.01, 0.99], method="nearest")
    return values.clip(low, high) if low < high else values


def encode_out_of_fold(
    inputs: Singles,
    encoder: Encoder,
    values: Floats,
    target_ranks: Floats,
    fold: Indices,
    group_ranks: Floats | None = None,
) -> None:
    """Recomputes the category effects out of fold, or each row's would leak its target."""
    for at, column in enumerate(encoder.columns):
        if isinstance(column, CategoryColumn) and column.effects:
            stop, count = encoder.spans[at].stop, len(column.levels)
            ranks = group_ranks if column.grouping and group_ranks is not None else target_ranks
            for part in np.unique(fold):
                inside = fold == part
                effects = _effects(values[~inside, at], ranks[~inside], count, column.grouping)
                rows = inside & (values[:, at] < count)
                inputs[rows, stop - effects.shape[1] : stop] = effects[values[rows, at].astype(int)]


def with_group_effects(
    encoder: Encoder, values: Floats, ranks: Floats
) -> tuple[list[Column], Floats]:
    """The columns with each group's effects less what its other inputs explain, and those ranks.

    A few rows' plain mean would mostly reflect the inputs that those rows happened to have.
    """
    columns, at = list(encoder.columns), encoder.grouping or 0
    group, ranks = encoder.pooled[at], ranks.copy()
    others = encoder.encode(Rows(values)).inputs[:, encoder.owners() != at][:, :MOST_ADJUSTED]
    features = np.hstack([others, np.square(others[:, : len(encoder.numbers)])])
    for target in ranks.T:
        rows = np.flatnonzero((values[:, at] < len(group.levels)) & ~np.isnan(target))
        level = values[rows, at].astype(int)
        # Slopes within groups: between them, an input would take credit for a group's own offset.
        both = np.column_stack([features[rows], target[rows]])
        np.add.at(sums := np.zeros((len(group.levels), both.shape[1])), level, both)
        within = both - sums[level] / np.bincount(level)[level, None]
        products = within[:, :-1].T @ within
        slopes = np.linalg.solve(products[:, :-1] + RIDGE * np.eye(len(products)), products[:, -1])
        target -= features @ slopes
        target[:] = (target - target[rows].mean()) / (target[rows].std() or 1)
    effects = _effects(values[:, at], ranks, len(group.levels), True)
    columns[at] = group.model_copy(update={"effects": tuple(map(tuple, effects.round(4).tolist()))})
    return columns, ranks


def _number_scale(values: Floats, margin: float) -> dict[str, float]:
    if values.min() == values.max():
        # A constant that travelled as float32 is still that constant.
        return {"margin": abs(float(np.float32(values[0])) - float(values[0]))}
    core = trimmed(values)
    spread = float(core.std())
    origin, knee = float(np.median(values)), KNEE * spread
    sample = core[:: 1 + len(core) // 20_000]
    if np.ptp(sample) and abs(skew := _skew(sample)) > SKEWED and len(np.unique(sample)) > 10:
        # A long tail: move towards a logarithm, no further than it takes to even it out.
        origin = float(core.min() if skew > 0 else core.max())
        knees = spread * np.array([1, 0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4])
        skews = np.array([abs(_skew(np.arcsinh((sample - origin) / knee))) for knee in knees])
        knee = float(knees[np.argmax(skews <= max(EVEN, skews.min() + 0.1))])
    curved = np.arcsinh((core - origin) / knee)
    scale = {"center": float(curved.mean()), "scale": float(curved.std())}
    return {"margin": margin * float(np.ptp(values)), "origin": origin, "knee": knee} | scale


def _skew(values: Floats) -> float:
    return float(stats.skew((values - values.min()) / np.ptp(values)))


def _category(
    draft: CategoryColumn, values: Floats, fit: Flags, target_ranks: Floats, optional: bool
) -> CategoryColumn:
    known = ~np.isnan(values)
    counts = np.bincount(values[fit & known].astype(int), minlength=len(draft.levels) + 1)
    kept = np.argsort(-counts[:-1], kind="stable")
    if draft.grouping:
        # Groups that were held out are known to the finished model, by their effects.
        taught = known & ~np.isnan(target_ranks).all(axis=1)
        kept = kept[np.bincount(values[taught].astype(int), minlength=len(counts))[kept] > 0]
        large = int(np.sum(counts[kept] >= 0.7 * draft.ROWS_FOR_AN_INPUT))
    else:
        kept, large = kept[counts[kept] >= FEWEST_OF_A_LEVEL], draft.MOST_INPUTS
    position = np.full(len(counts), len(kept))
    position[kept] = np.arange(len(kept))
    values[known] = position[values[known].astype(int)]
    many = draft.grouping or len(kept) > draft.MOST_INPUTS
    return CategoryColumn(
        name=draft.name,
        missing=draft.missing,
        literal=draft.literal,
        boolean=draft.boolean,
        exact=draft.exact,
        optional=optional,
        levels=tuple(draft.levels[at] for at in kept),
        grouping=draft.grouping,
        most_inputs=min(large, MOST_GROUP_INPUTS),
        pooled=draft.grouping or bool(counts.sum() - counts[kept].sum() >= FEWEST_OF_A_LEVEL),
        effects=_effects(values, target_ranks, len(kept), draft.grouping).round(4).tolist()
        if many
        else (),
    )


def _effects(positions: Floats, target_ranks: Floats, levels: int, weighed: bool) -> Floats:
    """Each level's mean of each target, shrunk as far as the spread within levels calls for.

    If they are `weighed`, a last column says how little shrinking they needed.
    """
    effects = []
    for ranks in target_ranks.T:
        rows = (positions < levels) & ~np.isnan(ranks)
        level, ranks = positions[rows].astype(int), ranks[rows]
        counts, sums = np.bincount(level, None, levels), np.bincount(level, ranks, levels)
        scatter = np.square(ranks - (sums / np.maximum(counts, 1))[level]).sum()
        within = max(scatter / max(len(ranks) - np.count_nonzero(counts), 1), 1e-3)
        shrunk = 1 / (counts + within / max(1 - within, 0.01))
        effects.append(sums * shrunk)
    return np.column_stack(effects + [counts * shrunk] * weighed)


def _cycles(seconds: Floats) -> list[str]:
    """The cycles that the dates go round, at enough points to tell their phases apart."""
    span, days = np.ptp(seconds) / DAY, seconds // DAY
    phases = {
        "hour": len(np.unique(seconds % DAY // 3600)) > 2 and span >= 2,
        "weekday": len(np.unique(days % 7)) > 1 and span >= 14 and len(np.unique(days)) > span / 7,
        "season": len(np.unique(days % CYCLES["season"][0] // 31)) > 3 and span >= 330,
    }
    return [cycle for cycle, present in phases.items() if present]
