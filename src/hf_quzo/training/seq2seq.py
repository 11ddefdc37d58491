"""Drop-ins for transformers' pair for encoder-decoder models."""

import inspect
from dataclasses import dataclass
from typing import Any

from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

from hf_quzo.training.config import QuZOConfig
from hf_quzo.training.preparation import prepare_model, tokenizer_for
from hf_quzo.training.trainer import QuZOTrainer


@dataclass
class QuZOSeq2SeqConfig(QuZOConfig, Seq2SeqTrainingArguments):
    """`Seq2SeqTrainingArguments` with the fields and the defaults of `QuZOConfig`.

    Example:
        ```python
        args = QuZOSeq2SeqConfig("out", predict_with_generate=True, generation_max_length=32)
        ```
    """


class QuZOSeq2SeqTrainer(Seq2SeqTrainer, QuZOTrainer):
    """Takes what `Seq2SeqTrainer` takes, with a model or its name. `probe` tunes the decoder.

    Args:
        args: `Seq2SeqTrainer`'s arguments by position: the model, a `QuZOSeq2SeqConfig`, and so on.
        kwargs: The same, by name.
        peft_config: A PEFT config, to train an adapter and leave the codes as they are.

    Example:
        ```python
        trainer = QuZOSeq2SeqTrainer("google/flan-t5-small", args, collator, train_dataset=data)
        trainer.train()
        tokens = trainer.predict(test).predictions
        ```
    """

    def __init__(self, *args: Any, peft_config: Any = None, **kwargs: Any) -> None:
        arguments = dict(inspect.signature(Seq2SeqTrainer).bind(*args, **kwargs).arguments)
        config = QuZOSeq2SeqConfig.adopt(arguments.get("args"))
        arguments["args"] = config
        model = arguments.get("model")
        if peft_config is not None and model is not None:
            arguments["processing_class"] = arguments.get("processing_class") or tokenizer_for(model)
            arguments["model"] = prepare_model(model, config, peft_config)
        super().__init__(**arguments)
        self._peft_config = peft_config  # for `model_init`
