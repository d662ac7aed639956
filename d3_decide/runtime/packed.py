"""The CPU backend of noncausal models: no padding, shared prefixes, short prompts in one product."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from d3_decide.runtime.backend import Embeddings, Prompt
from d3_decide.runtime.plan import Run, plan_runs
from d3_decide.runtime.session import Session, Turn
from d3_decide.runtime.streams import Streams, Task
from d3_decide.types import Floats

GROUP_TOKENS = 2048  # for one stream
LONG_RUN_TOKENS = 4096  # past this, the run's memory goes back to the system


class PackedBackend:
    def __init__(self, session: Session, streams: Streams) -> None:
        self._session, self._streams = session, streams
        self.group_tokens = GROUP_TOKENS + 2 * streams.side_tokens

    @property
    def provider(self) -> str:
        return self._session.provider

    def logits(self, prompts: Sequence[Prompt], embeddings: Embeddings, features: bool = False) -> Floats:
        runs = list(plan_runs(prompts, self._streams.count, self._streams.side_tokens))
        work = partial(self._run, embeddings, features)
        tasks = [Task(self._session, sum(map(len, run.pack_rows)), partial(work, run)) for run in runs]
        return np.concatenate(self._streams.run(tasks))[np.argsort([number for run in runs for number in run.order])]

    def _run(self, embeddings: Embeddings, features: bool, run: Run, turn: Turn) -> Floats:
        inputs = {
            "embeddings": embeddings.rows(run.tokens)[None],
            "positions": run.positions[None],
            "segments": run.segments,
            "pack_rows": run.pack_rows,
            "pack_segments": run.pack_segments,
            "pack_prompts": run.pack_prompts,
        }
        lengths = [len(rows) for rows in run.pack_rows]
        is_long = sum(lengths) > LONG_RUN_TOKENS or max(lengths) > LONG_RUN_TOKENS // 2
        if not features:
            return self._session.run(inputs, release_memory=is_long, turn=turn)
        logits, states, last = self._session.outputs(
            inputs, ("states", "last_state"), release_memory=is_long, turn=turn
        )
        ends = np.cumsum([end - start for pack in run.pack_prompts for start, end in pack])
        means = [own[1:].mean(0) for own in np.split(states[0], ends[:-1])]
        return np.hstack([logits, np.stack(means), last[0]])
