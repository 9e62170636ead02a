"""What a router and a replica say to each other about bundles.

A bundle is a list of (number, request). Its reply is a stream of groups, and a group is a pickled
list of (number, event, detail).
"""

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

# Ray sends up to 100 KiB within a message, and more by way of its object store.
MOST_BYTES = 96 * 1024
LARGEST_PAYLOAD = 64 * 1024
MOST_REQUESTS = 128
