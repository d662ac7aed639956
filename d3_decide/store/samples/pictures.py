"""Small drawn pictures for the built-in requests."""

import textwrap

import numpy as np
from PIL import Image, ImageDraw


def bars() -> Image.Image:
    image = Image.new("RGB", (320, 224), "white")
    draw = ImageDraw.Draw(image)
    for index, height in enumerate((90, 130, 105, 140, 120)):
        draw.rectangle((30 + 55 * index, 195 - height, 70 + 55 * index, 195), fill="steelblue")
        draw.text((35 + 55 * index, 200), f"Day {index + 1}", fill="black")
    return image


def landscape() -> Image.Image:
    image = Image.new("RGB", (256, 256))
    draw = ImageDraw.Draw(image)
    for row in range(256):
        draw.line((0, row, 255, row), fill=(min(255, 70 + row), 80 + row // 2, 200 - row // 2))
    draw.ellipse((100, 140, 170, 210), fill="gold")
    draw.polygon([(0, 256), (0, 170), (70, 150), (140, 195), (256, 165), (256, 256)], fill="darkolivegreen")
    return image


def page(text: str) -> Image.Image:
    image = Image.new("RGB", (320, 384), "ivory")
    ImageDraw.Draw(image).multiline_text((12, 10), textwrap.fill(text, 58), fill="black", spacing=5)
    return image


def screen() -> Image.Image:
    image = Image.new("RGB", (256, 320), "#15181e")
    draw = ImageDraw.Draw(image)
    for index, label in enumerate(("Inbox (12)", "Drafts", "Sync failed: try again", "Settings", "Sign out")):
        top = 16 + 60 * index
        draw.rounded_rectangle((14, top, 242, top + 46), 8, fill="firebrick" if index == 2 else "#2b313c")
        draw.text((28, top + 14), label, fill="white", font_size=16)
    return image


def shapes() -> Image.Image:
    image, numbers = Image.new("RGB", (352, 256), "lightgrey"), np.random.RandomState(0)
    draw = ImageDraw.Draw(image)
    for sides in range(24):
        x, y, *colour = numbers.randint(0, [352, 256, 256, 256, 256]).tolist()
        draw.regular_polygon((x, y, 14 + 2 * sides), 3 + sides % 9, x, fill=tuple(colour), outline="black")
    return image


def clouds() -> Image.Image:
    """Noise at every scale, which has a photograph's soft gradients and grain."""
    numbers, total = np.random.RandomState(0), np.zeros((320, 320, 3))
    for cells in (3, 6, 12, 24, 48, 96, 320):
        noise = numbers.randint(0, 128, (cells, cells, 1)) + numbers.randint(0, 128, (cells, cells, 3))
        layer = Image.fromarray(noise.astype(np.uint8)).resize((320, 320), Image.Resampling.BICUBIC)
        total += (np.asarray(layer) - 127.0) * 1.5 * cells**-0.4
    return Image.fromarray((total + 120).clip(0, 255).astype(np.uint8))
