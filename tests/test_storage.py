import errno
import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hf_quzo import QuZOError, storage
from hf_quzo.sharing import public_name

OLD = {"weights": "old", "config": "old", "shard": "old", "base/weights": "old", "base/notes": "mine", "notes": "mine"}
NEW = {name: text for name, text in OLD.items() if text == "mine"}
NEW |= {"weights": "new", "config": "new", "base/weights": "new", "extra/weights": "new"}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def content(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


def write(folder):
    with storage.writing_folder(folder, lambda _: [folder / "shard"]) as draft:
        fill(draft, {name: text for name, text in NEW.items() if text == "new"})


def at_each_step(monkeypatch, act):
    """Calls `act` with a count before every operation that changes the disk."""
    count = itertools.count()
    for owner, name in [(os, "fsync"), (Path, "replace"), (Path, "write_text"), (Path, "chmod"), (Path, "mkdir")]:
        real = getattr(owner, name)

        def counted(*args, real=real, **kwargs):
            act(next(count))
            return real(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)


def test_a_full_disk_at_any_step_leaves_the_old_files_and_nothing_else(tmp_path, monkeypatch):
    fill(tmp_path, OLD)
    for step in itertools.count():

        def fail(number, step=step):
            if number == step:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            at_each_step(patch, fail)
            try:
                write(tmp_path)
                break
            except OSError:
                assert content(tmp_path) == OLD
    assert step > 20
    assert content(tmp_path) == NEW


def test_a_kill_at_any_step_never_mixes_old_and_new_and_is_undone_on_opening(tmp_path, monkeypatch):
    folder, states = tmp_path / "out", []
    fill(folder, OLD)
    with monkeypatch.context() as patch:
        at_each_step(patch, lambda number: states.append(shutil.copytree(folder, tmp_path / str(number))))
        write(folder)

    def visible(state):
        return {name: text for name, text in content(state).items() if not name.startswith("_")}

    assert any(visible(state) != OLD for state in states)
    for state in states:
        assert not {"old", "new"} <= set(visible(state).values())
        storage.recover(state)
        assert visible(state) == OLD
        write(state)
        assert content(state) == NEW


def test_a_failed_file_leaves_the_old_one_and_a_private_one_stays_private(tmp_path):
    path = tmp_path / "answers"
    path.write_text("old")
    path.chmod(0o600)
    with pytest.raises(OSError, match="disk full"), storage.writing_file(path) as draft:
        draft.write_text("ne")
        raise RuntimeError("No space left on device (os error 28)")
    assert content(tmp_path) == {"answers": "old"}
    storage.write_json(path, {})
    assert (content(tmp_path), path.stat().st_mode & 0o777) == ({"answers": "{}\n"}, 0o600)


def test_a_second_writer_is_refused_until_the_first_is_done(tmp_path):
    with ThreadPoolExecutor(1) as other:
        with storage.locked(tmp_path):
            write(tmp_path)
            with pytest.raises(QuZOError, match="Another run is writing"):
                other.submit(write, tmp_path).result()
        other.submit(write, tmp_path).result()


def test_an_input_is_known_under_any_spelling(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    fill(tmp_path, {"rows": ""})
    Path("soft").symlink_to("rows")
    Path("hard").hardlink_to("rows")
    for spelling in ("~/rows", "./absent/../rows", "soft", "hard", tmp_path / "rows"):
        for pair in itertools.permutations([spelling, "rows"]):
            with pytest.raises(QuZOError, match="an input of this run"):
                storage.refuse_inputs(*pair)


@pytest.mark.parametrize(
    ("name", "public"),
    [
        *(
            (name, name)
            for name in ("gpt2", "owner/model", "owner/repo:Q4_K_M", "hf.co/owner/repo", "ollama:gemma3:1b")
        ),
        *((name, "base") for name in ("/home/me/base/", "~/base", "../base", "models/base", r"C:\Users\me\base")),
        ("clients/acme.gguf", "acme.gguf"),
    ],
)
def test_only_a_remote_name_is_shared_whole(name, public, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models/base").mkdir(parents=True)
    assert public_name(name) == public
