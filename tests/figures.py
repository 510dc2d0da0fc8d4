"""Rendered data with known answers: stick figures, rooms with boxes, and bodies in 3D."""

import base64
import io
import json

import numpy as np
import polars as pl
from PIL import Image, ImageDraw

JOINTS = [
    "head",
    "left_hip",
    "right_hip",
    "left_hand",
    "right_hand",
    "right_shoulder",
    "left_shoulder",
]
LIMBS = [(1, 6), (1, 7), (6, 5), (7, 4), (6, 3), (7, 2), (2, 3)]
REST = np.array(
    [
        [0, -1, 0],
        [0.3, 0.8, 0],
        [-0.3, 0.8, 0],
        [1, 0, 0],
        [-1, 0, 0],
        [-0.4, -0.4, 0],
        [0.4, -0.4, 0],
    ]
)
COLOURS = ["yellow", "blue", "blue", "red", "red", "lime", "lime"]
# Small enough to fit in seconds, and needing no download.
TINY = {"backbone": "test_resnet", "pretrained": False, "learning_rate": 4e-3, "quiet": True}


def body(rng):
    """[joints, 3], with x to the right, y down and z away."""
    joints = REST + rng.normal(0, [0.13, 0.13, 0.05], REST.shape)
    joints[3:5, 1:] += rng.uniform(-0.6, 0.6, (2, 2))
    return joints


def scene(rng, size=(96, 80), people=1):
    """An image, and each person's joints in pixels, box and joints in 3D."""
    image = Image.fromarray(rng.integers(40, 110, (5, 6, 3), np.uint8)).resize(
        (size[0] * people, size[1])
    )
    draw, found = ImageDraw.Draw(image), []
    for at in range(people):
        scale, solid = rng.uniform(0.24, 0.3) * size[1], body(rng)
        flat = solid[:, :2] * scale + [size[0] * (at + 0.5), size[1] / 2] + rng.uniform(-4, 4, 2)
        for one, other in LIMBS:
            draw.line([*flat[one - 1], *flat[other - 1]], "white", round(scale / 10))
        for place, depth, colour in zip(flat, solid[:, 2], COLOURS, strict=True):
            draw.circle(tuple(place - 0.5), scale * (0.16 - 0.1 * depth), colour)
        low, extent = flat.min(axis=0), np.ptp(flat, axis=0)
        found.append((flat, [*(low - 0.08 * extent), *(1.16 * extent)], solid))
    return image, found


def write_people(folder, name, count, seed, solid=False):
    """Every fifth image has two people, and one joint in ten is not labelled."""
    rng, images, annotations = np.random.default_rng(seed), [], []
    (folder / name).mkdir()
    for at in range(count):
        image, people = scene(rng, people=1 + (at % 5 == 0))
        image.save(folder / name / f"{at}.png")
        sizes = {"width": image.width, "height": image.height}
        images.append({"id": at, "file_name": f"{name}/{at}.png", "video": at // 4} | sizes)
        for flat, box, joints in people:
            points = np.c_[flat, np.full(len(flat), 2)] * (rng.random((len(flat), 1)) > 0.1)
            person = {"id": len(annotations), "image_id": at, "category_id": 1, "bbox": box}
            # In millimetres and with y up, as a motion-capture rig would give them.
            more = {"keypoints_3d": (joints * [500, -500, -500]).tolist()} if solid else {}
            annotations.append(person | {"keypoints": points.ravel().tolist()} | more)
    categories = [{"id": 1, "name": "person", "keypoints": JOINTS, "skeleton": LIMBS}]
    path = folder / f"{name}.json"
    path.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return path


def room(rng):
    """A 64 x 48 image and its depth in millimetres. A red box is nearer the brighter it is."""
    depth = np.linspace(4_000, 2_500, 48)[:, None] * np.ones(64)
    pixels = np.dstack([depth / 40] * 3) + rng.normal(0, 3, (48, 64, 3))
    left, top, distance = rng.integers(4, 36), rng.integers(4, 22), rng.uniform(800, 2_000)
    depth[top : top + 20, left : left + 24] = distance * np.exp(rng.normal(0, 0.1, (20, 24)))
    pixels[top : top + 20, left : left + 24] = 340 - distance / 9, 30, 30
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), depth, (left, distance)


def write_rooms(folder, name, count, seed):
    """Each depth map has a hole, as a sensor leaves."""
    rng, rows = np.random.default_rng(seed), []
    (folder / name).mkdir()
    for at in range(count):
        image, depth, (left, distance) = room(rng)
        depth[:16, :24] *= at % 3 == 0
        image.save(folder / name / f"{at}.png")
        Image.fromarray(depth.astype(np.uint16)).save(folder / name / f"{at}-depth.png")
        rows.append((f"{name}/{at}.png", int(left), distance, f"{name}/{at}-depth.png"))
    pl.DataFrame(rows, ["image", "left", "distance", "depth"], orient="row").write_csv(
        folder / f"{name}.csv"
    )
    return folder / f"{name}.csv"


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def instance(content, box=None):
    return {"image": {"b64": base64.b64encode(content).decode()}} | ({"box": box} if box else {})
