"""The same app, with the import."""

import serve_ext
from tests.cluster.stock_app import build

__all__ = ["app", "build", "serve_ext"]

app = build({})
