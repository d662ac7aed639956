"""A checkpoint on transformers' Qwen3_5Model: left-padded batches, sdpa attention, an fp32 readout."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import load_file
from transformers import Qwen2Tokenizer, Qwen3_5Model
from transformers.utils import logging

from d3_reference.media import Media, prepare_media
from d3_reference.prompts import options_of, render, render_state

# Question id -> option key -> probability. A noul has the keys "false" and "true", a score "0", "1", ...
Probabilities = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    media: Media
    state_length: int  # the leading tokens that end within the state's text


def load_tokenizer(checkpoint: Path) -> Qwen2Tokenizer:
    """The class that the checkpoints name. It brings its own split pattern and ignores the one in tokenizer.json."""
    return Qwen2Tokenizer.from_pretrained(checkpoint)


def encode_and_split(tokenizer: Qwen2Tokenizer, text: str, state_end: int) -> tuple[list[int], int]:
    """The ids, and how many of them end within the first `state_end` characters."""
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    return encoding["input_ids"], sum(end <= state_end for _, end in encoding["offset_mapping"])


def build_prefix_mask(mode: str, real: torch.Tensor, splits: torch.Tensor) -> torch.Tensor:
    """[prompts, 1, queries, keys], true where a query sees a key. `splits` has each question block's first index."""
    indices, splits = torch.arange(real.shape[1], device=real.device), splits[:, None, None]
    queries, keys = indices[:, None], indices[None, :]
    seen_from_state = keys < splits if mode == "prefix_bidir" else keys <= queries
    # Padding sees itself, as a query with no key would give NaN.
    return (((queries >= splits) | seen_from_state) & real[:, None, :] | (keys == queries))[:, None]


class Reference:
    def __init__(
        self,
        checkpoint: Path,
        dtype: Literal["float32", "bfloat16"] = "float32",
        device: str = "cpu",
        batch_size: int = 8,
        encode_once: bool = False,
    ) -> None:
        """The vendor runs the vision tower for every question; `encode_once` runs it once for a request."""
        logging.disable_progress_bar()
        checkpoint = Path(checkpoint)
        decision = json.loads((checkpoint / "decision_config.json").read_bytes())
        self.device = device
        self.batch_size = batch_size
        self.encode_once = encode_once
        self.codes: list[str] = decision["codes"]
        self.temperature: float = decision.get("temperature", 1.0)
        self.attention_mode: str = decision.get("attention_mode", "causal")
        self.tokenizer = load_tokenizer(checkpoint)
        self.readout = load_file(checkpoint / "readout.safetensors")["weight"].float().to(device)
        model, report = Qwen3_5Model.from_pretrained(
            checkpoint, dtype=getattr(torch, dtype), attn_implementation="sdpa", output_loading_info=True
        )
        if report["missing_keys"]:  # transformers would go on with random values
            raise ValueError(f"{checkpoint} lacks tensors: {sorted(report['missing_keys'])}")
        self.model = model.to(device).eval()

    def prompts(
        self,
        *,
        state: Any = None,
        questions: Mapping[str, Any],
        images: Sequence[Any] | None = None,
        videos: Sequence[Any] | None = None,
        reverse: bool = False,
    ) -> dict[str, Prompt]:
        """Images are PIL images, paths, bytes, data URLs or uint8 arrays; a video is a uint8 array of frames."""
        media = prepare_media(images, videos)
        state_end = len(render_state(state, media.text))
        return {
            name: self._encode(render(state, question, self.codes, media=media.text, reverse=reverse), media, state_end)
            for name, question in questions.items()
        }

    def token_ids(self, **request: Any) -> dict[str, list[int]]:
        return {name: prompt.ids for name, prompt in self.prompts(**request).items()}

    def system_one(self, *, permutation_average: bool = False, **request: Any) -> Probabilities:
        answers = self.system_one_many([request])[0]
        if permutation_average:
            for name, prompt in self.prompts(**request, reverse=True).items():
                if request["questions"][name]["type"] == "choice":
                    backward = self._softmax(self.logits([prompt])[0], len(answers[name]))
                    answers[name] = {key: (p + backward.pop()) / 2 for key, p in answers[name].items()}
        return answers

    def system_one_many(self, requests: Iterable[Mapping[str, Any]]) -> list[Probabilities]:
        """Answers all requests together, so that batches fill up across them."""
        requests = list(requests)
        rows = iter(self.logits([prompt for request in requests for prompt in self.prompts(**request).values()]))

        def answer(question: Mapping[str, Any]) -> dict[str, float]:
            keys = options_of(question)
            return dict(zip(keys, self._softmax(next(rows), len(keys)), strict=True))

        return [{name: answer(question) for name, question in request["questions"].items()} for request in requests]

    @torch.inference_mode()
    def logits(self, prompts: Sequence[Prompt]) -> torch.Tensor:
        """[prompts, codes], before the temperature. Prompts of like length share a batch, to waste least padding."""
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
        logits = torch.empty(len(prompts), len(self.codes))
        encoded: dict[Media, torch.Tensor] = {}
        for start in range(0, len(order), self.batch_size):
            batch = order[start : start + self.batch_size]
            hidden = self._last_hidden([prompts[index] for index in batch], encoded)
            logits[batch] = (hidden.float() @ self.readout.T).cpu()
        return logits

    def positions(
        self, ids: torch.Tensor, inputs: Mapping[str, torch.Tensor], real: torch.Tensor | None = None
    ) -> torch.Tensor:
        """[3, prompts, tokens]: time, row and column."""
        config = self.model.config
        kinds = (ids == config.image_token_id) + 2 * (ids == config.video_token_id)
        return self.model.get_rope_index(ids, kinds, inputs.get("image_grid_thw"), inputs.get("video_grid_thw"), real)[
            0
        ]

    @torch.inference_mode()
    def tower_rows(self, media: Media) -> torch.Tensor:
        """One row for each pad token, in the prompt's order."""
        inputs = self._joined([media])
        kinds = [("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw")]
        outputs = [self.model.get_image_features(inputs[name], inputs[grid]) for name, grid in kinds if name in inputs]
        return torch.cat([rows for output in outputs for rows in output.pooler_output])

    def _last_hidden(self, prompts: Sequence[Prompt], encoded: dict[Media, torch.Tensor]) -> torch.Tensor:
        length = max(len(prompt.ids) for prompt in prompts)
        gaps = [length - len(prompt.ids) for prompt in prompts]
        rows = [[self.tokenizer.pad_token_id] * gap + prompt.ids for gap, prompt in zip(gaps, prompts, strict=True)]
        real = torch.arange(length, device=self.device) >= torch.tensor(gaps, device=self.device)[:, None]
        mask: Any
        if self.attention_mode.startswith("prefix_"):
            splits = torch.tensor([gap + prompt.state_length for gap, prompt in zip(gaps, prompts, strict=True)])
            visible = build_prefix_mask(self.attention_mode, real, splits.to(self.device))
            mask = {"full_attention": visible, "linear_attention": real}
        elif not any(gaps):  # no mask lets sdpa take its fastest kernel
            mask = {"full_attention": None, "linear_attention": None}
        elif self.attention_mode == "causal":
            mask = real
        else:
            mask = {"full_attention": real[:, None, None, :], "linear_attention": real}
        for layer in self.model.language_model.layers:
            if hasattr(layer, "self_attn"):
                layer.self_attn.is_causal = self.attention_mode == "causal"
        ids = torch.tensor(rows, device=self.device)
        media = [prompt.media for prompt in prompts if prompt.media.inputs]
        inputs = self._joined(media)
        positions = self.positions(ids, inputs, real) if media else None
        if media and self.encode_once:
            inputs = {"inputs_embeds": self._embeddings(ids, media, encoded)}
        else:
            inputs["input_ids"] = ids
        output = self.model(**inputs, position_ids=positions, attention_mask=mask, use_cache=False)
        return output.last_hidden_state[:, -1]

    def _joined(self, media: Sequence[Media]) -> dict[str, torch.Tensor]:
        return {
            name: torch.cat([item.inputs[name] for item in media if name in item.inputs]).to(self.device)
            for name in {name for item in media for name in item.inputs}
        }

    def _embeddings(
        self, ids: torch.Tensor, media: Sequence[Media], encoded: dict[Media, torch.Tensor]
    ) -> torch.Tensor:
        encoded |= {item: self.tower_rows(item) for item in set(media) - set(encoded)}
        embeddings, config = self.model.get_input_embeddings()(ids), self.model.config
        pads = (ids == config.image_token_id) | (ids == config.video_token_id)
        embeddings[pads] = torch.cat([encoded[item] for item in media])
        return embeddings

    def _encode(self, text: str, media: Media, state_end: int) -> Prompt:
        ids, state_length = encode_and_split(self.tokenizer, text, state_end)
        return Prompt(ids, media, state_length)

    def _softmax(self, logits: torch.Tensor, count: int) -> list[float]:
        probabilities = torch.softmax(logits[:count] / self.temperature, dim=-1).double()
        return (probabilities / probabilities.sum()).tolist()
