"""What the Hub answers, through a transport that never leaves the process."""

import shutil

import httpx2
import huggingface_hub
import peft
import pytest
import torch
from gguf_files import write_file
from huggingface_hub.utils._http import default_client_factory
from runs import trainer_for
from tiny import logits_of, save_tiny

from hf_quzo import QuZOError, load_model, workflow
from hf_quzo.repositories import find_gguf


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


@pytest.fixture
def files(hub, tmp_path, monkeypatch):
    """`you/m-GGUF`, of whose files only the Q4_K_M one can be fetched. Like many, it also holds a config."""
    (tmp_path / "m-GGUF/0").mkdir(parents=True)
    (tmp_path / "m-GGUF/0/config.json").write_text("{}")
    names = ["config.json", "m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-Q4_K_M.gguf"]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: names)
    return write_file(tmp_path / "m-GGUF/0/m-Q4_K_M.gguf")


@pytest.mark.parametrize(
    "name",
    [
        "you/m-GGUF",
        "you/m-GGUF:q4_k_m",
        "hf.co/you/m-GGUF",
        "hf.co/you/m-GGUF:latest",
        "hf.co/you/m-GGUF:Q4_K_M",
        "https://huggingface.co/you/m-GGUF/blob/main/m-Q4_K_M.gguf",
    ],
)
def test_a_gguf_file_is_found_as_people_name_it_and_then_without_a_network(name, files, monkeypatch):
    def no_network(*_, **__):
        raise httpx2.ConnectError("no network")

    assert find_gguf(name).read_bytes() == files.read_bytes()
    monkeypatch.setattr(huggingface_hub, "list_repo_files", no_network)
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(no_network)))
    assert find_gguf(name).read_bytes() == files.read_bytes()
    with pytest.raises(QuZOError, match="not in the cache"):
        find_gguf("you/other:Q4_K_M")


def test_a_missing_type_is_named_with_those_that_are_there(files):
    with pytest.raises(QuZOError, match=r"It has: m-Q4_K_M\.gguf, m-Q8_0\.gguf"):
        load_model("you/m-GGUF:Q6_K")


def test_a_run_on_a_gguf_file_and_a_folder_with_one_open_by_their_names(files, tmp_path):
    load_model(files).save_pretrained(tmp_path / "run/0")
    (files.parent / "config.json").unlink()
    assert torch.equal(logits_of(load_model("you/run")), logits_of(load_model(files.parent)))
