"""A run that is killed at any point of a checkpoint resumes from a whole one, or says that it has none."""

import json
import os
import shutil
import sys

import pytest
import torch

from tests.integrations.training import arguments, base_model, states, trainer_of

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore::FutureWarning")

CONFIGS = {name: {"r": 2, "target_modules": ["q_proj"]} for name in "abc"}
_WRITES = ("os.remove", "os.rename", "os.rmdir", "os.mkdir")
_watchers = []


def _audit(event, details):
    is_write = event in _WRITES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
    if is_write and _watchers:
        watcher = _watchers.pop()
        watcher()
        _watchers.append(watcher)


def saving_trainer(folder, **changes):
    args = arguments(folder, **{"save_strategy": "steps", "save_steps": 1, "max_steps": 3} | changes)
    return trainer_of(base_model(), args, configs=CONFIGS)


def states_of_the_disk(run, folder, copies):
    """Copies the output folder before each of a run's writes, as a kill there would leave it."""
    found, seen = [], set()

    def copy():
        listing = frozenset((path, path.stat().st_size) for path in folder.rglob("*"))
        if listing not in seen:
            seen.add(listing)
            found.append(shutil.copytree(folder, copies / str(len(found))))

    sys.addaudithook(_audit)
    _watchers.append(copy)
    try:
        run()
    finally:
        _watchers.clear()
    return found


@pytest.mark.slow
def test_a_kill_at_any_write_leaves_a_checkpoint_that_resumes_rightly(tmp_path):
    """The run writes step 2 over an earlier one, writes step 3, and deletes step 2."""
    run = tmp_path / "run"
    unbroken = saving_trainer(run)
    unbroken.train()
    first = shutil.move(run / "checkpoint-1", tmp_path)
    shutil.rmtree(run / "checkpoint-3")
    trainer = saving_trainer(run, save_total_limit=1)
    killed = states_of_the_disk(lambda: trainer.train(first), run, tmp_path / "kills")
    assert len(killed) > 40
    for folder in killed:
        starts = [True, *(str(path) for path in folder.glob("checkpoint-?"))]
        for start in starts:
            resumed = saving_trainer(folder, save_strategy="no")
            try:
                resumed.train(start)
            except ValueError as error:
                if start is True or "is not a whole checkpoint" not in str(error):
                    raise
            else:
                torch.testing.assert_close(states(resumed), states(unbroken), atol=0, rtol=0)


class KilledError(Exception):
    pass


def test_an_unfinished_checkpoint_is_passed_over_and_costs_no_earlier_one(tmp_path):
    unbroken, killed = saving_trainer(tmp_path / "unbroken"), saving_trainer(tmp_path, save_total_limit=1)
    unbroken.train()
    save = killed._inner_save_checkpoint

    def save_and_die(*args):
        save(*args)
        if killed.state.global_step == 2:
            raise KilledError

    killed._inner_save_checkpoint = save_and_die
    with pytest.raises(KilledError):
        killed.train()
    with pytest.raises(ValueError, match="the run stopped while it was written"):
        saving_trainer(tmp_path).train(str(tmp_path / "checkpoint-2"))
    resumed = saving_trainer(tmp_path, save_total_limit=1)
    resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(states(resumed), states(unbroken), atol=0, rtol=0)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-3"]
    assert torch.load(tmp_path / "checkpoint-3/training_args.bin", weights_only=False).save_total_limit == 1


def unfinished(folder):
    """A checkpoint whose optimiser was being written."""
    shutil.copytree(folder.with_name("checkpoint-1"), folder)
    index = json.loads((folder / "lora_ops_adapters.json").read_text())
    del index["files"]
    (folder / "lora_ops_adapters.json").write_text(json.dumps(index))
    (folder / "lora_ops_unfinished").touch()
    (folder / "optimizer.pt").write_bytes(b"")
    return folder


def test_an_unfinished_checkpoint_does_not_count_towards_the_limit(tmp_path):
    saving_trainer(tmp_path, max_steps=1).train()
    unfinished(tmp_path / "checkpoint-9")
    saving_trainer(tmp_path, max_steps=2, save_total_limit=2).train(resume_from_checkpoint=True)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-2"]


def test_an_unfinished_checkpoint_never_looks_whole_while_it_is_deleted(tmp_path, monkeypatch):
    def delete_the_marker_and_die(folder):
        os.remove(os.path.join(folder, "lora_ops_unfinished"))
        raise KilledError

    saving_trainer(tmp_path, max_steps=1).train()
    folder = unfinished(tmp_path / "checkpoint-2")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", delete_the_marker_and_die)
        with pytest.raises(KilledError):
            saving_trainer(tmp_path).train(resume_from_checkpoint=True)
    with pytest.raises(ValueError, match="is not a whole checkpoint"):
        saving_trainer(tmp_path).train(str(folder))


@pytest.mark.parametrize("has_list", [True, False], ids=["current", "0.2"])
@pytest.mark.parametrize(
    "lost", ["optimizer.pt", "rng_state.pth", "trainer_state.json", "b/adapter_config.json"]
)
def test_a_checkpoint_that_has_lost_a_file_is_not_resumed(tmp_path, lost, has_list):
    saving_trainer(tmp_path, max_steps=1).train()
    if not has_list:
        index = tmp_path / "checkpoint-1/lora_ops_adapters.json"
        index.write_text(json.dumps(json.loads(index.read_text()) | {"files": None}))
    (tmp_path / "checkpoint-1" / lost).unlink()
    with pytest.raises(ValueError, match=f"No valid checkpoint .* checkpoint-1: .*{lost}"):
        saving_trainer(tmp_path).train(True)
