"""The network side of the verifier. All of it runs on the event loop."""
