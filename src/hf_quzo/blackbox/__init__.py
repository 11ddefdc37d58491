"""CBP-Tuning: customise a provider's model through an API, with one small vector for each task.

The user's side needs neither torch nor the server extra, so each name is imported when it is first used.
"""

from typing import TYPE_CHECKING

from hf_quzo._lazy import lazy_getattr

if TYPE_CHECKING:
    from hf_quzo.blackbox.protocol import Limits
    from hf_quzo.blackbox.provider.generator import DeepPromptGenerator, PromptGenerator
    from hf_quzo.blackbox.provider.pretraining import pretrain
    from hf_quzo.blackbox.provider.provider import Provider
    from hf_quzo.blackbox.server.serving import create_app, serve
    from hf_quzo.blackbox.user.client import BlackBoxClient
    from hf_quzo.blackbox.user.prediction import predict
    from hf_quzo.blackbox.user.tuner import CBPConfig, CBPTuner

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
    "user.client": ("BlackBoxClient",),
    "provider.generator": ("DeepPromptGenerator", "PromptGenerator"),
    "user.prediction": ("predict",),
    "provider.pretraining": ("pretrain",),
    "protocol": ("Limits",),
    "provider.provider": ("Provider",),
    "server.serving": ("create_app", "serve"),
    "user.tuner": ("CBPConfig", "CBPTuner"),
}
__getattr__ = lazy_getattr(__name__, _HOMES)
