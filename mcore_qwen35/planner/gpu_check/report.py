"""Runs the cases, and writes each result to the console and the report as it comes."""

import json
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mcore_qwen35.console import say
from mcore_qwen35.errors import RunError
from mcore_qwen35.planner.gpu_check.launcher import Launcher, RefusedError, WorkerError
from mcore_qwen35.weights.files import write_whole


@dataclass(frozen=True)
class Findings:
    passed: bool
    summary: str  # for the console
    figures: dict[str, Any] = field(default_factory=dict)  # for the report


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[], Findings]
    skip_reason: str | None = None
    is_optional: bool = False  # If `train` refuses its settings with these packages, it is skipped for that reason.
    runs_alone: bool = False  # after the others


class Report:
    """The file always holds every case, with a `status` of waiting, running, passed, failed or skipped."""

    def __init__(self, path: Path, header: dict[str, Any], cases: Sequence[Case]) -> None:
        self._path = path
        self._header = header
        self._entries: dict[str, dict[str, Any]] = {case.name: {"status": "waiting"} for case in cases}
        self._lock = threading.Lock()
        self._is_closed = False
        for case in cases:
            if case.skip_reason:
                self._entries[case.name] = {"status": "skipped", "summary": case.skip_reason}
        self._write()

    def record(self, name: str, status: str, **details: Any) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._entries[name] = {"status": status, **details}
            self._write()
            if status in ("passed", "failed"):
                label = "ok" if status == "passed" else "FAILED"
                say(f"{label:8}{name} [{details['seconds']} s]: {details['summary']}")

    def close(self) -> None:
        """A case that is cut short after this stays `running`, and doesn't count as failed."""
        with self._lock:
            self._is_closed = True

    def names_with(self, status: str) -> list[str]:
        return [name for name, entry in self._entries.items() if entry["status"] == status]

    @property
    def passed(self) -> bool | None:
        """It is None while cases are left to run, and where none could."""
        if self.names_with("failed"):
            return False
        is_done = not (self.names_with("waiting") or self.names_with("running"))
        if is_done and self.names_with("passed"):
            return True
        return None

    def show_summary(self) -> None:
        skipped_for = defaultdict(list)
        for name in self.names_with("skipped"):
            skipped_for[self._entries[name]["summary"]].append(name)
        for reason, names in skipped_for.items():
            say(f"\nSkipped, since {reason.removesuffix('.')}:" + "".join(f"\n  {name}" for name in names))
        if self.names_with("failed"):
            say("\nFailed:" + "".join(f"\n  {name}" for name in self.names_with("failed")))
        counts = ", ".join(f"{len(self.names_with(status))} {status}" for status in ("passed", "failed", "skipped"))
        say(f"\n{counts}. The report is {self._path}; please send it with any question about a failure.")

    def _write(self) -> None:
        cases = [{"name": name, **entry} for name, entry in self._entries.items()]
        document = {**self._header, "passed": self.passed, "cases": cases}
        # JSON has no infinity or NaN, so those figures become strings.
        strict = json.loads(json.dumps(document), parse_constant=str)
        write_whole(self._path, json.dumps(strict, indent=1) + "\n")


def run_cases(cases: Sequence[Case], report: Report, launcher: Launcher, jobs: int) -> None:
    """Starts the cases in order, `jobs` at a time."""
    runnable = [case for case in cases if not case.skip_reason]
    pool = ThreadPoolExecutor(jobs)
    try:
        started = [pool.submit(_run_case, case, report) for case in runnable if not case.runs_alone]
        wait(started)
        for case in runnable:
            if case.runs_alone:
                started.append(pool.submit(_run_case, case, report))
                wait(started)
        for future in started:
            future.result()  # It raises if the report could not be written.
    finally:
        report.close()
        launcher.stop()
        pool.shutdown(wait=False, cancel_futures=True)


def _run_case(case: Case, report: Report) -> None:
    report.record(case.name, "running")
    started = time.monotonic()
    try:
        findings = case.run()
    except RefusedError as error:
        if case.is_optional:
            report.record(case.name, "skipped", summary=str(error))
            return
        findings = Findings(False, f"It was refused: {error}")
    except (WorkerError, RunError) as error:
        findings = Findings(False, str(error))
    except Exception:
        findings = Findings(False, f"The comparison itself failed:\n{traceback.format_exc()}")
    status = "passed" if findings.passed else "failed"
    seconds = round(time.monotonic() - started)
    report.record(case.name, status, seconds=seconds, summary=findings.summary, **findings.figures)
