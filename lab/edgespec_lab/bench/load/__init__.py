"""The benchmark under load: recorded drafts of many devices, against the real verifier's passes.

One machine cannot run 32 draft models beside a verifier. So the devices and their links are played
on a clock that advances by the measured time of each step.
"""
