"""Ways to estimate an update from forward passes. They know torch and `quant`, and nothing of Trainer."""

from hf_quzo.estimators.base import Estimator, Loss, Measurement, Settings, Step, Unsupported
from hf_quzo.estimators.probe import Probe
from hf_quzo.estimators.qrge import QRGE1, QRGE2, DirectionEstimator, MeZO
from hf_quzo.estimators.targets import Dense, LowRank, Target

ESTIMATORS: dict[str, type[Estimator]] = {"probe": Probe, "qrge2": QRGE2, "qrge1": QRGE1, "mezo": MeZO}

__all__ = [
    "ESTIMATORS",
    "QRGE1",
    "QRGE2",
    "Dense",
    "DirectionEstimator",
    "Estimator",
    "Loss",
    "LowRank",
    "MeZO",
    "Measurement",
    "Probe",
    "Settings",
    "Step",
    "Target",
    "Unsupported",
]
