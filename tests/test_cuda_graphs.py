"""The CUDA kernel set and its batching, run on the CPU provider."""

import numpy as np
import pytest

from d3_decide import D3Engine, DeviceError
from d3_decide.folder import ModelFolder
from d3_decide.inference.model import LoadedModel
from d3_decide.metadata import Metadata
from d3_decide.runtime import batches, cuda
from d3_decide.runtime.session import CPU, Placement
from d3_decide.settings import Settings
from d3_export.convert import convert

ON_CPU = Placement([(CPU, {})], threads=1, uses_cuda_kernels=True)


def request(seed):
    generator = np.random.default_rng(seed)
    words = lambda most: "late " * int(generator.integers(1, most))  # noqa: E731
    questions = {
        f"q{n}": {"type": "noul", "instructions": f"{n} {words(30)}"} for n in range(generator.integers(1, 20))
    }
    images = [generator.integers(256, size=(40, 90, 3), dtype=np.uint8) for _ in range(seed % 3)]
    return {"state": words(60), "questions": questions, "images": images}


def yes(response):
    return [answer["noul"] for answer in response["answers"].values()]


@pytest.fixture
def model(tiny_folder):
    return LoadedModel(ModelFolder.open(tiny_folder), Settings(), ON_CPU)


def test_changing_shapes_give_the_default_answers_with_a_bounded_number_of_captures(model, engine, monkeypatch):
    monkeypatch.setattr(cuda, "MOST_CAPTURED", 2)
    for seed in (1, 2, 3, 4, 6, 9, 11, 14):
        for state in ("one", "two"):  # the same shape with other values reuses the buffers
            asked = request(seed) | {"state": state}
            assert yes(model.respond(asked)) == pytest.approx(yes(engine.system_one(**asked)), abs=2e-5)
    assert len(model.backend._session._captures) == 2


def test_running_out_of_memory_is_a_clear_error_and_the_model_still_works(model, monkeypatch):
    before = model.respond(request(3))

    def fail(*_):
        raise RuntimeError("BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer of size 9")

    monkeypatch.setattr(model.backend._session._session, "run", fail)
    monkeypatch.setattr(model.backend._session._session, "run_with_iobinding", fail)
    with pytest.raises(DeviceError, match="ran out of memory"):
        model.respond(request(3))
    assert model.respond(request(3)) == before


@pytest.mark.parametrize("seed", range(20))
def test_batches_hold_every_prompt_once_within_the_token_budget(seed):
    generator = np.random.default_rng(seed)
    lengths = (2 ** generator.uniform(5, 15, generator.integers(1, 200))).astype(int).tolist()
    planned = list(batches.plan_batches(lengths))
    assert sorted(number for batch in planned for number in batch) == list(range(len(lengths)))
    assert all(len(batch) == 1 or len(batch) * lengths[batch[0]] <= batches.BATCH_TOKENS for batch in planned)


def test_a_requests_questions_are_one_batch_in_a_bucket_with_little_padding():
    assert list(batches.plan_batches([128, 109, 108])) == [[0, 1, 2]]
    assert [batches.round_up(count, 2) for count in (1, 3, 5, 7, 9, 20)] == [1, 3, 6, 8, 12, 24]
    assert all(n <= batches.round_up(n, 4, 32) < max(n + 32, 1.25 * n) for n in range(1, 5000))


def test_an_fp16_folder_answers_on_the_cpu(tiny_checkpoint, engine, tmp_path):
    ModelFolder(tmp_path, Metadata.parse(convert(tiny_checkpoint, tmp_path, precision="fp16"))).save()
    assert yes(D3Engine(tmp_path).system_one(**request(1))) == pytest.approx(
        yes(engine.system_one(**request(1))), abs=1e-3
    )
