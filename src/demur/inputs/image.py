"""A model's image input: instances to pixels, and the window that they came from."""

import base64
import contextlib
import io
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from PIL import Image
from pydantic import Field, PositiveFloat, PositiveInt

from demur.arrays import Floats
from demur.errors import DemurError, quoted
from demur.inputs.base import (
    GRAPH_INPUT,
    Input,
    Json,
    RequestTensor,
    ReviewField,
    Save,
    Tensors,
    array_schema,
    as_records,
    named_tensors,
    object_schema,
)
from demur.inputs.columns import Problem, Rows
from demur.inputs.encoding import Encoded
from demur.io.files import listed_path
from demur.io.images import Photo, Pixels, Source, Window, readable
from demur.io.tables.cells import fold
from demur.io.tables.options import ReadOptions
from demur.runtime.threads import in_parallel

if TYPE_CHECKING:
    import polars as pl

    from demur.io.sources import Listing

# The window is this much larger than a person's box.
BOX_MARGIN, SMALLEST_BOX = 1.15, 2
# An image is stretched to the model's shape, so another shape than training's is novel.
SHAPE_MARGIN = 1.2
MOST_PIXELS_PER_REQUEST = 256_000_000
# The longer side of the picture that a reviewer sees, and how much it shows around a window.
PICTURE_SIDE, SURROUNDINGS = 720, 1.15

IMAGE = "image"
# COCO's spelling too: ignoring it would answer for the wrong person.
BOX_NAMES = "box", "bbox"
Box = tuple[float, float, float, float]
LIKE_A_BOX = re.compile(r"(bounding|person|crop|b)?[ _-]?box(es)?", re.IGNORECASE)
_SHAPE = '{"image": {"b64": "..."}}'


class ImageInput(Input):
    media_types: ClassVar[tuple[str, ...]] = ("image/*",)
    instances_per_request: ClassVar[int] = 32
    # A few bytes of an image can take long to decode.
    inline_bytes: ClassVar[float] = -1

    kind: Literal["image"] = "image"
    name: str = IMAGE
    height: PositiveInt
    width: PositiveInt
    boxed: bool = Field(description="Sees a window around a box, and not the whole image.")
    box_margin: PositiveFloat = BOX_MARGIN
    center_crop: PositiveFloat | None = Field(
        default=None, description="Sees the middle: this share of the largest window that fits."
    )
    narrowest: PositiveFloat = Field(default=1, description="Width over height, in training.")
    widest: PositiveFloat = 1
    backbone: str = ""
    exact: bool = Field(default=False, description="Resized just as a wrapped model's users do.")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.height, self.width, 3

    def graph_shapes(self) -> dict[str, tuple[int, ...]]:
        return {GRAPH_INPUT: self.shape}

    def instances(self, given: Any) -> Sequence[Any]:
        """What Python code passes: one image or many. Only here does text become a path."""
        if isinstance(given, np.ndarray) and given.ndim == 4:
            return list(given)
        return list(map(_with_path, super().instances(given)))

    def rows(self, instances: Sequence[Any], request: bool = False) -> Rows:
        """A `request` has a limit on all its images together, checked before any is decoded."""
        values = np.zeros((len(instances), *self.shape), np.uint8)
        rows = Rows(values, {}, np.ones((len(instances), 4)))
        if request and len(instances) > 1:
            instances = _within_limit(instances)

        def read(row: int) -> None:
            try:
                source, box = _parts(instances[row])
                values[row], rows.windows[row] = self.view(Photo(source), box)  # type: ignore[index]
            except DemurError as error:
                rows.problems[row] = Problem(None, str(error))

        in_parallel(read, range(len(instances)))
        return rows

    def view(self, photo: Photo, box: Box | None, wider: float = 1) -> tuple[Pixels, Window]:
        """`wider` takes in more of the surroundings at the same scale, for augmentation."""
        window = self.window(photo.upright_size(), box)
        height, width = round(self.height * wider), round(self.width * wider)
        return photo.pixels(window.widened(wider), height, width, self.exact), window

    def window(self, size: tuple[int, int], box: Box | None) -> Window:
        """Unless it stretches the whole image, it has the shape of the model's input."""
        (width, height), tall = size, self.height / self.width
        if not self.boxed:
            if box is not None:
                raise DemurError("this model sees the whole image, so it takes no box")
            if self.center_crop is None:
                return Window(width / 2, height / 2, width / 2, height / 2)
            half = self.center_crop * min(width, height / tall) / 2
            return Window(width / 2, height / 2, half, half * tall)
        if box is None:
            half = max(width, height / tall) / 2
            return Window(width / 2, height / 2, half, half * tall)
        x, y, across, down = box
        inside = min(x + across, width) - max(x, 0), min(y + down, height) - max(y, 0)
        if (
            max(across, down) < SMALLEST_BOX
            or min(inside) <= 0
            or inside[0] * inside[1] < across * down / 4
        ):
            raise DemurError(
                f"the box {[float(f'{side:g}') for side in box]} is tiny, or mostly outside the "
                f"{width} x {height} image; give [x, y, width, height] in pixels"
            )
        half = self.box_margin * max(across, down / tall) / 2
        return Window(x + across / 2, y + down / 2, half, half * tall)

    def encode(self, rows: Rows) -> Encoded[Tensors]:
        windows = np.ones((len(rows.values), 4)) if rows.windows is None else rows.windows
        shapes = windows[:, 2:3] / windows[:, 3:]
        odd = (shapes < self.narrowest / SHAPE_MARGIN) | (shapes > self.widest * SHAPE_MARGIN)
        return Encoded({GRAPH_INPUT: rows.values}, odd if odd.any() else None, rows.problems)

    def read_each(self, read: Callable[[Any], None], requests: Sequence[Any]) -> None:
        in_parallel(read, requests)

    def tensor_metadata(self) -> list[tuple[str, str, list[int]]]:
        return [(IMAGE, "BYTES", [-1]), *[("box", "FP64", [-1, 4])] * self.boxed]

    def tensor_instances(self, tensors: Mapping[str, RequestTensor], count: int) -> Any:
        """Binary data holds the files themselves, and JSON their base64."""
        files = named_tensors(tensors, [IMAGE])[0].column(count, as_text=False)
        boxes: Any = [None] * count
        for name, tensor in tensors.items():
            if name.casefold() in BOX_NAMES:
                if tensor.shape != [count, 4]:
                    raise tensor.error(f"its shape is {tensor.shape}, and must be [{count}, 4]")
                sides = tensor.cells()
                boxes = [sides[at : at + 4] for at in range(0, 4 * count, 4)]
        return [
            {IMAGE: {"b64": file} if isinstance(file, str) else file, "box": box}
            for file, box in zip(files, boxes, strict=True)
        ]

    def listing(self, data: Any, options: ReadOptions) -> "Listing | None":
        from demur.io.sources import list_images

        return list_images(data, options)

    def frame_instances(self, frame: "pl.DataFrame", columns: list[str], folder: Path) -> list[Any]:
        box = next((name for name in frame.columns if fold(name) in BOX_NAMES), None)
        boxes = super().frame_instances(frame, [box], folder) if box else [None] * len(frame)
        cells = frame[columns[0]].to_list()
        images = [listed_path(folder, c) if isinstance(c, str) else c for c in cells]
        return [{IMAGE: image, "box": box} for image, box in zip(images, boxes, strict=True)]

    def usage(self) -> str:
        return _SHAPE

    def instance_schema(self) -> Json:
        box = array_schema({"type": "number"}, 4)
        box["description"] = "x, y, width and height, in pixels"
        image = object_schema({"b64": {"type": "string"}})
        return object_schema({IMAGE: image}, **({"box": box} if self.boxed else {}))

    def example_instance(self) -> Json:
        """A made-up picture of the size that the model sees."""
        bands = [Image.linear_gradient("L"), Image.radial_gradient("L")]
        picture = Image.merge("RGB", [*bands, bands[0].rotate(90)])
        picture.resize((self.width, self.height)).save(file := io.BytesIO(), "JPEG")
        return self.to_json(file.getvalue())

    def to_json(self, instance: Any) -> Json:
        content, box = _file_and_box(instance)
        image = {"b64": base64.b64encode(content).decode()}
        return {self.name: image} | ({"box": box} if box else {})

    def share_of_request(self, instance: Json) -> float:
        with contextlib.suppress(DemurError):
            return Photo(_parts(instance)[0]).area / MOST_PIXELS_PER_REQUEST
        return 0

    def words(self) -> str:
        whole = "the middle of the image" if self.center_crop else "the whole image"
        part = "a window around the box" if self.boxed else whole
        return f"{part}, at {self.width} x {self.height} pixels, through {self.backbone}"

    def to_store(self, instance: Any) -> tuple[Any, bytes | None]:
        file, box, dropped = None, None, [IMAGE, "b64"]
        with contextlib.suppress(DemurError):
            file, box = _file_and_box(instance)
            dropped += BOX_NAMES
        fields = instance if isinstance(instance, Mapping) else {}
        kept = {n: value for n, value in fields.items() if n.casefold().strip() not in dropped}
        return kept | ({"box": box} if box else {}), file

    def review_fields(self, stored: Json, causes: Sequence[str]) -> list[ReviewField]:
        return [field for field in super().review_fields(stored, causes) if field.name != "box"]

    def review_picture(self, stored: Json, file: bytes | None) -> tuple[Pixels, Window] | None:
        with contextlib.suppress(DemurError):
            photo = Photo(file or b"")
            width, height = size = photo.upright_size()
            window = Window(width / 2, height / 2, width / 2, height / 2)
            if self.boxed:
                with contextlib.suppress(DemurError):
                    window = self.window(size, read_box(stored.get("box"))).widened(SURROUNDINGS)
            return photo.picture(window, PICTURE_SIDE), window
        return None

    def review_windows(self, stored: Json, file: bytes | None) -> Floats | None:
        size = Photo(file or b"").upright_size()
        return np.array([self.window(size, read_box(stored.get("box")))])

    def export(self, stored: Json, file: bytes | None, save: Save) -> Json:
        photo = Photo(file or b"")
        place = {"size": photo.upright_size(), "box": stored.get("box")} if self.boxed else {}
        return {IMAGE: save(photo.format, file or b"")} | place


def shown(given: Any, row: int) -> tuple[Image.Image, Window]:
    """One of the images that Python code passed, or the part around its box, to draw on."""
    any_input = ImageInput(height=1, width=1, boxed=True)
    source, box = _parts(any_input.instances(as_records(given))[row])
    size = (photo := Photo(source)).upright_size()
    window = any_input.window(size, box).widened(SURROUNDINGS).within(size)
    side = np.clip(2 * max(window[2:]), PICTURE_SIDE, 2 * PICTURE_SIDE)
    return Image.fromarray(photo.picture(window, side)), window


def _file_and_box(instance: Any) -> tuple[bytes, Box | None]:
    """An instance's image as a file's content, for sending or keeping."""
    source, box = _parts(instance)
    with readable():
        if isinstance(source, os.PathLike):
            return Path(source).read_bytes(), box
        if isinstance(source, bytes):
            return source, box
        photo = Photo(source)
        upright = Image.fromarray(photo.whole(*photo.upright_size()))
        upright.save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue(), box


def read_box(given: Any) -> Box | None:
    if given is None:
        return None
    try:
        sides = np.asarray(given)
        if sides.dtype.kind in "fiu" and sides.shape == (4,) and np.abs(sides).max() < 1e9:
            x, y, width, height = map(float, sides)
            if min(width, height) > 0:
                return x, y, width, height
    except ValueError:
        pass
    raise DemurError(f"the box {quoted(given)} is not [x, y, width, height], with sides above 0")


def _with_path(instance: Any) -> Any:
    if isinstance(instance, Mapping):
        return {k: Path(v) if isinstance(v, str) and k != "b64" else v for k, v in instance.items()}
    return Path(instance) if isinstance(instance, str) else instance


def _parts(instance: Any) -> tuple[Source, Box | None]:
    box = None
    if isinstance(instance, Mapping):
        by_name = {str(key).casefold().strip(): value for key, value in instance.items()}
        box = read_box(next((by_name[name] for name in BOX_NAMES if name in by_name), None))
        instance = by_name.get(IMAGE, instance)
        nested = instance if isinstance(instance, Mapping) and IMAGE in by_name else ()
        for name in (*(by_name.keys() - BOX_NAMES), *map(str, nested)):
            if LIKE_A_BOX.fullmatch(name):
                raise DemurError(f'{quoted(name)} is not read there; put "box" beside "image"')
    if isinstance(instance, Mapping) and isinstance(text := instance.get("b64"), str):
        return from_base64(text), box
    if isinstance(instance, bytes | os.PathLike | Image.Image | np.ndarray):
        return instance, box
    never = "; a URL or a path is never opened" * isinstance(instance, str)
    raise DemurError(f"there is no image in it; send {_SHAPE}{never}")


def from_base64(text: str) -> bytes:
    """Takes line breaks, the URL alphabet, a data URL's prefix and missing padding."""
    try:
        return base64.urlsafe_b64decode(text.rpartition(",")[2] + "==")
    except ValueError:
        raise DemurError("its b64 is not base64") from None


def _within_limit(instances: Sequence[Any]) -> list[Any]:
    """The same instances with their base64 decoded."""
    decoded, pixels = list(instances), 0
    for row, instance in enumerate(instances):
        with contextlib.suppress(DemurError):
            source, box = _parts(instance)
            decoded[row] = {IMAGE: source, "box": box}
            pixels += Photo(source).area
    if pixels > MOST_PIXELS_PER_REQUEST:
        raise DemurError(
            f"the images have {pixels:,} pixels in all, and a request takes "
            f"{MOST_PIXELS_PER_REQUEST:,}; send them in parts"
        )
    return decoded
