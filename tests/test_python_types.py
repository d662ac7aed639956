"""Typed decisions, everyday values and typesafe-sdk's questions each equal the plain request that they stand for."""

import json
import subprocess
import sys
from dataclasses import InitVar, dataclass, field, make_dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from enum import Enum, Flag, IntEnum, auto
from typing import Annotated, Literal, NotRequired, TypedDict
from uuid import UUID

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel, Field, SecretStr

from d3_decide import RequestError, questions_from
from d3_decide.inference.json_values import parse_json

NOUL = {"q": {"type": "noul"}}
Urgency = IntEnum("Urgency", {"high": 30, "low": 10, "medium": 20})
Team = Enum("Team", {"BILLING": "billing", "RETURNS": "returns"})
Topic = Enum("Topic", {"price": auto(), "speed": auto()})


@dataclass
class AsDataclass:
    refund: Annotated[bool, "Money back?"]
    home_team: Team
    tone: Literal["calm", "angry"]
    urgency: Urgency
    topics: Annotated[list[Topic], "About?"]
    note: str = field(init=False, default="")


class AsTypedDict(TypedDict):
    refund: NotRequired[Annotated[bool, "Money back?"]]
    home_team: Team
    tone: Literal["calm", "angry"]
    urgency: Urgency
    topics: Annotated[list[Topic], "About?"]


class AsModel(BaseModel):
    refund: bool = Field(description="Money back?", alias="wantsRefund")
    home_team: Team
    tone: Literal["calm", "angry"]
    urgency: Urgency
    topics: Annotated[list[Topic], "About?"]


PLAIN = {
    "refund": {"type": "noul", "instructions": "Money back?", "criteria": None},
    "home_team": {"type": "choice", "instructions": "home team", "criteria": {"billing": None, "returns": None}},
    "tone": {"type": "choice", "instructions": "tone", "criteria": {"calm": None, "angry": None}},
    "urgency": {"type": "score", "instructions": "urgency", "criteria": ["low", "medium", "high"]},
    "topics.price": {"type": "noul", "instructions": 'About?\nDoes "price" apply?', "criteria": None},
    "topics.speed": {"type": "noul", "instructions": 'About?\nDoes "speed" apply?', "criteria": None},
}


@pytest.mark.parametrize("kind", [AsDataclass, AsTypedDict, AsModel])
@pytest.mark.parametrize("state", ["Late again.", {"paid": 2}, "7" * 300])
def test_a_decision_holds_the_plain_requests_answers(engine, kind, state):
    assert questions_from(kind) == PLAIN
    answers, decided = engine.system_one(state, PLAIN)["answers"], engine.decide(state, kind)
    assert type(decided) is (dict if kind is AsTypedDict else kind)
    assert (decided if kind is AsTypedDict else vars(decided)) == {
        "refund": answers["refund"]["noul"] > 0.5,
        "home_team": Team(answers["home_team"]["choice"]),
        "tone": answers["tone"]["choice"],
        "urgency": sorted(Urgency)[np.argmax(list(answers["urgency"]["probabilities"].values()))],
        "topics": [topic for topic in Topic if answers[f"topics.{topic.name}"]["noul"] > 0.5],
    }


@pytest.mark.parametrize(
    "hint",
    [
        str,
        int,
        InitVar[bool],
        bool | None,
        list[str],
        list[bool],
        list,
        Literal[1, "1"],
        Flag("F", "a b"),
        IntEnum("One", "a"),
    ],
)
def test_another_field_is_refused_by_name(engine, hint):
    with pytest.raises(RequestError, match=r"Ticket\.extra: "):
        engine.decide("x", make_dataclass("Ticket", [("fine", bool), ("extra", hint)]))


@pytest.mark.parametrize("decision", [dict, NOUL, AsDataclass(*[None] * 5), make_dataclass("Empty", [])])
def test_what_is_no_decision_is_refused(decision):
    with pytest.raises(RequestError, match=r"a decision is|no fields"):
        questions_from(decision)


def test_mypy_infers_the_result(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "use.py").write_text(
        "from dataclasses import dataclass\nfrom typing import TypedDict, assert_type\n"
        "from d3_decide import D3Engine\n@dataclass\nclass A:\n    x: bool\nclass B(TypedDict):\n    x: bool\n"
        "assert_type(D3Engine().decide('', A), A)\nassert_type(D3Engine().decide('', B), B)\n",
        encoding="utf-8",
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "use.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


class Login(BaseModel):
    day: date
    password: SecretStr


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        ([np.int8(3), np.float32(0.1), np.bool_(True), np.str_("a")], [3, 0.1, True, "a"]),
        (np.array([1, 2]), [1, 2]),
        ({date(2026, 1, 2): time(9, 30)}, {"2026-01-02": "09:30:00"}),
        (datetime(2026, 1, 2, 3, tzinfo=UTC), "2026-01-02T03:00:00+00:00"),
        ([np.datetime64("2026-01-02T03:04", "ns"), np.datetime64("2026-01-02")], ["2026-01-02T03:04:00", "2026-01-02"]),
        ([pd.NA, pd.NaT, np.datetime64("NaT", "s"), pd.Timestamp("2026-01-02")], [*[None] * 3, "2026-01-02T00:00:00"]),
        (
            [Decimal("19.90"), Decimal("0E-8"), UUID(int=1)],
            ["19.90", "0.00000000", "00000000-0000-0000-0000-000000000001"],
        ),
        (
            make_dataclass("Order", ["team", "days"])(Team.BILLING, [date(2026, 1, 2)]),
            {"team": "billing", "days": ["2026-01-02"]},
        ),
        (Login(day=date(2026, 1, 2), password="hunter2"), {"day": "2026-01-02", "password": "**********"}),
    ],
)
def test_an_everyday_value_is_its_json(engine, value, plain):
    assert engine.token_ids(state=value, questions=NOUL) == engine.token_ids(state=plain, questions=NOUL)


def test_what_has_no_json_form_is_still_refused(engine):
    looped = make_dataclass("Node", ["next"])(None)
    looped.next = looped
    for state in (looped, np.float32("nan"), np.zeros((4, 4)), AsDataclass, np.complex64(1), np.bytes_(b"a")):
        with pytest.raises(RequestError, match="state"):
            engine.system_one(state, NOUL)


def test_options_may_be_a_list_in_python_but_not_in_json(engine):
    listed = {"q": {"type": "choice", "criteria": ["a", "b"]}}
    assert engine.system_one("x", listed) == engine.system_one(
        "x", {"q": {"type": "choice", "criteria": {"a": None, "b": None}}}
    )
    for questions in (parse_json(json.dumps(listed), "a file"), {"q": {"type": "choice", "criteria": ["a", "a"]}}):
        assert engine.system_one("x", questions)["answers"]["q"]["error"] == "invalid_question"


def test_the_sdks_questions_are_questions(engine):
    sdk = pytest.importorskip("typesafe_sdk")
    questions = {
        "refund": sdk.Noul(instructions="Money back?"),
        "tone": sdk.Choice(instructions="tone", criteria={"calm": None, "angry": None}),
        "urgency": sdk.Score(instructions="urgency", criteria=("low", "medium", "high")),
    }
    assert engine.system_one("x", questions) == engine.system_one("x", {name: PLAIN[name] for name in questions})


def test_no_extra_is_imported_until_it_is_used(tiny_folder):
    script = (
        "import sys, d3_decide; engine = d3_decide.D3Engine(sys.argv[1]);"
        "engine.label([{'text': 'a'}], {'q': {'type': 'noul'}});"
        "assert not {'narwhals', 'pandas', 'pyarrow', 'openpyxl', 'pypdfium2', 'pydantic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tiny_folder], check=True)
