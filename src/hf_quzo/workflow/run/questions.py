"""Has the untuned model write questions on the user's documents and answer them, to be learnt as chats."""

import gc
import random
from dataclasses import replace
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import Example, Generation, UnusableRow, questions
from hf_quzo.tasks.conversations import Conversation, said_by
from hf_quzo.tasks.files.documents import Passage
from hf_quzo.tasks.generation import chat_example
from hf_quzo.tasks.questions import Pair
from hf_quzo.tasks.scorers import scorer_for
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.files.data import TRAINING_DATA
from hf_quzo.workflow.files.output import RunFolder
from hf_quzo.workflow.run.job import Job

_STATEMENTS_AT_A_TIME = 16  # fixed, since a batch's padding can change a reply, and a resumed run must agree
_QUESTION_TOKENS = 80
_ANSWER_TOKENS = 64


def write_questions(job: Job, folder: RunFolder, console: Console) -> None:
    """Adds the chats to the job, if it has documents. What is written is kept in the record of the unfinished run."""
    if not job.data.asks_questions:
        return
    statements = [(passage, text) for passage in job.data.passages for text in questions.statements_of(passage)]
    reachable = max(job.most_rows_read // 2, _STATEMENTS_AT_A_TIME)  # a statement gives about two chats
    if len(statements) > reachable:
        console.say(
            f"Note      the run is long enough for questions on {reachable:,} of {len(statements):,} statements"
        )
        statements = random.Random(job.usual_config.seed).sample(statements, reachable)
    written = list(folder.record.get("questions", []))  # by statement
    if len(written) < len(statements):
        writer = _Writer(job)
        with console.bar("Writing questions", len(statements), "statement", len(written)) as bar:
            for start in range(len(written), len(statements), _STATEMENTS_AT_A_TIME):
                written += writer.pairs_for(statements[start : start + _STATEMENTS_AT_A_TIME])
                folder.remember(questions=written)
                bar.update(len(written) - start)
        del writer
        gc.collect()
    pairs = questions.unambiguous((question, answer) for found in written for question, answer in found)
    if len(pairs) < 2 and not job.data.held_out:
        raise QuZOError(
            f"The model wrote only {len(pairs)} questions whose answers the documents support. Use a larger model, "
            "add chats to --data, or give --task text to learn the text alone."
        )
    covered = sum(map(bool, written))
    console.say(f"Questions {len(pairs):,} with a supported answer, on {covered:,} of {len(statements):,} statements")
    held_out = _held_out(written, pairs) if job.data.held_out_from == TRAINING_DATA and len(pairs) > 1 else set()
    taught = [pair for pair in pairs if pair not in held_out]
    job.add_questions(list(map(_as_chat, taught)), list(map(_as_chat, sorted(held_out))))


def _held_out(written: list[list[Pair]], pairs: list[Pair]) -> set[Pair]:
    usable = set(pairs)
    by_statement = [[(question, answer) for question, answer in own if (question, answer) in usable] for own in written]
    return questions.to_score_on(by_statement)


def _as_chat(pair: Pair) -> Example:
    question, answer = pair
    return chat_example(said_by("user", question).followed_by(said_by("assistant", answer)))


class _Writer:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._model = job.load(calibrated=False)

    def pairs_for(self, statements: list[tuple[Passage, str]]) -> list[list[Pair]]:
        """For each statement, its questions with their answers."""
        lists = self._replies([questions.asking(passage, text) for passage, text in statements], _QUESTION_TOKENS)
        passages = [passage for passage, _ in statements]
        asked = list(map(questions.questions_in, lists, passages))
        prompts = [
            questions.answering(passage, question)
            for passage, own in zip(passages, asked, strict=True)
            for question in own
        ]
        replies = iter(self._replies(prompts, _ANSWER_TOKENS, single_line=True))
        return [
            questions.supported_pairs({question: next(replies) for question in own}, statement, passage)
            for (passage, statement), own in zip(statements, asked, strict=True)
        ]

    def _replies(self, chats: list[Conversation], length: int, *, single_line: bool = False) -> list[str]:
        """Greedy ones, so that they depend on nothing but the model. A chat that it cannot read gets none."""
        task = Generation(template="{chat}", label_column="chat", chat=True, max_new_tokens=length)
        scorer: Any = scorer_for(replace(task, single_line=single_line), self._job.tokenizer, self._model.config)
        scorer.chats.renderer.options["enable_thinking"] = False  # or reasoning would use up the length
        rows = {}
        for index, chat in enumerate(chats):
            try:
                rows[index] = scorer.encode(chat_example(chat, labelled=False))
            except UnusableRow:
                continue
        predictions = scorer.predict(self._model, list(rows.values()), self._job.eval_batch_size)
        replies = dict(zip(rows, predictions, strict=True))
        return [replies[index].answer if index in replies else "" for index in range(len(chats))]
