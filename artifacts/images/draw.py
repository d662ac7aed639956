"""Draws the sample images into this folder: python artifacts/images/draw.py"""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

INK, GRID = "#222222", "#dddddd"
SALES = {"Q1": 40, "Q2": 60, "Q3": 90, "Q4": 70}
PURCHASES = {"Coffee": 3.50, "Sandwich": 6.25, "Apple": 0.75}


def write(draw: ImageDraw.ImageDraw, x: float, y: float, text: str, size: int = 20, anchor: str = "mm") -> None:
    draw.text((x, y), text, INK, ImageFont.load_default(size), anchor)


def bar_chart() -> Image.Image:
    image = Image.new("RGB", (640, 480), "white")
    draw = ImageDraw.Draw(image)
    baseline, scale = 420, 3.3
    write(draw, 320, 40, "Units sold per quarter", 28)
    for units in range(0, 101, 20):
        y = baseline - units * scale
        draw.line((80, y, 600, y), GRID if units else INK, 2)
        write(draw, 68, y, str(units), anchor="rm")
    for index, (quarter, units) in enumerate(SALES.items()):
        x, top = 145 + 130 * index, baseline - units * scale
        draw.rectangle((x - 42, top, x + 42, baseline - 1), "#2f6fbd")
        write(draw, x, top - 16, str(units))
        write(draw, x, baseline + 24, quarter, 22)
    return image


def receipt() -> Image.Image:
    image = Image.new("RGB", (320, 384), "white")
    draw = ImageDraw.Draw(image)
    write(draw, 160, 44, "RECEIPT", 30)
    rows = [(110 + 38 * index, item, price) for index, (item, price) in enumerate(PURCHASES.items())]
    for y, item, price in [*rows, (254, "TOTAL", sum(PURCHASES.values()))]:
        write(draw, 30, y, item, 22, "lm")
        write(draw, 290, y, f"${price:.2f}", 22, "rm")
    for y in (78, 220):
        draw.line((30, y, 290, y), INK, 2)
    write(draw, 160, 330, "Paid by card")
    return image


def shapes() -> Image.Image:
    image = Image.new("RGB", (448, 192), "white")
    draw = ImageDraw.Draw(image)
    draw.ellipse((28, 40, 140, 152), "#d62828")
    draw.rectangle((168, 40, 280, 152), "#2a9d3f")
    draw.polygon([(308, 152), (364, 40), (420, 152)], "#1d4ed8")
    return image


if __name__ == "__main__":
    for sample in (bar_chart, receipt, shapes):
        sample().save(Path(__file__).with_name(f"{sample.__name__}.png"), optimize=True)
