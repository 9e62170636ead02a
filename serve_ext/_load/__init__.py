"""Real traffic for `compare` and `tune`: reading a sample of requests, and sending it."""
