"""The asyncio side of batching. Knows nothing of Ray."""
