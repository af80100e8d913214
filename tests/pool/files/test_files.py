import io
import json
import sys
import time
import zipfile
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants, errors
from hypothesis import given
from hypothesis import strategies as st

from lora_ops.pool.files import reading

CONFIG, SAFE, PICKLED = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
TENSORS = {"a": torch.arange(6.0).view(2, 3), "b": torch.ones(3, 2, dtype=torch.bfloat16)}
OLD, NEW = "a" * 40, "b" * 40


def pickled(content, **options):
    stream = io.BytesIO()
    torch.save(content, stream, **options)
    return stream.getvalue()


def compressed(content):
    stream = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return stream.getvalue()


def with_header(entry):
    header = json.dumps({"a": entry}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(4)


FORMATS = {
    "safetensors": (SAFE, safetensors.torch.save(TENSORS)),
    "zip": (PICKLED, pickled(TENSORS)),
    "compressed zip": (PICKLED, compressed(pickled(TENSORS))),
    "parameters": (PICKLED, pickled({key: torch.nn.Parameter(t) for key, t in TENSORS.items()})),
    "legacy": (PICKLED, pickled(TENSORS, _use_new_zipfile_serialization=False)),
}


def write(folder, name=SAFE, content=FORMATS["safetensors"][1], rank=2):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_text(json.dumps({"r": rank}))
    (folder / name).write_bytes(content)
    return folder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The hub is offline, with an empty cache. The value is the cache's folder for "owner/name"."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache" / "models--owner--name"


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format(tmp_path, kind):
    saved = reading.read(write(tmp_path, *FORMATS[kind]))
    assert (saved.config_name, saved.tensors_name) == (
        str(tmp_path / CONFIG),
        str(tmp_path / FORMATS[kind][0]),
    )
    assert saved.fields == {"r": 2}
    torch.testing.assert_close(saved.tensors, TENSORS)


def test_the_home_folder_and_utf_16(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (write(tmp_path / "sql") / CONFIG).write_text('{"r": 5}', encoding="utf-16")
    assert reading.read("~/sql").fields == {"r": 5}


@pytest.mark.parametrize("kind", FORMATS)
@given(data=st.data())
def test_a_file_cut_anywhere(tmp_path, kind, data):
    name, content = FORMATS[kind]
    write(tmp_path, name, content[: data.draw(st.integers(0, len(content) - 1))])
    with pytest.raises(ValueError, match=f"{name} is cut off"):
        reading.read(tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FORMATS)
@given(data=st.data())
def test_a_changed_byte_reads_or_names_the_file(tmp_path, kind, data):
    name, content = FORMATS[kind][0], bytearray(FORMATS[kind][1])
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    try:
        named = reading.read(write(tmp_path, name, content)).tensors_name
    except ValueError as error:
        named = str(error)
    assert named.startswith(str(tmp_path / name))


class AsksForMemory:
    def __reduce__(self):
        return bytearray, (1 << 50,)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (SAFE, lambda: b"\xff" * 64, "is cut off or damaged: it declares a header of 18,446"),
        (SAFE, lambda: with_header(dict(dtype="F32", shape=[1 << 40], data_offsets=[0, 4])), "is cut off"),
        (SAFE, lambda: with_header(dict(dtype="U8", shape=[1 << 40], data_offsets=[0, 1 << 40])), "is cut"),
        (PICKLED, lambda: pickled({"a": torch.ones(1).expand(1 << 20, 1 << 20)}), "declares 4,398,046"),
        (PICKLED, lambda: compressed(pickled({"a": torch.zeros(1 << 20)})), "declares 4,19"),
        (PICKLED, lambda: pickled({"a": AsksForMemory()}), "holds more than tensors.*bytearray"),
        (PICKLED, lambda: pickled(AsksForMemory(), _use_new_zipfile_serialization=False), "holds more than"),
        (PICKLED, lambda: pickled([torch.ones(1)]), "must hold a dict of tensors, got list"),
        (PICKLED, lambda: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
)
def test_bad_weights(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name} {message}"):
        reading.read(write(tmp_path, name, content()))


@pytest.mark.parametrize(
    ("name", "message"), [(SAFE, "declares a header .* limit"), (CONFIG, "is too large")]
)
def test_huge_files(tmp_path, name, message):
    with (write(tmp_path) / name).open("wb") as file:
        file.write((90 << 20).to_bytes(8, "little"))
        file.truncate(100 << 20)
    with pytest.raises(ValueError, match=f"{name} {message}"):
        reading.read(tmp_path)


def test_a_deeply_nested_config(tmp_path):
    (write(tmp_path) / CONFIG).write_text("[" * 100_000)
    with pytest.raises(ValueError, match=f"{CONFIG} is not JSON"):
        reading.read(tmp_path)


def test_unreadable_files(tmp_path, monkeypatch):
    (write(tmp_path / "link", PICKLED) / SAFE).symlink_to("gone")
    with pytest.raises(ValueError, match=f"cannot read .*{SAFE}: it is a broken link"):
        reading.read(tmp_path / "link")

    def deny(path, *_):
        raise PermissionError(13, "Permission denied", str(path))

    write(tmp_path)
    with monkeypatch.context() as patch:  # Permission bits do not stop root.
        patch.setattr(Path, "open", deny)
        with pytest.raises(ValueError, match=f"cannot read .*{CONFIG}: Permission denied"):
            reading.read(tmp_path)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        *((path, "is not a folder") for path in ("sql", "./a/b", "../a/b", "/a/b", "~/a/b", "a/../b")),
        (Path("owner/name"), "is not a folder"),
        ("adapters/slq", "is not a folder"),
        (f"adapters/sql/{SAFE}", "is a file: give the folder"),
        ("adapters", f"has no {CONFIG}, but adapters/sql has"),
        ("", "empty string"),
    ],
)
def test_a_path_never_goes_to_the_hub(tmp_path, monkeypatch, source, message):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    write(tmp_path / "adapters" / "sql")
    assert reading.read("adapters/sql").fields == {"r": 2}
    with pytest.raises(ValueError, match=message):
        reading.read(source)


def test_hub_ids_from_the_cache(cache, tmp_path):
    write(cache / "snapshots" / NEW, rank=1)
    write(cache / "snapshots" / NEW / "runs" / "last", *FORMATS["zip"], rank=2)
    write(cache / "snapshots" / OLD, rank=3)
    write(cache / "snapshots" / OLD / "sql", rank=4)
    (cache / "refs" / "refs" / "pr").mkdir(parents=True)
    for revision, commit in {"main": NEW, "v1.0": OLD, "refs/pr/1": OLD}.items():
        (cache / "refs" / revision).write_text(commit)
    for tail, rank in {"": 1, "/runs/last": 2, "@v1.0": 3, f"@{OLD}": 3, "/sql@refs/pr/1": 4}.items():
        saved = reading.read(f"owner/name{tail}")
        assert saved.fields == reading.read(f"owner/name{tail}/").fields == {"r": rank}
        torch.testing.assert_close(saved.tensors, TENSORS)
    write(tmp_path / "owner" / "name", rank=5)
    assert [reading.read(source).fields["r"] for source in ("owner/name", "owner/name@main")] == [5, 1]


def test_a_push_between_the_two_downloads(cache, monkeypatch):
    asked = []

    def download(repo, name, subfolder, revision):
        asked.append((repo, subfolder, name, revision))
        return str(write(cache / "snapshots" / (revision or OLD) / subfolder) / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    reading.read("owner/name/sql")
    assert asked == [("owner/name", "sql", CONFIG, None), ("owner/name", "sql", SAFE, OLD)]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.EntryNotFoundError("404"), f"repository has no {CONFIG}"),
        (ConnectionResetError("reset"), f"download of {CONFIG} from the hub failed: reset"),
    ],
)
def test_failed_downloads(monkeypatch, error, message):
    def download(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ValueError, match=f"owner/name is not a local folder, and .*{message}"):
        reading.read("owner/name")


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "", r"refused access \(403\).* gated"),
        (403, "GatedRepo", r"refused access \(403\).* gated"),
        (401, "RepoNotFound", r"refused access \(401\).* private or misspelled"),
        (404, "RepoNotFound", "Repository Not Found"),
        (404, "RevisionNotFound", "Revision Not Found"),
        (404, "EntryNotFound", f"repository has no {CONFIG}"),
        (400, "", "answered with status 400"),
    ],
)
def test_the_hubs_refusals(monkeypatch, status, code, message):
    answer_with(monkeypatch, status, code)
    with pytest.raises(ValueError, match=message):
        reading.read("owner/name")


def test_a_cached_pickle_loads_while_the_hub_is_down(cache, monkeypatch):
    write(cache / "snapshots" / NEW, *FORMATS["zip"])
    (cache / "refs").mkdir(exist_ok=True)
    (cache / "refs" / "main").write_text(NEW)
    answer_with(monkeypatch, 503, "")
    monkeypatch.setattr(time, "sleep", lambda _: None)
    torch.testing.assert_close(reading.read("owner/name").tensors, TENSORS)


@pytest.mark.parametrize("kind", ["safetensors", "zip"])
def test_a_sound_file_is_not_called_damaged(tmp_path, monkeypatch, kind):
    write(tmp_path, *FORMATS[kind])
    with monkeypatch.context() as patch:
        for module, name in ((safetensors.torch, "load_file"), (torch, "load")):
            patch.setattr(module, name, lambda *_, **__: torch.empty(2**58))
        with pytest.raises(MemoryError, match="memory ran out while reading"):
            reading.read(tmp_path)
    if kind == "safetensors":
        monkeypatch.setattr(
            torch.UntypedStorage, "__getitem__", interrupted_on(0, torch.UntypedStorage.__getitem__)
        )
        with pytest.raises(KeyboardInterrupt):
            reading.read(tmp_path)


def interrupted_on(place, getitem):
    def interrupted(storage, index):
        if index == place:
            raise KeyboardInterrupt
        return getitem(storage, index)

    return interrupted


def answer_with(monkeypatch, status, code):
    """huggingface_hub itself runs, on a transport that opens no socket."""
    http = sys.modules[type(huggingface_hub.get_session()).__module__.partition(".")[0]]
    transport = http.MockTransport(lambda _: http.Response(status, headers={"X-Error-Code": code}))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    sessions = huggingface_hub.utils._http
    monkeypatch.setattr(sessions, "_GLOBAL_CLIENT_FACTORY", lambda: http.Client(transport=transport))
    monkeypatch.setattr(sessions, "_GLOBAL_CLIENT", None)


def test_escape_codes_in_a_file_are_not_printed(pool, tmp_path):
    for fields, key in (({"\x1b[2J": 1}, "a"), ({}, "\x1b[2J.lora_A.weight")):
        write(tmp_path, content=safetensors.torch.save({key: torch.ones(1)}))
        (tmp_path / CONFIG).write_text(json.dumps(fields))
        with pytest.raises(ValueError, match=r"\\x1b\[2J") as caught:
            pool.load("a", tmp_path)
        assert str(caught.value).isprintable()


def test_offline_and_without_the_library(monkeypatch):
    with pytest.raises(ValueError, match=f"owner/name .* offline .* cache has no {CONFIG}"):
        reading.read("owner/name")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ValueError, match=r"owner/name .* needs huggingface_hub"):
        reading.read("owner/name")
