"""A team's own heatmap model, wrapped: does demur rank its errors as well as its heatmaps do?"""

import json
from pathlib import Path

import numpy as np
import timm
import torch
from scipy import stats
from torch import Tensor, nn

import demur
from benchmarks.common import RESULTS, figure, parser, print_table
from demur.inputs.image import ImageInput
from demur.io.coco import People, read_people

SIDE, STRIDE, BLUR = 96, 4, 1.2
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OWN_ROWS, STEPS, BATCH = 5_000, 800, 24
CENTRES = (torch.arange(SIDE // STRIDE) + 0.5) * STRIDE


class Network(nn.Module):
    """One trunk with both usual heads: Gaussian peaks by squared error, and logits."""

    def __init__(self, joints: int) -> None:
        super().__init__()
        self.stages = timm.create_model(
            "convnext_atto.d2_in1k", pretrained=True, features_only=True, out_indices=(1, 2)
        )
        self.merge = nn.Sequential(
            nn.Conv2d(240, 64, 3, padding=1),
            nn.BatchNorm2d(64),
            nn.ReLU(),
            nn.ConvTranspose2d(64, 48, 4, 2, 1),
            nn.BatchNorm2d(48),
            nn.ReLU(),
        )
        self.peaks, self.logits = nn.Conv2d(48, joints, 1), nn.Conv2d(48, joints, 1)
        nn.init.normal_(self.peaks.weight, std=0.001)
        nn.init.zeros_(self.peaks.bias)

    def forward(self, pixels: Tensor) -> Tensor:
        fine, coarse = self.stages(pixels)
        return self.merge(torch.cat([fine, nn.functional.interpolate(coarse, scale_factor=2)], 1))


def crops(people: People) -> tuple[Tensor, Tensor]:
    """What the model sees, and the joints in its pixels."""
    instances = [{"image": p, "box": b} for p, b in zip(people.paths, people.boxes, strict=True)]
    rows = ImageInput(height=SIDE, width=SIDE, boxed=True).rows(instances)
    windows = rows.windows[:, None]
    joints = ((people.joints - windows[..., :2]) / windows[..., 2:] + 1) * SIDE / 2
    return torch.from_numpy(rows.values), torch.from_numpy(joints).float()


def normalised(images: Tensor) -> Tensor:
    return ((images / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)


def own_network(people: People, path: Path) -> Network:
    torch.manual_seed(0)
    network = Network(len(people.names))
    if not path.exists():
        images, joints = crops(people)
        optimiser = torch.optim.AdamW(network.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, STEPS, pct_start=0.1)
        for rows in torch.randint(len(images), (STEPS, BATCH)):
            gaps = (joints[rows].nan_to_num()[..., None] - CENTRES) / (BLUR * STRIDE)
            across, down = (-gaps.square() / 2).exp().unbind(2)
            wanted = down[..., :, None] * across[..., None, :]
            features, known = network(normalised(images[rows])), ~joints[rows, :, 0].isnan()
            squared = (network.peaks(features) - wanted).square().sum((2, 3))
            logs = network.logits(features).flatten(2).log_softmax(-1)
            entropy = -(wanted.flatten(2) * logs).sum(-1) / (2 * np.pi * BLUR**2)
            optimiser.zero_grad()
            (squared / 2 + entropy)[known].mean().backward()
            optimiser.step()
            schedule.step()
        torch.save(network.state_dict(), path)
    network.load_state_dict(torch.load(path))
    return network.eval()


class SoftArgmax(nn.Module):
    def forward(self, logits: Tensor) -> Tensor:
        chances = logits.flatten(2).softmax(-1).view_as(logits)
        return torch.stack([chances.sum(2) @ CENTRES, chances.sum(3) @ CENTRES], dim=-1)


def own_readings(heatmaps: Tensor, are_logits: bool) -> tuple[Tensor, dict[str, Tensor]]:
    """The model's joints, and what its team could rank their errors by without demur."""
    flat = heatmaps.flatten(2)
    chances = flat.softmax(-1) if are_logits else flat.clamp(min=1e-9)
    peak, chances = chances.amax(-1), chances / chances.sum(-1, keepdim=True)
    places = torch.cartesian_prod(CENTRES, CENTRES).flip(1)
    joints = chances @ places if are_logits else places[flat.argmax(-1)]
    squares = (chances[..., None] * (places - joints[:, :, None]).square()).sum(2)
    return joints, {"spread": squares.sqrt(), "peak": -peak[..., None].expand(-1, -1, 2).log()}


def spearmans(doubt: np.ndarray, errors: np.ndarray) -> str:
    """Means over the joints: of each axis by itself, and of the distance."""

    def mean(doubt: np.ndarray, errors: np.ndarray) -> float:
        pairs = zip(*(a.reshape(len(a), -1).T for a in (doubt, errors)), strict=True)
        return np.mean([stats.spearmanr(d, e, nan_policy="omit")[0] for d, e in pairs])

    sizes = doubt.mean(-1) if doubt.min() < 0 else np.linalg.norm(doubt, axis=-1)
    return f"{mean(doubt, np.abs(errors)):.3f} / {mean(sizes, np.linalg.norm(errors, axis=-1)):.3f}"


def main() -> None:
    folder = parser(__doc__, "the folder that holds keypoints/lspet").parse_args().data
    folder, results = folder / "keypoints/lspet", RESULTS / "heatmaps"
    results.mkdir(parents=True, exist_ok=True)
    people = read_people(folder / "train.json").labelled(print)
    network = own_network(people.take(np.arange(OWN_ROWS)), results / "network.pt")
    coco = json.loads((folder / "train.json").read_text())
    coco["annotations"] = coco["annotations"][people.numbers[OWN_ROWS] - 1 :]
    (results / "unseen.json").write_text(json.dumps(coco))
    people = read_people(folder / "val.json").labelled(print)
    (images, truth), lines = crops(people), []
    instances = [{"image": p, "box": b} for p, b in zip(people.paths, people.boxes, strict=True)]
    with torch.no_grad():
        features = torch.cat([network(normalised(part)) for part in images.split(64)])
    for name, head, last, output in [
        ("Gaussian peaks, by their highest cell", network.peaks, nn.Identity(), "heatmaps"),
        ("Logits, with a soft argmax inside", network.logits, SoftArgmax(), None),
    ]:
        own = {"image_size": SIDE, "mean": MEAN, "std": STD, "output": output, "images": folder}
        model = demur.wrap(nn.Sequential(network, head, last), results / "unseen.json", **own)
        with torch.no_grad():
            joints, doubts = own_readings(head(features), are_logits=output is None)
        result, windows = model.predict(instances), model.read(instances).windows[:, None]
        per_pixel, errors = SIDE / 2 / windows[..., 2:], (joints - truth).numpy()
        served = (result.prediction - windows[..., :2]) * per_pixel + SIDE / 2
        known = ~np.isnan(people.joints)
        inside = (result.lower <= people.joints) & (people.joints <= result.upper)
        lines.append(
            [
                name,
                figure(np.nanmean(np.linalg.norm(errors, axis=-1)), 1),
                f"{np.abs(served - joints.numpy()).max():.0e}",
                *(spearmans(doubt.numpy(), errors) for doubt in doubts.values()),
                spearmans(result.uncertainty * per_pixel, errors),
                f"{inside[known].mean():.1%}",
            ]
        )
    header = ["The model's heatmaps", "Error (px)", "Largest change (px)", "Their spread"]
    header += ["Their peak", "demur", "Coverage"]
    print_table("Spearman with the error in the box, by axis / by distance", header, lines)


if __name__ == "__main__":
    main()
