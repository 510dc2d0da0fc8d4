"""A second device for torch, where there is no GPU.

Its tensors say that they are on "meta", and compute on the CPU. As with CUDA, they may not meet a
tensor of the CPU, other than a scalar or an index, nor become a NumPy array.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
aten = torch.ops.aten
MAY_MIX = aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_


class Elsewhere(torch.Tensor):
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        tensor.held = values
        return tensor

    # These build or read tensors past the dispatcher.
    def new_tensor(self, values):
        return Elsewhere(self.held.new_tensor(values))

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), keywords=None):
        return _run(operator, arguments, keywords or {})


class OtherDevice(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        return _run(operator, arguments, keywords or {})


def _run(operator, arguments, keywords):
    tensors = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, torch.Tensor)]
    away = [isinstance(tensor, Elsewhere) for tensor in tensors if tensor.ndim or tensor.is_meta]
    if not any(away) and keywords.get("device") != DEVICE:
        return operator(*arguments, **keywords)
    if any(away) and not all(away) and operator.overloadpacket not in MAY_MIX:
        raise RuntimeError(f"{operator} was given tensors of two devices")
    goes_away = keywords.get("device") in (None, DEVICE)
    on_cpu = keywords | ({"device": torch.device("cpu")} if "device" in keywords else {})
    plain, on_cpu = tree_map_only(Elsewhere, lambda tensor: tensor.held, (arguments, on_cpu))
    result = operator(*plain, **on_cpu)
    result = tree_map_only(torch.Tensor, Elsewhere, result) if goes_away else result
    if operator.is_view or not operator._schema.is_mutable:
        return result
    return return_and_correct_aliasing(operator, arguments, keywords, result)
