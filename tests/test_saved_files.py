"""Files as people save them, through `d3 batch` and `d3 eval`."""

import gzip
import io
import json
import shlex
import sys
from pathlib import Path

import pytest
from PIL import Image

from d3_decide.cli import main

ASK = "--state-column text --choice team=sales,returns"
TEXTS = ['"Best ever" said nobody', "Late at the café"]
OBJECTS = [{"text": text, "team": team} for text, team in zip(TEXTS, ["sales", "returns"], strict=True)]
CLEAN = "".join(json.dumps(each) + "\n" for each in OBJECTS)
TABS = "text\tteam\r\n" + "".join("{text}\t{team}\r\n".format(**each) for each in OBJECTS)
SAVED = {
    "typed.tsv": TABS.encode(),
    "typed.csv": TABS.replace("\t", ",").encode(),
    "tabs.txt": TABS.encode(),
    "spaced.txt": TABS.replace("\t", ", ").encode(),
    "unicode.txt": TABS.encode("utf-16"),
    "powershell.jsonl": CLEAN.encode("utf-16"),
    "array.json": json.dumps(OBJECTS, indent=1).encode(),
    "array.json.gz": gzip.compress(json.dumps(OBJECTS).encode()),
    "packed.tsv.gz": gzip.compress(TABS.encode()),
    "repeated.tsv": TABS.replace("\r\n", "\tStatus\tStatus\r\n").encode(),
}


@pytest.fixture
def d3(tiny_folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, name, data, options=ASK):
        if name == "-":
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), encoding="utf-8"))
        elif data is not None:
            Path(name).write_bytes(data)
        labels = ["--label", "team", "--json"] * (command == "eval")
        code = main([command, name, "--model-dir", str(tiny_folder), "--threads", "1", *labels, *shlex.split(options)])
        return code, *capsys.readouterr()

    return run


def field(out, name):
    return [json.loads(line)[name] for line in out.splitlines()]


@pytest.mark.parametrize("name", SAVED)
def test_batch_and_eval_give_the_clean_files_result(d3, name):
    code, out, _ = d3("batch", name, SAVED[name])
    assert code == 0 and [values["text"] for values in field(out, "input")] == TEXTS
    assert field(out, "answers") == field(d3("batch", "clean.jsonl", CLEAN.encode())[1], "answers")
    code, out, _ = d3("eval", name, None)
    found, clean = (json.loads(each)["questions"]["team"] for each in (out, d3("eval", "clean.jsonl", None)[1]))
    assert code == 0 and found | {"mistakes": None} == clean | {"mistakes": None}  # those name lines


@pytest.mark.parametrize(("name", "kind"), [("unicode.txt", "tsv"), ("packed.tsv.gz", "csv"), ("array.json", "jsonl")])
def test_stdin_is_read_alike(d3, name, kind):
    code, out, _ = d3("batch", "-", SAVED[name], f"{ASK} --input-format {kind}")
    assert (code, field(out, "input")) == (0, OBJECTS)


@pytest.mark.parametrize("command", ["batch", "eval"])
@pytest.mark.parametrize("separator", ",\t")
def test_rows_joined_by_stray_quotes_are_named(d3, command, separator):
    lines = ["id,text,team", '1,"Best ever,sales', "2,Late,returns", '3,It is 15",sales', "4,Fine,sales"]
    code, _, err = d3(command, "in.csv", "\n".join(lines).replace(",", separator).encode())
    expected = (0, "lines 2 to 4 as one row") if separator == "," else (1, "lines 2 to 4 look like separate rows")
    assert code == expected[0] and expected[1] in err


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
@pytest.mark.parametrize(
    ("name", "data"),
    [("in.csv", b"id,text\n1,Late\n2,Late, and lost\n"), ("in.jsonl", b'{"text": "Late"}\n{"text": "Late, and lost\n')],
)
def test_a_failed_row_keeps_its_text(d3, name, data, output):
    assert d3("batch", name, data, f"{ASK} -o {output}")[0] == 1
    assert "Late, and lost" in Path(output).read_text(encoding="utf-8")


@pytest.mark.parametrize("command", ["batch", "eval"])
def test_asking_for_a_repeated_name_is_ambiguous(d3, command):
    code, _, err = d3(command, "in.csv", b"text,team,text\na,sales,b\n")
    assert code == 1 and "'text (column 1)', 'text (column 3)'" in err


def test_repeated_columns_are_all_kept(d3):
    _, out, _ = d3("batch", "in.csv", b"Status,text,Status\nopen,Late,new\n")
    assert field(out, "input") == [{"Status (column 1)": "open", "text": "Late", "Status (column 3)": "new"}]


@pytest.mark.parametrize("options", [ASK, "--noul q=Is?"])
def test_commas_and_logs_stay_in_their_cell(d3, options):
    texts, log = ["Hello, it is late", "Thanks"], "Log:\n" + "a|b|c\n" * 210
    for data, expected in (("\n".join(["text", *texts]), texts), (f'id,text\n1,"{log}"\n2,Late', [log, "Late"])):
        code, out, err = d3("batch", "in.csv", data.encode(), options)
        assert (code, [values["text"] for values in field(out, "input")]) == (0, expected)
        assert "took line" not in err


def test_a_folder_gives_every_picture_and_names_the_rest(d3):
    Path("in").mkdir()
    for name in ("a.jpg", "b.jpe", "c.jpg_large", "d"):
        Image.new("RGB", (32, 32), "red").save(f"in/{name}", "JPEG")
    Path("in/scan.zip").write_bytes(b"PK\3\4")
    Path("in/clip.mp4").write_bytes(b"\0\0\0\x18ftypmp42" + bytes(20))
    code, out, err = d3("batch", "in", None, "--noul q=Is?")
    assert (code, [values["image"] for values in field(out, "input")]) == (0, ["a.jpg", "b.jpe", "c.jpg_large", "d"])
    assert err.count("left out 2") == 1 and "'clip.mp4', 'scan.zip'" in err
