"""`python -m mcore_qwen35.rehearsal ...` runs one of our commands, a script or a module on the virtual GPU."""

import argparse
import json
import runpy
import sys
from pathlib import Path
from typing import NoReturn

from mcore_qwen35.cli.main import exit_with, run_command
from mcore_qwen35.console import global_rank, note
from mcore_qwen35.trainer.runtime import launch

_OPTIONAL_PACKAGES = {
    "transformer_engine": "transformer_engine",
    "fla": "fla",
    "deep_ep": "deep_ep",
    "apex": "fused_weight_gradient_mlp_cuda",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m mcore_qwen35.rehearsal",
        description="Runs a program on a virtual GPU: all Python takes its GPU branches, and the CPU computes.",
    )
    parser.add_argument(
        "--without", action="append", default=[], choices=_OPTIONAL_PACKAGES, help="run as if this package were absent"
    )
    parser.add_argument("--counts", type=Path, metavar="FOLDER", help="write each rank's counts by source line there")
    parser.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is a module, as for python -m")
    parser.add_argument("program", metavar="PROGRAM", help="a command of mcore-qwen35, or a script's path")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...", help="its arguments")
    return parser


def _is_script(program: str) -> bool:
    return program.endswith(".py") or "/" in program


def _run_python(program: str, arguments: list[str], is_module: bool) -> int:
    """Runs a script or a module as `python` would. An exception or a failing exit status passes through."""
    sys.argv = [program, *arguments]
    try:
        if is_module:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = str(Path(program).resolve().parent)
            runpy.run_path(program, run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    return 0


def _report(folder: Path | None) -> None:
    from mcore_qwen35.planner.virtual_gpu.counts import COUNTS, MEMORY

    if not COUNTS.launches:  # This process only started the ranks, or the command needs no device.
        return
    note(
        f"Ran on the virtual GPU, which is no GPU. Counted on rank 0: {COUNTS.launches.total():,} launches, "
        f"{COUNTS.bytes_moved.total():,} bytes moved, {COUNTS.host_waits.total():,} host waits"
    )
    if folder:
        counts = {name: dict(counter.most_common()) for name, counter in vars(COUNTS).items()}
        text = json.dumps({"peak_bytes": MEMORY.peak, **counts}, indent=1)
        (folder / f"rank{global_rank()}.json").write_text(text + "\n")


def main() -> NoReturn:
    parser = _parser()
    options = parser.parse_args()
    if options.counts:
        try:
            options.counts.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"--counts: can't make the folder {options.counts}: {error.strerror}.")
    is_script = not options.is_module and _is_script(options.program)
    if is_script and not Path(options.program).is_file():
        parser.error(f"there is no script {options.program}.")
    words = [options.program, *options.arguments]
    own_options = sys.argv[1 : -len(words)]
    launch.ENTRY_POINT[:] = ["mcore_qwen35.rehearsal", *own_options]  # The ranks that it starts come through here too.
    for name in options.without:
        sys.modules[_OPTIONAL_PACKAGES[name]] = None  # type: ignore[assignment]
    from mcore_qwen35.planner.virtual_gpu.virtual_gpu import plug_in

    plug_in()
    if is_script or options.is_module:
        status = _run_python(options.program, options.arguments, options.is_module)
    else:
        status = run_command(words)
    if status == 0:
        _report(options.counts)
    exit_with(status)


if __name__ == "__main__":
    main()
