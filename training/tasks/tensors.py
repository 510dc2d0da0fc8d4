"""What the tasks whose input is a plain tensor share."""

import torch
from torch import Tensor, nn

from demur.arrays import Indices
from demur.errors import DemurError
from demur.models.tensors import MOST_FEATURES, Body, TensorTrunk
from demur.models.trunks import NeckSize, Trunk
from demur.training.fit.novelty import fit_number_novelty
from demur.training.options import FitOptions
from demur.training.tasks.base import SAMPLE_ROWS, Architecture, Task


class TensorTask(Task):
    def build_around(
        self, body: Body, rows: Indices, options: FitOptions, width: int, depth: int
    ) -> Architecture:
        layout, neck = self.layout, neck_size(options, width, depth)
        sample = self.batch(rows[: min(SAMPLE_ROWS, 4 * self.rows_at_once)])[0]
        unit = torch.tensor([target.scale for target in self.targets], dtype=torch.float32)
        trunk = TensorTrunk(body, sample, neck, layout.shape, unit)
        if not trunk.dense and layout.count > MOST_FEATURES:
            raise DemurError(
                "for a map of targets, the module must give [batch, features, height, width]"
            )
        in_head = max(neck.width, trunk.width * layout.count) * neck.members * neck.samples
        in_trunk = 16 * sample[0].numel()
        return Architecture(trunk, neck.members, trunk.width, 4 * max(in_head, in_trunk))

    def novelty(self, trunk: Trunk, fitted: Tensor, unseen: Tensor, seed: int) -> nn.Module:
        if trunk.small:
            return fit_number_novelty(fitted.numpy(), seed)
        return super().novelty(trunk, fitted, unseen, seed)


def neck_size(options: FitOptions, width: int, depth: int = 2) -> NeckSize:
    members, masks = options.members or 1, options.masks or 1
    return NeckSize(members, options.width or width, options.dropout_rate, masks, depth)
