"""Fits a network to examples that are read a batch at a time: images, poses or tensors."""

import collections
import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from demur.arrays import Codes, Floats, Indices
from demur.inputs.columns import Rows
from demur.models.layers import without_masks
from demur.models.network import Network
from demur.models.tensors import TensorTrunk
from demur.models.trunks import Features
from demur.outputs.layouts import in_pixels
from demur.outputs.units import Units
from demur.runtime.threads import ahead
from demur.text.summary import input_line
from demur.training.data import splitting
from demur.training.export import export
from demur.training.fit import assembly, distributed
from demur.training.fit.loop import Batch, Fit, Schedule
from demur.training.fit.novelty import fit_feature_novelty, fit_number_novelty
from demur.training.fit.optimiser import half_precision
from demur.training.options import FitOptions
from demur.training.tasks.base import Task, row_hash
from demur.training.tasks.images import DEFAULT_BACKBONE, ImageTask

CHECKS = 10
# The stopping step is picked on this many batches, and the evidence measured on this many rows.
CHECKED_BATCHES, MEASURED_ROWS = 8, 20_000
# With --minutes alone the fit takes all of them, up to this many times its usual length.
LONGEST = 15
# Before a fit this long, the export is tried, so that a layer which ONNX lacks fails at once.
WORTH_A_TRIAL = 1_500
PROBE_ROWS = 3


class ExampleFit:
    """The tune rows pick the stopping step, and show the errors that the fitted rows hide."""

    def __init__(
        self, examples: Task, roles: Codes, options: FitOptions, run: assembly.Run
    ) -> None:
        self._examples, self._options, self._run = examples, options, run
        rng, self._device = np.random.default_rng(options.seed), distributed.device()
        self._fit_rows = rng.permutation(np.flatnonzero(roles == splitting.FIT))
        tune = rng.permutation(np.flatnonzero(roles == splitting.TUNE))
        self._tune = [examples.read(rows) for rows in examples.parts(tune)[:CHECKED_BATCHES]]
        self._targets = examples.describe_targets(self._fit_rows, options)
        self._units = Units(self._targets)
        self._every = examples.sites.stride if examples.sites else 1

    def run(self) -> assembly.Fitted:
        examples, options, rows = self._examples, self._options, len(self._fit_rows)
        built = examples.build(self._fit_rows, self._targets, options)
        piled = [target.piled for target in self._targets]
        network = assembly.assemble(
            built.trunk, Unjudged(), built.members, built.width, piled, options
        )
        probe = examples.read(self._fit_rows[:PROBE_ROWS])[0].values
        batch, schedule = self._schedule()
        if schedule.steps > WORTH_A_TRIAL and self._may_not_export(network):
            export(network, probe)
        if isinstance(examples, ImageTask):
            network.trunk.half_precision = half_precision(self._device)
        precision = " in bfloat16" * (network.trunk.half_precision is not None)
        self._run.say(input_line(examples.input))
        self._run.say(
            f"Fitting {options.method} to {rows:,} rows on {self._device.type}{precision}."
        )

        fit = Fit(network.to(self._device), schedule)
        start = row_hash(*(w.detach().cpu().numpy().tobytes() for w in network.parameters()))
        checkpoint = self._run.checkpoint(examples.row_hashes, examples.labels_hash, start)
        progress = fit.run(
            lambda step: self._batches(batch, step), self._error, self._run.advance, checkpoint
        )
        self._run.say(
            f"Fitted {progress.step * batch / rows:.1f} epochs in {progress.seconds:.0f} s. "
            "Measuring, exporting and calibrating."
        )
        if distributed.rank() == 0:
            with torch.no_grad(), without_masks(network):
                self._measure(network)
        network.trunk.half_precision = None
        described = {
            "members": options.masks or built.members,
            "bytes_per_instance": built.bytes_per_instance,
            "input": examples.input,
            "sites": examples.sites,
            "targets": self._targets,
        }
        return assembly.Fitted(network.cpu(), progress, probe, examples.row_hashes, described)

    def _may_not_export(self, network: Network) -> bool:
        if isinstance(network.trunk, TensorTrunk):
            return network.trunk.body.own is not None
        return self._options.backbone not in (None, DEFAULT_BACKBONE)

    def _schedule(self) -> tuple[int, Schedule]:
        options, rows = self._options, len(self._fit_rows)
        recipe = self._examples.recipe(rows)
        batch = min(rows, options.batch_size or recipe.batch * distributed.world_size())
        steps = math.ceil(recipe.steps * recipe.batch / batch) * (LONGEST if options.minutes else 1)
        if options.epochs:
            steps = math.ceil(options.epochs * rows / batch)
        pretrained_rate = options.learning_rate or recipe.pretrained_rate
        return batch, Schedule(
            steps, options.seconds, recipe.rate, pretrained_rate, checks=CHECKS, slack=0.02
        )

    def _batches(self, size: int, first: int) -> Iterator[Batch]:
        """A step's rows and augmentation follow from its number, so a resumed fit carries on."""
        seed, per_epoch = self._options.seed, len(self._fit_rows) // size

        def plan() -> Iterator[tuple[int, Indices]]:
            for epoch in itertools.count(first // per_epoch):
                order = np.random.default_rng([seed, epoch]).permutation(self._fit_rows)
                steps = enumerate(order[: per_epoch * size].reshape(-1, size), epoch * per_epoch)
                yield from ((step, rows) for step, rows in steps if step >= first)

        def load(planned: tuple[int, Indices]) -> Batch:
            rng = np.random.default_rng([seed, planned[0], distributed.rank(), 1])
            inputs, truth = self._examples.augmented(
                distributed.shard(planned[1]), rng, planned[0] // per_epoch
            )
            return Batch(inputs.to(self._device), *self._standard(truth), self._every)

        # On a CPU the fit has the cores already, and a user's Dataset may not suit threads.
        waits = self._device.type == "cuda" and isinstance(self._examples, ImageTask)
        return ahead(load, plan()) if waits else map(load, plan())

    def _standard(self, truth: Floats, windows: Floats | None = None) -> tuple[Tensor, Tensor]:
        standard = torch.from_numpy(self._units.standardise(truth, windows)).to(self._device)
        return standard.nan_to_num().float(), ~standard.isnan()[None]

    def _seen(self, network: Network, read: tuple[Rows, Floats]) -> tuple[Features, Tensor, Tensor]:
        """Features, targets and mask, at the judged sites."""
        rows, truth = read
        features = network.trunk(torch.from_numpy(rows.values).to(self._device))
        if self._every > 1:
            features, truth = features.at(slice(None, None, self._every)), truth[:, :: self._every]
        return features, *self._standard(
            truth, rows.windows if in_pixels(self._examples.sites) else None
        )

    def _left_out(self, network: Network) -> tuple[Tensor, list[Features], Tensor]:
        """The errors on the tune rows, their features, and which errors count."""
        features, targets, masks = zip(*(self._seen(network, r) for r in self._tune), strict=True)
        location = torch.cat([network.read(own)["gamma"] for own in features], dim=1)
        errors = (location - network.grouped(torch.cat(targets)[None])).abs()
        counted = network.grouped(torch.cat(masks, dim=1)).expand_as(errors)
        return errors.clamp(max=assembly.LARGEST_ERROR), list(features), counted

    def _error(self, network: Network) -> float:
        with without_masks(network):
            errors, features, counted = self._left_out(network)
        if features[0].anchor is not None and features[0].leeway is None:
            # The predictions are fixed, so only the likelihood can tell the steps apart.
            parts = [network.read(own) for own in features]
            return assembly.validation_nll(network, parts, errors, counted)
        return float((errors * counted).sum() / counted.sum().clamp(min=1))

    def _measure(self, network: Network) -> None:
        errors, left_out, counted = self._left_out(network)
        evidence = network.evidence
        pooled: list[Tensor] = []

        rows = self._fit_rows[:MEASURED_ROWS]

        def fitted_rows() -> Iterator[tuple[Features, Tensor]]:
            for read in map(self._examples.read, self._examples.parts(rows)):
                features, _, mask = self._seen(network, read)
                pooled.append(features.pooled.cpu())
                yield features, mask

        if evidence is None:
            collections.deque(fitted_rows(), 0)
        else:
            noise = torch.cat([assembly.noise(network, network.read(own)) for own in left_out], 1)
            evidence.learn_from_left_out(errors, noise, counted)
            batches = (assembly.precisions(network, *batch) for batch in fitted_rows())
            evidence.measure((phi, w * (len(self._fit_rows) / len(rows))) for phi, w in batches)
        ordinary, unseen = torch.cat(pooled), torch.cat([own.pooled for own in left_out]).cpu()
        if isinstance(network.trunk, TensorTrunk) and network.trunk.small:
            network.novelty = fit_number_novelty(ordinary.numpy(), self._options.seed)
        else:
            network.novelty = fit_feature_novelty(ordinary, unseen)


class Unjudged(nn.Module):
    """Stands where novelty will be, which needs the fitted features."""

    def forward(self, pooled: Tensor) -> tuple[Tensor, None]:
        return pooled.mean(1), None
