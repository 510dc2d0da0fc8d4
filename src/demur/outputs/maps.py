"""The layout of a map: one target at each pixel."""

import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from PIL import Image
from pydantic import Field, PositiveInt

from demur.arrays import Floats
from demur.errors import DemurError
from demur.inputs.base import Json, Save
from demur.inputs.columns import NumberColumn
from demur.inputs.image import from_base64
from demur.io.images import Window, at_size, data_uri, read_map
from demur.outputs.drawing import captioned, coloured, map_panel, sheet
from demur.outputs.layouts import Arrays, Layout, ShownCase

if TYPE_CHECKING:
    from demur.manifest import Tolerance

TITLES = {"prediction": "Prediction", "aleatoric": "Noise", "epistemic": "Model uncertainty"}


class Map(Layout):
    is_always_kept: ClassVar[bool] = False

    kind: Literal["pixels"] = "pixels"
    height: PositiveInt
    width: PositiveInt
    depth: bool = Field(default=False, description="Labels are depth files, where 0 is no reading.")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.height, self.width

    def words(self) -> str:
        return f" on a map of {self.width} x {self.height}"

    def tolerance_words(self, tolerances: Sequence["Tolerance"], targets: Sequence[str]) -> str:
        return super().tolerance_words(tolerances, targets) + ", on average over the pixels"

    @property
    def is_drawn(self) -> bool:
        return True

    def draw(self, picture: Image.Image, window: Window, answer: Arrays) -> Image.Image:
        maps = [map_panel(TITLES[n], answer[n], picture.size) for n in TITLES if n in answer]
        return sheet([captioned(picture, {"Image": "white"}), *maps], 2)

    def review_view(self, case: ShownCase) -> Json:
        maps = {TITLES[n]: case.answer[n].reshape(self.shape) for n in TITLES if n in case.answer}
        if case.label is not None:
            maps["Correction"] = case.label.reshape(self.shape)
        return {"maps": [{"title": title} | _coloured(values) for title, values in maps.items()]}

    def read_form(self, form: Mapping[str, str], targets: Sequence[NumberColumn]) -> Any:
        return {"b64": form["map"]} if form.get("map") else None

    def read_label(self, value: Any, targets: Sequence[NumberColumn], complete: bool) -> Floats:
        if isinstance(value, Mapping):
            stored = _stored(value)
        else:
            stored = super().read_label(value, targets, complete)
            if not self.depth:
                return stored
            stored = stored.reshape(self.shape)
        return at_size(stored, self.shape, targets[0]).reshape(-1, 1)

    def check_fits_image(self, value: Any, size: tuple[int, int]) -> None:
        """A file of another size is resampled, which is right only if it shows the same view."""
        if not isinstance(value, Mapping) or (shape := _stored(value).shape) == self.shape:
            return
        height, width = shape
        if abs(width * size[1] / (height * size[0]) - 1) > 0.02 or 2 * width < min(
            self.width, size[0]
        ):
            raise DemurError(
                f"the map is {width} x {height}; give one of {self.width} x {self.height}, "
                f"or in the shape of the image, {size[0]} x {size[1]}"
            )

    def export(self, label: Floats, targets: Sequence[str], save: Save) -> Json:
        if not self.depth:
            return super().export(label, targets, save)
        np.save(file := io.BytesIO(), label.astype(np.float32))
        return {targets[0]: save("npy", file.getvalue())}


def _stored(value: Mapping[str, Any]) -> np.ndarray:
    return read_map(from_base64(str(value.get("b64", ""))))


def _coloured(values: Floats) -> Json:
    picture, low, high = coloured(values)
    return {"uri": data_uri(picture), "low": low, "high": high}
