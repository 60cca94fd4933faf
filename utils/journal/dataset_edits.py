"""A rerun into a dataset keeps the images and labels that the user has corrected or deleted."""

import os
from collections.abc import Collection, Mapping, Sequence

from ..sinks.dataset.paths import (
    CLASS_LIST,
    COCO_TABLE,
    DATA_YAML,
    DATASET_IMAGES_DIRECTORY,
    DATASET_LABELS_DIRECTORY,
    get_label_path,
    list_images,
)
from ..storage.manifest import fingerprint_file
from ..storage.run_directory import RunDirectory
from .history import JournalIndex


class DatasetEdits:
    def __init__(
        self, run_directory: RunDirectory, journal_index: JournalIndex, classes_digest: str, names: Sequence[str]
    ) -> None:
        """Create it before the run's header is written. If the classes have changed, their files are removed."""
        self._run_directory, self._journal_index, self._classes_digest = run_directory, journal_index, classes_digest
        self.replaced_images: set[str] = set()  # base names of those that no longer show what earlier edits describe
        self.preserved_paths: set[str] = set()
        # To delete all images or all labels is to ask for new ones.
        self._nonempty_output_types = [
            output_type
            for output_type in (DATASET_IMAGES_DIRECTORY, DATASET_LABELS_DIRECTORY)
            if list_images(run_directory.get_absolute_path(output_type))
        ]
        previous_run_ids = [
            run for run, header in journal_index.run_headers.items() if "dataset" in header.get("contents", ())
        ]
        if previous_run_ids and not self._has_same_classes(previous_run_ids[-1]):
            for path in (COCO_TABLE, DATA_YAML, CLASS_LIST):
                run_directory.remove_file(path)
        elif run_directory.is_modified(DATA_YAML):
            from ..sinks.dataset.writer import validate_class_ids

            validate_class_ids(run_directory, names)

    def find_preserved_files(self, source: str, deferred_files: Mapping[str, Collection[str]]) -> set[str]:
        """Return the paths among the `deferred_files` files, by output type, whose edit or deletion must stand."""
        previous, preserved = self._journal_index.get_current_attempt(source, DATASET_IMAGES_DIRECTORY), set()
        journaled = self._journal_index.get_output_files(
            source, DATASET_IMAGES_DIRECTORY
        ) | self._journal_index.get_output_files(source, DATASET_LABELS_DIRECTORY)
        for image in deferred_files.get(DATASET_IMAGES_DIRECTORY, ()):
            if not (previous and self._has_same_classes(previous.run_id) and self._is_same_frame(image)):
                self.replaced_images.add(os.path.basename(image))
                continue
            label = get_label_path(image.removeprefix(DATASET_IMAGES_DIRECTORY + "/"))
            if image in journaled and self._is_deleted(image, DATASET_IMAGES_DIRECTORY):
                preserved |= {image, label}
            elif not os.path.lexists(self._run_directory.get_absolute_path(image)):
                self.replaced_images.add(os.path.basename(image))
            edited = {path for path in (image, label) if self._is_edited(path)}
            self.preserved_paths |= edited
            preserved |= edited | (
                {label} if label in journaled and self._is_deleted(label, DATASET_LABELS_DIRECTORY) else set()
            )
        return preserved

    def remove_unpaired_labels(self) -> None:
        """Remove the unedited labels of images that the user has deleted."""
        run_directory = self._run_directory
        labels = {
            path for path in run_directory.manifest.list_entries() if path.startswith(DATASET_LABELS_DIRECTORY + "/")
        }
        for path in labels.difference(
            map(get_label_path, list_images(run_directory.get_absolute_path(DATASET_IMAGES_DIRECTORY)))
        ):
            if run_directory.find_entry(path):
                run_directory.remove_file(path)

    def _has_same_classes(self, run_id: str) -> bool:
        return bool(self._journal_index.run_headers[run_id].get("contents", {}).get("dataset") == self._classes_digest)

    def _is_same_frame(self, image: str) -> bool:
        """With another `--vid-stride`, for example, the same name is another frame."""
        entries = self._run_directory.manifest.get_entries(image)
        previous = entries[0].fingerprint if entries else fingerprint_file(self._run_directory.get_absolute_path(image))
        return previous == fingerprint_file(self._run_directory.get_destination_path(image, is_deferred=True))

    def _is_edited(self, path: str) -> bool:
        staged = self._run_directory.get_destination_path(path, is_deferred=True)
        if not (os.path.exists(staged) and self._run_directory.is_modified(path)):
            return False
        actual = fingerprint_file(self._run_directory.get_absolute_path(path))
        is_truncated_image = actual == (0, 0) and path.startswith(DATASET_IMAGES_DIRECTORY)  # by a power failure
        return actual != fingerprint_file(staged) and not is_truncated_image

    def _is_deleted(self, path: str, output_type: str) -> bool:
        is_missing = not os.path.lexists(self._run_directory.get_absolute_path(path))
        return (
            is_missing
            and output_type in self._nonempty_output_types
            and bool(self._run_directory.manifest.get_entries(path))
        )
