"""The intended rejections of the option values in `tests/samples.py`. Any other combination must run."""

from typing import NamedTuple


class Conflict(NamedTuple):
    """Applies if a run has one of `first`, one of `second` (if any), and none of `unless`.

    Each holds space-separated terms: an option's NAME, NAME=VALUE, model:TASK, or input:images, video or camera.
    """

    message: str  # a substring of the usage error
    first: str
    second: str = ""
    unless: str = ""


TRACKING_OPTIONS = "track count_line ground_plane save_mot"
SUPPRESSION_OPTIONS = "iou_thres agnostic_nms nms_groups per_class_iou nms_method nms_overlap"
CONFLICTS = (
    # Between options
    Conflict("select different precisions", "int8", "half"),
    Conflict("--int8 runs on OpenVINO", "int8", "backend=torch", unless="replay"),
    Conflict("would expose the blurred objects", "blur", "visualize save_sorted save_dataset"),
    Conflict("--fps needs all the frames at the start", "fps", "watch"),
    Conflict("--save-sorted sorts whole files", "fps", "save_sorted"),
    Conflict("--ray cannot be combined with", "ray", "view_img max_frames watch web"),
    Conflict("--serve cannot be combined with", "serve", "source"),
    # With --replay, of a run that was saved with the same --weights, --source, --imgsz and --tile
    Conflict("--replay has candidates only for", "replay", "watch"),
    Conflict("needs the model, which --replay does not run", "replay", "save_candidates visualize update"),
    Conflict(
        "would change the model's input",
        "replay",
        "augment half int8 dnn decoder_layers tile_overlap bands value_range vid_stride skip_still recursive",
    ),
    Conflict("would change the model's input", "replay", "task=detect", unless="model:detect"),
    Conflict("is below the 0.25", "replay", "conf_thres=0.1 per_class_conf=red=0.1", unless="model:classify"),
    Conflict("is not the directory of a run with --save-candidates", "replay", "input:camera"),
    # With the source
    Conflict("needs files, not a live source", "input:camera", "resume ray save_candidates save_mot"),
    Conflict("--save-geojson needs image files", "input:camera", "save_geojson"),
    Conflict("--save-sorted copies files", "input:camera", "save_sorted"),
    Conflict("--start and --end need a video file", "input:camera", "start end"),
    Conflict("--watch needs a directory or a glob pattern", "watch", "input:camera source=list.txt"),
    Conflict("--max-disk is for cameras and --watch", "max_disk", unless="input:camera watch"),
    Conflict("--fps makes a video of images", "fps", unless="input:images"),
    Conflict("need a video or a camera", "input:images", "save_events webhook", unless="fps watch"),
    # With the model
    Conflict("--decoder-layers needs DETR", "decoder_layers", unless="replay"),
    Conflict("label files hold polygons", "model:segment", "save_format", unless="task=detect"),
    Conflict("label files hold the four corners", "model:obb", "save_format"),
    Conflict("oriented boxes are not averaged", "model:obb", "nms_method=merge"),
    Conflict("of --task detect", "task=detect", "model:obb model:classify"),
    Conflict("--augment needs a detection model", "model:classify", "augment"),
    Conflict("a classifier has no boxes to suppress", "model:classify", SUPPRESSION_OPTIONS),
    Conflict(
        "finds no objects",
        "model:classify",
        f"{TRACKING_OPTIONS} tile roi blur save_crop save_coco save_format save_dataset=coco save_events webhook",
    ),
)


def list_expected_errors(options, task, source_type):
    """Return the messages of the conflicts that apply to {name: value} `options`. The command reports any one."""
    terms = {*options, f"model:{task}", f"input:{source_type}"}
    terms |= {f"{name}={item}" for name, value in options.items() for item in value.split()}
    return [
        conflict.message
        for conflict in CONFLICTS
        if terms & {*conflict.first.split()}
        and (not conflict.second or terms & {*conflict.second.split()})
        and not terms & {*conflict.unless.split()}
    ]
