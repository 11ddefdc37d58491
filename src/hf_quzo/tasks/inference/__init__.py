"""Works out the task from a table, taking whatever the user has settled."""

from hf_quzo.tasks.inference.kind import infer_task
from hf_quzo.tasks.inference.options import TaskOptions

__all__ = ["TaskOptions", "infer_task"]
