"""A model in memory. It wires the steps from requests to responses."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from d3_decide.folder import ModelFolder
from d3_decide.inference.answers import answer_from_logits
from d3_decide.inference.prepare import Asked, Prepared, Preparer
from d3_decide.inference.state_cache import StateCache
from d3_decide.inference.tokenizer import Tokenizer
from d3_decide.inference.vision import VisionEncoder
from d3_decide.runtime.backend import Embeddings, Prompt, StateBlock
from d3_decide.runtime.buckets import build_padded_inputs
from d3_decide.runtime.choose import open_backend, open_streams, vision_session
from d3_decide.runtime.devices import choose_placement
from d3_decide.runtime.int8 import activation_range
from d3_decide.runtime.session import Placement
from d3_decide.runtime.state_once import StateOnceBackend
from d3_decide.runtime.tables import Table
from d3_decide.settings import Settings
from d3_decide.types import Answer, Floats, Request, Response, Timing

_DEFAULTS = Settings()


class LoadedModel:
    def __init__(self, folder: ModelFolder, settings: Settings = _DEFAULTS, placement: Placement | None = None) -> None:
        metadata, placement = folder.metadata, placement or choose_placement(settings, folder=folder)
        placement = replace(placement, cpu_inputs=activation_range(folder, placement))
        self.name = settings.model_name or metadata.model_name
        self.max_tokens = min(settings.max_tokens, metadata.max_length or settings.max_tokens)
        if folder.is_fixed:
            self.max_tokens = min(self.max_tokens, max(folder.buckets))
        self.precision = metadata.precision
        self._temperature = metadata.temperature
        self._table = Table(folder, "embeddings")
        streams = open_streams(folder, placement)
        with ThreadPoolExecutor(1) as pool:
            tokenizer = pool.submit(Tokenizer, folder, read_control_tokens=settings.vendor_quirks)
            self.backend = open_backend(folder, placement, streams, settings.seq_len)
        if isinstance(self.backend, StateOnceBackend):
            self._state_cache = StateCache(settings.state_cache_bytes, self.backend.count_state_bytes)
        else:  # its graphs return no state
            self._state_cache = StateCache(0, lambda token_count: token_count)
        self.modalities = folder.modalities
        self._vision = None
        if not folder.media_refusal() and (head_size := metadata.vision_head_size):
            table = Table(folder, "vision_positions")
            session = vision_session(folder, placement)
            self._vision = VisionEncoder(
                session, streams, table, head_size, folder.most_patches, settings.media_cache_bytes
            )
        repeats_state = not isinstance(self.backend, StateOnceBackend)
        self.prepare = Preparer(tokenizer.result(), folder, settings, self.max_tokens, repeats_state).prepare

    @property
    def providers_used(self) -> dict[str, str]:
        used = {"decoder": self.backend.provider}
        if self._vision and self._vision.session.is_loaded:
            used["vision"] = self._vision.session.provider
        return used

    def respond(self, request: Request) -> Response:
        return self.run([self.prepare(request)])[0][0]

    def run(
        self, requests: Sequence[Prepared], prepare_s: float = 0, is_batch: bool = False
    ) -> tuple[list[Response], Timing]:
        started = time.perf_counter()
        states = self._state_cache.look_up_states(requests, is_batch)
        prompts, embeddings = self._with_media(requests, states)
        encoded = time.perf_counter()
        keys = [[(prompt.state, prompt.tokens.tobytes()) for prompt in own] for own in prompts]
        distinct = {key: prompt for pair in zip(keys, prompts, strict=True) for key, prompt in zip(*pair, strict=True)}
        features = any(request.needs_features for request in requests)
        rows = self.backend.logits(list(distinct.values()), embeddings, features) if distinct else ()
        self._state_cache.store_states(states)
        logits = dict(zip(distinct, rows, strict=True))
        responses = [
            self._response(request, [logits[key] for key in own]) for request, own in zip(requests, keys, strict=True)
        ]
        ended = time.perf_counter()
        vision_s = encoded - started if len(embeddings.media) else 0.0
        decode_s = ended - started - vision_s
        total_s = prepare_s + vision_s + decode_s
        return responses, Timing(prepare_s=prepare_s, vision_s=vision_s, decode_s=decode_s, total_s=total_s)

    def token_ids(self, request: Request) -> dict[str, list[int]]:
        prepared = self.prepare(request)
        state_ids = prepared.state.tokens.tolist() if prepared.state else []
        asked = {name: item for name, item in prepared.questions.items() if isinstance(item, Asked)}
        return {name: state_ids + item.prompts[0].tokens.tolist() for name, item in asked.items()}

    def graph_inputs(self, requests: Sequence[Request]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """What the decoder reads of each prompt, and the vision tower of each picture."""
        prepared = [self.prepare(request) for request in requests]
        states = {request.state_key: StateBlock(request.state) for request in prepared if request.state}
        prompts, embeddings = self._with_media(prepared, states)
        decoder = [build_padded_inputs(prompt, embeddings, prompt.length) for own in prompts for prompt in own]
        return decoder, [self._vision.inputs(each) for own in prepared for each in own.pictures if self._vision]

    def close(self) -> None:
        """Unmaps the folder's files now: Windows can't remove or rename them while they are mapped."""
        del self.backend, self._table, self._vision, self._state_cache

    def _with_media(
        self, requests: Sequence[Prepared], states: Mapping[bytes, StateBlock]
    ) -> tuple[list[list[Prompt]], Embeddings]:
        """Each request's prompts, with every pad token replaced by the token of its picture's row."""
        blocks = [states[request.state_key] if request.state else None for request in requests]
        pictures = [
            () if state and state.encoded else each.pictures for each, state in zip(requests, blocks, strict=True)
        ]
        media, used = np.empty((0, self._table.shape[1]), np.float32), [np.empty(0, np.int64)] * len(requests)
        if self._vision and any(pictures):
            media, used = self._vision.encode(pictures)
        prompts = []
        for request, state, rows in zip(requests, blocks, used, strict=True):
            if state and len(rows):
                state.prompt = state.prompt.with_media(request.pad_places, rows)
            prompts.append(
                [
                    replace(prompt, state=state) if state else prompt.with_media(request.pad_places, rows)
                    for prompt in request.prompts()
                ]
            )
        return prompts, Embeddings(self._table, media)

    def _response(self, request: Prepared, logits: Sequence[Floats]) -> Response:
        answers: dict[str, Answer] = {}
        rows = iter(logits)
        for name, item in request.questions.items():
            if isinstance(item, Asked):
                answers[name] = answer_from_logits(item.question, [next(rows) for _ in item.prompts], self._temperature)
            else:
                answers[name] = item
        return {"model": self.name, "answers": answers, "usage": {"input_tokens": request.tokens, "output_tokens": 0}}
