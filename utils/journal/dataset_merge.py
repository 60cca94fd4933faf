"""Writing annotations.json as a three-way merge of the journal's rows, the user's edits to it, and the YOLO labels."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..sinks.base import RunState
from ..sinks.dataset import writer
from ..sinks.dataset.annotations import CocoDocument, ImageAnnotations, convert_to_coco, convert_to_yolo
from ..sinks.dataset.paths import (
    COCO_TABLE,
    DATASET_IMAGES_DIRECTORY,
    DATASET_LABELS_DIRECTORY,
    get_label_path,
    list_images,
)
from ..sinks.dataset.writer import build_coco_categories, get_dataset_category_ids
from ..storage.manifest import Provenance, fingerprint_file
from ..storage.run_directory import RunDirectory
from ..storage.store import NewFile
from .dataset_edits import DatasetEdits
from .history import JournalIndex

INVALID_ANNOTATION = (ValueError, LookupError, TypeError, AttributeError)
ROUNDING_PIXELS = 0.03  # COCO rows keep two decimal places


class DatasetMerge:
    """One rewrite of annotations.json."""

    def __init__(
        self, run_directory: RunDirectory, journal_index: JournalIndex, edits: DatasetEdits, run_state: RunState
    ) -> None:
        self._run_directory, self._journal_index, self._edits, self._run_state = (
            run_directory,
            journal_index,
            edits,
            run_state,
        )
        self._images = list_images(run_directory.get_absolute_path(DATASET_IMAGES_DIRECTORY))
        self._category_ids = get_dataset_category_ids(run_state.model.dataset_class_names)
        self._has_labels = "yolo" in run_state.options.save_dataset
        self._copy_path = writer.get_copy_paths(COCO_TABLE, run_state.model)[0]

    def write_annotations(self, rows: Iterable[str]) -> None:
        """`rows` are the journal's current ones."""
        run_directory, edited_path = self._run_directory, self._find_edited_file()
        items, document = self._list_current_items(rows), None
        if edited_path:
            # An invalid file goes to the backup.
            with (
                run_directory.wrap_write_errors(edited_path),
                suppress(*INVALID_ANNOTATION),
            ):
                document = CocoDocument(
                    Path(run_directory.get_absolute_path(edited_path)).read_bytes(),
                    build_coco_categories(self._run_state.model),
                )
        if not (edited_path and document):
            writer.write_document(run_directory, COCO_TABLE, (item.format_row() for item in items), self._run_state)
            self._edits.replaced_images.clear()
            return
        is_copy_merged = (
            len({fingerprint_file(run_directory.get_absolute_path(x)) for x in (self._copy_path, edited_path)}) == 1
        )
        if self._merge_items(document, items):
            run_directory.back_up_file(edited_path)
        run_directory.release_files([COCO_TABLE])  # it holds the user's edits from now on
        run_directory.write_untracked(COCO_TABLE, [document.encode()])
        if is_copy_merged:
            run_directory.track_file(self._copy_path)
        writer.write_copy(run_directory, COCO_TABLE, self._run_state.model)

    def adopt_labels(self) -> None:
        """Take ownership of the labels from a release without a manifest that still equal their COCO rows."""
        run_directory, journal_index = self._run_directory, self._journal_index
        for source in journal_index.attempts:
            for item in map(ImageAnnotations.parse_row, journal_index.iter_rows(source, COCO_TABLE)):
                label = get_label_path(item.name)
                if not run_directory.manifest.get_entries(label) and (actual := self._read_label(item)):
                    with suppress(*INVALID_ANNOTATION):
                        values, expected = (np.array(self._format_label(x).split(), float) for x in (actual, item))
                        tolerance = ROUNDING_PIXELS / min(item.image["width"], item.image["height"])
                        if values.shape == expected.shape and np.allclose(values, expected, 0, tolerance):
                            run_directory.track_file(label, Provenance(source))

    def _find_edited_file(self) -> str | None:
        """Return annotations.json, or its copy in annotations/ if only that has changed since the last rewrite."""
        run_directory = self._run_directory
        entries = (
            run_directory.manifest.get_entries(self._copy_path) if run_directory.is_modified(self._copy_path) else ()
        )
        if entries and fingerprint_file(run_directory.get_absolute_path(COCO_TABLE)) == entries[0].fingerprint:
            return self._copy_path
        return COCO_TABLE if run_directory.is_modified(COCO_TABLE) else None

    def _list_current_items(self, rows: Iterable[str]) -> Iterator[ImageAnnotations]:
        """Yield each image that is on disk. An edited YOLO label overrides its row, and a missing one is written."""
        run_directory = self._run_directory
        unlabeled = self._list_images_without(DATASET_LABELS_DIRECTORY) if self._has_labels else set()
        for item in map(ImageAnnotations.parse_row, rows):
            if file_name := self._images.get(item.name):
                item.image["file_name"], label = file_name, get_label_path(file_name)
                if self._is_label_edited(label):
                    item = self._read_label(item) or item
                elif item.name in unlabeled and not os.path.lexists(run_directory.get_absolute_path(label)):
                    self._write_label(item)
                yield item
        for name in sorted(self._list_images_without(COCO_TABLE) & self._images.keys()):
            if converted := self._read_image_and_label(self._images[name]):
                yield converted

    def _list_images_without(self, output_type: str) -> set[str]:
        """Return the base names of the images from runs that did not write this format."""
        journal_index = self._journal_index
        sources = (
            source for source in journal_index.attempts if not journal_index.get_current_attempt(source, output_type)
        )
        return {
            os.path.basename(path)
            for source in sources
            for path in journal_index.get_output_files(source, DATASET_IMAGES_DIRECTORY)
        }

    def _merge_items(self, document: CocoDocument, items: Iterable[ImageAnnotations]) -> bool:
        """Update what the user has not edited. Return whether an edit was dropped, as its image is gone or replaced."""
        generated: dict[str, list[ImageAnnotations]] = defaultdict(list)  # what an earlier rewrite may have written
        written, has_dropped_edits = set(), False
        for source in self._journal_index.attempts:
            for row, is_written in self._journal_index.list_recent_rows(source, COCO_TABLE):
                item = ImageAnnotations.parse_row(row)
                generated[item.name].append(item)
                if is_written:
                    written.add(item.name)
        for item in items:
            actual, is_replaced = document.get_image(item.name), item.name in self._edits.replaced_images
            if actual is None:
                if is_replaced or item.name not in written:  # otherwise the user has deleted the entry
                    document.set_image(item)
            elif not actual.has_same_content(item):
                is_edited = not any(map(actual.has_same_content, generated[item.name]))
                if is_replaced or not is_edited:
                    has_dropped_edits |= is_edited
                    document.set_image(item)
                elif self._has_labels and self._run_directory.find_entry(get_label_path(item.name)):
                    self._write_label(actual)
        for name in document.list_names():
            actual = document.get_image(name)
            assert actual is not None
            if name not in self._images:
                has_dropped_edits |= not any(map(actual.has_same_content, generated[name]))
                document.remove_image(name)
            elif actual.image["file_name"] == name:
                document.move_image(name, self._images[name])
        self._edits.replaced_images.clear()
        return has_dropped_edits

    def _is_label_edited(self, label: str) -> bool:
        if label in self._edits.preserved_paths:
            return True
        return (
            self._has_labels
            and bool(self._run_directory.manifest.get_entries(label))
            and self._run_directory.is_modified(label)
        )

    def _read_label(self, item: ImageAnnotations) -> ImageAnnotations | None:
        """Return `item` with the annotations of its YOLO label, or None if that is missing or invalid."""
        with suppress(OSError, *INVALID_ANNOTATION):
            text = Path(self._run_directory.get_absolute_path(get_label_path(item.image["file_name"]))).read_text(
                "utf-8-sig"
            )
            keypoint_shape = self._run_state.model.config.keypoint_shape
            return item._replace(annotations=convert_to_coco(text, item.image, self._category_ids, keypoint_shape))
        return None

    def _read_image_and_label(self, file_name: str) -> ImageAnnotations | None:
        from PIL import Image

        with (
            suppress(OSError, Image.DecompressionBombError),
            Image.open(self._run_directory.get_absolute_path(f"{DATASET_IMAGES_DIRECTORY}/{file_name}")) as image,
        ):
            fields = {"file_name": file_name, "width": image.width, "height": image.height}
            return self._read_label(ImageAnnotations(fields, []))
        return None

    def _format_label(self, item: ImageAnnotations) -> str:
        model_config, class_ids = self._run_state.model.config, {x: index for index, x in enumerate(self._category_ids)}
        return convert_to_yolo(item.annotations, item.image, class_ids, model_config.task, model_config.keypoint_shape)

    def _write_label(self, item: ImageAnnotations) -> None:
        with suppress(*INVALID_ANNOTATION):
            label = get_label_path(self._images[item.name])
            self._run_directory.write_files(
                [NewFile(label, self._format_label(item).encode(), Provenance(group=label))]
            )
