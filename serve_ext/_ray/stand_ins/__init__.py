"""Shorter ways through Serve's own bookkeeping, for the requests of apps that have the plugin.

Each module does the work of a function of Ray's in place of it, so no check of names could tell
that it still means the same. They run only where the differential suite has shown that.
"""

import ray

VERIFIED = ("2.61.0",)
APPLY = ray.__version__ in VERIFIED
REMARK = (
    ""
    if APPLY
    else "Serve does its own bookkeeping for each request, as ours is verified only on Ray "
    + ", ".join(VERIFIED)
)
