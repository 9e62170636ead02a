"""Generated apps, each run on stock Ray and with the import. Nothing observable may differ."""
