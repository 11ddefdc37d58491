"""A frozen language model that is steered from the input's last token on, by a prompt added inside its blocks."""

import contextlib
from collections.abc import Iterator, Sequence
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
class Lesson:
    """Rows of one task, with their right candidates, for the axis of z that is to stand for it."""

    axis: int
    rows: list[tuple[Tokens, int]]
    same_candidates: bool


class DeepPromptedModel(PromptedModel):
    """All but the last token of an input is read without the prompt, and so once for any number of vectors."""

    def __init__(self, language_model: Any, generator: Any) -> None:
        super().__init__(language_model, generator)
        self._blocks = list(find_blocks(language_model) or ())[generator.first_block :][: generator.tokens]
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

    def forward(self, rows: Sequence[Lesson]) -> dict[str, Tensor]:  # type: ignore[override]
        """The mean of the lessons' losses, each under its own task's vector."""
        axes = TASK_DISTANCE * torch.eye(len(self.generator.z0))
        vectors = [axes[lesson.axis] for lesson in rows for _ in lesson.rows]
        found = iter(self._paired_scores(vectors, [tokens for lesson in rows for tokens, _ in lesson.rows]))
        losses = []
        for lesson in rows:
            scores = [next(found) for _ in lesson.rows]
            # Users calibrate, so an axis gains nothing by raising a label for all rows alike.
            level = torch.stack(scores).mean(0) if lesson.same_candidates else 0
            losses.append(choice_loss([row - level for row in scores], [gold for _, gold in lesson.rows]))
        return {"loss": torch.stack(losses).mean()}

    def continuation(self, z: Tensor, context: list[int], length: int, pad_id: int) -> list[int]:
        prompt = self._prompts([z], [context])

        def at_last_token(block: int, hidden: Tensor) -> Tensor:
            return nn.functional.pad(prompt[:, block, None], (0, 0, hidden.shape[1] - 1, 0))

        with self._adding(at_last_token):
            return self._continued(self._embed(context), length, pad_id)

    def _paired_scores(self, vectors: Sequence[Tensor], rows: Sequence[Tokens]) -> list[Tensor]:
        """Each row's scores under the vector beside it."""
        branches, row_of_branch, places, length = list[Branch](), list[int](), list[int](), 0
        for index, row in enumerate(rows):
            starts = {}
            for stem in row.stems:
                branches.append(Branch(tuple(row.context[:-1]), (row.context[-1], *stem)))
                row_of_branch.append(index)
                starts[stem], length = length, length + 1 + len(stem)
            places += [starts[tuple(tokens[:-1])] + depth for tokens in row.candidates for depth in range(len(tokens))]
        prompts = self._prompts(vectors, [row.context for row in rows])[row_of_branch].unbind(1)
        hidden = run_branches(
            self.language_model, branches, lambda owners: self._adding(lambda block, _: prompts[block][owners])
        )
        return self._mean_log_probs(hidden, self._head, torch.tensor(places), rows)

    def _prompts(self, vectors: Sequence[Tensor], contexts: Sequence[list[int]]) -> Tensor:
        means = {context: self._embed(context).float().mean(0) for context in set(map(tuple, contexts))}
        inputs = torch.stack([means[tuple(context)] for context in contexts])
        return self.generator(inputs, torch.stack(list(vectors)).to(inputs.device))

    @contextlib.contextmanager
    def _adding(self, offset: Any) -> Iterator[None]:
        """Adds `offset(number among the steered blocks, hidden states)` to the input of each of those blocks."""

        def add(number: int, _block: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            hidden, *others = arguments
            return hidden + offset(number, hidden).to(hidden), *others

        with contextlib.ExitStack() as stack:
            for number, block in enumerate(self._blocks):
                stack.enter_context(block.register_forward_pre_hook(partial(add, number)))
            yield
