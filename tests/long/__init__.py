"""Tests that take too long for pytest, which does not collect them. Each says how to run it."""
