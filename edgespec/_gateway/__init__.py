"""OpenAI's HTTP API in front of a client, so that existing tools gain speculation unchanged."""
