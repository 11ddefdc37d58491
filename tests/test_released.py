"""The names, arguments and flags that the user docs show. A program that uses them must keep working."""

import inspect
import pkgutil
import re

import pytest
from processes import ROOT

from hf_quzo.cli import main

TRAINERS = [f"QuZO{kind}{part}" for kind in ("", "SFT", "DPO", "Seq2Seq") for part in ("Config", "Trainer")]
NAMES = {
    "hf_quzo": f"load_model load_tokenizer quantize merge_adapter export_model Predictor Estimator {' '.join(TRAINERS)}"
    " QuZOError DivergenceError Predictor.from_pretrained Predictor.__call__",
    "hf_quzo.training": "QuZOConfig QuZOTrainer QuZOTrainer.compute_loss",
    "hf_quzo.training.trl": "QuZOSFTConfig QuZOSFTTrainer QuZODPOConfig QuZODPOTrainer",
    "hf_quzo.training.seq2seq": "QuZOSeq2SeqConfig QuZOSeq2SeqTrainer",
    "hf_quzo.estimators": "Estimator register Step.stream Measured Settings Target Dense LowRank Unsupported Probe"
    " ProbeConfig DirectionEstimator.direction QuickQRGE2 QRGE2 QRGE1 MeZO Estimator.measure Estimator.updates"
    " Estimator.check Estimator.conclude Estimator.adopt Estimator.perturbed",
    "hf_quzo.estimators.base": "Estimator register",
    "hf_quzo.workflow": "train predict evaluate estimate export chat Predictor",
    "hf_quzo.formats": "export_model export_gguf export_gguf_adapter export_compressed_tensors",
    "hf_quzo.modeling.log_probs": "logits_at token_log_probs",
    "hf_quzo.blackbox": "pretrain serve predict create_app Provider.open Limits PromptGenerator DeepPromptGenerator"
    " BlackBoxClient.info BlackBoxClient.generate CBPConfig CBPTuner.tune",
}
# Those before the star may be given by position.
ARGUMENTS = {
    "load_model": "name weights * activations dtype auto_class calibration recipe",
    "QuZOTrainer": "model args * train_dataset eval_dataset processing_class peft_config reward_funcs",
    "QuZOConfig": "output_dir * estimator weights activations target_modules pending_rank perturbation_scale"
    " perturbation_bits num_perturbations num_generations max_completion_length temperature reward_weights",
    "estimators.QRGE2": "* normalized",
    "estimators.QRGE1": "* normalized",
    "estimators.MeZO": "* normalized",
    "workflow.train": "model data output_dir * eval_data dry_run overwrite max_minutes peft chat_template",
    "workflow.predict": "model data output * batch_size max_length encoding",
    "workflow.evaluate": "model data output * batch_size",
    "workflow.estimate": "model data output *",
    "workflow.export": "model output_dir * format dtype",
    "workflow.chat": "model * system max_new_tokens",
    "blackbox.BlackBoxClient": "* audit_log",
}
FLAGS = [line.split() for line in (ROOT / "tests/stored/v1/flags.txt").read_text().splitlines()]


@pytest.mark.parametrize("module", NAMES)
def test_every_documented_name_is_at_its_path(module):
    for name in NAMES[module].split():
        assert callable(pkgutil.resolve_name(f"{module}:{name}")), name


@pytest.mark.parametrize("name", ARGUMENTS)
def test_documented_arguments_are_taken(name):
    positional, named = (part.split() for part in ARGUMENTS[name].split("*"))
    parameters = inspect.signature(pkgutil.resolve_name(f"hf_quzo.{name}")).parameters
    assert list(parameters)[: len(positional)] == positional
    assert set(named) <= parameters.keys()


def test_everything_in_the_api_reference_says_what_its_arguments_mean():
    undocumented = {}
    for name in re.findall(r"^::: (.*)", (ROOT / "docs/api.md").read_text(), re.MULTILINE):
        found = pkgutil.resolve_name(name)
        if inspect.isclass(found) and issubclass(found, Exception):
            continue
        # A class may leave to its bases the arguments that it has from them.
        bases = found.__mro__[1:] if inspect.isclass(found) else ()
        inherited = {argument for base in bases for argument in inspect.signature(base.__init__).parameters}
        own = inspect.signature(found).parameters.keys() - inherited - {"args", "kwargs"}
        if missing := {argument for argument in own if not re.search(rf"\b{argument}\b", inspect.getdoc(found))}:
            undocumented[name] = missing
    assert undocumented == {}


@pytest.mark.parametrize("line", FLAGS, ids=lambda line: line[0])
def test_every_released_flag_is_offered(line, capsys):
    with pytest.raises(SystemExit):
        main([*line[0].split("-"), "--help"])
    assert set(line[1:]) <= set(capsys.readouterr().out.replace(",", " ").split())
