import os
import platform
import subprocess
import sys
from unittest.mock import Mock

import pytest

from hf_quzo.cli import main

# Every other block is freed, so none of the gaps is at the top of the heap.
LEAVE_GAPS = """
import time, psutil
from hf_quzo.cli.allocator import return_freed_memory

return_freed_memory()
blocks = [b"x" * 2**20 for _ in range(200)]
full = psutil.Process().memory_info().rss
del blocks[::2]
for _ in range(300):
    returned = (full - psutil.Process().memory_info().rss) // 2**20
    if returned > 90:
        break
    time.sleep(0.1)
print(returned)
"""


@pytest.mark.parametrize(
    ("environment", "calls"),
    [({}, [(-3, 2**21), (-1, 2**25)]), ({"MALLOC_MMAP_THRESHOLD_": "1000000"}, [])],
    ids=["unset", "set"],
)
def test_the_command_sets_the_allocators_threshold_unless_the_user_has(environment, calls, monkeypatch):
    library = Mock()
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.41"))
    monkeypatch.setattr("ctypes.CDLL", lambda _: library)
    monkeypatch.setattr("threading.Thread", Mock())
    monkeypatch.setattr("sys.argv", ["quzo"])
    assert main() == 0
    assert [call.args for call in library.mallopt.mock_calls] == calls


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_the_gaps_that_small_blocks_leave_go_back_to_the_system():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    returned = subprocess.check_output([sys.executable, "-c", LEAVE_GAPS], env=environment)
    assert int(returned) > 90
