"""llama.cpp's time for a workload's prompts, from llama-bench's prompt speed. It leaves out tokenising."""

import json
import statistics
import subprocess
from collections.abc import Sequence
from pathlib import Path

from verify.benchmark.contenders import Entry

_BATCH_TOKENS = 512  # llama.cpp's default micro-batch
_PAGE_IN_TOKENS = 16


class LlamaBench:
    def __init__(self, program: Path) -> None:
        self._program = program
        self.version = ""
        # The faster setting for each length. Attention does not depend on the weights' type, so it is found once.
        self.flash_attention: dict[int, str] = {}

    def time(self, entry: Entry, prompt_lengths: Sequence[int]) -> float:
        """llama-bench runs one prompt at a time. A server would batch short ones, so they are tried joined as well."""
        length = round(statistics.mean(prompt_lengths))
        joined = length * max(1, min(len(prompt_lengths), _BATCH_TOKENS // length))
        return sum(prompt_lengths) / max(self._best_rate(entry, tokens) for tokens in {length, joined})

    def _best_rate(self, entry: Entry, tokens: int) -> float:
        settings = [self.flash_attention[tokens]] if tokens in self.flash_attention else ["on", "off"]
        rate, self.flash_attention[tokens] = max((self._rate(entry, tokens, flash), flash) for flash in settings)
        return rate

    def _rate(self, entry: Entry, tokens: int, flash: str) -> float:
        # A long prompt reuses its first batch's buffers, so it only needs the weights paged in beforehand.
        is_long = tokens > 2 * _BATCH_TOKENS
        prompts = ["-p", f"{_PAGE_IN_TOKENS},{tokens}", "--no-warmup"] if is_long else ["-p", tokens]
        options = ["-m", entry.model, "-t", entry.threads, "-fa", flash, "-ngl", 0, "-n", 0, "-r", 1, "-o", "json"]
        command = [str(part) for part in (self._program, *options, *prompts)]
        result = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
        if result.returncode:
            raise SystemExit(f"{' '.join(command)} failed; add -v to see why\n{result.stderr}")
        row = json.loads(result.stdout)[-1]
        self.version = f"build {row['build_number']} ({row['build_commit']})"
        return float(row["avg_ts"])
