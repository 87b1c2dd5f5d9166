"""Draws a game beside its Q-values, and writes such images as MP4 or GIF."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

HEIGHT = 420
PANEL_WIDTH = 280
MARGIN = 14
HEADER = 66
MAX_BARS = 18
BACKGROUND, TEXT, FAINT, BAR, CHOSEN = "#14161c", "#e8eaf0", "#9096a6", "#4a6fa5", "#f2b134"

_font = functools.cache(ImageFont.load_default)


def draw(
    screen: np.ndarray, heading: str, status: str, q_values: Mapping[str, float], chosen: str
) -> Image.Image:
    """A bar runs from the worst action to the best, since Q-values have most in common."""
    width = 2 * round(screen.shape[1] * HEIGHT / screen.shape[0] / 2)  # H.264 needs even sides
    image = Image.new("RGB", (width + PANEL_WIDTH, HEIGHT), BACKGROUND)
    image.paste(Image.fromarray(screen).resize((width, HEIGHT), Image.Resampling.NEAREST))
    pen = ImageDraw.Draw(image)
    left = width + MARGIN
    right = width + PANEL_WIDTH - MARGIN
    pen.text((left, MARGIN), heading, TEXT, _font(16))
    pen.text((left, MARGIN + 24), status, FAINT, _font(13))

    best = sorted(q_values, key=lambda name: (name != chosen, -q_values[name]))[:MAX_BARS]
    low = min(q_values.values())
    high = max(q_values.values())
    span = max(high - low, 0.05 * abs(high), 1e-9)  # keeps a near tie from looking decisive
    spacing = min(30, (HEIGHT - HEADER - MARGIN) // len(best))
    for row, name in enumerate(name for name in q_values if name in best):
        middle = HEADER + row * spacing + spacing // 2
        start = left + 112
        ink, paint = (CHOSEN, CHOSEN) if name == chosen else (TEXT, BAR)
        length = 2 + 88 * max(0, 1 - (high - q_values[name]) / span)
        pen.text((left, middle), name, ink, _font(12), anchor="lm")
        pen.rectangle((start, middle - 6, start + length, middle + 6), paint)
        pen.text((right, middle), f"{q_values[name]:.2f}", ink, _font(12), anchor="rm")
    return image


def write_gif(path: Path, images: Iterator[Image.Image], rate: Fraction) -> None:
    milliseconds = max(20, round(100 / rate) * 10)  # the format counts hundredths of a second
    reduced = (image.quantize(method=Image.Quantize.FASTOCTREE) for image in images)
    next(reduced).save(
        path, "GIF", save_all=True, append_images=reduced, duration=milliseconds, loop=0
    )


def write_mp4(path: Path, images: Iterator[Image.Image], rate: Fraction) -> None:
    first = next(images)
    with av.open(str(path), "w", "mp4") as container:
        stream = container.add_stream("h264", rate, {"preset": "veryfast"})
        stream.width, stream.height, stream.pix_fmt = *first.size, "yuv420p"
        for image in itertools.chain([first], images):
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
