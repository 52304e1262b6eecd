"""The page itself. Served, it fetches its parts; as a report, it holds them."""

import base64
import hashlib
import html
import json
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

STATIC = Path(__file__).with_name("static")
TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


def assets() -> dict[str, Path]:
    charts = Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))
    return {path.name: path for path in [*sorted(STATIC.iterdir()), charts] if path.suffix in TYPES}


def _inert(value: Any) -> str:
    """JSON that cannot end the script element that holds it."""
    return json.dumps(value).replace("<", "\\u003c")


def page(title: str, address: Callable[[Path], str], source: str, snapshot: Any = None) -> str:
    """Its policy lets the browser load nothing but from `source`."""
    addresses = {name: address(path) for name, path in assets().items()}
    modules = [
        name
        for name in addresses
        if name.endswith(".js") and name not in ("plotly.min.js", "app.js")
    ]
    imports = _inert({"imports": {name.removesuffix(".js"): addresses[name] for name in modules}})
    digest = base64.b64encode(hashlib.sha256(imports.encode()).digest()).decode()
    policy = (
        f"default-src {source}; script-src {source} 'sha256-{digest}'; style-src {source} 'unsafe-inline'; "
        f"img-src {source} data: blob:; base-uri 'none'; form-action 'none'; object-src 'none'"
    )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{html.escape(title)}</title>
<link rel="icon" href="{addresses["icon.svg"]}">
<link rel="stylesheet" href="{addresses["style.css"]}">
<script type="importmap">{imports}</script>
<script type="application/json" id="snapshot">{_inert(snapshot)}</script>
<script type="module" src="{addresses["app.js"]}"></script>
<script async id="plotly" src="{addresses["plotly.min.js"]}"></script>
<body><noscript>This page needs JavaScript.</noscript></body>
</html>
"""
