"""An app with options in its code."""

from ray import serve

import serve_ext
from tests.cluster.stock_app import QUICK_EXIT


@serve_ext.options(admission={"timeout_s": 50}, batching={"auto_limit": False})
@serve.deployment(**QUICK_EXIT)
class Model:
    @serve.batch(max_batch_size=8)
    async def __call__(self, requests):
        limit = serve.get_replica_context()._deployment_config.max_ongoing_requests
        return [{"limit": limit, "budget": round(serve_ext.time_left(), -1)}] * len(requests)


def build(args):
    return Model.bind()
