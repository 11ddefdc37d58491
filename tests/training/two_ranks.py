"""Run by test_processes.py in each of two processes."""

import os

import peft
import torch
import transformers as hf
from runs import logged, rows, snapshot, trained, trainer_for
from tiny import tiny_model

from hf_quzo import QuZOError, quantize
from hf_quzo.estimators.base import map_tensors
from hf_quzo.quant import quantized_layers
from hf_quzo.training import replicas

RANK, HALF = int(os.environ["RANK"]), {"per_device_train_batch_size": 8}
SAVING = {"save_strategy": "steps", "save_steps": 3, "weights": "int4", **HALF}
results, sent, gather = {}, [], replicas.all_measurements


def counting(own):
    sizes = []
    map_tensors(lambda tensor: sizes.append(tensor.numel()), own)
    sent.append(sum(sizes))
    return gather(own)


def note(name, trainer):
    results[name] = {"state": snapshot(trainer.model), "losses": logged(trainer, "loss"), "sent": sent[-1]}


class Drift(hf.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        next(iter(quantized_layers(model).values())).codes[0, 0] = RANK


replicas.all_measurements = counting
note("qrge2", trained("run", estimator="qrge2", pending_rank=0, **HALF))
note("qrge2 by row", trained("run", estimator="qrge2", **HALF))
note("probe", trained("run", max_steps=15, **HALF))
note("lora", trained("run", with_={"peft_config": peft.LoraConfig(target_modules="all-linear")}, **HALF))
model = quantize(tiny_model("roberta", hf.AutoModelForSequenceClassification))
torch.nn.init.constant_(model.classifier.out_proj.bias, RANK)
note("head", trained("run", model=model, with_={"train_dataset": rows("roberta", head=True)}, **HALF))
note("unbroken", trained("saved", **SAVING))
resumed = trainer_for("again", **SAVING)
resumed.train("saved/checkpoint-3")
note("resumed", resumed)
try:
    trained("run", with_={"callbacks": [Drift()]}, max_steps=1, **HALF)
except QuZOError as error:
    results["drift"] = str(error)
torch.save(results, f"rank{RANK}.pt")
