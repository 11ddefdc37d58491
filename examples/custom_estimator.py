"""A new estimator: one-sided probes along random signs. Usage: python custom_estimator.py [MODEL] [STEPS]"""

import sys
from pathlib import Path

import torch
from datasets import Dataset

from hf_quzo import Estimator, QuZOSFTConfig, QuZOSFTTrainer
from hf_quzo.estimators import Dense


class OneSided(Estimator):
    learning_rate = 0.01  # relative to the size of the weights

    def signs(self, step, target, size):
        stream = step.stream(target.name, device=target.device)  # gives the same signs each time in this step
        return Dense(stream.signs(target.shape), size * self.weight_size)

    @torch.no_grad()
    def measure(self, loss, step):
        here = loss()
        with self.perturbed(lambda target: self.signs(step, target, 0.005)):
            return {"loss": here, "rise": loss() - here}

    def updates(self, measurements, step, learning_rate):
        rise = sum(measurement["rise"] for measurement in measurements)
        uphill = float(rise.sign())
        for target in self.targets:
            yield target, self.signs(step, target, -learning_rate * uphill)


name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 40
tickets = Dataset.from_csv(str(Path(__file__).parent / "data/tickets.csv"))
pairs = tickets.map(lambda row: {"prompt": f"Message: {row['message']}\nTeam:", "completion": f" {row['team']}"})
data = pairs.train_test_split(60, seed=0)

args = QuZOSFTConfig(output_dir="out/one-sided", estimator=OneSided(), max_steps=steps)
trainer = QuZOSFTTrainer(name, args, train_dataset=data["train"], eval_dataset=data["test"])
before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
print(f"held-out loss: {before:.3f} -> {after:.3f}")
