import io
import json
import re
import zipfile

import pytest
import torch
from hub import running_hub
from huggingface_hub import ModelCard
from processes import run_python
from runs import trained
from tiny import logits_of, save_tiny, tiny_tokenizer

from hf_quzo import load_model
from hf_quzo.formats import export_gguf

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

from pathlib import Path
from hf_quzo import QuZOTrainer
from hf_quzo.cli import main

def with_private_files(name):
    Path(name).mkdir()
    for file in ("tickets.csv", "notes.json"):
        Path(name, file).write_text("private words")
    return Path(name).absolute()

source, pushing = Path("source").absolute(), {"push_to_hub": True, "save_strategy": "steps", "save_steps": 3}
for name, adapter in [("local", None), ("local-lora", peft.LoraConfig(target_modules="all-linear"))]:
    folder = with_private_files(name)
    (folder / "README.md").write_text("private words")
    best = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True, "hub_strategy": "checkpoint"}
    trainer = trained(folder, model=str(source), with_={"peft_config": adapter}, hub_always_push=True, **pushing | best)
    trainer.push_to_hub(blocking=False).result()
trained("switched", model="user/base").push_to_hub()
trained("switched", model="user/base", with_={"peft_config": adapter}).push_to_hub()

folder = with_private_files("command")
flags = ["--model", Path("made/model.gguf").absolute(), "--data", "chats.jsonl", "--output_dir", folder, "--quiet"]
command = ["train", *map(str, flags), "--max_steps", "4", "--save_steps", "1", "--push_to_hub"]
assert main(command) == 1
QuZOTrainer.train = None
assert main(command) == 0
assert main(command) == 2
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
    export_gguf(load_model(folder / "source", "int4"), tiny_tokenizer(), folder / "made")
    chats = [
        [{"role": "user", "content": f"private words {n}"}, {"role": "assistant", "content": "ok"}] for n in range(20)
    ]
    (folder / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    with running_hub(folder / "home") as hub:
        hub.repos["user/switched"] = [{"LICENSE": b"the owner's", "results.json": b"the owner's"}]
        hub.refuses_once.add(("user/command", "End of training"))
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


def contents(data):
    """torch.save writes an archive."""
    if not zipfile.is_zipfile(io.BytesIO(data)):
        return data
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return b"".join(map(archive.read, archive.namelist()))


@pytest.mark.parametrize("name", ["local", "local-lora", "command"])
def test_no_commit_holds_a_file_of_the_users_a_row_or_a_local_path(name, pushed):
    folder, repos, _ = pushed
    commits = repos[f"user/{name}"]
    assert len(commits) > 2
    assert ("last-checkpoint/training_args.bin" in commits[-1]) == (name != "command")
    for file, data in {item for commit in commits for item in commit.items()}:
        assert b"private words" not in contents(data), file
        assert str(folder.parent).encode() not in contents(data), file
    assert (folder / name / "tickets.csv").exists()
    assert not list((folder / name).glob("_*"))


def test_the_users_readme_stays_and_our_card_goes_up_in_its_place(pushed):
    folder, repos, _ = pushed
    assert (folder / "local/README.md").read_text() == "private words"
    assert repos["user/local"][-1]["README.md"] == (folder / "local/quzo_card.md").read_bytes()


def test_a_push_removes_our_stale_files_and_nobody_elses(pushed):
    _, repos, _ = pushed
    _, model, adapter = repos["user/switched"]
    assert model.keys() - adapter.keys() == {"config.json", "generation_config.json", "model.safetensors"}
    assert adapter["LICENSE"] == adapter["results.json"] == b"the owner's"


def test_a_refused_push_is_repeated_without_training_and_its_clone_is_the_saved_model(pushed, tmp_path):
    folder, repos, _ = pushed
    commits = repos["user/command"]
    assert "pending.safetensors" in commits[1]
    listed = json.loads(commits[-1]["results.json"])["files"]
    assert commits[-1].keys() == {*listed, "results.json", "quzo_files.json"} - {"training_args.bin"}
    for name, data in commits[-1].items():
        (tmp_path / name).write_bytes(data)
    assert torch.equal(logits_of(load_model(tmp_path)), logits_of(load_model(folder / "command")))
    assert "private words" in (folder / "command/replies.json").read_text()


def test_a_card_is_written_again_until_it_is_edited(tmp_path):
    trainer = trained(tmp_path, max_steps=1)
    trainer.create_model_card(model_name="first")
    trainer.create_model_card(model_name="second")
    edited = (tmp_path / "README.md").read_text().replace("# second", "# mine")
    assert "# mine" in edited
    (tmp_path / "README.md").write_text(edited)
    trainer.create_model_card(model_name="third")
    assert (tmp_path / "README.md").read_text() == edited


def test_names_in_a_card_stay_text(tmp_path):
    trainer = trained(tmp_path, max_steps=1)
    trainer.model_card_scores = {"a|b": 1.0}
    trainer.create_model_card(model_name="<script>x</script>\n# [link](y)", tags=["a: b\n---"])
    card = ModelCard.load(tmp_path / "README.md")
    assert "<script>" not in card.text
    assert r"\[link\]" in card.text
    assert r"| a\|b | 1 |" in card.text
    assert "a: b\n---" in card.data.tags
