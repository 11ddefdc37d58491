"""The `quzo` commands as functions, with the same names for their options. Each loads torch only when it must."""

from hf_quzo.workflow.predictor import Predictor
from hf_quzo.workflow.run_chat import chat
from hf_quzo.workflow.run_estimate import estimate
from hf_quzo.workflow.run_eval import evaluate
from hf_quzo.workflow.run_export import export
from hf_quzo.workflow.run_predict import predict
from hf_quzo.workflow.run_train import train

__all__ = ["Predictor", "chat", "estimate", "evaluate", "export", "predict", "train"]
