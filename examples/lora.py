"""Train a LoRA adapter over frozen int4 codes, and open it again. Usage: python lora.py [MODEL] [STEPS]"""

import sys
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig

from hf_quzo import QuZOSFTConfig, QuZOSFTTrainer, export_model, load_model

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 40
tickets = Dataset.from_csv(str(Path(__file__).parent / "data/tickets.csv"))
pairs = tickets.map(lambda row: {"prompt": f"Message: {row['message']}\nTeam:", "completion": f" {row['team']}"})
data = pairs.train_test_split(60, seed=0)

trainer = QuZOSFTTrainer(
    name,
    QuZOSFTConfig(output_dir="out/lora", weights="int4", max_steps=steps),
    train_dataset=data["train"],
    eval_dataset=data["test"],
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
)
before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
trainer.save_model()
print(f"held-out loss: {before:.3f} -> {after:.3f}")

tuned = load_model("out/lora")  # the base comes back as int4, with the adapter on it
export_model(tuned, "out/lora-float")
