"""Unpacks the wheels that this Python lacks into the bundle's `packages` folder. It writes nowhere else.

pip isn't used: a container may be read-only or have none, and its resolver fails on any conflict among the packages
that are installed already.
"""

import importlib.metadata
import platform
import shutil
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import canonicalize_name, parse_wheel_filename

BUNDLE = Path(__file__).resolve().parent
PACKAGES = BUNDLE / "packages"
PROJECT = "mcore-qwen35"
# Packages that the check runs without, and what their absence costs.
OPTIONAL = {
    "transformer-engine": "the torch backend is used",
    "flash-linear-attention": "GDN runs on the torch kernels",
    "pyarrow": "Parquet and Arrow data can't be read",
}
COMMAND = """#!{python}
from mcore_qwen35.cli.main import main

if __name__ == "__main__":
    main()
"""


@dataclass(frozen=True)
class Wheel:
    path: Path
    version: str

    def requirements(self, extras: set[str]) -> list[Requirement]:
        """Returns those that apply on this machine."""
        (distribution,) = importlib.metadata.distributions(path=[str(self.path)])
        applying = []
        for text in distribution.requires or []:
            requirement = Requirement(text)
            marker = requirement.marker
            if marker is None or any(marker.evaluate({"extra": extra}) for extra in {"", *extras}):
                applying.append(requirement)
        return applying


def usable_wheels() -> dict[str, Wheel]:
    """Returns the bundle's wheels that are built for this Python and machine, by name."""
    supported_tags = set(sys_tags())
    wheels: dict[str, Wheel] = {}
    for path in (BUNDLE / "wheels").glob("*.whl"):
        name, version, _, tags = parse_wheel_filename(path.name)
        if tags & supported_tags:
            wheels[name] = Wheel(path, str(version))
    return wheels


def installed_version(name: str) -> str | None:
    """What an earlier run unpacked doesn't count as installed."""
    folders = [folder for folder in sys.path if not Path(folder).resolve().is_relative_to(BUNDLE)]
    for distribution in importlib.metadata.distributions(name=name, path=folders):
        return distribution.version
    return None


def satisfies(version: str | None, requirement: Requirement) -> bool:
    return version is not None and requirement.specifier.contains(version, prereleases=True)


def choose_wheels(wheels: dict[str, Wheel]) -> tuple[dict[str, Wheel], dict[str, Requirement]]:
    """Returns the wheels to unpack, and the requirements that neither the machine nor the bundle meets, by name."""
    chosen = {PROJECT: wheels[PROJECT]}
    unmet: dict[str, Requirement] = {}
    pending = wheels[PROJECT].requirements({"gpu"})
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        if name in chosen or satisfies(installed_version(name), requirement):
            continue
        wheel = wheels.get(name)
        if wheel and satisfies(wheel.version, requirement):
            chosen[name] = wheel
            pending += wheel.requirements(requirement.extras)
        else:
            unmet[name] = requirement
    return chosen, unmet


def describe_unmet(requirement: Requirement) -> str:
    found = installed_version(requirement.name) or "none"
    return f"{requirement.name}{requirement.specifier} (found: {found})"


def unpack(wheels: list[Wheel]) -> None:
    """Leaves the folder alone if it holds these wheels already, since a job may be running from it."""
    record = PACKAGES / "unpacked.txt"
    contents = "\n".join([sys.executable, *(f"{wheel.path.name} {wheel.path.stat().st_mtime}" for wheel in wheels)])
    if record.exists() and record.read_text() == contents:
        return
    if PACKAGES.exists():
        shutil.rmtree(PACKAGES)
    for wheel in wheels:
        with zipfile.ZipFile(wheel.path) as archive:
            archive.extractall(PACKAGES)
    command = PACKAGES / "bin" / PROJECT
    command.parent.mkdir(exist_ok=True)
    command.write_text(COMMAND.format(python=sys.executable))
    command.chmod(0o755)
    record.write_text(contents)


def main() -> int:
    chosen, unmet = choose_wheels(usable_wheels())
    required = [describe_unmet(unmet[name]) for name in sorted(unmet) if name not in OPTIONAL]
    if required:
        print(
            f"error: {sys.executable} needs {', '.join(required)}, and the bundle has none for Python "
            f"{platform.python_version()} on {platform.machine()}. Set PYTHON to the interpreter that you train with, "
            "use a newer container, or make the bundle again with BUNDLE_PYTHON and BUNDLE_MACHINE.",
            file=sys.stderr,
        )
        return 2
    for name in sorted(unmet):
        consequence = "that release is untested" if installed_version(name) else OPTIONAL[name]
        print(f"warning: no {describe_unmet(unmet[name])}: {consequence}.", file=sys.stderr)
    names = sorted(chosen)
    for name in names:
        hidden_version = installed_version(name)
        remark = f", ahead of the machine's {hidden_version}" if hidden_version else ""
        print(f"From the bundle: {name} {chosen[name].version}{remark}", file=sys.stderr)
    try:
        unpack([chosen[name] for name in names])
    except (OSError, zipfile.BadZipFile) as error:
        print(f"error: can't unpack into {PACKAGES}: {error}. Extract the bundle where you can write.", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
