"""Optimise F1 itself, which has no gradient. Usage: python custom_metric.py [MODEL] [STEPS]"""

import sys
from pathlib import Path

import torch
from datasets import Dataset
from sklearn.metrics import f1_score
from transformers import AutoTokenizer

from hf_quzo import QuZOConfig, QuZOTrainer
from hf_quzo.modeling.log_probs import logits_at

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 40
tickets = Dataset.from_csv(str(Path(__file__).parent / "data/tickets.csv"))
tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
teams = sorted(set(tickets["team"]))
words = [tokenizer.encode(f" {team}", add_special_tokens=False)[-1] for team in teams]


def collate(rows):
    batch = tokenizer([f"Message: {row['message']}\nTeam:" for row in rows], padding=True, return_tensors="pt")
    return {**batch, "teams": torch.tensor([teams.index(row["team"]) for row in rows])}


def macro_f1(model, batch):
    truth = batch.pop("teams")
    last_positions = batch["attention_mask"].cumsum(1).argmax(1)
    logits = logits_at(model, batch, torch.arange(len(truth)), last_positions)
    guesses = logits[:, words].argmax(1)
    return f1_score(truth.cpu(), guesses.cpu(), average="macro")


class F1Trainer(QuZOTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return torch.tensor(1 - macro_f1(model, inputs))


# A metric moves in jumps, so it needs larger batches than a smooth loss does.
args = QuZOConfig("out/f1", max_steps=steps, per_device_train_batch_size=48, remove_unused_columns=False)
data = tickets.train_test_split(120, seed=0)
trainer = F1Trainer(name, args, data_collator=collate, train_dataset=data["train"])
before = macro_f1(trainer.model, collate(data["test"]))
trainer.train()
after = macro_f1(trainer.model, collate(data["test"]))
print(f"held-out F1: {before:.3f} -> {after:.3f}")
