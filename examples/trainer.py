"""Tune int8 weights on prompts and answers with QuZOTrainer. Usage: python trainer.py [MODEL] [STEPS]"""

import sys
from pathlib import Path

from datasets import Dataset
from transformers import AutoTokenizer, DataCollatorForSeq2Seq

from hf_quzo import QuZOConfig, QuZOTrainer, load_model

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 40
tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token


def encode(row):
    prompt = tokenizer.encode(f"Message: {row['message']}\nTeam:")
    answer = tokenizer.encode(f" {row['team']}", add_special_tokens=False)
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


tickets = Dataset.from_csv(str(Path(__file__).parent / "data/tickets.csv"))
data = tickets.map(encode).train_test_split(60, seed=0)
trainer = QuZOTrainer(
    load_model(name, weights="int8"),
    QuZOConfig(output_dir="out/trainer", max_steps=steps),
    data_collator=DataCollatorForSeq2Seq(tokenizer),
    train_dataset=data["train"],
    eval_dataset=data["test"],
    processing_class=tokenizer,
)
before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
trainer.save_model()
print(f"held-out loss: {before:.3f} -> {after:.3f}")
