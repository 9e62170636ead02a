"""An app that knows nothing of the plugin."""

from ray import serve
from ray.serve.generated import serve_pb2
from ray.serve.request_router import FIFOMixin, RequestRouter

QUICK_EXIT = {"graceful_shutdown_timeout_s": 0.1, "graceful_shutdown_wait_loop_s": 0.05}


class Picky(FIFOMixin, RequestRouter):
    """A user's router that takes no keys but its own."""

    def initialize_state(self, **kwargs):
        assert list(kwargs) == ["mine"]

    async def choose_replicas(self, candidate_replicas, pending_request=None):
        return [candidate_replicas]


def build(args):
    @serve.deployment(**QUICK_EXIT)
    class Model:
        @serve.batch(max_batch_size=8)
        async def predict(self, items):
            return items

        async def __call__(self, request=None):
            await self.predict(0)
            context = serve.get_replica_context()
            return {
                "limit": context._deployment_config.max_ongoing_requests,
                "queue": type(self.predict.set_max_batch_size.__self__.queue).__name__,
                "version": args.get("version"),
            }

        async def Method1(self, request):
            return serve_pb2.UserDefinedResponse(greeting=(await self.__call__())["queue"])

    @serve.deployment(**QUICK_EXIT)
    class Ingress:
        def __init__(self, model):
            self._model = model

        async def __call__(self, request=None):
            return await self._model.remote()

    return Ingress.bind(Model.bind()) if args.get("composed") else Model.bind()


app = build({})
