"""Machines and installs other than this one."""

import os

from edgespec_engines.machine import installed


def pretend_missing(monkeypatch, *parts):
    for part in parts:
        monkeypatch.setitem(installed.MODULES, part, ("a_module_that_is_not_installed",))


def pretend_nvidia_smi(monkeypatch, folder, answer):
    """With no answer, there is no such program, nor any other."""
    program = folder / "nvidia-smi"
    if answer:
        program.write_text(f"#!/bin/sh\necho '{answer}'\n")
        program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}" if answer else str(folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
