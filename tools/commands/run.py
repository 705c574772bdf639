"""Runs a model on files, or on every file of a folder.

Results go to a .npy, .npz, .json or image file. Several go to one .npz or .json, or to a file each.
"""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchloom.base.errors import InputError, TorchloomError
from torchloom.base.options import BACKENDS
from torchloom.runtime.signature import describe
from torchloom.tools import models
from torchloom.tools.data.arguments import Arguments, Input, add_input_arguments
from torchloom.tools.data.layouts import LAYOUTS
from torchloom.tools.data.paths import Writer, files_in, identity, result_stems
from torchloom.tools.data.results import SUFFIXES, Results, encoded, lossless_suffix, named_results
from torchloom.tools.messages import Notes, counted, printable, refusal, report, say


def add_arguments(parser: ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument("-o", "--output", required=True, help="a file, or a folder")
    parser.add_argument("--backend", choices=BACKENDS, default="native")
    models.add_threads_argument(parser)
    group = parser.add_argument_group("writing results")
    group.add_argument(
        "--format",
        choices=[suffix[1:] for suffix in SUFFIXES],
        metavar="SUFFIX",
        help="of the files in a folder: %(choices)s (default: one that loses nothing)",
    )
    group.add_argument("--result", metavar="NAME", help="write just this one")
    group.add_argument(
        "--output-layout", type=str.upper, choices=LAYOUTS, help="as --layout, for results"
    )
    group.add_argument(
        "--output-range",
        nargs=2,
        type=float,
        metavar=("BLACK", "WHITE"),
        help="the numbers that an image spans (default for floats: as --range)",
    )


def run(options: Namespace) -> int:
    output = Path(options.output)
    suffix = output.suffix.lower()
    is_folder = options.output.endswith(("/", os.sep)) or output.is_dir() or not suffix
    if is_folder or (suffix not in SUFFIXES and any(map(os.path.isdir, options.inputs))):
        return _Runner(options).into_folder(output)
    wanted = [f".{options.format}"] if options.format else SUFFIXES
    if suffix not in wanted:
        raise refusal(output, f"expected a folder, or a {', '.join(wanted)} file")
    return _Runner(options).into_file(output)


class _Runner:
    def __init__(self, options: Namespace) -> None:
        self.options, self.notes = options, Notes()
        self.program = models.open_program(options.model, options.backend, options.threads)
        self.specs = models.parameters(self.program._signature)
        self.inputs = [Input.parse(word, self.specs) for word in options.inputs]
        self.sources = [options.model, *(text for _, text in self.inputs)]

    def into_file(self, output: Path) -> int:
        if self._varying():
            raise refusal(output, "the results of many files need a folder")
        writer = Writer(self.sources)
        writer.check(output)
        arguments = Arguments(self.inputs, self.specs, self.options, self.notes)
        nest, results = self._results(arguments)
        with self.notes.about(output):
            writer.write(files := encoded(nest, output, self.options, arguments.picture))
        for path, (name, x) in zip([*files] * len(results), results.items()):
            print(printable(f"{path}: {name} = {describe(x.dtype, x.shape)}"))
        return 0

    def into_folder(self, output: Path) -> int:
        from tqdm import tqdm

        if not self.inputs:
            raise refusal(output, "with no INPUT, expected a file")
        varying = self._varying() or self.inputs[:1]
        if len(varying) == 1:
            os.stat(varying[0].text)  # Fail on a misspelt name before making the folder.
        stems = self._stems([Path(text) for _, text in varying], output)
        first = self.inputs.index(varying[0])
        before, after = self.inputs[:first], [i for i in self.inputs[first:] if i not in varying]
        shared = [input_ for input_ in self.inputs if input_.name and input_ not in varying]
        # Read the shared inputs first, so that an error in them is reported once, not for every
        # file.
        Arguments(shared, self.specs, self.options, self.notes)
        output.mkdir(parents=True, exist_ok=True)
        writer, failures = Writer([*self.sources, *stems]), 0
        for file in tqdm(stems, unit="file", leave=False, disable=None):
            try:
                inputs = [*before, Input(varying[0].name, str(file)), *after]
                self._process(file, inputs, output / stems[file], writer)
            except TorchloomError as error:
                failures += 1
                report(file, error)
        self.notes.summarize()
        done = counted(len(stems) - failures, "file")
        say(f"{output}: {done} processed" + f", {failures} failed" * bool(failures))
        return int(failures > 0)

    def _varying(self) -> list[Input]:
        """The inputs that stand for many calls: a folder, or several files for one parameter."""
        unnamed = [input_ for input_ in self.inputs if input_.name is None]
        if len(unnamed) > 1 and len(self.specs) - (len(self.inputs) - len(unnamed)) == 1:
            return unnamed
        folders = [input_ for input_ in self.inputs if os.path.isdir(input_.text)]
        if len(folders) > 1:
            raise InputError("only one argument can be a folder; put each call's arrays in a .npz")
        return folders

    def _stems(self, paths: Sequence[Path], output: Path) -> dict[Path, str]:
        folders = [path for path in paths if path.is_dir()]
        if identity(output) in map(identity, folders):
            raise refusal(output, "it holds the inputs; name another folder")
        skipped = {identity(output), identity(self.options.model)}
        files = [
            f for path in paths for f in (files_in(path, skipped) if path in folders else [path])
        ]
        if not files:
            raise refusal(paths[0], "it holds no files")
        root = os.path.commonpath([os.path.abspath(p if p in folders else p.parent) for p in paths])
        return result_stems(files, root)

    def _process(self, file: Path, inputs: Sequence[Input], stem: Path, writer: Writer) -> None:
        arguments = Arguments(inputs, self.specs, self.options, self.notes)
        with self.notes.about(file):
            (nest, results), format_ = self._results(arguments), self.options.format
            suffix = f".{format_}" if format_ else lossless_suffix(results, arguments.picture)
            writer.write(encoded(nest, Path(f"{stem}{suffix}"), self.options, arguments.picture))

    def _results(self, arguments: Arguments) -> tuple[Any, Results]:
        """As the model nests them, and by name."""
        nest = models.call(self.program, arguments.in_order())
        return nest, named_results(nest, self.options.result)
