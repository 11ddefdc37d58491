"""Tune on a reward: route a ticket, as JSON, without one written answer. Usage: python reward.py [MODEL] [STEPS]"""

import json
import sys
from pathlib import Path

from datasets import Dataset

from hf_quzo import QuZOConfig, QuZOTrainer

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 20
tickets = Dataset.from_csv(str(Path(__file__).parent / "data/tickets.csv"))
teams = ", ".join(sorted(set(tickets["team"])))
rule = f'Which team is this for: {teams}? Reply only with JSON: {{"team": "..."}}'
chats = tickets.map(
    lambda row: {"prompt": [{"role": "system", "content": rule}, {"role": "user", "content": row["message"]}]}
)


def team_in(completion):
    try:
        return json.loads(completion[0]["content"])["team"]
    except (ValueError, TypeError, KeyError):
        return None


def credit_for_form(completion):
    """A good start gets some credit, since a model learns nothing while all its tries score the same."""
    if team_in(completion):
        return 1.0
    if completion[0]["content"].startswith('{"'):
        return 0.3
    return 0.0


def is_json(completions, **columns):
    return [credit_for_form(reply) for reply in completions]


def right_team(completions, team, **columns):
    return [float(team_in(reply) == right) for reply, right in zip(completions, team, strict=True)]


data = chats.train_test_split(32, seed=0)
args = QuZOConfig("out/reward", max_steps=steps, per_device_train_batch_size=8, max_completion_length=12)
trainer = QuZOTrainer(
    name, args, train_dataset=data["train"], eval_dataset=data["test"], reward_funcs=[is_json, right_team]
)
before = trainer.evaluate()["eval_reward"]
trainer.train()
after = trainer.evaluate()["eval_reward"]
print(f"held-out reward: {before:.3f} -> {after:.3f}")
