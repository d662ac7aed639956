"""The docs' examples run as written, with tiny stand-ins in the sizes' place, and their links lead somewhere."""

import csv
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from http.client import HTTPConnection
from pathlib import Path

import pandas as pd
import pytest
from docs_support import FENCE, ROOT, blocks, read, section
from PIL import Image

from d3_decide import D3Engine
from d3_decide.cli import COMMANDS, main
from d3_decide.inference.answers import answer
from d3_decide.inference.questions import validate

PAGES = sorted(path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
RECIPES = "docs/recipes.md"
TUTORIAL = "docs/tutorial.md"


@pytest.fixture
def reader(tiny_folder, state_once_directory, tmp_path, monkeypatch):
    """An empty working folder but for the samples, with no way to download."""
    monkeypatch.setenv("D3_LITE_MODEL_DIR", str(tiny_folder))
    monkeypatch.setenv("D3_D3_1_NANO_MODEL_DIR", str(state_once_directory))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(sys, "argv", [])
    shutil.copytree(ROOT / "artifacts", tmp_path / "artifacts")
    monkeypatch.chdir(tmp_path)


def commands(script):
    lines = script.replace("\\\n", " ").replace("&&", "\n").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def run_command(words):
    match words:
        case ["uv", "run", *command]:
            run_command(command)
        case ["d3", "serve", *options]:
            serve(options)
        case ["d3", *arguments]:
            assert main(arguments) == 0, words
        case ["python", script, *arguments]:
            sys.argv[:] = [script, *arguments]
            with pytest.raises(SystemExit) as stop:
                runpy.run_path(str(ROOT / script), run_name="__main__")
            assert stop.value.code == 0, words
        case _:
            assert words[0] in ("pip", "pytest", "uv"), f"no way to run {words}"


def serve(options):
    command = [sys.executable, "-m", "d3_decide", "serve", *options, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(line for line in server.stderr if "http://127.0.0.1:" in line).rpartition(":")[2]
            connection = HTTPConnection("127.0.0.1", int(port), timeout=60)
            connection.request("GET", "/")
            assert connection.getresponse().status == 200
            connection.close()
        finally:
            server.kill()


def save_files(text):
    for block in blocks(text):
        if block.file:
            Path(block.file).write_text(block.code, encoding="utf-8")


def follow(text):
    """Does what the text says, and returns the variables of its Python."""
    save_files(text)
    variables = {}
    for block in blocks(text):
        if block.language == "python":
            exec(block.code, variables)
        elif block.language == "sh":
            for words in commands(block.code):
                run_command(words)
    return variables


def rows(file):
    with Path(file).open(encoding="utf-8-sig", newline="") as lines:
        return list(csv.DictReader(lines))


def test_the_readme_runs(reader):
    assert list(follow(read("README.md"))["response"]["answers"]) == ["route", "receipt", "urgency"]
    assert [row["d3.refund.answer"] in ("yes", "no") for row in rows("labelled.csv")] == [True] * 36


def test_the_readmes_request_and_response_are_the_published_ones(reader, monkeypatch):
    vector = json.loads(read("d3_decide/store/data/vectors.json"))["readme_text"]
    code = {block.language: block.code for block in blocks(read("README.md"))}
    monkeypatch.setattr(D3Engine, "system_one", lambda self, **request: request)
    exec(code["python"], variables := {})
    assert variables["response"] == vector["request"]

    questions, published = validate(vector["request"]).questions, vector["probabilities"]["lite"]
    answers = {name: answer(question, list(published[name].values())) for name, question in questions.items()}
    assert json.loads(code["json"]) == {
        "model": "d3-lite",
        "answers": json.loads(json.dumps(answers), parse_float=lambda number: round(float(number), 3)),
        "usage": {"input_tokens": vector["input_tokens"], "output_tokens": 0},
    }


def test_the_tutorial_ends_with_a_fitted_router_and_a_review_file(reader):
    follow(read(TUTORIAL))
    for labelled in map(rows, ("labelled.csv", "routed.csv")):
        assert [row["text"] for row in labelled] == [row["text"] for row in rows("tickets.csv")]
        assert {row["d3.team.answer"] for row in labelled} <= {"billing", "returns", "technical"}
    assert {row["d3.team.fit"] for row in labelled} == {
        json.loads(Path("fitted.json").read_bytes())["team"]["x_fit"]["id"]
    }
    unsure = [{"id": row["id"], "text": row["text"]} for row in labelled if row["d3.team.accepted"] == "false"]
    assert rows("review.csv") == unsure != []


def test_fitting_and_comparing_run(reader):
    save_files(read(TUTORIAL))
    shutil.copy("artifacts/sample-tickets.csv", "sample.csv")
    assert "x_fit" in follow(section("docs/fit.md", "Learning from your labels"))["answer"]
    assert Path("from-python.json").read_bytes() == Path("fitted.json").read_bytes()
    follow(section("docs/eval.md", "Comparing two runs") + section("docs/batch.md", "Accepting answers"))
    assert "B minus A" in Path("compared.html").read_text(encoding="utf-8")


def test_the_way_to_a_threshold_ends_with_a_report(reader):
    save_files(read(TUTORIAL))
    follow(section("docs/eval.md", "From a CSV to a threshold"))
    assert "billing" in Path("report.html").read_text(encoding="utf-8")


def test_types_and_dataframes_run(reader):
    found = follow(section("docs/typed.md", "Typed decisions") + section("docs/typed.md", "DataFrames"))
    assert found["ticket"].team == found["answers"]["team"]["choice"]
    assert found["labelled"]["d3.team.answer"].isna().tolist() == [False, True, False]
    assert found["measures"]["questions"]["team"]["rows"] == 2


def test_the_state_once_example_runs(reader):
    assert list(follow(read("docs/state-once.md"))["second"]["answers"]) == ["notice"]


def test_the_sdk_example_runs(reader):
    pytest.importorskip("typesafe_sdk")
    assert follow(section("docs/typed.md", "From typesafe-sdk"))["response"]["answers"]["late"]["type"] == "noul"


def test_the_examples_of_workbooks_documents_and_updating_run(reader):
    save_files(read(TUTORIAL))
    pd.read_csv("tickets.csv").to_excel("tickets.xlsx", sheet_name="March", index=False)
    pd.read_csv("tickets.csv").to_parquet("tickets.parquet")
    Image.open("artifacts/images/receipt.png").save("form.pdf", resolution=200)
    Path("letters").mkdir()
    Path("letters/a.txt").write_text("Charged twice.", encoding="utf-8")
    for heading in ("Updating", "Input formats"):
        follow(section("docs/batch.md", heading))
    follow(section("docs/media.md", "PDF") + section("docs/cli.md", "Long texts"))
    assert rows("from-sheet.csv") == rows("from-parquet.csv") == rows("labelled.csv")
    assert [row["file"] for row in rows("letters.csv")] == ["a.txt"]


def wording(text, capsys):
    follow(text)
    assert re.findall(r"^(\w+) \(noul\)", capsys.readouterr().out, re.M) == ["bare", "described"]


def tags(text, capsys):
    found = follow(text)
    assert list(found["answers"]) == list(found["topics"])
    assert capsys.readouterr().out == f"{found['tags']}\n"


def ranking(text, capsys):
    found = follow(text)
    scores, passages = zip(*found["ranked"], strict=True)
    assert sorted(passages) == sorted(found["passages"])
    assert scores[0] > scores[1] > scores[2]


def many_options(text, capsys):
    found = follow(text)
    assert len(found["options"]) > 255
    assert [name for group in found["groups"] for name in group] == found["options"]
    floor, room = found["path"]
    assert room in found["taxonomy"][floor]
    assert found["winner"] in found["finalists"]


def long_text(text, capsys):
    found = follow(text)
    first, *rest = found["pieces"]
    assert first + "".join(piece[found["overlap"] :] for piece in rest) == found["text"]
    assert 0 < found["probability"] < 1


def tasks(text, capsys):
    first, second = follow(text)["probabilities"]
    assert first != second


def migration(text, capsys):
    """Its commands name a size, which they would download; tiny takes its place."""
    ours = re.findall(r"^\|[^|]+\| `((?:python|d3) [^`]+)`", text, re.M)
    assert len(ours) == 5
    for command in ours:
        run_command(shlex.split(command.replace("edge", "tiny")))


RECIPE_CHECKS = {
    "Wording questions": wording,
    "Many tags": tags,
    "Ranking passages": ranking,
    "More than 255 options": many_options,
    "Texts past the limit": long_text,
    "asyncio": tasks,
    "Coming from D3-ONNX-CPU": migration,
}


@pytest.mark.parametrize("heading", re.findall(r"^## (.+)", read(RECIPES), re.M))
def test_a_recipe_runs(heading, reader, capsys):
    RECIPE_CHECKS[heading](section(RECIPES, heading), capsys)


def test_every_documented_command_has_real_options_and_extras(monkeypatch):
    for command in COMMANDS:
        monkeypatch.setattr(f"d3_decide.cli.commands.{command}.run", lambda args: 0)
    scripts = [block.code for page in PAGES for block in blocks(read(page)) if block.language == "sh"]
    ours = [words[1:] for script in scripts for words in commands(script) if words[0] == "d3"]
    assert ours
    for words in ours:
        assert main(words[: words.index("<")] if "<" in words else words) == 0, words
    extras = {name for names in re.findall(r'"\.\[(.+?)\]"', "".join(scripts)) for name in names.split(",")}
    assert extras <= set(tomllib.loads(read("pyproject.toml"))["project"]["optional-dependencies"])


def test_every_command_is_on_the_page_of_commands():
    assert [name for name in COMMANDS if f"`d3 {name}`" not in read("docs/cli.md")] == []


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", FENCE.sub("", read(page)), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link's file and anchor."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCE.sub("", read(page))):
        file, _, anchor = target.partition("#")
        yield ((ROOT / page).parent / file if file else ROOT / page).resolve(), anchor


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_lead_somewhere(page):
    assert [file for file, _ in links(page) if not file.exists()] == []
    assert [(file.name, anchor) for file, anchor in links(page) if anchor and anchor not in anchors(file)] == []


def test_the_readme_links_to_every_page():
    assert {path.resolve() for path in ROOT.glob("docs/**/*.md")} <= {file for file, _ in links("README.md")}
