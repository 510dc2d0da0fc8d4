"""Draws an answer on its picture."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from demur.arrays import Floats

COLOURS = {"aleatoric": "#ff8c1a", "epistemic": "#17e0c8"}
# Of an ellipse, in standard deviations.
RADIUS = 2
# Pillow draws no smooth lines, so they are drawn this much larger.
OVERSAMPLING = 2
LINE_HEIGHT = 26


def with_joints(
    picture: Image.Image,
    places: Floats,
    limbs: Sequence[tuple[int, int]],
    ellipses: Mapping[str, Floats],
) -> Image.Image:
    """All in the picture's pixels. An ellipse is two standard deviations and an angle.

    Outlines only, and dots that are small beside their spacing, keep 68 points readable.
    """
    canvas = ImageOps.scale(picture, OVERSAMPLING, Image.Resampling.BILINEAR)
    draw, places = ImageDraw.Draw(canvas, "RGBA"), places * OVERSAMPLING
    gaps = np.linalg.norm(places[:, None] - places, axis=-1) + np.diag([np.inf] * len(places))
    dot = float(np.clip(np.median(gaps.min(axis=1)) / 7, 3, max(canvas.size) / 150 + 3))
    width, turn = max(2, round(dot / 3)), np.exp(1j * np.linspace(0, 2 * np.pi, 60))
    for limb in limbs:
        draw.line(places[list(limb)].ravel().tolist(), "#ffffffb0", width)
    for part, shapes in ellipses.items():
        for (x, y), (long, short, angle) in zip(places, shapes, strict=True):
            # Beyond the picture an ellipse shows nothing, and a huge one would be slow to draw.
            a, b = np.minimum(RADIUS * OVERSAMPLING * np.array([long, short]), 2 * max(canvas.size))
            outline = (a * turn.real + 1j * b * turn.imag) * np.exp(1j * np.radians(angle))
            points = np.c_[x + outline.real, y + outline.imag]
            draw.line(points.ravel().tolist(), COLOURS[part] + "c0", width)
    for place in places.tolist():
        draw.circle(place, dot, "#2b6cb0", "white", max(1, width // 2))
    key = [(f"{part}, {RADIUS} sd", COLOURS[part]) for part in ellipses]
    return captioned(canvas.reduce(OVERSAMPLING), key)


def with_maps(picture: Image.Image, maps: Mapping[str, Floats]) -> Image.Image:
    """The picture and each map, two to a row."""
    panels = [captioned(picture, [("Image", "white")])]
    for title, values in maps.items():
        colours, low, high = coloured(values)
        words = f"{title}: {low:.4g} (dark) to {high:.4g} (yellow)"
        panels.append(captioned(colours.resize(picture.size), [(words, "white")]))
    width, height = panels[0].size
    sheet = Image.new("RGB", (2 * width, -(-len(panels) // 2) * height))
    for at, panel in enumerate(panels):
        sheet.paste(panel, (at % 2 * width, at // 2 * height))
    return sheet


def coloured(values: Floats) -> tuple[Image.Image, float, float]:
    """A map's picture, and the values of its darkest and its brightest colour."""
    low, high = np.nanquantile(values, [0.01, 0.99]).tolist()
    grey = (255 * np.nan_to_num((values - low) / (high - low or 1)).clip(0, 1)).astype(np.uint8)
    return ImageOps.colorize(Image.fromarray(grey), "#2a1458", "#fde725", "#21918c"), low, high


def captioned(picture: Image.Image, texts: Sequence[tuple[str, str]]) -> Image.Image:
    """With a line below it, of each text in its colour."""
    framed = ImageOps.expand(picture, (0, 0, 0, LINE_HEIGHT), "black")
    draw, left = ImageDraw.Draw(framed), 8.0
    for text, colour in texts:
        draw.text((left, picture.height + 4), text, colour, font_size=15)
        left += draw.textlength(text, font_size=15) + 20
    return framed
