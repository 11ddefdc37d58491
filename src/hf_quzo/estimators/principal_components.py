"""The input directions in which a dense update accumulates on a coarse grid.

Rounding noise grows with the size of a change in the weights. Along the principal components of a layer's inputs, a
change does the most for its size. They are found on fixed random tokens, so they are the same in every process.
"""

import contextlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.estimators.targets import PendingTarget, Target
from hf_quzo.modeling.structure import body_of, without_peft
from hf_quzo.quant.randomness import Stream
from hf_quzo.quant.solves import for_solving

BATCH_SHAPE = (4, 16)


@torch.no_grad()
def set_principal_subspaces(model: nn.Module, targets: list[Target]) -> None:
    """For those targets that have a pending factor. In a model that does not read tokens, theirs stay random."""
    inner: Any = without_peft(model)
    pending = [target for target in targets if isinstance(target, PendingTarget)]
    if not pending or getattr(inner, "main_input_name", None) != "input_ids":
        return
    embedding = inner.get_input_embeddings().weight
    ids = Stream("tokens").uniform(BATCH_SHAPE).mul(len(embedding)).long().to(embedding.device)
    inputs = {"input_ids": ids}
    if inner.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    with contextlib.ExitStack() as stack:
        for target in pending:
            stack.enter_context(target.module.register_forward_pre_hook(partial(_set_subspace, target)))
        body_of(model)(**inputs)


def _set_subspace(target: PendingTarget, _layer: nn.Module, arguments: tuple[Tensor]) -> None:
    x = nn.functional.normalize(arguments[0].flatten(0, -2).float(), dim=1)
    rank = target.shape[1]
    if len(x) >= rank and x.isfinite().all():
        components = torch.linalg.svd(for_solving(x), full_matrices=False).Vh[:rank]
        target.set_subspace(components.contiguous().to(x))
