import re

import pytest
import torch
from hub import running_hub
from huggingface_hub import ModelCard
from processes import run_python
from runs import trained
from tiny import save_tiny

PUSH = """
import peft, torch, transformers
from runs import trained
from tiny import logits_of

class Keep(transformers.TrainerCallback):
    def on_save(self, args, state, control, model, **kwargs):
        seen.setdefault(args.output_dir + " early", logits_of(model))

seen = {}
for name, adapter in [("full", None), ("lora", peft.LoraConfig(target_modules="all-linear"))]:
    extras = {"peft_config": adapter, "callbacks": [Keep()]}
    hub = {"push_to_hub": True, "hub_model_id": f"user/{name}", "hub_token": "hf_secret"}
    trainer = trained(name, model="user/base", weights="int4", with_=extras, save_strategy="steps", save_steps=2, **hub)
    trainer.evaluate()
    trainer.push_to_hub()
    seen[name] = logits_of(trainer.model)
torch.save(seen, "pushed.pt")
"""
LOAD = """
import sys, torch
from hf_quzo import load_model
from tiny import logits_of

seen = {}
for name, snippet in zip(["full", "lora"], sys.argv[1:]):
    exec(snippet)
    seen[name] = logits_of(model)
    seen[name + " early"] = logits_of(load_model(f"user/{name}", revision=f"{1:040x}"))
torch.save(seen, "loaded.pt")
"""


@pytest.fixture(scope="module")
def pushed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    save_tiny("llama", folder / "source")
    with running_hub(folder / "home") as hub:
        hub.repos["user/base"] = [{path.name: path.read_bytes() for path in (folder / "source").iterdir()}]
        run_python("-c", PUSH, cwd=folder, **hub.environment)
        cards = [hub.repos[f"user/{name}"][-1]["README.md"].decode() for name in ("full", "lora")]
        snippets = [re.search(r"```python\n(.*?)```", card, re.DOTALL)[1] for card in cards]
        run_python("-c", LOAD, *snippets, cwd=folder, **hub.environment)
    return folder, hub.repos, cards


def test_pushes_during_and_after_a_run_reload_by_id_and_the_cards_are_right(pushed):
    folder, repos, cards = pushed
    sent, loaded = torch.load(folder / "pushed.pt"), torch.load(folder / "loaded.pt")
    assert len(sent) == 4
    assert all(torch.equal(sent[name], loaded[name]) for name in sent)
    for card in cards:
        assert ModelCard(card).data.base_model == "user/base"
        assert all(fact in card for fact in ("QuZO", "| weights | int4 |", "| estimator | probe |", "| eval_loss |"))
        assert "Adam" not in card
    assert not any(b"hf_secret" in data for data in repos["user/full"][-1].values())


def test_names_in_a_card_stay_text(tmp_path):
    trainer = trained(tmp_path, max_steps=1)
    trainer.model_card_scores = {"a|b": 1.0}
    trainer.create_model_card(model_name="<script>x</script>\n# [link](y)", tags=["a: b\n---"])
    card = ModelCard.load(tmp_path / "README.md")
    assert "<script>" not in card.text
    assert r"\[link\]" in card.text
    assert r"| a\|b | 1 |" in card.text
    assert "a: b\n---" in card.data.tags
