import peft
import pytest
import torch
import transformers as hf
from runs import codes, gain, rows, trained, trainer_for
from tiny import logits_of, save_tiny

from hf_quzo import QuZOError, load_model, merge_adapter

LORA = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
OTHERS = {
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4, prompt_tuning_init="SAMPLE_VOCAB"),
    "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    "ia3": peft.IA3Config(task_type="CAUSAL_LM"),
    "dora": peft.LoraConfig(target_modules=["down_proj"], use_dora=True),
    "modules_to_save": peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["down_proj", "lm_head"]),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("base"))


def check_adapter_run(trainer, folder):
    before = codes(trainer.model)
    assert gain(trainer) > 0.05
    assert torch.equal(codes(trainer.model), before)
    trainer.save_model()
    assert {"adapter_config.json", "adapter_model.safetensors"} <= {path.name for path in folder.iterdir()}
    assert not (folder / "model.safetensors").exists()
    torch.testing.assert_close(logits_of(load_model(folder)), logits_of(trainer.model), atol=1e-6, rtol=0)


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("estimator", ["probe", "qrge2", "qrge1", "mezo"])
def test_lora_trains_alone_and_reloads_on_its_quantized_base(estimator, weights, base, tmp_path):
    settings = {"estimator": estimator, "weights": weights, "max_steps": 40}
    check_adapter_run(trainer_for(tmp_path, model=base, with_={"peft_config": LORA}, **settings), tmp_path)


@pytest.mark.parametrize("kind", OTHERS)
def test_other_adapters_train_with_the_estimator_that_auto_falls_back_on(kind, base, tmp_path):
    trainer = trainer_for(tmp_path, model=base, with_={"peft_config": OTHERS[kind]}, max_steps=80)
    check_adapter_run(trainer, tmp_path)
    assert trainer.estimator.name == "qrge2"


def test_a_ready_peft_model_on_a_float_base_is_quantized_beneath_its_adapter(base, tmp_path):
    ready = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(task_type="CAUSAL_LM"))
    check_adapter_run(trainer_for(tmp_path, model=ready, max_steps=20), tmp_path)


def test_an_adapter_on_tuned_codes_brings_its_base_along(base, tmp_path):
    tuned = trained(tmp_path / "first", model=base).model
    check_adapter_run(trainer_for(tmp_path, model=tuned, with_={"peft_config": LORA}), tmp_path)


def test_lora_with_a_new_head_uses_probe_and_reloads(tmp_path):
    base = save_tiny("roberta", tmp_path / "base")
    model = load_model(base, auto_class=hf.AutoModelForSequenceClassification)
    lora = peft.LoraConfig(target_modules="all-linear", task_type="SEQ_CLS")
    data = {"train_dataset": rows("roberta", head=True), "eval_dataset": rows("roberta", 16, head=True)}
    trainer = trainer_for(tmp_path, model=model, with_={"peft_config": lora, **data}, max_steps=30)
    assert gain(trainer) > 0.2
    assert trainer.estimator.name == "probe"
    trainer.save_model()
    ids = torch.tensor([[40, 41, 20, 3]])
    torch.testing.assert_close(load_model(tmp_path)(ids).logits, trainer.model(ids).logits)


def test_a_merged_adapter_keeps_what_it_learnt(base, tmp_path):
    trainer = trained(tmp_path, model=base, with_={"peft_config": LORA}, max_steps=20)
    loss = trainer.evaluate()["eval_loss"]
    merged = trainer_for(tmp_path, model=merge_adapter(trainer.model))
    assert merged.evaluate()["eval_loss"] == pytest.approx(loss, abs=0.05)


def test_an_adapter_is_refused_when_its_base_has_changed(tmp_path):
    base = save_tiny("llama", tmp_path / "base")
    trained(tmp_path / "run", model=base, with_={"peft_config": LORA}).save_model()
    save_tiny("llama", base, seed=1)
    with pytest.raises(QuZOError, match="no longer has the weights"):
        load_model(tmp_path / "run")


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("saved", [None, ["embed_tokens", "lm_head"]])
def test_an_adapter_on_a_resized_vocabulary_reloads_to_the_same_logits(saved, tied, tmp_path):
    model = load_model(save_tiny("llama", tmp_path / "base", tie_word_embeddings=tied))
    model.resize_token_embeddings(300)
    lora = peft.LoraConfig(target_modules="all-linear", modules_to_save=saved)
    trainer = trained(tmp_path / "run", model=model, with_={"peft_config": lora}, max_steps=1)
    trainer.save_model()
    assert torch.equal(logits_of(load_model(tmp_path / "run")), logits_of(trainer.model))
