"""Classification by label words of any length.

The words' tokens form a tree. A label's probability is the product, over the forks on its path, of a softmax among
the fork's branches. So training reads one sequence a row however many classes there are, and words that differ in
their first token come down to one softmax at one position.
"""

import heapq
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_quzo.errors import QuZOError
from hf_quzo.modeling.log_probs import logits_at
from hf_quzo.modeling.rows import row_sums
from hf_quzo.tasks.cells import listed
from hf_quzo.tasks.classification import Classification
from hf_quzo.tasks.metrics import Prediction
from hf_quzo.tasks.scorers.encoding import Encoder
from hf_quzo.tasks.scorers.scorer import Batch, Encoded, RowScorer, on_device, scored_tokens
from hf_quzo.tasks.task import Example
from hf_quzo.tasks.template import Prompt, parse

Path = tuple[int, ...]

_NO_BRANCH = -1


class LabelWordScorer(RowScorer):
    def __init__(self, task: Classification, encoder: Encoder) -> None:
        self.encoder = encoder
        fixed, fields = parse(task.template)
        prompt = Prompt(fixed, ("text",) * len(fields))
        # The ending tells "card" from "card lost".
        ending = encoder.ending(newline=True)
        words = [(*encoder.answer(prompt, word), *ending) for word in task.label_words]
        if same := [text for text, tokens in zip(task.label_words, words, strict=True) if words.count(tokens) > 1]:
            raise QuZOError(f"This model's tokenizer cannot tell {listed(same)} apart. Give other --label_words.")
        children: defaultdict[Path, set[int]] = defaultdict(set)
        for word in words:
            for depth, token in enumerate(word):
                children[word[:depth]].add(token)
        self._children = {path: sorted(tokens) for path, tokens in children.items()}
        self._fork_depths = [[d for d in range(len(word)) if len(children[word[:d]]) > 1] for word in words]
        self._paths = [word[: depths[-1] + 1] for word, depths in zip(words, self._fork_depths, strict=True)]
        self._labels = {path: index for index, path in enumerate(self._paths)}
        # Each label whole, with its ending only where another label goes on.
        self.label_tokens = [
            max(path, word[: -len(ending)], key=len) for path, word in zip(self._paths, words, strict=True)
        ]
        self._longest = max(map(len, self._paths))

    def encode(self, example: Example, *, training: bool = False) -> Encoded:
        return Encoded(example, self.encoder.context(example.prompt, self._longest))

    def collate(self, rows: list[Encoded]) -> Batch:
        sequences = []
        forks = []
        for row in rows:
            assert row.example.gold is not None
            path = self._paths[row.example.gold]
            depths = self._fork_depths[row.example.gold]
            sequences += self.encoder.sequences(row.context, list(path), depths)
            forks += [path[:depth] for depth in depths]
        weights = torch.full((len(forks),), 1 / len(rows))
        return {**self._pack(sequences), "branches": self._branches(forks), "weights": weights}

    def row_losses(self, model: Any, batch: Batch) -> Tensor:
        taken = (batch["branches"] == batch["targets"][:, None]).long().argmax(1, keepdim=True)
        log_probs = self._branch_log_probs(model, batch).gather(1, taken)[:, 0] * batch["weights"]
        return -row_sums(log_probs, batch["rows"], len(batch["input_ids"]))

    def log_probs(self, model: Any, rows: list[Encoded]) -> Tensor:
        """Of every label, as (rows, labels). It takes one pass for each fork."""
        totals = torch.zeros(len(rows), len(self._paths))
        for fork, tokens in self._children.items():
            if len(tokens) == 1:
                continue
            sequences = [self.encoder.sequences(row.context, [*fork, tokens[0]], [len(fork)])[0] for row in rows]
            batch = on_device({**self._pack(sequences), "branches": self._branches([fork] * len(rows))}, model)
            found = self._branch_log_probs(model, batch).cpu()
            for label, path in enumerate(self._paths):
                if path[: len(fork)] == fork:
                    totals[:, label] += found[:, tokens.index(path[len(fork)])]
        return totals

    def _predict_batch(self, model: Any, rows: list[Encoded]) -> list[Prediction]:
        """Best-first search. It finds the likeliest label exactly, and visits only the forks that could hold it."""
        frontiers = [[(0.0, self._next_fork(()))] for _ in rows]  # heaps of (-log probability, path)
        while waiting := [i for i, frontier in enumerate(frontiers) if frontier[0][1] not in self._labels]:
            costs, forks = zip(*(heapq.heappop(frontiers[i]) for i in waiting), strict=True)
            sequences = [
                self.encoder.sequences(rows[i].context, [*fork, self._children[fork][0]], [len(fork)])[0]
                for i, fork in zip(waiting, forks, strict=True)
            ]
            batch = on_device({**self._pack(sequences), "branches": self._branches(list(forks))}, model)
            found = self._branch_log_probs(model, batch).tolist()
            for i, cost, fork, log_probs in zip(waiting, costs, forks, found, strict=True):
                for token, log_prob in zip(self._children[fork], log_probs, strict=False):
                    heapq.heappush(frontiers[i], (cost - log_prob, self._next_fork((*fork, token))))
        return [Prediction(self._labels[frontier[0][1]], math.exp(-frontier[0][0])) for frontier in frontiers]

    def _next_fork(self, path: Path) -> Path:
        while path not in self._labels and len(self._children[path]) == 1:
            path += (self._children[path][0],)
        return path

    def _branches(self, forks: list[Path]) -> Tensor:
        return pad_sequence([torch.tensor(self._children[fork]) for fork in forks], True, _NO_BRANCH)

    def _branch_log_probs(self, model: Any, batch: Batch) -> Tensor:
        branches = batch["branches"]
        logits = logits_at(model, *scored_tokens(batch), branches.clamp(min=0))
        return logits.masked_fill(branches == _NO_BRANCH, -math.inf).log_softmax(1)
