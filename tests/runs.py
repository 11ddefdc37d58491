"""A task that tiny models can learn in a few steps, and short training runs on it."""

import torch
from tiny import tiny_model

from hf_quzo import QuZOConfig, QuZOTrainer, quantize
from hf_quzo.quant import quantized_layers

MASK_ID, LENGTH = 3, 6


def rows(arch="llama", count=64, head=False):
    """The answer, token 10 or 11, follows from the token just before it."""
    generator, made = torch.Generator().manual_seed(0), []
    for index in range(count):
        ids = torch.randint(40, 48, (LENGTH - index % 2,), generator=generator).tolist()
        ids[-2], answer = 20 + index % 4 // 2, 10 + index % 4 // 2
        ids[-1] = answer if arch in ("llama", "gpt2") and not head else MASK_ID
        labels = answer - 10 if head else [answer] if arch == "t5" else [-100] * (len(ids) - 1) + [answer]
        padding = LENGTH - len(ids)
        labels = labels if head or arch == "t5" else labels + [-100] * padding
        made.append(
            {"input_ids": ids + [1] * padding, "attention_mask": [1] * len(ids) + [0] * padding, "labels": labels}
        )
    return made


def config(folder, **settings):
    usual = {"max_steps": 6, "report_to": "none", "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
    return QuZOConfig(output_dir=str(folder), **usual | {"use_cpu": True} | settings)


def trainer_for(folder, arch="llama", model=None, trainer=QuZOTrainer, with_=None, **settings):
    data = {"train_dataset": rows(arch), "eval_dataset": rows(arch, 16)}
    model = quantize(tiny_model(arch), settings.pop("weights", None)) if model is None else model
    return trainer(model, config(folder, **settings), **data | (with_ or {}))


def trained(folder, *args, **kwargs):
    trainer = trainer_for(folder, *args, **kwargs)
    trainer.train()
    return trainer


def gain(trainer):
    """Trains, and returns the fall in held-out loss."""
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    return before - trainer.evaluate()["eval_loss"]


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def same(one, other):
    one, other = (item if isinstance(item, dict) else item.state_dict() for item in (one, other))
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def codes(model):
    return torch.cat([layer.codes.flatten() for layer in quantized_layers(model).values()])


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]
