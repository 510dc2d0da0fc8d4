"""Loads the timm model that --backbone names."""

import copy
import logging
from pathlib import Path
from typing import Any, cast

import torch

from demur.errors import DemurError, one_line, quoted
from demur.runtime.environment import require_extra

DEFAULT_BACKBONE = "convnext_atto.d2_in1k"
# It tells kinds of scene apart as well as a copy of the default does, in a sixth of the time.
NOVELTY_BACKBONE = "mobilenetv3_small_100.lamb_in1k"
# Of the default. These hold general filters, and their gradients are half the work of a step.
FIXED_LAYERS = "stem", "stages_0", "conv_dw"


def fitted_and_frozen(name: str, size: tuple[int, ...], pretrained: bool) -> tuple[Any, Any]:
    """The stages to fit, and any that stay as they are for the novelty score."""
    stages = timm_stages(name, size, pretrained).to(memory_format=torch.channels_last)
    if not pretrained:
        return stages, None
    if name != DEFAULT_BACKBONE:
        return stages, copy.deepcopy(stages)
    for layer, weight in stages.named_parameters():
        weight.requires_grad_(not any(part in layer for part in FIXED_LAYERS))
    return stages, timm_stages(NOVELTY_BACKBONE, size, pretrained)


def takes_size(backbone: str, size: tuple[int, ...]) -> bool:
    if backbone == DEFAULT_BACKBONE:
        return True
    with torch.random.fork_rng([]), torch.no_grad():
        stages = timm_stages(backbone, size, False).eval()
        try:
            stages(torch.zeros(1, 3, *size))
        except (RuntimeError, AssertionError):
            return False
    # A transformer silently drops the pixels that do not fill a patch.
    return not any(side % stages.feature_info.reduction(0) for side in size)


def timm_stages(name: str, size: tuple[int, ...], pretrained: bool) -> Any:
    require_extra("vision")
    import timm

    # It warns that the classifier's weights go unused.
    logging.getLogger("timm").setLevel(logging.ERROR)
    if Path(name).is_dir():
        name = f"local-dir:{name}"
    elif ":" not in name and not timm.is_model(name):
        raise DemurError(f"--backbone: timm has no model {quoted(name)}; see timm.list_models()")
    try:
        # A transformer is built for one size. A folder's settings show only once it is built.
        if ":" in name:
            fixed = cast(Any, timm.create_model(name)).pretrained_cfg.get("fixed_input_size")
        else:
            fixed = timm.get_pretrained_cfg_value(name, "fixed_input_size")
        sized: dict[str, Any] = {"img_size": size} if fixed else {}
        return timm.create_model(name, pretrained=pretrained, features_only=True, **sized)
    except Exception as error:
        raise DemurError(
            f"--backbone: cannot load {quoted(name)} ({one_line(error, 200)}); "
            "without a network, name a folder that holds the model, or use --no-pretrained"
        ) from error
