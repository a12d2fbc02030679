"""Counting, on a CPU, the calls for which a GPU's host would wait."""

import torch
from torch.overrides import TorchFunctionMode

_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__", "equal", "allclose"}
_SHAPED_BY_VALUES = {"nonzero", "masked_select", "unique", "bincount"}


class HostWaits(TorchFunctionMode):
    """Reads of values, results whose shape depends on values, and blocking copies of lists to a device."""

    def __init__(self):
        super().__init__()
        self.calls = []

    @property
    def count(self):
        return len(self.calls)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        indexes = args[1] if name == "__getitem__" else ()
        indexes = indexes if isinstance(indexes, tuple) else (indexes,)
        is_masked = any(isinstance(index, torch.Tensor) and index.dtype == torch.bool for index in indexes)
        is_copied = name == "new_tensor" or (name in ("tensor", "as_tensor") and kwargs.get("device") is not None)
        if name in _READS | _SHAPED_BY_VALUES or is_masked or is_copied:
            self.calls.append(name)
        return function(*args, **kwargs)
