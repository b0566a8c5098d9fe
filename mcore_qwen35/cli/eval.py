"""`mcore-qwen35 eval`"""

from argparse import Namespace

from mcore_qwen35.cli import generate


def run(arguments: Namespace) -> int:
    return generate.run(arguments, scored=True)
