import json
import os
import re
import shutil
import signal

import datasets
import peft
import pytest
import torch
import transformers as hf
from processes import ROOT
from runs import logged, rows, same, snapshot, trained, trainer_for
from tiny import logits_of, save_tiny, tiny_model

from hf_quzo import QuZOError, load_model, quantize

SAVING = {"save_strategy": "steps", "save_steps": 5, "max_steps": 8}
PREFIX = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, prefix_projection=True)
RUNS = {
    "probe int8": {},
    "probe int4": {"weights": "int4"},
    "qrge2 int4": {"weights": "int4", "estimator": "qrge2"},
    "accumulating": {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 3},
    "lora": {"with_": {"peft_config": peft.LoraConfig(target_modules="all-linear")}},
    "prefix": {"with_": {"peft_config": PREFIX}},
}


def resumed(folder, checkpoint, **settings):
    trainer = trainer_for(folder, **settings)
    trainer.train(resume_from_checkpoint=checkpoint if checkpoint is True else str(checkpoint))
    return trainer


@pytest.mark.parametrize("run", RUNS)
def test_a_resumed_run_is_bit_identical(run, tmp_path):
    unbroken = trained(tmp_path / "a", **SAVING, **RUNS[run])
    again = resumed(tmp_path / "b", tmp_path / "a/checkpoint-5", **SAVING, **RUNS[run])
    assert same(unbroken.model, again.model)
    assert logged(again, "loss") == logged(unbroken, "loss")


def test_a_run_with_a_new_head_resumes_bit_identically(tmp_path):
    def settings():
        model = tiny_model("roberta", hf.AutoModelForSequenceClassification)
        return {"model": model, "with_": {"train_dataset": rows("roberta", head=True)}, **SAVING}

    unbroken = trained(tmp_path / "a", **settings())
    assert same(unbroken.model, resumed(tmp_path / "b", tmp_path / "a/checkpoint-5", **settings()).model)


class At(hf.TrainerCallback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        if state.global_step + 1 == self.step:
            self.act(kwargs["model"])


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_leaves_a_checkpoint_that_resumes(number, raised, tmp_path):
    handler, stop = signal.getsignal(number), At(3, lambda _: os.kill(os.getpid(), number))
    with pytest.raises(raised):
        trained(tmp_path, weights="int4", with_={"callbacks": [stop]})
    assert signal.getsignal(number) is handler
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-3"]
    assert same(resumed(tmp_path, True, weights="int4").model, trained(tmp_path / "unbroken", weights="int4").model)


def test_a_checkpoint_with_gathered_updates_opens_as_a_model(tmp_path):
    seen = []

    class Keep(hf.TrainerCallback):
        def on_save(self, args, state, control, model, **kwargs):
            seen.append(logits_of(model))

    trained(tmp_path, weights="int4", with_={"callbacks": [Keep()]}, **SAVING | {"save_steps": 3})
    opened = load_model(tmp_path / "checkpoint-3")
    assert any("pending" in name for name in opened.state_dict())
    assert torch.equal(logits_of(opened), seen[0])
    trained(tmp_path / "next", model=opened, target_modules=["up_proj"])
    assert not any("pending" in name for name in opened.state_dict())


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_early_stopping_brings_back_the_best_model(weights, tmp_path):
    scores = iter([1, 3, 2, 1, 0])
    extras = {"callbacks": [hf.EarlyStoppingCallback(2)], "compute_metrics": lambda _: {"score": next(scores)}}
    settings = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2, "max_steps": 40}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_total_limit": 1}
    trainer = trained(tmp_path, weights=weights, with_=extras, learning_rate=4, **settings, **best)
    assert trainer.state.global_step == 8
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-4"]
    assert not any("pending" in name for name in trainer.model.state_dict())
    _, best_loss, _, last_loss = logged(trainer, "eval_loss")
    rounding = {"int8": 0.02, "int4": 0.15}[weights]
    assert best_loss - last_loss > rounding
    assert trainer.evaluate()["eval_loss"] == pytest.approx(best_loss, abs=rounding)
    recorded = json.loads((tmp_path / "checkpoint-4/trainer_state.json").read_text())
    assert recorded["best_model_checkpoint"] == str(tmp_path / "checkpoint-4")


def test_a_full_disk_in_mid_save_spares_the_previous_checkpoint(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = At(8, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1])))
    try:
        with pytest.raises(OSError, match="disk full"):
            trained(tmp_path, with_={"callbacks": [fill]}, save_total_limit=1, **SAVING)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-5"]
    assert same(resumed(tmp_path, True, **SAVING).model, trained(tmp_path / "unbroken", **SAVING).model)


def test_what_a_kill_leaves_behind_is_ignored(tmp_path):
    unbroken = trained(tmp_path, **SAVING)
    (tmp_path / "_saving").mkdir()
    (tmp_path / "checkpoint-8").rename(tmp_path / "_saving/checkpoint-8")
    os.truncate(tmp_path / "_saving/checkpoint-8/model.safetensors", 100)
    assert same(resumed(tmp_path, True, **SAVING).model, unbroken.model)
    assert not (tmp_path / "_saving").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "trainer_state.json", "quzo_checkpoint.json"])
def test_a_truncated_checkpoint_is_refused_by_name_before_anything_is_loaded(name, tmp_path):
    trained(tmp_path, **SAVING)
    os.truncate(tmp_path / "checkpoint-8" / name, 100)
    trainer = trainer_for(tmp_path, **SAVING)
    before = snapshot(trainer.model)
    with pytest.raises(QuZOError, match=f"checkpoint-8/{name} is .*truncated"):
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-8"))
    assert same(before, trainer.model)
    assert logged(resumed(tmp_path, True, **SAVING), "step")[:8] == list(range(1, 9))


@pytest.mark.parametrize("other", [{"learning_rate": 1.0}, {"estimator": "qrge2"}, {"pending_rank": 4}])
def test_a_setting_that_resuming_would_ignore_is_refused_by_name(other, tmp_path):
    trained(tmp_path, **SAVING)
    with pytest.raises(QuZOError, match=f"was made with {next(iter(other))}="):
        resumed(tmp_path, tmp_path / "checkpoint-5", **SAVING, **other)


@pytest.mark.parametrize("name", ["quzo_checkpoint.json", "config.json"])
def test_a_newer_format_is_refused(name, tmp_path):
    trained(tmp_path, **SAVING)
    path = tmp_path / "checkpoint-8" / name
    path.write_text(re.sub(r'"format_version": \d', '"format_version": 9', path.read_text()))
    with pytest.raises(QuZOError, match=f"{name} has format version 9"):
        resumed(tmp_path, True, **SAVING)


def test_another_runs_checkpoint_is_refused(tmp_path):
    trained(tmp_path, **SAVING)
    for other, message in [
        ({"weights": "int4"}, "holds int8"),
        (RUNS["lora"], "no adapter"),
        ({"arch": "gpt2"}, "another"),
    ]:
        with pytest.raises(QuZOError, match=message):
            resumed(tmp_path, True, **SAVING, **other)


@pytest.mark.parametrize("run", ["probe int8", "lora"])
def test_a_checkpoint_resumes_on_the_same_model_bytes_wherever_they_lie(run, tmp_path):
    settings = {"model": save_tiny("llama", tmp_path / "base"), **SAVING, **RUNS[run]}
    unbroken = trained(tmp_path / "a", **settings)
    checkpoint = tmp_path / "a/checkpoint-5"
    for model in (shutil.copytree(tmp_path / "base", tmp_path / "moved"), quantize(tiny_model())):
        assert same(resumed(tmp_path / "b", checkpoint, **settings | {"model": model}).model, unbroken.model)
    other = tiny_model()
    other.model.norm.weight.data[0] += 1
    other.save_pretrained(tmp_path / "base")
    with pytest.raises(QuZOError, match="trained from another model"):
        resumed(tmp_path / "b", checkpoint, **settings)


def test_a_model_that_is_already_part_of_the_run_resumes_it(tmp_path):
    unbroken = trained(tmp_path / "a", **SAVING)
    end = snapshot(unbroken.model)
    for model in (load_model(tmp_path / "a/checkpoint-8"), unbroken.model):
        assert same(resumed(tmp_path / "b", tmp_path / "a/checkpoint-5", model=model, **SAVING).model, end)


def test_a_random_new_head_does_not_make_it_another_model(tmp_path):
    def settings():
        model = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
        return {"model": model, "with_": {"train_dataset": rows("roberta", head=True)}, **SAVING}

    save_tiny("roberta", tmp_path / "base")
    unbroken = trained(tmp_path / "a", **settings())
    assert same(unbroken.model, resumed(tmp_path / "b", tmp_path / "a/checkpoint-5", **settings()).model)


class Augmented(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] | {"input_ids": [int(torch.randint(40, 48, ())), *self.rows[index]["input_ids"][1:]]}


@pytest.mark.parametrize("form", [list, datasets.Dataset.from_list, Augmented])
def test_a_checkpoint_resumes_only_on_the_same_data(form, tmp_path):
    trained(tmp_path, with_={"train_dataset": form(rows())}, **SAVING)
    assert resumed(tmp_path, True, with_={"train_dataset": form(rows())}, **SAVING).state.global_step == 8
    edited = rows()
    edited[37]["input_ids"][1] += 1
    for other in (edited, rows(count=63), rows()[::-1]):
        with pytest.raises(QuZOError, match="trained on other data"):
            resumed(tmp_path, True, with_={"train_dataset": form(other)}, **SAVING)
    resumed(tmp_path, True, with_={"train_dataset": form(edited)}, ignore_data_skip=True, **SAVING)


def test_a_stored_checkpoint_knows_its_model_and_its_data_again(tmp_path):
    stored = ROOT / "tests/stored"
    checkpoint = shutil.copytree(stored / "checkpoint-v2", tmp_path / "checkpoint-3")
    settings = {"model": stored / "v2/model", "max_steps": 4}
    assert logged(resumed(tmp_path, checkpoint, **settings), "step")[:4] == [1, 2, 3, 4]
    with pytest.raises(QuZOError, match="trained on other data"):
        resumed(tmp_path, checkpoint, with_={"train_dataset": rows()[::-1]}, **settings)
