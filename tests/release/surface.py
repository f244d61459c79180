"""What programs can rely on in whichever edgespec is imported, as a set of plain facts."""

import argparse
import inspect

import edgespec
from edgespec._asking import ReplyOptions
from edgespec_tui.arguments import build_parser


def describe_surface():
    facts = [f"option {name}" for name in ReplyOptions.__annotations__]
    for name in edgespec.__all__:
        facts += _describe_class(name, getattr(edgespec, name))
    return {*facts, *_describe_command("edgespec", build_parser()[0])}


def _describe_class(name, kind):
    for base in kind.__mro__:
        if base.__name__ in edgespec.__all__ or base.__module__ == "builtins":
            yield f"{name} is a {base.__name__}"
    for member in dir(kind):
        is_protocol = member in ("__init__", "__enter__", "__aenter__", "__iter__", "__aiter__")
        if not (is_protocol or (member[0] != "_" and not hasattr(Exception, member))):
            continue
        yield f"{name}.{member}"
        if inspect.isfunction(function := getattr(kind, member)):
            manner = "async" if inspect.iscoroutinefunction(function) else "plain"
            yield from _describe_function(f"{name}.{member} ({manner})", function)


def _describe_function(name, function):
    parameters = inspect.signature(function).parameters.values()
    required = [one.name for one in parameters if one.default is one.empty]
    yield f"{name} requires {' '.join(required)}"
    for index, one in enumerate(parameters):
        place = f" at {index}" if one.kind is one.POSITIONAL_OR_KEYWORD else ""
        is_plain = isinstance(one.default, str | int | float | tuple | None)
        yield f"{name} takes {one.name}{place}" + (f" = {one.default!r}" if is_plain else "")


def _describe_command(name, parser):
    required = [action.dest for action in parser._actions if action.required]
    yield f"{name} requires {' '.join(required)}"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, command in action.choices.items():
                yield from _describe_command(f"{name} {word}", command)
            continue
        for flag in action.option_strings or [action.dest]:
            yield f"{name} {flag} takes {action.nargs} = {action.default}"
            yield from (f"{name} {flag} {choice}" for choice in action.choices or ())
