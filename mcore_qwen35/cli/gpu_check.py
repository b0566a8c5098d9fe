"""`mcore-qwen35 gpu-check`"""

import os
import signal
import tempfile
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from mcore_qwen35.console import say
from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.runtime import launch


def _positive(word: str) -> int:
    if not word.isdecimal() or not int(word):
        raise ArgumentTypeError(f"{word!r} is not a whole number above 0")
    return int(word)


def add_options(parser: ArgumentParser) -> None:
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--cpu", action="store_true", help="run on two CPU ranks")
    place.add_argument("--virtual", action="store_true", help="run on two ranks of the virtual GPU")
    place.add_argument("--share", type=_positive, metavar="RANKS", help="let up to this many ranks share the first GPU")
    parser.add_argument("--model", metavar="PATH", help="check these weights instead: a folder or a Hub id")
    parser.add_argument("--only", default="", metavar="TEXT", help="run just the cases whose names hold this text")
    parser.add_argument("--list", action="store_true", help="print the cases' names, and run none")
    parser.add_argument(
        "--report", type=Path, default=Path("gpu-check.json"), metavar="FILE", help="default: gpu-check.json"
    )
    parser.add_argument(
        "--jobs", type=_positive, metavar="N", help="cases to run at once; default: up to 8 on a GPU, and 1 without"
    )
    parser.add_argument(
        "--timeout", type=_positive, default=900, metavar="SECONDS", help="for each launch of a case; default: 900"
    )


def run(arguments: Namespace) -> int:
    _check_launch(arguments)
    # Some schedulers set these in every container. They describe a job, of which this check is no part.
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)
    if arguments.cpu or arguments.virtual:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from mcore_qwen35.compat.device import silence_upstream
    from mcore_qwen35.planner.gpu_check.cases import list_cases
    from mcore_qwen35.planner.gpu_check.launcher import Launcher
    from mcore_qwen35.planner.gpu_check.machine import default_jobs, find_machine, versions
    from mcore_qwen35.planner.gpu_check.own_model.cases import list_model_cases
    from mcore_qwen35.planner.gpu_check.reference import keep_transformers_off_the_gpu_kernels
    from mcore_qwen35.planner.gpu_check.report import Report, run_cases

    machine = find_machine(arguments.cpu, arguments.virtual, arguments.share)
    silence_upstream()
    keep_transformers_off_the_gpu_kernels()
    jobs = 1 if arguments.model else (arguments.jobs or default_jobs(machine))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the scratch folder is removed
    with tempfile.TemporaryDirectory(prefix="mcore-qwen35-", ignore_cleanup_errors=True) as scratch:
        launcher = Launcher(machine.place, Path(scratch), arguments.timeout, jobs)
        if arguments.model is None:
            every_case = list_cases(machine, launcher)
        else:
            every_case = list_model_cases(arguments.model, machine, launcher)
        cases = [case for case in every_case if arguments.only.lower() in case.name.lower()]
        if not cases:
            names = "\n".join(case.name for case in every_case)
            raise UserError(f"--only: no case's name holds {arguments.only!r}. The cases are:\n{names}")
        if arguments.list:
            for case in cases:
                say(f"{case.name} (skipped, since {case.skip_reason})" if case.skip_reason else case.name)
            return 0
        found = versions()
        header = {"device": machine.device_name, "ranks": machine.ranks, "model": arguments.model, "versions": found}
        report = Report(arguments.report, header, cases)
        listed = ", ".join(f"{name} {version}" for name, version in found.items() if isinstance(version, str))
        say(f"{machine.ranks} x {machine.device_name}; {listed}\n")
        run_cases(cases, report, launcher, jobs)
    report.show_summary()
    if report.passed is None:
        raise UserError("Every case that was asked for is skipped, so nothing was checked.")
    return 0 if report.passed else 1


def _check_launch(arguments: Namespace) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ or os.environ.get("LOCAL_RANK", "0") != "0":
        raise UserError("gpu-check starts its own ranks. Run it once on a node, and not once for each GPU.")
    if launch.ENTRY_POINT[0] == "mcore_qwen35.rehearsal":
        raise UserError("To check the virtual GPU, run `mcore-qwen35 gpu-check --virtual`.")
    if arguments.report.is_dir() or not os.access(arguments.report.parent, os.W_OK):
        raise UserError(f"--report: {arguments.report} must name a file in a folder that exists and can be written.")
