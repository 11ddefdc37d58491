import pytest
import torch
import transformers as hf
from tiny import IDS, tiny_model, tiny_tokenizer

from hf_quzo import QuZOError
from hf_quzo.blackbox import DeepPromptGenerator, PromptGenerator, Provider, pretrain
from hf_quzo.blackbox.provider import branches

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
WINDOWED = SIZES | IDS | {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 6, "initializer_range": 0.2}
INPUTS = [
    {"text": "A text that is longer than a window", "candidates": ["a", "b", "never", "nevez"]},
    {"text": "?", "candidates": ["so", "x"]},
    {"text": "Good?", "candidates": ["quite so"]},
]


def model_of(arch):
    if arch in ("llama", "gpt2"):
        return tiny_model(arch, layers=3)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(arch, **WINDOWED)).eval()


@torch.no_grad()
def logits_by_hand(model, generator, z, context, answer):
    """One plain pass. Without `z`, it is the model alone."""
    blocks = model.transformer.h if hasattr(model, "transformer") else model.model.layers
    hooks = []
    if z is not None:
        prompt = generator(model.get_input_embeddings()(torch.tensor(context)).mean(0, keepdim=True), z)[0]
        steered = (torch.arange(len(context + answer)) >= len(context) - 1)[:, None]
        for block, row in zip(blocks[generator.first_block :], prompt, strict=False):
            hooks.append(block.register_forward_pre_hook(lambda _, x, row=row: (x[0] + steered * row, *x[1:])))
    logits = model(torch.tensor([context + answer])).logits[0, len(context) - 1 :]
    for hook in hooks:
        hook.remove()
    return logits


def scores_by_hand(model, generator, z, item):
    context, *answers = map(tiny_tokenizer().encode, [item["text"], *(f" {word}" for word in item["candidates"])])
    tables = [logits_by_hand(model, generator, z, context, answer).log_softmax(1) for answer in answers]
    return [float(table[range(len(answer)), answer].mean()) for table, answer in zip(tables, answers, strict=True)]


@pytest.mark.parametrize(
    ("arch", "line"), [("llama", 512), ("llama", 7), ("gpt2", 512), ("mistral", 512), ("gemma2", 512)]
)
def test_vectors_that_share_a_reading_score_as_they_would_alone(arch, line, monkeypatch):
    monkeypatch.setattr(branches, "MAX_LINE", line)
    model = model_of(arch)
    vectors = [torch.zeros(500), torch.linspace(-1, 1, 500), 9 * torch.eye(500)[0]]
    generator = DeepPromptGenerator.for_model(model)
    found = Provider(model, tiny_tokenizer(), generator).score([z.tolist() for z in vectors], INPUTS)
    for z, by_input in zip([None, *vectors[1:]], found, strict=True):
        for item, scores in zip(INPUTS, by_input, strict=True):
            assert scores == pytest.approx(scores_by_hand(model, generator, z, item), abs=1e-4)
    assert found[1][0] != pytest.approx(found[0][0], abs=1e-2)


def test_a_text_is_read_once_for_a_whole_population(provider):
    read = []
    text = "x" * 100
    block = provider.model.language_model.model.layers[0]
    with block.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].shape[:2].numel())):
        provider.score([[index / 20] * 500 for index in range(20)], [{"text": text, "candidates": ["a", "b"]}])
    assert sum(read) == 99 + 20 * 2


def test_z0_of_a_trained_generator_is_no_prompt_at_all(provider):
    generator = provider.model.generator
    assert not generator(torch.ones(2, 64), torch.tensor(provider.info()["z0"])).any()


def test_generation_is_steered_as_scoring_is():
    model = model_of("llama")
    tokenizer = tiny_tokenizer()
    z = torch.linspace(-2, 2, 500)
    generator = DeepPromptGenerator.for_model(model)
    context = tokenizer.encode("Say")
    expected = []
    for _ in range(6):
        expected.append(int(logits_by_hand(model, generator, z, context, expected)[-1].argmax()))
    prompted = Provider(model, tokenizer, generator).model
    assert prompted.continuation(z, context, 6, 1) == expected != prompted.continuation(0 * z, context, 6, 1)


def test_a_model_without_standard_attention_gets_a_prefix(private_rows, tmp_path):
    config = hf.AutoConfig.for_model("bloom", hidden_size=32, n_layer=2, n_head=4, **IDS)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "bloom")
    tiny_tokenizer().save_pretrained(tmp_path / "bloom")
    with pytest.raises(QuZOError, match="Use the prefix layout"):
        pretrain(tmp_path / "bloom", [private_rows], tmp_path / "out", layout="deep", quiet=True)
    pretrain(tmp_path / "bloom", [private_rows], tmp_path / "out", max_steps=1, quiet=True)
    assert PromptGenerator.load(tmp_path / "out").layout == "prefix"
