"""Prints a digest of the weights after each of some seeded runs: `python tests/record_runs.py > before.txt`.

A change that should leave results alone must print the same afterwards. Processors round differently, so the digests
are compared on one machine and are not kept.
"""

import contextlib
import hashlib
import sys
import tempfile

import datasets
import peft
import torch
import transformers as hf
from runs import config, rows, trained
from tiny import tiny_model, tiny_tokenizer

import hf_quzo

TEXT = [row | {"labels": [token if token != 1 else -100 for token in row["input_ids"]]} for row in rows()]
LORA = peft.LoraConfig(target_modules="all-linear")


def run(folder, arch="llama", weights="int8", activations=None, data=None, adapter=None, head=None, **settings):
    model = hf_quzo.quantize(tiny_model(arch, head, layers=4), weights, activations=activations)
    extras = {"train_dataset": data or rows(arch, head=bool(head)), "peft_config": adapter}
    return trained(folder, arch, model=model, with_=extras, **settings).model


def trl_run(folder, name, **columns):
    data = datasets.Dataset.from_dict({key: [f"{text} {n}" for n in range(32)] for key, text in columns.items()})
    trainer = getattr(hf_quzo, name)(
        tiny_model(), args=config(folder), train_dataset=data, processing_class=tiny_tokenizer()
    )
    trainer.train()
    return trainer.model


RUNS = {
    f"{estimator} {arch} {name}": (run, {"estimator": estimator, "arch": arch, **how})
    for estimator in ("probe", "qrge2", "qrge1", "mezo")
    for arch in ("llama", "roberta")
    for name, how in {"int8": {}, "int4": {"weights": "int4"}, "lora": {"adapter": LORA}}.items()
} | {
    "text": (run, {"data": TEXT}),
    "text, int4 with int8 activations": (run, {"data": TEXT, "weights": "int4", "activations": "int8"}),
    "qrge2 with int8 activations": (run, {"estimator": "qrge2", "activations": "int8"}),
    "gpt2, float8": (run, {"arch": "gpt2", "weights": "float8"}),
    "int2, accumulating": (
        run,
        {"weights": "int2", "per_device_train_batch_size": 4, "gradient_accumulation_steps": 3},
    ),
    "a new head": (run, {"arch": "roberta", "head": hf.AutoModelForSequenceClassification}),
    "t5": (run, {"arch": "t5"}),
    "sft": (trl_run, {"name": "QuZOSFTTrainer", "prompt": "Say", "completion": " yes"}),
    "dpo": (trl_run, {"name": "QuZODPOTrainer", "prompt": "Say", "chosen": " yes", "rejected": " no"}),
}

if __name__ == "__main__":
    for name, (function, options) in RUNS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            tensors = function(folder, **options).state_dict().values()
        digest = hashlib.sha256(b"".join(tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors))
        print(digest.hexdigest()[:16], name)
