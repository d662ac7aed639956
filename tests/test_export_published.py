"""Exporting a published size, from a loopback server that serves a stand-in as the Hub would."""

from contextlib import closing

import pytest
import test_first_use
from store_support import REVISION, edit_json

from d3_decide import ModelError, export_model, store
from d3_decide.folder import ModelFolder
from d3_decide.inference.model import LoadedModel
from d3_decide.metadata import Source
from d3_decide.store import published
from d3_decide.store.checks import self_check

hub, release = test_first_use.hub, test_first_use.release
TOO_SHORT_FOR_THE_VECTORS = 256


def spoil(vector):
    def change(vectors):
        for answer in vectors[vector]["probabilities"]["edge"].values():
            answer.update(dict.fromkeys(answer, 2.0))

    edit_json(published.DATA / "vectors.json", change)


@pytest.mark.parametrize("format", ["onnx", "onnx-portable", "ncnn"])
def test_an_export_has_the_whole_self_check_though_its_length_is_too_short(hub, format):
    folder = ModelFolder.open(export_model("edge", "out", format=format, seq_len=TOO_SHORT_FOR_THE_VECTORS))
    check = folder.metadata.check
    assert check.outcome == "passed"
    assert set(check.largest_gaps) == {vector.name for vector in published.vectors()}
    assert folder.metadata.source == Source("export", "edge", revision=REVISION)
    assert {"LICENSE", "NOTICE"} <= {path.name for path in folder.path.iterdir()}
    with closing(LoadedModel(folder)) as model:
        asked = {vector.name for vector in self_check.askable(folder, model)}
    assert ("readme_text" in asked) is (format == "onnx")


def test_the_stores_conversion_is_the_default_engine_and_stays_as_it_was(hub, capsys):
    stored = store.locate("edge")
    hub.requests.clear()
    out = export_model("edge", "out", format="onnx-portable", seq_len=TOO_SHORT_FOR_THE_VECTORS)
    assert f"from {stored.path}" in capsys.readouterr().err
    assert ModelFolder.open(out).metadata.check.largest_gaps == stored.metadata.check.largest_gaps
    assert ModelFolder.open(stored.path).metadata == stored.metadata
    assert not hub.downloads()


def test_a_failed_text_self_check_leaves_no_export(hub, tmp_path):
    spoil("readme_text")
    with pytest.raises(ModelError, match="self-check of d3-edge failed"):
        export_model("edge", "out", format="ncnn", seq_len=TOO_SHORT_FOR_THE_VECTORS)
    assert not (tmp_path / "out").exists()


def test_a_failed_image_self_check_gives_an_export_that_refuses_images(hub):
    spoil("readiness_image")
    out = export_model("edge", "out", format="onnx-portable", seq_len=TOO_SHORT_FOR_THE_VECTORS)
    assert "image self-check failed" in ModelFolder.open(out).media_refusal()
