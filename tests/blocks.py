import gguf
import torch

from hf_quzo.quant.layouts.blocks import BLOCK_GRIDS, Blocks
from hf_quzo.quant.randomness import Stream

HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "Q3_K": (108,)}
HALVES |= {"Q2_K": (80, 82), "MXFP4": ()}


def random_blocks(name, shape=(37, 512)):
    """Any bytes at all, but for scales of a sane size and either sign."""
    codes = Blocks.empty(BLOCK_GRIDS[name], shape, None, "cpu")
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1]
    blocks = codes.data.copy_(Stream(name).bits(codes.data.shape, torch.uint8)).view(-1, size)
    for start in HALVES.get(name, (0,)):
        blocks[:, start : start + 2] = (Stream(start).normal((len(blocks), 1)) / 1000).half().view(torch.uint8)
    if name == "MXFP4":
        blocks[:, 0] = 116 + blocks[:, 0] % 4
    return codes
