"""Evaluation of classifiers on a dataset with one directory per class."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..config.class_names import match_names
from ..config.options import Options
from ..core import log
from ..core.errors import UsageError
from ..core.types import Size
from ..engine.engine import Engine
from ..engine.result import Result
from ..ops.detection_filter import validate_finite
from ..sources.discovery import expand_home
from ..sources.frame import InputItem
from .dataset_paths import list_source_images
from .prediction import map_images
from .report import create_output_directory, save_results
from .text_tables import log_table

SPLIT_DIRECTORY_NAMES = {"val": ("val", "valid", "validation")}  # as trainers and labeling tools name them
SPLIT_NAMES = {"train", "training", "test", "testing", *SPLIT_DIRECTORY_NAMES["val"]}


def read_class_directories(root: str | None, split: str, class_names: Sequence[str]) -> dict[InputItem, str]:
    """Map each image to its directory's name in `root`/`split`, or else in `root`. `class_names` are the model's."""
    root = expand_home(root or "")
    if not os.path.isdir(root):
        raise UsageError(f"--data must be a directory with one subdirectory per class, got {root!r}")
    splits = (os.path.join(root, name) for name in SPLIT_DIRECTORY_NAMES.get(split, (split,)))
    directory = next(filter(os.path.isdir, splits), root)
    if directory == root and (
        other_splits := [name for name in sorted(os.listdir(root)) if _is_split(root, name, class_names)]
    ):
        raise UsageError(f"{root}: no `{split}` directory; choose {' or '.join(other_splits)} with --split")
    images = list_source_images(directory)
    if unclassified_images := [item for item in images if not item.subdirectory]:
        raise UsageError(f"{unclassified_images[0].label}: image is not in a class directory")
    return {item: item.subdirectory.partition("/")[0] for item in images}


def _is_split(root: str, name: str, class_names: Sequence[str]) -> bool:
    """`train` is a class only if the model has one of that name, and the directory holds no class directories."""
    path = os.path.join(root, name)
    if name.casefold() not in SPLIT_NAMES or not os.path.isdir(path):
        return False
    subdirectories = next(os.walk(path), ("", [], []))[1]
    return match_names([name], class_names) == [-1] or max(match_names(subdirectories, class_names), default=-1) >= 0


def evaluate_classifier(engine: Engine, labels: dict[InputItem, str]) -> dict[str, Any]:
    """Return top-1 and top-5 accuracy in percent, overall and per class."""
    class_ids = _match_class_directories(sorted(set(labels.values())), engine.names)

    def compute_rank(result: Result, size: Size) -> tuple[str, int]:
        """Return the image's class directory, and the rank of that class in the scores, from 0."""
        directory, scores = labels[result.source_frame.input], result.predictions[0].scores[0]
        return directory, (-validate_finite(scores)).argsort(kind="stable").tolist().index(class_ids[directory])

    start_time = time.perf_counter()
    ranks = list(map_images(engine, list(labels), compute_rank))
    if not ranks:
        raise UsageError("no labeled images are left to score against")
    counts, top1, top5 = (
        Counter(x for x, rank_index in ranks if rank_index < limit) for limit in (len(engine.names), 1, 5)
    )
    return {
        "runtime": engine.model.description,
        "images": len(ranks),
        "top1": 100 * top1.total() / len(ranks),
        "top5": 100 * top5.total() / len(ranks),
        "images_per_second": len(labels) / (time.perf_counter() - start_time),
        "classes": [
            {"name": name, "labels": count, "top1": 100 * top1[name] / count, "top5": 100 * top5[name] / count}
            for name, count in sorted(counts.items())
        ],
    }


def report_classifiers(results: Sequence[dict[str, Any]], options: Options) -> None:
    directory = create_output_directory(options)
    save_results(directory, results=results)
    header = [f"top-1 {number}" if len(results) > 1 else "top-1" for number in range(1, len(results) + 1)]
    by_name = [{class_entry["name"]: class_entry["top1"] for class_entry in result["classes"]} for result in results]
    rows = [
        [class_entry["name"], class_entry["labels"], *(top1.get(class_entry["name"]) for top1 in by_name)]
        for class_entry in results[0]["classes"]
    ]
    log_table(["class", "images", *header], rows)
    titles = [
        f"{number} {os.path.basename(x['weights'])} {x['setting']}".strip() for number, x in enumerate(results, 1)
    ]
    rows = [[title, x["top1"], x["top5"], x["images_per_second"]] for title, x in zip(titles, results, strict=True)]
    log_table(["model", "top-1", "top-5", "img/s"], rows)
    log.info(f"Results saved to {directory.path}")


def _match_class_directories(directories: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """Map `directories` to class ids by name, or by order if no name matches, as with ImageNet's synset ids."""
    class_ids = dict(zip(directories, match_names(directories, names), strict=True))
    unknown_directories = [directory for directory in directories if class_ids[directory] < 0]
    if len(unknown_directories) == len(directories) == len(names):
        log.warning("no directory name matches a class, so ids are assigned in alphabetical order, as in training")
        return {directory: class_id for class_id, directory in enumerate(directories)}
    if unknown_directories:
        raise UsageError(f'the model has no class "{unknown_directories[0]}": expected one like {", ".join(names[:5])}')
    return class_ids
