"""Documents, and tables in different forms, as the examples of one chat task."""

from collections import Counter

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.conversations import said_by
from hf_quzo.tasks.corpus import Corpus
from hf_quzo.tasks.feedback import is_good
from hf_quzo.tasks.files import Table
from hf_quzo.tasks.files.documents import Passage
from hf_quzo.tasks.generation import Generation, chat_example
from hf_quzo.tasks.inference import TaskOptions, infer_task
from hf_quzo.tasks.preference import Preference
from hf_quzo.tasks.task import Example
from hf_quzo.tasks.template import Prompt


def chat_task(options: TaskOptions) -> Generation:
    return Generation(
        template="{messages}",
        label_column="messages",
        chat=True,
        max_length=options.max_length,
        max_new_tokens=options.max_new_tokens,
    )


def text_example(passage: Passage) -> Example:
    """Among chats, an example without a conversation is plain text, and all of it is supervised."""
    return Example(Prompt(("", ""), (str(passage),)), references=(str(passage),))


def as_chats(table: Table) -> tuple[list[Example], Counter[str]]:
    """A table's examples, and its dropped rows. A prompt becomes a user's turn, and plain text stays as it is."""
    task = infer_task(table)
    if not isinstance(task, Generation) or isinstance(task, Preference):
        raise QuZOError(
            f"{table.name} holds {task.kind.replace('_', ' ')} data, which cannot be mixed with other kinds. "
            "Only chats, prompts with answers, and documents can. Tune on it in a run of its own."
        )
    examples, dropped = task.examples(table.rows, table.place)
    dropped.update("a reply marked bad, among other kinds of data" for example in examples if not is_good(example))
    examples = list(filter(is_good, examples))
    if task.chat or isinstance(task, Corpus):
        return examples, dropped
    return list(map(_as_chat, examples)), dropped


def _as_chat(example: Example) -> Example:
    question = "\n\n".join(value.strip() for value in example.prompt.values if value.strip())
    answer = example.answer if "\n" in example.answer.strip() else example.answer.strip()
    return chat_example(said_by("user", question).followed_by(said_by("assistant", answer)))
