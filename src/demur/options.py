"""The options of scoring and of load tests, and those that several commands share."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Any, Literal

from demur.io.files import PathLike
from demur.io.tables.options import ReadOptions
from demur.keywords import Options, option

if TYPE_CHECKING:
    from demur import Client, Model

Device = Literal["auto", "cpu", "cuda"]
PerTarget = float | Mapping[str, float]


class Verbosity(Options):
    quiet: bool = option(False, "Print no progress or notices.")


class DeviceOptions(Options, heading="Hardware"):
    device: Device = option(
        "auto", "Where to compute. `auto` uses a GPU if one works.", envvar="DEMUR_DEVICE"
    )


class LimitOptions(Options, heading="Fixed limits, in the target's units"):
    max_aleatoric: PerTarget | None = option(None, "Defer a case whose noise is above this.")
    max_epistemic: PerTarget | None = option(
        None, "Defer a case whose model uncertainty is above this."
    )
    max_uncertainty: PerTarget | None = option(
        None, "Defer a case whose total uncertainty is above this."
    )

    @property
    def maxima(self) -> dict[str, Any]:
        return vars(self.only(LimitOptions))


class QueryOptions(Options, heading="The distribution"):
    level: float | None = option(
        None,
        "The share of true values that should lie between `lower` and `upper`.",
        usual="the model's",
    )
    quantiles: Sequence[float] | None = option(None, "Add these quantiles, such as 0.1,0.5,0.99.")
    above: PerTarget | None = option(None, "Add the probability of exceeding this value.")


class ScoreOptions(Verbosity, DeviceOptions, ReadOptions, LimitOptions, QueryOptions):
    model: "Model | Client | PathLike" = field(kw_only=False)
    data: Any = field(kw_only=False)
    out: PathLike | None = field(default=None, kw_only=False)
    deferred: PathLike | None = option(
        None,
        "Write the deferred rows to this file, and only the accepted ones to the output.",
        metavar="FILE",
    )
    prefix: str = option("", "Put this before the names of the new columns.")
    format: Literal["csv", "tsv", "parquet", "jsonl"] | None = option(
        None, "The format of the output.", usual="by its extension, or csv"
    )
    key: str | None = option(
        None, "With a URL: the column that names each row, for reviews and outcomes.", metavar="COL"
    )
    idempotency_key: str | None = option(
        None, "With a URL: a name for this job, so that running it again queues no case twice."
    )
    on_unreachable: Literal["error", "defer"] | None = option(
        None,
        "With a URL: whether to fail or to defer the rows when the service gives no answer.",
        usual="error",
    )
    quiet: bool = option(True, "Print no progress or notices.", default=False)


class BenchOptions(DeviceOptions, Verbosity, ReadOptions):
    batch_sizes: tuple[int, ...] | None = option(
        None,
        "The numbers of instances in one request to try.",
        ge=1,
        le=100_000,
        usual="1,32,1000, or 1 with a rate",
    )
    concurrency: tuple[int, ...] | None = option(
        None, "The numbers of connections to try.", ge=1, le=4_096, usual="1,64, or 256 with a rate"
    )
    rate: float | None = option(
        None,
        "Send this many requests a second, and not as many as the server takes.",
        gt=0,
        le=10**6,
    )
    seconds: float = option(2, "How long each measurement runs.", gt=0, le=3_600)
    data: str | None = option(
        None, "Send the first rows of this data, and not made-up instances.", metavar="DATA"
    )
    max_p99: float | None = option(
        None, "Fail if a p99 latency is over this many milliseconds, or on any error.", gt=0
    )
    html: str | None = option(None, "Write the results as a page with charts.", metavar="FILE")
