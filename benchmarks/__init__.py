"""Measures the plugin beside stock Ray and other servers."""

import testkit  # noqa: F401 (keeps Ray on 127.0.0.1, so it comes before Ray)
