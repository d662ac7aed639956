"""Reads an answer, fresh or saved, as a prediction of one class."""

from collections.abc import Mapping
from typing import Any

from d3_decide.errors import RequestError
from d3_decide.evaluation.labels import Classes
from d3_decide.evaluation.scoring import Prediction
from d3_decide.inference.questions import Question
from d3_decide.types import is_yes


def question_behind(answer: Mapping[str, Any]) -> Question:
    """As much of the question as scoring needs."""
    if answer["type"] == "noul":
        return Question("noul", "", {"false": "", "true": ""})
    if "probabilities" not in answer:
        raise RequestError("answers saved without --probabilities do not list their options; give the questions too")
    return Question(answer["type"], "", dict.fromkeys(answer["probabilities"], ""), answer.get("legend"))


def prediction(answer: Mapping[str, Any], classes: Classes) -> Prediction:
    mismatch = RequestError("the saved answer is to a question of another type, or with other options")
    if answer["type"] != classes.kind:
        raise mismatch
    if classes.kind == "noul":
        p = [1 - answer["noul"], answer["noul"]]
        return Prediction(int(is_yes(answer["noul"])), max(p), _checked(p))
    if "probabilities" not in answer:
        if (name := answer["level" if classes.kind == "score" else "choice"]) not in classes.names:
            raise mismatch
        probability = _checked([answer["probability"]])[0] if "probability" in answer else None
        return Prediction(classes.names.index(name), probability, None)
    legend = answer.get("legend", {})
    by_name = {legend.get(key, key): share for key, share in answer["probabilities"].items()}
    if by_name.keys() != set(classes.names):
        raise mismatch
    likeliest = max(by_name, key=by_name.__getitem__)
    p = _checked([by_name[name] for name in classes.names])
    return Prediction(classes.names.index(likeliest), max(p), p)


def _checked(shares: list[float]) -> list[float]:
    if not all(0 <= share <= 1 for share in shares):
        raise RequestError("a saved probability is not between 0 and 1; a spreadsheet may have changed it")
    return shares
