"""Every fixed-length graph gives the reference's probabilities, and each prompt takes the smallest that fits."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from d3_decide.runtime.session import Session
from d3_export.convert import USUAL_BUCKETS
from verify.cases import Cases, bucket_cases
from verify.checks import Answers, Check, all_equal, probabilities_of
from verify.models import REAL_VOCABULARY
from verify.workbench import Workbench, engine_answers, reference_answers


def run(bench: Workbench) -> Iterator[Check]:
    cases = bucket_cases(USUAL_BUCKETS)
    short = {name: cases[name] for name in ("shortest", "mixed")}
    for model in REAL_VOCABULARY:
        with bench.engine(model) as engine:
            ways = {f"{model}, no bucket": engine_answers(engine, cases)}
        # From the smallest bucket up, then with short prompts forced into one that is nearly all padding.
        for seq_len, asked in ((USUAL_BUCKETS[0], cases), (USUAL_BUCKETS[-2], short)):
            name = f"{model}, seq_len {seq_len}"
            ways[name], choice = answers_in_buckets(bench, name, model, asked, seq_len)
            yield choice
        yield from bench.against_both(f"buckets {model}", ways, model, cases)


def make_golden(bench: Workbench) -> dict[str, Any]:
    cases = bucket_cases(USUAL_BUCKETS)
    return {f"buckets {model}": reference_answers(bench.reference(model), cases) for model in REAL_VOCABULARY}


def answers_in_buckets(
    bench: Workbench, name: str, model: str | Path, cases: Cases, seq_len: int
) -> tuple[Answers, Check]:
    """The answers, and a check of the bucket lengths that onnxruntime was really given."""
    buckets = [bucket for bucket in USUAL_BUCKETS if bucket >= seq_len]
    answers, used, smallest = {}, [], []
    spy = mock.patch.object(Session, "run", autospec=True, side_effect=Session.run)
    with bench.engine(model, seq_len=seq_len) as engine, spy as runs:
        for case, request in cases.items():
            runs.reset_mock()
            answers[case] = probabilities_of(engine.system_one(**request))
            feeds = [call.args[1] for call in runs.call_args_list if "patches" not in call.args[1]]
            used.append(sorted(feed["mask"].shape[1] for feed in feeds if "mask" in feed))
            lengths = map(len, engine.token_ids(**request).values())
            smallest.append(
                sorted(min(b for b in buckets if b >= length) for length in lengths if length <= buckets[-1])
            )
    return answers, all_equal(f"{name}, bucket choice", used, smallest, list(cases), "requests")
