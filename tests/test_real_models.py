"""A few steps on pretrained models, which have what tiny ones lack: outliers, sinks and real tokenizers."""

import pytest
from huggingface_hub import snapshot_download
from processes import ROOT

from hf_quzo import load_model, load_tokenizer, workflow
from hf_quzo.tasks import read_table
from hf_quzo.training.anchors import is_chat_model


def downloaded(name):
    try:
        patterns = ["*.json", "*.jinja", "merges.txt", "model.safetensors"]
        return snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


@pytest.mark.parametrize(
    ("name", "weights"),
    [("HuggingFaceTB/SmolLM2-135M", "int4"), ("distilbert/distilgpt2", "int8"), ("FacebookAI/roberta-base", "int8")],
)
def test_a_pretrained_model_learns_the_demo_in_a_few_steps(name, weights, tmp_path):
    folder = downloaded(name)
    rows = read_table(ROOT / "examples/data/tickets.csv").rows
    results = workflow.train(
        folder, rows[60:], tmp_path, eval_data=rows[:60], weights=weights, max_steps=16, quiet=True
    )
    assert results["estimator"] == "probe"
    assert results["after"]["accuracy"] > max(results["before"]["accuracy"] + 0.1, 0.5)
    if "roberta" not in name:  # which does not read from left to right
        assert 2 < results["general_loss"]["after"] < results["general_loss"]["before"] + 0.2


def test_a_base_model_with_a_chat_template_is_not_taken_for_a_chat_model():
    tokenizer = load_tokenizer(downloaded("HuggingFaceTB/SmolLM2-135M-Instruct"))
    assert not is_chat_model(load_model(downloaded("HuggingFaceTB/SmolLM2-135M")), tokenizer)


def test_a_gguf_assistant_learns_facts_and_keeps_its_other_answers(tmp_path):
    workflow.export(downloaded("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "base", format="gguf", quiet=True)
    chats = read_table(ROOT / "examples/data/company_chats.jsonl").rows
    facts = [chat for chat in chats if any(name in str(chat) for name in ("Varnham", "Ludlow"))]
    results = workflow.train(
        tmp_path / "base/model.gguf",
        facts,
        tmp_path / "out",
        eval_data=facts,
        max_steps=14,
        batch_size=8,
        save_strategy="no",
        quiet=True,
    )
    assert results["kept"] == "tuned"
    assert results["after"]["f1"] > 0.8
    assert results["ordinary"]["divergence"] < 0.2
    assert results["ordinary"]["answers_kept"] > 0.5
