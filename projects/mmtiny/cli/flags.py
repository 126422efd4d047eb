"""Rewrites the Python parameters in a message as command-line arguments."""

import argparse
import ast
import logging
import re
from typing import Any

from mmtiny.utils.logging import stderr_handler

# `name` or `name=value`
PARAMETER_PATTERN = re.compile(r"`(\w+)(?:=([^`]+))?`")


class FlagFormatter(logging.Formatter):
    """Formats `work_dir` as --work-dir, `overwrite=True` as --overwrite, and `fold=2` as --fold 2.

    Args:
        root_parser: Supplies the flags of all commands, as a message may suggest another command.
        command_parser: The running command. Its arguments take precedence; positional ones become their metavar.
    """

    def __init__(self, root_parser: argparse.ArgumentParser, command_parser: argparse.ArgumentParser) -> None:
        super().__init__()
        self.actions = {
            action.dest: action
            for parser in list_command_parsers(root_parser)
            for action in list_arguments(parser)
            if action.option_strings
        }
        self.actions |= {action.dest: action for action in list_arguments(command_parser)}

    def format(self, record: logging.LogRecord) -> str:
        return self.replace_parameters(super().format(record))

    def replace_parameters(self, message: str) -> str:
        return PARAMETER_PATTERN.sub(self._format_argument, message)

    def _format_argument(self, match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in self.actions:
            return match[0]
        flags = self.actions[name].option_strings
        if value == "False":
            return next((flag for flag in flags if flag.startswith("--no-")), match[0])
        if value == "True" and flags and flags[0].startswith("--no-"):
            return match[0]
        argument = flags[0] if flags else str(self.actions[name].metavar)
        return argument if value in (None, "True") else f"{argument} {_format_value(value)}"


def format_message(message: str) -> str:
    """Apply the running command's `FlagFormatter` to a `message` that is part of a result instead of a log."""
    return stderr_handler.format(logging.makeLogRecord({"msg": message}))


def _format_value(source: str) -> str:
    """Convert a Python literal to command-line syntax. Other text, such as a placeholder, is unchanged."""
    if source[0] in "\"'" and source[-1] == source[0]:
        return source[1:-1]  # Not evaluated, so that the backslashes of a path survive.
    try:
        value: Any = ast.literal_eval(source)
    except ValueError, SyntaxError, TypeError:
        return source
    if isinstance(value, dict):
        return " ".join(f"{key}={str(item).replace(', ', ',')}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    return source


def list_command_parsers(parser: argparse.ArgumentParser) -> list[argparse.ArgumentParser]:
    """Return the parsers of all commands under `parser` that have no subcommands."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            return [leaf for child in action.choices.values() for leaf in list_command_parsers(child)]
    return [parser]


def list_arguments(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    """Return the documented arguments of `parser`, without --help."""
    return [
        action for action in parser._actions if action.dest != "help" and action.help != argparse.SUPPRESS
    ]
