"""The asyncio side of routing. Knows nothing of Ray."""
