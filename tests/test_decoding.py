import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import tiny_model, tiny_tokenizer

from hf_quzo.modeling import batch_sizes, decoding
from hf_quzo.modeling.decoding import decode
from hf_quzo.modeling.packing import CAUSAL_FAMILIES
from hf_quzo.quant.kernels import cpu
from hf_quzo.quant.randomness import Stream
from hf_quzo.training.sampling import complete

PROMPTS = [[5, 6, 7, 8, 9, 4], [9], [5, 6, 9, 8], [5, 6, 7, 8, 9, 4], [5, 6, 7], [4, 6, 7, 30, 31, 32, 33, 34, 35]]
DISTINCT = 3 + 1 + 2 + 1 + 3 + 9  # a prompt that is there twice still reads its last token
SMALL_HEADS = {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 4}


def is_over(tokens):
    return tokens[-1] % 4 == 0


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(decoding, "TOKENS_IN_A_PASS", 4)
    monkeypatch.setattr(decoding, "USUAL_LENGTH", 1)


def assert_decodes_as_whole_passes_do(model, tolerance=1e-4):
    seen = [[] for _ in PROMPTS]

    def choose(logits, rows):
        for row, own in zip(rows, logits, strict=True):
            seen[row].append(own)
        return logits.argmax(1)

    completions = decode(model, PROMPTS, 7, is_over, choose)
    for prompt, completion, logits in zip(PROMPTS, completions, seen, strict=True):
        expected = model(input_ids=torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        torch.testing.assert_close(torch.stack(logits), expected, atol=tolerance, rtol=tolerance)
        assert completion == expected.argmax(1).tolist()
        assert not any(is_over([token]) for token in completion[:-1])
        assert is_over(completion) or len(completion) == 7


@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize("name", [*CAUSAL_FAMILIES, "opt"])
def test_each_token_is_chosen_from_the_models_own_logits(name, has_kernel, monkeypatch):
    monkeypatch.setattr(cpu, "lanes", cpu.lanes if has_kernel else list)
    sizes = {} if name in ("gpt2", "gpt_neox", "opt") else SMALL_HEADS
    assert_decodes_as_whole_passes_do(tiny_model(name, **sizes))


@pytest.mark.parametrize("has_kernel", [True, False])
def test_a_large_cache_is_kept_in_half_precision(has_kernel, monkeypatch):
    model = tiny_model()
    whole = batch_sizes.cache_bytes(model)
    monkeypatch.setattr(cpu, "lanes", cpu.lanes if has_kernel else list)
    monkeypatch.setattr(batch_sizes, "LARGE_CACHE", 0)
    assert batch_sizes.cache_bytes(model) == whole / 2
    assert_decodes_as_whole_passes_do(model, 5e-3)
    with pytest.raises(AssertionError):
        assert_decodes_as_whole_passes_do(model, 1e-5)


def test_an_adapter_takes_part():
    assert_decodes_as_whole_passes_do(get_peft_model(tiny_model(), LoraConfig(init_lora_weights=False)).eval())


def test_shared_starts_padding_and_ended_rows_are_not_computed():
    model = tiny_model()
    counts = []
    model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].shape[:2].numel()))
    completions = decode(model, PROMPTS, 7, is_over)
    assert len(set(map(len, completions))) > 1
    assert sum(counts) == DISTINCT + sum(len(completion) - 1 for completion in completions)


@pytest.mark.parametrize("truncation", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
def test_sampling_that_is_cut_down_to_one_token_is_greedy(truncation):
    given = (tiny_model(), tiny_tokenizer(), PROMPTS, 5)
    assert complete(*given, stream=Stream(), **truncation) == complete(*given) != complete(*given, stream=Stream())


def test_a_further_end_token_ends_its_row_and_leaves_the_others_samples_alone():
    given = (tiny_model(), tiny_tokenizer(), PROMPTS, 5)
    whole = complete(*given, stream=Stream())
    end = whole[2][1]
    expected = [row[: row.index(end) + 1] if end in row else row for row in whole]
    assert complete(*given, stream=Stream(), ends=[end]) == expected != whole
