"""Converting a fine-tune to int8: it is calibrated, compared with its own fp32 answers, and never refused for drift."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from store_support import edit_json

from d3_decide import D3Engine, store
from d3_decide.cli import main
from d3_decide.errors import ModelError
from d3_decide.folder import METADATA_FILE
from d3_decide.inference.vision import VisionEncoder
from d3_decide.store import conversion
from d3_decide.store.checks import drift, fidelity
from d3_decide.store.samples.for_calibration import calibration_requests
from d3_decide.store.samples.for_checking import sample_requests
from d3_export import safetensors, stand_in
from d3_export.config import FULL, LINEAR
from d3_export.convert import DECODER_FLOAT_STEPS, TOWER_FLOAT_STEPS


@pytest.fixture
def fine_tune(tiny_checkpoint, tmp_path):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "mine")
    (folder / "MODEL_MANIFEST.json").unlink()
    return folder


def to_int8(checkpoint, name="out", **options):
    return store.prepare(checkpoint, checkpoint.parent / name, precision="int8", seq_lens=[], **options)


def test_the_check_has_100_questions_that_calibration_does_not_see():
    checked = sample_requests(with_images=False).values()
    assert sum(len(request["questions"]) for request in checked) >= 100
    seen = [request["state"] for request in calibration_requests(with_images=False) if request["state"]]
    assert not any(request["state"] in seen for request in checked)


def test_the_stored_figures_are_those_of_the_two_engines(fine_tune, engine, monkeypatch, capsys):
    monkeypatch.setattr(fidelity, "MOST_MEAN_DRIFT", 1)
    monkeypatch.setattr("d3_decide.messages._LOG_EVERY_S", 0)
    folder = to_int8(fine_tune)
    said = capsys.readouterr().err
    assert said.index("takes about") < said.index(" requests, ") < said.index(" layers, ") < said.index("Drift from")
    requests = sample_requests(with_images=True).values()
    with D3Engine(folder.path) as int8:
        measured = drift.measure(int8.system_one_many(requests), engine.system_one_many(requests))
    stored = folder.metadata.check.drift
    assert (stored.questions, stored.flipped) == (measured.questions, measured.flipped)
    assert (stored.mean, stored.worst) == pytest.approx((measured.mean, measured.worst), abs=1e-5)
    assert 0 < stored.mean < 0.03 and folder.metadata.calibration_tokens > 5000
    monkeypatch.setenv("D3_TINY_MODEL_DIR", str(folder.path))
    for command in (["list"], ["check", "--model-dir", str(folder.path)]):
        assert main(command) == 0
        shown = capsys.readouterr().out
        assert str(stored) in shown and "converting again" not in shown
    main(["list", "--json"])
    assert json.loads(capsys.readouterr().out)["models"][0]["drift"]["mean"] == stored.mean


@pytest.mark.usefixtures("few_samples")
def test_calibration_is_deterministic_and_covers_the_tower(fine_tune, monkeypatch):
    monkeypatch.setattr(fidelity, "MOST_MEAN_DRIFT", 1)
    first, second = (to_int8(fine_tune, name).metadata.files for name in "ab")
    assert first == second
    inputs = fidelity.LoadedModel.graph_inputs
    monkeypatch.setattr(fidelity.LoadedModel, "graph_inputs", lambda *given: (inputs(*given)[0], []))
    assert to_int8(fine_tune, "c").metadata.files["weights.bin"] != first["weights.bin"]


@pytest.mark.usefixtures("few_samples")
@pytest.mark.parametrize(
    ("means", "tried", "kept"),
    [
        ([(0.01, 0.01)], [(0, 0)], (0, 0)),
        ([(0.03, 0.01), (0.019, 0.01)], [(0, 0), (1, 0)], (1, 0)),
        ([(0.01, 0.03), (0.01, 0.01)], [(0, 0), (0, 1)], (0, 1)),
        ([(0.05, 0.01), (0.03, 0.01), (0.04, 0.01)], [(0, 0), (1, 0), (2, 0), (1, 0)], (1, 0)),
        ([(0.03, 0.2)] * 3 + [(0.03, 0.01)], [(0, 0), (1, 0), (2, 0), (2, 1)], (2, 1)),
        (
            [(0.01, 0.1), (0.01, 0.03)] + [(0.01, 0.04)] * 3,
            [(0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (0, 1)],
            (0, 1),
        ),
    ],
)
def test_a_mean_drift_past_the_limit_takes_the_float_steps(fine_tune, monkeypatch, capsys, means, tried, kept):
    made, convert, compare, left = [], conversion.convert, fidelity.Baseline.compare, iter(means)

    def counted(*paths, precision, float_projections, **options):
        made.extend([float_projections] * (precision == "int8"))
        return convert(*paths, precision=precision, float_projections=float_projections, **options)

    def scripted(baseline, folder, **which):
        (text, pictures), record = next(left), compare(baseline, folder, **which).record
        too_far = {kind: mean for kind, mean in {"text": text, "pictures": pictures}.items() if mean > 0.02}
        return fidelity.Fidelity(replace(record, mean=text), too_far)

    monkeypatch.setattr(conversion, "convert", counted)
    monkeypatch.setattr(fidelity.Baseline, "compare", scripted)
    metadata = to_int8(fine_tune).metadata
    assert made == [DECODER_FLOAT_STEPS[decoder] + TOWER_FLOAT_STEPS[tower] for decoder, tower in tried]
    assert tuple(metadata.float_projections) == DECODER_FLOAT_STEPS[kept[0]] + TOWER_FLOAT_STEPS[kept[1]]
    assert metadata.check.drift.mean == means[tried.index(kept)][0]
    assert ("Where it matters, use fp32" in capsys.readouterr().err) is (max(means[tried.index(kept)]) > 0.02)


@pytest.mark.usefixtures("few_samples")
def test_a_random_stand_in_takes_no_float_steps(tiny_checkpoint, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "random")
    edit_json(folder / "MODEL_MANIFEST.json", lambda manifest: manifest.update(model_name="d3-lite-random"))
    monkeypatch.setattr(fidelity, "MOST_MEAN_DRIFT", 0)
    metadata = to_int8(folder).metadata
    assert metadata.check.drift.mean > 0 and not metadata.float_projections


def test_the_tiny_model_is_neither_calibrated_nor_told_to_convert_again(capsys):
    metadata = store.locate("tiny", "int8").metadata
    assert (metadata.calibration_tokens, metadata.check.drift) == (0, None)
    assert main(["list"]) == 0 and "converting again" not in capsys.readouterr().out


def test_a_fine_tune_too_short_for_the_built_in_requests_still_converts(fine_tune, capsys):
    edit_json(fine_tune / "decision_config.json", lambda config: config.update(max_length=64))
    metadata = to_int8(fine_tune).metadata
    assert (metadata.calibration_tokens, metadata.check.drift) == (0, None)
    assert "could not be measured" in capsys.readouterr().err


@pytest.mark.usefixtures("few_samples")
def test_a_stop_during_calibration_leaves_nothing(fine_tune, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("d3_export.kernels.int8.quantise", stop)
    with pytest.raises(KeyboardInterrupt):
        to_int8(fine_tune)
    assert list(fine_tune.parent.iterdir()) == [fine_tune]


@pytest.mark.usefixtures("few_samples")
@pytest.mark.parametrize("layers", [[LINEAR, LINEAR], [FULL, LINEAR], [FULL]])
def test_any_order_of_layers_is_calibrated(tmp_path, layers):
    config = stand_in.tiny_config(layer_types=layers, intermediate_size=77)
    stand_in.write_random(tmp_path / "other", config, name="other", attention_mode="causal")
    metadata = to_int8(tmp_path / "other", vision=False).metadata
    assert metadata.calibration_tokens and 0 < metadata.check.drift.mean < 0.05


@pytest.mark.usefixtures("few_samples")
def test_a_real_drift_past_the_limit_is_reported_for_text_and_for_pictures(fine_tune, monkeypatch, capsys):
    monkeypatch.setattr(fidelity, "MOST_MEAN_DRIFT", 0)
    monkeypatch.setattr(conversion.Job, "float_steps", lambda _: ([()], [()]))
    to_int8(fine_tune)
    said = capsys.readouterr().err
    assert "the mean drift on text is" in said and "the mean drift on pictures is" in said


@pytest.mark.usefixtures("few_samples")
@pytest.mark.parametrize("fails", [True, False])
def test_a_tower_that_fails_or_gives_nan_leaves_text_as_without_it(fine_tune, monkeypatch, fails):
    def broken(encoder, picture, turn, run=VisionEncoder._run):
        if fails:
            raise ModelError("the tower failed")
        return run(encoder, picture, turn) * np.nan

    monkeypatch.setattr(fidelity, "MOST_MEAN_DRIFT", 1)
    monkeypatch.setattr(fidelity, "calibration_requests", lambda **which: calibration_requests(**which)[32:])
    monkeypatch.setattr(fidelity, "sample_requests", lambda **which: dict([*sample_requests(**which).items()][37:]))
    monkeypatch.setattr(VisionEncoder, "_run", broken)
    ours, text_only = to_int8(fine_tune).metadata, to_int8(fine_tune, "text", vision=False).metadata
    assert ours.check.drift.questions and ours.check.drift == text_only.check.drift


@pytest.mark.usefixtures("few_samples")
@pytest.mark.filterwarnings("error")
def test_a_network_that_overflows_converts_without_numpy_warnings(fine_tune, capsys):
    file = fine_tune / "model.safetensors"
    tensors = safetensors.read_header(file)
    values = {name: each.read() * np.float32(1e30 if "layers.1.mlp" in name else 1) for name, each in tensors.items()}
    safetensors.write(file, {name: each.shape for name, each in values.items()}, "F32", lambda name: [values[name]])
    assert to_int8(fine_tune).metadata.check.drift is None
    assert "could not be measured" in capsys.readouterr().err


def test_a_model_whose_checkpoint_is_gone_is_not_told_to_convert_again(tiny_checkpoint, tmp_path, capsys):
    checkpoint = shutil.copytree(tiny_checkpoint, tmp_path / "mine")
    edit_json(store.locate(checkpoint, "int8").path / METADATA_FILE, lambda saved: saved.pop("calibration_tokens"))
    assert main(["list"]) == 0 and "converting again" in capsys.readouterr().out
    shutil.rmtree(checkpoint)
    assert main(["list"]) == 0 and "converting again" not in capsys.readouterr().out
