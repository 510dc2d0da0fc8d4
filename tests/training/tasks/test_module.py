import numpy as np
import polars as pl
import pytest
import torch
from PIL import Image
from scipy.stats import spearmanr
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    StackDataset,
    SubsetRandomSampler,
    TensorDataset,
)
from torchvision.transforms import v2

import demur
from demur.io.tables.options import ReadOptions
from demur.local_server import local_server
from demur.training.options import ColumnOptions, FitOptions
from demur.training.tasks.datasets import DatasetTask
from demur.training.tasks.detect import open_for_training
from demur.training.tasks.module import UserModule
from tests.helpers import assert_same_answers, call, plane


def noisy(rows, seed):
    """The second input sets the noise alone, so a trained model may well ignore it."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.rand(rows, 2, generator=generator) * 4 - 2
    noise = 0.1 + 0.25 * (inputs[:, 1] + 2)
    return inputs, 1_000 + 3 * inputs[:, 0] + noise * torch.randn(rows, generator=generator), noise


class Trained(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(1, 1), nn.BatchNorm1d(1), nn.Dropout(), nn.Linear(1, 1)
        )
        for layer, weight, bias in ((self.layers[0], 1, 0), (self.layers[3], 3, 1_000)):
            nn.init.constant_(layer.weight, weight)
            nn.init.constant_(layer.bias, bias)

    def forward(self, inputs):
        return self.layers(inputs[:, :1])[:, 0]


@pytest.fixture(scope="module")
def wrapped(tmp_path_factory):
    module, path = Trained(), tmp_path_factory.mktemp("own") / "wrapped.onnx"
    demur.wrap(module, TensorDataset(*noisy(4_000, 0)[:2]), path, epochs=15, quiet=True)
    assert module.training and all(weight.requires_grad for weight in module.parameters())
    return module.eval(), path


def test_wrapping_keeps_the_predictions_and_finds_the_noise(wrapped):
    (module, path), (inputs, targets, noise) = wrapped, noisy(3_000, 1)
    result = demur.load(path).predict(inputs)
    np.testing.assert_array_max_ulp(
        result.prediction.astype(np.float32), module(inputs).detach().numpy(), 1
    )
    assert np.median(np.abs(result.aleatoric / noise.numpy() - 1)) < 0.12
    assert 0.86 < demur.evaluate(path, (inputs, targets))["coverage"] < 0.94
    assert demur.load(path).predict([[0, 9], [-9, 0]]).reason.tolist() == ["novel"] * 2


def test_tensors_are_served_and_scored(wrapped, tmp_path):
    model, rows = demur.load(wrapped[1]), [[0.5, -1], [1, 1]]
    expected = model.predict(rows).upper
    with local_server([wrapped[1]]) as server:
        answers = call(server, "/predict", {"instances": [rows[0], {"inputs": rows[1]}]}).json()
        np.testing.assert_allclose([a["upper"] for a in answers["predictions"]], expected)
        tensor = {"name": "x", "shape": [2, 2], "datatype": "FP32", "data": rows}
        reply = call(server, "/v2/models/wrapped/infer", {"inputs": [tensor]}).json()
        np.testing.assert_allclose(reply["outputs"][4]["data"], expected)
        for bad in ([1], [1, None], [1, "2"], [1, 1e39], {"x": [1, 2]}, [[1, 2]]):
            reply = call(server, "/predict", {"instances": [rows[0], bad]})
            assert reply.status == 422 and "instance 1" in reply.json()["error"]
    np.save(tmp_path / "rows.npy", rows)
    demur.score(model, tmp_path / "rows.npy", tmp_path / "out.csv")
    np.testing.assert_allclose(
        np.genfromtxt(tmp_path / "out.csv", delimiter=",", names=True)["upper"], expected
    )


class Blobs(Dataset):
    """A bright square on a 20 x 20 ground. The target is its place, or the ground's map."""

    def __init__(self, count, seed, dense):
        self.places, self.dense = np.random.default_rng(seed).integers(0, 15, (count, 2)), dense

    def __len__(self):
        return len(self.places)

    def __getitem__(self, at):
        (top, left), rng = self.places[at], np.random.default_rng(at)
        image = rng.normal(0, 0.05, (1, 20, 20))
        image[0, top : top + 5, left : left + 5] += 1
        return image, 2 * image + rng.normal(0, 0.1, image.shape) if self.dense else (top, left)


def test_any_head_goes_on_a_convolutional_trunk():
    torch.manual_seed(0)
    trunk = nn.Sequential(nn.Conv2d(1, 4, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(324, 32))
    before = trunk[0].weight.clone()
    options = {
        "method": "map",
        "multivariate": True,
        "target": "top,left",
        "epochs": 40,
        "quiet": True,
    }
    model = demur.train(Blobs(600, 0, False), trunk=trunk, **options)
    found = demur.evaluate(model, Blobs(200, 1, False))
    assert found["rmse"]["left"] < 1 and torch.equal(before, trunk[0].weight)
    assert model.predict(np.full((1, 20, 20), 5)).reason[0] == "novel"


def test_a_dense_model_is_wrapped_unchanged():
    module, fresh = nn.Conv2d(1, 1, 1), Blobs(50, 1, True)
    nn.init.constant_(module.weight, 2), nn.init.zeros_(module.bias)
    model = demur.wrap(module, Blobs(200, 0, True), layout="map", epochs=30, quiet=True)
    result = model.predict(fresh[0][0])
    np.testing.assert_allclose(result.prediction, 2 * fresh[0][0], 1e-6)
    assert np.median(result.uncertainty) == pytest.approx(0.1, rel=0.15)


class Endless(IterableDataset):
    def __iter__(self):
        yield from ()


class Choosy(nn.Module):
    def forward(self, inputs):
        return inputs if inputs.sum() > 0 else -inputs


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda data: demur.train(Endless()), "a length"),
        (lambda data: demur.train(TensorDataset(data[0])), "not an .input, target. pair"),
        (lambda data: demur.train((data[0] / 0, data[1])), "item 0.*finite"),
        (lambda data: demur.train(data, trunk=nn.Linear(3, 4)), "the module must take"),
        (lambda data: demur.train(data, trunk=Choosy(), epochs=9_999), "cannot export"),
        (lambda data: demur.train({"a": [1], "b": [2]}, trunk=nn.Linear(1, 4)), "Dataset"),
        (lambda data: demur.train(data, backbone="resnet18"), "applies to images"),
        (lambda data: demur.wrap(nn.Linear(2, 3), data), r"gives \[3\]"),
        (lambda data: demur.wrap(Trained(), data, method="map"), "no dropout"),
        (lambda data: demur.train(TensorDataset(*data, data[1])), "not an .input, target. pair"),
        (lambda data: demur.train((data[0], torch.ones(300, 40, 40))), "layout='map'"),
        (lambda data: demur.train(data, layout="joints"), "joints are"),
        (lambda data: demur.wrap(nn.GRU(2, 1), data), r"output=\('prediction', None\)"),
        (lambda data: demur.wrap(nn.Identity(), data, output="variance"), "must be above 0"),
        (lambda data: demur.wrap(nn.Identity(), data, output="evidential"), "which is not"),
        (lambda data: demur.wrap(nn.Identity(), data, output="heatmaps"), "layout='joints'"),
        (lambda data: demur.wrap(Trained(), data, mean=0.5), "Pillow image"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(attempt, words):
    with pytest.raises(demur.DemurError, match=words):
        attempt(noisy(300, 0)[:2])


def test_a_loaders_sampler_chooses_the_rows():
    dataset = TensorDataset(*noisy(300, 0)[:2])
    loader = DataLoader(dataset, 8, sampler=SubsetRandomSampler(range(200, 300)))
    assert demur.wrap(Trained(), loader, epochs=1, quiet=True).manifest.training.rows == 100
    with pytest.raises(demur.DemurError, match="collate_fn"):
        demur.wrap(Trained(), DataLoader(dataset, collate_fn=list))


class Sequences(nn.Module):
    """Changes its input in place, has buffers of its own, and ends in many normalised tokens."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(spectral_norm(nn.Linear(1, 64)), nn.LayerNorm(64))

    def forward(self, inputs):
        inputs -= 1
        return self.layers(inputs[..., None])


def test_a_sequence_model_is_pooled_over_its_tokens():
    torch.manual_seed(0)
    inputs = torch.rand(500, 1) * 2 + 0.1 * torch.randn(500, 40)
    data = inputs, inputs.mean(1) + 0.05 * torch.randn(500)
    model = demur.train(data, trunk=Sequences(), epochs=30, quiet=True)
    assert model.manifest.held_out.targets["target"]["rmse"] < 0.15


class Shop(nn.Module):
    """One float vector holds a shelf, a price and a year."""

    def __init__(self):
        super().__init__()
        self.shelves, self.years = nn.Embedding(5, 1), nn.Embedding(30, 1)

    def forward(self, rows):
        return (
            self.shelves(rows[:, 0].long()) + self.years(rows[:, 2].long() - 2_000) + rows[:, 1:2]
        )


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(30, 1)

    def forward(self, ids, weight=None):
        return self.bag(ids) * (1 if weight is None else weight[:, None])


IDS, WEIGHTS = torch.arange(60).reshape(20, 3) % 7, torch.linspace(0, 1, 20)
SHOP = torch.stack([IDS[:, 0] % 4, WEIGHTS, IDS[:, 1] + 2_000], 1)
BAG = ("ids", "int64", ((0, 29),))


@pytest.mark.parametrize(
    ("module", "data", "parts"),
    [
        (Shop(), (SHOP, WEIGHTS), [("inputs", "float32", ((0, 4), (None, None), (2_000, 2_029)))]),
        (Words(), (IDS, WEIGHTS), [("inputs", *BAG[1:])]),
        (nn.Linear(3, 1), (IDS, WEIGHTS), [("inputs", "float32", ())]),
        (Words(), TensorDataset(IDS, WEIGHTS, WEIGHTS), [BAG, ("weight", "float32", ())]),
        (Words(), StackDataset(row=WEIGHTS, ids=IDS, labels=WEIGHTS), [BAG]),
    ],
)
def test_each_input_gets_its_name_its_type_and_its_embeddings_range(module, data, parts):
    found = DatasetTask([data], UserModule(module, True), (), FitOptions()).input
    assert [(p.name, p.dtype, p.bounds) for p in getattr(found, "parts", [found])] == parts


def opened(module, inputs, targets):
    return DatasetTask([(inputs, targets)], UserModule(module, True), (), FitOptions())


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula

    def forward(self, inputs):
        return self.formula(inputs).sum(1)


def test_a_module_gets_bytes_in_the_type_that_it_was_trained_with():
    """Each takes both types, and gives other predictions for the wrong one."""
    pixels = (IDS * 40).byte()
    scaled, centred = Formula(v2.ToDtype(torch.float32, True)), Formula(lambda x: (x - 128) / 128)
    assert opened(scaled, pixels, scaled(pixels) + WEIGHTS).input.dtype == "uint8"
    assert opened(centred, pixels, centred(pixels.float()) + WEIGHTS).input.dtype == "float32"


def test_a_module_that_float32_would_change_is_refused():
    module, seconds = Formula(lambda x: x - 1.7e9), 1.7e9 + IDS.double()
    with pytest.raises(demur.DemurError, match="in float32"):
        opened(module, seconds, module(seconds) + WEIGHTS)
    assert opened(nn.Linear(3, 1).double(), SHOP.double(), WEIGHTS).input.dtype == "float32"


def test_a_module_that_mixes_its_rows_is_refused():
    steps = nn.LSTM(1, 1)
    for mixed in (lambda x: x - x.mean(0), lambda x: steps(x[..., None])[0]):
        with pytest.raises(demur.DemurError, match="rest of its batch"):
            opened(Formula(mixed), IDS.float(), WEIGHTS)


def test_ids_that_the_first_row_masks_have_their_range_too():
    class Masked(Words):
        def forward(self, ids, length):
            return self.bag(ids * (torch.arange(3) < length[:, None]))

    ids, _ = opened(Masked(), (IDS, 1 + torch.arange(20) % 3), WEIGHTS).input.parts
    assert ids.bounds == ((0, 29),)


def test_a_column_beside_an_image_has_its_embeddings_range(tmp_path):
    class Valuer(Words):
        def forward(self, image, table):
            return image.mean((1, 2, 3)) + self.bag(table[:, :1].long())[:, 0] + table[:, 1]

    Image.new("RGB", (8, 8)).save(tmp_path / "flat.png")
    rows = pl.DataFrame({"image": str(tmp_path / "flat.png"), "town": [1, 2], "area": 9, "y": 1})
    module, options = UserModule(Valuer(), True), FitOptions(image_size=32, mean=0, std=1)
    task = open_for_training(rows, module, ColumnOptions(), options, ReadOptions(), print)
    assert [part.bounds for part in task.input.parts[1:]] == [((0, 29),), ()]


@pytest.mark.parametrize("shape", [(24, 3), (24, 5), (136,)])
def test_a_target_is_plain_numbers_whatever_its_shape(shape):
    task = DatasetTask([(SHOP, torch.randn(20, *shape))], None, (), FitOptions())
    assert task.layout.answer_shape(len(task.target_names)) == shape and task.layout.count == 1


def test_heatmaps_inside_a_module_rank_its_errors():
    """Each blob is off by noise that goes with its width, which its place alone does not show."""

    class Finder(nn.Sequential):
        def forward(self, images):
            return super().forward(images).flatten(2).softmax(-1) @ torch.cartesian_prod(
                cells, cells
            )

    torch.manual_seed(0)
    cells, module = torch.arange(20.0), Finder(nn.Conv2d(2, 2, 1, groups=2))
    nn.init.ones_(module[0].weight)
    places, widths = 7 + 5 * torch.rand(500, 2, 2), 0.5 + 2 * torch.rand(500, 2, 1)
    across, down = (-((cells - places[..., None]) / widths[..., None]).square() / 2).unbind(2)
    images, truth = across[..., None] + down[:, :, None], torch.normal(places, widths)
    model = demur.wrap(module, (images[:400], truth[:400]), layout="joints", quiet=True)
    assert (
        spearmanr(model.predict(images[400:]).aleatoric[..., 0].ravel(), widths[400:].ravel())[0]
        > 0.9
    )


def test_the_same_numbers_give_the_same_model_as_a_frame_or_as_arrays():
    frame = plane(600).cast(pl.Float32)
    arrays = frame.drop("y").to_numpy(), frame["y"].to_numpy()
    table, tensor = (demur.train(data, epochs=5, quiet=True) for data in (frame, arrays))
    assert table.manifest.members == tensor.manifest.members == 8
    assert_same_answers(table.predict(arrays[0]), tensor.predict(arrays[0]))
    assert tensor.predict({"inputs": [0, 9, 0]}).cause[0] == ["input_1"]
    assert demur.evaluate(tensor, arrays)["basis"] == "held_out"
