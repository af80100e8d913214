"""A save is all or nothing: under Ctrl-C, under a kill, and for a reader that runs at the same time."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter

import peft
import pytest
import safetensors.torch
import torch

from lora_ops.pool.files import folder, reading
from lora_ops.pool.files.folder import CONFIG, WEIGHTS
from tests.pool.models import random_peft_model, save_adapter

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs links and file modes")


def contents(version):
    return json.dumps({"r": version}).encode(), safetensors.torch.save({"r": torch.tensor(version)})


OLD, NEW = contents(1), contents(2)


def held(path):
    """As PEFT would find the files."""
    return tuple((path / name).read_bytes() for name in (CONFIG, WEIGHTS) if (path / name).exists())


def assert_tidy(path):
    assert {file.name for file in path.parent.rglob("*")} <= {path.name, CONFIG, WEIGHTS}
    assert not any(file.is_symlink() for file in path.glob("*"))


def write_with_hook(path, hook):
    """Calls the hook where Python could act on a signal: as a call starts, and after a built-in one."""

    def profile(frame, event, _):
        if event in ("call", "c_return") and folder.__file__ in (
            frame.f_code.co_filename,
            event == "call" and frame.f_back.f_code.co_filename,
        ):
            hook()

    sys.setprofile(profile)
    try:
        folder.write(path, *NEW)
    finally:
        sys.setprofile(None)


@pytest.fixture(params=["new folder", "empty folder", "older save", "same config"])
def start(request, monkeypatch):
    """Sets a folder up, and returns what it holds."""
    monkeypatch.setattr(os, "fsync", lambda _: None)

    def set_up(path):
        (path if request.param == "empty folder" else path.parent).mkdir(parents=True)
        if request.param in ("older save", "same config"):
            folder.write(path, (OLD if request.param == "older save" else NEW)[0], OLD[1])
        return held(path)

    return set_up


def without_links(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)


@pytest.mark.parametrize("has_links", [True, False])
def test_ctrl_c_at_every_moment(start, tmp_path, monkeypatch, has_links):
    if not has_links:
        without_links(monkeypatch)
    for moment in itertools.count():
        path, steps = tmp_path / str(moment) / "adapter", itertools.count()
        before = start(path)

        def interrupt(moment=moment, steps=steps):
            if next(steps) == moment:
                raise KeyboardInterrupt

        try:
            write_with_hook(path, interrupt)
            break
        except KeyboardInterrupt:
            assert held(path) in (before, NEW)
            assert_tidy(path)
            folder.write(path, *NEW)  # It would hang on a lock that was kept.
    assert moment > 30
    assert held(path) == NEW


@pytest.mark.parametrize("has_links", [True, False])
def test_a_kill_at_every_moment(start, tmp_path, monkeypatch, has_links):
    """A kill leaves what a copy of the folder sees."""
    path, states = tmp_path / "live" / "adapter", {}
    before = start(path)
    if not has_links:
        without_links(monkeypatch)

    def copy():
        state = frozenset((file, file.lstat().st_ino) for file in path.parent.rglob("*"))
        if state not in states:
            states[state] = shutil.copytree(path.parent, tmp_path / str(len(states)), symlinks=True)

    write_with_hook(path, copy)
    assert len(states) > 3
    for killed in (parent / "adapter" for parent in states.values()):
        assert held(killed) in (before, NEW) or not (has_links or (killed / CONFIG).exists())
        folder.write(killed, *contents(3))
        assert held(killed) == contents(3)
        assert_tidy(killed)


WRITER = """
import pathlib, runpy, sys
write = runpy.run_path(sys.argv[1])["write"]
print(flush=True)
while True:
    for contents in {}:
        write(pathlib.Path(sys.argv[2]), *contents)
"""


def test_a_reader_beside_two_writers_that_are_then_killed(tmp_path):
    path, seen = tmp_path / "adapter", Counter()
    folder.write(path, *OLD)
    command = [sys.executable, "-c", WRITER.format([NEW, OLD]), folder.__file__, path]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    try:
        for writer in writers:
            writer.stdout.readline()
        while min(seen[1, 1], seen[2, 2]) < 20 and all(writer.poll() is None for writer in writers):
            try:
                saved = reading.read(path)
                seen[saved.fields["r"], int(saved.tensors["r"])] += 1
            except ValueError as error:
                if "it is being saved to" not in str(error):
                    raise
        assert all(writer.poll() is None for writer in writers)
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    assert set(seen) == {(1, 1), (2, 2)}
    assert held(path) in (OLD, NEW)


def test_a_save_between_the_reads_of_the_two_files(tmp_path, monkeypatch):
    folder.write(tmp_path, *OLD)
    read, saves = reading.weights_file.read, [NEW]

    def after_a_save(file):
        if saves:
            folder.write(tmp_path, *saves.pop())
        return read(file)

    monkeypatch.setattr(reading.weights_file, "read", after_a_save)
    saved = reading.read(tmp_path)
    assert (saved.fields["r"], saved.tensors["r"]) == (2, 2)


def test_a_load_between_pefts_two_writes_waits_for_the_config(base, tmp_path, monkeypatch):
    save_adapter(base, tmp_path, lora_alpha=8)
    newer, save = random_peft_model(base, lora_alpha=32), peft.LoraConfig.save_pretrained
    is_between = threading.Event()

    def slowly(*args, **kwargs):
        is_between.set()
        time.sleep(0.2)
        save(*args, **kwargs)

    monkeypatch.setattr(peft.LoraConfig, "save_pretrained", slowly)
    time.sleep(0.02)  # a tick of the file system's clock
    (writer := threading.Thread(target=newer.save_pretrained, args=[tmp_path])).start()
    assert is_between.wait(30)
    saved = reading.read(tmp_path)
    writer.join()
    assert saved.fields["lora_alpha"] == 32


def test_tensors_that_were_read_outlast_a_write_in_place(tmp_path):
    folder.write(tmp_path, *OLD)
    saved = reading.read(tmp_path)
    (tmp_path / WEIGHTS).write_bytes(NEW[1])
    assert saved.tensors["r"] == 1


def test_modes_and_the_targets_of_links_are_kept(tmp_path):
    """The hub's cache holds links to files that other revisions share."""
    path, blob = tmp_path / "adapter", tmp_path / "blob"
    folder.write(path, *OLD)
    (path / CONFIG).chmod(0o600)
    (path / WEIGHTS).rename(blob)
    (path / WEIGHTS).symlink_to(blob)
    folder.write(path, *NEW)
    assert (held(path), blob.read_bytes()) == (NEW, OLD[1])
    assert (path / CONFIG).stat().st_mode & 0o777 == 0o600
