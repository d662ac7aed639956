"""Turns pictures into the rows that replace their pad tokens, encoding each picture once."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from d3_decide.positions import Grid, patch_angles, patch_embeddings
from d3_decide.runtime.backend import Runner
from d3_decide.runtime.lru_cache import LruCache
from d3_decide.runtime.session import Turn
from d3_decide.runtime.streams import Streams, Task
from d3_decide.runtime.tables import Table
from d3_decide.types import Floats, Integers

if TYPE_CHECKING:
    from d3_decide.media import Picture

_PATCHES_IN_A_ROW = 4
_PATCHES_A_TOKEN = 2  # in memory and time
_LARGE_PATCHES = 2048  # past this, the run's memory goes back to the system


class VisionEncoder:
    def __init__(
        self,
        session: Runner,
        streams: Streams,
        table: Table,
        head_size: int,
        fixed_patches: int | None,
        cache_bytes: int,
    ) -> None:
        self.session, self._fixed_patches, self._streams = session, fixed_patches, streams
        self._cache = LruCache[Floats](cache_bytes)

        @lru_cache(maxsize=1)  # a video's frames, and often a folder's pictures, have one size
        def position_inputs(grid: Grid) -> dict[str, Floats]:
            embeddings = patch_embeddings(grid, table.rows(np.arange(table.shape[0])))
            return {"position_embeddings": embeddings[None], "angles": patch_angles(grid, head_size)[None]}

        self._position_inputs = position_inputs

    def encode(self, requests: Sequence[Sequence[Picture]]) -> tuple[Floats, list[Integers]]:
        """The rows of all distinct pictures, and for each request which of those rows it uses, in order."""
        keys = [[picture.digest for picture in pictures] for pictures in requests]
        features = self._features(
            {key: each for pair in zip(keys, requests, strict=True) for key, each in zip(*pair, strict=True)}
        )
        ends = np.cumsum([len(rows) for rows in features.values()])
        rows_of = {
            key: np.arange(end - len(rows), end) for (key, rows), end in zip(features.items(), ends, strict=True)
        }
        used = [np.concatenate([np.empty(0, np.int64), *(rows_of[key] for key in own)]) for own in keys]
        return np.concatenate(list(features.values())), used

    def inputs(self, picture: Picture) -> dict[str, NDArray[Any]]:
        return {"patches": picture.patches[None], **self._position_inputs(picture.grid)}

    def _features(self, pictures: Mapping[bytes, Picture]) -> dict[bytes, Floats]:
        found, tasks = {}, {}
        for key, picture in pictures.items():
            if (features := self._cache.get_value(key)) is not None:
                found[key] = features
            else:
                tokens = (self._fixed_patches or len(picture.patches)) // _PATCHES_A_TOKEN
                tasks[key] = Task(self.session, tokens, partial(self._encoded, key, picture))
        found |= zip(tasks, self._streams.run(list(tasks.values())), strict=True)
        return {key: self._kept(key, found[key]) for key in pictures}  # the cache's order is not left to chance

    def _encoded(self, key: bytes, picture: Picture, turn: Turn) -> Floats:
        features = self._cache.get_value(key)  # another caller may have encoded it while this one waited
        return self._kept(key, self._run(picture, turn) if features is None else features)

    def _kept(self, key: bytes, features: Floats) -> Floats:
        self._cache.put_value(key, features, features.nbytes)
        return features

    def _run(self, picture: Picture, turn: Turn) -> Floats:
        inputs, real = self.inputs(picture), len(picture.patches)
        if total := self._fixed_patches:
            inputs = {name: np.pad(rows, ((0, 0), (0, total - real), (0, 0))) for name, rows in inputs.items()}
            inputs["mask"] = (np.arange(total) < real).astype(np.float32)[None]
        rows = self.session.run(inputs, release_memory=(total or real) > _LARGE_PATCHES, turn=turn)
        return rows[: real // _PATCHES_IN_A_ROW].copy()
