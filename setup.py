"""Adds the scripts at the top of the checkout to the package, which pyproject.toml has no way to say."""

from setuptools import setup
from setuptools.command.build_py import build_py

SCRIPTS = ("detect", "val", "hubconf")


class BuildWithScripts(build_py):
    def find_package_modules(self, package: str, package_dir: str) -> list[tuple[str, str, str]]:
        scripts = [(package, name, f"{name}.py") for name in SCRIPTS if package == "lookonce"]
        return super().find_package_modules(package, package_dir) + scripts


setup(cmdclass={"build_py": BuildWithScripts})
