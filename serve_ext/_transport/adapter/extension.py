"""Bundles: many requests in one actor call."""

from serve_ext._ray.targets import REPLICA_RESERVES, REPLICA_UNPACKS, REQUEST_ROUTED, having
from serve_ext._transport.adapter import codec, errors, replica, router
from serve_ext.extension import Extension, Hook, Target

_COMMON = "ray.serve._private.common"
_CONTEXT = "ray.serve.context"
_HTTP = "ray.serve._private.http_util"
_PROXY = "ray.serve._private.proxy"
_REPLICA = "ray.serve._private.replica"
_REQUEST_ROUTER = "ray.serve._private.request_router.request_router"
_ROUTER = "ray.serve._private.router"
_RUNNING_REPLICA = "ray.serve._private.request_router.replica_wrapper"

EXTENSION = Extension(
    hooks=(
        Hook(REQUEST_ROUTED, router.route),
        Hook(Target(_REPLICA, "Replica.handle_request_streaming"), replica.serve_bundle),
        Hook(Target(_REPLICA, "Replica.handle_request_with_rejection"), replica.hand_over),
        Hook(REPLICA_RESERVES, replica.hear),
        Hook(REPLICA_UNPACKS, replica.begin_request),
        Hook(Target(_REPLICA, "Replica._drain_ongoing_requests"), replica.drain),
        Hook(Target("ray.exceptions", "RayTaskError.__init__"), errors.keep_encodable),
        Hook(Target("ray.remote_function", "RemoteFunction._remote"), replica.adopt_task),
        Hook(Target("ray.actor", "ActorHandle._actor_method_call"), replica.adopt_task),
    ),
    needs=(
        Target(_RUNNING_REPLICA, "RunningReplica.try_send_request", ("pr", "with_rejection")),
        having(_REQUEST_ROUTER, "RequestRouter", "create_replica_wrapper curr_replicas"),
        Target(_REPLICA, "Replica.handle_request_with_rejection", ("request_metadata",)),
        Target(_COMMON, "StreamingHTTPRequest.__init__", ("asgi_scope", "receive_asgi_messages")),
        Target(_CONTEXT, "_add_in_flight_request"),
        Target(_CONTEXT, "_remove_in_flight_request"),
        Target(_CONTEXT, "_get_serve_request_context"),
        Target(_HTTP, "ASGIReceiveProxy.fetch_until_disconnect"),
        Target("ray.serve._private.replica_result", "ActorReplicaResult", ("with_rejection",)),
        *codec.NEEDS,
        Target("ray._raylet", "async_task_id"),
        having(_REPLICA, "UserCallableWrapper", "_run_user_code_in_separate_thread"),
        Target("ray.util.tracing.tracing_helper", "_is_tracing_enabled"),
        having(_COMMON, "RequestMetadata", "_by_reference call_method grpc_context is_streaming"),
        having(_CONTEXT, "_RequestContext", "_internal_request_id cancel_on_parent_request_cancel"),
        having(_HTTP, "MessageQueue", "_message_queue"),
        having(_PROXY, "ProxyActor.__ray_actor_class__", "_start_http_server_task http_proxy"),
        having(_PROXY, "HTTPProxy", "asgi_receive_queues"),
        having(_ROUTER, "AsyncioRouter", "_metrics_manager deployment_id"),
        having(_ROUTER, "RouterMetricsManager", "_deployment_config"),
        having(_RUNNING_REPLICA, "RunningReplica", "_actor_handle"),
    ),
    requires=("propagation",),
)
