"""Fine-tune as with TRL's SFTTrainer, and push to your Hub account. Usage: python sft_push.py [MODEL] [STEPS]"""

import sys
from pathlib import Path

from datasets import Dataset

from hf_quzo import QuZOSFTConfig, QuZOSFTTrainer

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 40
tickets = Dataset.from_csv(str(Path(__file__).parent / "data/tickets.csv"))
pairs = tickets.map(lambda row: {"prompt": f"Message: {row['message']}\nTeam:", "completion": f" {row['team']}"})
data = pairs.train_test_split(60, seed=0)

args = QuZOSFTConfig(output_dir="out/quzo-tickets", max_steps=steps, hub_private_repo=True)
trainer = QuZOSFTTrainer(name, args, train_dataset=data["train"], eval_dataset=data["test"])
before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
print(f"held-out loss: {before:.3f} -> {after:.3f}")
print(trainer.push_to_hub())
