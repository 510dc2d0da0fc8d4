"""Single pass against MC dropout, on one core: the bare graph, and the whole predictor."""

import timeit
from collections.abc import Callable
from pathlib import Path

import demur
from benchmarks import common
from benchmarks.wrk import SERVER_CORE, on_core
from demur.runtime import devices
from demur.runtime.environment import cpu_limit

MODELS = {
    "der": {},
    "map": {"method": "map"},
    "der-one": {"members": 1, "width": 128},
}


def default_model(data: Path, name: str) -> Path:
    path = common.RESULTS / data.stem / f"{name}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        demur.train(data, path, quiet=True, **MODELS[name])
    return path


def seconds_per_call(call: Callable[[], object]) -> float:
    """The median of several rounds, each of about 0.05 s."""
    timer = timeit.Timer(call)
    calls = max(1, round(0.05 / min(timer.repeat(3, 1))))
    return sorted(timer.repeat(7, calls))[3] / calls


def bare_rows_per_second(model: demur.Model, rows: int) -> float:
    """`session.run` and nothing else, on one core, in whichever slices are quickest."""
    session = devices.cpu_session(model.graph.runner.content)
    inputs, names = (
        model.graph.runner.probe(rows)["inputs"],
        model.graph.output_names,
    )

    def run(step: int) -> None:
        for start in range(0, rows, step):
            session.run(names, {"inputs": inputs[start : start + step]})

    steps = {min(step, rows) for step in (16, 64, 250, 1_000, 4_000)}
    with on_core(SERVER_CORE):
        return rows / min(seconds_per_call(lambda step=step: run(step)) for step in steps)


def predictor_rows_per_second(model: demur.Model, rows: int) -> float:
    instances = [model.manifest.input.example] * rows
    return rows / seconds_per_call(lambda: model.predict(instances))


def main() -> None:
    data = common.parser(__doc__, "a table, with the target last").parse_args().data
    paths, lines = {name: default_model(data, name) for name in MODELS}, []
    with on_core(SERVER_CORE):
        cpu_limit.cache_clear()
        models = {name: demur.load(path, "cpu") for name, path in paths.items()}
        for label, rate in (
            ("graph", bare_rows_per_second),
            ("predict", predictor_rows_per_second),
        ):
            for rows in (1, 64, 1_000):
                rates = {name: rate(model, rows) for name, model in models.items()}
                ratios = (f"{rates[name] / rates['map']:.1f}x" for name in ("der", "der-one"))
                lines.append([label, rows, *(f"{1e6 / r:.2f}" for r in rates.values()), *ratios])
    header = ["", "Rows", *MODELS, "der / map", "der-one / map"]
    common.print_table("Microseconds per row; der-one is one member on map's trunk", header, lines)


if __name__ == "__main__":
    main()
