"""Our one wrapper on each of Ray's functions, and the extensions and their parts.

A wrapper that several parts share takes a part's steps only where that is among the deployment's
features. Never hook `ReplicaActor`: the controller copies that class for every app.
"""

from serve_ext._core.stats import STATS
from serve_ext._hooks import Extension, Hook, InnerHook, Part, Positional, Target, Wrapper, after
from serve_ext._ray import (
    batching,
    controller,
    deploy,
    direct_ingress,
    features,
    handlers,
    ignored_keys,
    ledger,
    metadata,
    metrics,
    multiplexing,
    proxy,
    replica,
    results,
    router,
    targets,
)
from serve_ext._ray.bundles import codec, receiving, result
from serve_ext._ray.stand_ins import assignment, ingress, logs, signatures, streams
from serve_ext._ray.targets import BATCHING, CONFIG, HANDLE, LOCAL, PROXY, REPLICA, ROUTER, SCALING
from serve_ext._ray.this_replica import here

STATS.exporter = metrics.exporter


def _on(module: str, path: str, parameters: str, wrapper: Wrapper, kind: type[Hook] = Hook) -> Hook:
    """`parameters` are the function's first ones, up to the last that the wrapper reads."""
    return kind(Positional(module, path, tuple(parameters.split())), wrapper)


def _let_go() -> None:
    router.let_go()
    batching.let_go()
    logs.let_go()
    receiving.let_go()
    here.close()


_USER = "UserCallableWrapper"

# The hooks that several parts share.

_YAML = _on(
    "ray.serve._private.application_state",
    "override_deployment_info",
    "deployment_infos override_config",
    deploy.apply_yaml,
)
_OFFER = _on(ROUTER, "RouterMetricsManager.wrap_request_assignment", "request_meta", router.offer)
_ROUTERS_LIFE = (
    _on(ROUTER, "AsyncioRouter.request_router", "", router.request_router),
    _on(ROUTER, "AsyncioRouter.update_deployment_config", "deployment_config", router.configure),
)
_IN_ROUTERS = (
    *_ROUTERS_LIFE,
    _on(ROUTER, "AsyncioRouter.route_and_send_request", "pr", router.route),
    _on(ROUTER, "AsyncioRouter._pick_and_reserve_replica", "pr", router.reserve),
    _on(ROUTER, "replace", "", metadata.copy),
)
_REPLICAS_LIFE = (
    _on(REPLICA, "Replica.initialize", "", replica.initialize),
    _on(REPLICA, "Replica.reconfigure", "deployment_config", replica.reconfigure),
)
_START = _on(REPLICA, "Replica._start_request", "request_metadata", replica.start_request)
_CAN_ACCEPT = _on(REPLICA, "Replica._can_accept_request", "request_metadata", replica.can_accept)
_IN_REPLICAS = (
    *_REPLICAS_LIFE,
    _CAN_ACCEPT,
    _on(REPLICA, "Replica.get_num_ongoing_requests", "", replica.count),
    _START,
)
_MESSAGES = _on(REPLICA, "Replica.reserve_slot", "request_metadata slot_token", replica.hear)
_PLAIN_CALLS = _on(REPLICA, "Replica.handle_request", "request_metadata", replica.handle_plainly)
_RECORD = _on(
    REPLICA,
    "Replica._record_errors_and_metrics",
    "user_exception status_code latency_ms request_metadata",
    replica.record,
)
_UNPACK = _on(REPLICA, "Replica._unpack_proxy_args", "request_metadata", replica.unpack)
_STREAMS = _on(
    REPLICA,
    f"{_USER}._call_user_generator",
    "request_metadata request_args",
    handlers.call_stream,
    InnerHook,
)
_SHUTDOWN = _on(REPLICA, "Replica.perform_graceful_shutdown", "", replica.shut_down)
_DELETED = _on(
    "ray.serve._private.deployment_scheduler",
    "DeploymentScheduler.on_deployment_deleted",
    "deployment_id",
    ledger.forget,
)
_RESPONSES = (
    _on(HANDLE, "DeploymentResponse.__await__", "", handlers.await_response),
    _on(HANDLE, "DeploymentResponseGenerator.__anext__", "", handlers.read_response),
)

PROPAGATION = Extension(
    hooks=(
        Hook(targets.APP_BUILT, deploy.build),
        after(
            Target("ray.serve.deployment", "Deployment.__init__", ("replica_config",)),
            deploy.load_in_replicas,
        ),
        _on(CONFIG, "DeploymentConfig.to_proto", "", deploy.load_in_the_controller),
        after(
            Target("ray.serve._private.deployment_info", "DeploymentInfo.__init__"),
            deploy.load_in_routers,
        ),
    ),
    needs=targets.PROPAGATION,
    # The others require this one, so it is the last to go.
    on_deactivate=_let_go,
)

ROUTER_EXTENSION = Extension(
    hooks=_ROUTERS_LIFE,
    needs=targets.ROUTERS,
    requires=("propagation",),
    parts=(
        Part(
            features.PROBE_DEADLINE,
            "Probes keep Ray's deadline.",
            needs=targets.PROBE_DEADLINE,
        ),
        Part(
            features.ROUTER_QUEUE,
            "Routers sleep while replicas are full, and throw late probes away.",
            hooks=(*_IN_ROUTERS, *_IN_REPLICAS, _MESSAGES),
            needs=targets.ROUTER_QUEUE,
        ),
        Part(
            features.EJECTION,
            "A broken replica keeps getting requests, and retry.attempts does nothing.",
            needs=targets.EJECTION,
            requires=(features.ROUTER_QUEUE,),
        ),
        Part(
            features.SELF_EJECTION,
            "Behind HAProxy, a broken replica keeps getting requests.",
            hooks=(
                *_IN_REPLICAS,
                _RECORD,
                _SHUTDOWN,
                _DELETED,
                _on(REPLICA, "Replica._dataplane_health_check", "", direct_ingress.check_health),
            ),
            needs=targets.SELF_EJECTION,
        ),
        Part(
            features.REPLAY,
            "A request that Ray sends again may wait for its body for ever.",
            hooks=(
                _on(PROXY, "HTTPProxy.receive_asgi_messages", "request_metadata", proxy.fetch_body),
                _on(PROXY, "gRPCProxy.receive_grpc_messages", "session_id", proxy.fetch_message),
            ),
            needs=targets.REPLAY,
            requires=(features.ROUTER_QUEUE,),
        ),
    ),
)

# With none of its parts, it still warns at build time about a limit that cannot fill a batch.
BATCHING_EXTENSION = Extension(
    hooks=(),
    needs=targets.LIMITS,
    requires=("propagation",),
    parts=(
        Part(features.YAML_LIMITS, "A limit in YAML gets no warning.", hooks=(_YAML,)),
        Part(
            features.BATCH_QUEUE,
            "Batches are formed by Ray's queue, which learns nothing and groups nothing.",
            hooks=(
                *_REPLICAS_LIFE,
                _START,
                _PLAIN_CALLS,
                _on(REPLICA, f"{_USER}.__init__", "", batching.start_locally),
                _STREAMS,
                _on(REPLICA, f"{_USER}._call_func_or_gen", "", results.keep_result),
                _on(REPLICA, f"{_USER}.call_reconfigure", "", handlers.call_reconfigure, InnerHook),
                _on(BATCHING, "_LazyBatchQueueWrapper.queue", "", batching.queue),
                # Not the setters themselves: wrapping those makes the user's class unpicklable.
                _on(BATCHING, "_LazyBatchQueueWrapper.__setattr__", "", batching.change_setting),
                _on(BATCHING, "_LazyBatchQueueWrapper.__reduce_ex__", "", batching.pickle_holder),
            ),
            needs=targets.BATCH_QUEUE,
        ),
        Part(
            features.WINDOW,
            "max_ongoing_requests is not raised, so set it yourself.",
            hooks=(
                *_IN_REPLICAS,
                *_RESPONSES,
                _UNPACK,
                _RECORD,
                _SHUTDOWN,
                _on(REPLICA, f"{_USER}.call_user_method", "", handlers.call, InnerHook),
                _on(
                    REPLICA,
                    f"{_USER}._call_http_entrypoint",
                    "user_method_info scope receive",
                    handlers.call_http,
                    InnerHook,
                ),
                _on(
                    REPLICA,
                    f"{_USER}.set_sync_method_threadpool_limit",
                    "limit",
                    replica.limit_threads,
                ),
                _on(HANDLE, "DeploymentHandle.remote", "", handlers.call_handle),
                _DELETED,
            ),
            needs=targets.WINDOW,
            requires=(features.BATCH_QUEUE, features.YAML_LIMITS),
        ),
    ),
)

_BOOKKEEPING = "Serve does that work itself, which takes more CPU."

TRANSPORT = Extension(
    hooks=(),
    requires=("propagation",),
    parts=(
        Part(
            features.BUNDLES,
            "Each request and chunk travels alone, which takes several times the CPU.",
            hooks=(
                *_IN_ROUTERS,
                *_REPLICAS_LIFE,
                _START,
                _MESSAGES,
                _UNPACK,
                _PLAIN_CALLS,
                _on(
                    REPLICA,
                    "Replica.handle_request_streaming",
                    "request_metadata",
                    receiving.serve_channel,
                ),
                _on(
                    REPLICA,
                    "Replica.handle_request_with_rejection",
                    "request_metadata",
                    receiving.hand_over,
                ),
                _on(REPLICA, "Replica._drain_ongoing_requests", "", receiving.drain),
                _on(
                    HANDLE,
                    "DeploymentResponseGenerator._to_object_ref_gen",
                    "",
                    result.await_references,
                ),
                _on("ray.exceptions", "RayTaskError.__init__", "", codec.keep_encodable),
                _on("ray.remote_function", "RemoteFunction._remote", "", receiving.adopt_task),
                _on("ray.actor", "ActorHandle._actor_method_call", "", receiving.adopt_task),
            ),
            needs=targets.BUNDLES,
        ),
        Part(
            features.LISTS,
            "serve_ext.gathered and serve_ext.map send each item as an ordinary call.",
            hooks=(*_IN_ROUTERS, *_IN_REPLICAS, _OFFER, _MESSAGES, _RECORD, _STREAMS),
            needs=targets.LISTS,
        ),
        Part(
            features.ASSIGNMENT,
            _BOOKKEEPING,
            hooks=(
                _on(
                    ROUTER,
                    "SingletonThreadRouter.assign_request",
                    "request_meta",
                    assignment.assign,
                ),
                _on(ROUTER, "CurrentLoopRouter.assign_request", "request_meta", assignment.assign),
            ),
            needs=targets.ASSIGNMENT,
            requires=(features.BUNDLES,),
        ),
        Part(
            features.PROXY_MESSAGES,
            _BOOKKEEPING,
            hooks=(
                _on(
                    targets.RESPONSES,
                    "ProxyResponseGenerator._get_next_streaming_result",
                    "",
                    streams.from_the_replica,
                ),
            ),
            needs=targets.PROXY_MESSAGES,
            requires=(features.ASSIGNMENT,),
        ),
        Part(
            features.REPLICA_MESSAGES,
            _BOOKKEEPING,
            hooks=(
                *_REPLICAS_LIFE,
                _on(
                    targets.HTTP,
                    "MessageQueue.fetch_messages_from_queue",
                    "",
                    streams.from_the_handler,
                ),
            ),
            needs=targets.REPLICA_MESSAGES,
        ),
        Part(
            features.DISCONNECTS,
            _BOOKKEEPING,
            hooks=(
                *_REPLICAS_LIFE,
                _on(REPLICA, "ASGIDIReceiveProxy", "scope receive user_event_loop", ingress.listen),
            ),
            needs=targets.DISCONNECTS,
        ),
        Part(
            features.LOG_LINES,
            _BOOKKEEPING,
            hooks=(*_REPLICAS_LIFE, _RECORD),
            needs=targets.LOG_LINES,
        ),
        Part(
            features.SIGNATURES,
            _BOOKKEEPING,
            hooks=(
                *_REPLICAS_LIFE,
                _on(
                    "ray._common.signature",
                    "validate_args",
                    "signature_parameters args kwargs",
                    signatures.validate,
                ),
            ),
            needs=targets.SIGNATURES,
        ),
    ),
)

_SETUP = "setup_request_context_and_handle"
_SETUP_PARAMETERS = "app_name handle route proxy_request"

ADMISSION = Extension(
    hooks=(
        _on(PROXY, f"HTTPProxy.{_SETUP}", _SETUP_PARAMETERS, proxy.receive),
        _on(PROXY, f"gRPCProxy.{_SETUP}", _SETUP_PARAMETERS, proxy.receive),
        _on(
            "ray.serve.grpc_util",
            "RayServegRPCContext.__init__",
            "grpc_context",
            direct_ingress.copy_grpc_context,
        ),
        _on("ray.serve._private.default_impl", "get_request_metadata", "", metadata.stamp),
        _OFFER,
        *_IN_ROUTERS,
        _on(
            ROUTER,
            "AsyncioRouter._dispatch_to_marked_selection",
            "selection request_meta",
            router.dispatch,
        ),
        _on(ROUTER, "AsyncioRouter.broadcast", "request_meta", router.broadcast),
        _on(LOCAL, "LocalRouter.assign_request", "request_meta", router.assign_locally),
        *_REPLICAS_LIFE,
        _START,
        _on(REPLICA, "Replica._parse_request_timeout", "headers", direct_ingress.read_headers),
        _CAN_ACCEPT,
        _MESSAGES,
        _on(
            REPLICA, "Replica._direct_ingress_asgi", "scope receive send", direct_ingress.serve_http
        ),
        _on(REPLICA, f"{_USER}.call_user_method", "", handlers.enforce_timeout),
        _on(REPLICA, f"{_USER}.handle_exception", "exc", handlers.answer_error),
        _on(
            targets.HTTP,
            "ASGIAppReplicaWrapper._run_asgi_lifespan_startup",
            "",
            handlers.start_asgi_app,
        ),
    ),
    needs=targets.ADMISSION,
    requires=("propagation",),
    cost="Budgets, priorities and tenants do nothing.",
)

AUTOSCALING = Extension(
    hooks=(
        _on(
            "ray.serve._private.client",
            "ServeControllerClient.deploy_applications",
            "built_apps",
            deploy.run,
        ),
        _YAML,
        _on(SCALING, "DeploymentAutoscalingState.register", "info", controller.register),
        _on(SCALING, "_apply_autoscaling_config", "", controller.choose_policy),
        _OFFER,
        *_IN_REPLICAS,
        _RECORD,
        *_RESPONSES,
        _on(HANDLE, "DeploymentResponse.result", "", handlers.block_on_response),
        _on(HANDLE, "DeploymentResponseGenerator.__next__", "", handlers.block_on_response),
        _on(
            REPLICA,
            "ReplicaMetricsManager._add_autoscaling_metrics_point_async",
            "",
            replica.report_load,
        ),
    ),
    needs=targets.AUTOSCALING,
    requires=("propagation",),
    cost="Ray's own policy scales the replicas, and the doctor cannot measure load or time.",
)

MODELS = Extension(
    hooks=(
        _on(
            targets.MULTIPLEX,
            "_ModelMultiplexWrapper.load_model",
            "model_id",
            multiplexing.load_model,
        ),
        *_IN_REPLICAS,
        _MESSAGES,
    ),
    needs=targets.MODELS,
    requires=("propagation",),
    cost="Ray places and unloads multiplexed models, also while they are in use.",
)

CONFIG_WARNINGS = Extension(
    hooks=(
        *(
            _on("ray.serve.config", f"{model}.__init__", "", ignored_keys.note_section)
            for model in ignored_keys.SECTIONS
        ),
        _on(CONFIG, "DeploymentConfig.__setattr__", "", ignored_keys.note_assignment),
    ),
    needs=targets.SCHEMA,
    requires=("propagation",),
    cost="A deploy does not warn about ignored keys.",
    parts=(Part(features.YAML_WARNINGS, "Use serve-ext check for that.", hooks=(_YAML,)),),
)
