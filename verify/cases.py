"""The seeded texts and requests that the gates ask. After changing them, run export/make_golden.py."""

import random
from typing import Any

Request = dict[str, Any]
Cases = dict[str, Request]

README_REQUEST: Request = {
    "state": "The order arrived damaged yesterday. The customer has a receipt and asks for a replacement today.",
    "questions": {
        "route": {
            "type": "choice",
            "instructions": "Which team should handle this request?",
            "criteria": {
                "returns": "Refunds, replacements and damaged deliveries",
                "billing": "Payments, invoices and charges",
                "technical": "Product setup and faults",
            },
        },
        "receipt": {"type": "noul", "instructions": "Does the customer have a receipt?"},
        "urgency": {
            "type": "score",
            "instructions": "How urgent is this request?",
            "criteria": ["Routine", "Soon", "Today"],
        },
    },
}

# Each is one token in the real vocabulary, with or without a space before it.
WORDS = """order card late bank parcel refund price broken today account blue river seven open close call write north
paper light green house table water money train window report small large early never again under over""".split()  # noqa: SIM905
SHORTEST_PROMPT = 82  # tokens in the real vocabulary: a one-word state and question, and two one-word options

_SCRIPTS = [
    (0x21, 0x7E),  # ASCII
    (0x61, 0x7A),
    (0xA1, 0x24F),  # Latin
    (0x300, 0x36F),  # combining marks
    (0x370, 0x4FF),  # Greek, Cyrillic
    (0x591, 0x6FF),  # Hebrew, Arabic
    (0x900, 0x97F),  # Devanagari
    (0xB80, 0xBFF),  # Tamil
    (0xE01, 0xE5B),  # Thai
    (0x1100, 0x11FF),  # Hangul letters, which NFC joins
    (0x2000, 0x218F),  # spaces, format characters, number forms
    (0x3000, 0x30FF),  # kana
    (0x4E00, 0x9FFF),
    (0xAC00, 0xD7A3),
    (0xF900, 0xFAFF),  # ideographs that NFC replaces
    (0xFF00, 0xFFFF),
    (0x1F300, 0x1FAFF),  # emoji
    (0x20000, 0x2A6DF),
]
_SPACES = [*" \t\n\r\x0b\x0c\x1c\x1f\x85\xa0\u1680\u2003\u2028\u2029\u200b\u202f\u3000\ufeff", "\r\n", "   ", "\n\n"]
_FRAGMENTS = [
    *["नमस्ते", "สวัสดีครับ", "مَرْحَبًا", "Vie\u0323\u0302t", "e\u0301", "\u212b", "か\u3099", "İı", "'ſ"],
    *["👩\u200d👩\u200d👧", "👍🏽", "🇯🇵", "1\ufe0f\u20e3", "注文品が破損", "人力资源", "안녕하세요"],
    *["'s", "'LL", "n't", "’re", "2024", "3.14", "...", "<|", "|>", "<think", "\\n", '"', "{x}", "%s", "\x00", "\x7f"],
]


def awkward_text(rng: random.Random) -> str:
    def piece() -> str:
        pool = rng.choice([None, None, _SPACES, _FRAGMENTS, WORDS])
        if pool:
            return rng.choice(pool)
        first, last = rng.choice(_SCRIPTS)
        return "".join(chr(rng.randint(first, last)) for _ in range(rng.randint(1, 5)))

    return "".join(piece() for _ in range(rng.randint(1, 12)))


def awkward_texts() -> list[str]:
    rng = random.Random(0)
    return [awkward_text(rng) for _ in range(10_000)]


def _json_value(rng: random.Random, depth: int = 2) -> Any:
    shape = rng.randrange(5 if depth else 3)
    if shape == 0:
        return rng.choice([None, "", 0, False, True, [], {}, 1.0, 1e-07, -0.0, 1e22, 2**70, (1, "a"), {1: 2, None: 3}])
    if shape < 3:
        return awkward_text(rng)
    values = [_json_value(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    return values if shape == 3 else {awkward_text(rng): value for value in values}


def awkward_requests() -> list[Request]:
    """Valid requests with every kind of JSON value in every field, and optional fields left out."""
    rng = random.Random(1)

    def request() -> Request:
        options = rng.choice([1, 2, 3, 5, 30, 255])
        levels = [rng.choice([f"{level}{awkward_text(rng)}", level, {"z": level, "é": [1.0]}]) for level in range(10)]
        sides = rng.sample(["true", "false"], rng.randint(0, 2))
        criteria = {
            "choice": {f"{rng.choice(WORDS)} {index}": _json_value(rng, options < 30) for index in range(options)},
            "noul": {side: _json_value(rng) for side in sides} or None,
            "score": levels[: rng.randint(2, 10)],
        }
        questions = {kind: {"type": kind, "criteria": value} for kind, value in criteria.items()}
        for question in rng.sample(list(questions.values()), 2):
            question["instructions"] = _json_value(rng)
        return {"state": _json_value(rng), "questions": questions}

    return [README_REQUEST, *(request() for _ in range(299))]


def words(count: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def _questions(count: int, seed: int = 0) -> dict[str, Any]:
    """Questions of all three types and of unlike lengths."""
    questions = {}
    for index in range(count):
        kind = ("choice", "noul", "score")[index % 3]
        names = random.Random(seed + index).sample(WORDS, 2 + index % 7)
        criteria = {"choice": dict.fromkeys(names), "noul": None, "score": names}[kind]
        instructions = words(1 + 5 * index % 17, seed + index)
        questions[f"q{index}"] = {"type": kind, "instructions": instructions, "criteria": criteria}
    return questions


def of_length(tokens: int) -> Request:
    """A request whose one prompt has exactly this many tokens in the real vocabulary."""
    options = dict.fromkeys(WORDS[: 2 if tokens < 100 else 6])
    state = words(tokens - SHORTEST_PROMPT + 1 - 4 * (len(options) - 2), seed=tokens)
    return {"state": state, "questions": {"q": {"type": "choice", "instructions": "which", "criteria": options}}}


def decoder_cases() -> Cases:
    """For the stand-ins with the tiny vocabulary, in which a word takes about three tokens.

    The engine shares prefixes, packs short prompts and cuts long ones into segments; each of those has a case.
    """
    same = _questions(1)["q0"]
    nested = {f"q{count}": same | {"criteria": dict.fromkeys(WORDS[:count])} for count in (4, 2, 3)}
    many_options = {"type": "choice", "criteria": {str(index): None for index in range(255)}}
    return {
        "readme": README_REQUEST,
        "empty state": {"state": None, "questions": _questions(1)},
        "20 questions": {"state": {"note": "注文品 नमस्ते 👍🏽", "items": [1, 2.5]}, "questions": _questions(20)},
        "70 questions": {"state": "late", "questions": _questions(70, seed=7)},
        "duplicates": {"state": words(5, 1), "questions": {"a": same, "b": _questions(2)["q1"], "c": same}},
        "prompts that differ only at the end": {"state": words(9, 2), "questions": nested},
        "short beside long": {"state": "", "questions": {"255 options": many_options, "short": same}},
        "700-token state": {"state": words(220, 3), "questions": _questions(4, seed=3)},
        "1,600-token state": {"state": words(500, 4), "questions": _questions(3, seed=4)},
        "4,000-token state": {"state": words(1250, 5), "questions": _questions(1, seed=5)},
    }


def state_once_cases() -> Cases:
    """For the tiny vocabulary. Blocks on both sides of attention's length switch, and more questions than one run's."""
    long_question = {"type": "choice", "criteria": {str(index): None for index in range(60)}}
    return {
        "readme": README_REQUEST,
        "ends in a space": {"state": "late ", "questions": _questions(2)},
        "20 questions": {"state": words(9, 1), "questions": _questions(20)},
        "short state, long prompt": {"state": words(200, 2), "questions": _questions(1) | {"long": long_question}},
        "long state": {"state": words(400, 3), "questions": _questions(3) | {"long": long_question}},
    }


def bucket_cases(buckets: tuple[int, ...]) -> Cases:
    """The shortest prompt, and the lengths at which each bucket is one short of full, full and one over."""
    lengths = [bucket + step for bucket in buckets for step in (-1, 0, 1)]
    return {str(length): of_length(length) for length in lengths} | {
        "shortest": of_length(SHORTEST_PROMPT),
        "mixed": {"state": words(35, 6), "questions": _questions(9)},
    }


def end_to_end_cases() -> Cases:
    """Short requests: enough for system_one_many to pack, with repeats and shared states among them."""
    single = {"only": {"type": "choice", "criteria": {"one": None}}}
    levels = {"levels": {"type": "score", "criteria": [{"z": 1, "é": [1.0]}, 2, "three"]}}
    cases = {"readme": README_REQUEST, "odd": {"state": {}, "questions": single | levels}, "again": README_REQUEST}
    return cases | {
        f"request {index}": {
            "state": words(1 + index % 7 * 9, index % 7),
            "questions": _questions(1 + index % 4, index),
        }
        for index in range(24)
    }


def full_size_cases() -> Cases:
    """Few prompts, as the reference is slow: the shortest, one in each usual bucket, and 4,096 tokens."""
    lengths = (SHORTEST_PROMPT, 200, 384, 450, 700, 1600, 4096)
    return {"readme": README_REQUEST} | {str(length): of_length(length) for length in lengths}
