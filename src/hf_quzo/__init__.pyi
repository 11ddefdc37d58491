from .errors import DivergenceError as DivergenceError
from .errors import QuZOError as QuZOError
from .estimators import Estimator as Estimator
from .estimators import ProbeConfig as ProbeConfig
from .formats import export_model as export_model
from .modeling import load_model as load_model
from .modeling import load_tokenizer as load_tokenizer
from .modeling import merge_adapter as merge_adapter
from .modeling import quantize as quantize
from .training import QuZOConfig as QuZOConfig
from .training import QuZOTrainer as QuZOTrainer
from .training.seq2seq import QuZOSeq2SeqConfig as QuZOSeq2SeqConfig
from .training.seq2seq import QuZOSeq2SeqTrainer as QuZOSeq2SeqTrainer
from .training.trl import QuZODPOConfig as QuZODPOConfig
from .training.trl import QuZODPOTrainer as QuZODPOTrainer
from .training.trl import QuZOKTOConfig as QuZOKTOConfig
from .training.trl import QuZOKTOTrainer as QuZOKTOTrainer
from .training.trl import QuZOSFTConfig as QuZOSFTConfig
from .training.trl import QuZOSFTTrainer as QuZOSFTTrainer
from .training.trl_grpo import QuZOGRPOConfig as QuZOGRPOConfig
from .training.trl_grpo import QuZOGRPOTrainer as QuZOGRPOTrainer
from .workflow import Predictor as Predictor

__version__: str
