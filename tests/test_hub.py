import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from planish import PlanishError
from planish.hub import local_path

huggingface_hub = pytest.importorskip("huggingface_hub")


@pytest.fixture
def fake_hub(tmp_path, monkeypatch):
    """A folder of files, and a client that serves them as links in the way that the real cache does."""
    asked = []

    def download(repository, file, revision):
        asked.append((repository, file, revision))
        if not (tmp_path / "blobs" / Path(file).name).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        link = tmp_path / "snapshot" / file
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(tmp_path / "blobs" / link.name)
        return str(link)

    (tmp_path / "blobs").mkdir()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return asked


def test_a_local_path_is_left_alone():
    assert local_path("models/a.onnx") == Path("models/a.onnx")


@pytest.mark.parametrize("form", [str, Path])
def test_a_model_is_fetched_with_its_external_data(fake_hub, tmp_path, form):
    weight = numpy_helper.from_array(np.arange(600, dtype=np.float32), "w")
    output = helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [600])
    model = helper.make_model(helper.make_graph([], "g", [], [output], [weight]))
    onnx.save(model, tmp_path / "blobs/m.onnx", save_as_external_data=True, location="m.data")
    assert local_path(form("hf://me/net@v2/onnx/m.onnx")) == tmp_path / "snapshot/onnx/m.onnx"
    assert fake_hub == [("me/net", "onnx/m.onnx", "v2"), ("me/net", "onnx/m.data", "v2")]


def test_a_missing_file_is_named(fake_hub):
    with pytest.raises(PlanishError, match=r"'me/net' has no file 'absent\.onnx'"):
        local_path("hf://me/net/absent.onnx")


@pytest.mark.parametrize("path", ["hf://", "hf://me/net", "hf://me/net/../other.onnx"])
def test_an_incomplete_address_shows_the_form(fake_hub, path):
    with pytest.raises(PlanishError, match="hf://owner/repo/file"):
        local_path(path)
    assert not fake_hub


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(PlanishError, match=r"planish\[hub\]"):
        local_path("hf://me/net/m.onnx")
