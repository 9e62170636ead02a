"""What a router and a replica say to each other about bundles.

A bundle is a list of (number, request). The first one opens a channel, which is one streaming call,
and later ones are added to that. The channel yields groups. A group is a pickled list of (number,
event, detail), and closes with a flag: whether this replica's answers are being held up.
"""

# The events of one request, in their order.
# Its detail is (accepted, the replica's load).
ACKNOWLEDGED = 0
# A result, or a chunk of a stream. Its detail is the packed value.
VALUE = 1
# A value that is too large for a group. The router gets it with a FETCH of the detail. An object of
# the channel's own stream would share its fate, and `ray.cancel` on it would end every request.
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
# What an event weighs, apart from its value.
EVENT_BYTES = 32
# How far a heavy stream lets its channel run ahead of the router, which reports at half of this.
CHANNEL_WINDOW = 1024 * 1024
# How far a stream may run ahead of its reader, where Ray's own transport holds it back at all.
STREAM_WINDOW = 4 * 1024 * 1024
