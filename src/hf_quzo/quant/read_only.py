"""`ReadOnly`: a tensor that dequantizes when it is read, and refuses to be written."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hf_quzo.errors import QuZOError
from hf_quzo.quant.matrix import Matrix


def _refuse_write(*_: Any) -> NoReturn:
    raise QuZOError(
        "A quantized weight cannot be edited in place. To merge an adapter use hf_quzo.merge_adapter(model); "
        "for an ordinary float model use hf_quzo.export_model(model, folder)."
    )


class ReadOnly:
    """quanto drops writes to its tensors without a word, which loses merged adapters. These raise."""

    codes: Matrix
    dtype: torch.dtype
    _is_hf_initialized = True
    __torch_function__ = torch._C._disabled_torch_function_impl
    data: Any = property(lambda self: self, _refuse_write)

    def rebuilt(self) -> Tensor:
        """Another view of the same codes, which is what `detach` gives."""
        raise NotImplementedError

    def dequantize(self) -> Tensor:
        return self.codes.dequantize().to(self.dtype)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if op is torch.ops.aten.detach.default:
            return args[0].rebuilt()
        if op._schema.is_mutable and isinstance(args[0], ReadOnly):
            _refuse_write()
        args, kwargs = tree_map_only(ReadOnly, ReadOnly.dequantize, (args, kwargs or {}))
        return op(*args, **kwargs)
