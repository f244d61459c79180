"""The values of the option `think`. The command line needs them before any library has loaded."""

from typing import Literal, get_args

ThinkLevel = Literal["on", "off", "low", "medium", "high"]
THINK_LEVELS: tuple[ThinkLevel, ...] = get_args(ThinkLevel)
