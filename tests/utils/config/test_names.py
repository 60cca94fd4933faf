"""Class names in YAML files, and resolution of class references."""

import itertools
from pathlib import Path

import pytest

from utils.config.class_names import (
    get_supercategory,
    load_coco_metadata,
    read_class_names,
    resolve_class_group,
    resolve_class_ids,
    resolve_class_thresholds,
)
from utils.core.errors import UsageError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "names: [no, 1, '01', é]",
        "names:\n\t- no\n\t-\xa01\n\t- 01\n\t- é",
        "nc: 4\t\r\nnames: \r\n  1: 1\r\n\r\n  0: no\t\r\n  2: 01\r\n  3: é\r\n",
    ],
)
def test_yaml_class_names_stay_strings(text, encoding):
    Path("data.yaml").write_bytes(text.encode(encoding))
    assert read_class_names("data.yaml") == ["no", "1", "01", "é"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"nc: 1\nnames: `a`", "line 2"),
        (b"names: {0: a, 2: b}", "0 to 1"),
        (b"nc: 1", "names"),
        (b"names: [\xe9]", "UTF-8"),
    ],
)
def test_invalid_yaml_error_names_file_and_cause(data, cause):
    Path("data.yaml").write_bytes(data)
    with pytest.raises(UsageError, match=f"data.yaml: .*{cause}"):
        read_class_names("data.yaml")


COCO_NAMES = load_coco_metadata()["names"]


def test_supercategories_match_coco_partition():
    runs = [(group, len(list(members))) for group, members in itertools.groupby(COCO_NAMES, get_supercategory)]
    assert runs == [
        ("person", 1), ("vehicle", 8), ("outdoor", 5), ("animal", 10), ("accessory", 5), ("sports", 10),
        ("kitchen", 7), ("food", 10), ("furniture", 6), ("electronic", 6), ("appliance", 5), ("indoor", 7),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("text", "names", "ids"),
    [
        ("Animal", COCO_NAMES, list(range(14, 24))),
        ("person,vehicle", COCO_NAMES, list(range(9))),
        ("animal", ["cat", "Animal", "dog"], [1]),
        ("vehicle", ["Aeroplane", "cat", "motorbike"], [0, 2]),
    ],
)
def test_supercategory_resolves_to_model_classes(text, names, ids, caplog):
    assert resolve_class_ids(text, names, "--classes") == ids
    assert not caplog.text


def test_supercategory_warns_when_model_has_non_coco_classes(caplog):
    assert resolve_class_ids("animal", ["deer", "Dog", "cat"], "--classes") == [1, 2]
    assert "only for Dog, cat" in caplog.text
    with pytest.raises(UsageError, match='no class "vehicle"'):
        resolve_class_ids("vehicle", ["deer", "dog"], "--classes")
    with pytest.raises(UsageError, match='did you mean "animal"'):
        resolve_class_ids("animals", COCO_NAMES, "--classes")


@pytest.mark.parametrize("order", [1, -1])
def test_class_threshold_overrides_supercategory_threshold(order):
    thresholds = (("dog", 0.2), ("animal", 0.6))[::order]
    assert resolve_class_thresholds(thresholds, ["cat", "dog", "car"], "--per-class-conf") == {0: 0.6, 1: 0.2}


def test_single_entry_group_must_be_supercategory():
    assert resolve_class_group(["vehicle"], COCO_NAMES, "--nms-groups") == set(range(1, 9))
    for group, names in ((["car"], COCO_NAMES), (["vehicle"], ["vehicle", "car", "bus"]), ([], COCO_NAMES)):
        with pytest.raises(UsageError, match="two or more"):
            resolve_class_group(group, names, "--nms-groups")
