"""Models as files: finding and fetching them, reading their settings, and choosing an engine."""
