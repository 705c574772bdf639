"""Shows which ops fused into which kernel, each kernel's plan and time, and the memory.

With -o it writes a self-contained page, which also has the graph and the IR at each level.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from torchloom.base.errors import InputError
from torchloom.tools import models
from torchloom.tools.data.paths import Writer
from torchloom.tools.data.samples import ADVICE, Sample, add_sample_arguments
from torchloom.tools.messages import refusal, remark


def add_arguments(parser: ArgumentParser) -> None:
    add_sample_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="PAGE.html")
    models.add_threads_argument(parser)


def run(options: Namespace) -> int:
    from torchloom.tools.explanation.explanation import Explanation
    from torchloom.tools.explanation.page import as_page
    from torchloom.tools.explanation.text import as_text

    model, page = options.model, options.output
    if page and page.suffix.lower() not in (".html", ".htm"):
        raise refusal(page, "expected a .html file")
    explanation = Explanation(model, *models.open_module(model), options.threads, bool(page))
    sample = Sample(models.parameters(explanation.program._signature), options)
    try:
        explanation.measure(sample.arguments, sample.description)
    except InputError as error:
        if not sample.is_random:
            raise
        explanation.timing = f"Not timed: with {sample.description}, {error}; {ADVICE}."
        if page:
            remark(model, explanation.timing)
    if page:
        Writer([model, *sample.files]).write({page: as_page(explanation).encode()})
    else:
        print(as_text(explanation))
    return 0
