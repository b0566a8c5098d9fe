"""`mcore-qwen35 prepare`"""

import os
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from mcore_qwen35.console import note, say
from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.config.loading import load_config
from mcore_qwen35.trainer.config.run import Run, resolve_run

if TYPE_CHECKING:
    from mcore_qwen35.trainer.data.datasets import Corpora


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--show", type=int, default=0, metavar="N", help="print each source's first N samples, supervised tokens marked"
    )
    parser.add_argument("--workers", type=int, metavar="N", help="processes that tokenise; default: one for each core")
    parser.add_argument("--output-prefix", metavar="PREFIX", help="also write text as Megatron's PREFIX.bin and .idx")
    parser.add_argument("--overwrite", action="store_true", help="replace another dataset that has that prefix")


def run(arguments: Namespace) -> int:
    from mcore_qwen35.trainer.data.blend import Blend
    from mcore_qwen35.trainer.data.datasets import arrange, open_corpora
    from mcore_qwen35.trainer.data.gpt_samples import GPTSamples

    if arguments.show < 0:
        raise UserError(f"--show is {arguments.show}: it must be a number of samples.")
    if arguments.workers is not None and arguments.workers < 1:
        raise UserError(f"--workers is {arguments.workers}: it must be at least 1.")
    job = resolve_run(load_config(arguments.config, arguments.overrides))
    for warning in job.warnings():
        note(warning)
    workers = arguments.workers or len(os.sched_getaffinity(0))
    train, valid = open_corpora(job, workers=workers)
    data = arrange(job, train, valid)
    sources = data.train.sources if isinstance(data.train, Blend) else [data.train]
    for source in sources:
        if isinstance(source, GPTSamples):
            source.epoch(0)  # This builds and caches Megatron's indices.
    for line in data.summary:
        say(line)
    if arguments.show:
        _show(job, train, valid, arguments.show)
    if arguments.output_prefix:
        _write(job, train, valid, arguments.output_prefix, arguments.overwrite)
    return 0


def _show(job: Run, train: "Corpora", valid: "Corpora", count: int) -> None:
    from mcore_qwen35.trainer.data.preview import CLOSE, OPEN, decoder, marked_samples

    decode = decoder(job.tokenizer_folder())
    for corpus in (*train.values(), *valid.values()):
        for number, text in enumerate(marked_samples(corpus, count, job.config.data.seq_length, decode), start=1):
            say(f"\n--- {corpus.location}, sample {number}; {OPEN}supervised{CLOSE}\n{text}")


def _write(job: Run, train: "Corpora", valid: "Corpora", prefix: str, overwrite: bool) -> None:
    from mcore_qwen35.trainer.data.indexed import check_writable, write_indexed

    if prefix.endswith("/"):
        raise UserError(f"--output-prefix is the start of the files' names, such as {prefix}corpus.")
    planned = []
    for stem, corpora in ((prefix, train), (f"{prefix}_valid", valid)):
        for name, corpus in corpora.items():
            suffix = "_" + name.replace("/", "_") if len(corpora) > 1 else ""
            planned.append((corpus, stem + suffix))
    names = [name for _, name in planned]
    for corpus, name in planned:
        check_writable(corpus, name)
        if names.count(name) > 1:
            raise UserError(f"Two sources would be written to {name}.bin. Give one another `name`.")
    for corpus, name in planned:
        write_indexed(corpus, name, job.architecture.vocab_size, overwrite)
        say(f"Wrote {corpus.location.source.path} as {name}.bin and {name}.idx")
