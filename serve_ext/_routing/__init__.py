"""Route: a request waits in its router until a replica has a free slot."""
