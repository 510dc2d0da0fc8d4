"""The promise on rows that repeat, cluster or drift, with default options."""

import datetime

import numpy as np
import polars as pl
import pytest

import demur
from demur.io.tables.options import ReadOptions
from demur.text import summary
from demur.training.data.dependence import one_sided
from demur.training.data.partition import for_training
from demur.training.data.splitting import TRIAL
from demur.training.options import ColumnOptions, FitOptions
from demur.training.tasks.detect import open_for_training
from tests.helpers import plane, run_demur

FIRST_DAY = datetime.date(2024, 1, 1)


def train(frame, **options):
    return demur.train(frame, quiet=True, **{"epochs": 30} | options)


def found(frame, **options):
    asked = ColumnOptions(**options)
    task = open_for_training(frame, None, asked, FitOptions(), ReadOptions(), lambda text: None)
    return task.dependence(asked, 0, training=True)


def promise(model, rows):
    """The coverage of the accepted answers, and the share deferred."""
    result, truth = model.predict(rows), rows["y"].to_numpy()
    inside = (result.lower <= truth) & (truth <= result.upper)
    return inside[~result.defer].mean(), result.defer.mean()


def panel(people, visits, seed):
    """Each person has an offset that no column explains, and a height that gives them away."""
    person = np.repeat(people, visits)
    offsets, heights = np.random.default_rng(99).normal(size=(2, 10_000))
    rng = np.random.default_rng(seed)
    dose = rng.normal(size=len(person))
    y = dose + offsets[person] + rng.normal(0, 0.4, len(person))
    return pl.DataFrame({"person": person, "height": heights[person], "dose": dose, "y": y})


def daily(days, seed):
    """Ten rows a day, around a level that wanders."""
    level = np.random.default_rng(5).normal(0, 0.06, 2_000).cumsum()
    day = np.repeat(days, 10)
    frame = plane(len(day), seed).with_columns(y=pl.col("y") + level[day])
    return frame.insert_column(
        0, pl.Series("day", [FIRST_DAY + datetime.timedelta(int(d)) for d in day])
    )


def test_repeated_rows_count_once_so_the_noise_is_not_memorised():
    model, rows = train(pl.concat([plane(700)] * 2), epochs=None), plane(3_000, 1)
    assert "700 rows repeat others" in summary.split_lines(model.manifest)[0]
    assert 0.84 < promise(model, rows)[0] < 0.96
    result = model.predict(rows)
    assert np.median(result.aleatoric) == pytest.approx(0.3, rel=0.2)
    true_error = np.median(np.abs(result.prediction - (2 * rows["a"] - rows["b"]).to_numpy()))
    assert 0.6 < np.median(result.epistemic) / (true_error / 0.6745) < 1.6


def test_too_few_distinct_rows_are_blamed_on_the_repeats():
    with pytest.raises(demur.DemurError, match="27 rows that do not repeat another"):
        train(pl.concat([plane(27)] * 2))


def test_a_random_part_of_a_table_with_repeats_is_evaluated_but_calibrates_nothing(capsys):
    frame = pl.concat([plane(1_500), plane(1_500).head(300)]).sample(
        fraction=1, shuffle=True, seed=0
    )
    model, test = train(frame.head(1_400), epochs=2), frame.tail(400)
    assert demur.evaluate(model, test)["rows"] == 400
    assert "are copies of fitted ones" in capsys.readouterr().err
    with pytest.raises(demur.DemurError, match="or are copies of such rows"):
        demur.calibrate(model, test)
    with pytest.raises(demur.DemurError, match="were used to fit"):
        demur.evaluate(model, frame.head(400))


def test_rows_that_are_equal_by_chance_are_real_draws():
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 12, (2, 2_000))
    counts = pl.DataFrame({"a": a, "b": b, "y": rng.poisson(0.1 + a / 20)})
    assert counts.n_unique() < 500
    assert found(counts).words is None


@pytest.fixture(scope="module")
def people():
    return train(panel(range(500), 8, 0))


def test_known_and_new_people_each_get_the_promise(people):
    known, new = panel(range(500), 4, 1), panel(range(1_000, 2_000), 2, 2)
    assert people.manifest.input.columns[0].kind == "category"
    for rows in (known, new):
        coverage, deferred = promise(people, rows)
        assert 0.86 < coverage < 0.95 and deferred < 0.2
    # Knowing the person is worth most of their offset.
    assert np.abs(people.predict(known).prediction - known["y"].to_numpy()).mean() < 0.4
    assert all("person" in cause for cause in people.predict(new).cause)
    assert "in new groups" in "".join(summary.held_out_lines(people.manifest))


def test_each_kind_of_person_is_certified_by_itself(people):
    frame = panel(range(500), 8, 0)
    assert demur.calibrate(people, frame, quiet=True).version == people.version
    model = demur.calibrate(people, frame, tolerance=1.2, quiet=True)
    known = panel(range(500), 4, 1)
    result = model.predict(known)
    assert result.certified and result.defer.mean() < 0.3
    assert np.mean(np.abs(result.prediction - known["y"].to_numpy())[~result.defer] > 1.2) < 0.05
    # A quarter of new people's answers are further off than that.
    assert model.predict(panel(range(1_000, 1_200), 2, 2)).defer.all()
    assert "of a new group" in summary.policy_line(model.manifest)


def test_many_rows_of_a_few_new_people_certify_nothing(people):
    with pytest.raises(demur.DemurError, match="cannot certify"):
        demur.calibrate(people, panel(range(1_000, 1_004), 100, 3), tolerance=9, quiet=True)
    assert demur.calibrate(people, panel(range(1_000, 1_400), 1, 3), tolerance=9, quiet=True)


@pytest.mark.parametrize("ids", [range(500), range(1_000, 1_500)])
def test_calibrating_on_one_kind_of_person_keeps_the_ratio_to_the_other(people, ids):
    model = demur.calibrate(people, panel(ids, 1, 3), quiet=True)
    assert model.calibration.new_group_scale == people.calibration.new_group_scale != [1]
    assert people.calibration.new_group_scale


def test_rows_without_an_id_are_calibrated_as_new_people():
    nameless = panel(range(1_000, 1_400), 1, 1).with_columns(person=pl.lit(None, pl.Int64))
    model = train(pl.concat([panel(range(150), 8, 0), nameless]))
    rows = panel(range(2_000, 3_000), 1, 2).with_columns(person=None)
    coverage, deferred = promise(model, rows)
    assert 0.84 < coverage < 0.97 and deferred < 0.3


def test_a_panel_without_its_ids_is_split_in_runs():
    model = train(panel(range(500), 8, 0).drop("person"), epochs=60)
    assert "runs of" in summary.split_lines(model.manifest)[0]
    coverage, deferred = promise(model, panel(range(1_000, 2_000), 2, 2))
    assert 0.86 < coverage < 0.95 and deferred < 0.2


@pytest.mark.parametrize("options", [{}, {"ignore": "person"}])
def test_ids_that_are_no_input_still_keep_their_rows_together(options):
    frame = panel(range(400), 3, 0).sample(fraction=1, shuffle=True, seed=0)
    frame = frame.with_columns(person="P" + pl.col("person").cast(pl.String))
    units = found(frame, **options).units(len(frame))
    assert frame.with_columns(unit=units).n_unique(["person", "unit"]) == len(set(units)) == 400


def test_a_higher_id_than_any_in_training_is_not_novel():
    model = train(panel(range(900), 2, 0), epochs=15)
    coverage, deferred = promise(model, panel(range(2_000, 3_000), 2, 2))
    assert 0.86 < coverage < 0.95 and deferred < 0.2


def test_a_machines_log_is_held_out_in_runs():
    frame, rng = panel(range(40), 100, 0), np.random.default_rng(0)
    wear = np.convolve(rng.normal(0, 0.3, 4_009), np.ones(10), "valid")
    dependence = found(frame.with_columns(pl.col("y") + wear))
    assert "known and new" in dependence.words and "runs of" in dependence.words
    partition = for_training(dependence, np.zeros(4_000, bool), 0.9, False, 0)
    known = partition.held_out & ~partition.hidden
    assert known.sum() == 400 and np.count_nonzero(np.diff(known)) < 50


def test_split_by_overrides_what_would_be_found():
    frame = panel(range(200), 8, 0).with_columns(ward=pl.col("person") // 5)
    assert len(set(found(frame, target="y", split_by="none").units(1_600))) == 1_600
    assert len(set(found(frame, target="y", split_by="ward").units(1_600))) == 40


@pytest.mark.parametrize("order", ["y", "a", "born"])
def test_independent_rows_are_left_alone_in_any_order(order):
    rng = np.random.default_rng(1)
    frame = plane(1_500).with_columns(
        born=pl.Series(rng.integers(0, 15_000, 1_500)).cast(pl.Date),
        age=rng.integers(18, 90, 1_500),
        shop=pl.Series(rng.integers(0, 100, 1_500)).cast(pl.String) + "a",
    )
    frame = frame.with_columns(y=pl.col("y") + np.sin(frame["age"] / 8) + 2 * pl.col("c") ** 2)
    assert found(frame.sort(order), target="y").words is None


@pytest.fixture(scope="module")
def dated(tmp_path_factory):
    path = tmp_path_factory.mktemp("dated") / "dated.onnx"
    return train(daily(range(300), 0), out=path), path


def test_a_dated_model_fits_every_row_and_widens_with_time(dated):
    model, _ = dated
    assert model.manifest.training.fit_rows == 3_000
    coverage, deferred = promise(model, daily(range(300, 360), 1))
    assert coverage > 0.75 and deferred < 0.25
    row = {"a": 0, "b": 0, "c": 0}
    later = model.predict(
        [row | {"day": FIRST_DAY + datetime.timedelta(d)} for d in (300, 349, 398)]
    )
    assert later.epistemic[0] < 0.8 * later.epistemic[1] < 0.8 * later.epistemic[2]
    np.testing.assert_allclose(later.aleatoric, later.aleatoric[0], rtol=0.05)


def test_a_mistyped_year_is_not_in_the_span_of_the_dates():
    frame = pl.concat([daily(range(100), 0), daily([-1_500, 700], 0).gather_every(10)])
    model = train(frame, epochs=2, split_by="day")
    assert "stray dates, such as 2025-12-01" in summary.split_lines(model.manifest)[0]
    assert model.calibration.split.period[1] == "2024-04-09"
    soon, later, far = (model.predict(daily([day], 1)) for day in (100, 191, 600))
    assert np.all(later.epistemic > 1.2 * soon.epistemic) and set(far.reason) == {"novel"}
    assert demur.evaluate(model, frame, quiet=True)["basis"] == "backtest"


def test_a_new_group_counts_once_in_a_backtest():
    frame, store = daily(range(400), 0), np.arange(4_000) % 40
    offsets = np.random.default_rng(0).normal(size=40)
    frame = frame.with_columns(
        pl.col("y") + offsets[store], store=np.char.add("S", store.astype(str))
    )
    partition = for_training(found(frame, target="y"), np.zeros(4_000, bool), 0.9, False, 0)
    new = ~np.isin(store, store[partition.backtests[-1][0]])
    trials = store[new & (partition.roles == TRIAL)]
    assert sorted(trials) == sorted(set(store[new])) != []


def test_a_dated_model_is_calibrated_on_the_last_few_days(dated):
    model = demur.calibrate(dated[0], daily(range(300, 307), 1), tolerance=9, risk=0.2, quiet=True)
    assert model.policy.status == "backtest"
    assert model.calibration.split.period == ("2024-10-27", "2024-11-02")


def test_a_backtest_is_never_called_certified(dated, tmp_path):
    frame, out = daily(range(300), 0), tmp_path / "out.onnx"
    model = demur.calibrate(dated[1], frame.reverse(), out, tolerance=1, quiet=True)
    assert not model.predict(frame.head(1)).certified
    figures = demur.evaluate(model, frame, report=tmp_path / "report.html", quiet=True)
    assert figures["basis"] == "backtest"
    assert figures["mae"] == pytest.approx(dated[0].manifest.held_out.targets["y"]["mae"])
    for text in (run_demur("inspect", out).stdout, (tmp_path / "report.html").read_text()):
        assert "backtest from 2024-06-14 to 2024-10-26" in text
        assert "certified" not in text.lower()
    chosen = text.partition('data-risk="0.05">')[2].partition("</pre>")[0]
    for share in (model.manifest.held_out.deferred, model.manifest.held_out.risk_accepted):
        assert f"<b>{summary.percent(share)}</b>" in chosen
    late = model.predict(daily([590], 1))
    assert all("day" in cause for cause in late.cause)


def test_corrections_that_repeat_held_out_rows_are_not_fitted(capsys):
    frame = plane(600)
    again = frame.with_columns(pl.col("y").round(2))
    model = demur.train(frame, corrections=again, epochs=5)
    assert model.manifest.training.fit_rows == 2 * 510
    assert "Left out 90 corrections" in capsys.readouterr().err


def test_corrections_of_a_held_out_group_are_not_fitted(capsys):
    frame, later = panel(range(100), 4, 0), panel(range(100), 1, 1)
    model = demur.train(frame, split_by="person", corrections=later, epochs=2)
    assert model.manifest.training.fit_rows == 80 * 5
    assert "Left out 20 corrections" in capsys.readouterr().err


def test_held_out_rows_that_corrections_contradict_certify_nothing(tmp_path):
    moved = plane(150, 1).with_columns(pl.col("y") + 2)
    with pytest.raises(demur.DemurError, match="target has moved"):
        train(plane(1_500), out=tmp_path / "m.onnx", corrections=moved, tolerance=3, epochs=5)
    with pytest.raises(demur.DemurError, match="target has moved"):
        demur.calibrate(tmp_path / "m.onnx.uncertified", plane(1_500), quiet=True)
    # Reviewers correct the largest errors, on both sides. That alone is no change.
    others = plane(3_000, 1)
    hard = others.filter((pl.col("y") - 2 * pl.col("a") + pl.col("b")).abs() > 0.6)
    assert not found(plane(1_500), corrections=hard).stale


@pytest.mark.parametrize(
    ("shift", "moved"), [(0, False), (0.5, False), (1.25, True), (-1.25, True)]
)
def test_corrections_show_a_shift_of_little_over_one_deviation(shift, moved):
    errors, corrections = np.random.default_rng(0).normal(size=(2, 1_000))
    assert one_sided(corrections + shift, errors) == moved


def cars(rows, seed):
    rng = np.random.default_rng(seed)
    make = rng.choice(4, rows, p=[0.3, 0.3, 0.2, 0.2])
    names = np.where(make == 3, rng.integers(10**6, size=rows).astype(str), make.astype(str))
    frame = plane(rows, seed + 1).with_columns(pl.col("y") + np.array([3, -1, 0.5, 0])[make])
    return frame.insert_column(0, pl.Series("make", np.char.add("make ", names)))


def test_a_renamed_level_is_as_wide_as_not_knowing_it():
    model, rows = train(cars(2_500, 0)), cars(3_000, 2).filter(make="make 0")
    assert 0.85 < promise(model, rows)[0] < 0.96
    result = model.predict(rows.with_columns(make=pl.lit("renamed")))
    truth = rows["y"].to_numpy()
    assert np.mean((result.lower <= truth) & (truth <= result.upper)) > 0.85
    assert all("make" in cause for cause in result.cause)


def test_missing_labels_do_not_pass_for_small_errors_of_a_renamed_level():
    frame = cars(2_000, 0).with_columns(z=plane(2_000, 9)["y"])
    sparse = frame.with_columns(y=pl.when(pl.int_range(pl.len()) % 11 == 0).then("y"))
    rows = cars(1_000, 2).filter(make="make 0").with_columns(make=pl.lit("renamed"))
    result, truth = train(sparse, target=["y", "z"]).predict(rows), rows["y"].to_numpy()
    assert np.mean((result.lower[:, 0] <= truth) & (truth <= result.upper[:, 0])) > 0.85
