"""Fits a network to any task: its batches, its validation, and what is measured afterwards."""

import itertools
import math
import pkgutil
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from demur.arrays import Codes, Floats, Indices
from demur.methods import method_named
from demur.models import heads
from demur.models.evidence import FLOOR_DOF
from demur.models.layers import without_masks
from demur.models.losses import student_nll, whiten
from demur.models.network import Network
from demur.models.novelty import FeatureNovelty
from demur.models.trunks import Features, Inputs, each
from demur.outputs.distribution import LADDER_LEVELS
from demur.runtime.threads import ahead
from demur.text.progress import Advance
from demur.training.calibration.conformal import LEAST_DOF_PILED
from demur.training.data import splitting
from demur.training.fit import devices, distributed
from demur.training.fit.checkpoints import Checkpoint
from demur.training.fit.loop import Batch, Fit, Progress, Schedule
from demur.training.fit.optimiser import half_precision
from demur.training.options import FitOptions
from demur.training.tasks.base import Task

FEWEST_FOLDS, LARGEST_FOLD, VALIDATION_FOLDS = 8, 2_500, 4
VALIDATION_BATCHES, SAMPLED_TARGETS = 8, 20_000
# The tails overfit long before the loss shows it.
LOPSIDED_SLACK = 0.15
# In standard deviations. Caps what one wrong label adds to a measure of error.
LARGEST_ERROR = 10.0


class Validation(NamedTuple):
    """Tensors are [members, rows x sites, groups, ...], but for `pooled`."""

    residuals: Tensor
    parameters: heads.Parameters
    noise: Tensor | None
    counted: Tensor
    """Which entries have a label that the member did not fit."""
    pooled: Tensor


class Driver:
    """Validation rows pick the stopping step, and show the errors that the fitted rows hide."""

    def __init__(
        self, task: Task, roles: Codes, groups: Indices, options: FitOptions, share: float = 1
    ) -> None:
        """`task` has been prepared, and `groups` keeps rows together in the members' folds.

        The fit takes this `share` of its usual steps.
        """
        self._task, self._options = task, options
        rng = np.random.default_rng(options.seed)
        self.rows = rng.permutation(np.flatnonzero(roles == splitting.FIT))
        self._recipe = task.recipe(len(self.rows), options)
        self.architecture = built = task.build(self.rows, options)
        self.network = self._assemble()
        self.device, self.why_not_cuda = devices.choose_for(
            built.trunk, lambda: task.batch(self.rows[:2])[0], options.device
        )
        self._every = task.layout.stride
        self.fitted_by = np.tile(roles == splitting.FIT, (1, 1))
        if self._recipe.cross_validated:
            count = max(FEWEST_FOLDS, built.members, len(self.rows) // LARGEST_FOLD)
            fold = splitting.folds(groups[self.rows], count, rng)
            self.fitted_by = self.fitted_by.repeat(built.members, axis=0)
            self.fitted_by[:, self.rows] = fold != np.arange(built.members)[:, None]
            self.validation_rows = self.rows[fold < built.members][
                : VALIDATION_FOLDS * LARGEST_FOLD
            ]
            self._checks, self._slack = 25, 0.5 / math.sqrt(len(self.validation_rows))
            self._slack *= LOPSIDED_SLACK if task.targets[0].lopsided else 1
        else:
            tune = rng.permutation(np.flatnonzero(roles == splitting.TUNE))
            self.validation_rows = tune[: VALIDATION_BATCHES * task.rows_at_once]
            self._checks, self._slack = 10, 0.02
        self._validation = [
            self._on_device(*task.batch(rows), ~self.fitted_by[:, rows])
            for rows in task.parts(self.validation_rows)
        ]
        self.batch_size, self.schedule = self._schedule(share)
        self.precision = half_precision(self.device) if built.trunk.takes_half_precision else None

    def fit(
        self, advance: Advance = lambda done: None, checkpoint: Checkpoint | None = None
    ) -> Progress:
        self.network.trunk.half_precision = self.precision
        devices.move(self.network, self.device)
        return Fit(self.network, self.schedule).run(self._batches, self._error, advance, checkpoint)

    @torch.no_grad()
    def measure(self) -> Network:
        """Gives the fitted network its evidence and its novelty score, and returns it."""
        network, task, pooled = self.network, self._task, []
        rows, validation = self.rows[: self._recipe.measured_rows], self.validate(network)

        rng = np.random.default_rng(self._options.seed)

        def precisions() -> Iterator[tuple[Tensor, Tensor]]:
            """An instance's joints or pixels count as one row in all."""
            for part in task.parts(rows):
                batch = self._on_device(*task.familiar(part, rng), self.fitted_by[:, part])
                features, _, mask = self._features(network, batch)
                pooled.append(features.pooled.cpu())
                if network.evidence is not None:
                    noise = cast(Tensor, network.head.spreads(network.read(features)).aleatoric)
                    variance = heads.mean_variance(noise + network.evidence.floor)
                    share = features.values.shape[2:-1].numel() * len(rows) / len(self.rows)
                    yield features.values.flatten(1, -2), mask.any(-1) / (variance * share)

        with without_masks(network):
            if network.evidence is None or validation.noise is None:
                list(precisions())
            else:
                errors = validation.residuals.abs().clamp(max=LARGEST_ERROR)
                network.evidence.learn_from_left_out(errors, validation.noise, validation.counted)
                network.evidence.floor *= network.trunk.takes_noise_floor
                network.evidence.measure(precisions())
        unseen, seed = validation.pooled.cpu(), self._options.seed
        network.novelty = task.novelty(network.trunk, torch.cat(pooled), unseen, seed)
        if network.evidence is not None and network.trunk.has_fitted_backbone:
            leverage = cast(FeatureNovelty, network.novelty).leverage
            network.evidence.leverage = leverage * len(rows) / len(self.rows)
        network.trunk.half_precision = None
        devices.move(network, devices.CPU)
        task.complete(network, self.rows)
        return network

    @torch.no_grad()
    def validate(self, network: Network) -> Validation:
        with without_masks(network):
            features, targets, masks = zip(
                *(self._features(network, batch) for batch in self._validation), strict=True
            )
            parts = list(map(network.read, features))
        parameters = {name: torch.cat([part[name] for part in parts], 1) for name in parts[0]}
        residuals = torch.cat(targets, 1) - parameters["gamma"]
        return Validation(
            residuals,
            parameters,
            network.head.spreads(parameters).aleatoric,
            torch.cat(masks, 1).expand_as(residuals),
            torch.cat([part.pooled for part in features]),
        )

    def _error(self, network: Network) -> float:
        residuals, parameters, noise, counted, _ = self.validate(network)
        errors, count = residuals.abs().clamp(max=LARGEST_ERROR), counted.sum().clamp(min=1)
        if self._task.targets[0].lopsided:
            # The median alone, which may be 0 for every row, says little about the fit.
            clamped = residuals.clamp(-LARGEST_ERROR, LARGEST_ERROR)
            return float(network.head.loss(parameters, clamped, counted).sum() / count)
        if noise is None or not network.trunk.fixed_predictions:
            return float((errors * counted).sum() / count)
        # Only the likelihood can tell the steps apart. Its exponential is positive, as errors are.
        width = noise.diagonal(0, -2, -1).sqrt()[..., None, None]
        white = whiten(errors[..., None], width, counted[..., None])
        return float((student_nll(white, torch.full_like(errors, FLOOR_DOF)).sum() / count).exp())

    def _assemble(self) -> Network:
        options, (trunk, members, width, _) = self._options, self.architecture
        piled = torch.tensor([target.piled for target in self._task.targets])
        groups, dims = (1, len(piled)) if options.multivariate else (len(piled), 1)
        method, shape = method_named(options.method), heads.Shape(members, width, groups, dims)
        if self._task.targets[0].lopsided:
            head = pkgutil.resolve_name(str(method.quantile_head))(shape, LADDER_LEVELS)
            head.start_at(
                torch.from_numpy(self._task.batch(self.rows[:SAMPLED_TARGETS])[1]).float()
            )
        else:
            head = pkgutil.resolve_name(method.head)(shape, **method.head_options(options))
            head.limit_tails(LEAST_DOF_PILED * piled)
        return Network(trunk, head, method.measures_evidence)

    def _schedule(self, share: float) -> tuple[int, Schedule]:
        options, recipe, rows = self._options, self._recipe, len(self.rows)
        batch = min(rows, options.batch_size or recipe.batch * distributed.world_size())
        steps = math.ceil(recipe.steps * recipe.batch / batch)
        steps *= recipe.longest if options.minutes else 1
        if options.epochs:
            steps = math.ceil(options.epochs * rows / batch)
        rates = recipe.rate, options.learning_rate or recipe.pretrained_rate
        return batch, Schedule(
            math.ceil(share * steps), options.seconds, *rates, self._checks, self._slack
        )

    def _batches(self, first: int) -> Iterator[Batch]:
        """A step's rows and augmentation follow from its number, so a resumed fit carries on."""
        seed, size = self._options.seed, self.batch_size
        per_epoch = len(self.rows) // size

        def plan() -> Iterator[tuple[int, Indices]]:
            for epoch in itertools.count(first // per_epoch):
                order = np.random.default_rng([seed, epoch]).permutation(self.rows)
                steps = enumerate(order[: per_epoch * size].reshape(-1, size), epoch * per_epoch)
                yield from (
                    (step, distributed.shard(rows)) for step, rows in steps if step >= first
                )

        def load(planned: tuple[int, Indices]) -> Batch:
            step, rows = planned
            rng = np.random.default_rng([seed, step, distributed.rank(), 1])
            augmented = self._task.augmented(rows, rng, step // per_epoch)
            return self._on_device(*augmented, self.fitted_by[:, rows])

        # On a CPU the fit has the cores already.
        waits = self._recipe.prefetch and self.device.type == "cuda"
        return ahead(load, plan()) if waits else map(load, plan())

    def _on_device(self, inputs: Inputs, targets: Floats, counted: np.ndarray) -> Batch:
        """`counted` is [members or 1, rows]."""
        known = ~np.isnan(targets)
        mask = counted.reshape(*counted.shape, *[1] * (targets.ndim - 1)) & known
        arrays = np.where(known, targets, 0).astype(np.float32), mask
        targets_on, mask_on = (torch.from_numpy(array).to(self.device) for array in arrays)
        inputs = each(inputs, lambda tensor: tensor.to(self.device))
        return Batch(inputs, targets_on, mask_on, self._every)

    def _features(self, network: Network, batch: Batch) -> tuple[Features, Tensor, Tensor]:
        """Features, grouped targets and grouped mask, at the sites that are scored."""
        features, targets, mask = network.trunk(batch.inputs), batch.targets[None], batch.mask
        if self._every > 1:
            some = slice(None, None, self._every)
            features, targets, mask = features.at(some), targets[:, :, some], mask[:, :, some]
        return features, network.grouped(targets), network.grouped(mask)
