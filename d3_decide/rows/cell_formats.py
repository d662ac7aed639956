"""A workbook's cell as its sheet shows it."""

import re
from datetime import datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

# Quoted text, an escaped character, a currency sign, what shows nothing (padding, colours), or any other character.
_TOKEN = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|([_*].|\[[^\]]*\])|(.)')
_LITERAL = "\0"
_PLAIN = re.compile(r"([^0#?]*?)([0#?](?:[0#?,]*[0#?])?)(?:\.([0#?]*))?([^0#?,]*)")
_MASK = re.compile(r"[0#\0 ()-]+")  # as for postcodes and phone numbers


def shown(value: Any, number_format: str) -> str:
    """Dates are in ISO 8601, as a sheet spells them by the reader's own locale."""
    match value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case datetime():
            has_time = re.search("[hs]", "".join(token[4] for token in _TOKEN.findall(number_format)), re.IGNORECASE)
            return value.isoformat(" ", "seconds") if has_time else value.date().isoformat()
        case time():
            return value.isoformat("seconds")
        case timedelta():
            minutes, seconds = divmod(round(abs(value).total_seconds()), 60)
            return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        case int() | float():
            general = f"{value:.15g}"  # a sheet keeps 15 digits
            return _formatted(Decimal(general), number_format) or (str(value) if isinstance(value, int) else general)
    return str(value)


def _formatted(number: Decimal, number_format: str) -> str | None:
    """None for General, and for formats that are not followed, such as fractions and exponents."""
    tokens = _TOKEN.findall(number_format)
    if re.search(r"\[[<>=]", number_format) or abs(number) >= 10**15 or number_format.count("%") > 2:
        return None
    sections: list[tuple[str, list[str]]] = []
    pattern, literals = "", list[str]()
    for quoted, escaped, currency, hidden, code in [*tokens, ("", "", "", "", ";")]:
        if code == ";":
            sections.append((pattern, literals))
            pattern, literals = "", []
        elif not hidden:
            pattern += code or _LITERAL
            literals += [quoted + escaped + currency] * (not code)
    section = sections[1 if number < 0 and sections[1:] else 2 if number == 0 and sections[2:] else 0]
    if (text := _digits_in(section[0], abs(number) * 100 ** section[0].count("%"))) is None:
        return None
    # A negative number with a format of its own has no minus, unless only its colour would mark it.
    sign = "-" * (number < 0 and section == sections[0] and re.search("[1-9]", text) is not None)
    pieces = iter(section[1])
    return sign + re.sub(_LITERAL, lambda _: next(pieces), text).strip()


def _digits_in(pattern: str, number: Decimal) -> str | None:
    if "general" in pattern.lower():
        return re.sub("(?i)general", format(number, "f"), pattern) if _LITERAL in pattern else None
    if _LITERAL in pattern and not re.search("[0#@/]", pattern):  # words alone, or the dash for a sum of nothing
        return pattern.replace("?", "")
    if plain := _PLAIN.fullmatch(pattern):
        before, whole, places, after = plain.groups("")
        rounded = number.quantize(Decimal(10) ** -min(len(places), 30), ROUND_HALF_UP, Context(prec=100))
        units, _, fraction = format(rounded, ",f" if "," in whole else "f").partition(".")
        fraction = fraction.rstrip("0").ljust(places.count("0"), "0")
        return f"{before}{units.zfill(whole.count('0'))}{'.' * bool(fraction)}{fraction}{after}"
    digits, slots = list(str(round(number))), pattern.count("0") + pattern.count("#")
    if _MASK.fullmatch(pattern) and 0 < len(digits) <= slots:
        return re.sub("[0#]", lambda slot: digits.pop() if digits else slot[0].strip("#"), pattern[::-1])[::-1]
    return None
