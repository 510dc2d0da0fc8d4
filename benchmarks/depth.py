"""Monocular depth on NYU v2: DER beside the plain Gaussian control of Meinert et al."""

import demur
from benchmarks.common import RESULTS, figure, parser, print_table, trained

REMOVED = (0, 0.1, 0.3, 0.5, 0.7, 0.9)


def main() -> None:
    arguments = parser(__doc__, "the folder that holds depth/nyu_v2 and depth/ood_outdoor")
    arguments.add_argument("--methods", nargs="+", default=["der", "map-aleatoric"])
    chosen = arguments.parse_args()
    folder, lines, curves = chosen.data / "depth", [], []
    for method in chosen.methods:
        model, _ = trained(f"depth/{method}", folder / "nyu_v2/train.csv", method=method)
        found = demur.evaluate(
            model,
            folder / "nyu_v2/val.csv",
            ood=folder / "ood_outdoor/images.csv",
            report=RESULTS / f"depth/{method}.html",
        )
        aurocs = [found["ood"]["auroc"].get(name) for name in ("novelty", "epistemic", "aleatoric")]
        shares = found["coverage"], found["deferred"], found["ood"]["deferred"]
        scores = figure(found["rmse"], 1), figure(found["calibration_error"])
        lines.append([method, *scores, *(f"{s:.1%}" for s in shares), *map(figure, aurocs)])
        curve = {point["removed"]: point["uncertainty"] for point in found["pixel_cut_off"]}
        falls = list(curve.values()) == sorted(curve.values(), reverse=True)
        curves.append([method, *(figure(curve[share], 1) for share in REMOVED), falls])
    header = ["Method", "RMSE", "Calibration error", "Coverage", "Deferred", "Outdoors deferred"]
    print_table("Validation set", [*header, "AUROC: novelty", "epistemic", "aleatoric"], lines)
    header = ["Method", *(f"{share:.0%}" for share in REMOVED), "Falls at every tenth"]
    print_table("RMSE as the most uncertain pixels are removed", header, curves)


if __name__ == "__main__":
    main()
