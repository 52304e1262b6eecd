"""The HTML page. When served it fetches its parts, and as a report it holds them."""

import base64
import hashlib
import html
import json
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

STATIC = Path(__file__).with_name("static")
ASSET_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
# These scripts are loaded by their addresses. The others are modules that are imported by name.
ENTRY_SCRIPTS = ("plotly.min.js", "app.js")


def assets() -> dict[str, Path]:
    """Return the files that the page needs, by name. Their folders only sort them."""
    plotly = Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))
    paths = [*sorted(STATIC.rglob("*")), plotly]
    return {path.name: path for path in paths if path.suffix in ASSET_TYPES}


def page(
    title: str, *, url_of: Callable[[Path], str], allowed_source: str, snapshot: Any = None
) -> str:
    """Return the page, which lets the browser load from `allowed_source` and nowhere else.

    `url_of` gives an asset's address. A report has the server's answers in its `snapshot`.
    """
    urls = {name: url_of(path) for name, path in assets().items()}
    modules = {}
    for name, url in urls.items():
        if name.endswith(".js") and name not in ENTRY_SCRIPTS:
            modules[name.removesuffix(".js")] = url
    stylesheets = "\n".join(
        f'<link rel="stylesheet" href="{url}">'
        for name, url in urls.items()
        if name.endswith(".css")
    )
    import_map = _json_for_script({"imports": modules})
    policy = _content_security_policy(allowed_source, inline_script=import_map)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="plotly" content="{urls["plotly.min.js"]}">
<title>{html.escape(title)}</title>
<link rel="icon" href="{urls["icon.svg"]}">
{stylesheets}
<script type="importmap">{import_map}</script>
<script type="application/json" id="snapshot">{_json_for_script(snapshot)}</script>
<script type="module" src="{urls["app.js"]}"></script>
<body><noscript>This page needs JavaScript.</noscript></body>
</html>
"""


def _content_security_policy(source: str, inline_script: str) -> str:
    digest = base64.b64encode(hashlib.sha256(inline_script.encode()).digest()).decode()
    directives = [
        f"default-src {source}",
        f"script-src {source} 'sha256-{digest}'",
        f"style-src {source} 'unsafe-inline'",
        f"img-src {source} data: blob:",
        "base-uri 'none'",
        "form-action 'none'",
        "object-src 'none'",
    ]
    return "; ".join(directives)


def _json_for_script(value: Any) -> str:
    """Return JSON that cannot end the script element that holds it."""
    return json.dumps(value).replace("<", "\\u003c")
