"""A fit from start to end: checks the labels, runs the model once, learns, and scores on held-out rows."""

import hashlib
from collections.abc import Mapping
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from d3_decide.batch.inputs import Columns, Input, state_form
from d3_decide.batch.job import Result, is_blank
from d3_decide.batch.output import with_digests
from d3_decide.batch.records import csv_prefix
from d3_decide.engine import D3Engine
from d3_decide.errors import ModelError, RequestError, UsageError
from d3_decide.evaluation.comparison import compare
from d3_decide.evaluation.labels import Classes
from d3_decide.evaluation.run import Plan, Study, plan_for
from d3_decide.evaluation.sources import Labelled
from d3_decide.evaluation.threshold import Threshold, choose_threshold
from d3_decide.evaluation.wording import failures
from d3_decide.fitting.learn import Learnt, learn
from d3_decide.fitting.result import VERDICTS, Fitted, Kept
from d3_decide.inference.answers import answer
from d3_decide.inference.fits import Binding, lack_of_features, wording_and_order, write_fit
from d3_decide.inference.json_values import as_text
from d3_decide.inference.questions import OWN_FIELDS, RECORD, Question, as_json, valid_questions
from d3_decide.messages import printable, say, warn
from d3_decide.rows import folded
from d3_decide.rows.names import listed

FEWEST_ROWS = 20


@dataclass
class _Sample:
    """One question's rows that have a label and an answer."""

    places: list[int] = field(default_factory=list)  # in the plan
    labels: list[int] = field(default_factory=list)

    def require_enough(self, name: str, classes: Classes, states: list[bytes], why: str = "") -> None:
        if (distinct := len({states[place] for place in self.places})) < FEWEST_ROWS:
            raise RequestError(
                f"too few rows to fit {name!r}: it takes {FEWEST_ROWS} different ones with a label, and better a few "
                f"hundred, but there are {distinct}{why}"
            )
        if len(set(self.labels)) == 1:
            only = classes.names[self.labels[0]]
            raise RequestError(f"every label of {name!r} is {only!r:.80}; a fit needs rows of two classes or more{why}")


def fit_table(
    engine: D3Engine,
    table: Any,
    questions: Mapping[str, Any],
    labels: Mapping[str, str],
    state: Columns,
    images: Columns,
    target_precision: float,
) -> Fitted:
    fitted = run_fit(Input.of(table, state, images), Study.of(questions, labels, engine, target_precision))
    verdicts = (f"{name}: {VERDICTS[kept]}" for name, kept in fitted.kept.items() if kept != "readout")
    for notice in (*failures(fitted.comparison.after), *verdicts):
        warn(printable(notice))
    return fitted


def run_fit(source: Input, study: Study) -> Fitted:
    if not study.given:
        raise UsageError("nothing to fit; give the questions")
    bare = {name: _without_fit(question) for name, question in study.given.items()}
    questions, columns = replace(study, given=bare).questions_and_columns()
    kept_as_given = {name: question for name, question in study.given.items() if name not in questions}
    valid_questions(bare | kept_as_given)
    saved = {name: as_json(question) for name, question in (bare | kept_as_given).items()}
    with source.open(*columns.values()) as rows:
        if csv_prefix(rows.columns) and not source.state_columns:
            raise UsageError(f"{rows.name} holds answers, which the model must not see; name the state's columns")
        plan = plan_for(source, rows, {name: saved[name] | {"x_fit": RECORD} for name in questions}, questions, columns)
    states, has_pictures = (list(part) for part in zip(*(_identity(plan, each) for each in plan.rows), strict=True))
    for name, question in questions.items():
        _sample(name, question, plan.rows).require_enough(name, Classes(question), states)
    with study.open_engine() as engine, closing(plan.ask(engine)) as answered:
        if fault := lack_of_features(engine.folder):
            raise ModelError(fault)
        results = [result for _, result in answered]

    fitted_answers, thresholds, kept = [dict(result.answers) for result in results], {}, dict[str, Kept]()
    for name, question in questions.items():
        sample = _sample(name, question, plan.rows, results)
        failure = next((f"; line {each.row.line} failed: {each.error:.300}" for each in results if each.error), "")
        sample.require_enough(name, Classes(question), states, failure)
        learnt, thresholds[name] = _learn(name, Classes(question), sample, results, states, study.target_precision)
        for place, p in zip(sample.places, learnt.held_out.tolist(), strict=True):
            fitted_answers[place][name] = answer(question, p)
        if thresholds[name].probability is not None:
            saved[name]["x_threshold"] = thresholds[name].probability
        kept[name] = "nothing"
        if correction := learnt.correction:
            binding = _binding(engine, plan, question, [has_pictures[place] for place in sample.places])
            saved[name]["x_fit"] = write_fit(binding, correction)
            kept[name] = "readout" if len(correction.centre) else "calibration"

    plan.scorer.paired_by = []  # the two runs have the same rows in the same order
    before, after = plan.scorer, deepcopy(plan.scorer)
    for each, result, answers in zip(plan.rows, results, fitted_answers, strict=True):
        before.add(each, result.answers, result.error, result.seen)
        after.add(each, answers, result.error, result.seen)
    comparison = compare(before, after, study.target_precision)
    for name, scores in comparison.after.questions.items():
        comparison.after.questions[name] = replace(scores, threshold=thresholds[name])
    return Fitted(saved, kept, comparison)


def _without_fit(question: Any) -> Any:
    if not isinstance(question, Mapping):
        return question
    return {key: value for key, value in question.items() if key not in OWN_FIELDS}


def _identity(plan: Plan, labelled: Labelled) -> tuple[bytes, bool]:
    """What copies of a row have in common, and whether it has pictures."""
    try:
        request = plan.job.request(labelled.row)
    except RequestError:  # its result will have the error
        request = None
    images = list(request["images"] or ()) if request else []
    files = with_digests(plan.job, labelled.row).files
    contents = files or [image.tobytes() if hasattr(image, "tobytes") else image for image in images]
    state = folded(as_text(request["state"], default=str)) if request else ""
    return hashlib.sha256(ascii([state, *contents]).encode()).digest(), bool(images)


def _sample(name: str, question: Question, rows: list[Labelled], results: list[Result] | None = None) -> _Sample:
    sample, classes = _Sample(), Classes(question)
    for place, each in enumerate(rows):
        if not is_blank(each.labels[name]) and (results is None or RECORD in results[place].answers.get(name, ())):
            sample.places.append(place)
            sample.labels.append(classes.index(each.labels[name]))
    return sample


def _learn(
    name: str, classes: Classes, sample: _Sample, results: list[Result], states: list[bytes], wanted: float
) -> tuple[Learnt, Threshold]:
    say(printable(f"Fitting {name} on {len(sample.places):,} rows."))
    numbers: dict[bytes, int] = {}
    groups = np.array([numbers.setdefault(states[place], len(numbers)) for place in sample.places])
    p, features = map(
        np.array, zip(*(results[place].answers[name].pop(RECORD) for place in sample.places), strict=True)
    )
    learnt = learn(p, features, labels := np.array(sample.labels), groups)
    if unseen := [index for index in range(len(classes.names)) if index not in labels]:
        wins, names = np.isin(learnt.held_out.argmax(1), unseen).sum(), listed([classes.names[i] for i in unseen])
        harm = f" That makes it the wrong answer to {wins:,} rows; label some such rows, or remove it." * bool(wins)
        warn(printable(f"{name}: no row is labelled {names}, so it keeps the model's probability.{harm}"))
    # A copy of a row is no second proof.
    firsts = np.unique(groups * len(classes.names) + labels, return_index=True)[1]
    if copies := len(labels) - len(firsts):
        say(printable(f"{name}: {copies:,} rows repeat others. They share a fold, and count once for the threshold."))
    held_out = learnt.held_out[firsts]
    return learnt, choose_threshold(held_out.max(1), held_out.argmax(1) == labels[firsts], wanted)


def _binding(engine: D3Engine, plan: Plan, question: Question, has_pictures: list[bool]) -> Binding:
    model, settings = engine.folder.metadata, engine.settings
    return Binding(
        model.model_name,
        model.checkpoint_sha256 or "",
        model.precision,
        *wording_and_order(question.instructions, question.options.values()),
        bool(settings.permutation_average),
        bool(settings.vendor_quirks),
        settings.max_image_pixels,
        "always" if all(has_pictures) else "sometimes" if any(has_pictures) else "never",
        *state_form(plan.job, plan.columns),
    )
