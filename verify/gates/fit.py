"""A fit on the trained stand-in learns Banking77's classes, and claims nothing where there is nothing to learn."""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from banking77 import DATA_FILE, Banking77
from d3_decide import D3Engine
from d3_decide.evaluation.metrics import share
from make_stand_in import cached_stand_in
from verify.checks import Check, require, verdict
from verify.gates.int8_drift import int8_engine
from verify.gates.trained import fetch_original
from verify.workbench import Workbench

DRAWS, CLASSES, FITTED_OF_20 = 5, 10, 14
LEAST_ACCURACY, MOST_EXTRA_LOSS, MOST_LOST_IN_CARRYING = 0.91, 0.02, 0.02


class Draw(NamedTuple):
    intents: list[str]
    to_fit: list[dict[str, str]]
    to_test: list[dict[str, str]]

    @property
    def questions(self) -> dict[str, Any]:
        return {"intent": {"type": "choice", "instructions": "What does the customer want?", "criteria": self.intents}}

    def fit(self, engine: D3Engine, labels: list[str] | None = None) -> Any:
        rows = [row | {"intent": label} for row, label in zip(self.to_fit, labels or (), strict=False)] or self.to_fit
        return engine.fit(rows, self.questions, labels={"intent": "intent"}, state="text")

    def right(self, engine: D3Engine, questions: dict[str, Any]) -> Any:
        chosen = probabilities(engine, questions, self.to_test).argmax(1)
        return chosen == [self.intents.index(row["intent"]) for row in self.to_test]

    def tf_idf_accuracy(self) -> float:
        """The best of a few settings, picked on the test rows, which favours it."""
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline

        fit, test = ([[row[key] for row in rows] for key in ("text", "intent")] for rows in self[1:])
        models = (make_pipeline(TfidfVectorizer(), LogisticRegression(C=c, max_iter=1000)) for c in (1, 10, 100))
        return max(model.fit(*fit).score(*test) for model in models)


def draw(data: Banking77, seed: int, classes: int = CLASSES) -> Draw:
    rng = random.Random(seed)
    drawn = Draw(rng.sample(data.intents, classes), [], [])
    for intent in drawn.intents:
        rows = [{"text": row.text, "intent": intent} for row in data.messages if row.intent == intent]
        rng.shuffle(rows)
        drawn.to_fit.extend(rows[:FITTED_OF_20])
        drawn.to_test.extend(rows[FITTED_OF_20:])
    return drawn


def probabilities(engine: D3Engine, questions: dict[str, Any], rows: list[dict[str, str]]) -> Any:
    responses = engine.system_one_many({"state": row["text"], "questions": questions} for row in rows)
    return np.array([list(response["answers"]["intent"]["probabilities"].values()) for response in responses])


def held_out(fitted: Any) -> dict[str, float]:
    return fitted.report["after"]["questions"]["intent"]["accuracy"]


def run(bench: Workbench) -> Iterator[Check]:
    require("sklearn")
    data = Banking77(bench.data_file(DATA_FILE))
    fetch_original("trained")
    draws, checkpoint = [draw(data, seed) for seed in range(DRAWS)], cached_stand_in("trained")
    peer = np.mean([each.tf_idf_accuracy() for each in draws])
    for precision, engine in (("fp32", bench.engine(checkpoint)), ("int8", int8_engine(bench, checkpoint))):
        fits = [each.fit(engine) for each in draws]
        right = [each.right(engine, fit.questions) for each, fit in zip(draws, fits, strict=True)]
        tested, reported = share(np.concatenate(right)), np.mean([held_out(fit)["value"] for fit in fits])
        before = np.mean([fit.report["before"]["questions"]["intent"]["accuracy"]["value"] for fit in fits])
        figures = f"{tested.value:.1%} ({', '.join(f'{own.mean():.0%}' for own in right)}), from {before:.1%}"
        is_good = tested.value >= LEAST_ACCURACY and tested.value > peer
        yield verdict(f"{precision} accuracy", is_good, f"{figures}; least {LEAST_ACCURACY:.0%}, TF-IDF {peer:.1%}")
        detail = f"{reported:.1%}, and the test rows allow {tested.low:.1%} to {tested.high:.1%}"
        yield verdict(f"{precision} reported accuracy", tested.low <= reported <= tested.high, detail)

    other = int8_engine(bench, checkpoint, signs=1)
    carried = np.mean([each.right(other, fit.questions) for each, fit in zip(draws, fits, strict=True)])
    is_near = carried >= tested.value - MOST_LOST_IN_CARRYING
    yield verdict("on another int8 conversion", is_near, f"{carried:.1%}, against {tested.value:.1%}")
    for seed, each in enumerate(draws[:2]):
        yield from _with_nothing_to_learn(engine, each, seed)


def _with_nothing_to_learn(engine: D3Engine, drawn: Draw, seed: int) -> Iterator[Check]:
    rng, labels = random.Random(seed), [row["intent"] for row in drawn.to_fit]
    found = held_out(drawn.fit(engine, rng.sample(labels, len(labels))))
    detail = f"reports {found['value']:.1%} ({found['low']:.1%} to {found['high']:.1%})"
    yield verdict(f"draw {seed}, shuffled labels", found["low"] <= 1 / CLASSES <= found["high"], detail)

    own = [rng.choices(drawn.intents, p)[0] for p in probabilities(engine, drawn.questions, drawn.to_fit)]
    fitted = drawn.fit(engine, own)
    p, q = (probabilities(engine, questions, drawn.to_test) for questions in (drawn.questions, fitted.questions))
    extra = (p * np.log(q)).sum() / (p * np.log(p)).sum() - 1  # the expectation over fresh labels
    detail = f"log loss {extra:+.2%} of {MOST_EXTRA_LOSS:.0%}; kept {fitted.kept['intent']}"
    yield verdict(f"draw {seed}, the model's own labels", extra <= MOST_EXTRA_LOSS, detail)
