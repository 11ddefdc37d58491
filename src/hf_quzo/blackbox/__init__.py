"""CBP-Tuning: customise a provider's model through an API, with one small vector for each task.

The user's side needs neither torch nor the server extra, so each name is imported when it is first used.
"""

from typing import TYPE_CHECKING

from hf_quzo._lazy import lazy_getattr

if TYPE_CHECKING:
    from hf_quzo.blackbox.client import BlackBoxClient
    from hf_quzo.blackbox.generator import DeepPromptGenerator, PromptGenerator
    from hf_quzo.blackbox.prediction import predict
    from hf_quzo.blackbox.pretraining import pretrain
    from hf_quzo.blackbox.protocol import Limits
    from hf_quzo.blackbox.provider import Provider
    from hf_quzo.blackbox.serving import create_app, serve
    from hf_quzo.blackbox.tuner import CBPConfig, CBPTuner

__all__ = [
    "BlackBoxClient",
    "CBPConfig",
    "CBPTuner",
    "DeepPromptGenerator",
    "Limits",
    "PromptGenerator",
    "Provider",
    "create_app",
    "predict",
    "pretrain",
    "serve",
]
_HOMES = {
    "client": ("BlackBoxClient",),
    "generator": ("DeepPromptGenerator", "PromptGenerator"),
    "prediction": ("predict",),
    "pretraining": ("pretrain",),
    "protocol": ("Limits",),
    "provider": ("Provider",),
    "serving": ("create_app", "serve"),
    "tuner": ("CBPConfig", "CBPTuner"),
}
__getattr__ = lazy_getattr(__name__, _HOMES)
