"""Sizes `max_ongoing_requests` for an app's batches."""
