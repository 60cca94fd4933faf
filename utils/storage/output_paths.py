"""Assigning unique output paths to inputs. They match YOLOv5's unless those collide."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from ..core.clock import format_filename_timestamp
from ..core.redaction import get_url_filename
from ..sources.frame import Frame, InputItem, OutputPaths

# Annotated images keep their input's suffix if it is one of these, each with its encoder, and become JPEG otherwise.
ENCODER_BY_SUFFIX = dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif", ".jif"), ".jpg") | {
    x: x for x in (".png", ".bmp", ".dib", ".tif", ".tiff", ".webp", ".ppm", ".pfm")
}
AssignedPaths = tuple[str, OutputPaths]  # a source's media type, and the paths that a run assigned to it
ClaimFunction = Callable[[str, str], bool]  # (media type, name): claims the name; False if it is already claimed
FRAME_SERIES_MARKER = "\0"  # marks a label name that stands for NAME_1, NAME_2 and so on


def split_suffix(path: str) -> tuple[str, str]:
    """Return `os.path.splitext(path)`, several times as fast for a name such as a.jpg."""
    stem, _, extension = path.rpartition(".")
    return (stem, "." + extension) if stem[-1:].isalnum() and extension.isalnum() else os.path.splitext(path)


def get_default_paths(input_item: InputItem) -> OutputPaths:
    name = input_item.filename
    if input_item.media_type == "stream":
        screen = re.fullmatch(r"screen( +\d+)?(( +-?\d+){4})?", name)
        name = (screen[1] or "0").strip() if screen else re.sub(r"\.[A-Za-z]\w{1,4}$", "", name)
        name += ".mp4"
    stem, suffix = split_suffix(name)
    if input_item.media_type != "image":
        suffix = ".mp4"
    elif suffix.lower() not in ENCODER_BY_SUFFIX:
        suffix = ".jpg"
    stem = input_item.subdirectory + stem
    return OutputPaths(stem + suffix, stem, stem)


def get_output_paths(input_item: InputItem) -> OutputPaths:
    return input_item.output_paths or get_default_paths(input_item)


def get_frame_output_paths(frame: Frame) -> OutputPaths:
    """Return the output paths of `frame`. Those of a live frame end in its wall-clock timestamp."""
    output_paths = get_output_paths(frame.input)
    if frame.wall_time is None:
        return output_paths
    suffix = "_" + format_filename_timestamp(frame.wall_time)
    return OutputPaths(
        suffix.join(os.path.splitext(output_paths.media_path)),
        output_paths.label_stem + suffix,
        output_paths.crop_stem + suffix,
    )


def has_renamed_outputs(input_item: InputItem) -> bool:
    return input_item.output_paths is not None and input_item.output_paths[:2] != get_default_paths(input_item)[:2]


class OutputPathAllocator:
    def __init__(
        self,
        protected_paths: Collection[str],
        ignores_case: bool,
        has_crops: bool,
        is_incremental: bool,
        reserved_directories: Collection[str] = (),
    ) -> None:
        """Create an allocator with no assigned paths.

        Args:
            protected_paths: The inputs inside the run directory, relative to it.
            ignores_case: Whether the file system is case-insensitive.
            has_crops: Whether the run writes crops/.
            is_incremental: Whether `assign_paths` may be called more than once.
            reserved_directories: Subdirectories that annotated copies avoid: dataset/a.jpg becomes dataset~/a.jpg.
        """
        self._reserved_prefixes = tuple(name + "/" for name in reserved_directories)
        self._normalize_case: Callable[[str], str] = str.casefold if ignores_case else str
        self._protected_paths, self._has_crops, self._is_incremental = protected_paths, has_crops, is_incremental
        self._claimed_names: dict[str, set[str]] = defaultdict(set)
        self._numbered_stems: set[str] = set()  # NAME, for each image whose stem is NAME_<number>
        self._written_crops: set[str] = set()
        self._crop_numbers: dict[str, set[int]] = defaultdict(set)  # by NAME, for inputs called NAME-2 and so on
        self._counters: dict[tuple[str, str], Iterator[int]] = defaultdict(lambda: itertools.count(2))
        self._previous_count = 0
        self._unassigned_inputs: list[InputItem] = []  # inputs of this call with no reusable paths
        self._inherited_paths: list[AssignedPaths] = []  # earlier runs' paths that are not yet claimed
        self.reserve_paths(protected_paths)

    def reserve_paths(self, names: Iterable[str]) -> None:
        """Exclude `names`, the relative paths of inputs inside the run directory, from use as outputs."""
        self._claimed_names["media_path"].update(map(self._normalize_case, names))

    def assign_paths(self, inputs: Sequence[InputItem], previous_paths: dict[str, AssignedPaths]) -> None:
        """Set `output_paths` on the `inputs` whose default paths collide.

        `previous_paths` has every source with results, and must only grow between calls.
        """
        self._unassigned_inputs = []
        for item in inputs:
            media_type, output_paths = previous_paths.get(item.label, (None, None))
            if output_paths and media_type == item.media_type and output_paths.media_path not in self._protected_paths:
                item.output_paths = output_paths
            else:
                self._unassigned_inputs.append(item)
        moved = {item.label for item in self._unassigned_inputs if item.label in previous_paths}
        added = itertools.islice(reversed(previous_paths), len(previous_paths) - self._previous_count)
        self._inherited_paths, self._previous_count = (
            [previous_paths[x] for x in added if x not in moved][::-1],
            len(previous_paths),
        )

        reserved = self._reserved_prefixes + ("crops/",) * self._has_crops
        self._assign_field(
            "media_path",
            self._make_claim_function("media_path"),
            lambda name: self._normalize_case(name).startswith(reserved),
        )
        self._assign_labels()
        self._assign_crops(inputs)

    def _assign_field(
        self, field_name: str, claim: ClaimFunction, is_reserved: Callable[[str], bool] = lambda name: False
    ) -> None:
        """Assign one field of `OutputPaths`. Defaults are claimed first, so that no substitute takes one."""
        for media_type, output_paths in self._inherited_paths:
            claim(media_type, getattr(output_paths, field_name))
        requested = ((item, getattr(get_output_paths(item), field_name)) for item in self._unassigned_inputs)
        colliding_inputs = [item for item, name in requested if is_reserved(name) or not claim(item.media_type, name)]
        for item in colliding_inputs:
            default_paths, output_paths = get_default_paths(item), get_output_paths(item)
            suffix = os.path.splitext(default_paths.media_path)[1] if field_name == "media_path" else ""
            is_diverted = field_name == "media_path" and self._normalize_case(default_paths.media_path).startswith(
                self._reserved_prefixes
            )
            stem = default_paths.label_stem.replace("/", "~/", 1) if is_diverted else default_paths.label_stem
            numbered = (f"{stem}~{n}{suffix}" for n in self._counters[field_name, self._normalize_case(stem + suffix)])
            if is_diverted:
                preferred = [stem + suffix]
            elif field_name != "media_path" and output_paths.media_path != default_paths.media_path:
                preferred = [os.path.splitext(output_paths.media_path)[0]]
            else:
                input_suffix = os.path.splitext(item.filename)[1]
                converted = item.media_type != "stream" and input_suffix not in ("", suffix)
                preferred = [f"{default_paths.label_stem}~{input_suffix[1:]}{suffix}"] if converted else []
            name = next(name for name in itertools.chain(preferred, numbered) if claim(item.media_type, name))
            item.output_paths = output_paths._replace(**{field_name: name})  # type: ignore[arg-type]
        if not self._is_incremental:
            self._claimed_names[field_name].clear()  # a run may list millions

    def _make_claim_function(self, field_name: str) -> ClaimFunction:
        claimed = self._claimed_names[field_name]

        def claim(media_type: str, name: str) -> bool:
            size = len(claimed)
            claimed.add(self._normalize_case(name))
            return len(claimed) > size

        return claim

    def _assign_labels(self) -> None:
        claimed, numbered, claim_free = (
            self._claimed_names["label_stem"],
            self._numbered_stems,
            self._make_claim_function("label_stem"),
        )
        media_types = {item.media_type for item in self._unassigned_inputs} | {
            media_type for media_type, _ in self._inherited_paths
        }
        has_mixed_media_types = len(media_types) > 1 or self._is_incremental

        def claim(media_type: str, name: str) -> bool:
            if media_type != "image":
                return self._normalize_case(name) not in numbered and claim_free(media_type, name + FRAME_SERIES_MARKER)
            base, _, number = self._normalize_case(name).rpartition("_")
            if has_mixed_media_types and number.isdecimal() and number == (number.lstrip("0") or "0"):
                if base + FRAME_SERIES_MARKER in claimed:
                    return False
                numbered.add(base)
            return claim_free(media_type, name)

        self._assign_field("label_stem", claim)

    def _assign_crops(self, inputs: Sequence[InputItem]) -> None:
        """Assign crop stems. An input's later crops are NAME-2, NAME-3 and so on, which may be other inputs' stems."""
        written, claim_free = self._written_crops, self._make_claim_function("crop_stem")

        def claim(media_type: str, name: str) -> bool:
            is_free = claim_free(media_type, name)
            base, number = _split_crop_number(self._normalize_case(name))
            if is_free and base is not None:
                self._crop_numbers[base].add(number)
            return is_free

        written.update(self._normalize_case(output_paths.crop_stem) for _, output_paths in self._inherited_paths)
        self._assign_field(
            "crop_stem",
            claim,
            lambda name: bool(written) and _split_crop_number(self._normalize_case(name))[0] in written,
        )
        for item in inputs if self._crop_numbers else ():
            output_paths = get_output_paths(item)
            if numbers := self._crop_numbers.get(self._normalize_case(output_paths.crop_stem)):
                item.output_paths = output_paths._replace(skipped_crops=frozenset(numbers))
        if self._is_incremental:
            written.update(self._normalize_case(get_output_paths(item).crop_stem) for item in inputs)


def _split_crop_number(name: str) -> tuple[str | None, int]:
    """Split "NAME-3" into ("NAME", 3). Return (None, 0) unless `name` has the form of a numbered crop."""
    base, _, number = name.rpartition("-")
    return (base, int(number)) if number.isdecimal() and number[0] != "0" and int(number) > 1 else (None, 0)


# `--save-sorted`: finding the inputs whose copies would have the same path.


class DuplicateNameIndex:
    """Each source is indexed once, so a run that admits its inputs one at a time takes linear time."""

    def __init__(self) -> None:
        self._first_labels: dict[str, str] = {}  # by the path of the copy
        self._shared_paths: set[str] = set()
        self._previous_count = 0

    def mark_inputs(self, inputs: Sequence[InputItem], previous_paths: dict[str, AssignedPaths]) -> None:
        """Set `has_duplicate_name` on the renamed `inputs`: x.dng beside x.jpg is renamed, but its copy need not be.

        `previous_paths` has each source with results, and only ever grows.
        """
        if not any(map(has_renamed_outputs, inputs)):
            return
        for label in itertools.islice(reversed(previous_paths), len(previous_paths) - self._previous_count):
            self._add_source(label, previous_paths[label][1].media_path)
        self._previous_count = len(previous_paths)
        paths = [self._add_source(item.label, get_output_paths(item).media_path) for item in inputs]
        for item, path in zip(inputs, paths, strict=True):
            if has_renamed_outputs(item):
                item.output_paths = get_output_paths(item)._replace(has_duplicate_name=path in self._shared_paths)

    def _add_source(self, label: str, media_path: str) -> str:
        """Index a source, and return the case-folded path that its copy would have under its original filename."""
        name = get_url_filename(label) if "://" in label else os.path.basename(label)
        path = f"{os.path.dirname(media_path)}/{name}".casefold()
        if self._first_labels.setdefault(path, label) != label:
            self._shared_paths.add(path)
        return path
