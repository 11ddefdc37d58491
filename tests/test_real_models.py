"""A few steps on pretrained models, which have what tiny ones lack: outliers, sinks and real tokenizers."""

import pytest
from huggingface_hub import snapshot_download
from processes import ROOT

from hf_quzo import workflow
from hf_quzo.tasks import read_table


@pytest.mark.parametrize(
    ("name", "weights"),
    [("HuggingFaceTB/SmolLM2-135M", "int4"), ("distilbert/distilgpt2", "int8"), ("FacebookAI/roberta-base", "int8")],
)
def test_a_pretrained_model_learns_the_demo_in_a_few_steps(name, weights, tmp_path):
    try:
        folder = snapshot_download(
            name, allow_patterns=["*.json", "merges.txt", "model.safetensors"], ignore_patterns="*/*"
        )
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    rows = read_table(ROOT / "examples/data/tickets.csv").rows
    results = workflow.train(
        folder, rows[60:], tmp_path, eval_data=rows[:60], weights=weights, max_steps=16, quiet=True
    )
    assert results["estimator"] == "probe"
    assert results["after"]["accuracy"] > max(results["before"]["accuracy"] + 0.1, 0.5)
