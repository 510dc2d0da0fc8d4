"""A user's own module on labelled images, with its own size, mean and deviation."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from demur.arrays import Floats, Indices
from demur.errors import DemurError, quoted
from demur.inputs.base import Json
from demur.inputs.columns import NumberColumn
from demur.inputs.image import BOX_MARGIN, ImageInput
from demur.inputs.named import NamedImageInput
from demur.inputs.tensors import TensorInput
from demur.manifest import Manifest
from demur.models.bodies import Body, Signature
from demur.models.trunks import Trunk
from demur.models.vision import Backbone, Pixels
from demur.outputs.maps import Map
from demur.training.data.loader import LoadedTable
from demur.training.options import FitOptions
from demur.training.tasks.base import Architecture, Recipe, row_hash
from demur.training.tasks.images import DepthTask, ImageRegressionTask, ImageTask
from demur.training.tasks.keypoints import KeypointTask
from demur.training.tasks.module import ModuleTask, UserModule


def image_input(user: UserModule | None, options: FitOptions, boxed: bool) -> ImageInput:
    if options.box_margin and not boxed:
        raise DemurError("box_margin applies to keypoints, whose model sees a box")
    if options.center_crop and boxed:
        raise DemurError("center_crop does not apply to keypoints; give box_margin")
    (height, width), _, _ = _preprocessing(user, options)
    return ImageInput(
        height=height,
        width=width,
        boxed=boxed,
        box_margin=options.box_margin or BOX_MARGIN,
        center_crop=options.center_crop,
        narrowest=width / height,
        widest=width / height,
        backbone=type(user.module).__name__ if user else "",
        exact=user is not None and user.trained,
    )


def pixels_for(user: UserModule | None, options: FitOptions, stretched: bool = False) -> Pixels:
    """A module whose first convolution takes one channel gets a grey image."""
    size, mean, std = _preprocessing(user, options)
    layers = user.module.modules() if user else ()
    grey = next((m.in_channels == 1 for m in layers if isinstance(m, nn.Conv2d)), False)
    for name, values in (("mean", mean), ("std", std)):
        if len(values) not in (1, 1 if grey else 3) or not np.isfinite(values).all():
            wanted = "one number" + ", or one for each of red, green and blue" * (not grey)
            raise DemurError(f"{name} must be {wanted}, not {quoted(values)}")
    if min(std) <= 0:
        raise DemurError(f"std must be above 0, not {quoted(std)}")
    return Pixels(mean, std, grey, size if stretched else None)


def _preprocessing(
    user: UserModule | None, options: FitOptions
) -> tuple[tuple[int, int], list[float], list[float]]:
    """A wrapped module's must be stated, since a guess would change its predictions."""
    if user is None:
        raise DemurError("for a dataset of images give `trunk`, or list the images in a table")
    own = {} if user.trained else getattr(user.module, "pretrained_cfg", {})
    size = options.image_size or own.get("input_size", ())[1:] or None
    mean, std = (own.get(n) if (v := getattr(options, n)) is None else v for n in ("mean", "std"))
    if size is None or mean is None or std is None:
        raise DemurError(
            "say how the module takes an image: image_size=(height, width), and the mean and std "
            "that it is normalised by, which are mean=0, std=1 for pixels from 0 to 1"
        )
    if np.size(size) > 2:
        raise DemurError(f"image_size must be one number or (height, width), not {quoted(size)}")
    height, width = np.resize(size, 2).tolist()
    try:
        return (height, width), *(np.ravel(v).astype(float).tolist() for v in (mean, std))  # type: ignore[return-value]
    except (ValueError, TypeError):
        raise DemurError(f"mean and std must be numbers, not {quoted((mean, std))}") from None


class ImageAndColumnsTask(ImageRegressionTask):
    """Each instance has numeric columns beside its image."""

    def __init__(
        self,
        tables: list[LoadedTable],
        targets: list[NumberColumn],
        columns: Sequence[str],
        using: FitOptions | Manifest,
    ) -> None:
        super().__init__(tables, targets, using)
        self._names, markers = list(columns), tables[0].options.markers
        read = [NumberColumn(name=name, missing=markers, boolean=True) for name in columns]
        self._cells = np.concatenate([table.read(read)[0][keep] for table, keep in self._tables])
        for row, at in np.argwhere(np.isnan(self._cells))[:1].tolist():
            raise DemurError(f"{self.places[row]}: the module needs a value for {columns[at]!r}")
        self.labels_hash = row_hash(b"%d" % self.labels_hash, self._cells.tobytes())
        if isinstance(using, FitOptions):
            means = (float(f"{mean:.7g}") for mean in self._cells.mean(axis=0))
            parts = (TensorInput(name=n, shape=(), typical=(next(means),)) for n in columns)
            self.input = NamedImageInput(parts=(self.input, *parts))  # type: ignore[assignment]

    def instance(self, row: int) -> Json:
        return super().instance(row) | dict(zip(self._names, self._cells[row], strict=True))


class _Stages(nn.Module):
    """A module that gives one map of features, or several, as a backbone's stages."""

    def __init__(self, body: Body) -> None:
        super().__init__()
        self.body = body

    def forward(self, pixels: Tensor) -> list[Tensor]:
        return list(self.body.outputs([pixels]).values())


class ModuleImageTask(ModuleTask, ImageTask):
    """A trunk that gives maps of features takes the place of the task's backbone."""

    user: UserModule
    _stages: Sequence[Tensor] = ()

    def __init__(self, user: UserModule, *arguments: Any, options: FitOptions) -> None:
        """The `arguments` are the other base class's."""
        self.user = user
        options.refuse_image_options(True, has_image=True)
        super().__init__(*arguments)
        stacked = isinstance(self.input, NamedImageInput)
        pixels = pixels_for(user, options, stretched=not user.trained)
        self.connect(Signature(image=0, stacked=stacked), pixels, options)
        if stacked:
            parts = self.bounded(self.input.parts, self.sample_inputs())  # type: ignore[attr-defined]
            self.input = NamedImageInput(parts=tuple(parts))  # type: ignore[assignment]
        elif not self.wraps:
            with torch.no_grad():
                maps = _Stages(self.body)(self.body.arguments(self.examples(np.arange(1)))[0])
            self._stages = maps if all(part.ndim == 4 for part in maps) else ()

    def choose_input(self, options: FitOptions, boxed: bool, sizes: Floats) -> None:
        self.input = image_input(self.user, options, boxed)
        if boxed and not self.wraps:
            # Augmentation and the heatmaps take a square, which is stretched for the trunk.
            side = max(self.input.shape)
            changes = {"height": side, "width": side, "narrowest": 1, "widest": 1}
        elif boxed or options.center_crop:
            return
        else:
            shapes = sizes[:, 0] / sizes[:, 1]
            changes = {"narrowest": shapes.min().item(), "widest": shapes.max().item()}
        self.input = self.input.model_copy(update=changes)

    def build(self, rows: Indices, options: FitOptions) -> Architecture:
        return (ImageTask if self._stages else ModuleTask).build(self, rows, options)

    def backbone(self, options: FitOptions, dropout: float) -> Backbone:
        described = [
            {"num_chs": part.shape[1], "reduction": self.input.height / part.shape[2]}
            for part in self._stages
        ]
        body, pixels = self.body, self.body.pixels or Pixels([0], [1])
        stages = _Stages(body)
        return Backbone(stages, described, pixels, deepcopy(stages) if options.pretrained else None)

    def recipe(self, rows: int, options: FitOptions) -> Recipe:
        return (ModuleTask if self.wraps else ImageTask).recipe(self, rows, options)

    def novelty(self, trunk: Trunk, fitted: Tensor, unseen: Tensor, seed: int) -> nn.Module:
        return (ImageTask if self._stages else ModuleTask).novelty(
            self, trunk, fitted, unseen, seed
        )


class ModuleRegressionTask(ModuleImageTask, ImageRegressionTask):
    pass


class ModuleColumnsTask(ModuleImageTask, ImageAndColumnsTask):
    pass


class ModuleDepthTask(ModuleImageTask, DepthTask):
    def connect(self, signature: Signature, pixels: Pixels | None, options: FitOptions) -> None:
        if options.center_crop:
            raise DemurError("center_crop does not apply to depth, whose map is of the whole image")
        super().connect(signature, pixels, options)
        if self.wraps:
            with torch.no_grad():
                shape = self.body(self.examples(np.arange(1)))["prediction"].shape
            if len(shape) > 2:
                self.layout = Map(height=shape[-2], width=shape[-1], depth=True)


class ModuleKeypointTask(ModuleImageTask, KeypointTask):
    def connect(self, signature: Signature, pixels: Pixels | None, options: FitOptions) -> None:
        self.layout = self.layout.model_copy(update={"box_margin": self.input.box_margin})
        if self.wraps:
            self.joints, self.target_names = self.joints[..., :2], self.target_names[:2]
        super().connect(signature, pixels, options)

    def frame(self) -> Floats:
        """A wrapped module answers in the pixels of the image that it is given."""
        across, down = self.input.width / 2, self.input.height / 2
        return np.array([[across, down], [across, across]]) if self.wraps else super().frame()
