import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import peft
import pytest
import torch
import transformers as hf
from runs import same, trainer_for
from tiny import save_tiny

from hf_quzo import QuZOError, QuZOTrainer, export_model, load_model, storage, workflow
from hf_quzo.cli import main
from hf_quzo.errors import UntrainedHeadError
from hf_quzo.tasks import Table, load_task, write_table

ROWS = [{"text": f"row {n} is here", "team": ["red", "green", "blue"][n % 3]} for n in range(30)]


def train(model="base", data="data/train.csv", folder="out", **options):
    return workflow.train(model, data, folder, **{"max_steps": 1, "quiet": True} | options)


def content(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    save_tiny("llama", folder / "base")
    (folder / "base/tokenizer.model").write_bytes(b"pieces")
    write_table(Table("rows", ["text", "team"], ROWS), folder / "data/train.csv")
    train(folder / "base", folder / "data/train.csv", folder / "out")
    return folder


@pytest.fixture(autouse=True)
def here(finished, tmp_path, monkeypatch):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def test_the_users_files_stay_and_ours_go_when_a_run_is_replaced():
    mine = ["model-old.safetensors", "model-00001-of-00002.safetensors", "added_tokens.json", "base/notes.txt"]
    Path("out/base").mkdir()
    for name in mine:
        Path("out", name).write_text("{}")
    train(overwrite=True, peft="lora")
    assert not Path("out/model.safetensors").exists()
    assert not Path("out/config.json").exists()
    train(overwrite=True)
    assert not Path("out/adapter_config.json").exists()
    assert all(Path("out", name).read_text() == "{}" for name in mine)


@pytest.mark.parametrize("name", ["model.safetensors", "adapter_config.json", "checkpoint-500/optimizer.pt"])
def test_another_programs_model_is_not_ours_to_overwrite(name):
    Path("theirs", name).parent.mkdir(parents=True)
    Path("theirs", name).write_text("{}")
    with pytest.raises(QuZOError, match="was not written by hf_quzo"):
        train(folder="theirs", overwrite=True)
    assert Path("theirs", name).exists()


@pytest.mark.parametrize("adapter", [None, peft.LoraConfig(target_modules="all-linear")])
def test_no_way_of_saving_writes_over_the_base(adapter):
    before, trainer = content("base"), trainer_for("./data/../base", model="base", with_={"peft_config": adapter})
    for attempt in (trainer.save_model, lambda: export_model(trainer.model, "~/base"), lambda: train(folder="~/base")):
        with pytest.raises(QuZOError, match="an input of this run"):
            attempt()
    assert content("base") == before


@pytest.mark.parametrize("failing", ["transformers.PreTrainedTokenizerBase.save_pretrained", "json.dumps"])
def test_a_disk_that_fills_at_the_end_spares_the_old_model(failing, monkeypatch, capsys):
    before, dumps = content("out"), json.dumps

    def full(first, *args, **kwargs):
        if failing == "json.dumps" and not (isinstance(first, dict) and {"after", "kind"} & first.keys()):
            return dumps(first, *args, **kwargs)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(failing, full)
    flags = "--model base --data data --output_dir out --overwrite --max_steps 2 --save_strategy no --quiet"
    assert main(["train", *flags.split()]) == main(["export", "--model", "out", "--output_dir", "plain"]) == 1
    assert capsys.readouterr().err.count("is the disk full? Earlier files are intact.\n") == 2
    assert before.items() <= content("out").items()
    assert not Path("plain").exists()


def test_a_run_does_not_write_among_its_documents():
    Path("notes").mkdir()
    Path("notes/shop.md").write_text("# Shop\n\nThe shop opens at nine.")
    with pytest.raises(QuZOError, match="holds the documents"):
        train(data="notes", folder="notes")


def test_a_second_run_on_one_folder_is_refused():
    with storage.locked("next"), ThreadPoolExecutor(1) as other:
        for attempt in (lambda: train(folder="next"), trainer_for("next", save_strategy="steps").train):
            with pytest.raises(QuZOError, match="Another run is writing"):
                other.submit(attempt).result()


@pytest.mark.parametrize("command", [workflow.predict, workflow.evaluate, workflow.estimate])
@pytest.mark.parametrize(
    ("data", "output"),
    [
        ("data/train.csv", "~/data/train.csv"),
        ("~/data/train.csv", "data/train.csv"),
        ("data", "data/train.csv"),
        ("data", "out/config.json"),
        (["data/train.csv", "data/train.csv"], "data/train.csv"),
    ],
)
def test_an_output_that_is_an_input_is_refused(command, data, output):
    with pytest.raises(QuZOError, match="an input of this run"):
        command("out", data, output)


@pytest.mark.parametrize(
    ("command", "name"), [("predict", "mine.csv"), ("eval", "mine.json"), ("estimate --no_trial", "mine.json")]
)
def test_an_output_replaces_a_file_of_the_users_only_when_asked(command, name, capsys):
    arguments = [*command.split(), "--model", "out", "--data", "data/train.csv", "--output", name]
    Path(name).write_text("text,team\nlabelled,red\n")
    assert main(arguments) == 2
    assert "add --overwrite" in capsys.readouterr().err
    assert Path(name).read_text() == "text,team\nlabelled,red\n"
    assert main([*arguments, "--overwrite"]) == main(arguments) == 0
    Path(name).write_text(Path(name).read_text() + "\n")
    assert main(arguments) == 2


def interrupt(**settings):
    """After step 4."""
    step = QuZOTrainer.training_step

    def interrupted(trainer, *args):
        if trainer.state.global_step == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return step(trainer, *args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(QuZOTrainer, "training_step", interrupted)
        train(**settings)


@pytest.mark.parametrize("folder", ["new", "out"])
def test_files_that_the_user_adds_in_mid_run_stay(folder):
    settings = {"folder": folder, "max_steps": 5, "overwrite": True, "peft": "lora"}
    interrupt(**settings)
    for name in ("README.md", "adapter_model.safetensors"):
        Path(folder, name).write_text("mine")
    with pytest.raises(QuZOError, match=r"adapter_model\.safetensors was not written by hf_quzo"):
        train(**settings)
    Path(folder, "adapter_model.safetensors").rename("moved")
    assert "quzo_card.md" in train(**settings)["files"]
    assert Path(folder, "README.md").read_text() == Path("moved").read_text() == "mine"


def test_a_run_that_is_interrupted_after_its_last_step_takes_no_more(monkeypatch, capsys):
    monkeypatch.setattr("hf_quzo.workflow.run.progress.LAST_CHECKPOINT_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("hf_quzo.workflow.run.stages._finish", Mock(side_effect=KeyboardInterrupt))
        train(folder="run")
    results = train(folder="run", quiet=False)
    assert "Resuming  from run/checkpoint-1" in capsys.readouterr().out
    assert (results["steps"], results["kept_step"]) == (1, 1)
    assert same(load_model("run"), load_model("out"))


def test_another_model_at_the_same_path_does_not_resume(capsys):
    interrupt(folder="run", max_steps=5)
    save_tiny("llama", "base", seed=1)
    with pytest.raises(QuZOError, match="differs in model_files"):
        train(folder="run", max_steps=5)
    train(folder="run", max_steps=5, overwrite=True, quiet=False)
    assert "Resuming" not in capsys.readouterr().out


def test_a_run_that_version_1_left_unfinished_resumes(capsys):
    interrupt(folder="run", max_steps=5)
    identity = json.loads(Path("run/quzo_run.json").read_text())["identity"]
    del identity["model_files"], identity["tokenizer"]
    Path("run/quzo_run.json").write_text(json.dumps({"version": 1, "identity": identity, "steps": 5, "before": {}}))
    assert train(folder="run", max_steps=5, quiet=False)["steps"] == 5
    assert "Resuming  from run/checkpoint-4" in capsys.readouterr().out


@pytest.mark.parametrize("folder", ["first", "second"])
def test_a_checkpoint_is_not_resumed_on_other_data_and_stays(folder):
    train(folder="first", max_steps=2, save_steps=1)
    other = [row | {"text": row["text"].upper()} for row in ROWS]
    with pytest.raises(QuZOError, match="trained on other data"):
        train(data=other, folder=folder, max_steps=2, overwrite=True, resume_from_checkpoint="first/checkpoint-2")
    assert train("first/checkpoint-2", other, "third", max_steps=2)["train_seconds"] > 0


def test_no_saved_or_exported_file_holds_a_local_path(tmp_path):
    settings = json.loads(Path("base/tokenizer_config.json").read_text())
    Path("base/tokenizer_config.json").write_text(json.dumps(settings | {"made_from_file": str(tmp_path / "pieces")}))
    train(tmp_path / "base", tmp_path / "data", tmp_path / "shared/run")
    workflow.evaluate(tmp_path / "shared/run", tmp_path / "data", "shared/scores.json", quiet=True)
    for kind in ("float", "gguf", "compressed-tensors"):
        workflow.export(tmp_path / "shared/run", tmp_path / "shared" / kind, format=kind, quiet=True)
    assert [path for path, data in content("shared").items() if str(tmp_path).encode() in data] == []


def test_a_run_goes_on_from_the_checkpoint_before_a_damaged_one(capsys):
    settings = {"max_steps": 6, "save_steps": 2, "quiet": False}
    interrupt(folder="broken", **settings)
    weights = Path("broken/checkpoint-4/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-100] + bytes(100))
    train(folder="broken", **settings)
    assert "Resuming  from broken/checkpoint-2" in capsys.readouterr().out
    train(folder="unbroken", **settings)
    assert same(load_model("broken"), load_model("unbroken"))


def test_weights_are_as_readable_as_other_files_and_an_export_keeps_the_sentencepiece_model():
    workflow.export("out", "plain", quiet=True)
    assert len({path.stat().st_mode for path in [*content("out"), *content("plain"), Path("data/train.csv")]}) == 1
    assert Path("plain/tokenizer.model").read_bytes() == b"pieces"


@pytest.mark.parametrize(
    ("teams", "labels"),
    [(["red"], ["blue", "green", "red"]), (["red", "pink"], ["blue", "green", "pink", "red"])],
)
def test_a_tuned_classifier_keeps_its_classes(teams, labels, capsys):
    rows = [{"Text": f"more {n}", "team": teams[n % len(teams)]} for n in range(20)]
    assert train("out", rows, "again", quiet=False)["data"]["labels"] == labels
    assert "has no rows of 'blue', 'green'" in capsys.readouterr().out
    assert load_task("again").template == load_task("out").template


def test_a_pipeline_does_not_get_a_random_head_but_one_can_be_asked_for():
    with pytest.raises(UntrainedHeadError, match="quzo predict"):
        hf.pipeline("text-classification", "out")
    assert load_model("out", auto_class=hf.AutoModelForSequenceClassification).score.out_features == 2


def test_greedy_is_greedy_whatever_the_generation_config_says():
    rows = [{"prompt": f"Say {n}", "completion": "one two three four"} for n in range(20)]
    train(data=rows, folder="text")
    plain = workflow.predict("text", rows, quiet=True)
    hf.GenerationConfig(repetition_penalty=9.0, no_repeat_ngram_size=1).save_pretrained("text")
    assert load_model("text").generation_config.repetition_penalty == 9.0
    assert workflow.predict("text", rows, quiet=True) == plain


def test_workers_that_are_spawned_can_be_sent_the_collator():
    import pickle

    from hf_quzo.tasks.scorers import scorer_for

    task = load_task("out")
    scorer = scorer_for(task, hf.AutoTokenizer.from_pretrained("out"), hf.AutoConfig.from_pretrained("out"))
    rows = scorer.encode_all(task.examples(ROWS)[0])[0]
    collate, sent = pickle.loads(pickle.dumps((scorer.collate, rows)))
    assert torch.equal(collate(sent)["input_ids"], scorer.collate(rows)["input_ids"])


def test_the_encoding_is_named_and_can_be_overruled(capsys):
    Path("short.csv").write_bytes(("text,label\n" + "It works,да\nIt is broken,нет\n" * 2).encode("cp1251"))
    command = ["train", "--model", "base", "--data", "short.csv", "--dry_run"]
    assert main(command) == 0
    assert "name another with --encoding" in capsys.readouterr().out
    assert main([*command, "--encoding", "windows-1251"]) == 0
    shown = capsys.readouterr().out
    assert "read as cp1251" in shown
    assert "нет" in shown
    assert main([*command, "--encoding", "utf-8"]) == main([*command, "--encoding", "klingon"]) == 2


@pytest.mark.parametrize("name", ["README.md", "config.json", "results.json", "quzo_task.json"])
def test_overwrite_does_not_reach_a_file_of_the_users(name, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(QuZOError, match=f"{name} was not written by hf_quzo"):
        workflow.train("any", [{"text": "a", "label": "b"}], tmp_path, overwrite=True)
    assert (tmp_path / name).read_text() == "{}"
