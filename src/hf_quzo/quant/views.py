"""A quantized layer's `weight`: a tensor that dequantizes when it is read, and refuses to be written."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hf_quzo.errors import QuZOError
from hf_quzo.quant.layouts import Layout


def _refuse_write(*_: Any) -> NoReturn:
    raise QuZOError(
        "A quantized weight cannot be edited in place. To merge an adapter use hf_quzo.merge_adapter(model); "
        "for an ordinary float model use hf_quzo.export_model(model, folder)."
    )


class ReadOnly:
    """quanto drops writes to its tensors without a word, which loses merged adapters. These raise."""

    codes: Layout
    dtype: torch.dtype
    _is_hf_initialized = True
    __torch_function__ = torch._C._disabled_torch_function_impl
    data: Any = property(lambda self: self, _refuse_write)

    def dequantize(self) -> Tensor:
        return self.codes.dequantize().to(self.dtype)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if op is torch.ops.aten.detach.default:
            return read_only_view(args[0].codes, args[0].dtype)
        if op._schema.is_mutable and isinstance(args[0], ReadOnly):
            _refuse_write()
        args, kwargs = tree_map_only(ReadOnly, ReadOnly.dequantize, (args, kwargs or {}))
        return op(*args, **kwargs)


class _View(ReadOnly, Tensor):  # type: ignore[misc]
    pass


def read_only_view(codes: Any, dtype: torch.dtype) -> Tensor:
    """For quanto's layouts, one of its own tensors."""
    if not codes.grid.gguf_type:
        from hf_quzo.quant.quanto_bridge import quanto_view  # slow to import

        return quanto_view(codes)
    view: Any = Tensor._make_wrapper_subclass(_View, codes.shape, dtype=dtype, device=codes.data.device)
    view.codes = codes
    return view
