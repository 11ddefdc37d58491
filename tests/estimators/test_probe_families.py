import pytest
import transformers as hf
from runs import gain, rows, trainer_for
from tiny import tiny_model

LINEAR = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
LINEAR |= {"head_dim": 16, "num_key_value_heads": 2, "layer_types": ["full_attention", "linear_attention"]}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
FAMILIES = {
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64, "init_std": 0.08},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 128, "init_std": 0.08},
    "falcon": {},
    "bloom": {},
    "mamba": {},
    "lfm2": {"layer_types": ["full_attention", "conv"], "num_key_value_heads": 2},
    "qwen3_5_text": LINEAR,
    "qwen3_next": LINEAR | EXPERTS,
    "mixtral": {"num_key_value_heads": 2, "num_local_experts": 4},
    "deberta-v2": {},
    "t5": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_probe_learns_on_each_family(family, tmp_path):
    like = {"deberta-v2": "bert", "t5": "t5"}.get(family, "llama")
    model = tiny_model(family, hf.AutoModelForMaskedLM if like == "bert" else None, **FAMILIES[family])
    trainer = trainer_for(tmp_path, like, model=model, max_steps=10, learning_rate=4)
    assert gain(trainer) > 0.15
    assert trainer.estimator.name == "probe"


def test_probe_learns_in_the_decoder_of_bart(tmp_path):
    sizes = FAMILIES["bart"] | {"encoder_ffn_dim": 128}
    model = tiny_model("bart", hf.AutoModelForSeq2SeqLM, **sizes)
    data = dict.fromkeys(("train_dataset", "eval_dataset"), rows("t5"))
    trainer = trainer_for(tmp_path, model=model, with_=data, learning_rate=4)
    assert gain(trainer) > 0.15
    assert trainer.estimator.name == "probe"
