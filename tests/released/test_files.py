"""The adapters, checkpoints, tables and benchmark results that each release wrote."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import lora_ops
from lora_ops import cli
from lora_ops.bench import results
from lora_ops.tuning import table_file
from tests.released import FIXTURES, RELEASES


@pytest.fixture(params=RELEASES)
def release(request):
    return FIXTURES / request.param


def test_a_saved_adapter_gives_the_released_logits_and_is_saved_again_unchanged(release, tmp_path):
    pytest.importorskip("transformers")
    from tests.released.model import base_model, logits

    model, expected = base_model(), load_file(release / "values.safetensors")["logits"]
    assert (logits(model) - expected)[0].abs().max() > 0.1
    pool = lora_ops.attach(model, num_slots=2, max_rank=2)
    pool.load("saved", release / "adapter")
    with pool.use(["saved", None]):
        torch.testing.assert_close(logits(model), expected, rtol=1e-4, atol=1e-4)

    pool.save("saved", tmp_path / "again")
    old, new = (
        load_file(folder / "adapter_model.safetensors")
        for folder in (release / "adapter", tmp_path / "again")
    )
    torch.testing.assert_close(new, old)


@pytest.mark.parametrize("run", ["0.2.0/trainer", "0.2.0/sft", "0.3.0/trainer", "0.3.0/sft", "0.3.0/dpo"])
def test_a_checkpoint_resumes_to_where_the_released_run_ended(run, tmp_path):
    pytest.importorskip("trl")
    from tests.released.runs import new_trainer, outcome

    folder = FIXTURES / run
    trainer = new_trainer(folder.name, tmp_path)
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-2"))
    expected = load_file(folder / "trained.safetensors")
    torch.testing.assert_close(outcome(trainer), expected, rtol=0, atol=1e-4)
    # The last two steps moved every tensor by far more than that tolerance.
    for name in ("sql", "chat"):
        for key, halfway in load_file(folder / "checkpoint-2" / name / "adapter_model.safetensors").items():
            assert (expected[f"{name}/{key}"] - halfway).abs().max() > 2e-3


def test_a_run_on_experts_resumes_with_its_adapters_loaded_in_place_of_created(tmp_path):
    """The changelog's step for a run whose layers `create` no longer takes."""
    pytest.importorskip("trl")
    from tests.released.model import base_model
    from tests.released.runs import new_trainer, outcome

    folder, created = FIXTURES / "0.2.0" / "trainer", new_trainer("trainer", tmp_path)
    pool = lora_ops.attach(model := base_model(), num_slots=2, max_rank=2)
    for name in ("sql", "chat"):
        pool.load(name, folder / "checkpoint-2" / name)
        pool.parameters(name)
    trainer = type(created)(
        model, created.args, None, created.train_dataset, pool=pool, learning_rates=created.learning_rates
    )
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-2"))
    torch.testing.assert_close(outcome(trainer), load_file(folder / "trained.safetensors"), rtol=0, atol=1e-4)


def test_a_table_that_the_tuner_adds_to_keeps_every_entry(release, tmp_path):
    old, new = release / "tables/NVIDIA_H200.json", tmp_path / "NVIDIA_H200.json"
    table_file.write_table(new, table_file.read_table(old))
    assert json.loads(new.read_text()) == json.loads(old.read_text()) | {"lora_ops_table": table_file.VERSION}


def test_saved_results_are_drawn_with_their_values(release, tmp_path):
    figure = pytest.importorskip("matplotlib.figure").Figure
    with mock.patch.object(figure, "savefig", autospec=True, side_effect=figure.savefig) as save:
        cli.main(["bench", "--plot", str(release / "results.json"), "--output", str(tmp_path)])
    assert (tmp_path / "rows-eager.png").read_bytes().startswith(b"\x89PNG")
    drawn = [y for axes in save.call_args.args[0].axes for line in axes.lines for y in line.get_ydata()]
    saved = json.loads((release / "results.json").read_text())
    outcomes, overhead = {1: ("entrants", "tax"), 2: ("implementations", "overhead")}[saved["version"]]
    for record in saved["records"]:
        times = {name: outcome["us"] for name, outcome in record[outcomes].items()}
        if saved["suites"][record["suite"]]["metric"] == overhead:
            base = times.pop("base")
            times = {name: time / base - 1 for name, time in times.items()}
        for value in times.values():
            assert pytest.approx(value) in drawn


def _key_paths(value, path=()):
    if isinstance(value, dict):
        return {path}.union(*(_key_paths(member, (*path, key)) for key, member in value.items()))
    if isinstance(value, list):
        return {path}.union(*(_key_paths(element, path) for element in value))
    return {path}


def test_old_results_are_read_in_the_words_of_new_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    cli.main(["bench", "--sweep", "rows", "--rows", "2", "--output", str(tmp_path)])
    new, old = (
        json.loads((tmp_path / "results.json").read_text()),
        results.read(FIXTURES / "0.1.0/results.json"),
    )
    assert _key_paths(old) <= _key_paths(new)
    assert (old["version"], old["suites"]) == (new["version"], new["suites"])
