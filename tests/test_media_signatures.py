"""Telling a picture by its content."""

import pytest
from test_media_images import flat, saved

from d3_decide.media.image_files import is_picture

WHOLE = {
    kind: saved(flat("RGB", "red"), kind)
    for kind in ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "JPEG2000", "PPM", "TGA", "ICO")
}
PICTURES = (
    WHOLE
    | {f"damaged {kind}": WHOLE[kind][:14] for kind in ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP")}
    | {"HEIC": b"\0\0\0\x18ftypheic", "CR3": b"\0\0\0\x18ftypcrx ", "RAF": b"FUJIFILMCCD-RAW 0201"}
)
OTHERS = {
    "PDF": b"%PDF-1.7\n",
    "MP4": b"\0\0\0\x18ftypisom\0\0\0\0isomiso2",
    "MPEG": b"\0\0\1\xb3\x06\0\x40\x13" + bytes(20),
    "AVI": b"RIFF\0\1\0\0AVI LIST",
    "empty": b"",
    "text like BMP": b"BMW sales rose in the third quarter\n",
    "text like PBM": b"P1 is down\n",
    "text like ORF": b"MMORPG players\n",
    "UTF-16": "id,text\n".encode("utf-16"),
}


@pytest.mark.parametrize("name", PICTURES | OTHERS)
def test_a_picture_is_told_by_its_content(name, tmp_path):
    path = tmp_path / ("file.txt" if name in PICTURES else "file.jpg")
    path.write_bytes((PICTURES | OTHERS)[name])
    assert is_picture(path) is (name in PICTURES)
    assert not is_picture(tmp_path)
