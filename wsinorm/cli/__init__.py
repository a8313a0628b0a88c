"""The command line. Each command parses its arguments, calls the library, logs its status and prints its result."""

from wsinorm.cli.app import COMMANDS, main, run_and_exit

__all__ = ["COMMANDS", "main", "run_and_exit"]
