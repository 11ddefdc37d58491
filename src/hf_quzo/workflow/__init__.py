"""The `quzo` commands as functions, with the same names for their options. Each loads torch only when it must."""

from hf_quzo.workflow.estimation import estimate
from hf_quzo.workflow.evaluation import evaluate
from hf_quzo.workflow.exporting import export
from hf_quzo.workflow.prediction import predict
from hf_quzo.workflow.training import train

__all__ = ["estimate", "evaluate", "export", "predict", "train"]
