"""The input directions in which a dense update accumulates on a coarse grid.

Rounding noise grows with the size of a change in the weights. Along a layer's strongest inputs, a change does the most
for its size. They are found on fixed random tokens, so they depend on no batch and are the same in every process.
"""

import contextlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.estimators.targets import PendingTarget
from hf_quzo.modeling.structure import body_of, without_peft
from hf_quzo.quant.randomness import Stream
from hf_quzo.quant.solves import for_solving

TOKENS = (4, 16)


@torch.no_grad()
def aim_at_strong_inputs(model: nn.Module, targets: list[PendingTarget]) -> None:
    """Targets of a model that does not read tokens keep their random directions."""
    inner: Any = without_peft(model)
    if not targets or getattr(inner, "main_input_name", None) != "input_ids":
        return
    embedding = inner.get_input_embeddings().weight
    ids = Stream("tokens").uniform(TOKENS).mul(len(embedding)).long().to(embedding.device)
    with contextlib.ExitStack() as stack:
        for target in targets:
            stack.enter_context(target.module.register_forward_pre_hook(partial(_aim, target)))
        body_of(model)(input_ids=ids, **({"decoder_input_ids": ids} if inner.config.is_encoder_decoder else {}))


def _aim(target: PendingTarget, _layer: nn.Module, arguments: tuple[Tensor]) -> None:
    x = nn.functional.normalize(arguments[0].flatten(0, -2).float(), dim=1)
    if len(x) >= target.shape[1] and x.isfinite().all():
        target.set_subspace(
            torch.linalg.svd(for_solving(x), full_matrices=False).Vh[: target.shape[1]].contiguous().to(x)
        )
