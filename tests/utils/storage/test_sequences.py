"""Seeded sequences of runs, kills, edits and replaced inputs in one run directory."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import BLUE, GREEN, RED, ROOT, make_scene, mark_slow, read_output_files, write_image, write_video

RUN = Path("runs/detect/exp")
SWITCHES = ["save_txt", "save_crop", "save_sorted", "save_csv", "save_table", "save_json", "save_coco"]
ALL_OUTPUTS = dict.fromkeys(SWITCHES, True) | {"save_dataset": ["yolo", "coco"]}
INPUTS = ["in/a.png", "in/b.png", "in/c.png", "in/v.mp4"]
LABEL_MARKER = "0.2500071"
EDIT = re.compile(f"user edit|{LABEL_MARKER}".encode())
RESULT_NAME = re.compile(r"(?:.*/)?([abcv](?:~\d+)?)[-_.].*")
# Runs the command, and sends itself SIGKILL just before its Nth rename, append or removal.
KILLED_RUN = """
import itertools, json, os, signal, sys
sys.path.insert(0, sys.argv[1])
import detect
from utils.storage.store import FileStore
calls = itertools.count()
def count_calls(function):
    def call_or_kill(*arguments):
        if next(calls) == int(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments)
    return call_or_kill
os.replace, os.unlink, FileStore.append_bytes = map(count_calls, (os.replace, os.unlink, FileStore.append_bytes))
detect.run(**json.loads(sys.argv[3]))
"""


class Simulation:
    def __init__(self, seed, run):
        self.random, self.run = random.Random(seed), run
        self.markers, self.copied_originals, self.version = [], set(), 0
        for path in INPUTS:
            self.replace_input(path)

    def replace_input(self, path=None):
        path, self.version = path or self.random.choice(INPUTS), self.version + 1
        colors = self.random.sample([RED, GREEN, BLUE], self.random.randint(0, 2))
        image = make_scene(*((left, 36, color) for left, color in zip((20, 84), colors, strict=False)))
        image[-16:, :] = 110 + self.version  # so that no two versions are equal
        write_video(path, [image] * self.random.randint(2, 3)) if path.endswith(".mp4") else write_image(path, image)

    def choose_options(self):
        options = {name: self.random.random() < 0.7 for name in SWITCHES}
        options["save_dataset"] = self.random.choice([[], ["yolo"], ["coco"], ["yolo", "coco"]])
        options["classes"] = self.random.choice([None, "red", "blue"])
        return options | {"source": self.random.choice(["in", "in", *INPUTS]), "exist_ok": True}

    def rerun(self):
        self.run(**self.choose_options(), max_frames=self.random.choice([None, None, 4]))

    def kill_run(self):
        options = json.dumps(self.run.keywords | self.choose_options(), default=str)
        arguments = [sys.executable, "-c", KILLED_RUN, ROOT, str(self.random.randrange(50)), options]
        finished = subprocess.run(arguments, capture_output=True, text=True)
        assert finished.returncode in (0, -9), finished.stderr

    def edit_file(self):
        marker = f"user edit {len(self.markers)};"
        (RUN / "labels").mkdir(parents=True, exist_ok=True)
        visible = [name for name in sorted(read_output_files()) if not re.search(r"(^|/)\.|^backup_", name)]
        path = RUN / self.random.choice([*visible, "labels/a.txt", "labels/v_2.txt"])
        if path.name == "annotations.json":
            document = json.loads(path.read_text())
            self.random.choice([document["info"], *document["annotations"]])[marker] = True
            path.write_text(json.dumps(document))
        elif path.parent.name == "labels":  # a valid box, which the other format can take over
            marker = f"0 0.5 0.5 0.25 {LABEL_MARKER}{len(self.markers):03}"
            with open(path, "a") as file:
                file.write(marker + "\n")
        else:
            self.copied_originals.discard(path.read_bytes() if path.exists() else None)
            with open(path, "a") as file:
                file.write(marker + "\n")
        self.markers.append(marker.encode())

    def check_nothing_is_lost(self):
        files = {name: data for name, data in read_output_files().items() if not name.endswith(".part")}
        assert [marker for marker in self.markers if not any(marker in data for data in files.values())] == []
        assert self.copied_originals <= {*files.values(), *read_output_files("in").values()}
        copies = {data for name, data in files.items() if name.startswith("sorted/") and not EDIT.search(data)}
        self.copied_originals |= copies

    def check_nothing_is_stale(self):
        options = ALL_OUTPUTS | {"source": "in", "classes": self.random.choice([None, "green"])}
        self.run(**options, exist_ok=True), self.run(**options, name="expected")
        self.check_nothing_is_lost()
        actual, expected = group_results(RUN), group_results("runs/detect/expected")
        document = json.loads((RUN / "dataset/annotations.json").read_text())
        edited_ids = {
            annotation["image_id"] for annotation in document["annotations"] if "user edit" in str(annotation)
        }
        edited_images = [Path(image["file_name"]).stem for image in document["images"] if image["id"] in edited_ids]
        for name, data in read_output_files("in").items():
            (stem,) = (stem for stem, files in actual.items() if data in map(files.get, select_sorted(files)))
            files = actual.pop(stem)
            edited = {path for path, data in files.items() if EDIT.search(data)}
            # they follow the COCO file
            edited |= {f"dataset/labels/{path.removeprefix(stem)}.txt" for path in edited_images}
            assert omit_keys(files, edited) == omit_keys(expected[name[0]], edited)
        for files in actual.values():  # those of replaced inputs, which stay only beside a copy
            is_edited = all(EDIT.search(data) for data in files.values())
            assert is_edited or any(path.startswith(("sorted/", "dataset/images/")) for path in files)
        images = sorted(read_output_files(RUN / "dataset/images"))
        assert sorted(image["file_name"] for image in document["images"]) == images
        assert {Path(name).stem + ".txt" for name in images} <= read_output_files(RUN / "dataset/labels").keys()
        assert not list(RUN.rglob("*.part"))


def group_results(directory):
    """By stem, each result's content by its path with the stem left out."""
    groups = {}
    for path, data in read_output_files(directory).items():
        if (match := RESULT_NAME.fullmatch(path)) and not path.startswith("backup_"):
            groups.setdefault(match[1], {})[path[: match.start(1)] + path[match.end(1) :]] = data
    return groups


def select_sorted(files):
    return [path for path in files if path.startswith("sorted/")]


def omit_keys(files, keys):
    return {path: data for path, data in files.items() if path not in keys}


def simulate(seed, run, with_kills):
    simulation = Simulation(seed, run)
    steps = [simulation.rerun, simulation.rerun, simulation.edit_file, simulation.edit_file, simulation.replace_input]
    for step in simulation.random.choices(steps + [simulation.kill_run] * 2 * with_kills, k=16):
        step()
        simulation.check_nothing_is_lost()
    simulation.check_nothing_is_stale()


@pytest.mark.parametrize("seed", [0, 1, *map(mark_slow, range(2, 10))])
def test_reruns_lose_nothing_and_leave_nothing_stale(run_in_process, seed):
    simulate(seed, run_in_process, with_kills=False)


@pytest.mark.slow
@pytest.mark.posix
@pytest.mark.parametrize("seed", range(6))
def test_killed_runs_lose_nothing_and_leave_nothing_stale(run_in_process, seed):
    simulate(seed, run_in_process, with_kills=True)
