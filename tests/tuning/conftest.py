import pytest

lookup = pytest.importorskip("lora_ops.tuning.lookup", reason="needs Triton")


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    """An empty folder in place of the shipped tables."""
    path = tmp_path / "shipped"
    path.mkdir()
    monkeypatch.setattr(lookup, "SHIPPED_FOLDER", path)
    monkeypatch.delenv(lookup.FOLDER_VARIABLE, raising=False)
    lookup.reset()
    yield path
    lookup.reset()


@pytest.fixture
def folder(tmp_path, monkeypatch, shipped):
    """The user's folder, empty, and read at the first lookup."""
    path = tmp_path / "user"
    path.mkdir()
    monkeypatch.setenv(lookup.FOLDER_VARIABLE, str(path))
    return path
