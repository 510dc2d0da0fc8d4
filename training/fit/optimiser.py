"""Muon for weights that have an axis of members. torch's own takes single matrices only."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.95
# The Newton-Schulz polynomial of Jordan et al., and the factor that matches AdamW's step size.
LINEAR, CUBIC, QUINTIC = 3.4445, -4.775, 2.0315
ITERATIONS = 4
STEP_SIZE = 0.2
WORTH_BFLOAT16 = 64


class MemberMuon:
    def __init__(self, weights: Iterable[Tensor], weight_decay: float) -> None:
        self._momenta = [(weight, torch.zeros_like(weight)) for weight in weights]
        self._weight_decay = weight_decay

    def state_dict(self) -> list[Tensor]:
        return [momentum for _, momentum in self._momenta]

    def load_state_dict(self, state: list[Tensor]) -> None:
        for momentum, saved in zip(self.state_dict(), state, strict=True):
            momentum.copy_(saved)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for weight, momentum in self._momenta:
            if weight.grad is not None:
                momentum.lerp_(weight.grad, 1 - MOMENTUM)
                update = orthogonalised(weight.grad.lerp(momentum, MOMENTUM))
                size = rate * STEP_SIZE * max(weight.shape[1:]) ** 0.5
                weight.mul_(1 - rate * self._weight_decay).add_(update, alpha=-size)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Each of [members, rows, columns] with its singular values brought near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if tall else matrices
    wide = wide / (wide.norm(dim=(1, 2), keepdim=True) + 1e-7)
    if min(wide.shape[1:]) >= WORTH_BFLOAT16 and _has_bfloat16(wide.device):
        wide = wide.bfloat16()
    for _ in range(ITERATIONS):
        square = wide @ wide.mT
        polynomial = torch.baddbmm(square, square, square, beta=CUBIC, alpha=QUINTIC)
        wide = torch.baddbmm(wide, polynomial, wide, beta=LINEAR)
    return wide.mT if tall else wide


def half_precision(device: torch.device) -> torch.dtype | None:
    return torch.bfloat16 if _has_bfloat16(device) else None


@functools.cache
def _has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is many times slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    allowed = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return allowed and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
