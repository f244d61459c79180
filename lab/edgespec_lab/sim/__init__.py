"""The simulator: the real client, drafter, daemon and verifier, on a virtual clock.

Only the models are stand-ins. They replay traces of real ones, and take the time that a table says.
"""
