"""Ways to estimate an update from forward passes. They know `quant` and `modeling`, and nothing of Trainer."""

import importlib
import pkgutil

from hf_quzo.estimators.backprop import Backprop
from hf_quzo.estimators.base import (
    ESTIMATORS,
    Estimator,
    Loss,
    Measured,
    Measurement,
    Settings,
    Step,
    Unsupported,
    register,
)
from hf_quzo.estimators.factors.config import ProbeConfig
from hf_quzo.estimators.probe.estimator import Probe
from hf_quzo.estimators.qrge.choose import QuickQRGE2
from hf_quzo.estimators.qrge.paper import QRGE1, QRGE2, DirectionEstimator, MeZO
from hf_quzo.estimators.qrge.per_row import PerRowQRGE2
from hf_quzo.estimators.qrge.subspace import SubspaceQRGE2
from hf_quzo.estimators.targets import Dense, LowRank, Target

for _module in pkgutil.iter_modules(__path__):  # each registers its own estimators
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = [
    "ESTIMATORS",
    "QRGE1",
    "QRGE2",
    "Backprop",
    "Dense",
    "DirectionEstimator",
    "Estimator",
    "Loss",
    "LowRank",
    "MeZO",
    "Measured",
    "Measurement",
    "PerRowQRGE2",
    "Probe",
    "ProbeConfig",
    "QuickQRGE2",
    "Settings",
    "Step",
    "SubspaceQRGE2",
    "Target",
    "Unsupported",
    "register",
]
