"""What the Hub answers, through a transport that never leaves the process."""

import shutil

import httpx2
import huggingface_hub
import peft
import pytest
import torch
from huggingface_hub.utils._http import default_client_factory
from runs import trainer_for
from tiny import logits_of, save_tiny, tiny_model, tiny_tokenizer

from hf_quzo import QuZOError, load_model, quantize, workflow
from hf_quzo.formats import export_gguf


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`you/NAME` is at its last commit in the folder NAME/0, NAME/1 and so on. Yields replies to send instead."""
    faults = {}

    def answer(request):
        _, owner, name, *rest = request.url.path.split("/")
        if fault := faults.get(rest[-1]) or faults.get(name):
            return fault
        if owner == "api":
            return httpx2.Response(404)
        latest = max(int(path.name) for path in (tmp_path / name).iterdir())
        commit = latest if rest[1] == "main" else int(rest[1])
        path = tmp_path.joinpath(name, str(commit), *rest[2:])
        headers = {"X-Repo-Commit": f"{commit:040}", "ETag": f"{commit}{path.name}".encode().hex()[:40]}
        if not path.is_file():
            return httpx2.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        return httpx2.Response(200, headers=headers, content=path.read_bytes())

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("time.sleep", lambda _: None)
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(answer)))
    save_tiny("llama", tmp_path / "base/0")
    yield faults
    huggingface_hub.set_client_factory(default_client_factory)


@pytest.fixture
def adapter(hub, tmp_path):
    lora = {"peft_config": peft.LoraConfig(target_modules="all-linear")}
    trainer = trainer_for(tmp_path / "adapter/0", model="you/base", weights="int4", with_=lora, max_steps=1)
    trainer.train()
    trainer.save_model()
    return trainer.model


def test_an_adapter_gets_the_revision_of_the_base_that_it_was_trained_on(adapter, tmp_path):
    save_tiny("llama", tmp_path / "base/1", seed=1)
    shutil.rmtree(tmp_path / "cache")
    assert torch.equal(logits_of(load_model("you/adapter")), logits_of(adapter))


@pytest.mark.parametrize("file", ["quzo_base.json", "adapter_config.json"])
def test_a_failing_hub_is_not_taken_for_a_missing_file(file, adapter, hub):
    hub[file] = httpx2.Response(503)
    with pytest.raises(QuZOError, match=f"Could not fetch {file}"):
        load_model("you/adapter")


def test_a_cached_model_opens_without_the_hub(adapter, hub, monkeypatch):
    load_model("you/adapter")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub["adapter"] = hub["base"] = httpx2.Response(503)
    assert torch.equal(logits_of(load_model("you/adapter")), logits_of(adapter))


def test_a_gated_model_says_how_to_log_in(hub):
    hub["gated"] = httpx2.Response(401, headers={"X-Error-Code": "GatedRepo"})
    rows = [{"text": "a", "label": label} for label in "xy"]
    for attempt in (load_model, lambda name: workflow.train(name, rows, dry_run=True)):
        with pytest.raises(QuZOError, match=r"gated model.*hf auth login"):
            attempt("you/gated")


def test_a_mirrors_bare_404_is_a_missing_file(hub):
    hub["adapter_config.json"] = httpx2.Response(404)
    assert load_model("you/base").name_or_path == "you/base"


def test_a_gguf_file_is_found_by_its_type_or_as_the_result_of_a_run(hub, tmp_path, monkeypatch):
    export_gguf(quantize(tiny_model(), "int4"), tiny_tokenizer(), tmp_path / "run/0")
    names = ["m-Q4_1.gguf", "m-Q8_0.gguf", "mmproj-Q4_1.gguf"]
    (tmp_path / "files/0").mkdir(parents=True)
    shutil.copy(tmp_path / "run/0/model.gguf", tmp_path / "files/0" / names[0])
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: names)
    assert torch.equal(logits_of(load_model("you/files:q4_1")), logits_of(load_model("you/run")))
    with pytest.raises(QuZOError, match=r"It has: m-Q4_1\.gguf, m-Q8_0\.gguf"):
        load_model("you/files:Q6_K")
