from pathlib import Path

from tests.helpers import ROOT


def test_wheel_contains_only_code_static_files_and_data(installed_scripts):
    def list_files(directory, pattern):
        paths = (path.relative_to(directory) for path in directory.glob(pattern) if path.is_file())
        return {path for path in paths if not any(part.startswith((".", "__pycache__")) for part in path.parts)}

    packages = next(installed_scripts.parent.glob("**/site-packages"))
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {"borrowed.pth", "lookonce"}
    patterns = ("*.py", "models/**/*", "utils/**/*", "data/*", "data/images/*")
    expected = list_files(ROOT / "lookonce", "*").union(*(list_files(ROOT, pattern) for pattern in patterns)) - {
        Path("setup.py")
    }
    assert list_files(packages / "lookonce", "**/*") == expected
