"""An image is named by text: a data URL, a file's absolute path or a web address.

The messages of these ValueErrors continue "the image ...".
"""

import base64
import io
import os
import time
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.runtime.settings import user_path

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_BYTES, MOST_PIXELS = 20 * 2**20, 50_000_000
FORMATS = (
    "PNG",
    "JPEG",
    "WEBP",
    "GIF",
    "BMP",
    "TIFF",
)  # Pillow hands some others to outside programs
WEB = ("http://", "https://")
FETCH_SECONDS = 10


def is_image(value: Any) -> bool:
    """One of Pillow's, which is not imported for this."""
    return hasattr(value, "getbands")


def image_source(value: Any, folder: Path | None = None) -> str:
    """Of a path, a URL, a file's bytes, a Pillow image or a cell of a `datasets` table.

    A path is relative to `folder`. Without one the file is read now, since it may change or go.
    """
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if is_image(value):
        upright(value).save(buffer := io.BytesIO(), "PNG", compress_level=1)
        value = buffer.getvalue()
    if isinstance(value, bytes):
        return _data_url(value)
    if not isinstance(value, str | os.PathLike) or not (name := os.fspath(value).strip()):
        raise ValueError(f"must be a path, a URL, bytes or a Pillow image, and is {value!r:.60}")
    if name.lower().startswith(("data:", *WEB)):
        return name
    return str((folder / user_path(name)).absolute()) if folder else inlined(str(user_path(name)))


def inlined(source: str, hosts: Collection[str] = ()) -> str:
    """As a data URL. Only `hosts` are asked for one."""
    return source if source.startswith("data:") else _data_url(_bytes(source, hosts))


def opened(source: str) -> "Image":
    """Decoded, as a viewer would show it on white."""
    image = _header(_bytes(source, ()))
    try:
        return upright(image)
    except Exception as error:  # each decoder fails in its own way
        raise ValueError(f"is damaged ({error})") from None


def upright(image: "Image") -> "Image":
    from PIL import Image, ImageOps

    _refuse_if_huge(image)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        image = image.convert("I").point(lambda level: level / 257)
    return Image.alpha_composite(
        Image.new("RGBA", image.size, "white"), image.convert("RGBA")
    ).convert("RGB")


def _bytes(source: str, hosts: Collection[str]) -> bytes:
    if source.lower().startswith(WEB):
        return _fetched(source, hosts)
    if source.lower().startswith("data:"):
        try:
            return base64.b64decode(source.partition(",")[2])
        except ValueError:
            raise ValueError("is a data URL that is not in base64") from None
    try:
        with Path(source).open("rb") as file:
            return file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{source:.200} cannot be read ({error.strerror})") from None


def _fetched(url: str, hosts: Collection[str]) -> bytes:
    """A redirect is not followed, since it could lead to any host."""
    import httpx

    try:
        if (host := httpx.URL(url).host) not in map(str.lower, hosts):
            raise ValueError(
                f"is at {host:.100}, which is not among image_hosts, so it is not fetched"
            )
        data, deadline = bytearray(), time.monotonic() + FETCH_SECONDS
        with httpx.stream(
            "GET", url, timeout=FETCH_SECONDS, headers={"accept-encoding": "identity"}
        ) as response:
            for chunk in response.raise_for_status().iter_raw():
                data += chunk
                if len(data) > MOST_BYTES:
                    break
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout(f"it takes over {FETCH_SECONDS} s")
        return bytes(data)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ValueError(f"cannot be fetched ({str(error).splitlines()[0]:.200})") from None


def _header(data: bytes) -> "Image":
    from PIL import Image

    if len(data) > MOST_BYTES:
        raise ValueError(f"is over the limit of {MOST_BYTES // 2**20} MB")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return _refuse_if_huge(Image.open(io.BytesIO(data), formats=FORMATS))
    except Image.DecompressionBombError:
        raise ValueError(f"is over the limit of {MOST_PIXELS:,} pixels") from None
    except OSError:
        raise ValueError(f"is damaged, or not one of {', '.join(FORMATS)}") from None


def _refuse_if_huge(image: "Image") -> "Image":
    if image.width * image.height > MOST_PIXELS:
        raise ValueError(
            f"is {image.width} by {image.height}, over the limit of {MOST_PIXELS:,} pixels"
        )
    return image


def _data_url(data: bytes) -> str:
    return (
        f"data:image/{str(_header(data).format).lower()};base64,{base64.b64encode(data).decode()}"
    )
