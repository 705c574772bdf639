"""torchloom-opt: parses MLIR text, runs passes on it, and prints it."""

import argparse
import difflib
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from torchloom.base.errors import CompileError, Diagnostic
from torchloom.dialects.printer import to_text
from torchloom.dialects.verifier import verify
from torchloom.driver.pass_options import create_pass, describe_options
from torchloom.driver.pipelines import PASSES, PIPELINES, passes_of, run
from torchloom.driver.reproducer import reproducible
from torchloom.frontend.mlir.parser import decode, parse_text, read_text
from torchloom.runtime.saved import Source
from torchloom.tools.expectations import mismatches
from torchloom.tools.messages import INTERRUPTED

_SEPARATOR = "// -----"

_ANCHORS = ("builtin.module", "func.func", "any")
# A name with its `{options}` or an opening parenthesis, or else any one character.
_TOKEN = re.compile(r"""([\w.-]+)\s*(?:(\{(?:"(?:\\.|[^"\\])*"|[^"}])*\})|(\())?|(\S)""")
_XDSL_SUMMARIES = {"cse": "Computes once what several ops without effects compute alike."}
_NOT_TEXT = {
    ".loom": "this is a compiled program, not MLIR text; 'torchloom explain -o' shows its IR",
    **dict.fromkeys(
        (".pt2", ".onnx"), 'this is not MLIR text; torchloom.lower(path, to="torch") gives that'
    ),
}


def _advice(word: str) -> str:
    names = difflib.get_close_matches(
        word.lstrip("-").partition("=")[0], [*PASSES, *PIPELINES], n=1, cutoff=0.8
    )
    return f"did you mean --{names[0]}?" if names else "see --help"


def _checked_step(name: str, options: str) -> str:
    """The text of a pass or a pipeline with its options, which may be in braces or not."""
    if name not in PASSES and name not in PIPELINES:
        raise argparse.ArgumentTypeError(f"'{name}' is not a pass; {_advice(name)}")
    if options.startswith("{") and options.endswith("}"):
        options = options[1:-1]
    if not options.strip():
        return name
    if name in PIPELINES:
        raise argparse.ArgumentTypeError(f"the pipeline {name} takes no options")
    try:
        create_pass(step := f"{name}{{{options}}}", PASSES)
    except CompileError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return step


def parse_pipeline(text: str) -> list[str]:
    """The steps of `builtin.module(a,func.func(b{x=1}))`. Each runs on every function anyway."""
    steps, depth = [], 0
    for name, options, opens, other in _TOKEN.findall(text):
        depth += bool(opens) - (other == ")")
        if other == "{":
            raise argparse.ArgumentTypeError(f"a '{{' is not closed or follows no pass in '{text}'")
        if other not in ("", ",", ")") or depth < 0:
            raise argparse.ArgumentTypeError(f"unexpected '{other}' in '{text}'")
        if opens and name not in _ANCHORS:
            raise argparse.ArgumentTypeError(f"cannot run passes on '{name}'")
        if name and not opens:
            steps.append(_checked_step(name, options))
    if depth:
        raise argparse.ArgumentTypeError(f"a '(' is not closed in '{text}'")
    return steps


class _HelpFormatter(argparse.HelpFormatter):
    def _split_lines(self, text: str, width: int) -> list[str]:
        """Starts a new line for each option of a pass."""
        summary, *options = text.split("\n")
        wrap = partial(textwrap.wrap, width=width, break_on_hyphens=False)
        listed = (wrap(option, initial_indent="  ", subsequent_indent="    ") for option in options)
        return sum(listed, wrap(summary))


def _pass_help(name: str) -> str:
    summary = _XDSL_SUMMARIES.get(name) or PASSES[name].__doc__ or ""
    first_paragraph = " ".join(summary.split("\n\n")[0].split())
    return "\n".join([first_paragraph, *describe_options(PASSES[name])])


def _argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "torchloom-opt",
        "%(prog)s [FILE] [-o OUT] [OPTIONS] [PASSES]",
        "Parses MLIR text, runs passes on it in the order given, and prints it.",
        "Flags take one dash or two. A pass takes its options as --pass='x=1 y=2'.",
        formatter_class=_HelpFormatter,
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
        help="passes as text: 'builtin.module(func.func(a,b{x=1}))'",
    )
    for flag, summary in {
        "--split-input-file": f"treat the parts between '{_SEPARATOR}' lines separately",
        "--verify-diagnostics": "expect the errors that 'expected-error' comments name",
        "--mlir-print-ir-after-all": "print the IR to standard error after each pass",
        "--mlir-print-op-generic": "print ops in the generic form",
    }.items():
        parser.add_argument(flag, action="store_true", help=summary)
    groups = {
        "passes": {name: _pass_help(name) for name in PASSES},
        "pipelines": {name: pipeline.summary for name, pipeline in PIPELINES.items()},
    }
    for title, entries in groups.items():
        group = parser.add_argument_group(title)
        for name, help_ in entries.items():
            group.add_argument(
                f"--{name}",
                dest="passes",
                action="append",
                type=partial(_checked_step, name),
                metavar="",
                help=help_.replace("%", "%%"),
            )
    return parser


def _parts(text: str, split: bool) -> Iterator[str]:
    """Each part of the file, after blank lines that keep its line numbers."""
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
    if message := _NOT_TEXT.get(Path(name).suffix.lower()):
        return [Diagnostic(message, name)]
    text = decode(sys.stdin.buffer.read(), name) if options.file == "-" else read_text(Path(name))
    outputs: list[str] = []
    diagnostics: list[Diagnostic] = []
    for part in _parts(text, options.split_input_file):
        try:
            outputs.append(_transform(part, name, options))
            errors = []
        except CompileError as error:
            outputs.append("")
            errors = [diagnostic.or_at(name, 1, 1) for diagnostic in error.diagnostics]
        diagnostics += mismatches(part, name, errors) if options.verify_diagnostics else errors
    result = f"\n{_SEPARATOR}\n".join(outputs)
    if options.o == "-":
        sys.stdout.write(result)
    elif not diagnostics:  # A failure leaves the file as it was.
        try:
            Path(options.o).write_text(result, encoding="utf-8")
        except OSError as error:
            diagnostics.append(Diagnostic(f"cannot write it: {error.strerror}", options.o))
    return diagnostics


def _normalized(argument: str) -> str:
    """Gives a flag two dashes, and a bare pass an `=`, so that the next word is not its options."""
    argument = re.sub(r"^-(?=[a-z][\w-])", "--", argument)
    is_bare_pass = argument.startswith("--") and argument[2:] in (*PASSES, *PIPELINES)
    return argument + "=" * is_bare_pass


def main(arguments: Sequence[str] | None = None) -> int:
    given = sys.argv[1:] if arguments is None else arguments
    parser = _argument_parser()
    options, unknown = parser.parse_known_args(list(map(_normalized, given)))
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}; {_advice(unknown[0])}")
    try:
        diagnostics = _run(options)
    except CompileError as error:
        diagnostics = error.diagnostics
    except KeyboardInterrupt:
        return INTERRUPTED
    for diagnostic in diagnostics:
        print(diagnostic, file=sys.stderr)
    return 1 if diagnostics else 0
