import csv
import json
import random
from html.parser import HTMLParser

import numpy as np
import pytest

from d3_decide import D3Engine
from d3_decide.cli import main
from d3_decide.errors import RequestError
from d3_decide.evaluation import metrics
from d3_decide.evaluation.labels import Classes
from d3_decide.inference.questions import validate

TEAMS, LEVELS = ["billing", "=returns", "<b>tech</b>"], ["low", "mid", "high"]
QUESTIONS = ["--choice", f"team={','.join(TEAMS)}", "--score", "urgency=low,mid,high", "--noul", "refund=Money back?"]
LABELS = ["--label", "team=TEAM", "--label", "urgency=level", "--label", "refund"]
MARKUP = '</td><script>alert(1)</script><img src="x">\x1b[31m'


@pytest.fixture
def tickets(tmp_path):
    draw = random.Random(0)
    with (path := tmp_path / "tickets.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "team", "level", "refund"])
        for _ in range(16):
            text = "".join(draw.choices("abcdef ", k=12))
            writer.writerow([text, draw.choice(TEAMS), draw.choice(LEVELS), draw.choice(["yes", "no"])])
    return path


@pytest.fixture
def d3(capsys):
    def d3(*words, code=0):
        assert main([str(word) for word in words]) == code
        return capsys.readouterr()

    return d3


def save(path, rows, stand_in=False):
    """Batch output, from (text, label, probability of yes)."""
    records = (
        {"input": {"text": text, "q": label}, "answers": {"q": {"type": "noul", "noul": yes}}}
        for text, label, yes in rows
    )
    origin = {"model": "<i>m</i>", "stand_in": stand_in}
    path.write_text("\n".join(json.dumps(record | origin) for record in records), encoding="utf-8")
    return path


def test_batch_then_eval_equals_scikit_learn(d3, tickets, tiny_folder, tmp_path):
    from sklearn import metrics as reference

    asking = [*QUESTIONS, "--state-column", "text", "--model-dir", tiny_folder]
    d3("batch", tickets, *asking, "-o", tmp_path / "out.jsonl")
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text(encoding="utf-8").splitlines()]
    result = json.loads(d3("eval", tmp_path / "out.jsonl", *LABELS, "--json").out)
    assert result["stand_in"] is True
    questions = {"team": ("team", TEAMS), "urgency": ("level", LEVELS), "refund": ("refund", ["no", "yes"])}
    for name, (column, names) in questions.items():
        truth = [names.index(record["input"][column]) for record in records]
        answers = [record["answers"][name] for record in records]
        p = np.array([[1 - a["noul"], a["noul"]] if "noul" in a else [*a["probabilities"].values()] for a in answers])
        scores, labels, chosen = result["questions"][name], range(len(names)), p.argmax(1)
        assert scores["accuracy"]["value"] == pytest.approx(reference.accuracy_score(truth, chosen))
        assert scores["baseline"] == np.bincount(truth).max() / len(truth)
        assert scores["log_loss"] == pytest.approx(reference.log_loss(truth, p, labels=labels))
        expected = reference.precision_recall_fscore_support(truth, chosen, labels=labels, zero_division=np.nan)
        found = [[each[key] for each in scores["classes"]] for key in ("precision", "recall")]
        np.testing.assert_allclose(np.array(found, float), expected[:2])
        matrix = reference.confusion_matrix(truth, chosen, labels=labels)
        confusions = {(names.index(c["label"]), names.index(c["answer"])): c["rows"] for c in scores["confusions"]}
        assert confusions == {(i, j): n for (i, j), n in np.ndenumerate(matrix) if n and i != j}


def test_class_scores_of_varied_answers_equal_scikit_learn():
    """The stand-in tends to give every row one answer."""
    from sklearn.metrics import precision_recall_fscore_support

    draw = np.random.default_rng(0)
    truth = draw.integers(0, 76, 400)
    answers = np.where(draw.random(400) < 0.6, truth, draw.integers(1, 77, 400))
    scores = metrics.class_scores(metrics.confusion_matrix(truth, answers, 77), [*map(str, range(77))])
    precision, recall, _, rows = precision_recall_fscore_support(truth, answers, labels=range(77), zero_division=np.nan)
    found = np.array([(each.precision, each.recall, each.rows) for each in scores], float)
    np.testing.assert_allclose(found.T, [precision, recall, rows])


def test_reliability_equals_scikit_learn():
    from sklearn.calibration import calibration_curve

    draw = np.random.default_rng(0)
    p = np.concatenate([draw.random(500), [0, 0.5, 1]])
    right = draw.random(len(p)) < p**2
    bins = metrics.reliability(p, right)
    accuracy, probability = calibration_curve(right, p, n_bins=10)
    np.testing.assert_allclose([(b.accuracy, b.probability) for b in bins], np.transpose([accuracy, probability]))
    assert metrics.calibration_error([metrics.Bin(3, 0.9, 0.5), metrics.Bin(1, 0.2, 1.0)]) == pytest.approx(0.5)


def test_the_interval_is_wilsons():
    found = metrics.share(np.arange(263) < 81)  # Newcombe (1998), table II
    assert (found.low, found.high) == pytest.approx((0.2553, 0.3662), abs=5e-5)


def test_saved_csv_scores_as_a_fresh_run_does(d3, tickets, tiny_folder, tmp_path):
    asking = [*QUESTIONS, "--state-column", "text", "--model-dir", tiny_folder]
    fresh = json.loads(d3("eval", tickets, *asking, *LABELS, "--json").out)["questions"]
    d3("batch", tickets, *asking, "--probabilities", "-o", tmp_path / "full.csv")
    assert json.loads(d3("eval", tmp_path / "full.csv", *LABELS, "--json").out)["questions"] == {
        name: scores | {"instructions": None} for name, scores in fresh.items()
    }
    d3("batch", tickets, *asking, "-o", tmp_path / "brief.csv")
    assert "give the questions too" in d3("eval", tmp_path / "brief.csv", *LABELS, code=1).err
    brief = json.loads(d3("eval", tmp_path / "brief.csv", *QUESTIONS, *LABELS, "--json").out)["questions"]
    for name in ("team", "urgency"):
        assert (brief[name]["classes"], brief[name]["log_loss"]) == (fresh[name]["classes"], None)
        assert brief[name]["coverage"] == fresh[name]["coverage"]
    other = ["--choice", f"team={','.join(TEAMS)},sales", "--label", "team"]
    assert "other options" in d3("eval", tmp_path / "full.csv", *other, code=1).err
    with pytest.raises(SystemExit):
        d3("eval", tmp_path / "full.csv", *LABELS, "--model", "nano")


def test_the_model_never_sees_a_label(d3, tickets, tiny_folder, monkeypatch):
    seen, many = [], D3Engine.system_one_many

    def spy(engine, requests, **options):
        seen.extend(requests)
        return many(engine, seen, **options)

    monkeypatch.setattr(D3Engine, "system_one_many", spy)
    assert "stand-in" in d3("eval", tickets, *QUESTIONS, *LABELS, "--model-dir", tiny_folder).out
    assert {tuple(request["state"]) for request in seen} == {("text",)}
    with pytest.raises(SystemExit):
        d3("eval", tickets, *QUESTIONS, *LABELS, "--state-column", "team", "--model-dir", tiny_folder)


def test_a_wrong_label_is_named_before_the_model_loads(d3, tickets):
    tickets.write_text("text,team\na,billing\nb,sales\n", encoding="utf-8")
    said = d3("eval", tickets, *QUESTIONS, "--label", "team", "--model-dir", "missing", code=1).err
    assert "line 3: the label 'sales' is none of" in said


@pytest.mark.parametrize(
    ("kind", "criteria", "spellings", "refused"),
    [
        ("noul", None, {" Yes": 1, "TRUE": 1, "1.0": 1, True: 1, "n": 0, 0: 0}, "2"),
        ("choice", dict.fromkeys(["a b", "X", "x"]), {" A\xa0 B": 0, "X": 1, "x": 2}, "x "),
        ("score", LEVELS, {"HIGH": 2, "0": 0, 1.0: 1}, "3"),
        ("score", [1, 2, 3], {"1": 0, 3: 2, "2.0": 1}, "0"),
    ],
)
def test_labels_as_people_write_them(kind, criteria, spellings, refused):
    classes = Classes(validate({"questions": {"q": {"type": kind, "criteria": criteria}}}).questions["q"])
    assert {label: classes.index(label) for label in spellings} == spellings
    with pytest.raises(RequestError):
        classes.index(refused)


def test_rows_left_out_are_counted(d3, tmp_path):
    path = save(tmp_path / "out.jsonl", [("a", "yes", 0.9), ("b", " ", 0.9), ("c", "no", 0.6), ("d", "no", 0.99)])
    path.write_text(path.read_text(encoding="utf-8") + "\n{cut off", encoding="utf-8")
    shown = d3("eval", path, "--label", "q", "--json", code=1)
    scores = json.loads(shown.out)["questions"]["q"]
    assert (scores["rows"], scores["unlabelled"], scores["unanswered"]) == (3, 1, 1)
    assert [mistake["text"] for mistake in scores["mistakes"]] == ["d", "c"]
    assert "line 5" in shown.err


@pytest.mark.parametrize("stand_in", [False, True])
def test_the_report_keeps_text_as_text(d3, tmp_path, stand_in):
    path, report = save(tmp_path / "out.jsonl", [(MARKUP, "no", 0.9)], stand_in), tmp_path / "report.html"
    d3("eval", path, "--label", "q", "--report", report)
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(report.read_text(encoding="utf-8"))
    assert MARKUP in texts and tags.count("svg") == 2
    assert not {"script", "img", "i", "link"} & set(tags)
    assert any("stand-in" in text for text in texts) == stand_in


def test_a_report_replaces_only_a_report(d3, tmp_path):
    path = save(tmp_path / "out.jsonl", [("a", "no", 0.9)])
    before = path.read_bytes()
    assert "is not a report" in d3("eval", path, "--label", "q", "--report", path, code=1).err
    assert path.read_bytes() == before
    for _ in range(2):
        d3("eval", path, "--label", "q", "--report", tmp_path / "report.html")
