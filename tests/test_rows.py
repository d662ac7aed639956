import csv
import gzip
import io
import json
import random
import warnings

import pytest
from PIL import Image

from d3_decide.errors import RequestError
from d3_decide.rows import json_rows, open_rows, text
from d3_decide.store.local.lock import LOCK_PREFIX

CLEAN = 'id,text,team\n007,"Twice, again",billing\n1/2/24,NA,café\n'
VALUES = [{"id": "007", "text": "Twice, again", "team": "billing"}, {"id": "1/2/24", "text": "NA", "team": "café"}]
pytestmark = [
    pytest.mark.usefixtures("logged_as_warnings"),
    pytest.mark.filterwarnings("error::UserWarning", "ignore:.*as a title"),
]


@pytest.fixture
def read(tmp_path):
    def read(data, name="rows.csv", **options):
        (path := tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        with open_rows(path, **options) as rows:
            return list(rows)

    return read


@pytest.mark.parametrize("wanted", [(), ("TEXT ",)])
@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "id;text;team\n007;Twice, again;billing\n1/2/24;NA;café",
        "sep=;\nid;text;team\n007;Twice, again;billing\n1/2/24;NA;café",
        "id\ttext\tteam\n007\tTwice, again\tbilling\n1/2/24\tNA\tcafé",
        'id, text, team\n007, "Twice, again", billing\n1/2/24, NA, café',
        "Text\n\n" + CLEAN,
        "Tickets,,\nExported,today,\n,,\n" + CLEAN,
        CLEAN.replace("\n", ",,\n,,,,\n\n"),
        CLEAN.replace("id,text,", " id ,text ,"),
    ],
)
def test_saved_forms_give_the_clean_rows(read, saved, wanted):
    rows = read(saved, wanted_columns=wanted)
    assert [(row.number, row.values, row.error) for row in rows] == [(1, VALUES[0], None), (2, VALUES[1], None)]


def test_any_table_that_csv_writes_is_read_back(read):
    warnings.filterwarnings("ignore", ".*unclear where rows end")
    draw = random.Random(1)
    for _ in range(80):
        columns = ["text", "b", "c", "d"][: draw.randint(1, 4)]
        table = [
            ["x" + "".join(draw.choices('ab ,;\t|"\n\ré', k=draw.randint(0, 6))) for _ in columns]
            for _ in range(draw.randint(1, 8))
        ]
        separator = draw.choice(",;\t") if len(columns) > 1 else ","
        csv.writer(saved := io.StringIO(), delimiter=separator).writerows([columns, *table])
        for wanted in ([], ["text"]) if len(columns) > 1 else (["text"],):  # "text" above "a;b" may be a title
            rows = read(saved.getvalue(), wanted_columns=wanted)
            assert [row.values for row in rows] == [dict(zip(columns, cells, strict=True)) for cells in table]


@pytest.mark.parametrize("cells", [["a, b", "c, d", "e, f"], ["a,b", "c", "d,e", "f,g"]])
def test_one_column_with_bare_commas_keeps_its_header(read, cells):
    with pytest.warns(UserWarning, match="line 1 as the header of one column"):
        rows = read("\n".join(["text", *cells]))
    assert [(row.values, row.error) for row in rows] == [({"text": cell}, None) for cell in cells]


def test_one_named_column_is_read_as_typed(read):
    cells = ["Call, text, or write", "Dear Al,", '"Late", he said', "1,5; 2,5", 'a,"b']
    with pytest.warns(UserWarning, match="lines 7 to 8 as one row"):
        rows = read("\n".join(["text", *cells, '"two,\n""lines"""']), wanted_columns=["text"])
    assert [(row.values, row.error) for row in rows] == [({"text": cell}, None) for cell in [*cells, 'two,\n"lines"']]


@pytest.mark.parametrize("rows", ["1,a,x\n2,b,y\n", "late,billing,x\nlost,billing,y\n"])
def test_a_header_with_an_unnamed_last_column_is_no_title(read, rows):
    assert [row.values["column 3"] for row in read("a,b,\n" + rows)] == ["x", "y"]
    assert [row.values for row in read("Exported,today,\n" + CLEAN)] == VALUES


def test_long_cells_and_line_numbers(read):
    rows = read(f'a,b\n"x\r\ny",{"z" * 300_000}\n\n1,2\n')
    assert [(row.line, row.values["a"], len(row.values["b"])) for row in rows] == [(2, "x\r\ny", 300_000), (5, "1", 1)]


@pytest.mark.parametrize(
    ("line", "cause"), [("1,2,3,4", "4 cells"), ('1,"a, b', "double quote"), ("Total: 2", "one cell")]
)
def test_a_bad_row_has_its_error_and_the_rest_go_on(read, line, cause):
    first, bad, last = read(f'a,b,c\n1,2,3\n{line}\n4,"5\n5",6\n')
    assert cause in bad.error and "line 3" in bad.error
    assert ",".join(bad.values.values()).rstrip(",") == line
    assert (first.error, last.error, last.values["c"]) == (None, None, "6")


def test_a_code_page_must_be_named(read):
    with pytest.raises(RequestError, match=r"not UTF-8 text at line 3.*--encoding cp1252"):
        read(CLEAN.encode("cp1252"))
    assert [row.values for row in read(CLEAN.encode("cp1252"), encoding="cp1252")] == VALUES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_the_mark_names_the_encoding_also_under_gzip(read, encoding):
    data = ("\ufeff" + CLEAN).encode(encoding)
    for rows in (read(data), read(gzip.compress(data), name="ROWS.CSV.GZ"), read(data, encoding=encoding)):
        assert [row.values for row in rows] == VALUES


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ("", {}, "is empty"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], {"name": "rows.csv.gz"}, "cannot read.*ended before"),
        ('[{"a": 1},\n{"a": }]', {"name": "rows.json"}, "not valid JSON at line 2"),
        ('[{"a": 1},\n{"a": 2}', {"name": "rows.json"}, "not valid JSON at line 2"),
        ('[{"a": 1}]\n[{"a": 2}]', {"name": "rows.json"}, "goes on after its JSON array"),
        ('{\n "rows": []\n}', {"name": "rows.json"}, "holds one JSON object"),
        ("a\n1\0\n", {}, "line 2, which holds a NUL"),
        ("a", {"encoding": "klingon"}, "no encoding named"),
        ("a", {"name": "book.xls"}, "save its sheet as CSV"),
        ("a", {"name": "rows.dat"}, "--input-format"),
    ],
)
def test_refusals_name_the_cause(read, data, options, cause):
    with pytest.raises(RequestError, match=cause):
        read(data, **options)


def test_json_lines_from_stdin(monkeypatch):
    data = b'\xef\xbb\xbf{"Text": "007"}\r\n\n[1]\n{"a": 1, "a": 2}\n{oops\n{"Text": 2}'
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), encoding="ascii"))
    source = open_rows("-", input_format="jsonl")
    assert source.column(" text") == "Text"
    with pytest.raises(RequestError, match="no column 'body'; it has 'Text'"):
        source.column("body")
    rows = list(source)
    failed = {row.line: row.values["unreadable"] for row in rows if row.error}
    assert failed == {3: "[1]", 4: '{"a": 1, "a": 2}', 5: "{oops"}
    assert [row.values for row in rows if not row.error] == [{"Text": "007"}, {"Text": 2}]


def test_plain_lines(read):
    assert [row.values["text"] for row in read('a, "b\r\n\n c\n', name="notes.txt")] == ['a, "b', " c"]


def test_a_txt_with_tabs_is_a_table_under_a_title_too(read):
    (row,) = read("Tickets\t\n\ntext\tteam\nLate\tsales\n", name="a.txt", wanted_columns=["text"])
    assert row.values == {"text": "Late", "team": "sales"}
    assert len(read("Late\nCall, text, or write\nFine", name="a.txt", wanted_columns=["text"])) == 3


def test_a_txt_of_one_column_is_lines_whatever_its_first_line(read):
    lines = ["text", '"Best ever', "Late", 'It is 15"']
    assert [row.values["text"] for row in read("\n".join(lines), name="a.txt", wanted_columns=["text"])] == lines


@pytest.mark.parametrize("first", ["[INFO] started", '["a","b"]'])
def test_a_first_line_in_brackets_fails_alone(read, first):
    bad, good = read(first + '\n{"a": 1}\n', name="rows.jsonl")
    assert (bad.values, bad.error) == ({"unreadable": first}, "line 1 is not a JSON object")
    assert (good.values, good.error) == ({"a": 1}, None)
    assert read("[ ]", name="rows.json") == []


def test_an_unnamed_column_that_is_filled_late_asks_for_a_name(read):
    *_, late, wide = read("a,b,\n" + "1,x,\n" * 250 + "2,y,note\n3,y,z,note\n")
    assert "line 252 fills a column with no name" in late.error and late.values["b"] == "y,note"
    assert "has 4 cells, but the header has 3" in wide.error


def test_a_folder_gives_its_visible_images_in_order(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("b.JPG", "a.png", "._a.png", f"{LOCK_PREFIX}0", "notes.txt", "sub/c.webp"):
        (tmp_path / name).touch()
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg_large", "JPEG")
    with pytest.warns(UserWarning, match=r"left out 2 .*: 'notes.txt', '._a.png'"):
        rows = open_rows(tmp_path)
    assert [row.values["image"] for row in rows] == ["a.png", "b.JPG", "sub/c.webp", "a.jpg_large"]
    assert rows.base == tmp_path


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("id_form", ["{}", "T-{}"])
def test_stray_quotes_give_every_row_or_name_its_line(read, separator, id_form):
    draw = random.Random(2)
    texts = ['"Best ever', 'It is 15"', '"Best" said nobody', 'a "b" c', "Late", "Broken box", "7 days"]
    for _ in range(100):
        table = [[id_form.format(number), draw.choice(texts), draw.choice(["sales", ""])] for number in range(6)]
        with warnings.catch_warnings(record=True, action="always") as notices:
            rows = read("\n".join(map(separator.join, [["id", "text", "team"], *table])))
        for row, end in zip(rows, [*(row.line for row in rows[1:]), 8], strict=True):
            if end > row.line + 1:
                assert f"lines {row.line} to {end - 1} " in (row.error or str(notices[0].message))
                assert all(cells[1].strip('"') in row.values["text"] for cells in table[row.line - 2 : end - 2])
            else:
                assert (list(row.values.values()), row.error) == (table[row.line - 2], None)


@pytest.mark.parametrize("name", ["rows.csv", "rows.tsv"])
def test_quotes_that_join_lines_of_one_column_get_one_warning(read, name):
    with pytest.warns(UserWarning, match="took lines 2 to 4 as one row, lines 6 to 8 as one row.* and 5 more") as seen:
        rows = read("text\n" + '"Best ever\nLate\nIt is 15"\nFine\n' * 25, name=name)
    assert [(row.values["text"], row.error) for row in rows[:2]] == [
        ("Best ever\nLate\nIt is 15", None),
        ("Fine", None),
    ]
    assert len(seen) == 1


@pytest.mark.parametrize(
    "lines",
    [
        ['1\t"Best\tsales', "\tLate\treturns", '\t15"\tsales'],
        ['1\t"Best', "2\tLate\treturns", '3\t15"'],
        ['T1\t"Best\tsales', "T2", 'T3\t15"'],
        ['1\t"Trace', "\tat one", '\tat two"\tsales'],
    ],
)
def test_a_quoted_cell_with_tabs_and_line_breaks_fails_unless_the_header_is_quoted(read, lines):
    (row,) = read("\n".join(["id\ttext\tteam", *lines]), name="rows.tsv")
    assert "lines 2 to 4 look like separate rows" in row.error
    (row,) = read("\n".join(['"id"\t"text"\t"team"', *lines]), name="rows.tsv")
    assert row.error is None


@pytest.mark.parametrize(
    ("columns", "cell"),
    [
        (["text", "team"], "Total 1,200\nplease refund"),
        (["text", "team"], "你好,包裹没到\n请退款"),
        (["text", "team"], "Hi,\nit is late\nThanks,\nAl"),
        (["id", "text"], "I paid\n2,500 for it"),
        (["id", "text"], "Log:" + "\n12:00:00,123 ERROR disk full" * 9),
    ],
)
def test_a_valid_cell_that_could_be_rows_is_answered_with_a_warning(read, columns, cell):
    values = {name: cell if name == "text" else "1" for name in columns}
    csv.writer(saved := io.StringIO()).writerows([columns, values.values()])
    with pytest.warns(UserWarning, match=f"lines 2 to {len(cell.splitlines()) + 1} as one row"):
        assert [(row.values, row.error) for row in read(saved.getvalue())] == [(values, None)]


def test_an_unclosed_quote_spares_the_rows_below(read):
    with pytest.warns(UserWarning, match="lines 2 to 4 as separate rows"):
        rows = read('id,text\n1,"Best ever\n\n2,Late\n3,"Two\nlines"\n4,"Last')
    found = [(row.line, row.values["text"], row.error) for row in rows]
    assert found == [(2, '"Best ever', None), (4, "Late", None), (5, "Two\nlines", None), (7, '"Last', None)]


def test_a_broken_cell_of_several_lines_is_one_failed_row(read):
    bad, good = read('id,text\n1,"Hello\nhe said "hi""\n2,Late\n')
    assert "lines 2 to 3" in bad.error and bad.values["text"] == '"Hello\nhe said "hi""'
    assert (good.values["text"], good.error) == ("Late", None)


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("columns", [["id", "text"], ["text", "team"], ["id", "text", "team"]])
@pytest.mark.parametrize(
    "cell",
    [
        "Hi Bob\nthanks",
        "Hello, Bob\nthanks, Al",
        "Hello\nthanks, Al",
        "Hi,\nit is late\nand broken.\nRefund it.\nThanks,\nAl",
        "你好，包裹没到\n请退款，谢谢",
        "Log:\n" + "12:00|text|disk full\n" * 300,
    ],
    ids=range(6),
)
def test_real_cells_of_several_lines_pass_quietly(read, separator, columns, cell):
    values = [{name: {"id": "1", "text": each, "team": "sales"}[name] for name in columns} for each in (cell, "Late")]
    csv.writer(saved := io.StringIO(), delimiter=separator).writerows([columns, *map(dict.values, values)])
    for wanted in ([], ["text"]):
        rows = read(saved.getvalue(), wanted_columns=wanted)
        assert [(row.values, row.error) for row in rows] == [(each, None) for each in values]


def test_a_file_with_every_cell_quoted_is_read_back_exactly(read):
    draw = random.Random(3)
    parts = ["1", "text", ",", ",", ";", "\t", "|", '"', "\n", "\n", "\r", " ", "\0"]
    for _ in range(300):
        table = [["".join(draw.choices(parts, k=draw.randint(0, 12))), "m"] for _ in range(draw.randint(1, 4))]
        csv.writer(saved := io.StringIO(), quoting=csv.QUOTE_ALL).writerows([["text", "d3.model"], *table])
        rows = read(saved.getvalue().encode("utf-8-sig"), wanted_columns=draw.choice([[], ["text"]]))
        assert [(list(row.values.values()), row.error) for row in rows] == [(cells, None) for cells in table]


def test_repeated_names_get_their_places(tmp_path):
    (path := tmp_path / "rows.csv").write_bytes(b"a,b,a,A\n1,2,3,4\n")
    with open_rows(path) as rows:
        with pytest.raises(RequestError, match="more than one column like 'a'"):
            rows.column("a")
        assert rows.column("A (Column 3)") == "a (column 3)"
        assert [row.values for row in rows] == [{"a (column 1)": "1", "b": "2", "a (column 3)": "3", "A": "4"}]


@pytest.mark.parametrize(
    "saved", [CLEAN, CLEAN.replace(",", "\t").replace("\t ", ", "), CLEAN.replace(",", ", ").replace(",  ", ", ")]
)
def test_a_txt_is_a_table_when_its_first_line_has_a_named_column(read, saved):
    assert [row.values for row in read(saved, name="rows.txt", wanted_columns=["Text"])] == VALUES
    assert len(read(saved, name="rows.txt", wanted_columns=["Text"], input_format="lines")) == 3
    with warnings.catch_warnings(record=True, action="always") as notices:
        assert len(read(saved, name="rows.txt")) == 3
    assert ["--input-format tsv" in str(notice.message) for notice in notices] == [True] * ("\t" in saved)


@pytest.mark.parametrize("indent", [None, 1])
def test_any_array_is_read_back_wherever_the_reads_end(read, monkeypatch, indent):
    monkeypatch.setattr(json_rows, "_LEAST_READ", 1)
    draw = random.Random(4)
    for _ in range(60):
        monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", draw.randint(3, 40))
        texts = ("".join(draw.choices('a]},"\\\né ', k=draw.randint(0, 9))) for _ in range(draw.randint(0, 5)))
        items = [draw.choice([{"text": each, "n": [1.5, {}]}, 12345]) for each in texts]
        items.insert(0, {})
        rows = read("\n" + json.dumps(items, indent=indent) + "\n", name="rows.json")
        assert [int(row.values["unreadable"]) if row.error else row.values for row in rows] == items


def test_an_array_gives_lines_and_fails_only_its_bad_items(read):
    rows = read('[\n{"a": 1},\n\n{"a": 1,\n"a": 2}, {"a": 3}]', name="rows.json")
    assert [(row.line, bool(row.error)) for row in rows] == [(2, False), (4, True), (5, False)]
    assert "item 2 has the key 'a' more than once" in rows[1].error
