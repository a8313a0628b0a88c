"""Helpers for self-contained HTML pages: single files that embed their style, plots and images, and have no script."""

import base64
import io
import math
import re

import numpy as np
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from wsinorm._utils.messages import to_cli_text
from wsinorm.version import __version__

#: A leading lowercase word, other than the program's name. Paths and file names do not match.
_FIRST_WORD = re.compile(r"^(?!wsinorm)[a-z]+(?=,? )")


def render_template(package: str, template: str, **variables: object) -> str:
    """Render `template` from the templates directory of `package`. All values except Markup are escaped."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader("wsinorm._utils")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: to_cli_text(value) if isinstance(value, str) else value,
    )
    environment.filters |= {"figure": format_number, "prose": format_sentence}
    return environment.get_template(template).render(version=__version__, **variables)


def format_number(value: float | None, digits: int = 3) -> str:
    """Format `value` with `digits` significant digits, without rounding its integer part. None and NaN become "-"."""
    if value is None or math.isnan(value):
        return "-"
    if value == 0:
        return "0"
    if abs(value) >= 10 ** (digits - 1):
        return f"{value:,.0f}"
    return f"{value:#.{digits}g}"


def format_sentence(message: str) -> Markup:
    """Capitalize and escape `message`, and convert text in backticks to <code> elements."""
    sentence = _FIRST_WORD.sub(lambda match: match[0].capitalize(), to_cli_text(message))
    fragments: list[str] = []
    for index, text in enumerate(sentence.split("`")):
        is_code = index % 2 == 1
        fragments.append(Markup("<code>{}</code>").format(text) if is_code else text)
    return Markup().join(fragments)


def encode_data_url(rgb: NDArray[np.uint8], lossless: bool = False) -> str:
    """Encode `rgb` (height, width, 3) as a PNG or JPEG data URL.

    The JPEG has no chroma subsampling, because the pages exist to compare colors.
    """
    image_format = "png" if lossless else "jpeg"
    buffer = io.BytesIO()
    Image.fromarray(rgb).save(buffer, image_format, quality=88, subsampling=0)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def create_element(name: str, *children: str, **attributes: object) -> Markup:
    """Return an element with escaped children and attributes.

    `class_` becomes class, `text_anchor` becomes text-anchor, and floats are rounded to one decimal.
    """
    formatted_attributes = []
    for keyword, value in attributes.items():
        attribute_name = keyword.rstrip("_").replace("_", "-")
        attribute_value = f"{value:.1f}" if isinstance(value, float) else value
        formatted_attributes.append(Markup(' {}="{}"').format(attribute_name, attribute_value))
    return Markup("<{0}{1}>{2}</{0}>").format(name, Markup().join(formatted_attributes), Markup().join(children))


def format_css_color(rgb: ArrayLike) -> str:
    """Format `rgb` (3,), from 0 to 255, as #rrggbb."""
    return "#" + np.rint(rgb).astype(np.uint8).tobytes().hex()
