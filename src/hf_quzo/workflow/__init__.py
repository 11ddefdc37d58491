"""The `quzo` commands as functions, with the same names for their options. Each loads torch only when it must."""

from hf_quzo.workflow.commands.chat import chat
from hf_quzo.workflow.commands.estimate import estimate
from hf_quzo.workflow.commands.evaluate import evaluate
from hf_quzo.workflow.commands.export import export
from hf_quzo.workflow.commands.predict import predict
from hf_quzo.workflow.commands.train import train
from hf_quzo.workflow.predictor import Predictor

__all__ = ["Predictor", "chat", "estimate", "evaluate", "export", "predict", "train"]
