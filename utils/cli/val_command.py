"""val.py's options, and scoring each model under each variant of the NMS options and the precision."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

from ..concurrency.cpu_limits import resolve_thread_count
from ..config.class_names import choose_class_names
from ..config.options import NMS_GROUP, Options
from ..core import log
from ..core.errors import UsageError, import_extra
from ..core.redaction import redact_url
from ..engine.engine import Engine, ModelLoader
from ..evaluation.dataset import read_dataset
from ..ops.detection_filter import DetectionFilter
from ..postprocess.filter_factory import build_detection_filter
from ..postprocess.registry import TASK_HANDLERS
from ..postprocess.task_constraints import validate_embedded_thresholds
from ..preprocess.model_interface import ModelLike
from ..quantization import selection
from ..sources.discovery import normalize_source_name
from ..sources.frame import InputItem
from .parser import OptionParser

NMS_OPTIONS = ["conf_thres", "iou_thres", "max_det", "classes", "agnostic_nms"]
NMS_OPTIONS += [field.name for field in fields(Options) if field.metadata["group"] == NMS_GROUP]
NMS_OPTIONS = [name for name in NMS_OPTIONS if name not in ("save_candidates", "replay")]
GENERAL_OPTIONS = "weights source data imgsz device augment half dnn project name exist_ok tile tile_overlap".split()  # noqa: SIM905
GENERAL_OPTIONS += "backend threads batch_size decoder_layers bands value_range int8 calibrate task".split()  # noqa: SIM905
GENERAL_OPTIONS += ["save_report"]
DEFAULT_MAX_DET = 300
DETECTIONS_PER_LABEL = 3  # the ratio of that default to the 100 objects that COCO allows an image
VAL_COMMON_OPTIONS = ["weights", "data", "source", "imgsz", "device"]
VAL_USAGE_EXAMPLES = {
    "Score a model": "--weights best.pt --data dataset.yaml",
    "Compare other settings": "--weights best.pt --data dataset.yaml --versus int8 agnostic-nms",
    "Find the best thresholds for detect.py": "--weights best.pt --data dataset.yaml --suggest",
}
VAL_HELP_OVERRIDES = {
    "weights": "the models to compare",
    "source": "labeled images, if --data does not say where they are",
    "data": "a dataset YAML file, a COCO JSON file, or a directory of class directories",
    "conf_thres": "confidence threshold (default: 0.001)",
    "iou_thres": "NMS IoU threshold (default: 0.6; none for NMS-free models)",
    "max_det": "maximum detections per image (default: 300, or 3 times the highest label count of an image)",
    "calibrate": "images or a video to calibrate int8 on (default: a sample of the scored images)",
    "save_report": "write report.html, a page with the labels beside the predictions",
    "project": "results go to PROJECT/NAME (default: runs/val)",
}


class Precision(NamedTuple):
    """Variants with equal precision are evaluated in one pass over the images."""

    half: bool = False
    int8: bool = False


class EvaluationPass(NamedTuple):
    """One model in one precision, which runs once."""

    model: ModelLike
    options: Options
    variants: dict[int, tuple[str, Options]]  # by variant index: the --versus argument and the resulting options


class EvaluationOptions(NamedTuple):
    """The options that only val.py has."""

    data: str | None = None
    source: str | None = None
    labels: str | None = None
    split: str = "val"
    single_label: bool = False
    suggest: bool = False


def run_validation(description: str, arguments: Sequence[str] | None, load_model: ModelLoader) -> int:
    explicit_options = _build_parser(description).parse_options(arguments)
    variant_texts, calibrate = explicit_options.pop("versus", []), explicit_options.pop("calibrate", None)
    evaluation_options = EvaluationOptions(
        **{name: explicit_options.pop(name) for name in EvaluationOptions._fields if name in explicit_options}
    )
    options = Options(**{"conf_thres": 0.001, "max_det": DEFAULT_MAX_DET, "project": "runs/val", **explicit_options})
    overrides = [("", {}), *((text, _parse_variant(text)) for text in variant_texts)]
    variants = [(text, replace(options, **values)) for text, values in overrides]
    has_max_det = ["max_det" in explicit_options | values for _, values in overrides]
    if calibrate and not any(variant.int8 for _, variant in variants):
        raise UsageError("--calibrate needs --int8 or --versus int8")
    if not (evaluation_options.data or evaluation_options.source or evaluation_options.labels):
        raise UsageError("give --data with a dataset YAML or COCO JSON file, or --source with labeled images")
    for module in ("pycocotools", "scipy", "matplotlib"):
        import_extra(module, "val", "val.py")

    passes = []
    for weights in options.weights:  # load all models first, so that an invalid one fails early
        for precision in dict.fromkeys(_get_precision(variant) for _, variant in variants):
            pass_variants = {
                index: entry for index, entry in enumerate(variants) if _get_precision(entry[1]) == precision
            }
            pass_options = replace(
                pass_variants[min(pass_variants)][1],
                weights=(weights,),
                calibrate=calibrate if precision.int8 else None,
            )
            passes.append(
                EvaluationPass(
                    load_model(pass_options, resolve_thread_count(pass_options.threads)), pass_options, pass_variants
                )
            )
    if any(TASK_HANDLERS[evaluation_pass.model.config.task].is_classifier for evaluation_pass in passes):
        return _evaluate_classifiers(passes, evaluation_options, options)
    return _evaluate_detectors(passes, evaluation_options, options, Options(**explicit_options), has_max_det)


def _build_parser(description: str) -> OptionParser:
    parser = OptionParser(
        description, GENERAL_OPTIONS + NMS_OPTIONS, VAL_HELP_OVERRIDES, VAL_USAGE_EXAMPLES, VAL_COMMON_OPTIONS
    )
    group = parser.add_argument_group("scoring")
    group.add_argument("--labels", metavar="PATH", help="a directory of label files, or a COCO JSON file")
    group.add_argument("--split", help="the dataset YAML's entry to use (default: val)")
    versus_help = 'other precisions or NMS settings to compare, as int8 half agnostic-nms "nms-method soft"'
    group.add_argument("--versus", nargs="+", action="extend", metavar="SETTING", help=versus_help)
    group.add_argument("--single-label", action="store_true", help="one class for each box, as detect.py gives")
    group.add_argument("--suggest", action="store_true", help="search for detect.py's best confidence and NMS flags")
    return parser


def _evaluate_detectors(
    passes: Sequence[EvaluationPass],
    evaluation_options: EvaluationOptions,
    options: Options,
    detect_options: Options,
    has_max_det: Sequence[bool],
) -> int:
    """`detect_options` has detect.py's defaults, from which a suggestion starts.

    `has_max_det` says for each variant whether `--max-det` was given.
    """
    from ..evaluation.prediction import ResultCallback, predict_dataset
    from ..evaluation.report import EvaluationResult, create_output_directory, report_evaluations
    from ..evaluation.review_page import ValidationReport
    from ..evaluation.threshold_search import get_initial_params, get_search_min_score, suggest_thresholds
    from ..evaluation.threshold_trials import NmsEvaluator

    keypoint_shape = next(
        filter(None, (evaluation_pass.model.config.keypoint_shape for evaluation_pass in passes)), None
    )
    dataset = read_dataset(
        evaluation_options.data,
        evaluation_options.source,
        evaluation_options.labels,
        evaluation_options.split,
        keypoint_shape,
    )
    if not any(len(ground_truth.class_ids) for ground_truth in dataset.ground_truths.values()):
        raise UsageError("the dataset has no labeled objects to score against")
    max_label_count = max(len(ground_truth.class_ids) for ground_truth in dataset.ground_truths.values())
    default_max_det = max(DEFAULT_MAX_DET, DETECTIONS_PER_LABEL * max_label_count)
    prepared = []
    for evaluation_pass in passes:
        for _, variant in evaluation_pass.variants.values():
            validate_embedded_thresholds(variant, evaluation_pass.model.config)
        model = _calibrate_pass(evaluation_pass, list(dataset.ground_truths), evaluation_options)
        model_config, names = model.config, Engine(model, evaluation_pass.options).names
        multi_label = model_config.needs_nms and not evaluation_options.single_label
        detection_filters = [
            build_detection_filter(variant, model_config, names, multi_label, default_iou=0.6)
            for _, variant in evaluation_pass.variants.values()
        ]
        initial_params = (
            get_initial_params(detect_options, model_config, names)
            if evaluation_options.suggest and 0 in evaluation_pass.variants
            else None
        )
        # lowers the model's minimum score
        search_filters = (
            [DetectionFilter(len(names), get_search_min_score(initial_params), 1)] if initial_params else []
        )
        prepared.append(
            (
                evaluation_pass,
                Engine(model, evaluation_pass.options, detection_filters + search_filters),
                detection_filters,
                initial_params,
            )
        )

    # Thumbnails are written during the run. Without them, a failed run creates no directory.
    run_directory = create_output_directory(options) if options.save_report else None
    html_report = ValidationReport(run_directory) if run_directory else None
    evaluations, suggestions, has_failures = [], [], False
    for evaluation_pass, engine, detection_filters, initial_params in prepared:
        weights = redact_url(evaluation_pass.options.weights[0])
        max_dets = [
            variant.max_det if has_max_det[index] else default_max_det
            for index, (_, variant) in evaluation_pass.variants.items()
        ]
        classes = dataset.map_model_classes(engine.names)
        evaluator = (
            NmsEvaluator(engine, detect_options, classes[1], get_search_min_score(initial_params))
            if initial_params
            else None
        )
        result_callbacks: list[ResultCallback] = [evaluator.add_result] if evaluator else []
        if html_report:
            result_callbacks.append(html_report.save_thumbnail)
        predictions = predict_dataset(engine, detection_filters, max_dets, dataset, classes, result_callbacks)
        has_failures |= predictions.has_failures
        if 0 in evaluation_pass.variants:
            fp32_samples = None if any(_get_precision(options)) else predictions.samples[0]
        for (title, variant), samples in zip(evaluation_pass.variants.values(), predictions.samples, strict=True):
            if not any((~sample.ground_truth.is_crowd).any() for sample in samples):
                raise UsageError("no labeled objects are left to score against")
            reference = fp32_samples if any(_get_precision(variant)) else None
            evaluations.append(
                EvaluationResult.from_samples(weights, title, engine.model.description, predictions, samples, reference)
            )
        if evaluator and initial_params:
            suggestions.append(suggest_thresholds(weights, evaluator, initial_params))
    agnostic_values = {
        variant.agnostic_nms for evaluation_pass in passes for _, variant in evaluation_pass.variants.values()
    }
    run_directory = run_directory or create_output_directory(options)
    report_evaluations(evaluations, suggestions, run_directory, html_report, len(agnostic_values) > 1)
    return int(has_failures)


def _evaluate_classifiers(
    passes: Sequence[EvaluationPass], evaluation_options: EvaluationOptions, options: Options
) -> int:
    from ..evaluation.classifiers import evaluate_classifier, read_class_directories, report_classifiers

    if any(not TASK_HANDLERS[evaluation_pass.model.config.task].is_classifier for evaluation_pass in passes):
        raise UsageError("classifiers and detectors need different labels: evaluate them in separate runs")
    if (
        evaluation_options.suggest
        or evaluation_options.labels
        or options.classes
        or options.save_report
        or any(len(evaluation_pass.variants) > 1 for evaluation_pass in passes)
    ):
        raise UsageError(
            "a classifier takes no --suggest, --labels, --classes or --save-report, and --versus only int8 or half"
        )
    model_config = passes[0].model.config
    class_names = choose_class_names(model_config.class_names, model_config.class_count, options.data)
    labels = read_class_directories(
        evaluation_options.source or evaluation_options.data, evaluation_options.split, class_names
    )
    results = []
    for evaluation_pass in passes:
        engine = Engine(_calibrate_pass(evaluation_pass, list(labels), evaluation_options), evaluation_pass.options)
        title = evaluation_pass.variants[min(evaluation_pass.variants)][0]
        weights = redact_url(evaluation_pass.options.weights[0])
        results.append({"weights": weights, "setting": title} | evaluate_classifier(engine, labels))
    report_classifiers(results, options)
    return int(any(result["images"] != len(labels) for result in results))


def _get_precision(options: Options) -> Precision:
    return Precision(options.half, options.int8)


def _calibrate_pass(
    evaluation_pass: EvaluationPass, images: Sequence[InputItem], evaluation_options: EvaluationOptions
) -> ModelLike:
    source = normalize_source_name(
        str(evaluation_options.source or evaluation_options.data or evaluation_options.labels)
    )
    calibration = selection.resolve_calibration(evaluation_pass.model, evaluation_pass.options, source, images)
    evaluated_paths = {os.path.realpath(item.label) for item in images} if calibration else set()
    if calibration and (overlap := evaluated_paths.intersection(map(os.path.realpath, calibration.image_labels))):
        log.warning(
            f"int8 was calibrated on {len(overlap)} of the {len(evaluated_paths)} scored images: --calibrate on others"
        )
    return selection.apply_calibration(evaluation_pass.model, calibration)


def _parse_variant(text: str) -> dict[str, Any]:
    try:
        first, *remaining_words = shlex.split(text)
    except ValueError:
        raise UsageError(f'--versus "{text}": expected int8, half or NMS options, as "iou-thres 0.5"') from None
    explicit_options = OptionParser("", [*NMS_OPTIONS, *Precision._fields]).parse_options(
        ["--" + first.lstrip("-"), *remaining_words]
    )
    return (
        explicit_options
        if explicit_options.keys().isdisjoint(Precision._fields)
        else Precision()._asdict() | explicit_options
    )
