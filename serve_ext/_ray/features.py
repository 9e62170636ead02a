"""The names of the parts that can step aside one by one. `extensions.py` says what each needs.

A deployment's features, in one process, are the extensions that its app was built with and that
are active there, and those of their parts that are on.
"""

YAML_LIMITS = "the sizing of limits under a YAML config"
YAML_WARNINGS = "the warning about ignored keys in YAML"
BATCH_QUEUE = "the batch queue"
WINDOW = "the window"
PROBE_DEADLINE = "the probe deadline"
ROUTER_QUEUE = "the router's queue"
EJECTION = "ejection and retrying"
SELF_EJECTION = "ejection behind HAProxy"
REPLAY = "the replay of bodies"
BUNDLES = "bundling"
LISTS = "the sending of items in lists"
ASSIGNMENT = "the stand-in for assigning a request"
PROXY_MESSAGES = "the stand-in for the proxy's reading of a response"
REPLICA_MESSAGES = "the stand-in for the replica's sending of a response"
DISCONNECTS = "the stand-in for watching a connection from HAProxy"
LOG_LINES = "the stand-in for writing the access log"
SIGNATURES = "the stand-in for checking a call's arguments"
