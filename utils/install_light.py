"""Install lookonce for CPU inference into this interpreter: without torch, and with headless OpenCV (no libGL)."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from .core import log

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
INSTALL_COMMAND = "python -m utils.install_light"
PACKAGE_REPLACEMENTS = {"opencv-python": "opencv-python-headless"}  # builds of one project, with equal versions


def read_extras() -> dict[str, list[str]]:
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    return {"int8": [], **project["optional-dependencies"]}


def list_requirements(extras: Collection[str]) -> list[str]:
    excluded = {"torch", "torchvision"}
    if "int8" not in extras and "all" not in extras:
        excluded.add("nncf")  # with SciPy and scikit-learn, it would be a quarter of the install
    lines = (REPOSITORY_ROOT / "requirements.txt").read_text("utf-8").splitlines()
    return [line for line in (*lines, *_expand_extras(extras)) if re.split(r"[^\w.-]", line)[0] not in excluded]


def _expand_extras(extras: Iterable[str]) -> Iterator[str]:
    for requirement in (entry for extra in extras for entry in read_extras()[extra]):
        group = re.fullmatch(r"lookonce\[(.+)\]", requirement)
        yield from _expand_extras(group[1].split(",")) if group else [requirement]


def resolve_missing_packages(requirements: Iterable[str]) -> list[str]:
    """Return the pins that pip would install, with `PACKAGE_REPLACEMENTS`. pip cannot replace transitive packages."""
    with tempfile.TemporaryDirectory() as directory:
        requirements_path, report_path = Path(directory, "requirements.txt"), Path(directory, "report.json")
        requirements_path.write_text("\n".join(requirements), "utf-8")
        run_pip_install("--dry-run", "--quiet", "--report", str(report_path), "-r", str(requirements_path))
        packages = [entry["metadata"] for entry in json.loads(report_path.read_bytes())["install"]]
    return [
        f"{PACKAGE_REPLACEMENTS.get(package['name'].lower().replace('_', '-'), package['name'])}=={package['version']}"
        for package in packages
    ]


def run_pip_install(*arguments: str) -> None:
    if status := subprocess.run([sys.executable, "-m", "pip", "install", *arguments]).returncode:
        sys.exit(status)  # pip has printed the error


def main() -> None:
    if not (REPOSITORY_ROOT / "pyproject.toml").exists():
        sys.exit(f"error: run `{INSTALL_COMMAND}` in a clone of lookonce")
    parser, valid_extras = argparse.ArgumentParser(INSTALL_COMMAND, description=__doc__), read_extras()
    parser.add_argument("extras", nargs="*", metavar="EXTRA", help=f"any of {', '.join(valid_extras)}")
    extras = re.findall(r"[^\s,]+", " ".join(parser.parse_args().extras))  # also accept pip's syntax: track,web
    if unknown := [extra for extra in extras if extra not in valid_extras]:
        parser.error(f"there is no extra called {unknown[0]}: choose from {', '.join(valid_extras)}")
    log.info("Finding the packages...")
    run_pip_install("--no-deps", *resolve_missing_packages(list_requirements(extras)), str(REPOSITORY_ROOT))


if __name__ == "__main__":
    main()
