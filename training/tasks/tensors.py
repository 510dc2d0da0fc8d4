"""What the tasks that are built around a body share."""

import math

import torch
from torch import Tensor, nn

from demur.arrays import Floats, Indices
from demur.errors import DemurError
from demur.inputs.base import Input
from demur.inputs.named import NamedInput
from demur.models.bodies import MOST_FEATURES, Body, is_numbers
from demur.models.tensors import BodyTrunk, LargerNovelty, TensorTrunk
from demur.models.trunks import NeckSize, Trunk
from demur.training.fit.novelty import fit_number_novelty
from demur.training.options import FitOptions
from demur.training.tasks.base import SAMPLE_ROWS, Architecture, Task

# A map's features are many, so a few rows describe them.
DENSE_SAMPLE = 32


class TensorTask(Task):
    def build_around(
        self,
        body: Body,
        rows: Indices,
        options: FitOptions,
        width: int,
        depth: int,
        kind: type[BodyTrunk] = TensorTrunk,
        frame: Floats | tuple[float, float] = (0, 1),
    ) -> Architecture:
        """A frozen body's predictions have this origin and unit, as `ModuleTask.frame` says."""
        layout, neck = self.layout, neck_size(options, width, depth)
        count = DENSE_SAMPLE if body.dense else min(SAMPLE_ROWS, 4 * self.rows_at_once)
        with torch.no_grad():
            arguments = body.arguments(self.examples(rows[:1]))
            parts = [body.eval()(self.examples(part)) for part in self.parts(rows[:count])]
        sample = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        self._numbers = [argument.numel() * is_numbers(argument) for argument in arguments]
        scales = torch.tensor([target.scale for target in self.targets])
        units = torch.stack([scales * 0 + torch.tensor(frame[0]), scales * torch.tensor(frame[1])])
        trunk = kind(body, sample, layout.shape, units.float(), all(self._numbers))
        if kind is TensorTrunk and not trunk.dense and layout.count > MOST_FEATURES:
            raise DemurError(
                "for a map of targets, the module must give [batch, features, height, width]"
            )
        trunk.add_neck(sample, neck)
        in_head = trunk.width * layout.count * (1 if layout.shape else len(self.targets))
        in_head = max(neck.width, in_head) * neck.members * neck.samples
        in_trunk = 16 * sum(argument.numel() for argument in arguments)
        return Architecture(trunk, neck.members, trunk.width, 4 * max(in_head, in_trunk))

    def novelty(self, trunk: Trunk, fitted: Tensor, unseen: Tensor, seed: int) -> nn.Module:
        if trunk.small:
            return fit_number_novelty(fitted.numpy(), seed)
        of_features, count = super().novelty(trunk, fitted, unseen, seed), sum(self._numbers)
        if not count:
            return of_features
        return LargerNovelty(
            of_features, fit_number_novelty(fitted[:, :count].numpy(), seed), count
        )

    def served_input(self) -> Input:
        if not isinstance(self.input, NamedInput):
            return self.input
        # One argument may hold all the parts after the first.
        counts = self._numbers + self._numbers[-1:] * len(self.input.parts)
        pairs = zip(self.input.parts, counts, strict=False)
        scored = tuple(p.name for p, count in pairs if count for _ in range(math.prod(p.shape)))
        return self.input.model_copy(update={"scored": scored})


def neck_size(options: FitOptions, width: int, depth: int = 2) -> NeckSize:
    members, masks = options.members or 1, options.masks or 1
    return NeckSize(members, options.width or width, options.dropout_rate, masks, depth)
