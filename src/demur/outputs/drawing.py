"""Draws joints and maps, for `--out`, the report and the review page alike."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageOps

from demur.arrays import Flags, Floats
from demur.io.images import Window

COLOURS = {"aleatoric": "#ff8c1a", "epistemic": "#17e0c8", "uncertainty": "#ff8c1a"}
JOINT, DOUBTFUL, LIMB, TRUTH = "#2b6cb0", "#ff2d55", "#ffffffb0", "#b6ff00"
UNKNOWN, SHADE = 128, 70
# Pillow draws no smooth lines, so they are drawn this much larger.
OVERSAMPLING = 2
LINE_HEIGHT, FONT_SIZE, INDENT = 26, 15, 8
_TURN = np.exp(1j * np.linspace(0, 2 * np.pi, 49))

Style = Literal["solid", "dotted", "shaded"]
Range = tuple[float, float]


class Ellipses(NamedTuple):
    shapes: Floats
    """[joints, 3]: the two half-axes, and the angle of the first in degrees."""
    colour: str
    style: Style = "solid"


class Line(NamedTuple):
    points: Floats
    colour: str
    style: Style = "solid"


class Marks(NamedTuple):
    """What shows a pose, in the joints' own units. The review page writes them as SVG."""

    lines: list[Line]
    places: Floats
    limbs: Sequence[tuple[int, int]]
    colours: list[str]
    """Of each joint's dot."""
    radius: float
    """Of a dot, as a share of the picture's longer side. So is the `width` of a line."""
    width: float


def joint_marks(
    places: Floats,
    limbs: Sequence[tuple[int, int]],
    ellipses: Sequence[Ellipses],
    doubtful: Flags | None,
    side: float,
    truth: Floats | None = None,
) -> Marks:
    """`side` is the longer one of what is shown.

    To keep 68 points readable, dots are small beside their spacing, and an ellipse fades with
    the number of joints that it covers. A doubtful joint's does not.
    """
    flags = np.zeros(len(places), bool) if doubtful is None else doubtful
    gaps = np.linalg.norm(places[:, None] - places, axis=-1) + np.diag([np.inf] * len(places))
    radius = float(np.clip(np.median(gaps.min(axis=1)) / side / 6, 0.004, 0.01))
    lines = []
    for shapes, colour, style in ellipses:
        # Beyond the picture an ellipse shows nothing, and a huge one would be slow to draw.
        halves = np.minimum(shapes[:, :2], 2 * side)
        outlines = halves[:, :1] * _TURN.real + 1j * halves[:, 1:] * _TURN.imag
        outlines *= np.exp(1j * np.radians(shapes[:, 2:]))
        covered = (gaps < halves.mean(axis=1, keepdims=True)).sum(axis=1)
        strengths = np.where(flags, 1, 0.9 / np.sqrt(1 + covered / 2)).clip(0.2)
        for place, outline, strength in zip(places, outlines, strengths, strict=True):
            points = place + np.c_[outline.real, outline.imag]
            lines.append(Line(points, f"{colour}{round(255 * strength):02x}", style))
    for place in () if truth is None else truth[~np.isnan(truth).any(axis=1)]:
        for arm in radius * side * np.array([[1.2, 1.2], [1.2, -1.2]]):
            lines.append(Line(np.array([place - arm, place + arm]), TRUTH))
    colours = [DOUBTFUL if flag else JOINT for flag in flags]
    return Marks(lines, places, limbs, colours, radius, max(0.002, radius / 3))


def with_marks(picture: Image.Image, window: Window, marks: Marks) -> Image.Image:
    """`picture` shows the `window`."""
    canvas = ImageOps.scale(picture, OVERSAMPLING, Image.Resampling.BILINEAR)
    centre, halves, side = np.array(window[:2]), np.array(window[2:]), max(canvas.size)
    draw, width = ImageDraw.Draw(canvas, "RGBA"), max(2, round(marks.width * side))

    def on_canvas(points: Floats) -> list[list[float]]:
        return list((((points - centre) / halves + 1) / 2 * canvas.size).tolist())

    for colour in {line.colour[:7] for line in marks.lines if line.style == "shaded"}:
        # In one coat, so that it is no thicker where ellipses overlap.
        shade = ImageDraw.Draw(mask := Image.new("L", canvas.size))
        for line in marks.lines:
            if line.style == "shaded" and line.colour.startswith(colour):
                shade.polygon(on_canvas(line.points), SHADE)
        canvas.paste(ImageColor.getrgb(colour), mask=mask)
    for limb in marks.limbs:
        draw.line(on_canvas(marks.places[list(limb)]), LIMB, width)
    for line in marks.lines:
        points = on_canvas(line.points)
        if line.style == "solid":
            draw.line(points, line.colour, width)
        for at in range(0, len(points) - 2, 3) if line.style == "dotted" else ():
            draw.line(points[at : at + 3], line.colour, width)
    for place, colour in zip(on_canvas(marks.places), marks.colours, strict=True):
        draw.circle(place, marks.radius * side, colour, "white", max(1, width // 2))
    return canvas.reduce(OVERSAMPLING)


def map_panel(
    title: str, values: Floats, size: tuple[int, int], ends: Range | None = None
) -> Image.Image:
    colours, low, high = coloured(values, ends)
    words = f"{title}: {low:.4g} (dark) to {high:.4g} (yellow)"
    return captioned(colours.resize(size), {words: "white"})


def coloured(values: Floats, ends: Range | None = None) -> tuple[Image.Image, float, float]:
    """A map's picture, and the values of its darkest and its brightest colour. NaN is grey."""
    low, high = ends or usual_range(values)
    grey = (255 * np.nan_to_num((values - low) / (high - low or 1)).clip(0, 1)).astype(np.uint8)
    picture = ImageOps.colorize(Image.fromarray(grey), "#2a1458", "#fde725", "#21918c")
    picture.paste((UNKNOWN,) * 3, mask=Image.fromarray(np.isnan(values)))
    return picture, low, high


def usual_range(values: Floats) -> Range:
    low, high = np.nanquantile(values, [0.01, 0.99]).tolist()
    return low, high


def sheet(panels: Sequence[Image.Image], columns: int) -> Image.Image:
    """Panels of one size, row by row."""
    width, height = panels[0].size
    whole = Image.new("RGB", (columns * width, -(-len(panels) // columns) * height))
    for at, panel in enumerate(panels):
        whole.paste(panel, (at % columns * width, at // columns * height))
    return whole


def captioned(picture: Image.Image, texts: Mapping[str, str]) -> Image.Image:
    """With each text below it in its colour, on as many lines as they need."""
    measure, starts = ImageDraw.Draw(picture).textlength, []
    left, top = float(INDENT), picture.height
    for text in texts:
        length = measure(text, font_size=FONT_SIZE)
        if left > INDENT and left + length > picture.width:
            left, top = INDENT, top + LINE_HEIGHT
        starts.append((left, top + 4))
        left += length + 2 * INDENT
    framed = ImageOps.expand(picture, (0, 0, 0, top + LINE_HEIGHT - picture.height), "black")
    for start, (text, colour) in zip(starts, texts.items(), strict=True):
        ImageDraw.Draw(framed).text(start, text, colour, font_size=FONT_SIZE)
    return framed
