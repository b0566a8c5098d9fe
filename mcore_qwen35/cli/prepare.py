"""`mcore-qwen35 prepare`"""

from argparse import ArgumentParser, Namespace

from mcore_qwen35.config.loading import load_config
from mcore_qwen35.config.run import resolve_run


def add_options(parser: ArgumentParser) -> None:
    pass


def run(arguments: Namespace) -> int:
    from mcore_qwen35.data.datasets import open_datasets

    for line in open_datasets(resolve_run(load_config(arguments.config, arguments.overrides))).summary:
        print(line)
    return 0
