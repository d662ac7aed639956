"""The public entry point. It imports numpy and onnxruntime only once an engine is made, as they start threads."""

import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from d3_decide.errors import D3Error, RequestError
from d3_decide.inference.json_values import plain
from d3_decide.inference.single_question import best_option, single_question
from d3_decide.inference.typed import decision_from, questions_from
from d3_decide.limits import MAX_PROMPT_TOKENS
from d3_decide.messages import stand_in_notice, warn
from d3_decide.settings import DEFAULT_SIZE, Settings
from d3_decide.types import Kind, Precision, Request, Response, Timing

if TYPE_CHECKING:
    from d3_decide.fitting.result import Fitted
    from d3_decide.inference.model import LoadedModel
    from d3_decide.inference.prepare import Prepared

_NO_QUESTIONS: Mapping[str, Any] = {}  # refused
_MOST_READ_AHEAD = 256  # requests; bounds a run of refused ones, which add no tokens


class D3Engine:
    """Answers typed questions about a state. One engine can be shared between threads.

    `model` is a size (edge, lite, nano, mini, flash, d3.1-nano), a stand-in ("tiny", "d3.1-tiny"), a converted or
    exported folder, or a checkpoint folder.
    docs/python.md describes the options.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_SIZE,
        *,
        device: str = "cpu",
        require_gpu: bool = False,
        providers: Sequence[str | tuple[str, dict[str, Any]]] | None = None,
        precision: Precision | None = None,
        seq_len: int | None = None,
        intra_op_threads: int | None = None,
        max_tokens: int | None = None,
        max_image_pixels: int | None = None,
        media_cache_bytes: int = Settings.media_cache_bytes,
        state_cache_bytes: int = Settings.state_cache_bytes,
        permutation_average: bool = False,
        model_name: str | None = None,
        vendor_quirks: bool = False,
    ) -> None:
        from d3_decide.folder import METADATA_FILE
        from d3_decide.inference.model import LoadedModel
        from d3_decide.runtime.devices import choose_placement
        from d3_decide.store import locate
        from d3_decide.store.checks.gpu_check import load_on_gpu

        model, precision = plain(model), plain(precision)
        self.settings = settings = Settings(
            device=plain(device),
            require_gpu=require_gpu,
            providers=providers,
            seq_len=plain(seq_len),
            intra_op_threads=plain(intra_op_threads),
            max_tokens=MAX_PROMPT_TOKENS if max_tokens is None else plain(max_tokens),
            max_image_pixels=plain(max_image_pixels),
            media_cache_bytes=plain(media_cache_bytes),
            state_cache_bytes=plain(state_cache_bytes),
            permutation_average=permutation_average,
            model_name=plain(model_name),
            vendor_quirks=vendor_quirks,
        )
        is_converted = isinstance(model, str | os.PathLike) and Path(model, METADATA_FILE).is_file()
        # An unusable device is refused before any download.
        placement = None if is_converted else choose_placement(settings, precision)
        self.folder = locate(model, precision)
        if placement is None or (placement.uses_cuda_kernels and not self.folder.graphs("decoder", "cuda")):
            placement = choose_placement(settings, folder=self.folder)
        loaded = (load_on_gpu if placement.uses_cuda_kernels else LoadedModel)(self.folder, settings, placement)
        self._model: LoadedModel | None = loaded
        self._this_thread = threading.local()
        self.model_name, self.max_tokens, self.modalities = loaded.name, loaded.max_tokens, loaded.modalities
        self.is_stand_in, self.group_tokens = self.folder.metadata.stand_in, loaded.backend.group_tokens
        if self.is_stand_in:
            warn(stand_in_notice(self.folder.metadata.model_name))
        elif self.folder.metadata.check.outcome == "unchecked":
            warn(f"{self.model_name} is unchecked: it is a fine-tune, with no published answers to compare with.")

    @property
    def providers_used(self) -> dict[str, str]:
        """The execution provider that really runs each loaded graph."""
        return self._open_model().providers_used

    @property
    def last_timing(self) -> Timing | None:
        """Seconds spent on this thread's latest request, or latest group of requests."""
        return getattr(self._this_thread, "timing", None)

    def system_one(
        self,
        state: Any = None,
        questions: Mapping[str, Any] = _NO_QUESTIONS,
        *,
        images: Sequence[Any] | None = None,
        videos: Sequence[Any] | None = None,
    ) -> Response:
        """A bad request raises RequestError; a bad question gets an error answer while the others are answered."""
        started = time.perf_counter()
        prepared = self.prepare(Request(state=state, questions=questions, images=images, videos=videos))
        return self.run([prepared], time.perf_counter() - started)[0]

    @overload
    def system_one_many(
        self, requests: Iterable[Request], return_errors: Literal[False] = False
    ) -> Iterator[Response]: ...
    @overload
    def system_one_many(
        self, requests: Iterable[Request], return_errors: bool
    ) -> Iterator[Response | RequestError]: ...
    def system_one_many(
        self, requests: Iterable[Request], return_errors: bool = False
    ) -> Iterator[Response | RequestError]:
        """Responses in order. It reads a few requests ahead, so that short ones run together."""
        if isinstance(requests, Mapping):
            raise RequestError("system_one_many takes an iterable of requests; for one request, call system_one")
        for group, prepare_s in self._groups(requests, return_errors):
            prepared = [item for item in group if not isinstance(item, RequestError)]
            in_order = iter(self.run(prepared, prepare_s, is_batch=True))
            for item in group:
                yield item if isinstance(item, RequestError) else next(in_order)

    def prepare(self, request: Request, *, max_pixels: int | None = None) -> "Prepared":
        """The first half of `system_one`, for callers that schedule the work: checks, media and tokens.

        Media with more than `max_pixels` in all are refused before any is decoded.
        """
        return self._open_model().prepare(request, max_pixels)

    def run(self, requests: Sequence["Prepared"], prepare_s: float = 0, *, is_batch: bool = False) -> list[Response]:
        """The second half. Short requests run faster together, up to `group_tokens` tokens in all.

        With `is_batch`, a state enters the state cache only when it recurs.
        """
        responses, self._this_thread.timing = self._open_model().run(requests, prepare_s, is_batch)
        return responses

    def ask(
        self, state: Any, images: Sequence[Any] | None, kind: Kind, instructions: Any, options: Any = None
    ) -> bool | int:
        """One question: a bool for noul, else the index of the likeliest option. A failed question raises."""
        questions = {"question": single_question(kind, instructions, options)}
        return best_option(self.system_one(state=state, questions=questions, images=images)["answers"]["question"])

    def decide[Decision](
        self,
        state: Any,
        decision: type[Decision],
        *,
        images: Sequence[Any] | None = None,
        videos: Sequence[Any] | None = None,
    ) -> Decision:
        """A dataclass, TypedDict or pydantic model with each field decided. A failed question raises."""
        response = self.system_one(state=state, questions=questions_from(decision), images=images, videos=videos)
        return decision_from(decision, response["answers"])

    def label[Table](
        self,
        table: Table,
        questions: Mapping[str, Any],
        *,
        state: str | Sequence[str] | None = None,
        images: str | Sequence[str] | None = None,
        probabilities: bool = False,
    ) -> Table:
        """A copy of a DataFrame or a list of dicts, with `d3 batch`'s columns. `state` and `images` name columns."""
        from d3_decide.batch.label import label_table

        labelled: Table = label_table(self, table, questions, state, images, probabilities)
        return labelled

    def fit(
        self,
        table: Any,
        questions: Mapping[str, Any],
        *,
        labels: Mapping[str, str],
        state: str | Sequence[str] | None = None,
        images: str | Sequence[str] | None = None,
        target_precision: float = 0.95,
    ) -> "Fitted":
        """Learns from a DataFrame, a list of dicts or a file. `labels` has each question's column of right answers."""
        from d3_decide.fitting.run import fit_table

        return fit_table(self, table, questions, labels, state, images, target_precision)

    def token_ids(
        self,
        *,
        state: Any = None,
        questions: Mapping[str, Any],
        images: Sequence[Any] | None = None,
        videos: Sequence[Any] | None = None,
    ) -> dict[str, list[int]]:
        """The prompt of each question that would run."""
        return self._open_model().token_ids(Request(state=state, questions=questions, images=images, videos=videos))

    def close(self) -> None:
        """Frees the model, once calls under way in other threads have returned."""
        self._model = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_model(self) -> "LoadedModel":
        if (model := self._model) is None:
            raise D3Error("this engine is closed")
        return model

    def _groups(
        self, requests: Iterable[Request], return_errors: bool
    ) -> Iterator[tuple[list["Prepared | RequestError"], float]]:
        """Prepared requests in groups worth running together, each with the seconds that preparing it took."""
        group: list[Prepared | RequestError] = []
        tokens, seconds = 0, 0.0
        try:
            for request in requests:
                started = time.perf_counter()
                try:
                    group.append(prepared := self.prepare(request))
                    tokens += prepared.work_tokens
                except RequestError as error:
                    if not return_errors:
                        raise
                    group.append(error)
                seconds += time.perf_counter() - started
                if tokens >= self.group_tokens or len(group) == _MOST_READ_AHEAD:
                    yield group, seconds
                    group, tokens, seconds = [], 0, 0.0
        except Exception:
            if group:  # the requests before a failure still get their responses
                yield group, seconds
            raise
        if group:
            yield group, seconds
