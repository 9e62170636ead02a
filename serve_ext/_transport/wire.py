"""What a router and a replica say to each other about bundles.

FROZEN: during an upgrade the two ends may be different releases, so any change needs a new token.
All of it is plain tuples, strings and bytes.

A bundle is a list of (number, request). Its reply is a stream of groups, and a group is a pickled
list of (number, event, detail).
"""

TOKEN = "serve_ext:bundle:2"

# The events of one request, in their order.
# Its detail is (accepted, the replica's load).
ACKNOWLEDGED = 0
# A result, or a chunk of a stream. Its detail is the packed value.
VALUE = 1
# A value that is too large for a group. The router gets it with a FETCH of the detail. An object of
# the bundle's own stream would share the bundle's fate, and `ray.cancel` on it would end them all.
HELD = 2
# Its detail is None, or the packed error.
ENDED = 3
CANCELLED = 4
# It cancelled itself, or raised what cannot be serialised. On Ray's path, its actor call would have
# failed without an answer. The detail is None, or the packed obstacle.
ABORTED = 5
# Its handler has not started, and the replica is shutting down. The router sends it to another.
RETURNED = 6

# A router's other messages, each as (verb, the router's name, numbers).
GREET, CANCEL, FETCH = "greet", "cancel", "fetch"

# Ray sends up to 100 KiB within a message, and more by way of its object store.
MOST_BYTES = 96 * 1024
LARGEST_PAYLOAD = 64 * 1024
MOST_REQUESTS = 128
