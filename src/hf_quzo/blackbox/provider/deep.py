"""A frozen language model that is steered from the input's last token on, by a prompt added inside its blocks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.blackbox.provider.branches import Branch, run_branches
from hf_quzo.blackbox.provider.prompted import PromptedModel, Tokens, choice_loss
from hf_quzo.modeling.blocks import find_blocks
from hf_quzo.modeling.log_probs import hidden_and_head

TASK_DISTANCE = 3.0  # from z0 to a task's vector, along that task's axis


@dataclass(frozen=True)
class TaskBatch:
    """Rows of one task, with their right candidates, for the axis of z that is to stand for it."""

    axis: int
    rows: list[tuple[Tokens, int]]
    same_candidates: bool


class DeepPromptedModel(PromptedModel):
    """All but the last token of an input is read without the prompt, and so once for any number of vectors."""

    def __init__(self, language_model: Any, generator: Any) -> None:
        super().__init__(language_model, generator)
        blocks = list(find_blocks(language_model) or ())
        self._blocks = blocks[generator.first_block : generator.first_block + generator.tokens]
        first = torch.zeros(1, dtype=torch.long)
        with torch.no_grad():
            self._head = hidden_and_head(language_model, {"input_ids": first[None]}, first, first)[1]

    def work(self, row: Tokens, vectors: int) -> int:
        return len(row.context) - 1 + vectors * sum(1 + len(stem) for stem in row.stems)

    def scores(self, z: Tensor, rows: Sequence[Tokens]) -> list[Tensor]:
        return self.scores_under([z], rows)[0]

    def scores_under(self, vectors: Sequence[Tensor], rows: Sequence[Tokens]) -> list[list[Tensor]]:
        found = iter(self._paired_scores([z for z in vectors for _ in rows], list(rows) * len(vectors)))
        return [[next(found) for _ in rows] for _ in vectors]

    def forward(self, rows: Sequence[TaskBatch]) -> dict[str, Tensor]:  # type: ignore[override]
        """The mean of the batches' losses, each under its own task's vector."""
        axes = TASK_DISTANCE * torch.eye(len(self.generator.z0))
        vectors = [axes[batch.axis] for batch in rows for _ in batch.rows]
        found = iter(self._paired_scores(vectors, [tokens for batch in rows for tokens, _ in batch.rows]))
        losses = []
        for batch in rows:
            scores = [next(found) for _ in batch.rows]
            if batch.same_candidates:
                # Users calibrate, so an axis gains nothing by raising a label for all rows alike.
                means = torch.stack(scores).mean(0)
                scores = [row - means for row in scores]
            losses.append(choice_loss(scores, [gold for _, gold in batch.rows]))
        return {"loss": torch.stack(losses).mean()}

    def continuation(self, z: Tensor, context: list[int], length: int, pad_id: int) -> list[int]:
        prompt = self._prompts([z], [context])

        def at_last_token(block: int, hidden: Tensor) -> Tensor:
            return nn.functional.pad(prompt[:, block, None], (0, 0, hidden.shape[1] - 1, 0))

        with self._adding(at_last_token):
            return self._continued(self._embed(context), length, pad_id)

    def _paired_scores(self, vectors: Sequence[Tensor], rows: Sequence[Tokens]) -> list[Tensor]:
        """Each row's scores under the vector beside it."""
        branches: list[Branch] = []
        row_of_branch: list[int] = []
        places: list[int] = []  # among the branches' tokens, of the one that predicts each candidate's token
        length = 0
        for index, row in enumerate(rows):
            starts = {}
            for stem in row.stems:
                branches.append(Branch(tuple(row.context[:-1]), (row.context[-1], *stem)))
                row_of_branch.append(index)
                starts[stem] = length
                length += 1 + len(stem)
            for candidate in row.candidates:
                start = starts[tuple(candidate[:-1])]
                places.extend(range(start, start + len(candidate)))
        prompts = self._prompts(vectors, [row.context for row in rows])[row_of_branch].unbind(1)

        def steered(owners: Tensor) -> contextlib.AbstractContextManager[None]:
            return self._adding(lambda block, _: prompts[block][owners])

        hidden = run_branches(self.language_model, branches, steered)
        return self._mean_log_probs(hidden, self._head, torch.tensor(places), rows)

    def _prompts(self, vectors: Sequence[Tensor], contexts: Sequence[list[int]]) -> Tensor:
        means = {context: self._embed(context).float().mean(0) for context in set(map(tuple, contexts))}
        inputs = torch.stack([means[tuple(context)] for context in contexts])
        return self.generator(inputs, torch.stack(list(vectors)).to(inputs.device))

    @contextlib.contextmanager
    def _adding(self, offset: Callable[[int, Tensor], Tensor]) -> Iterator[None]:
        """Adds `offset(number among the steered blocks, hidden states)` to the input of each of those blocks."""

        def add(number: int, _block: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            hidden, *others = arguments
            return hidden + offset(number, hidden).to(hidden), *others

        with contextlib.ExitStack() as stack:
            for number, block in enumerate(self._blocks):
                stack.enter_context(block.register_forward_pre_hook(partial(add, number)))
            yield
