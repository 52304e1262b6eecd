"""Reads and checks images. A message names one by its source, which is text.

A source is a data URL, a file's absolute path or a web address. The message of each ValueError
that is raised here continues the words "the image ...".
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

# Pillow and httpx are slow to import, and a run on text needs neither here.
if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 20 * 2**20
MAX_PIXELS = 50_000_000
# Pillow hands some other formats to outside programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
WEB_PREFIXES = ("http://", "https://")
FETCH_SECONDS = 10


def is_image(value: Any) -> bool:
    """Say whether a value is a Pillow image, without importing Pillow."""
    return hasattr(value, "getbands")


def image_source(value: Any, folder: Path | None = None) -> str:
    """Return the source for a path, a URL, bytes, a Pillow image or a cell of a `datasets` table.

    A path is relative to `folder`. Without a folder, the file is read now, since it may change.
    """
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if is_image(value):
        png = io.BytesIO()
        _upright_rgb(value).save(png, "PNG", compress_level=1)
        return _data_url(png.getvalue())
    if isinstance(value, bytes):
        return _data_url(value)

    name = ""
    if isinstance(value, str | os.PathLike):
        name = os.fspath(value).strip()
    if not name:
        raise ValueError(f"must be a path, a URL, bytes or a Pillow image, and is {value!r:.60}")
    if name.lower().startswith(("data:", *WEB_PREFIXES)):
        return name
    if folder is None:
        return as_data_url(str(user_path(name)))
    return str((folder / user_path(name)).absolute())


def as_data_url(source: str, hosts: Collection[str] = ()) -> str:
    """Return an image as a data URL. A web address is fetched only from one of `hosts`."""
    if source.startswith("data:"):
        return source
    return _data_url(_read_bytes(source, hosts))


def open_image(source: str) -> "Image":
    """Decode an image into RGB, as a viewer would show it on white."""
    image = _read_header(_read_bytes(source, hosts=()))
    try:
        return _upright_rgb(image)
    except Exception as error:
        # Each decoder fails with different exceptions.
        raise ValueError(f"is damaged ({error})") from None


def _upright_rgb(image: "Image") -> "Image":
    """Turn an image as its EXIF data says, and put it on white with 8 bits a channel."""
    from PIL import Image, ImageOps

    _check_size(image)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        # `convert` alone would clip the levels, where 65535 has to become 255.
        image = image.convert("I").point(lambda level: level / 257)
    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


def _read_bytes(source: str, hosts: Collection[str]) -> bytes:
    """Return an image's file. Of one that is too large, only enough is read to show that."""
    if source.lower().startswith(WEB_PREFIXES):
        return _fetch(source, hosts)
    if source.lower().startswith("data:"):
        _, _, encoded = source.partition(",")
        try:
            return base64.b64decode(encoded)
        except ValueError:
            raise ValueError("is a data URL that is not in base64") from None
    try:
        with Path(source).open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{source:.200} cannot be read ({error.strerror})") from None


def _fetch(url: str, hosts: Collection[str]) -> bytes:
    import httpx

    try:
        host = httpx.URL(url).host
        if host not in map(str.lower, hosts):
            raise ValueError(
                f"is at {host:.100}, which is not among image_hosts, so it is not fetched"
            )
        return _download(url)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        first_line = str(error).splitlines()[0]
        raise ValueError(f"cannot be fetched ({first_line:.200})") from None


def _download(url: str) -> bytes:
    import httpx

    deadline = time.monotonic() + FETCH_SECONDS
    content = bytearray()
    headers = {"accept-encoding": "identity"}
    # A redirect could lead to any host.
    with httpx.stream(
        "GET", url, timeout=FETCH_SECONDS, headers=headers, follow_redirects=False
    ) as response:
        response.raise_for_status()
        for chunk in response.iter_raw():
            content += chunk
            if len(content) > MAX_BYTES:
                break
            if time.monotonic() > deadline:
                raise httpx.ReadTimeout(f"it takes over {FETCH_SECONDS} s")
    return bytes(content)


def _read_header(content: bytes) -> "Image":
    """Open an image and check its size. Its pixels are not decoded yet."""
    from PIL import Image

    if len(content) > MAX_BYTES:
        raise ValueError(f"is over the limit of {MAX_BYTES // 2**20} MB")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(content), formats=FORMATS)
    except Image.DecompressionBombError:
        raise ValueError(f"is over the limit of {MAX_PIXELS:,} pixels") from None
    except OSError:
        raise ValueError(f"is damaged, or not one of {', '.join(FORMATS)}") from None
    _check_size(image)
    return image


def _check_size(image: "Image") -> None:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(
            f"is {image.width} by {image.height}, over the limit of {MAX_PIXELS:,} pixels"
        )


def _data_url(content: bytes) -> str:
    image_format = str(_read_header(content).format).lower()
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
