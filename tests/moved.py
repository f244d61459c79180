"""A pytest plug-in that lets tests/release find the internal modules that have moved.

That suite is never edited, so that no change can loosen what it pins. It reaches the released
behaviour through a few internal modules, and names them by the paths that they had then.
"""

import sys
from importlib import import_module

_MOVED = {
    "edgespec._asking": "edgespec._api.arguments",
    "edgespec_engines.files": "edgespec_engines.models.files",
    "edgespec_protocols.messages": "edgespec_protocols.wire.messages",
}
sys.modules.update({old: import_module(new) for old, new in _MOVED.items()})
