"""PDFs and text files."""

import base64
import io
import json
import sys
from pathlib import Path

import numpy as np
import pypdfium2
import pytest
from PIL import Image
from reportlab.pdfgen.canvas import Canvas

from d3_decide import RequestError
from d3_decide.cli import main
from d3_decide.media import open_images

QUESTIONS = {"q": {"type": "noul", "instructions": "Signed?"}}


def pdf(path, pages=1, filled=None, size=(72, 108), **options):
    canvas = Canvas(str(path), size, **options)
    for page in range(pages):
        canvas.drawString(5, 50, f"Page {page}")
        if filled is not None:
            canvas.acroForm.textfield(filled, name="name", x=5, y=5, width=60, height=20)
        canvas.showPage()
    canvas.save()
    return path


def pictures(source):
    return [medium.decode()[0] for medium in open_images([source], max_pixels=None, vendor_quirks=False)]


@pytest.fixture
def d3(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command):
        code = main([*command.split(), "--noul", "q=Signed?", "--model-dir", str(tiny_folder)])
        return code, *capsys.readouterr()

    return run


def test_a_pdf_is_its_pages_as_pictures(engine, tmp_path):
    path = pdf(tmp_path / "scan", pages=2)
    with pypdfium2.PdfDocument(path) as document:
        pages = [page.render(scale=200 / 72).to_pil().convert("RGB") for page in document]
    assert engine.system_one(None, QUESTIONS, images=[path]) == engine.system_one(None, QUESTIONS, images=pages)


def test_filled_fields_show(tmp_path):
    blank, filled = (pictures(pdf(tmp_path / f"{n}.pdf", filled=text))[0] for n, text in enumerate(("", "Signed")))
    assert not np.array_equal(blank.patches, filled.patches)


def test_a_huge_page_is_drawn_within_the_limits(tmp_path):
    assert pictures(pdf(tmp_path / "poster.pdf", size=(14_000, 14_000)))[0].grid == (80, 80)


def test_bytes_and_data_urls_never_reach_the_pdf_library(tmp_path, monkeypatch):
    content = pdf(tmp_path / "a.pdf").read_bytes()
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    for source in (content, f"data:application/pdf;base64,{base64.b64encode(content).decode()}"):
        with pytest.raises(RequestError, match="only from its path"):
            pictures(source)
    with pytest.raises(RequestError, match="'documents' extra"):
        pictures(tmp_path / "a.pdf")


def test_a_locked_damaged_or_long_pdf_gets_one_line(d3):
    pdf("locked.pdf", encrypt="secret"), pdf("long.pdf", pages=65)
    Path("cut.pdf").write_bytes(Path(pdf("whole.pdf")).read_bytes()[:300])
    for name, way_on in (
        ("locked", "without its password"),
        ("cut", "download the PDF again"),
        ("long", "limit is 64"),
    ):
        code, _, said = d3(f"ask --image {name}.pdf")
        assert (code, said.count("\n")) == (1, 1) and way_on in said


def test_an_xfa_form_and_a_huge_picture_inside_are_refused(tmp_path, monkeypatch):
    Image.new("RGB", (40, 40)).save(tmp_path / "scan.pdf")
    monkeypatch.setattr("d3_decide.media.pdf_files.MAX_IMAGE_PIXELS", 1599)
    with pytest.raises(RequestError, match="1,599"):
        pictures(tmp_path / "scan.pdf")
    catalog = b"/Type /Catalog /NeedsRendering true /AcroForm << /Fields [] /XFA [] >>"
    (tmp_path / "xfa.pdf").write_bytes(pdf(tmp_path / "a.pdf").read_bytes().replace(b"/Type /Catalog", catalog))
    with pytest.raises(RequestError, match="XFA form"):
        pictures(tmp_path / "xfa.pdf")


def test_a_folders_pdfs_are_rows_only_with_the_extra(d3, monkeypatch):
    Path("scans").mkdir()
    pdf("scans/a.PDF")
    assert json.loads(d3("batch scans")[1])["answers"] == json.loads(d3("ask --image scans/a.PDF --json")[1])["answers"]
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    assert "without the 'documents' extra" in d3("batch scans")[2]


def test_a_state_file_is_its_text(engine, d3, monkeypatch):
    expected = engine.system_one("Café\nsigned", QUESTIONS)
    Path("a.txt").write_bytes("Café\r\nsigned".encode("utf-16"))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Café\nsigned".encode()), "utf-8"))
    for source in ("a.txt", "-"):
        assert json.loads(d3(f"ask --state-file {source} --json")[1])["answers"] == expected["answers"]
    for clash in ("--state-file a.txt --state x", "- --state-file -"):
        with pytest.raises(SystemExit, match="2"):
            d3(f"ask {clash}")
    assert "cannot read absent.txt" in d3("ask --state-file absent.txt")[2]


def test_each_text_file_of_a_folder_is_a_state(engine, d3):
    Path("in/old").mkdir(parents=True)
    files = {"a.md": b"Signed", "bad.txt": b"caf\xe9", "c.png": b"\x89PNG\0\0", "old/b": b"Not\r\nyet", "z.txt": b""}
    for name, content in files.items():
        Path("in", name).write_bytes(content)
    for again in ("", "--update"):
        code, _, said = d3(f"batch in --input-format text -o in/out.jsonl {again}")
        rows = list(map(json.loads, Path("in/out.jsonl").read_bytes().splitlines()))
        assert code == 1 and "'c.png'" in said
        assert [row["input"]["file"] for row in rows] == ["a.md", "bad.txt", "old/b", "z.txt"]
    assert "not UTF-8" in rows[1]["error"] and not rows[3]["answers"]
    expected = engine.system_one("Not\nyet", QUESTIONS)["answers"]["q"]["noul"]
    assert rows[2]["answers"]["q"]["noul"] == pytest.approx(expected, abs=1e-6)
