"""Running the tools that a model calls, and starting the safe ones before it has."""
