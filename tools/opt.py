"""torchloom-opt: parses MLIR text, runs passes on it, and prints it."""

import argparse
import difflib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from torchloom.base.errors import CompileError, Diagnostic
from torchloom.dialects.printer import to_text
from torchloom.dialects.verifier import verify
from torchloom.driver.pipelines import PASSES, PIPELINES, passes_of, run
from torchloom.driver.reproducer import reproducible
from torchloom.frontend.mlir.parser import decode, parse_text, read_text
from torchloom.runtime.saved import Source
from torchloom.tools.expectations import mismatches
from torchloom.tools.messages import INTERRUPTED

_SEPARATOR = "// -----"

_ANCHORS = ("builtin.module", "func.func", "any")
_NOT_TEXT = {
    ".loom": "this is a compiled program, not MLIR text; 'torchloom explain -o' shows its IR",
    **dict.fromkeys(
        (".pt2", ".onnx"), 'this is not MLIR text; torchloom.lower(path, to="torch") gives that'
    ),
}


def _advice(word: str) -> str:
    names = difflib.get_close_matches(word.lstrip("-"), [*PASSES, *PIPELINES], n=1, cutoff=0.8)
    return f"did you mean --{names[0]}?" if names else "see --help"


def parse_pipeline(text: str) -> list[str]:
    """The passes of `builtin.module(a,func.func(b))`. Each runs on every function anyway."""
    names, depth = [], 0
    for name, opens, other in re.findall(r"([\w.-]+)\s*(\()?|(\S)", text):
        depth += bool(opens) - (other == ")")
        if other == "{":
            raise argparse.ArgumentTypeError("no pass takes options")
        if other not in ("", ",", ")") or depth < 0:
            raise argparse.ArgumentTypeError(f"unexpected '{other}' in '{text}'")
        if opens and name not in _ANCHORS:
            raise argparse.ArgumentTypeError(f"cannot run passes on '{name}'")
        if name and not opens:
            if name not in PASSES and name not in PIPELINES:
                raise argparse.ArgumentTypeError(f"'{name}' is not a pass; {_advice(name)}")
            names.append(name)
    if depth:
        raise argparse.ArgumentTypeError(f"a '(' is not closed in '{text}'")
    return names


def _argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "torchloom-opt",
        "%(prog)s [FILE] [-o OUT] [OPTIONS] [PASSES]",
        "Parses MLIR text, runs passes on it in the order given, and prints it.",
        "Options take one dash or two.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "file", nargs="?", default="-", metavar="FILE", help="default: standard input"
    )
    parser.add_argument("-o", "--o", default="-", metavar="OUT", help="default: standard output")
    parser.add_argument(
        "--pass-pipeline",
        dest="passes",
        action="extend",
        type=parse_pipeline,
        default=[],
        metavar="TEXT",
        help="passes as text: 'builtin.module(func.func(a,b))'",
    )
    for flag, summary in {
        "--split-input-file": f"treat the parts between '{_SEPARATOR}' lines separately",
        "--verify-diagnostics": "expect the errors that 'expected-error' comments name",
        "--mlir-print-ir-after-all": "print the IR to standard error after each pass",
        "--mlir-print-op-generic": "print ops in the generic form",
    }.items():
        parser.add_argument(flag, action="store_true", help=summary)
    groups: dict[str, Mapping[str, str | None]] = {
        "passes": {name: function.__doc__ for name, function in PASSES.items()},
        "pipelines": {name: pipeline.summary for name, pipeline in PIPELINES.items()},
    }
    for title, entries in groups.items():
        group = parser.add_argument_group(title)
        for name, help_ in entries.items():
            group.add_argument(
                f"--{name}", dest="passes", action="append_const", const=name, help=help_
            )
    return parser


def _parts(text: str, split: bool) -> Iterator[str]:
    """Each part, moved down to its own line numbers."""
    lines_before = 0
    for part in re.split(rf"^{_SEPARATOR}(?!-).*$", text, flags=re.MULTILINE) if split else [text]:
        yield "\n" * lines_before + part
        lines_before += part.count("\n")


def _transform(text: str, name: str, options: argparse.Namespace) -> str:
    module = parse_text(text, name)
    with reproducible(Source(text, {})) as record:
        for step in passes_of(*options.passes):
            record(step)
            run(module, step)
            verify(module)
            if options.mlir_print_ir_after_all:
                print(f"{_SEPARATOR}// IR Dump After {step} //----- //", file=sys.stderr)
                print(to_text(module, options.mlir_print_op_generic), file=sys.stderr)
        return to_text(module, options.mlir_print_op_generic)


def _run(options: argparse.Namespace) -> list[Diagnostic]:
    name = "<stdin>" if options.file == "-" else options.file
    if fault := _NOT_TEXT.get(Path(name).suffix.lower()):
        return [Diagnostic(fault, name)]
    text = decode(sys.stdin.buffer.read(), name) if options.file == "-" else read_text(Path(name))
    outputs: list[str] = []
    faults: list[Diagnostic] = []
    for part in _parts(text, options.split_input_file):
        try:
            outputs.append(_transform(part, name, options))
            errors = []
        except CompileError as error:
            outputs.append("")
            errors = [fault.or_at(name, 1, 1) for fault in error.diagnostics]
        faults += mismatches(part, name, errors) if options.verify_diagnostics else errors
    result = f"\n{_SEPARATOR}\n".join(outputs)
    if options.o == "-":
        sys.stdout.write(result)
    elif not faults:  # A failure leaves the file as it was.
        try:
            Path(options.o).write_text(result, encoding="utf-8")
        except OSError as error:
            faults.append(Diagnostic(f"cannot write it: {error.strerror}", options.o))
    return faults


def main(arguments: Sequence[str] | None = None) -> int:
    given = sys.argv[1:] if arguments is None else arguments
    parser = _argument_parser()
    options, unknown = parser.parse_known_args(
        [re.sub(r"^-(?=[a-z][\w-])", "--", a) for a in given]
    )
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}; {_advice(unknown[0])}")
    try:
        faults = _run(options)
    except CompileError as error:
        faults = error.diagnostics
    except KeyboardInterrupt:
        return INTERRUPTED
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0
