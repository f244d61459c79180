"""Talking to a verifier, and carrying replies on when a connection fails."""
