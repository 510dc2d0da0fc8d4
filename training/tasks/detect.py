"""Tells which kind of labelled data it has been given, and opens it."""

import math
import os
from typing import Any

from demur.errors import DemurError, listed
from demur.inputs.columns import NumberColumn
from demur.inputs.image import IMAGE, ImageInput
from demur.inputs.table import TableInput
from demur.inputs.tensors import TensorInput
from demur.io.coco import is_coco, read_people
from demur.io.tables.cells import fold
from demur.io.tables.options import ReadOptions
from demur.manifest import Manifest
from demur.models.tensors import SMALL_INPUT
from demur.outputs.joints import Joints
from demur.outputs.layouts import Numbers
from demur.outputs.maps import Map
from demur.training.data import column_types
from demur.training.data.labelled import column_roles, read_for_model, read_for_training
from demur.training.data.loader import LoadedTable, Say, unbiased
from demur.training.options import ColumnOptions, FitOptions
from demur.training.tasks.base import Task
from demur.training.tasks.images import DepthTask, ImageRegressionTask, ImageTask, names_maps
from demur.training.tasks.keypoints import KeypointTask
from demur.training.tasks.lifting import LiftingTask
from demur.training.tasks.module import ArrayTask, DatasetTask, UserModule, is_dataset
from demur.training.tasks.table import TableTask


def open_for_training(
    data: Any,
    module: UserModule | None,
    asked: ColumnOptions,
    options: FitOptions,
    reading: ReadOptions,
    say: Say,
) -> Task:
    opened: Task
    if is_dataset(data):
        asked.refuse("a dataset", "ignore", "categorical", "numeric", "date")
        names = asked.target.split(",") if isinstance(asked.target, str) else asked.target
        opened = dataset = DatasetTask([data, *asked.more], module, names, None)
        is_small = math.prod(dataset.input.shape) <= SMALL_INPUT
        if module is None and is_small and isinstance(dataset.layout, Numbers):
            opened = ArrayTask(dataset, [])
    elif module is not None:
        raise DemurError("with your own module, give a torch Dataset or a pair (inputs, targets)")
    elif _is_poses(data) or is_coco(data):
        asked.refuse("joints", "target", "ignore", "categorical", "numeric", "date")
        if options.transform not in ("auto", "none"):
            raise DemurError("--transform does not apply to joints")
        if _is_poses(data):
            if asked.more:
                raise DemurError("--corrections does not apply to 3D poses")
            opened = LiftingTask(data, None, say)
        else:
            more = [read_people(path).as_corrections() for path in asked.more]
            opened = KeypointTask(read_people(data, reading.images).joined(more), options, say)
    else:
        # demur wrote the corrections, so how DATA is read does not apply to them.
        loaded = LoadedTable(data, reading, say)
        added = [
            LoadedTable(path, ReadOptions(missing=reading.missing), say).as_corrections()
            for path in asked.more
        ]
        opened = _image_table(loaded, added, asked, options) or TableTask(
            read_for_training(loaded, added, asked)
        )
    if not isinstance(opened, ImageTask):
        options.refuse_image_options(has_trunk=module is not None)
    return opened


def open_for_model(data: Any, manifest: Manifest, reading: ReadOptions, say: Say) -> Task:
    model_input, layout = manifest.input, manifest.layout
    if isinstance(model_input, TableInput):
        loaded = LoadedTable(data, reading, say).without_corrections()
        table = read_for_model(loaded, model_input.columns, manifest.targets)
        return TableTask(table, manifest.targets)
    if isinstance(layout, Joints) and layout.in_pixels:
        if not is_coco(data):
            raise DemurError("this model's labels come in a COCO keypoints file")
        people = read_people(data, reading.images)
        keep = unbiased(people.from_review, people.label, say)
        return KeypointTask(people.take(keep.nonzero()[0]), manifest, say)
    if isinstance(model_input, ImageInput):
        tables = [LoadedTable(data, reading, say).without_corrections()]
        if isinstance(layout, Map):
            return DepthTask(tables, manifest.targets[0].name, manifest)
        return ImageRegressionTask(tables, [target.column for target in manifest.targets], manifest)
    lifts = model_input.name == "joints"
    if lifts and isinstance(layout, Joints) and _is_poses(data):
        return LiftingTask(data, manifest, say)
    if not is_dataset(data):
        kind = "an .npz file of poses" if lifts else "a torch Dataset, from Python"
        raise DemurError(f"this model's labels come in {kind}")
    dataset = DatasetTask([data], None, (), manifest)
    if isinstance(model_input, TensorInput) and model_input.table:
        return ArrayTask(dataset, model_input.table.columns, manifest.targets)
    return dataset


def _is_poses(data: object) -> bool:
    return isinstance(data, str | os.PathLike) and os.fspath(data).lower().endswith(".npz")


def _image_table(
    loaded: LoadedTable, more: list[LoadedTable], asked: ColumnOptions, options: FitOptions
) -> Task | None:
    frame, markers = loaded.batch.frame, loaded.options.markers
    column = next((name for name in frame.columns if fold(name) == IMAGE), None)
    if column is None or not names_maps(frame[column]):
        return None
    targets, ignored, _, _, split_by = column_roles(loaded, asked, never_target=column)
    if column in ignored:
        return None
    if unused := [n for n in frame.columns if n not in (column, *targets, *ignored, *split_by)]:
        loaded.say(f"Left out {listed(unused)}: an image model's one input is the image.")
    if not asked.target:
        loaded.say(f"Predicting the last column, {listed(targets)}; --target names another.")
    if len(targets) == 1 and names_maps(frame[targets[0]]):
        return DepthTask([loaded, *more], targets[0], options)
    drafts = [column_types.draft_column(frame[name], "number", markers) for name in targets]
    return ImageRegressionTask(
        [loaded, *more], [d for d in drafts if isinstance(d, NumberColumn)], options
    )
