"""A model's stack of blocks, and the parts of a block."""

from torch import nn

from hf_quzo.modeling.structure import body_of, without_peft
from hf_quzo.quant.linear import QuantLinear


def find_blocks(model: nn.Module) -> nn.ModuleList | None:
    """The one stack of a causal or a masked transformers model, or None for any other model."""
    config = getattr(without_peft(model), "config", None)
    if config is None or config.is_encoder_decoder:
        return None
    depth = getattr(config.get_text_config(), "num_hidden_layers", None)
    stacks = [part for part in body_of(model).modules() if isinstance(part, nn.ModuleList) and len(part) == depth]
    return max(stacks, key=lambda stack: sum(1 for _ in stack.modules()), default=None)


def is_causal(blocks: nn.ModuleList) -> bool:
    return any(getattr(module, "is_causal", False) is True for module in blocks[0].modules())


def residual_writers(blocks: nn.ModuleList, width: int) -> set[nn.Module]:
    """The last layer of each attention and MLP, whose output is added to the residual stream."""
    writers: set[nn.Module] = set()
    for part in (part for block in blocks for part in block.children()):
        fitting = [layer for layer in part.modules() if isinstance(layer, QuantLinear) and layer.out_features == width]
        writers.update(fitting[-1:])
    return writers | {wrapper for wrapper in blocks.modules() if wrapper._modules.get("base_layer") in writers}
