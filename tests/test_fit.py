"""Fitting, and every way of using what it wrote. The tiny model is random, but its states do tell words apart."""

import base64
import csv
import json
import random
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from test_server import call, serving

from d3_decide import D3Engine, ModelError, RequestError, evaluate, export_model
from d3_decide.batch.unsure import UnsureRows
from d3_decide.cli import main
from d3_decide.evaluation.comparison import paired_interval
from d3_decide.fitting.learn import learn
from d3_decide.folder import ModelFolder
from d3_decide.inference import fits
from d3_decide.inference.correction import Correction
from d3_decide.server import create_app

WORDS = {"billing": "invoice", "returns": "PARCEL", "technical": "40404"}
QUESTIONS = {
    "team": {"type": "choice", "instructions": "Which team?", "criteria": dict.fromkeys(WORDS)},
    "money": {"type": "noul", "instructions": "Money?"},
    "level": {"type": "score", "criteria": ["low", "mid", "high"]},
}
CHART = Path(__file__).parents[1] / "artifacts" / "images" / "shapes.png"
PICTURE = "data:image/png;base64," + base64.b64encode(CHART.read_bytes()).decode()
TEAM = {"team": QUESTIONS["team"]}


def tickets(count, seed=0):
    draw, rows = random.Random(seed), []
    for number in range(count):
        team = list(WORDS)[number % 3]
        text = f"{WORDS[team]} " * draw.randint(3, 6) + "".join(draw.choices("abcdef", k=5))
        rows.append({"text": text, "team": team, "money": team == "billing", "level": number % 3})
    return rows


def save(name, rows):
    pd.DataFrame(rows).to_csv(name, index=False)


def read(name):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def fitted(engine):
    return engine.fit(tickets(90), QUESTIONS, labels={name: name for name in QUESTIONS}, state="text")


@pytest.fixture
def d3(capsys, tmp_path, monkeypatch, tiny_folder, fitted):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("D3_LITE_MODEL_DIR", str(tiny_folder))
    fitted.save("fitted.json")
    Path("plain.json").write_text(json.dumps(QUESTIONS), encoding="utf-8")
    save("in.csv", tickets(60, seed=1))

    def d3(command, code=0):
        try:
            assert main(shlex.split(command)) == code
        except SystemExit as stop:
            assert stop.code == code
        return "".join(capsys.readouterr())

    return d3


def test_every_type_is_learnt_and_holds_on_fresh_rows(engine, fitted):
    assert set(fitted.kept.values()) == {"readout"}
    fresh = evaluate(tickets(30, 1), fitted.questions, labels={q: q for q in QUESTIONS}, engine=engine, state="text")
    for name, scores in fresh["questions"].items():
        assert fitted.report["before"]["questions"][name]["accuracy"]["value"] < 0.8 < scores["accuracy"]["value"]
        assert (
            fitted.questions[name]["x_threshold"]
            == fitted.report["after"]["questions"][name]["threshold"]["probability"]
        )
    assert not any(word in json.dumps(fitted.questions) for word in ("invoice", "PARCEL"))


def test_python_ask_batch_label_and_http_give_one_answer(engine, fitted, d3):
    text = read("in.csv")[0]["text"]
    expected = engine.system_one(text, fitted.questions)["answers"]["money"]
    assert expected["x_fit"] == fitted.questions["money"]["x_fit"]["id"] and expected["x_accepted"] is True
    assert f"money: yes (accepted; fit {expected['x_fit']})" in d3(f"ask --questions fitted.json --state '{text}'")
    d3("batch in.csv --state-column TEXT --questions fitted.json -o out.csv")
    row = read("out.csv")[0]
    assert (row["d3.money.accepted"], row["d3.money.fit"], row["d3.precision"]) == ("true", expected["x_fit"], "fp32")
    assert float(row["d3.money.noul"]) == pytest.approx(expected["noul"], abs=1e-4)
    labelled = engine.label(pd.DataFrame({"text": [text, ""]}), fitted.questions, state="text")
    assert labelled["d3.money.accepted"].tolist() == [True, None]
    with serving(create_app(engine, questions=fitted.questions)) as port:
        own = {"other name": QUESTIONS["money"], "strict": QUESTIONS["money"] | {"x_threshold": 1}}
        own |= {"sent": fitted.questions["money"], "reworded": {"type": "noul"}}
        answers = call(port, {"state": text, "questions": own})[1]["answers"]
        with_picture = call(port, {"questions": TEAM, "images": [PICTURE]})[1]["answers"]["team"]
    assert "choice" in with_picture and not {"x_fit", "x_accepted"} & with_picture.keys()
    assert answers["other name"] == answers["sent"] == pytest.approx(expected, abs=1e-4)
    assert answers["strict"] == answers["sent"] | {"x_accepted": False} and "x_fit" not in answers["reworded"]
    padded = D3Engine(engine.folder.path, seq_len=256).system_one(text, fitted.questions)["answers"]["money"]
    assert padded == pytest.approx(expected, abs=1e-4)


def test_a_fit_is_decoded_once_and_needs_no_fitting_library(engine, fitted, d3):
    fits._decoded.cache_clear()
    list(engine.system_one_many({"state": str(n), "questions": fitted.questions} for n in range(5)))
    assert fits._decoded.cache_info().misses == len(QUESTIONS)
    code = "import sys; sys.modules.update(scipy=None, sklearn=None); from d3_decide.cli import main; sys.exit(main())"
    ask, fit = (
        subprocess.run([sys.executable, "-c", code, *words.split()], capture_output=True, text=True)
        for words in (
            "ask --state x --questions fitted.json",
            "fit in.csv --questions plain.json --label team -o f.json",
        )
    )
    assert ask.returncode == 0 and fit.returncode == 1 and "'fit' extra" in fit.stderr


def changed(fit, **fields):
    return {"x_fit": fit | fields}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda fit: {"instructions": "Which  team?"}, "another wording"),
        (lambda fit: {"criteria": dict.fromkeys(WORDS, "x")}, "another wording"),
        (lambda fit: {"criteria": list(reversed(WORDS))}, "another order"),
        (lambda fit: changed(fit, numbers=fit["numbers"][:-8]), "damaged"),
        (lambda fit: changed(fit, precision="int8"), "damaged"),
        (lambda fit: changed(fit, columns=7), "damaged"),
        (lambda fit: changed(fit, version=2), "upgrade d3-decide"),
        (lambda fit: {"x_fit": "abc"}, "damaged"),
        (lambda fit: {"x_threshold": 90}, "from 0 to 1"),
        (lambda fit: {"x_threshold": True}, "from 0 to 1"),
    ],
)
def test_a_changed_question_is_refused_with_the_reason(engine, fitted, change, reason):
    question = fitted.questions["team"] | change(fitted.questions["team"]["x_fit"])
    assert reason in engine.system_one("x", {"q": question})["answers"]["q"]["message"]


@pytest.mark.parametrize("seed", range(30))
def test_numbers_of_any_shape_are_answered_or_refused(engine, fitted, seed):
    draw, fit = random.Random(seed), fitted.questions["team"]["x_fit"]
    values = np.frombuffer(base64.b64decode(fit["numbers"]), "<f4").copy()
    values[draw.choice([0, 3, draw.randrange(len(values))])] = draw.choice([0, np.nan, 1e11, -1e30])
    numbers = base64.b64encode(values[: draw.choice([None, None, 0, 5, 7, 17, -5])].tobytes()).decode()
    binding = fits.typed(fits.Binding, fit, "")
    question = QUESTIONS["team"] | changed(fit, numbers=numbers, id=fits._id(binding, numbers))
    answer = engine.system_one("x", {"q": question})["answers"]["q"]
    assert (
        "damaged" in answer["message"]
        if "error" in answer
        else sum(answer["probabilities"].values()) == pytest.approx(1)
    )


def test_another_model_is_refused_and_another_conversion_is_not(engine, fitted, tiny_checkpoint, tmp_path):
    def outcome(model, images=None, **options):
        return D3Engine(model, **options).system_one("x", fitted.questions, images=images)["answers"]["team"]

    assert outcome("tiny") == outcome(engine.folder.path)
    assert "precision fp32, not int8" in outcome("tiny", precision="int8")["message"]
    assert "permutation_average=False" in outcome("tiny", permutation_average=True)["message"]
    assert "without pictures" in outcome("tiny", [np.zeros((64, 64, 3), np.uint8)])["message"]
    assert "x_fit" in outcome("tiny", max_image_pixels=4096)
    portable = export_model(tiny_checkpoint, tmp_path / "portable", format="onnx-portable", seq_len=256)
    assert "use the converted model" in outcome(portable)["message"]
    folder = D3Engine("tiny").folder
    for digest, reason in (("0" * 64, "another checkpoint"), (None, "convert or pull it again")):
        ModelFolder(folder.path, replace(folder.metadata, checkpoint_sha256=digest)).save()
        assert reason in outcome(folder.path)["message"]
    with pytest.raises(ModelError, match="convert or pull it again"):
        D3Engine(folder.path).fit(tickets(30), TEAM, labels={"team": "team"}, state="text")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("", "not a state that is an object of"),
        ("--state-column team", "not a state that is the text of the column 'team'"),
        ("--state-column text --permutation-average", "permutation_average"),
    ],
)
def test_batch_refuses_a_fit_before_it_writes(d3, options, reason):
    assert reason in d3(f"batch in.csv {options} --questions fitted.json -o out.csv", 1)
    assert not Path("out.csv").exists()


def test_pictures_are_learnt(engine):
    draw = np.random.default_rng(0)
    rows = [
        {"photo": draw.integers(100, size=(64, 64, 3), dtype=np.uint8) + 150 * (n % 2), "q": n % 2} for n in range(40)
    ]
    found = engine.fit(rows, {"q": {"type": "noul"}}, labels={"q": "q"}, images="photo")
    assert found.report["after"]["questions"]["q"]["accuracy"]["value"] > 0.9
    assert engine.system_one(None, found.questions, images=[rows[1]["photo"]])["answers"]["q"]["noul"] > 0.5
    assert "with pictures" in engine.system_one("x", found.questions)["answers"]["q"]["message"]


def test_an_option_with_no_row_keeps_the_models_probability(engine, capsys):
    rows = [row for row in tickets(60) if row["team"] != "returns"]
    found = engine.fit(rows, TEAM, labels={"team": "team"}, state="text")
    assert "no row is labelled 'returns'" in capsys.readouterr().err
    plain, after = (
        engine.system_one("invoice", q)["answers"]["team"]["probabilities"] for q in (TEAM, found.questions)
    )
    assert after["returns"] == pytest.approx(plain["returns"]) and after["billing"] != pytest.approx(plain["billing"])


def test_copies_of_rows_do_not_pass_for_skill(engine):
    draw = random.Random(0)
    rows = [{"text": "".join(draw.choices("abcdefgh ", k=30)), "team": draw.choice(list(WORDS))} for _ in range(30)]
    copies = rows * 3 + [row | {"text": f" {row['text']}"} for row in rows]
    found = engine.fit(copies, TEAM, labels={"team": "team"}, state="text")
    assert found.report["after"]["questions"]["team"]["accuracy"]["value"] < 0.6
    assert "x_threshold" not in found.questions["team"]


@pytest.mark.parametrize(
    ("rows", "reason"),
    [(tickets(19), "too few rows"), (tickets(9) * 9, "there are 9"), (tickets(90)[::3], "every label of 'team' is")],
)
def test_rows_that_cannot_teach_are_refused(engine, rows, reason):
    with pytest.raises(RequestError, match=reason):
        engine.fit(rows, TEAM, labels={"team": "team"}, state="text")


def sample(seed, rows=150, options=4):
    draw = np.random.default_rng(seed)
    p = draw.dirichlet(np.ones(options), rows)
    return p, draw.normal(size=(rows, 16)).astype(np.float32), (p.cumsum(1) < draw.random((rows, 1))).sum(1)


def test_a_model_that_is_already_right_is_left_nearly_alone():
    extra = []
    for seed in range(12):
        correction, (p, features, _) = learn(*sample(seed), np.arange(150)).correction, sample(99, 300)
        q = np.array([correction.apply(*row) for row in zip(p.tolist(), features, strict=True)]) if correction else p
        extra.append((p * np.log(q)).sum() / (p * np.log(p)).sum() - 1)
    assert np.mean(extra) < 0.005 and np.median(extra) == 0


@pytest.mark.parametrize("seed", range(10))
def test_what_is_kept_is_better_in_its_own_report(seed):
    p, features, labels = sample(seed, 100, 2)
    features[:, 0] += 0.9 * labels
    learnt, rows = learn(p, features, labels, np.arange(100)), np.arange(100)
    gain = np.log(learnt.held_out[rows, labels] / p[rows, labels]).mean()
    assert gain > 0 if learnt.correction else gain == 0


def test_an_overconfident_model_is_only_calibrated():
    p, features, labels = sample(0, 400)
    correction = learn(p**4 / (p**4).sum(1, keepdims=True), features, labels, np.arange(400)).correction
    assert correction.scale == pytest.approx(0.25, abs=0.06) and not correction.weights.size
    stored = Correction.from_bytes(correction.to_bytes(), 4)
    assert stored.apply(p[0].tolist(), features[0]) == pytest.approx(correction.apply(p[0].tolist(), features[0]))


def test_the_command_writes_a_file_a_report_and_a_next_command_that_runs(d3):
    shown = d3("fit in.csv --state-column text --questions fitted.json --label team -o again.json --report r.html")
    again, earlier = (json.loads(Path(name).read_bytes()) for name in ("again.json", "fitted.json"))
    assert again["money"] == earlier["money"] and again["team"]["x_fit"]["id"] != earlier["team"]["x_fit"]["id"]
    assert Path("r.html").read_text(encoding="utf-8").count('<g class="earlier">') == 2
    d3(shown.splitlines()[-1].removeprefix("  d3 ").replace("NEW_ROWS", "in.csv"))
    assert len(read("labelled.csv")) == 60 and Path("review.csv").exists()


def test_eval_names_a_next_command_that_runs(d3):
    asked = "in.csv --state-column text --choice 'team=billing, returns,technical' --instructions 'Who?' --label team"
    assert "Wrote fitted.json" in d3(d3(f"eval {asked}").splitlines()[-1].removeprefix("  d3 ") + " --overwrite")
    *shown, command = d3("eval in.csv --state-column text --questions fitted.json --label team").splitlines()
    assert "--threshold team=0." in command and "its scores are too good" in "".join(shown)
    d3(command.removeprefix("  d3 ").replace("NEW_ROWS", "in.csv"))


@pytest.mark.parametrize(
    "command",
    [
        "fit in.csv --label team -o in.csv --overwrite",
        "fit in.csv --label team -o plain.json --overwrite",
        "fit in.csv --label team -o fitted.json",
        "fit in.csv --label team -o new.json --report new.json",
        "batch in.csv --threshold team=0.5 --unsure in.csv --overwrite",
        "batch in.csv --threshold team=0.5 --unsure new.csv -o new.csv",
    ],
)
def test_no_output_replaces_an_input_or_another_output(d3, command):
    before = {file: file.read_bytes() for file in Path().glob("*.*")}
    d3(f"{command} --state-column text --questions plain.json", 1)
    assert {file: file.read_bytes() for file in Path().glob("*.*")} == before


@pytest.mark.parametrize("output", ["-o out.csv", "-o out.jsonl", ""])
def test_unsure_rows_are_those_under_the_threshold_or_failed(d3, engine, output):
    rows = [{"id": str(n), "text": row["text"]} for n, row in enumerate(tickets(12))]
    top = [max(engine.system_one(row["text"], TEAM)["answers"]["team"]["probabilities"].values()) for row in rows]
    cut = np.median(top)
    save("in.csv", [*rows, long := {"id": "12", "text": "long " * 500}])
    options = f"--questions plain.json --threshold TEAM={cut:f} --unsure review.csv --max-tokens 400"
    assert "7 of them were not accepted" in d3(f"batch in.csv --state-column text {options} {output}", 1)
    assert read("review.csv") == [*(row for row, p in zip(rows, top, strict=True) if p < cut), long]


def test_unsure_rows_follow_a_resumed_or_updated_run_but_spare_a_persons_work(d3, monkeypatch):
    command = (
        "batch in.csv --state-column text --questions plain.json --threshold team=1 --unsure review.csv -o out.csv"
    )
    for rows, flag in ((tickets(3), ""), (tickets(5), ""), (tickets(5)[::-2], "--update")):
        save("in.csv", rows)
        d3(f"{command} {flag}")
        assert [row["text"] for row in read("review.csv")] == [row["text"] for row in rows]
    Path("review.csv").write_bytes(edited := Path("review.csv").read_bytes().replace(b"billing", b"returns"))
    assert "has been edited" in d3(f"{command} --overwrite", 1) and Path("review.csv").read_bytes() == edited
    Path("review.csv").unlink()
    monkeypatch.setattr(UnsureRows, "take_from", lambda *_: Path("review.csv").write_bytes(edited))
    assert "edited during the run" in d3(command, 1) and Path("review.csv").read_bytes() == edited
    assert "needs a threshold" in d3("batch in.csv --questions plain.json --unsure other.csv", 2)


def test_unsure_pictures_can_be_asked_again_from_another_folder(d3):
    photos = CHART.parent.as_posix()
    options = "--noul q=Red? --max-pixels 4096"
    d3(f"batch '{photos}' {options} --threshold q=1 --unsure review.jsonl")
    assert "3 rows in stdout, 0 failed" in d3(f"batch review.jsonl --image-column image {options}")


def test_two_runs_are_compared_row_by_row_in_any_order(d3, capsys):
    d3("batch in.csv --state-column text --questions plain.json -o a.csv --probabilities")
    save("some.csv", [row | {"note": "x"} for row in read("in.csv")[:9:-1]])
    d3("batch some.csv --state-column text --questions fitted.json -o b.jsonl")
    shown = d3("eval a.csv b.jsonl --label team --report r.html")
    assert "50 in both; 10 scored in A alone" in shown and "(fp32) on b.jsonl" in shown
    found = json.loads(d3("eval a.csv b.jsonl --label team --json"))["questions"]["team"]
    wrong = [row["text"] for row in read("a.csv")[10:] if row["team"] != row["d3.team.answer"]]
    assert [row["text"] for row in found["changed"]] == wrong and found["mended"] == len(wrong) > 0
    assert found["accuracy"]["low"] < found["accuracy"]["value"] == len(wrong) / 50
    assert "not the output of d3 batch" in d3("eval a.csv in.csv --label team", 2)


@pytest.mark.parametrize(("rows", "up", "down"), [(30, 0.1, 0.05), (200, 0.02, 0.01), (1000, 0.2, 0.2)])
def test_the_paired_interval_holds_the_true_difference(rows, up, down):
    samples = np.random.default_rng(0).multinomial(rows, [up, down, 1 - up - down], 2000)
    intervals = [paired_interval(mended, broken, rows) for mended, broken, _ in samples]
    assert 0.935 < np.mean([each.low <= up - down <= each.high for each in intervals]) < 0.995
