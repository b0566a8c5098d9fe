"""Stand-ins for packages: wheels and installed distributions that hold little but their metadata."""

import configparser
import venv
import zipfile
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent


def our_requirements(extra=None):
    """Those of setup.cfg's install_requires, or of one extra."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    text = setup["options.extras_require"][extra] if extra else setup["options"]["install_requires"]
    return [Requirement(line) for line in text.splitlines() if line]


def _files(name, version, requires, extras):
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Provides-Extra: {extra}" for extra in extras]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requires]
    return {
        f"{stem}.dist-info/METADATA": "\n".join(metadata) + "\n",
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{stem}.dist-info/RECORD": "",
    }


def write_wheel(folder, name, version, requires=(), extras=(), modules=None, tag="py3-none-any"):
    """`modules` holds the text of further files, by path."""
    folder.mkdir(parents=True, exist_ok=True)
    files = _files(name, version, requires, extras) | (modules or {})
    with zipfile.ZipFile(folder / f"{name.replace('-', '_')}-{version}-{tag}.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


class Environment:
    """A Python with no packages."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.python = folder / "bin" / "python"
        (self.site_packages,) = folder.glob("lib/python*/site-packages")

    def add(self, name, version, requires=()):
        for path, text in _files(name, version, requires, extras=()).items():
            (self.site_packages / path).parent.mkdir(exist_ok=True)
            (self.site_packages / path).write_text(text)
