import itertools
import json
import random
import shutil
from pathlib import Path

import platformdirs
import pytest
import torch
from processes import ROOT
from runs import same
from tiny import save_tiny, tiny_tokenizer

from hf_quzo import QuZOError, load_model
from hf_quzo.blackbox import PromptGenerator, Provider, predict, pretrain
from hf_quzo.blackbox.pool import read_pool
from hf_quzo.blackbox.provider.deep import TASK_DISTANCE
from hf_quzo.blackbox.provider.synthetic_tasks import GivenTask, families_of
from hf_quzo.tasks import Example, TaskOptions
from hf_quzo.tasks.template import Prompt


def test_scores_are_the_models_likelihoods_after_a_generated_prefix(prefix_provider, base):
    model = load_model(base)
    prompter = prefix_provider.model.generator
    encode = tiny_tokenizer().encode
    z = torch.linspace(-1, 1, 500)
    embed = model.get_input_embeddings()
    context = torch.tensor(encode("Good?"))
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
    assert prefix_provider.score([z.tolist()], inputs)[0][1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("layout", ["deep", "prefix"])
@pytest.mark.parametrize(("method", "steps"), [("backprop", 20), ("forward", 80)])
def test_pretraining_lowers_the_loss_and_leaves_the_model_alone(method, steps, layout, base, tmp_path):
    choices = [{"question": "Which?", "choices": ["this", "that"], "answer": "this"}] * 2
    tasks = [choices, [{"prompt": "Say", "completion": "so"}]]
    results = pretrain(base, tasks, tmp_path, method=method, layout=layout, max_steps=steps, quiet=True)
    assert results["last_loss"] < results["first_loss"]
    opened = Provider.open(tmp_path)
    assert same(opened.model.language_model, load_model(base))
    assert (opened.info()["layout"], any(opened.info()["z0"])) == (layout, layout == "prefix")
    with pytest.raises(QuZOError, match="holds a generator"):
        pretrain(base, [choices], tmp_path)


def test_stage_one_gives_each_task_an_axis_that_steers_towards_it(base, tmp_path):
    """The two tasks contradict each other, so no one prompt could serve both."""
    texts = [f"{index} {'++++' if index % 2 else '----'}" for index in range(40)]
    tasks = [[{"text": text, "label": words[i % 2]} for i, text in enumerate(texts)] for words in ("ab", "ba")]
    pretrain(base, [(rows, TaskOptions(template="{text}=")) for rows in tasks], tmp_path, max_steps=20, quiet=True)
    inputs = [{"text": f"{text}=", "candidates": ["a", "b"]} for text in texts]
    vectors = [[0.0] * 500, *(TASK_DISTANCE * torch.eye(500)[:2]).tolist()]
    scores = torch.tensor(Provider.open(tmp_path).score(vectors, inputs))
    margins = scores[..., 1] - scores[..., 0]
    untuned, first, second = margins[:, 1::2].mean(1) - margins[:, ::2].mean(1)
    assert first - 0.05 > untuned > second + 0.05


def test_synthetic_tasks_have_true_labels_and_axes_after_the_given_ones():
    words = ("x", "y", "z")
    rows = [Example(Prompt(("", ""), (" ".join([f"w{i}"] * 9),)), words, i % 3) for i in range(30)]
    classes, _, pairs = families_of([GivenTask(rows, True), GivenTask(rows[:1], False)], random.Random(0))
    assert sorted([*classes.axes, 1, *pairs.axes]) == list(range(11))
    made = [[wording(row) for row in rows[:3]] for wording in classes.axes.values()]
    labellings = [(task[0].candidates, tuple(row.gold for row in task)) for task in made]
    assert labellings[0] == (words, (0, 1, 2))
    assert len(set(labellings)) == 7
    for pair in itertools.islice(pairs.draw(random.Random(0)), 50):
        assert pair.gold == (pair.prompt.values[0] == pair.prompt.values[1])


def test_another_model_or_a_newer_format_is_refused(generator, tmp_path):
    with pytest.raises(QuZOError, match="is not the model"):
        Provider.open(generator, save_tiny("llama", tmp_path / "other", seed=1))
    record = shutil.copytree(generator, tmp_path / "copy") / "generator.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 3}))
    with pytest.raises(QuZOError, match="format version 3"):
        Provider.open(tmp_path / "copy")


def test_a_generator_holds_no_path_and_no_row_and_still_finds_its_model(
    generator, base, provider, monkeypatch, tmp_path
):
    content = b"".join(path.read_bytes() for path in generator.iterdir())
    assert str(Path(base).parent).encode() not in content
    assert b"item 1" not in content
    assert provider.public_texts() == []
    moved = shutil.copytree(generator, tmp_path / "moved")
    assert Provider.open(moved).fingerprint == provider.fingerprint

    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / "another machine")
    with pytest.raises(QuZOError, match="--model"):
        Provider.open(moved)
    assert Provider.open(moved, base).fingerprint == provider.fingerprint


def test_a_provider_publishes_just_the_texts_that_it_names(base, private_rows, tmp_path):
    news = [{"id": 7 + n, "sentence": f"Shares rose by {n} points today", "label": "ab"[n % 2]} for n in range(4)]
    questions = [{"question": "Which is wet?", "choices": ["rain", "sand"], "answer": "rain"}]
    pretrain(base, [private_rows], tmp_path, public_data=[news, questions], max_steps=1, quiet=True)
    expected = [{"fields": [row["sentence"]], "options": []} for row in news]
    expected.append({"fields": ["Which is wet?"], "options": ["rain", "sand"]})
    assert Provider.open(tmp_path).public_texts() == expected

    PromptGenerator.load(tmp_path).save(tmp_path)
    assert Provider.open(tmp_path).public_texts() == []


def test_a_pool_that_is_damaged_or_too_large_is_refused(generator, tmp_path):
    folder = shutil.copytree(generator, tmp_path / "copy")
    for content in ("[", '{"format_version": 1, "texts": [{"fields": "text", "options": []}]}'):
        (folder / "public_texts.json").write_text(content)
        with pytest.raises(QuZOError, match="damaged"):
            Provider.open(folder)
    with pytest.raises(QuZOError, match="limit of 20,000"):
        read_pool([[{"text": "a"}] * 20_001])


def test_stage_one_leaves_out_a_row_that_is_too_long_and_says_so(base, private_rows, tmp_path, capsys):
    long_row = {"text": "x" * 600, "label": "up"}
    pretrain(base, [[*private_rows[:20], long_row]], tmp_path / "with", max_steps=2)
    assert "Left out  1 of 21 rows" in capsys.readouterr().out
    pretrain(base, [private_rows[:20]], tmp_path / "without", max_steps=2, quiet=True)
    assert Provider.open(tmp_path / "with").fingerprint == Provider.open(tmp_path / "without").fingerprint


def test_a_stored_pool_opens_with_its_generator(monkeypatch):
    monkeypatch.chdir(ROOT / "tests/stored/v3/blackbox")
    opened = Provider.open("generator")
    assert opened.public_texts() == [
        {"fields": ["Café prices rose."], "options": []},
        {"fields": ["Which is wet?"], "options": ["rain", "sand"]},
    ]
    assert predict(opened, "vector", [{"text": "good"}], quiet=True)[0]["prediction"] in ("a", "b")
