"""The owner of a run directory's files."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.helpers import ROOT
from utils.core.errors import UsageError
from utils.storage import manifest
from utils.storage.manifest import MANIFEST_FILENAME, Provenance
from utils.storage.store import FileStore, NewFile

DIRECTORY = Path("run")
LABEL = "labels/a.txt"


def open_store():
    DIRECTORY.mkdir(exist_ok=True)
    return FileStore(DIRECTORY)


def write_label(data):
    store = open_store()
    store.write_files([NewFile(LABEL, data, Provenance("a.png"))])
    return store


def read_backups(store):
    return {path: (DIRECTORY / store.backup_directory / path).read_bytes() for path in store.list_backups()}


def test_unchanged_files_are_replaced_and_removed_without_backup():
    write_label(b"first")
    store = write_label(b"second")
    assert (DIRECTORY / LABEL).read_bytes() == b"second"
    store.remove_file(LABEL)
    assert not (DIRECTORY / LABEL).exists() and read_backups(store) == {}


@pytest.mark.parametrize("edit", [b"secoNd", b"first"])
def test_edit_of_equal_size_or_revert_is_backed_up(edit):
    write_label(b"first"), write_label(b"second")
    (DIRECTORY / LABEL).write_bytes(edit)
    assert read_backups(write_label(b"third")) == {LABEL: edit}


def test_copy_is_removed_only_while_its_source_has_same_content():
    store, source = open_store(), Path("a.png")
    source.write_bytes(b"first card")
    provenance = Provenance(str(source), original=manifest.fingerprint_source(str(source)))
    store.write_files([NewFile(path, b"first card", provenance) for path in ("x/a.png", "y/a.png")])
    store.remove_file("x/a.png")
    source.write_bytes(b"other card!")
    store.remove_file("y/a.png")
    assert read_backups(store) == {"y/a.png": b"first card"}


def test_threads_and_pickled_copies_share_manifest_after_truncated_line():
    store = open_store()
    (DIRECTORY / MANIFEST_FILENAME).write_bytes(b'{"format":1,"run":"trunc')
    writers = [store, store, pickle.loads(pickle.dumps(store)), pickle.loads(pickle.dumps(store))]
    batches = [[NewFile(f"labels/{batch}_{index}.txt", b"%d" % index) for index in range(10)] for batch in range(20)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(FileStore.write_files, writers * 5, batches))
    assert (DIRECTORY / MANIFEST_FILENAME).read_bytes().count(b"files") == len(batches)
    reader = open_store()
    assert all(reader.find_entry(file.path) for batch in batches for file in batch)


def test_compaction_keeps_ownership():
    for index in range(10):
        store = write_label(b"%d" % index)
    store.manifest.compact()
    store.write_atomic("run.json", [b"{}"])
    assert (DIRECTORY / MANIFEST_FILENAME).read_bytes().count(b"files") == 2
    assert open_store().find_entry(LABEL) and open_store().find_entry("run.json")


def test_large_video_is_fingerprinted_by_its_size_and_both_ends(monkeypatch):
    monkeypatch.setattr(manifest, "MP4_SAMPLE_BYTES", 2)
    detections = set()
    for data in (b"ab-cd", b"xb-cd", b"ab-cx", b"ab--cd"):
        Path("v.mp4").write_bytes(data)
        detections.add(manifest.fingerprint_file("v.mp4"))
    assert len(detections) == 4


def test_manifest_format_1_is_read_and_later_format_is_rejected():
    shutil.copytree(ROOT / "tests/formats/manifest-1", DIRECTORY)
    store = open_store()
    assert store.find_entry(LABEL).provenance == Provenance("/photos/a.png")
    assert store.find_entry("sorted/red/a.png").provenance.original == (5, 347571224)
    assert store.manifest.list_entries().keys() == {LABEL, "sorted/red/a.png"}
    store.append_bytes(MANIFEST_FILENAME, b'{"format":2}\n')
    with pytest.raises(UsageError, match="expected format 1, got 2"):
        store.find_entry(LABEL)
