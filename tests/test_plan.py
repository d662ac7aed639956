import numpy as np
import pytest

from d3_decide.runtime import plan
from d3_decide.runtime.backend import Prompt


def random_prompts(seed):
    """Distinct prompts that branch off one another at random places; some are prefixes of others."""
    generator = np.random.default_rng(seed)
    found = [tuple(generator.integers(3, size=generator.integers(1, 900)))]
    for _ in range(generator.integers(90)):
        parent = found[generator.integers(len(found))]
        found.append(
            parent[: generator.integers(len(parent) + 1)]
            + tuple(generator.integers(3, size=generator.choice([0, 1, 2, 40, 600])))
        )
    return [
        Prompt(np.array(tokens), np.zeros((len(tokens), 3), np.float32)) for tokens in dict.fromkeys(found) if tokens
    ]


def history(segments, row):
    """The rows that the recurrence has seen when it has read `row`."""
    start, _, parent = next(segment for segment in segments if segment[0] <= row < segment[1])
    earlier = history(segments, segments[parent - 1][1] - 1) if parent else []
    return earlier + list(range(start, row + 1))


@pytest.mark.parametrize("seed", range(25))
def test_every_prompt_is_read_once_with_exactly_its_own_history(seed):
    prompts, seen = random_prompts(seed), []
    for run in plan.plan_runs(prompts, 1 + seed % 4, 1024 * (seed % 4)):
        numbers = iter(run.order)
        for rows, segments, spans in zip(run.pack_rows, run.pack_segments, run.pack_prompts, strict=True):
            assert len(rows) <= plan.PACK_TOKENS or len(spans) == 1
            for start, end in spans:
                seen.append(next(numbers))
                assert run.tokens[rows[start:end]].tolist() == prompts[seen[-1]].tokens.tolist()
                assert history(run.segments.tolist(), rows[end - 1]) == rows[start:end].tolist()
                assert history(segments.tolist(), end - 1) == list(range(start, end))
    assert sorted(seen) == list(range(len(prompts)))


@pytest.mark.parametrize("streams", [1, 2, 3])
def test_a_long_state_is_computed_once_for_all_its_questions(streams):
    prompts = [Prompt(np.array([*range(900), last]), np.zeros((901, 3), np.float32)) for last in range(20)]
    (run,) = plan.plan_runs(prompts, streams, 1024 * (streams - 1))
    assert len(run.tokens) == 920


@pytest.mark.parametrize(
    ("length", "count", "streams", "sizes"),
    [
        (100, 1, 8, [1]),
        (100, 3, 2, [1, 2]),
        (100, 24, 2, [6] * 4),
        (800, 3, 2, [1, 2]),
        (100, 5, 64, [1] * 5),
        (2000, 3, 2, [3]),
    ],
)
def test_prompts_are_shared_out_evenly_unless_too_long_to_run_side_by_side(length, count, streams, sizes):
    prompts = [Prompt(np.array([*range(1, length), last]), np.zeros((length, 3), np.float32)) for last in range(count)]
    assert sorted(len(run.order) for run in plan.plan_runs(prompts, streams, 1024 * (streams - 1))) == sizes
