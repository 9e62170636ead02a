"""Budgets and priorities, from a client's headers to the last queue on a request's way."""

from serve_ext._admission.adapter import ingress, local, metadata, replica, router
from serve_ext._ray.targets import REQUEST_OFFERED, REQUEST_ROUTED, having
from serve_ext.extension import Extension, Hook, Target

_LOCAL = "ray.serve._private.local_testing_mode"
_PROXY = "ray.serve._private.proxy"
_REPLICA = "ray.serve._private.replica"
_REQUEST_ROUTER = "ray.serve._private.request_router.request_router"
_ROUTER = "ray.serve._private.router"
_SETUP = "setup_request_context_and_handle"
_METADATA = ("request_metadata",)

EXTENSION = Extension(
    hooks=(
        Hook(Target(_PROXY, f"HTTPProxy.{_SETUP}", ("proxy_request",)), ingress.http_in_proxy),
        Hook(Target(_PROXY, f"gRPCProxy.{_SETUP}", ("proxy_request",)), ingress.grpc_in_proxy),
        Hook(
            Target("ray.serve.grpc_util", "RayServegRPCContext.__init__", ("grpc_context",)),
            ingress.keep_grpc_deadline,
        ),
        Hook(Target("ray.serve._private.default_impl", "get_request_metadata"), metadata.stamp),
        Hook(REQUEST_OFFERED, router.admit),
        Hook(REQUEST_ROUTED, router.route),
        Hook(Target(_ROUTER, "AsyncioRouter._pick_and_reserve_replica", ("pr",)), router.reserve),
        Hook(
            Target(_ROUTER, "AsyncioRouter._dispatch_to_marked_selection", ("request_meta",)),
            router.dispatch,
        ),
        Hook(Target(_ROUTER, "AsyncioRouter.broadcast", ("request_meta",)), router.broadcast),
        Hook(Target(_LOCAL, "LocalRouter.assign_request", ("request_meta",)), local.assign),
        Hook(
            Target(_REPLICA, "Replica._parse_request_timeout", ("headers",)),
            ingress.http_in_replica,
        ),
        Hook(Target(_REPLICA, "Replica._wrap_request", _METADATA), replica.begin_request),
        Hook(
            Target(_REPLICA, "UserCallableWrapper.call_user_method", _METADATA), replica.call_method
        ),
    ),
    needs=(
        Target(_REQUEST_ROUTER, "RequestRouter._choose_replica_for_request", ("pending_request",)),
        Target(_REQUEST_ROUTER, "FIFOMixin._fulfill_next_pending_request", _METADATA),
        Target(_REQUEST_ROUTER, "RequestRouter._get_next_pending_request_to_route"),
        Target(
            "ray.serve.exceptions", "BackPressureError.__init__", ("status_code", "retry_after_s")
        ),
        having(
            _REQUEST_ROUTER,
            "RequestRouter",
            "_pending_requests_by_model_id _pending_requests_to_fulfill _pending_requests_to_route",
        ),
        having(
            _REQUEST_ROUTER, "MultiplexMixin", "_get_pending_request_matching_multiplexed_model_id"
        ),
        having(_ROUTER, "AsyncioRouter", "_event_loop _metrics_manager deployment_id"),
        having(
            _ROUTER, "RouterMetricsManager", "_deployment_config _deployment_id num_queued_requests"
        ),
        having(_LOCAL, "LocalRouter", "_deployment_id _user_callable_wrapper"),
        having(_REPLICA, "UserCallableWrapper", "_deployment_config _user_code_event_loop"),
        having(_PROXY, "GenericProxy", "request_timeout_s"),
        having(_REPLICA, "Replica", "_deployment_id _grpc_options _http_options _semaphore"),
        having("ray.serve._private.utils", "Semaphore", "_waiters"),
        having(
            "ray.serve._private.common",
            "RequestMetadata",
            "call_method grpc_context is_direct_ingress is_grpc_request is_http_request route",
        ),
    ),
    requires=("propagation",),
    on_deactivate=router.detach_all,
)
