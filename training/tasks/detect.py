"""Tells which kind of labelled data it has been given, and opens it."""

import os
from typing import Any

import polars as pl

from demur.errors import DemurError, listed
from demur.inputs.columns import NumberColumn
from demur.inputs.image import IMAGE, ImageInput
from demur.inputs.named import NamedImageInput
from demur.inputs.onnx import OnnxInput
from demur.inputs.table import TableInput
from demur.inputs.tensors import TensorInput
from demur.io.coco import People, is_coco, read_people
from demur.io.other_labels import refuse_other_labels
from demur.io.tables.cells import fold
from demur.io.tables.options import ReadOptions
from demur.manifest import Manifest
from demur.outputs.joints import Joints
from demur.outputs.layouts import Numbers
from demur.outputs.maps import Map
from demur.training.data import column_types
from demur.training.data.keypoint_files import (
    is_keypoint_file,
    joint_columns,
    people_in_table,
    read_keypoint_file,
    yolo_settings,
)
from demur.training.data.labelled import column_roles, read_for_model, read_for_training
from demur.training.data.loader import LoadedTable, Say, load_with_corrections, unbiased
from demur.training.data.pairs import as_table, is_pair
from demur.training.options import ColumnOptions, FitOptions
from demur.training.tasks.base import Task
from demur.training.tasks.datasets import ArrayTask, DatasetTask
from demur.training.tasks.images import DepthTask, ImageRegressionTask, ImageTask, names_maps
from demur.training.tasks.items import is_dataset
from demur.training.tasks.keypoints import KeypointTask
from demur.training.tasks.lifting import LiftingTask
from demur.training.tasks.module import UserModule
from demur.training.tasks.module_images import (
    ImageAndColumnsTask,
    ModuleColumnsTask,
    ModuleDepthTask,
    ModuleKeypointTask,
    ModuleRegressionTask,
)
from demur.training.tasks.onnx import add_predictions
from demur.training.tasks.table import TableTask

_FOR_A_MODULE = (
    "with your own module, give a torch Dataset, a pair (inputs, targets), "
    "a table with an image column or a COCO keypoints file"
)


def open_for_training(
    data: Any,
    module: UserModule | None,
    asked: ColumnOptions,
    options: FitOptions,
    reading: ReadOptions,
    say: Say,
) -> Task:
    opened: Task | None
    options.refuse_module_options(module is not None, is_dataset(data))
    if is_dataset(data):
        asked.refuse("a dataset", "ignore", "categorical", "numeric", "date")
        names = asked.target.split(",") if isinstance(asked.target, str) else asked.target
        added = [
            more if is_dataset(more) else LoadedTable(more, ReadOptions(), say).as_corrections()
            for more in asked.more
        ]
        dataset = DatasetTask([data, *added], module, names, options)
        layout = dataset.layout
        if options.layout is None and isinstance(layout, Numbers) and layout.arranged:
            say("Read the target as plain numbers; `layout` says if it is joints or a map.")
        return ArrayTask(dataset, []) if dataset.is_table else dataset
    refuse_other_labels(data, may_be_a_table=bool(asked.target))
    if is_keypoint_file(data := yolo_settings(data)):
        people = read_keypoint_file(data, reading.images, training=True)
        return _keypoints(people, module, asked, options, say)
    if _is_poses(data):
        _refuse_for_joints(asked, options)
        if module is not None:
            raise DemurError(_FOR_A_MODULE)
        if asked.more:
            raise DemurError("--corrections does not apply to 3D poses")
        opened = LiftingTask(data, None, say)
    else:
        # Corrections of joints are COCO files, whatever the data is.
        more = [path for path in asked.more if not is_coco(path)]
        loaded, added = load_with_corrections(data, more, reading, say)
        if not asked.target and (in_table := _people_in(loaded)):
            say(f"Predicting {len(in_table.names)} joints; --target names columns instead.")
            return _keypoints(in_table, module, asked, options, say)
        if len(more) < len(asked.more):
            raise DemurError(f"the corrections are of joints, and {loaded.table.label} has none")
        opened = _image_table([loaded, *added], module, asked, options)
        if opened is None and module is not None:
            raise DemurError(_FOR_A_MODULE)
        opened = opened or TableTask(read_for_training(loaded, added, asked))
    if not isinstance(opened, ImageTask):
        options.refuse_image_options(has_module=False)
    return opened


def open_for_model(data: Any, manifest: Manifest, reading: ReadOptions, say: Say) -> Task:
    model_input, layout = manifest.input, manifest.layout
    if isinstance(model_input, TableInput):
        if is_pair(data):
            names = [target.name for target in manifest.targets]
            data = as_table(data, names, model_input.column_names())[0]
        loaded = LoadedTable(data, reading, say).without_corrections()
        if isinstance(model_input, OnnxInput):
            given = model_input.table.given
            add_predictions(loaded, model_input.wrapped, model_input.columns, given)
            model_input = model_input.table
        table = read_for_model(loaded, model_input, manifest.targets)
        return TableTask(table, manifest.targets)
    if isinstance(layout, Joints) and layout.in_pixels:
        people = None
        refuse_other_labels(data)
        if is_keypoint_file(data := yolo_settings(data)):
            people = read_keypoint_file(data, reading.images, training=False)
        elif not (is_dataset(data) or _is_poses(data)):
            people = _people_in(LoadedTable(data, reading, say))
        if people is None:
            raise DemurError(
                "this model's labels come in a COCO keypoints file, a YOLO data.yaml, "
                "or a table of images with x and y columns"
            )
        keep = unbiased(people.from_review, people.label, say)
        return KeypointTask(people.take(keep.nonzero()[0]), manifest, say)
    parts = model_input.parts if isinstance(model_input, NamedImageInput) else [model_input]
    columns = [part.name for part in parts if isinstance(part, TensorInput) and not part.shape]
    is_listed = len(columns) + 1 == len(parts) and any(isinstance(p, ImageInput) for p in parts)
    if is_listed and not is_dataset(data):
        tables = [LoadedTable(data, reading, say).without_corrections()]
        if isinstance(layout, Map):
            return DepthTask(tables, manifest.targets[0].name, manifest)
        targets = [target.column for target in manifest.targets]
        if columns:
            return ImageAndColumnsTask(tables, targets, columns, manifest)
        return ImageRegressionTask(tables, targets, manifest)
    lifts = model_input.name == "joints"
    if lifts and isinstance(layout, Joints) and _is_poses(data):
        return LiftingTask(data, manifest, say)
    if not is_dataset(data):
        if lifts or _is_poses(data):
            kind = "an .npz file of poses" if lifts else "a torch Dataset, or a table of arrays"
            raise DemurError(f"this model's labels come in {kind}")
        data = LoadedTable(data, reading, say).without_corrections()
    dataset = DatasetTask([data], None, (), manifest)
    if isinstance(model_input, TensorInput) and model_input.table:
        return ArrayTask(dataset, model_input.table.columns, manifest.targets)
    return dataset


def _keypoints(
    people: People, module: UserModule | None, asked: ColumnOptions, options: FitOptions, say: Say
) -> Task:
    _refuse_for_joints(asked, options)
    people = people.joined([read_people(path).as_corrections() for path in asked.more])
    if module is None:
        return KeypointTask(people, options, say)
    return ModuleKeypointTask(module, people, options, say, options=options)


def _refuse_for_joints(asked: ColumnOptions, options: FitOptions) -> None:
    asked.refuse("joints", "target", "ignore", "categorical", "numeric", "date")
    if options.transform not in ("auto", "none"):
        raise DemurError("--transform does not apply to joints")


def _people_in(loaded: LoadedTable) -> People | None:
    """Of a table that names image files, and has x and y columns for two joints or more."""
    frame, pairs = loaded.batch.frame, joint_columns(loaded.table.names)
    if len(pairs) < 2:
        return None
    texts = (name for name, kind in frame.schema.items() if kind == pl.String)
    files = next((name for name in texts if names_maps(frame[name])), None)
    return None if files is None else people_in_table(loaded, files)


def _is_poses(data: object) -> bool:
    return isinstance(data, str | os.PathLike) and os.fspath(data).lower().endswith(".npz")


def _image_table(
    tables: list[LoadedTable], module: UserModule | None, asked: ColumnOptions, options: FitOptions
) -> Task | None:
    loaded = tables[0]
    frame, markers = loaded.batch.frame, loaded.options.markers
    column = next((name for name in frame.columns if fold(name) == IMAGE), None)
    if column is None or not names_maps(frame[column]):
        return None
    targets, ignored, _, _, split_by = column_roles(loaded, asked, never_target=column)
    if column in ignored:
        return None
    asked.refuse("images")
    is_depth = len(targets) == 1 and names_maps(frame[targets[0]])
    unused = [n for n in frame.columns if n not in (column, *targets, *ignored, *split_by)]
    beside: list[str] = []
    if module is not None and module.takes_two and not is_depth:
        drafts = [column_types.draft_column(frame[name], None, markers) for name in unused]
        beside = [draft.name for draft in drafts if draft.kind == "number"]
        if not beside:
            raise DemurError(f"the module takes two inputs, and {loaded.table.label} has only one")
        loaded.say(f"The module's second input is {listed(beside, 50)}, in that order.")
    if unused := [name for name in unused if name.strip() not in beside]:
        why = "they are not numbers" if beside else "an image model's one input is the image"
        loaded.say(f"Left out {listed(unused)}: {why}.")
    if not asked.target:
        loaded.say(f"Predicting the last column, {listed(targets)}; --target names another.")
    if is_depth and module is not None:
        return ModuleDepthTask(module, tables, targets[0], options, options=options)
    if is_depth:
        return DepthTask(tables, targets[0], options)
    drafts = [column_types.draft_column(frame[name], "number", markers) for name in targets]
    numbers = [draft for draft in drafts if isinstance(draft, NumberColumn)]
    if module is None:
        return ImageRegressionTask(tables, numbers, options)
    if beside:
        return ModuleColumnsTask(module, tables, numbers, beside, options, options=options)
    return ModuleRegressionTask(module, tables, numbers, options, options=options)
