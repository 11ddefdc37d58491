"""From data files to examples, and from predictions to scores.

Nothing here imports torch. `hf_quzo.tasks.scorers` is the part that tokenizes examples and runs a model on them.
"""

from hf_quzo.tasks.classification import Classification
from hf_quzo.tasks.corpus import Corpus
from hf_quzo.tasks.feedback import Feedback
from hf_quzo.tasks.files import Table, read_splits, read_table, write_table
from hf_quzo.tasks.generation import Generation
from hf_quzo.tasks.inference import TaskOptions, infer_task
from hf_quzo.tasks.metrics import Prediction, score
from hf_quzo.tasks.multi_label import MultiLabel
from hf_quzo.tasks.multiple_choice import MultipleChoice
from hf_quzo.tasks.preference import Preference
from hf_quzo.tasks.regression import Regression
from hf_quzo.tasks.rewarded import Rewarded
from hf_quzo.tasks.splitting import hold_out, take_shots
from hf_quzo.tasks.task import Example, Task, UnusableRow
from hf_quzo.tasks.task_file import load_task, save_task

__all__ = [
    "Classification",
    "Corpus",
    "Example",
    "Feedback",
    "Generation",
    "MultiLabel",
    "MultipleChoice",
    "Prediction",
    "Preference",
    "Regression",
    "Rewarded",
    "Table",
    "Task",
    "TaskOptions",
    "UnusableRow",
    "hold_out",
    "infer_task",
    "load_task",
    "read_splits",
    "read_table",
    "save_task",
    "score",
    "take_shots",
    "write_table",
]
