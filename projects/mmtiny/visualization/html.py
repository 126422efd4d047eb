"""Self-contained HTML pages, with escaped text and images embedded as data URIs."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from mmtiny.utils.files import open_atomic


def write_html_page(path: Path, template: str, **values: Any) -> None:
    """Render the file `template` from templates/ with `values`, and write it to `path`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mmtiny.visualization"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    with open_atomic(path) as file:
        file.write(environment.get_template(template).render(values).encode())


def encode_image_uri(image: Image.Image) -> str:
    """Return `image` as a JPEG data URI."""
    buffer = io.BytesIO()
    image.save(buffer, "jpeg", quality=88, subsampling=0)
    return encode_data_uri("jpeg", buffer.getvalue())


def encode_data_uri(subtype: str, content: bytes) -> str:
    """Return a data URI with the media type image/`subtype`."""
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"
