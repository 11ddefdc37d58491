"""What version 1 offered, as tests/stored/v1 lists it, still exists and takes the same arguments."""

import functools
import importlib
import inspect

import pytest
from processes import ROOT

from hf_quzo.cli import main
from hf_quzo.estimators import Step


def listed(name):
    return [line.split() for line in (ROOT / "tests/stored/v1" / name).read_text().splitlines()]


def test_every_released_name_is_at_its_path_and_takes_its_arguments():
    for module, name, *arguments in listed("names.txt"):
        found = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        if arguments:
            signature = inspect.signature(found)
            signature.bind_partial(**dict.fromkeys(arguments))
            positional = [key for key, value in signature.parameters.items() if value.kind != value.KEYWORD_ONLY]
            if not name.endswith("Config"):  # whose fields follow those of their base classes
                assert [key for key in positional if key in arguments] == [k for k in arguments if k in positional]


def test_a_step_takes_its_released_names():
    assert Step(0, 1, share=2, shares=3) == Step(0, 1, 2, 3)
    assert (Step(0, 1, 2, 3).share, Step(0, 1, 2, 3).shares) == (2, 3)


@pytest.mark.parametrize("line", listed("flags.txt"), ids=lambda line: line[0])
def test_every_released_flag_is_offered(line, capsys):
    with pytest.raises(SystemExit):
        main([*line[0].split("-"), "--help"])
    assert set(line[1:]) <= set(capsys.readouterr().out.replace(",", " ").split())
