import json
import shutil

import pytest
import torch
from runs import same
from tiny import save_tiny, tiny_tokenizer

from hf_quzo import QuZOError, load_model
from hf_quzo.blackbox import PromptGenerator, Provider, pretrain


def test_scores_are_the_models_likelihoods_after_the_generated_prompt(provider, generator, base):
    model, prompter, encode = load_model(base), PromptGenerator.load(generator), tiny_tokenizer().encode
    z, embed, context = torch.linspace(-1, 1, 500), model.get_input_embeddings(), torch.tensor(encode("Good?"))
    expected = []
    with torch.no_grad():
        prompt = prompter(embed(context).mean(0, keepdim=True), z)[0]
        for answer in map(torch.tensor, map(encode, (" a", " b", " never"))):
            logits = model(inputs_embeds=torch.cat([prompt, embed(context), embed(answer)])[None]).logits[0]
            expected.append(float(logits[-len(answer) - 1 : -1].log_softmax(1).gather(1, answer[:, None]).mean()))
    inputs = [
        {"text": "A much longer text first", "candidates": ["x"]},
        {"text": "Good?", "candidates": ["a", "b", "never"]},
    ]
    assert prompt.shape == (10, 64)
    assert provider.score([z.tolist()], inputs)[0][1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("method", "steps"), [("backprop", 20), ("forward", 80)])
def test_pretraining_lowers_the_loss_and_leaves_the_model_alone(method, steps, base, tmp_path):
    choices = [{"question": "Which?", "choices": ["this", "that"], "answer": "this"}] * 2
    results = pretrain(
        base, [choices, [{"prompt": "Say", "completion": "so"}]], tmp_path, method=method, max_steps=steps, quiet=True
    )
    assert results["last_loss"] < results["first_loss"]
    opened = Provider.open(tmp_path)
    assert same(opened.model.language_model, load_model(base))
    assert opened.model.generator.z0.any()
    with pytest.raises(QuZOError, match="holds a generator"):
        pretrain(base, [choices], tmp_path)


def test_another_model_or_a_newer_format_is_refused(generator, tmp_path):
    with pytest.raises(QuZOError, match="is not the model"):
        Provider.open(generator, save_tiny("llama", tmp_path / "other", seed=1))
    record = shutil.copytree(generator, tmp_path / "copy") / "generator.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 2}))
    with pytest.raises(QuZOError, match="format version 2"):
        Provider.open(tmp_path / "copy")
