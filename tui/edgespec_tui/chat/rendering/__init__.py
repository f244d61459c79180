"""From messages to lines for the screen. This runs off the event loop."""
