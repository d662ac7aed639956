"""Frames, workbooks and Parquet give what the same rows give as CSV."""

import csv
import json
import sys
import zipfile
from datetime import date, datetime, time, timedelta
from enum import IntEnum
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from docs_support import ROOT
from PIL import Image

from d3_decide import D3Error, RequestError, evaluate
from d3_decide.cli import main
from d3_decide.rows import open_rows
from d3_decide.rows.cell_formats import shown

QUESTIONS = {"team": {"type": "choice", "criteria": {"a": None, "b": None}}, "late": {"type": "noul"}}
ROWS = [
    {"id": 7, "text": "Late, again", "truth": "a"},
    {"id": 8, "text": None, "truth": "b"},
    {"id": 9, "text": '=SUM("x")\nline two', "truth": "b"},
    {"id": 10, "text": "注文", "truth": None},
]
KINDS = {
    "dicts": list,
    "pandas": lambda rows: pd.DataFrame(rows, index=[5, 5, 2, 9][: len(rows)]),
    "polars": pl.DataFrame,
}


@pytest.fixture
def d3(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("q.json").write_text(json.dumps(QUESTIONS), encoding="utf-8")

    def run(command):
        code = main([*command.split(), "--questions", "q.json", "--model-dir", str(tiny_folder)])
        return code, *capsys.readouterr()

    return run


def dicts(table):
    if isinstance(table, pd.DataFrame):
        return table.astype(object).where(table.notna(), None).to_dict("records")
    return table if isinstance(table, list) else table.to_dicts()


def read(path, **options):
    with open_rows(path, **options) as rows:
        return [row.error or row.values for row in rows]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


@pytest.mark.parametrize("kind", KINDS)
def test_label_adds_batchs_columns_to_the_same_kind_of_table(engine, d3, kind):
    pd.DataFrame(ROWS).to_csv("in.csv", index=False)
    assert d3("batch in.csv --state-column text --probabilities -o out.csv")[0] == 0
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        expected = list(csv.DictReader(file))
    table = KINDS[kind](ROWS)
    labelled = engine.label(table, QUESTIONS, state="Text", probabilities=True)
    assert type(labelled) is type(table) and dicts(table) == ROWS
    for given, row, line in zip(ROWS, dicts(labelled), expected, strict=True):
        assert list(row) == list(line)
        assert row == given | {name: row[name] for name in row if name.startswith("d3.")}
        assert all(str("" if row[name] is None else row[name]) == line[name] for name in line if name.startswith("d3."))
    if kind == "pandas":
        assert list(labelled.index) == [5, 5, 2, 9] and labelled["d3.late.noul"].dtype == float


@pytest.mark.parametrize("kind", KINDS)
def test_evaluate_gives_evals_measures_from_rows_or_from_saved_answers(engine, d3, kind):
    pd.DataFrame(ROWS).to_json("in.jsonl", orient="records", lines=True)
    expected = json.loads(d3("eval in.jsonl --state-column text --label team=truth --json")[1])
    table, questions = KINDS[kind](ROWS), {"team": QUESTIONS["team"]}
    fresh = evaluate(table, questions, labels={"team": "truth"}, engine=engine, state="text")
    saved = evaluate(engine.label(table, questions, state="text"), questions, labels={"team": "truth"}, state="text")
    assert fresh == expected | {"input": "the table"}
    assert saved["questions"]["team"]["accuracy"] == fresh["questions"]["team"]["accuracy"]
    with pytest.raises(RequestError, match="saw the labels"):
        evaluate(engine.label(table, questions), questions, labels={"team": "truth"})


def test_an_enums_member_is_a_label_by_its_name(engine):
    levels = IntEnum("Levels", "low medium high")
    questions = {"u": {"type": "score", "criteria": [level.name for level in levels]}}
    scores = evaluate([{"t": "a", "u": levels.low}], questions, labels={"u": "u"}, engine=engine)["questions"]["u"]
    assert scores["commonest_label"] == "low"


def test_a_frames_other_column_types(engine):
    frame = pd.DataFrame(
        {"f": np.float32([0.1]), "band": pd.cut([1], [0, 2]), "month": pd.PeriodIndex(["2026-01"], freq="M")}
    )
    expected = engine.system_one({"f": 0.1, "band": "(0, 2]", "month": "2026-01"}, QUESTIONS)["answers"]["late"]
    assert engine.label(frame, QUESTIONS)["d3.late.noul"][0] == expected["noul"]


def test_missing_cells_bad_rows_and_pictures_in_a_frame(engine):
    picture = np.zeros((64, 64, 3), np.uint8)
    frame = pd.DataFrame(
        {0: pd.array([1, None, None, 2], "Int64"), "at": pd.to_datetime(["2026-01-02", None, None, None])}
    )
    frame["photo"] = pd.Series([Image.fromarray(picture), None, picture, "absent.png"], dtype=object)
    labelled = engine.label(frame, QUESTIONS, images="photo")
    for row, state in ((0, {"0": 1, "at": "2026-01-02T00:00:00"}), (2, {"0": None, "at": None})):
        expected = engine.system_one(state, QUESTIONS, images=[picture])["answers"]["late"]["noul"]
        assert labelled["d3.late.noul"][row] == pytest.approx(expected, abs=1e-6)
    assert labelled["d3.late.answer"].isna().tolist() == [False, True, False, True]
    assert labelled["d3.error"].isna().tolist() == [True, True, True, False]
    assert len(engine.label(frame[:0], QUESTIONS).columns) > 3


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("in.csv", "a table is"),
        (["text"], "row 1"),
        (pl.LazyFrame(ROWS), "a table is"),
        ([{"body": "x"}], "no column 'text'"),
    ],
)
def test_what_is_no_table_is_refused(engine, table, message):
    with pytest.raises(RequestError, match=message):
        engine.label(table, QUESTIONS, state="text")


@pytest.mark.parametrize("data", ["sample", "banking77"])
def test_csv_xlsx_and_parquet_copies_give_the_same_output(d3, data):
    if data == "banking77" and not (source := ROOT.parent / "shared/banking77/test-even.csv").exists():
        pytest.skip("needs Banking77 beside the checkout")
    frame = pd.DataFrame(ROWS) if data == "sample" else pd.read_csv(source)[::10]
    frame.to_csv("in.csv", index=False)
    frame.to_parquet("in.parquet", index=False)
    frame.to_excel(
        "in.xlsx", index=False, engine_kwargs={"options": {"strings_to_formulas": False}}, engine="xlsxwriter"
    )
    for suffix in ("csv", "xlsx", "parquet"):
        assert d3(f"batch in.{suffix} --state-column text -o {suffix}.csv")[0] == 0
    assert Path("csv.csv").read_bytes() == Path("xlsx.csv").read_bytes() == Path("parquet.csv").read_bytes()


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (1.0, "General", "1"),
        (0.1 + 0.2, "General", "0.3"),
        (1234567890123, "General", "1234567890123"),
        (7, "00000", "00007"),
        (21345678, "00000-0000", "02134-5678"),
        (5551234567, r"\(###\)\ ###\-####", "(555) 123-4567"),
        (0.125, "0%", "13%"),
        (2.5, "0.00", "2.50"),
        (-1234.5, "#,##0.00", "-1,234.50"),
        (-3, "0;[Red]0", "-3"),
        (-1234.5, r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_)', "$(1,234.50)"),
        (9.9, r"#,##0.00\ [$€-407]", "9.90 €"),
        (0, r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_)', "$-"),
        (-5, '0.00" CR";0.00" DR"', "5.00 DR"),
        (1, '"Yes";"Yes";"No"', "Yes"),
        (50, 'General" kg"', "50 kg"),
        (-0.001, "0.00", "0.00"),
        (123456789012345, "0.000000000000%", "12345678901234500.000000000000%"),
        (1.5, "# ?/?", "1.5"),
        (1500000, '0.0,,"M"', "1500000"),
        (12345.678, "0.00E+00", "12345.678"),
        (True, "General", "TRUE"),
        (datetime(2026, 3, 4), "[$-en-US]m/d/yy", "2026-03-04"),
        (datetime(2026, 3, 4, 5, 6), "d.m.yy h:mm", "2026-03-04 05:06:00"),
        (time(9, 30), "h:mm", "09:30:00"),
        (timedelta(hours=26), "[h]:mm", "26:00:00"),
    ],
)
def test_a_cell_reads_as_the_sheet_shows_it(value, number_format, text):
    assert shown(value, number_format) == text


def test_a_workbook_as_people_save_it(tmp_path, capsys):
    with xlsxwriter.Workbook(tmp_path / "in.XLSX", {"date_1904": True}) as book:
        book.add_worksheet("Empty")
        sheet, lookup = book.add_worksheet("Data"), book.add_worksheet("Lists")
        lookup.write("A1", "x")
        lookup.hide()
        sheet.merge_range("A1:C1", "Tickets, March", book.add_format())
        sheet.write_row("A3", ["Day", " Text ", "Sum"])
        sheet.write_datetime("A4", date(2026, 3, 4), book.add_format({"num_format": 14}))
        sheet.write_rich_string("B4", "so ", book.add_format({"bold": True}), "late\r\n")
        sheet.write_formula("C4", "=1+1", value=2)
        sheet.write_row("A6", [1, "1920_x1080_v2"])
        sheet.write_formula("C7", "=1+1")
    first, second, third = read(tmp_path / "in.XLSX")
    assert (first, second) == (
        {"Day": "2026-03-04", "Text": "so late\r\n", "Sum": "2"},
        {"Day": "1", "Text": "1920_x1080_v2", "Sum": ""},
    )
    assert "C7 is a formula with no saved value" in third
    said = capsys.readouterr().err
    assert "line 3 as the header" in said and "'Lists'" in said


def test_several_sheets_need_a_name(d3):
    workbook("in.xlsx", March=[["text"], ["a"]], April=[["text"], ["b"], ["=A2"]])
    code, _, said = d3("batch in.xlsx")
    assert code == 1 and said.count("\n") == 1 and "'March', 'April'; name one with --sheet" in said
    assert read("in.xlsx", sheet="april")[0] == {"text": "b"} and "no saved value" in read("in.xlsx", sheet="april")[1]
    assert "no sheet 'May'" in d3("batch in.xlsx --sheet May")[2]
    assert "is for a workbook" in d3("batch q.json --sheet May")[2]


def test_a_wrong_stated_range_loses_no_cell(tmp_path):
    workbook(tmp_path / "a.xlsx", Data=[["text", "n"], ["a", 1], ["b", 2]])
    with zipfile.ZipFile(tmp_path / "a.xlsx") as old, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'ref="A1:B3"', b'ref="A1:A1"'))
    assert read(tmp_path / "b.xlsx") == [{"text": "a", "n": "1"}, {"text": "b", "n": "2"}]


def test_parquet_cells(tmp_path):
    pd.DataFrame({"month": pd.PeriodIndex(["2026-01"], freq="M")}).to_parquet(tmp_path / "months.parquet")
    with pytest.raises(RequestError, match="'month' holds pandas periods"):
        read(tmp_path / "months.parquet")
    columns = {"f": pl.Series([0.1, None], dtype=pl.Float32), "n": [2.0, float("nan")], "on": [date(2026, 1, 2), None]}
    pl.DataFrame(columns | {"tags": [["a"], []], "raw": [b"a", None]}).write_parquet(tmp_path / "in.parquet")
    assert read(tmp_path / "in.parquet") == [
        {"f": "0.1", "n": "2", "on": "2026-01-02", "tags": ["a"], "raw": "data:application/octet-stream;base64,YQ=="},
        {"f": "", "n": "", "on": "", "tags": [], "raw": ""},
    ]


@pytest.mark.parametrize(
    ("suffix", "package", "limit"),
    [("xlsx", "openpyxl", "workbook.MAX_UNPACKED_BYTES"), ("parquet", "pyarrow.parquet", "parquet.MAX_GROUP_BYTES")],
)
def test_damage_size_and_a_missing_extra_are_named(tmp_path, monkeypatch, suffix, package, limit):
    path, cut = tmp_path / f"in.{suffix}", tmp_path / f"cut.{suffix}"
    (pd.DataFrame(ROWS).to_excel if suffix == "xlsx" else pd.DataFrame(ROWS).to_parquet)(path)
    cut.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(RequestError, match=r"cannot read .*save it"):
        read(cut)
    monkeypatch.setattr(f"d3_decide.rows.{limit}", 10)
    with pytest.raises(RequestError, match="unpacks to over"):
        read(path)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(D3Error, match="'tables' extra"):
        read(path)
