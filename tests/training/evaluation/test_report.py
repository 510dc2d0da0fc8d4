"""The report, in a browser. Every command that it shows is run, and must give its figures."""

import base64
import datetime
import io
import re
import shutil
import subprocess

import numpy as np
import onnx
import polars as pl
import pytest
from click.testing import CliRunner
from matplotlib.colors import to_rgb
from PIL import Image

import demur
from demur.cli.subcommands import commands
from demur.manifest import Transform
from demur.text.summary import held_out_lines, percent, policy_line
from demur.training.evaluation import plots
from demur.training.sealing import with_manifest
from tests.helpers import plane

KINDS = {"budget": "A workload", "relative": "in percent", "absolute": "in the target's units"}


def sales(rows, seed=0):
    return plane(rows, seed).with_columns(price=(pl.col("y") + 10).exp())


@pytest.fixture(scope="module")
def prices(folder, tmp_path_factory):
    """A model of a log target. The plane's network predicts that logarithm, so it is reused."""
    path = tmp_path_factory.mktemp("prices") / "prices.onnx"
    manifest = demur.load(folder / "plane.onnx").manifest
    log, plain = Transform(power=0, shift=0, low=1, high=1e9), manifest.targets[0]
    target = plain.model_copy(
        update={"name": "price", "center": plain.center + 10, "transform": log}
    )
    manifest = manifest.model_copy(update={"targets": [target]})
    path.write_bytes(with_manifest(onnx.load(folder / "plane.onnx"), manifest))
    return path


@pytest.fixture
def report(browser, tmp_path, monkeypatch):
    """Evaluates, and opens the page."""
    monkeypatch.chdir(tmp_path)
    page = browser.new_page()
    page.on("pageerror", lambda error: pytest.fail(str(error)))

    def opened(model, data, **options):
        demur.evaluate(model, data, report="report.html", quiet=True, **options)
        page.goto((tmp_path / "report.html").as_uri())
        return page

    return opened


def choose(page, kind, amount=None, risk=None):
    """Without an amount, it is the loosest on the slider."""
    page.get_by_label(KINDS[kind]).check()
    if risk:
        page.get_by_role("combobox").select_option(label=risk)
    slider = page.get_by_role("slider")
    steps = page.locator(f"[data-kind={kind}] .amount").all_text_contents()
    steps = [words.split()[0] for words in dict.fromkeys(steps)]
    slider.fill(str(steps.index(amount or steps[-1])))
    assert slider.get_attribute("aria-valuetext").startswith(amount or steps[-1])
    return page.locator(".choice:visible")


def assert_gives_its_figures(choice, printed=None):
    """Runs the command, unless that has been done."""
    if printed is None:
        # A real shell reads the line, and this process runs it, which spares importing torch.
        script = 'demur() { printf "%s\\n" "$@"; }; ' + choice.locator("code").inner_text()
        words = subprocess.check_output(["bash", "-c", script], text=True).splitlines()
        done = CliRunner().invoke(commands, words)
        assert done.exit_code == 0, done.exception
        printed = done.output
    deferred, *errors = choice.locator(".tiles b").all_inner_texts()
    assert f"rows, {deferred} were deferred" in printed
    found = re.findall(r"(\S+) missed the tol", printed)
    assert errors == (found or re.findall(r"(\S+) when accepted, \S+ when def", printed))
    if found:
        promise = next(line for line in printed.splitlines() if line.startswith("A case goes"))
        assert promise in choice.inner_text()


def test_a_manager_learns_what_a_promise_takes_and_keeps_the_choice(report, folder):
    model = shutil.copy(folder / "braking.onnx", "it's $(new).onnx")
    table = shutil.copy(folder / "braking.csv", "tests; 2024.csv")
    page = report(model, table)
    refused = choose(page, "relative", "2%", "5%")
    with pytest.raises(demur.DemurError) as refusal:
        demur.calibrate(model, table, tolerance="2%", quiet=True)
    assert refused.locator("code").count() == 0
    assert re.search(r"No\..*?(\d+ of the \d+ most)", refused.inner_text())[1] in str(refusal.value)

    choice = choose(page, "relative", "10%", "10%")
    assert "Yes, these rows certify it" in (chosen := choice.inner_text())
    assert "--tolerance 10% --risk 0.1 " in chosen
    assert_gives_its_figures(choice)
    figures = demur.evaluate("it's $(new)-new.onnx", table)
    shown = choice.locator(".tiles b").all_inner_texts()
    assert shown == [percent(figures["deferred"]), percent(figures["risk_accepted"])]

    place = page.get_by_role("slider").input_value()
    page.goto("about:blank")
    page.go_back()
    assert page.inner_text(".choice:visible") == chosen
    assert page.get_by_role("slider").input_value() == place
    assert page.get_by_label(KINDS["relative"]).is_checked()
    assert page.get_by_role("combobox").input_value() == "0.1"
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize("target", ["plain", "log"])
def test_each_command_gives_the_figures_beside_it(report, folder, prices, target):
    model, tolerance = (folder / "plane.onnx", 0.7) if target == "plain" else (prices, 12_345)
    # Without its reading options, this file is read wrongly or not at all.
    rows = sales(600, 1).with_columns(pl.when(pl.col("c") < 1.5).then("y").otherwise(-200))
    rows.write_csv("-new rows.txt", separator="\t", decimal_comma=True, include_header=False)
    reading = {"no_header": True, "names": rows.columns, "delimiter": "tab", "decimal": ","}
    reading |= {"missing": [-200, "n/a"]}
    page = report(shutil.copy(model, "budget.onnx"), "-new rows.txt", **reading)
    assert "--review-budget 0.1 " in page.inner_text(".choice:visible")
    assert_gives_its_figures(choose(page, "absolute", risk="10%"))

    demur.calibrate(model, sales(300, 2), "safe.onnx", tolerance=tolerance, risk=0.15, quiet=True)
    page = report("safe.onnx", "-new rows.txt", **reading)
    assert f"--tolerance {tolerance} --risk 0.15 " in page.inner_text(".choice:visible")
    assert_gives_its_figures(page.locator(".choice:visible"))
    assert_gives_its_figures(choose(page, "budget", "30%"))


def test_several_targets_have_one_slider_and_a_frame_gets_python(report):
    model = demur.train(sales(600), target="price,y", epochs=10, members=1, quiet=True)
    page = report(model, data := sales(400, 1), missing=-200)
    assert page.get_by_role("slider").count() == 1
    assert page.locator(".worst").count() == 2
    for choice in ("budget", "30%"), ("absolute", None, "10%"):
        code = (shown := choose(page, *choice)).locator("code").inner_text()
        manifest = eval(code, {"demur": demur, "model": model, "data": data}).manifest
        lines = [policy_line(manifest), *held_out_lines(manifest)]
        assert_gives_its_figures(shown, "\n".join(lines))
    price, y = manifest.policy.tolerance
    assert price.amount > 1_000 * y.amount and manifest.targets[0].missing == ("-200",)


def test_dated_rows_get_a_backtest_and_groups_count_once(report, folder):
    days = [datetime.date(2024, 1, 1) + datetime.timedelta(row // 10) for row in range(900)]
    rows = plane(900, 1).with_columns(day=pl.Series(days), site=pl.int_range(pl.len()) // 20)
    rows.write_csv("rows.csv")
    for column in "day", "site":
        demur.calibrate(folder / "plane.onnx", rows, f"{column}.onnx", split_by=column, quiet=True)
    page = report("day.onnx", "rows.csv")
    assert_gives_its_figures(choice := choose(page, "absolute"))
    assert "Yes, in a backtest" in choice.inner_text()
    assert "certified" not in page.content().lower()
    page = report("site.onnx", "rows.csv", by="day")
    assert "at least 59 accepted" in choose(page, "absolute").inner_text()
    assert_gives_its_figures(choose(page, "absolute", risk="20%"))


@pytest.mark.parametrize(
    ("name", "data"), [("pose", "new-people.json"), ("depth", "new-rooms.csv")]
)
def test_joints_and_maps_are_judged_as_whole_cases(report, pictures, tmp_path, name, data):
    (tmp_path / "model.onnx").symlink_to(pictures / f"{name}.onnx")
    page = report("model.onnx", pictures / data)
    assert_gives_its_figures(choice := choose(page, "relative", risk="20%"))
    assert "on average over the" in choice.inner_text()
    assert page.get_by_role("slider").count() == page.locator(".worst").count() == 1
    assert (name == "pose") == ("as a share of the person's box" in page.inner_text("body"))


def test_the_worst_cases_are_in_the_policys_terms_with_their_own_inputs(report, prices):
    rows = sales(6, 1).drop("y").with_columns(pl.col("a", "b", "c").cast(pl.String))
    # The first is off by most in money, and the second as a share of its price.
    wrong = {"a": ["1.5", "-0.50000"], "b": "-1.000001", "c": "+0", "price": [9e6, 3_000]}
    pl.concat([pl.DataFrame(wrong), rows]).write_csv("rows.csv")
    demur.calibrate(prices, sales(300, 2), "shares.onnx", review_budget=0, quiet=True)
    page = report("shares.onnx", "rows.csv")
    row, off, *_, inputs = page.locator(".worst tr").nth(1).locator("td").all_inner_texts()
    assert (row, inputs) == ("3", "a -0.50000, b -1.000001, c +0")
    assert 500 < float(off.removesuffix("%")) < 800
    assert page.get_by_alt_text("Cut-off curve, as a share of the true value").count() == 1
    demur.calibrate(prices, sales(300, 2), "money.onnx", max_uncertainty=1e9, quiet=True)
    page = report("money.onnx", "rows.csv")
    assert page.locator(".worst td").first.inner_text() == "2"
    assert page.get_by_alt_text("Cut-off curve, in the target's units").count() == 1
    assert "cannot give the model another policy: there are 8 rows" in page.inner_text("body")


def test_groups_are_marked_and_text_stays_text(report, model, fresh):
    name, row = "<img src=x onerror=alert(1)> $a^$", pl.int_range(pl.len())
    site = pl.when(row < 5).then(pl.lit(name)).otherwise((row % 3 * 4 + 2).cast(pl.String))
    shift = pl.col("site").replace_strict({name: 50, "10": 3}, default=0)
    rows = fresh.head(600).with_columns(site=site).with_columns(pl.col("distance_m") + shift)
    page = report(model, rows, by="site", ood=rows.with_columns(pl.col("speed_kmh") + 130))
    lines = [line.locator("td").all_inner_texts()[:2] for line in page.locator(".groups tr").all()]
    assert lines[1:] == [
        ["2", ""],
        ["6", ""],
        ["10", "worst error, worst coverage"],
        [name, "too few rows to judge"],
    ]
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.reload()
    assert [url for url in fetched if not url.startswith("data:")] == [page.url]
    assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 7


def test_an_accepted_point_shows_through_any_number_of_deferred_ones():
    truth = np.r_[5, 0, 10, np.full(50_000, 5.0)]
    lines = pl.DataFrame({"truth": truth, "prediction": truth / 2, "code": truth * 0 + 1})
    lines[0, "code"] = 0
    counts = []
    for shown in lines, lines[1:]:
        terms = plots.Terms(False, "", 1)
        uri = plots.predicted_against_true(shown, shown.filter(code=0), terms)
        picture = Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2])))
        pixels = np.asarray(picture.convert("RGB")) / 255
        counts.append(np.sum(np.linalg.norm(pixels - to_rgb(plots.BLUE), axis=-1) < 0.3))
    assert counts[0] > counts[1] + 15
