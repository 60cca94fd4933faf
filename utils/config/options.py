"""Every option, declared once for the command line, `run` and `Detector`."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_args

from ..core.errors import UsageError
from ..ops.iou import OverlapMetric
from ..ops.nms import NmsMethod
from . import converters
from .converters import (
    ClassRef,
    ClassThresholds,
    Converter,
    NamedShape,
    make_choice_parser,
    make_integer_parser,
    make_number_parser,
    parse_count,
    parse_fraction,
    parse_text,
)
from .ground_planes import parse_ground_planes

SHAPE_OPTIONS = ("roi", "count_line", "ground_plane")  # their values are tuples of `NamedShape`
DATA_DIRECTORY = Path(__file__).parents[2] / "data"
STDIN_SOURCE = "-"
# `--resume` lets these options change, and no others. Weights are compared by their content instead.
RESUME_MUTABLE_OPTIONS = (
    "weights device view_img update project name exist_ok resume trust_cert duration max_frames hide_window "
    "backend threads batch_size ray roll_over max_disk watch json quiet webhook web serve"
)
BLUR_INCOMPATIBLE_OPTIONS = ("visualize", "save_sorted", "save_dataset")


@dataclass(frozen=True)
class OptionGroup:
    """A section of `--help`. Its methods create the `Options` fields listed in that section."""

    title: str

    def add_option(self, default: Any, convert: Converter, metavar: Any, help: str, **argparse: Any) -> Any:
        """Declare an option that `convert` validates. `argparse` holds further arguments of `add_argument`."""
        argparse |= {"help": help, "metavar": metavar}
        return field(default=default, metadata={"group": self, "convert": convert, "argparse": argparse})

    def add_flag(self, help: str) -> Any:
        return self.add_option(False, bool, None, help, action="store_const", const=True)

    def add_choice(self, default: str | None, choices: tuple[str, ...], help: str) -> Any:
        return self.add_option(default, make_choice_parser(*choices), "|".join(choices), help)

    def add_list(self, default: Any, convert: Converter, metavar: str, help: str) -> Any:
        return self.add_option(default, convert, metavar, help, nargs="+")

    def add_repeatable(self, convert: Converter, metavar: str, help: str) -> Any:
        """Declare an option that takes several values and accumulates them when the flag is repeated."""
        return self.add_option((), convert, metavar, help, nargs="+", action="extend")


YOLOV5_GROUP = OptionGroup("other YOLOv5 options")
NMS_GROUP = OptionGroup("non-maximum suppression")
FILES_GROUP = OptionGroup("directories and outputs")
LIVE_GROUP = OptionGroup("video and cameras")
ANALYSIS_GROUP = OptionGroup("tiles, regions and counting")
EVENTS_GROUP = OptionGroup("events and the web page")
RUNTIME_GROUP = OptionGroup("runtime")


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Options:
    """Validated options. None selects a default that depends on the model or the machine.

    Raises:
        UsageError: A value is invalid, or two options conflict.
    """

    weights: tuple[str, ...] = YOLOV5_GROUP.add_list(
        ("yolov5s.pt",),
        converters.parse_paths,
        "PATH",
        "model file, directory or hub id; several make an ensemble (default: yolov5s.pt)",
    )
    source: str = YOLOV5_GROUP.add_option(
        str(DATA_DIRECTORY / "images"),
        parse_text,
        "SOURCE",
        "image, video, directory, glob, list file, URL, camera number, `screen` or - for stdin paths "
        "(default: samples)",
    )
    data: str | None = YOLOV5_GROUP.add_option(None, parse_text, "YAML", "YAML file with the class names")
    imgsz: tuple[int, ...] | None = YOLOV5_GROUP.add_list(
        None,
        converters.parse_image_size,
        "PIXELS",
        "inference size, or height and width (default: the model's, usually 640)",
    )
    conf_thres: float | None = YOLOV5_GROUP.add_option(
        None, parse_fraction, "0-1", "confidence threshold (default: 0.25 for YOLO, 0.7 for DETR)"
    )
    iou_thres: float | None = YOLOV5_GROUP.add_option(
        None, parse_fraction, "0-1", "NMS IoU threshold (default: 0.45; none for NMS-free models)"
    )
    max_det: int = YOLOV5_GROUP.add_option(
        1000, make_integer_parser(0), "N", "maximum detections per image (default: 1000)"
    )
    device: str = YOLOV5_GROUP.add_option(
        "", converters.parse_device, "DEVICE", "cpu, mps, or GPUs such as 0 or 0,1 (default: a GPU if there is one)"
    )
    view_img: bool = YOLOV5_GROUP.add_flag("show results in a window; q stops the run")
    save_txt: bool = YOLOV5_GROUP.add_flag("write label files")
    save_format: int = YOLOV5_GROUP.add_option(
        0, make_integer_parser(0, 1), "0|1", "boxes in label files: 0 for center and size, 1 for corners"
    )
    save_csv: bool = YOLOV5_GROUP.add_flag("write predictions.csv")
    save_conf: bool = YOLOV5_GROUP.add_flag("add confidences to label files")
    save_crop: bool = YOLOV5_GROUP.add_flag("write a crop of each detection")
    nosave: bool = YOLOV5_GROUP.add_flag("write no annotated images or videos")
    classes: tuple[ClassRef, ...] | None = YOLOV5_GROUP.add_list(
        None, converters.parse_class_list, "CLASS", "keep only these class ids or names"
    )
    agnostic_nms: bool = YOLOV5_GROUP.add_flag("class-agnostic NMS: boxes of all classes suppress each other")
    augment: bool = YOLOV5_GROUP.add_flag("also run on flipped and downscaled copies of each image")
    visualize: bool = YOLOV5_GROUP.add_flag("write feature maps, or DETR's attention")
    update: bool = YOLOV5_GROUP.add_flag("strip the optimizer from the weights file afterwards")
    project: str = YOLOV5_GROUP.add_option(
        "runs/detect", parse_text, "PROJECT", "results go to PROJECT/NAME (default: runs/detect)"
    )
    name: str = YOLOV5_GROUP.add_option("exp", parse_text, "NAME", "run name, numbered if it exists (default: exp)")
    exist_ok: bool = YOLOV5_GROUP.add_flag("use PROJECT/NAME even if it exists")
    line_thickness: int | None = YOLOV5_GROUP.add_option(
        None,
        make_integer_parser(0, 1000),
        "PIXELS",
        "line width; 3 gives YOLOv5's style (default or 0: scale with the image)",
    )
    hide_labels: bool = YOLOV5_GROUP.add_flag("draw boxes without text")
    hide_conf: bool = YOLOV5_GROUP.add_flag("draw names without confidences")
    half: bool = YOLOV5_GROUP.add_flag("fp16 on a GPU, bf16 on a CPU that has it")
    dnn: bool = YOLOV5_GROUP.add_flag("run an ONNX file with OpenCV")
    vid_stride: int = YOLOV5_GROUP.add_option(1, parse_count, "N", "use every Nth frame")

    nms_groups: tuple[tuple[ClassRef, ...], ...] = NMS_GROUP.add_repeatable(
        converters.parse_class_groups, "A,B", "classes that suppress each other, such as car,truck,bus cat,dog"
    )
    per_class_conf: ClassThresholds = NMS_GROUP.add_repeatable(
        converters.parse_class_thresholds, "CLASS=0-1", "confidence thresholds by class, such as person=0.5"
    )
    per_class_iou: ClassThresholds = NMS_GROUP.add_repeatable(
        converters.parse_class_thresholds, "CLASS=0-1", "NMS IoU thresholds by class"
    )
    nms_method: NmsMethod | None = NMS_GROUP.add_choice(
        None,
        get_args(NmsMethod),
        "greedy NMS (hard, the default), Gaussian Soft-NMS, DIoU-NMS, or score-weighted box merging",
    )
    nms_overlap: OverlapMetric | None = NMS_GROUP.add_choice(
        None, get_args(OverlapMetric), "intersection over union (default), or over the smaller box for nested boxes"
    )
    save_candidates: bool = NMS_GROUP.add_flag("save the candidate boxes before NMS, for --replay")
    replay: str | None = NMS_GROUP.add_option(
        None, parse_text, "RUN", "use the candidates that a run saved, in place of the model and --source"
    )

    recursive: bool = FILES_GROUP.add_flag("read subdirectories, and mirror them in the results")
    bands: tuple[int, ...] | None = FILES_GROUP.add_list(
        None, converters.parse_bands, "N", "the red, green and blue bands of a TIFF, from 1"
    )
    value_range: tuple[float, ...] | None = FILES_GROUP.add_option(
        None,
        converters.parse_value_range,
        ("LOW", "HIGH"),
        "the values shown as black and white in images deeper than 8 bits (default: each image's own)",
        nargs=2,
    )
    resume: bool = FILES_GROUP.add_flag("continue the run in PROJECT/NAME")
    watch: bool = FILES_GROUP.add_flag("keep processing files as they arrive in the source directory, each once")
    json: bool = FILES_GROUP.add_flag("print a line of JSON for every image or frame, and the log on standard error")
    quiet: bool = FILES_GROUP.add_flag("print only warnings and errors")
    save_json: bool = FILES_GROUP.add_flag("write detections.jsonl: a line for every image or frame")
    save_table: bool = FILES_GROUP.add_flag(
        "write detections.csv and images.csv: a row for every box, and for every image"
    )
    save_coco: bool = FILES_GROUP.add_flag("write coco.json in COCO's results format")
    save_geojson: bool = FILES_GROUP.add_flag(
        "write detections.geojson: polygons for GeoTIFFs, and points for photos with a GPS position"
    )
    save_report: bool = FILES_GROUP.add_flag("write report.html, a page on which to review the results")
    save_dataset: tuple[str, ...] = FILES_GROUP.add_repeatable(
        converters.parse_dataset_formats, "yolo|coco", "write dataset/, with images and labels to train on or correct"
    )
    val_fraction: float = FILES_GROUP.add_option(
        0.2, make_number_parser(0, 0.9), "0-0.9", "the fraction of a dataset's images and videos in val (default: 0.2)"
    )
    renumber_classes: bool = FILES_GROUP.add_flag("give a dataset only the classes of --classes, with ids from 0")
    save_sorted: bool = FILES_GROUP.add_flag("copy the originals to sorted/CLASS/ and sorted/empty/")
    save_empty: bool = FILES_GROUP.add_flag("write label files, empty where nothing is found")
    save_hits_only: bool = FILES_GROUP.add_flag("write annotated images only where something is found")
    show_counts: bool = FILES_GROUP.add_flag("draw the number of detections of each class")
    blur: tuple[ClassRef, ...] | bool = FILES_GROUP.add_option(
        False,
        converters.parse_classes_or_all,
        "CLASS",
        "hide these classes, or all, in every image; add --line-thickness 0 to draw boxes too",
        nargs="*",
    )
    font: str | None = FILES_GROUP.add_option(
        None, parse_text, "FILE", "font for labels (default: one that has the glyphs)"
    )

    fps: float | None = LIVE_GROUP.add_option(
        None, make_number_parser(0.001, 1000), "N", "treat the source's images as the frames of one video, at this rate"
    )
    start: float | None = LIVE_GROUP.add_option(
        None, converters.parse_timestamp, "TIME", "start each video at this time, in seconds or as H:MM:SS"
    )
    end: float | None = LIVE_GROUP.add_option(
        None, converters.parse_timestamp, "TIME", "end each video just before this time"
    )
    camera_size: tuple[int, ...] | None = LIVE_GROUP.add_list(
        None, converters.parse_camera_size, "WxH", "frame size to request from a webcam"
    )
    camera_fps: float | None = LIVE_GROUP.add_option(
        None, make_number_parser(0.01, 1000), "FPS", "frame rate to request from a webcam or the screen"
    )
    rtsp_transport: str = LIVE_GROUP.add_choice("tcp", ("tcp", "udp"), "transport for RTSP streams (default: tcp)")
    trust_cert: str | None = LIVE_GROUP.add_option(
        None, parse_text, "FILE", "PEM certificate to trust, such as a camera's self-signed one"
    )
    duration: float | None = LIVE_GROUP.add_option(
        None, make_number_parser(0.001), "SECONDS", "end the run after this long"
    )
    max_frames: int | None = LIVE_GROUP.add_option(
        None, parse_count, "N", "end the run after this many frames or images"
    )
    skip_still: bool = LIVE_GROUP.add_flag("reuse the last detections while nothing in the frame changes")
    roll_over: float | None = LIVE_GROUP.add_option(
        None,
        make_number_parser(1),
        "SECONDS",
        "rotate recordings and tables at this interval (default: an hour; --watch: a day)",
    )
    max_disk: int | None = LIVE_GROUP.add_option(
        None,
        converters.parse_byte_count,
        "SIZE",
        "disk quota for the run directory, such as 20G; the oldest results are removed",
    )
    hide_window: bool = LIVE_GROUP.add_flag("do not open the window that cameras get by default")

    tile: int | None = ANALYSIS_GROUP.add_option(
        None, make_integer_parser(32, 16_384), "PIXELS", "also run on tiles of this size, at native resolution"
    )
    tile_overlap: float = ANALYSIS_GROUP.add_option(
        0.2, make_number_parser(0, 0.9), "0-0.9", "the fraction of a tile that overlaps its neighbor (default: 0.2)"
    )
    roi: tuple[NamedShape, ...] = ANALYSIS_GROUP.add_repeatable(
        converters.make_shapes_parser("region", 10_000),
        "[NAME=]X,Y,X,Y",
        "keep and count detections inside these rectangles or polygons, in pixels or fractions; "
        "a name such as porch@2 applies only to the second camera",
    )
    track: bool = ANALYSIS_GROUP.add_flag("give objects in video stable ids, count each once, and write tracks.csv")
    count_line: tuple[NamedShape, ...] = ANALYSIS_GROUP.add_repeatable(
        converters.make_shapes_parser("line", 2),
        "[NAME=]X,Y,X,Y",
        "track, count crossings of these lines, and write crossings.csv",
    )
    ground_plane: tuple[NamedShape, ...] = ANALYSIS_GROUP.add_repeatable(
        parse_ground_planes,
        "X,Y,X,Y,X,Y,X,Y WxL",
        "track, and measure speeds: the corners of a rectangle on the ground, in order, and the meters "
        "from the first to the second and from the second to the third",
    )
    save_mot: bool = ANALYSIS_GROUP.add_flag("track, and write mot/NAME.txt for each video in MOTChallenge's format")

    save_events: bool = EVENTS_GROUP.add_flag("write a clip, a snapshot and a line of events.jsonl for each event")
    event_before: float = EVENTS_GROUP.add_option(
        2.0, make_number_parser(0, 60), "SECONDS", "pre-roll before each event (default: 2)"
    )
    event_after: float = EVENTS_GROUP.add_option(
        3.0,
        make_number_parser(0, 300),
        "SECONDS",
        "time without detections that ends an event; included in its clip (default: 3)",
    )
    event_still: float | None = EVENTS_GROUP.add_option(
        None,
        make_number_parser(1),
        "SECONDS",
        "ignore objects that are stationary for this long (default: 20, and never people or animals)",
    )
    webhook: str | None = EVENTS_GROUP.add_option(
        None, parse_text, "URL|FILE", "post each event's start and end as JSON to this URL, or to the URL in this file"
    )
    web: converters.HostPort | None = EVENTS_GROUP.add_option(
        None, converters.parse_host_port, "[HOST:]PORT", "serve a page with live frames and events, and /metrics"
    )
    serve: converters.HostPort | None = EVENTS_GROUP.add_option(
        None, converters.parse_host_port, "[HOST:]PORT", "serve an HTTP detection API instead of reading --source"
    )

    task: str | None = RUNTIME_GROUP.add_choice(
        None,
        ("detect", "segment", "pose", "obb", "classify"),
        "detect computes only the boxes of a mask or pose model, which is faster (default: the model's task)",
    )
    backend: str = RUNTIME_GROUP.add_choice(
        "auto", ("auto", "openvino", "torch"), "inference runtime (default: OpenVINO on a CPU, torch on a GPU)"
    )
    threads: int | None = RUNTIME_GROUP.add_option(
        None, parse_count, "N", "maximum CPU cores to use (default: all available)"
    )
    batch_size: int | None = RUNTIME_GROUP.add_option(
        None, converters.parse_batch_size, "N", "maximum images per forward pass (default: auto)"
    )
    int8: bool = RUNTIME_GROUP.add_flag("quantize to int8 on a CPU, calibrating on first use")
    calibrate: str | None = RUNTIME_GROUP.add_option(
        None, parse_text, "SOURCE", "images, a video or a run's calibration.json for --int8 (default: the source)"
    )
    decoder_layers: int | None = RUNTIME_GROUP.add_option(
        None, parse_count, "N", "stop DETR's or RT-DETR's decoder after this many layers"
    )
    ray: str | None = RUNTIME_GROUP.add_option(
        None,
        converters.parse_ray_address,
        "ADDRESS",
        "distribute the files over a Ray cluster, or without ADDRESS over a local instance",
        nargs="?",
        const="local",
    )

    def __post_init__(self) -> None:
        for name in self.__dataclass_fields__:
            object.__setattr__(self, name, self.convert_value(name, getattr(self, name)))
        if self.int8 and self.half:
            raise UsageError("--int8 and --half select different precisions: choose one")
        for name in BLUR_INCOMPATIBLE_OPTIONS:
            if self.blur and getattr(self, name, None):
                raise UsageError(
                    f"--blur cannot be combined with {format_flag(name)}, whose files would expose the blurred objects"
                )
        if self.end is not None and self.end <= (self.start or 0):
            raise UsageError(f"--end: expected a time after the start at {self.start or 0:g}s, got {self.end:g}s")
        if self.replay == "":  # for example from an unset shell variable
            raise UsageError("--replay: expected the directory of a run with --save-candidates, got an empty string")
        if self.fps and self.has_dynamic_inputs:
            raise UsageError("--fps needs all the frames at the start, which --watch and --source - do not give")
        if self.fps and self.save_sorted:
            raise UsageError("--save-sorted sorts whole files, and with --fps the images are frames: choose one")
        if self.replay and self.has_dynamic_inputs:
            raise UsageError(
                "--replay has candidates only for the files of the saved run, not for --watch or --source -"
            )
        if self.replay and (
            conflicts := [option for option in ("save_candidates", "visualize", "update") if getattr(self, option)]
        ):
            raise UsageError(f"{format_flag(conflicts[0])} needs the model, which --replay does not run")
        if self.calibrate and not self.int8 and not self.replay:
            raise UsageError("--calibrate needs --int8")

    @classmethod
    def convert_value(cls, name: str, value: Any) -> Any:
        """Validate `value` and convert it to the type of the field `name`. None gives the field's default.

        Raises:
            UsageError: `value` is invalid. The message names the flag.
        """
        option_field = cls.__dataclass_fields__[name]
        try:
            return option_field.default if value is None else option_field.metadata["convert"](value)
        except ValueError as error:
            raise UsageError(f"{format_flag(name)}: {error}") from None

    @property
    def has_dynamic_inputs(self) -> bool:
        """Whether inputs can be added while the run is in progress."""
        return self.watch or self.source == STDIN_SOURCE

    @property
    def uses_tracking(self) -> bool:
        return self.track or self.save_mot or bool(self.count_line or self.ground_plane)

    @property
    def roll_over_seconds(self) -> float:
        return self.roll_over or (86_400 if self.watch else 3600)

    def get_result_options(self) -> dict[str, Any]:
        """Return the options that affect results, which must be unchanged on `--resume`."""
        return {
            option.name: getattr(self, option.name)
            for option in fields(self)
            if option.name not in RESUME_MUTABLE_OPTIONS.split()
        }
