"""Send: many requests in one actor call, at both ends."""
