"""A PDF's pages as pictures. Only files given by their path come here."""

import math
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from PIL import Image

from d3_decide.errors import RequestError, missing_extra
from d3_decide.limits import MAX_IMAGE_PIXELS
from d3_decide.media.sizes import Size, check_pixels
from d3_decide.media.sources import Source

_PIXELS_A_POINT = 200 / 72
_MOST_PIXELS = 16_000_000  # a poster is drawn coarser
_PDFIUM_LOCK = threading.Lock()  # PDFium is not safe across threads, even for different files


def page_count(source: Source) -> int:
    with _opened(source) as document:
        return len(document)


def page_size(source: Source, number: int) -> Size:
    with _opened(source) as document:
        width, height = document.get_page_size(number)
    return Size(*(math.ceil(side * _scale(width, height)) for side in (width, height)))


def draw_page(source: Source, number: int) -> Image.Image:
    with _opened(source) as document:
        from pypdfium2 import raw

        document.init_forms()  # or filled fields stay blank
        if document.formenv:
            raw.FPDF_RemoveFormFieldHighlight(document.formenv)
        page = document[number]
        for picture in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
            check_pixels(*Size(*picture.get_px_size()), MAX_IMAGE_PIXELS)
        with closing(page.render(scale=_scale(*page.get_size()))) as bitmap:
            image: Image.Image = bitmap.to_pil().convert("RGB")
        return image


def _scale(width: float, height: float) -> float:
    return min(_PIXELS_A_POINT, math.sqrt(_MOST_PIXELS / max(1, width * height)))


@contextmanager
def _opened(source: Source) -> Iterator[Any]:
    try:
        from pypdfium2 import PdfDocument, PdfiumError, raw
    except ModuleNotFoundError as error:
        raise RequestError(str(missing_extra("documents", "Reading a PDF"))) from error
    try:
        with _PDFIUM_LOCK, source.open() as file, closing(PdfDocument(file)) as document:
            if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
                raise RequestError("it is an XFA form, whose pages only Adobe's reader draws; print it to a new PDF")
            yield document
    except PdfiumError as error:
        with source.open() as file:  # for a PDF with no pages, the code is that of the last file to fail
            is_locked = error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY) and b"/Encrypt" in file.read()
        if is_locked:
            raise RequestError("the PDF is locked; save a copy without its password") from None
        raise RequestError("it is damaged or has no pages; save or download the PDF again") from None
