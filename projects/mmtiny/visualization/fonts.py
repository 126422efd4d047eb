"""Text rendering, with a fallback to any installed font that has the required glyphs."""

import os
import threading
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from mmtiny.utils.logging import logger

FONT_DIRECTORIES = (
    "/usr/share/fonts",
    "/usr/local/share/fonts",
    "~/.local/share/fonts",
    "~/.fonts",
    "/System/Library/Fonts",
    "/Library/Fonts",
    "~/Library/Fonts",
    f"{os.environ.get('WINDIR', 'C:/Windows')}/Fonts",
)
# Every font renders this code point as its missing-character glyph.
NONCHARACTER = "\U0010ffff"
_FREETYPE_LOCK = threading.Lock()


@lru_cache(maxsize=4096)
def render_text(text: str, size: int, color: tuple[int, ...]) -> Image.Image:
    """Render one line with a font `size` in pixels and a black stroke, on a transparent RGBA background."""
    with _FREETYPE_LOCK:
        font_path, display_text = _select_font(" ".join(text.split()))
        font = ImageFont.truetype(font_path, size) if font_path else ImageFont.load_default(size)
        sprite = Image.new("RGBA", (round(font.getlength(display_text)) + 3, round(1.3 * size) + 2))
        ImageDraw.Draw(sprite).text(
            (1, size), display_text, color, font, "ls", stroke_width=1, stroke_fill="black"
        )
    return sprite


@cache
def _select_font(text: str) -> tuple[Path | None, str]:
    """Return the font path and the text to render. None selects Pillow's default font, which covers only ASCII."""
    candidates = _find_dejavu_font() if text.isascii() else chain(_find_dejavu_font(), _find_system_fonts())
    font_path = next((path for path in candidates if _has_glyphs(path, text)), None)
    if font_path or text.isascii():
        return font_path, text
    # Escape sequences keep names distinguishable, unlike missing-character glyphs.
    logger.warning(
        f"no installed font can render {text}, so visualizations show escape sequences. Install one, such as Noto."
    )
    return None, text.encode("ascii", "backslashreplace").decode()


def _find_dejavu_font() -> Iterator[Path]:
    """Yield the font that Matplotlib bundles, if it is installed, without importing it."""
    spec = find_spec("matplotlib")
    if spec and spec.origin:
        yield Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"


def _find_system_fonts() -> Iterator[Path]:
    """Yield TrueType and OpenType files, regular styles first within each directory."""
    for directory in FONT_DIRECTORIES:
        paths = Path(directory).expanduser().rglob("*.[oOtT][tT][cCfF]")
        yield from sorted(paths, key=lambda path: ("regular" not in path.name.lower(), path))


def _has_glyphs(font_path: Path, text: str) -> bool:
    characters = {character for character in text if character.isprintable() and character != " "}
    try:
        font = ImageFont.truetype(font_path, 24, layout_engine=ImageFont.Layout.BASIC)
        missing_glyph = bytes(font.getmask(NONCHARACTER))
        return all(bytes(font.getmask(character)) != missing_glyph for character in characters)
    except OSError:  # A corrupt font, or a bitmap font of another size.
        return False


def paste_text_line(image: Image.Image, sprites: Sequence[Image.Image], left: int, top: int) -> None:
    """Paste `sprites` from `render_text` onto `image`, left to right."""
    for sprite in sprites:
        image.paste(sprite, (left, top), sprite)
        left += sprite.width + 1
