"""torchloom: compiles, runs, checks and explains models that are in files."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from torchloom.tools.messages import BROKEN_PIPE, INTERRUPTED, remark, report

# Modules of `commands`. They import torch and xDSL only once they run, and only if they must.
COMMANDS = ("compile", "run", "check", "explain")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        # A slow import.
        print("torchloom", import_module("importlib.metadata").version("torchloom"))
        parser.exit()


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "torchloom", description="Compiles, runs, checks and explains models that are in files."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"torchloom.tools.commands.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(
            name, help=summary, description=module.__doc__, allow_abbrev=False
        )
        command.set_defaults(run=module.run)
        module.add_arguments(command)
        # Only a subparser can parse options that are mixed with the files.
        if name in arguments[:1]:
            return command.parse_intermixed_args(arguments[1:])
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    subject = "torchloom"
    try:
        options = _parse(sys.argv[1:] if arguments is None else arguments)
        subject = getattr(options, "model", subject)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: remark("torchloom", message)
            status: int = options.run(options)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        if arguments is None:  # We own the process, so exit without waiting for LLVM.
            os._exit(INTERRUPTED)
        return INTERRUPTED
    except BrokenPipeError:  # Python would complain when it flushes again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except Exception as error:
        report(subject, error)
        return 1
