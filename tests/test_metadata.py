import json
import random
from contextlib import suppress

import pytest

from d3_decide.folder import METADATA_FILE
from d3_decide.metadata import Metadata, NewerFormat


@pytest.fixture
def document(tiny_folder):
    return json.loads((tiny_folder / METADATA_FILE).read_bytes())


def test_it_is_written_as_it_was_read_without_unknown_keys(document):
    assert Metadata.parse(document | {"added_later": 1}).document() == document


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda m: m.pop("temperature"), "lacks temperature"),
        (lambda m: m.update(stand_in="no"), "stand_in should be of type bool"),
        (lambda m: m.update(precision="fp8"), "one of fp32, int8, fp16"),
        (lambda m: m["tables"]["embeddings"].update(offset=True), "tables.embeddings.offset"),
        (lambda m: m["files"].pop("decoder.onnx"), "not among its files"),
        (lambda m: m["graphs"][1].pop("length"), "no length"),
        (lambda m: m.update(graphs=[]), "lacks its graphs"),
        (lambda m: m["tables"].pop("embeddings"), "its embeddings"),
        (lambda m: m.update(temperature=0), "temperature should be above 0"),
        (lambda m: m.update(longest_token_bytes=0), "longest_token_bytes should be above 0"),
        (lambda m: m["tables"]["embeddings"].update(offset=-1), "embeddings is no matrix"),
        (lambda m: m["tables"]["embeddings"].update(shape=[1]), "embeddings is no matrix"),
        (lambda m: m["tables"]["embeddings"].update(shape=[10**9, 64]), "embeddings is no matrix"),
    ],
)
def test_a_fault_is_named(document, change, fault):
    change(document)
    with pytest.raises(ValueError, match=fault):
        Metadata.parse(document)


def test_any_value_anywhere_is_accepted_or_refused_cleanly(document):
    draw, text = random.Random(0), json.dumps(document)
    for _ in range(300):
        holder = changed = json.loads(text)
        while True:
            key = draw.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (isinstance(holder[key], dict | list) and holder[key] and draw.random() < 0.7):
                break
            holder = holder[key]
        holder[key] = draw.choice([None, True, -1, 2.5, "x", [], [[]], {}, {"a": {}}])
        with suppress(ValueError, NewerFormat):
            parsed = Metadata.parse(changed)
            assert Metadata.parse(parsed.document()) == parsed
