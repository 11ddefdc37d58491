"""Tiny models with random weights, and a byte-level tokenizer for them, built on the spot."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

ARCHITECTURES = ("llama", "gpt2", "roberta", "bert", "t5")
SPECIAL = ["<s>", "<pad>", "</s>", "<mask>"]
VOCABULARY = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
IDS = {"vocab_size": len(VOCABULARY), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def tiny_config(arch, width=64, layers=2, **overrides):
    encoder = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    encoder |= {"num_attention_heads": 4, "max_position_embeddings": 514, "initializer_range": 0.08}
    settings = {
        "llama": encoder | {"num_key_value_heads": 2, "tie_word_embeddings": True},
        "gpt2": {"n_embd": width, "n_layer": layers, "n_head": 4, "n_positions": 512, "initializer_range": 0.08},
        "t5": {"d_model": width, "d_ff": 2 * width, "d_kv": 16, "num_heads": 4, "num_layers": layers}
        | {"decoder_start_token_id": 1},
    }.get(arch, encoder)
    return hf.AutoConfig.for_model(arch, **settings | IDS | overrides)


def tiny_model(arch="llama", auto_class=None, seed=0, **overrides):
    usual = {"roberta": hf.AutoModelForMaskedLM, "bert": hf.AutoModelForMaskedLM, "t5": hf.AutoModelForSeq2SeqLM}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return (
            (auto_class or usual.get(arch, hf.AutoModelForCausalLM)).from_config(tiny_config(arch, **overrides)).eval()
        )


def tiny_tokenizer(arch="llama"):
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(VOCABULARY)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    masked = arch in ("roberta", "bert")
    if masked or arch == "t5":
        single = "<s> $A </s>" if masked else "$A </s>"
        core.post_processor = processors.TemplateProcessing(single=single, special_tokens=[("<s>", 0), ("</s>", 2)])
    tokens = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
    extra = {"mask_token": "<mask>"} if masked else {"chat_template": CHAT_TEMPLATE}
    names = ["input_ids", "attention_mask"]
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, model_max_length=512, model_input_names=names, **tokens, **extra
    )


def save_tiny(arch, folder, **overrides):
    tiny_model(arch, **overrides).save_pretrained(folder)
    tiny_tokenizer(arch).save_pretrained(folder)
    return str(folder)


def tiny_batch(arch="llama", rows=4, length=12, seed=0):
    """Random tokens, right-padded to different lengths, with labels on a few positions."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(len(SPECIAL), len(VOCABULARY), (rows, length), generator=generator)
    lengths = length - torch.arange(rows) % 3
    mask = torch.arange(length) < lengths[:, None]
    scored = mask & (torch.arange(length) >= lengths[:, None] - 2)
    labels = ids[:, :3].clone() if arch == "t5" else ids.where(scored, -100)
    return {"input_ids": ids.where(mask, 1), "attention_mask": mask.long(), "labels": labels}


def logits_of(model, arch="llama"):
    """Logits on a fixed batch, for comparing two models."""
    with torch.no_grad():
        return model(**tiny_batch(arch)).logits
