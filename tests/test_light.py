"""Running without torch. The tests that take `light` need the install that $LOOKONCE_TEST_LIGHT names."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from urllib.request import urlopen

import pytest
import torch
from torch.jit._trace import trace

from detect import Detector, ModelError, UsageError, run
from tests.helpers import ONE_SQUARE, ROOT, read_records, read_video, start_process, write_image, write_video
from utils import install_light
from utils.core.errors import import_extra

# What Debian's and Red Hat's smallest images have. OpenCL is only for OpenVINO's GPU plugin, which is never loaded.
SYSTEM_LIBRARIES = re.compile(r"(ld-linux.*|lib(c|dl|gcc_s|m|mvec|pthread|rt|stdc\+\+|util|z|OpenCL))\.so\..*")
MAX_INSTALL_MEGABYTES = 1200  # with every extra of the test; torch alone would add several times that


def parse_package_names(requirements):
    return [match[0] for line in requirements if (match := re.match(r"[\w.-]+", line))]


def test_requirements_are_declared_packages_without_torch():
    declared = parse_package_names((ROOT / "requirements.txt").read_text().splitlines())
    assert declared[:6] == ["torch", "torchvision", "opencv-python", "numpy", "pyyaml", "tqdm"]
    assert parse_package_names(install_light.list_requirements(["int8"])) == declared[2:]
    assert parse_package_names(install_light.list_requirements(["web"])) == [
        name for name in declared[2:] if name != "nncf"
    ] + [
        "aiohttp",
        "prometheus-client",
    ]
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    all_packages = declared[2:] + parse_package_names(
        requirement for extra in extras.keys() - {"all", "dev"} for requirement in extras[extra]
    )
    assert sorted(parse_package_names(install_light.list_requirements(["all"]))) == sorted(set(all_packages))


def test_unknown_extra_installs_nothing():
    command = [sys.executable, "-S", "-m", "utils.install_light", "track,wbe"]  # -S: with no package installed
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert process.returncode == 2 and "no extra called wbe" in process.stderr and not process.stdout


@pytest.mark.parametrize("options", [{"device": "0"}, {"device": "0,1"}, {"device": "mps"}, {"backend": "torch"}])
def test_options_that_require_torch_raise_model_error(square_weights, monkeypatch, options):
    monkeypatch.setitem(sys.modules, "torch", None)
    ((name, value),) = options.items()
    with pytest.raises(ModelError, match=f"^--{name} {value} needs torch, .*`pip install torch torchvision`$"):
        run(square_weights, write_image("a.png"), **options)
    assert not Path("runs").exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_error_names_missing_torch(monkeypatch):
    trace(torch.nn.Conv2d(3, 3, 1), torch.zeros(1, 3, 8, 8)).save("m.torchscript")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModelError, match=r"^m\.torchscript: TorchScript needs torch"):
        Detector("m.torchscript")


def test_broken_extra_error_names_the_cause(tmp_path, monkeypatch):
    (tmp_path / "broken_extra.py").write_text("raise ImportError('undefined symbol: inflate')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match="broken_extra, which is installed but failed to load: undefined symbol"):
        import_extra("broken_extra", "geo", "--save-geojson")


def test_missing_extra_hint_matches_install_type(monkeypatch):
    with pytest.raises(UsageError, match=r'`pip install "\.\[track\]"`'):
        import_extra("not_there", "track", "tracking")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UsageError, match=r"`python -m utils\.install_light track`"):
        import_extra("not_there", "track", "tracking")


@pytest.fixture(scope="module")
def light():
    """The directory of a Python 3.15 virtual environment with `install_light track web val ray`."""
    if not os.environ.get("LOOKONCE_TEST_LIGHT"):
        pytest.skip("needs a light install: set LOOKONCE_TEST_LIGHT")
    return Path(os.environ["LOOKONCE_TEST_LIGHT"])


def get_script_path(light, name):
    return light / ("Scripts" if sys.platform == "win32" else "bin") / name


def run_light_cli(light, *arguments, status=0):
    process = subprocess.run([get_script_path(light, "lookonce"), *map(str, arguments)], capture_output=True, text=True)
    assert process.returncode == status and "Traceback" not in process.stderr, process.stderr
    return process


def test_install_is_within_size_limit_and_has_no_torch(light):
    installed = {path.name.partition("-")[0] for path in light.rglob("*.dist-info")}
    assert {"opencv_python_headless", "trackers"} <= installed
    assert installed.isdisjoint({"torch", "torchvision", "opencv_python"})
    files = (Path(directory, name) for directory, _, filenames in os.walk(light) for name in filenames)
    assert sum(path.lstat().st_size for path in files) < MAX_INSTALL_MEGABYTES * 1e6


@pytest.mark.linux
def test_shared_libraries_link_only_to_base_system_libraries(light):
    libraries = [path for path in (light / "lib").rglob("*") if re.search(r"\.so(\.\d+)*$", path.name)]
    listing = subprocess.run(["readelf", "-d", *libraries], capture_output=True, text=True).stdout
    needed_libraries = set(re.findall(r"\(NEEDED\).*\[(.*)\]", listing)) - {path.name for path in libraries}
    assert (
        "libc.so.6" in needed_libraries
        and [name for name in needed_libraries if not SYSTEM_LIBRARIES.fullmatch(name)] == []
    )


def test_real_model_detections_match_full_install(light, yolov5n):
    run_light_cli(light, "--weights", yolov5n, "--source", ROOT / "data/images", "--imgsz", 320, "--save-json")
    run(yolov5n, imgsz=320, device="cpu", save_json=True)
    assert (records := read_records()) == read_records("runs/detect/exp2") and all(
        record["detections"] for record in records
    )


def test_video_is_tracked_and_saved(light, model_arguments):
    process = run_light_cli(
        light, *model_arguments, "--source", write_video("v.mp4", [ONE_SQUARE] * 10), "--track", "--view-img"
    )
    assert "the installed OpenCV is a headless build" in process.stderr
    assert len(read_video("runs/detect/exp/v.mp4")[0]) == 10
    assert len(Path("runs/detect/exp/tracks.csv").read_text().splitlines()) == 2


def test_feature_maps_and_stripping_need_no_torch(light, model_arguments):
    assert (
        "optimizer"
        in run_light_cli(light, *model_arguments, "--source", write_image("a.png"), "--visualize", "--update").stdout
    )
    assert list(Path("runs/detect/exp/a").glob("*.png"))


def test_dashboard_is_served(light, model_arguments):
    arguments = [
        get_script_path(light, "lookonce"),
        *map(str, model_arguments),
        "--source",
        write_video("v.mp4", [ONE_SQUARE] * 3),
        "--web=0",
    ]
    with start_process(arguments, stdout=subprocess.PIPE, text=True) as process:
        url = next(line.split()[-1] for line in process.stdout if line.startswith("The page is at"))
        for name in ("", "page.js", "status"):
            with urlopen(url + name, timeout=60) as response:
                assert response.read()


@pytest.mark.parametrize(
    ("flag", "expected_hint"), [("--device=0", "install torch"), ("--int8", "light int8"), ("--ray", "Python 3.14")]
)
def test_missing_dependency_is_one_line_error(light, model_arguments, flag, expected_hint):
    (line,) = run_light_cli(light, *model_arguments, flag, status=2).stderr.splitlines()
    assert expected_hint in line and not Path("runs").exists()
