"""A grid of captioned images."""

import math
from collections.abc import Sequence

from PIL import Image

from mmtiny.visualization.drawing import GRAY
from mmtiny.visualization.fonts import paste_text_line, render_text

WHITE = (255, 255, 255)
DEFAULT_COLUMNS = 3
# In pixels.
CELL_SIZE = 512
CELL_PADDING = 3
LINE_HEIGHT = 22
HEADER_HEIGHT = 2 * LINE_HEIGHT
FONT_SIZE = 15
SUBTITLE_FONT_SIZE = 13


def render_contact_sheet(
    title: Sequence[str],
    subtitle: str,
    cells: Sequence[tuple[Image.Image, Sequence[str]]],
    max_columns: int = DEFAULT_COLUMNS,
) -> Image.Image:
    """Arrange `cells`, which are (image, caption) pairs with equal image sizes, in row-major order.

    `title` and each caption are sequences of text segments, as each segment may need a different font.
    """
    image_width, image_height = cells[0][0].size
    cell_width = max(image_width, CELL_SIZE) + 2 * CELL_PADDING
    cell_height = image_height + LINE_HEIGHT + 2 * CELL_PADDING
    column_count = min(len(cells), max_columns)
    row_count = math.ceil(len(cells) / column_count)

    sheet = Image.new("RGB", (column_count * cell_width, row_count * cell_height + HEADER_HEIGHT))
    paste_text_line(sheet, _render_segments(title), CELL_PADDING, 0)
    paste_text_line(sheet, [render_text(subtitle, SUBTITLE_FONT_SIZE, GRAY)], CELL_PADDING, LINE_HEIGHT)
    for index, (image, caption) in enumerate(cells):
        row, column = divmod(index, column_count)
        left = column * cell_width + CELL_PADDING
        top = row * cell_height + HEADER_HEIGHT
        sheet.paste(image, (left, top))
        paste_text_line(sheet, _render_segments(caption), left, top + image.height + 2)
    return sheet


def _render_segments(segments: Sequence[str]) -> list[Image.Image]:
    return [render_text(segment, FONT_SIZE, WHITE) for segment in segments]
