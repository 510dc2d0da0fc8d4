"""Knows the labels and videos that demur does not read, so that it can say what to do."""

import os
import re
from pathlib import Path

from demur.errors import DemurError
from demur.io.coco import is_coco
from demur.io.files import table_files

SNIFFED_BYTES, SNIFFED_FILES = 1 << 18, 3
VIDEOS = ".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm"
_BY_SUFFIX = {
    ".xml": "XML, as Pascal VOC and CVAT write it",
    ".mat": "a MATLAB file, as MPII and LSP have",
    ".h5": "an HDF5 file, as DeepLabCut writes it",
    ".slp": "a SLEAP file",
    ".pts": "a file of landmarks",
}
# Each pattern must be found near the start of the file.
_BY_CONTENT = {
    "LabelMe": (rb'"shapes"\s*:\s*\[', rb'"(shape_type|imagePath)"\s*:'),
    "Label Studio": (rb'"(keypointlabels|rectanglelabels)"+\s*:', rb'"original_width"'),
    "VGG Image Annotator": (rb"shape_attributes", rb"region_attributes"),
    "Supervisely": (rb'"geometryType"\s*:', rb'"classTitle"\s*:'),
    "Datumaro": (rb'"categories"\s*:\s*\{', rb'"items"\s*:', rb'"label_id"\s*:'),
    "OpenPose": (rb'"people"\s*:', rb'"pose_keypoints(_2d)?"\s*:'),
    "MPII": (rb'"(joints_vis|joint_self)"\s*:', rb'"(center|objpos)"\s*:'),
    "DeepLabCut": (rb"(\A\W*scorer,|\nscorer:)", rb"\n(multianimal)?bodyparts[,:]"),
    "a model's results": (rb"\A\s*\[", rb'"image_id"\s*:', rb'"keypoints"\s*:\s*\['),
}
_SNIFFED = ".json", ".ndjson", ".csv", ".yaml", ".yml"


def refuse_other_labels(data: object, may_be_a_table: bool = False) -> None:
    """Of a file, or of a folder that has one for each image.

    Some tools' CSV and JSON can be read as a table too, if that is what the user asks for.
    """
    if not isinstance(data, str | os.PathLike):
        return
    files = [path := Path(data)]
    if path.suffix.lower() in VIDEOS and not path.is_dir():
        raise DemurError(f"{path} is a video; save its frames as images, and use those")
    if path.is_dir():
        inside = table_files(path)
        inside = sorted(path.rglob("[!.]*")) if inside == [path] else inside
        files = [file for file in inside if file.suffix.lower() in (*_BY_SUFFIX, *_SNIFFED)]
    for file in filter(Path.is_file, files[:SNIFFED_FILES]):
        if found := _BY_SUFFIX.get(file.suffix.lower()) or (not may_be_a_table and _tool_of(file)):
            raise DemurError(
                f"{file} is {found}, which demur does not read; export joints as COCO keypoints, "
                "and a table as CSV"
            )


def _tool_of(path: Path) -> str | None:
    if path.suffix.lower() not in _SNIFFED or not os.access(path, os.R_OK):
        return None
    with path.open("rb") as file:
        start = file.read(SNIFFED_BYTES)
    for name, patterns in _BY_CONTENT.items():
        if all(re.search(pattern, start) for pattern in patterns) and not is_coco(path):
            return f"in the format of {name}"
    return None
