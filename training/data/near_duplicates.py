"""Finds images that are all but the same, such as a video's frames, to keep them together."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from demur.arrays import Indices, Singles
from demur.io.files import natural_order

THUMBNAIL_SIDE = 10
# Two thumbnails with this correlation show one scene, if the grey that they vary by is this much.
ALIKE, LEAST_CONTRAST = 0.88, 1.0
FEWEST_GROUPS, RUNS_OF_A_VIDEO = 5, 40
VALUES_AT_ONCE = 20_000_000


def near_duplicates(thumbnails: np.ndarray, paths: Sequence[Path], files: Indices) -> Indices:
    """A number for each row's group. Rows with the same number in `files` are one image."""
    _, first, file_of = np.unique(files, return_index=True, return_inverse=True)
    looks = _normalised(thumbnails[first])
    groups = _linked(looks)
    count, sizes = len(first), np.bincount(groups)
    in_order = np.array(sorted(range(count), key=lambda at: natural_order(paths[int(first[at])])))
    for group in np.flatnonzero(sizes > count / FEWEST_GROUPS):
        members = in_order[groups[in_order] == group]
        if not _is_a_video(looks[members]):
            # One camera's independent pictures are all alike, and so will the next ones be.
            groups[members] = groups.max() + 1 + np.arange(len(members))
        elif len(sizes) < FEWEST_GROUPS or len(members) > count / 2:
            # Too little would be left without it, so it is held out in runs of frames.
            runs = np.arange(len(members)) * RUNS_OF_A_VIDEO // count
            groups[members] = groups.max() + 1 + runs
    return np.asarray(groups[file_of])


def _normalised(thumbnails: np.ndarray) -> Singles:
    """What sets each image apart from the usual one, whatever its brightness and contrast."""
    looks = thumbnails.astype(np.float32)
    looks -= looks.mean(axis=(1, 2), keepdims=True)
    looks = (looks - looks.mean(axis=0)).reshape(len(looks), -1)
    least = LEAST_CONTRAST * np.sqrt(looks.shape[1], dtype=np.float32)
    return np.asarray(looks / np.linalg.norm(looks, axis=1, keepdims=True).clip(least))


def _linked(looks: Singles) -> Indices:
    count = len(looks)
    groups: np.ndarray = np.arange(count)
    step = max(1, VALUES_AT_ONCE // count)
    for start in range(0, count, step):
        one, other = np.nonzero(looks[start : start + step] @ looks[start:].T > ALIKE)
        ends = groups[start + one], groups[start + other]
        links = sparse.coo_array((np.ones(len(one), bool), ends), shape=(count, count))
        groups = connected_components(links, directed=False)[1][groups]
    return np.unique(groups, return_inverse=True)[1]


def _is_a_video(looks: Singles) -> bool:
    """In the order of their names, neighbours are far more alike than others."""
    shuffled = np.random.default_rng(0).permutation(looks)
    near, usual = (np.linalg.norm(np.diff(each, axis=0), axis=1) for each in (looks, shuffled))
    return len(looks) > 1 and bool(np.median(near) < 0.7 * np.median(usual))
