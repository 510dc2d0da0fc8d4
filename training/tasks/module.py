"""A user's own module in any task: fitted as its trunk, or wrapped with its predictions kept."""

import contextlib
import copy
import inspect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from demur.arrays import Floats, Indices
from demur.errors import DemurError, one_line
from demur.inputs.named import Part
from demur.inputs.tensors import TensorInput
from demur.manifest import Target
from demur.models.bodies import HEATMAPS, Body, Extracted, FrozenBody, Signature
from demur.models.tensors import BodyTrunk, GivenTrunk, HeatmapTrunk, TensorTrunk
from demur.models.trunks import Inputs, each
from demur.models.vision import Pixels
from demur.outputs.joints import Joints
from demur.outputs.maps import Map
from demur.outputs.units import Units
from demur.training.options import FitOptions
from demur.training.tasks import dataset_targets, module_outputs
from demur.training.tasks.base import SAMPLE_ROWS, Architecture, Recipe
from demur.training.tasks.given_errors import mean_errors, worse_than_a_constant
from demur.training.tasks.index_bounds import index_bounds
from demur.training.tasks.tensors import TensorTask

# What a wrapped module gives for each row is kept, up to this, so that it runs only once.
MOST_KEPT_BYTES = 2 << 30
HEATMAP_MEMBERS = 4


class WrongInput(DemurError):
    """The module does not take what it was given."""


@dataclass(frozen=True)
class UserModule:
    module: nn.Module
    trained: bool

    def __post_init__(self) -> None:
        if not isinstance(self.module, nn.Module):
            kind = type(self.module).__name__
            raise DemurError(f"the module must be a torch.nn.Module, not {kind}")
        if isinstance(self.module, torch.jit.ScriptModule):
            raise DemurError("a TorchScript module cannot be exported; give the torch.nn.Module")

    @property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.module.forward).parameters.values())

    @property
    def takes_two(self) -> bool:
        needed = (p for p in self.parameters if p.kind == p.POSITIONAL_OR_KEYWORD)
        return sum(p.default is p.empty for p in needed) == 2

    def copy(self) -> nn.Module:
        """In its own precision. The caller's own is left as it was."""
        # Weight normalisation leaves computed tensors on a layer, which deepcopy refuses.
        fields = (value for layer in self.module.modules() for value in vars(layer).values())
        computed = {id(v): v.detach().cpu().clone() for v in fields if isinstance(v, Tensor)}
        return copy.deepcopy(self.module, computed).cpu().eval()


class ModuleTask(TensorTask):
    """Its constructor calls `connect` once the rows can be read."""

    user: UserModule | None
    body: Body
    _kept: dict[str, Tensor] | None = None
    _warning = ""

    @property
    def wraps(self) -> bool:
        return self.user is not None and self.user.trained

    @property
    def _trunk_kind(self) -> type[BodyTrunk]:
        if module_outputs.PARAMETERS.keys() & set(self.body.signature.roles):
            return GivenTrunk
        has_heatmaps = isinstance(self.body, FrozenBody) and self.body.reader is not None
        return HeatmapTrunk if has_heatmaps else TensorTrunk

    def connect(self, signature: Signature, pixels: Pixels | None, options: FitOptions) -> None:
        if self.user is None:
            self.body = Body(None, signature, pixels)
            return
        body = Body(self.user.copy().float(), signature, pixels, isinstance(self.layout, Map))
        example = self.examples(np.arange(min(len(self), 8)))
        with self.blaming_the_module(body.arguments(example)), torch.no_grad():
            output = body.call(body.arguments(example))
        roles = module_outputs.roles_of(output, options.output, self.wraps)
        body.signature, self.body = signature._replace(roles=roles), body
        with self.blaming_the_module(body.arguments(example)):
            module_outputs.check_rows_apart(body, example)
        if not self.wraps:
            return
        joints = self.layout.count * isinstance(self.layout, Joints)
        with self.blaming_the_module(body.arguments(example)), torch.no_grad():
            for name, part in body.outputs(body.arguments(example)).items():
                if name in HEATMAPS and (part.ndim, part.shape[1]) != (4, joints):
                    raise DemurError(
                        f"heatmaps are [joints, height, width], and the module gives "
                        f"{list(part.shape[1:])} for "
                        + (f"{joints} joints" if joints else "a target without layout='joints'")
                    )
            self.body = FrozenBody(body, example, joints)

    def sample_inputs(self) -> list[np.ndarray]:
        """Rows of each input, from all over the data."""
        count = min(len(self), 4 * self.rows_at_once, 256)
        read = self.read(np.linspace(0, len(self) - 1, count).astype(int))[0]
        return list(self.input.encode(read).inputs.values())

    def bounded(self, parts: Sequence[Part], samples: list[np.ndarray]) -> list[Part]:
        """With the values that the module's embeddings take."""

        @torch.no_grad()
        def call(rows: list[np.ndarray]) -> None:
            # Two rows, since a module may squeeze a batch of one away.
            pairs = {str(n): torch.from_numpy(np.stack([r, r])) for n, r in enumerate(rows)}
            self.body.call(self.body.arguments(pairs))

        return [
            part.model_copy(update={"bounds": index_bounds(call, samples, at)})
            if isinstance(part, TensorInput) and self.user
            else part
            for at, part in enumerate(parts)
        ]

    def fit_options(self, given: FitOptions) -> FitOptions:
        if self.wraps:
            module_outputs.check_options(given)
        options = module_outputs.with_method(given, self.body.signature.roles)
        if self._trunk_kind is HeatmapTrunk:
            return replace(options, members=options.members or HEATMAP_MEMBERS)
        return options

    def prepare(self, rows: Indices, groups: Indices, options: FitOptions) -> None:
        if not self.wraps:
            return super().prepare(rows, groups, options)
        found = self._extract(rows[:2])
        if len(self) * sum(part[0].nbytes for part in found.values()) <= MOST_KEPT_BYTES:
            self._kept = {n: p.new_empty(len(self), *p.shape[1:]) for n, p in found.items()}
            self._is_kept = np.zeros(len(self), bool)
        sample = rows[: min(SAMPLE_ROWS, 16 * self.rows_at_once)]
        self.targets = self._error_scales(*self.predictions_and_truth(sample))
        return None

    def predictions_and_truth(self, rows: Indices) -> tuple[Floats, Floats]:
        """A wrapped module's, both relative to each row's window if it has one."""
        predictions, truths = [], []
        for found in map(self._extracted, self.parts(rows)):
            self._check_prediction(found["prediction"])
            module_outputs.check_outputs(found, self.layout.count, len(self.target_names))
            truths.append(found["truth"].numpy())
            predictions.append(found["prediction"].numpy().reshape(truths[-1].shape))
        origin, unit = self.frame()
        return (np.concatenate(predictions) - origin) / unit, np.concatenate(truths)

    def frame(self) -> Floats:
        """[2, targets]: the origin and the unit of the truth, in the terms of the prediction."""
        return np.repeat([[0.0], [1.0]], len(self.target_names), axis=1)

    def build(self, rows: Indices, options: FitOptions) -> Architecture:
        if self.user is None:
            return self.build_around(self.body, rows, options, 64, 3)
        with self.blaming_the_module(self.body.arguments(self.examples(rows[:1]))):
            return self.build_around(
                self.body, rows, options, 32, 2, self._trunk_kind, self.frame()
            )

    def recipe(self, rows: int, options: FitOptions) -> Recipe:
        if self._trunk_kind is HeatmapTrunk:
            # The heatmaps already say most of it, and a longer fit only learns its own rows.
            batch = min(rows, 16 if rows < 1_000 else 32)
            return Recipe(batch, int(np.clip(6 * rows / batch, 150, 2_000)), 4e-3, longest=1)
        batch = min(rows, 128, max(16 if self._kept is None else 64, self.rows_at_once))
        most = 1_000 if self.wraps else 10_000
        return Recipe(batch, int(np.clip(30 * rows / batch, 1_000, most)), 4e-3, 2e-3)

    def batch(self, rows: Indices) -> tuple[Inputs, Floats]:
        if self._kept is None:
            return super().batch(rows)
        found = self._extracted(rows)
        return found, Units(self.targets).standardise(found.pop("truth").numpy())

    def examples(self, rows: Indices) -> Inputs:
        return self.graph_inputs(self.read(rows)[0])

    def augmented(
        self, rows: Indices, rng: np.random.Generator, epoch: int
    ) -> tuple[Inputs, Floats]:
        """A wrapped module's errors must be those that it makes on live rows."""
        return self.batch(rows) if self.wraps else super().augmented(rows, rng, epoch)

    def familiar(self, rows: Indices, rng: np.random.Generator) -> tuple[Inputs, Floats]:
        return self.batch(rows) if self.wraps else super().familiar(rows, rng)

    def summary(self) -> str:
        return super().summary() + self._warning

    @contextlib.contextmanager
    def blaming_the_module(self, arguments: Sequence[Tensor]) -> Iterator[None]:
        try:
            yield
        except DemurError:
            raise
        except (RuntimeError, TypeError, AttributeError, LookupError, ValueError) as error:
            given = " and ".join(
                f"{str(a.dtype).removeprefix('torch.')} {list(a.shape[1:])}" for a in arguments
            )
            why = one_line(error)
            raise WrongInput(f"the module must take a batch of {given}: {why}") from error

    def _extracted(self, rows: Indices) -> Extracted:
        if self._kept is None:
            return self._extract(rows)
        if len(new := rows[~self._is_kept[rows]]):
            for part in self.parts(new):
                for name, values in self._extract(part).items():
                    self._kept[name][part] = values
            self._is_kept[new] = True
        return {name: values[rows] for name, values in self._kept.items()}

    @torch.no_grad()
    def _extract(self, rows: Indices) -> Extracted:
        """With the `truth`, relative to each row's window if it has one."""
        read, truth = self.read(rows)
        plain = [Target(name=name, center=0, scale=1) for name in self.target_names]
        truth = Units(plain).standardise(truth, self.layout.windows(read.windows))
        inputs = each(self.graph_inputs(read), lambda tensor: tensor.to(self.body.device))
        found = {name: part.float().cpu() for name, part in self.body(inputs).items()}
        return found | {"truth": torch.from_numpy(truth)}

    def _check_prediction(self, prediction: Tensor) -> None:
        gives, wanted = list(prediction.shape[1:]), self.layout.answer_shape(len(self.target_names))
        if not dataset_targets.fits(gives, wanted):
            hint = "; if those are heatmaps, give output='heatmaps'" * (len(gives) == 3)
            hint = hint or "; `output` names any parts of it" * (
                math.prod(gives) > math.prod(wanted)
            )
            raise DemurError(
                f"the module gives {gives} for an input, and a target is {list(wanted)}{hint}"
            )

    def _error_scales(self, predicted: Floats, truth: Floats) -> list[Target]:
        """A power of two near the usual error: dividing by it and multiplying back is exact."""
        if not (usual := mean_errors(predicted, truth)).all():
            raise DemurError(
                "the module makes no errors here; give rows that it was not trained on"
            )
        self._warning = worse_than_a_constant(predicted, truth)
        usual = np.full_like(usual, usual.max()) if isinstance(self.layout, Joints) else usual
        if self._trunk_kind is GivenTrunk:
            # Nothing is fitted, so the scales only have to weigh one target against another.
            usual = usual / (2 * usual[0])
        return [
            Target(name=name, center=0, scale=2 ** round(math.log2(2 * error)))
            for name, error in zip(self.target_names, usual, strict=True)
        ]
