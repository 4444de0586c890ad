"""The command line: arguments, progress and messages."""

from fedcaffe.cli.arguments import main

__all__ = ["main"]
