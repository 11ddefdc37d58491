"""`quzo train --reward`."""

import json

import pytest
from gguf_files import CHATML, write_file
from tiny import save_tiny

from hf_quzo import QuZOError, workflow
from hf_quzo.cli import main
from hf_quzo.tasks import TaskOptions, infer_task, load_task, read_splits
from hf_quzo.tasks.reward_calls import RewardCalls
from hf_quzo.tasks.reward_specs import load_reward

ROWS = [{"Question": f"{n}?", "Answer": "7"} for n in range(40)]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def rewards(spec, texts, **columns):
    rows = [{"prompt": "?", **columns}] * len(texts)
    return RewardCalls(load_reward(spec, "Answer"), None).call(rows, texts)[0]


def test_the_built_in_rewards(tmp_path):
    assert rewards("exact", [" 7\n", "seven", "7.", "It is 7"], Answer=["7", "seven"]) == [1, 1, 0, 0]
    assert rewards("f1", ["red fox", "fox", "dog"], Answer="red fox") == pytest.approx([1, 2 / 3, 0])
    assert rewards(r"regex:\d+:\d+", ["10:30", " 1:2 ", "at 10:30"]) == [1, 1, 0]
    texts = ['{"n": 1}', '{"n": "1"}', "1", '{"n": NaN}', '{"n": 1} and', "[" * 10**5]
    assert rewards("json", texts) == [1, 1, 0, 0, 0, 0]
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), encoding="utf-8-sig")
    assert rewards(f"json:{tmp_path / 'schema.json'}", texts) == [1, 0.5, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("spec", "content", "message"),
    [
        ("exactly", "", "takes exact, f1"),
        ("regex:(", "", "not a regular expression"),
        ("r.py", "", "Name the function"),
        ("other.py:f", "", "no file other.py"),
        ("r.py:f", "def g(): ...", "no function 'f'. It has: .?g"),
        ("r.py:f", "def f(:", "failed to load: SyntaxError"),
        ("json:r.py", '{"type": "nothing"}', "not a JSON schema"),
        ("json:r.py", '{"$ref": "other.json"}', "does not hold"),
    ],
)
def test_a_reward_that_cannot_be_used_is_named(spec, content, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "r.py").write_text(content)
    with pytest.raises(QuZOError, match=message):
        rewards(spec, ["{}"])


def test_a_prompt_never_holds_its_answer_and_needs_none():
    chat = [{"role": "user", "content": "1?"}, {"role": "assistant", "content": "7"}]
    forms = [(ROWS, "exact", "0?"), ([{"messages": chat}], "exact", chat[:1]), ([{"text": "a b c"}], "json", "a b c")]
    for rows, reward, prompt in forms:
        example = infer_task(read_splits(rows)[0], TaskOptions(reward=reward)).example(rows[0])
        assert (example.columns["prompt"], "7" in str(example.prompt)) == (prompt, False)
    with pytest.raises(QuZOError, match="needs right answers"):
        infer_task(read_splits([{"prompt": "a"}])[0], TaskOptions(reward="exact"))
    with pytest.raises(QuZOError, match="go with --reward"):
        TaskOptions(beta=0.1)


def test_a_gguf_file_is_tuned_on_the_users_function(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    write_file(tmp_path / "base.gguf", metadata={"tokenizer.chat_template": CHATML})
    (tmp_path / "rows.csv").write_text("Question;Answer\n" + "".join(f"{n}?;n\n" for n in range(40)))
    source = "def near(completions, Answer):\n    return [float(c == a) for c, a in zip(completions, Answer)]\n"
    (tmp_path / "mine.py").write_text(source)
    command = "train --model base.gguf --data rows.csv --output_dir out --reward mine.py:near --reward exact"
    command += " --reward_weights 1 2 --beta 0.01 --max_steps 8 --batch_size 4 --num_generations 32"
    command += " --max_completion_length 1 --learning_rate 4"
    main(command.split())
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["before"]["reward"] < results["after"]["reward"] == 1 + 2
    assert workflow.predict("out/model.gguf", [{"Question": "99?"}], quiet=True)[0]["prediction"] == "n"
    assert load_task("out").kind == "generation"
    assert not any(b"mine.py" in (tmp_path / "out" / name).read_bytes() for name in results["files"])

    (tmp_path / "mine.py").write_text(source.replace("==", "!="))
    capsys.readouterr()
    assert main(command.split()) == 2
    assert "already holds a finished run" in capsys.readouterr().err


def test_any_model_can_be_scored_by_a_reward(tmp_path):
    scores = workflow.evaluate(save_tiny("llama", tmp_path), ROWS[:4], reward="regex:.*", max_new_tokens=2, quiet=True)
    assert (scores["reward"], scores["rows"]) == (1, 4)
