"""What version 1 offered, as tests/stored/v1 lists it, still exists and takes the same arguments."""

import pytest
from processes import ROOT

from hf_quzo.cli import main


def listed(name):
    return [line.split() for line in (ROOT / "tests/stored/v1" / name).read_text().splitlines()]


@pytest.mark.parametrize("line", listed("flags.txt"), ids=lambda line: line[0])
def test_every_released_flag_is_offered(line, capsys):
    with pytest.raises(SystemExit):
        main([*line[0].split("-"), "--help"])
    assert set(line[1:]) <= set(capsys.readouterr().out.replace(",", " ").split())
