"""The steps of ``predict``: its data, its draws, and the summaries of its quantities."""
