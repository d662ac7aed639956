"""The first bytes of the picture formats that people bring."""

import re

PNG = re.compile(rb"\x89PNG")
JPEG = re.compile(rb"\xff\xd8\xff")
TIFF = re.compile(rb"II[*+]\0|MM\0[*+]")
HEIF = re.compile(rb"....ftyp(he[iv][cxms]|mif1|msf1)", re.DOTALL)
AVIF = re.compile(rb"....ftypavi[fs]", re.DOTALL)
# CR2, IIQ, CR3, CRW, RAF, ORF, RW2, MRW and X3F. Other raw formats start as any TIFF does.
CAMERA_RAW = re.compile(
    rb"II\*\0....(CR\x02|IIII)|....ftypcrx |II....HEAPCCDR|FUJIFILMCCD-RAW|(IIR[OS]|MMOR).?\0|IIU\0|\0MRM|FOVb",
    re.DOTALL,
)
# GIF, WebP, BMP, Photoshop, JPEG 2000 and JPEG XL
_OTHERS = re.compile(rb"GIF8[79]a|RIFF....WEBP|BM....\0{4}|8BPS\0|\xffO\xffQ|\0\0\0\x0c(jP  |JXL )|\xff\n", re.DOTALL)


def starts_a_pdf(start: bytes) -> bool:
    return b"%PDF-" in start and not starts_a_picture(start)  # readers allow other bytes before it


def starts_a_picture(start: bytes) -> bool:
    return any(signature.match(start) for signature in (PNG, JPEG, TIFF, HEIF, AVIF, CAMERA_RAW, _OTHERS))
