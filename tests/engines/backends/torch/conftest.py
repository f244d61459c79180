import dataclasses
from contextlib import suppress

# Triton's interpreter spends nearly half its time testing integer arithmetic for overflow, and
# then drops the verdict unless it is debugging.
with suppress(ImportError):
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
