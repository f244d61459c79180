"""Constraints on a reply, through llguidance."""
