"""Drafting on the device: the sources, what they work on, what is sent, and when they rest."""
