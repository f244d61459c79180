"""Finding out how a model thinks and calls tools, by having its template render probes."""
