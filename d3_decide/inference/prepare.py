"""From a request to the prompts that answer it, with every limit checked before the expensive work."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from d3_decide.errors import RequestError, TooManyPixels
from d3_decide.folder import ModelFolder
from d3_decide.inference.prompt import PAD_TOKENS, Frame, question_text, state_text
from d3_decide.inference.questions import Question, ValidRequest, validate
from d3_decide.inference.tokenizer import Tokenizer
from d3_decide.limits import MAX_REQUEST_TOKENS
from d3_decide.positions import prompt_positions
from d3_decide.runtime.backend import Prompt
from d3_decide.settings import Settings
from d3_decide.stopping import check_stop
from d3_decide.types import ErrorAnswer, Integers, Request

if TYPE_CHECKING:
    from d3_decide.media import Medium, Picture

_ALWAYS_COUNTED = 4096  # text this short is quick to encode, and its error can give the exact count
_MARKS_A_MEDIUM = 2  # its start and end tokens


@dataclass(frozen=True)
class NumberedState:
    """A state that names its images by number, and so can be written only once their pages are counted."""

    write: Callable[[list[int]], Any]  # takes each image's count of pages


@dataclass(frozen=True)
class Asked:
    question: Question
    prompts: list[Prompt]  # two under permutation averaging


@dataclass(frozen=True)
class Prepared:
    questions: dict[str, Asked | ErrorAnswer]
    pictures: list[Picture]
    pad_places: Integers  # where the pictures' rows go; the same in every prompt
    notice: str | None = None
    state: Prompt | None = None  # a state-once model's state block; each prompt is then only its question block
    repeats_state: bool = False  # the graphs take whole prompts, and so compute `state` for each

    def prompts(self) -> list[Prompt]:
        return [prompt for item in self.questions.values() if isinstance(item, Asked) for prompt in item.prompts]

    @property
    def needs_features(self) -> bool:
        return any(isinstance(item, Asked) and item.question.needs_features for item in self.questions.values())

    @property
    def tokens(self) -> int:
        return self.state_tokens + sum(len(prompt.tokens) for prompt in self.prompts())

    @property
    def work_tokens(self) -> int:
        """The tokens that the backend computes, at most."""
        return self.tokens + self.repeats_state * self.state_tokens * (len(self.prompts()) - 1)

    @property
    def state_tokens(self) -> int:
        return len(self.state.tokens) if self.state else 0

    @cached_property
    def state_key(self) -> bytes:
        """Identifies the whole state block. Its pad tokens stand for pixels, so those are hashed too."""
        assert self.state
        pixels = b"".join(picture.digest for picture in self.pictures)
        return hashlib.sha256(self.state.tokens.tobytes()).digest() + hashlib.sha256(pixels).digest()


@dataclass(frozen=True)
class _Encoded:
    ids: list[int]  # empty for text so far past the limit that it was not encoded
    count: int


class Preparer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        folder: ModelFolder,
        settings: Settings,
        max_tokens: int,
        repeats_state: bool = False,
    ) -> None:
        self._tokenizer, self._frame, self._codes = tokenizer, Frame(tokenizer), list(folder.metadata.codes)
        self._folder, self._settings, self._max_tokens = folder, settings, max_tokens
        self._is_state_once, self._repeats_state = folder.is_state_once, repeats_state

    def prepare(self, request: Request, max_pixels: int | None = None) -> Prepared:
        valid = validate(self._with_numbers(request), vendor_quirks=self._settings.vendor_quirks)
        media = self._open_media(valid)
        if max_pixels is not None and (pixels := sum(medium.pixels for medium in media)) > max_pixels:
            raise TooManyPixels(f"the request's media have {pixels:,} pixels to decode; the limit is {max_pixels:,}")
        state = self._encode(state_text(valid.state))
        around = len(self._frame.opening) + state.count + len(self._frame.closing)
        # The blank line after the state, with whatever merged into it, opens every question block.
        opening_count = self._frame.count_question_opening(state.ids)

        # First by the media's headers, so that nothing is decoded for a request that cannot run.
        fewest = around + sum(medium.tokens + _MARKS_A_MEDIUM for medium in media)
        refused = {name: item for name, item in valid.questions.items() if not isinstance(item, Question)}
        asked = {name: item for name, item in valid.questions.items() if isinstance(item, Question)}
        for name, item in asked.items():
            if fault := self._fault(item, valid.state, bool(media)):
                refused[name] = {"type": item.kind, "error": "invalid_question", "message": fault}
        encoded = ((name, self._endings(item)) for name, item in asked.items() if name not in refused)
        endings = self._admit(
            encoded, asked, refused, fewest, opening_count, exact=bool(state.ids) and not valid.videos
        )

        decoded = [self._decode(medium) for medium in media] if endings else []
        start, spans = self._frame.start(decoded)
        around += len(start) - len(self._frame.opening)
        endings = self._admit(endings.items(), asked, refused, around, opening_count, exact=True)

        start_ids = np.array(start + state.ids, np.int64)
        pictures = [picture for medium in decoded for picture in medium]
        grids = [(span.start, picture.grid) for span, picture in zip(spans, pictures, strict=True)]

        state_block = None
        if self._is_state_once and endings:
            state_ids, start_ids = np.split(start_ids, [-opening_count])
            state_block = Prompt(state_ids, prompt_positions(len(state_ids), grids))

        def prompt(ending: _Encoded) -> Prompt:
            ids = np.concatenate([start_ids, ending.ids + self._frame.closing])
            if state_block:  # it ends with text, whose three positions are equal
                return Prompt(ids, prompt_positions(len(ids)) + state_block.positions[-1] + 1)
            return Prompt(ids, prompt_positions(len(ids), grids))

        questions: dict[str, Asked | ErrorAnswer] = {
            name: refused.get(name) or Asked(asked[name], [*map(prompt, endings[name])]) for name in valid.questions
        }
        pad_places = np.array([place for span in spans for place in span], np.int64)
        return Prepared(questions, pictures, pad_places, valid.notice, state_block, self._repeats_state)

    def _fault(self, question: Question, state: str, has_media: bool) -> str | None:
        if has_media and self._settings.vendor_quirks and _quotes_pad(state, question):
            return f"with media, the state and the question may not hold {' or '.join(PAD_TOKENS)}"
        if fit := question.fit:
            return fit.engine_fault(self._folder, self._settings) or fit.media_fault(has_media)
        return None

    def _with_numbers(self, request: Request) -> Request:
        state = request.get("state") if isinstance(request, dict) else None
        if not isinstance(state, NumberedState):
            return request
        from d3_decide.media import count_pages

        pages = count_pages(request["images"] or (), vendor_quirks=self._settings.vendor_quirks)
        return {**request, "state": state.write(pages)}

    def _open_media(self, request: ValidRequest) -> list[Medium]:
        if not request.images and not request.videos:
            return []
        if refusal := self._folder.media_refusal():
            raise RequestError(refusal)
        from d3_decide.media import open_images, open_videos  # text requests never pay for importing Pillow

        quirks = self._settings.vendor_quirks
        images = open_images(request.images, max_pixels=self._settings.max_image_pixels, vendor_quirks=quirks)
        media = images + open_videos(request.videos, vendor_quirks=quirks)
        for medium in media:
            self._check_size(medium)
        return media

    def _decode(self, medium: Medium) -> list[Picture]:
        check_stop()
        pictures = medium.decode()
        self._check_size(medium, pictures[0])  # dropped frames can change the size that the header promised
        return pictures

    def _check_size(self, medium: Medium, decoded: Picture | None = None) -> None:
        from d3_decide.media.sizes import PATCH, Size, check_patches

        if most := self._folder.most_patches:
            size = Size(decoded.grid[1] * PATCH, decoded.grid[0] * PATCH) if decoded else medium.size
            check_patches(medium.label, size, most)

    def _admit(
        self,
        candidates: Iterable[tuple[str, list[_Encoded]]],
        questions: dict[str, Question],
        refused: dict[str, ErrorAnswer],
        around: int,
        opening_count: int,
        exact: bool,
    ) -> dict[str, list[_Encoded]]:
        """The candidates that fit with `around` more tokens. The others are added to `refused`."""
        state_tokens = around - opening_count - len(self._frame.closing) if self._is_state_once else 0
        admitted, total = {}, state_tokens
        for name, endings in candidates:
            if (longest := around + max(ending.count for ending in endings)) > self._max_tokens:
                bound = "" if exact and all(ending.ids for ending in endings) else "at least "
                message = f"the prompt has {bound}{longest} tokens; the limit is {self._max_tokens}"
                refused[name] = {"type": questions[name].kind, "error": "max_length_exceeded", "message": message}
                continue
            admitted[name] = endings
            total += sum(around - state_tokens + ending.count for ending in endings)
            if total > MAX_REQUEST_TOKENS:
                raise RequestError(
                    f"the request's prompts add up to more than the limit of {MAX_REQUEST_TOKENS:,} tokens; "
                    f"the state and the media count once{'' if self._is_state_once else ' for each question'}"
                )
        return admitted

    def _endings(self, question: Question) -> list[_Encoded]:
        orders: list[Sequence[str]] = [list(question.options.values())]
        if self._settings.permutation_average and question.kind == "choice" and len(question.options) > 1:
            orders.append(orders[0][::-1])
        return [self._encode(question_text(question.instructions, options, self._codes)) for options in orders]

    def _encode(self, text: str) -> _Encoded:
        if (fewest := self._tokenizer.fewest_tokens(text)) > max(self._max_tokens, _ALWAYS_COUNTED):
            return _Encoded([], fewest)
        ids = self._tokenizer.encode(text)
        return _Encoded(ids, len(ids))


def _quotes_pad(state: str, question: Question) -> bool:
    texts = (state, question.instructions, *question.options.values())
    return any(token in text for token in PAD_TOKENS for text in texts)
