"""Questions of all three types about Banking77's messages, with their right answers."""

import csv
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DATA_FILE = "banking77/test-even.csv"
HELD_OUT_EVERY = 5
FIT_LEVELS = ("Not at all", "Partly", "Exactly")
_FILLER_WORDS = frozenset({"about", "after", "by", "card", "for", "into", "my", "not", "of", "on", "or", "to", "up"})

Question = dict[str, Any]


@dataclass(frozen=True)
class Message:
    text: str
    intent: str


@dataclass(frozen=True)
class Asked:
    question: Question
    named: Sequence[str]  # the intents that it names, in the prompt's order
    right: int  # the right option's index


class Banking77:
    def __init__(self, path: Path) -> None:
        with path.open(encoding="utf-8", newline="") as file:
            rows = [Message(row["text"], _in_words(row["category"])) for row in csv.DictReader(file)]
        self.messages = rows
        self.intents = sorted({row.intent for row in rows})
        self.held_out = rows[::HELD_OUT_EVERY]
        unseen = {row.text for row in self.held_out}
        self.training = [row for row in rows if row.text not in unseen]

    def choice(self, intent: str, options: int, rng: random.Random) -> Asked:
        named = rng.sample(self._others(intent), options - 1)
        named.insert(right := rng.randrange(options), intent)
        question = {"type": "choice", "instructions": "What does the customer want?", "criteria": dict.fromkeys(named)}
        return Asked(question, named, right)

    def yes_or_no(self, intent: str, rng: random.Random) -> Asked:
        named = rng.choice([intent, rng.choice(self._others(intent))])
        return Asked({"type": "noul", "instructions": f"Is the topic {named}?"}, [named], int(named == intent))

    def score(self, intent: str, rng: random.Random) -> Asked:
        """Another intent fits partly if the two names share a telling word."""
        telling = set(intent.split()) - _FILLER_WORDS
        levels: list[list[str]] = [[], [], [intent]]
        for other in self._others(intent):
            levels[not telling.isdisjoint(other.split())].append(other)
        right = rng.choice([level for level, intents in enumerate(levels) if intents])
        named = rng.choice(levels[right])
        question = {"type": "score", "instructions": f"How far is the topic {named}?", "criteria": list(FIT_LEVELS)}
        return Asked(question, [named], right)

    def requests(self, count: int) -> list[dict[str, Any]]:
        """Held-out messages, each with a question of every type. A shorter list is the start of a longer one."""
        rng = random.Random(0)
        requests = []
        for index, message in enumerate(rng.sample(self.held_out, len(self.held_out))[:count]):
            questions = {
                "choice": self.choice(message.intent, 2 + index % 9, rng).question,
                "noul": self.yes_or_no(message.intent, rng).question,
                "score": self.score(message.intent, rng).question,
            }
            requests.append({"state": message.text, "questions": questions})
        return requests

    def long_requests(self, count: int) -> list[dict[str, Any]]:
        """As `requests`, each message after 60 to 200 earlier ones: about 900 to 3,000 tokens."""
        rng = random.Random(0)

        def lengthened(state: str) -> str:
            earlier = "\n".join(message.text for message in rng.sample(self.training, rng.randint(60, 200)))
            return f"Earlier messages:\n{earlier}\n\nThe latest message:\n{state}"

        return [request | {"state": lengthened(request["state"])} for request in self.requests(count)]

    def _others(self, intent: str) -> list[str]:
        return [other for other in self.intents if other != intent]


def _in_words(category: str) -> str:
    return category.lower().replace("_", " ").rstrip("?")
