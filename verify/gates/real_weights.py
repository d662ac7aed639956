"""Real weights give the published answers, and the reference's."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from d3_decide import D3Engine, D3Error, ModelError
from d3_decide.store import published
from d3_decide.store.checkpoint import verify
from d3_decide.store.local.places import folder_variable
from d3_decide.store.remote import hub
from verify.checks import CannotRun, Check, probabilities_of, require, verdict, within
from verify.evidence import STAND_IN
from verify.gates import full_size, full_size_image
from verify.workbench import Workbench


def run(bench: Workbench) -> Iterator[Check]:
    checkpoint, size = checkpoint_of(bench), bench.real_size
    try:
        with D3Engine(size) as engine:
            check = engine.folder.metadata.check
        detail = check.vision_fault or f"{check.outcome}, with gaps of {check.largest_gaps}"
        yield verdict("first use, as recorded", check.outcome == "passed" and not check.vision_fault, detail)
    except D3Error as error:  # the checks below use a conversion of their own, and so can show the cause
        yield verdict("first use", False, str(error))
    with bench.engine(checkpoint) as engine:
        if engine.is_stand_in:
            yield Check(
                STAND_IN,
                "skipped",
                f"this model is a stand-in: nothing here is evidence on {published.pins()[size].model_name}",
            )
        yield from published_answers(engine, size, _records(bench))
    if bench.data is None:
        yield Check("the other published answers", "skipped", "needs --data")
    require("torch", "transformers")
    yield full_size_image.compare(bench, size, checkpoint)
    yield from full_size.compare(bench, size, checkpoint)


def published_answers(engine: D3Engine, size: str, records: list[dict[str, Any]]) -> Iterator[Check]:
    for record in records:
        name, request = record["name"], record["request"]
        if size in record["probabilities"]:
            got = {name: probabilities_of(engine.system_one(**request))}
            expected = {name: record["probabilities"][size]}
            yield within("published", got, expected, record["tolerance"])
        else:
            yield Check(
                f"published answers to {name}", "skipped", f"none are on record for {published.pins()[size].model_name}"
            )


def _records(bench: Workbench) -> list[dict[str, Any]]:
    if bench.data is None:
        return [asdict(vector) for vector in published.vectors()]
    return json.loads(bench.data_file("d3/published-answers.json").read_bytes())["cases"]


def checkpoint_of(bench: Workbench) -> Path:
    """Checked against its pin."""
    if (size := bench.real_size) is None:
        raise CannotRun("needs --model")
    variable, pin = folder_variable(size), published.pins()[size]
    if override := os.environ.get(variable):
        if not (folder := Path(override).expanduser().resolve()).joinpath("readout.safetensors").exists():
            raise ModelError(f"the reference needs the checkpoint itself, and {variable} names none")
        verify(folder, size)
        return folder
    try:
        return hub.fetch(pin, bench.scratch, "fp32", is_fp32_needed=True)
    except ModelError as error:
        raise ModelError(f"{str(error).splitlines()[0]} To use a local copy, name it in {variable}.") from error
