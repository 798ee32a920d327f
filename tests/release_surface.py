"""Describes what users depend on as plain JSON, and reads what the releases gave.

release/recorded/ is from ff05b27, which saved workflows in format 1, and its format_2/ holds what 97d42b2 added.
These files are never recorded again: a test that fails against them has found a broken promise.
"""

import argparse
import inspect
import json
from pathlib import Path
from unittest import mock

import pytest

RECORDED = Path(__file__).parent / "release" / "recorded"


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text("utf-8"))


def promised(name):
    """What all the releases gave, together."""
    return _joined(recorded(name), recorded(f"format_2/{name}"))


def _joined(first, added):
    if isinstance(first, list):
        return first + added
    return first | {key: _joined(first[key], value) if key in first else value for key, value in added.items()}


def key_paths(value, prefix=""):
    """Every key in a JSON value, as in `cards[].name`."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, f"{prefix}[]")}
    paths = set()
    for key, item in value.items() if isinstance(value, dict) else ():
        path = f"{prefix}.{key}" if prefix else key
        paths |= {path} | key_paths(item, path)
    return paths


def lost_keys(name, value):
    return set(promised("json_keys")[name]) - key_paths(value)


def parameters(function):
    """As they are written in the source, without annotations, and with a `*` before each that needs its keyword."""
    return [
        "*, " * (parameter.kind is parameter.KEYWORD_ONLY) + str(parameter.replace(annotation=parameter.empty))
        for parameter in inspect.signature(function).parameters.values()
    ]


class _Parsing(Exception):
    pass


def arguments_of(command):
    """Stops `command` as it starts to parse, and describes its arguments and those of its subcommands."""

    def stop(parser, *_):
        raise _Parsing(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop), pytest.raises(_Parsing) as stopped:
        command()
    return _arguments(stopped.value.args[0], "")


def _arguments(parser, prefix):
    found = {}
    for position, action in enumerate(parser._get_positional_actions()):
        if action.nargs != argparse.PARSER:
            found[f"{prefix}#{position}"] = _argument(action)
            continue
        for name, subparser in action.choices.items():
            found |= _arguments(subparser, f"{prefix}{name} ")
    for action in parser._get_optional_actions():
        found |= {prefix + flag: _argument(action) for flag in action.option_strings if action.dest != "help"}
    return found


def _argument(action):
    facts = {
        "required": action.required,
        "nargs": action.nargs,
        "repeats": isinstance(action, argparse._AppendAction),
        "default": action.default,
        "const": action.const,
        "choices": list(action.choices or ()),
    }
    # A default path may lie in the checkout, wherever that is.
    return json.loads(json.dumps(facts, default=lambda path: path.name))
