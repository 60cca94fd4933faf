import re
import subprocess
import sys
from pathlib import Path

from tests.helpers import ROOT


def test_installed_package_does_not_conflict_with_user_utils_and_models(installed_scripts, square_weights):
    for package in ("utils", "models"):
        Path(package).mkdir()
        Path(package, "__init__.py").write_text("raise SystemExit('the wrong package')")
    python = installed_scripts / "python"
    use = "from lookonce.detect import Detector; from lookonce.utils.general import non_max_suppression as f; print(f)"
    for arguments, expected in (
        ([installed_scripts / "lookonce", "--weights", square_weights], "image 3/3"),
        ([python, "-m", "lookonce.detect", "--weights", square_weights, "--save-coco"], "runs/detect/exp2"),
        ([installed_scripts / "lookonce-val", "--help"], "--versus"),
        ([python, "-c", use], "non_max_suppression"),
    ):
        assert expected in subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
    package = next(installed_scripts.parent.glob("lib/*/site-packages/lookonce"))
    sources = {path.relative_to(ROOT) for name in ("models", "utils") for path in (ROOT / name).rglob("*.py")}
    assert all((package / path).exists() for path in sources)


def test_nms_requires_only_numpy():
    check = "import sys, utils.general; sys.exit(bool({'torch', 'cv2'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)


def test_demo_uses_existing_weights(square_weights):
    """It falls back to DETR on any error, which would hide a mistake in its own line."""
    Path("yolov5s.pt").write_bytes(square_weights.read_bytes())
    (check,) = re.findall(r'python -c "(.*?)"', (ROOT / "Makefile").read_text())
    subprocess.run([sys.executable, "-c", f"import sys; sys.path.append({str(ROOT)!r}); {check}"], check=True)
