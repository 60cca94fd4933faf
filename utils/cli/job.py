"""One run of the command, from options to a finished run directory."""

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..analytics.regions import validate_camera_references
from ..analytics.tracking import is_tracking_enabled
from ..concurrency.signals import handle_stop_signals
from ..config.options import STDIN_SOURCE, Options, format_flag
from ..core import log
from ..core.errors import OutputError, UsageError, import_extra
from ..core.text import format_count
from ..distributed.process_planning import QueryFreeBytes, plan_worker_devices
from ..distributed.sharding import WorkerConfig, parse_gpu_ids
from ..engine.engine import Engine, ModelLoader, choose_concurrency
from ..engine.fast_paths import choose_bulk_paths
from ..journal.journal import Journal
from ..postprocess.task_constraints import validate_task_options
from ..quantization import selection
from ..sinks.dataset.paths import add_existing_formats
from ..sinks.display import WindowViewer, get_display_error
from ..sinks.factory import OutputPlan
from ..sinks.totals import TRACKS_TABLE
from ..sinks.writer import build_model_info, write_results
from ..sources.discovery import InputListing, list_inputs, normalize_source_name
from ..sources.frame import InputItem
from ..sources.incoming import DirectoryWatcher, read_stdin_inputs, validate_watch_source
from ..sources.reader import FrameReader
from ..storage.run_directory import RunDirectory, claim_managed_directories, create_run_directory
from ..visualization.fonts import validate_font
from .input_feeder import InputFeeder, find_previous_watch_run
from .observers import RunObservers
from .progress import ProgressReporter, StdoutWriter, Summary
from .run_manifest import build_run_manifest, restore_default_iou, save_calibration

if TYPE_CHECKING:
    from ..distributed.gpu_processes import ProcessPool
    from ..distributed.ray_cluster import RayWorkerPool


def validate_source_options(options: Options, listing: InputListing) -> None:
    """Raise UsageError if `options` conflict with each other or with the inputs in `listing`."""
    if listing.is_live and (options.resume or options.ray):
        raise UsageError(f"{'--resume' if options.resume else '--ray'} needs files, not a live source")
    if listing.is_live and (options.save_candidates or options.save_mot):
        flag = "--save-mot" if options.save_mot else "--save-candidates"
        raise UsageError(f"{flag} needs files, not a live source: record it first")
    if options.ray and (options.view_img or options.max_frames or listing.has_dynamic_inputs):
        raise UsageError("--ray cannot be combined with --view-img, --max-frames, --watch or --source -")
    for name in ("val_fraction", "renumber_classes"):
        if not options.save_dataset and getattr(options, name) != getattr(Options, name):
            raise UsageError(f"{format_flag(name)} needs --save-dataset")
    if options.renumber_classes and not options.classes:
        raise UsageError("--renumber-classes needs --classes")
    if options.save_sorted and listing.is_live:
        raise UsageError("--save-sorted copies files, and this source is live")
    if options.max_disk and not (listing.is_live or options.watch):
        raise UsageError("--max-disk is for cameras and --watch, and this source is not live")
    if options.int8 and (options.ray or len(parse_gpu_ids(options.device)) > 1) and options.device not in ("", "cpu"):
        raise UsageError("--int8 is for CPUs: on a GPU use --half")
    if options.save_geojson:
        if listing.is_live:
            raise UsageError("--save-geojson needs image files, not a live source")
        import_extra("rasterio", "geo", "--save-geojson")
    validate_camera_references(options, listing.inputs)
    if options.font:
        validate_font(options.font)


def log_option_warnings(engine: Engine, listing: InputListing) -> None:
    """Warn about ineffective or adjusted options. Call after validation, so that a usage error is the only output."""
    if is_tracking_enabled(engine.options) and {item.media_type for item in listing.inputs} == {"image"}:
        log.warning("--track and the options that imply it work on videos and cameras, and this source has only images")
    if (engine.options.start or engine.options.end) and {item.media_type for item in listing.inputs} == {"image"}:
        log.warning("--start and --end apply to videos, and this source has only images")
    requested_size, model_config, (height, width) = engine.options.imgsz, engine.model.config, engine.input_size
    if (
        requested_size
        and model_config.resize_mode != "short side"
        and engine.input_size != (requested_size[0], requested_size[-1])
    ):
        reason = "the export has one size" if model_config.has_fixed_size else f"the stride is {model_config.stride}"
        log.warning(f"--imgsz becomes {height} {width}, since {reason}")
    if engine.options.conf_thres is None and model_config.conf_thres == model_config.embedded_conf_thres > 0:
        log.info(f"Using --conf-thres {model_config.conf_thres:g}, which is fixed in the export")
    if not requested_size and model_config.trained_size and model_config.trained_size != engine.input_size:
        trained_size = " ".join(map(str, dict.fromkeys(model_config.trained_size)))
        log.warning(f"the model was trained at --imgsz {trained_size}, and runs at {height} as in YOLOv5")


class DetectionJob:
    """One detection run. The constructor validates sources, options and model before any run directory is created."""

    def __init__(
        self,
        options: Options,
        load_model: ModelLoader,
        explicit_options: Collection[str] = (),
        config_type: Any = None,
        query_free_gpu_bytes: QueryFreeBytes = lambda device_index: 0,
    ) -> None:
        """List the inputs and load the model.

        Args:
            options: The options of the run.
            load_model: Loads the model for the given options and concurrency.
            explicit_options: For `--replay`, the names of the options that the user set.
            config_type: For `--replay`, the class of the stored model configuration.
            query_free_gpu_bytes: Maps a GPU index to its free memory in bytes.

        Raises:
            UsageError: An option is invalid for the source or the model.
        """
        self._requested_directory = Path(os.path.expanduser(options.project), options.name)
        self._excluded_directories = [
            str(self._requested_directory),
            str(self._requested_directory.parent),
        ]  # excluded from input discovery
        self._is_resuming = options.resume
        if options.watch:
            validate_watch_source(options.source)
            previous_directory = find_previous_watch_run(
                self._requested_directory, normalize_source_name(options.source)
            )
            if previous_directory and not (options.exist_ok or options.resume):
                self._requested_directory, self._is_resuming = previous_directory, True
        elif options.max_disk and not (options.exist_ok or options.resume):
            # A new directory at each restart would multiply the cap.
            previous_directory = find_previous_watch_run(
                self._requested_directory, normalize_source_name(options.source), "max_disk"
            )
            if previous_directory:
                self._requested_directory, options = previous_directory, replace(options, exist_ok=True)
        self._listing = InputListing([], options.recursive)
        if options.replay:
            from ..replay.saved_run import SavedRun

            saved_run = SavedRun(options, explicit_options, self._excluded_directories, config_type)
            options, load_model, self._listing = saved_run.options, saved_run.model.load, saved_run.listing
        elif not options.has_dynamic_inputs:
            as_sequence = bool(options.fps)
            self._listing = list_inputs(
                options.source,
                options.recursive,
                self._excluded_directories,
                options.trust_cert,
                options.duration,
                as_sequence,
            )
        if self._is_resuming:
            options = restore_default_iou(options, self._requested_directory)
        if options.save_dataset and (options.exist_ok or self._is_resuming):
            options = add_existing_formats(options, self._requested_directory)
        self._options, self._load_model = options, load_model
        validate_source_options(options, self._listing)
        self._observers = RunObservers(options, self._listing)
        self._concurrency = choose_concurrency(self._listing.inputs, options)
        self._process_pool: ProcessPool | None = None
        if devices := plan_worker_devices(options, self._listing, query_free_gpu_bytes):
            from ..distributed import gpu_processes

            self._process_pool = gpu_processes.ProcessPool(devices, uses_torch=options.device != "cpu")
        # With workers, this process only validates and describes the model, and may have no GPU.
        model = load_model(
            replace(options, device="cpu") if options.ray or self._process_pool else options, self._concurrency
        )
        validate_task_options(options, model.config.task)
        stored_calibration = (
            selection.find_stored_calibration(self._requested_directory, normalize_source_name(options.source))
            if self._is_resuming
            else None
        )
        self._calibration = selection.resolve_calibration(
            model, options, normalize_source_name(options.source), self._listing.files, stored_calibration
        )
        self._engine = Engine(selection.apply_calibration(model, self._calibration), options)
        self._outputs = OutputPlan.from_options(options, model.config, self._listing)
        needs_images = (
            options.view_img
            or options.save_sorted
            or options.save_geojson
            or any(sink_class.uses_pixels for sink_class in self._outputs.sink_classes)
        )
        if options.replay and needs_images:
            saved_run.validate_inputs_exist()
        log_option_warnings(self._engine, self._listing)

    def run(self, write_stdout: StdoutWriter | None = None) -> Summary:
        """Process all inputs and return the summary. `write_stdout` receives the lines of `--json`."""
        options, engine, outputs, listing = self._options, self._engine, self._outputs, self._listing
        with ExitStack() as stack:
            reader = stack.enter_context(FrameReader(options, engine.cpu_limiter, log.info))
            if listing.is_live:
                reader.add_inputs(listing.inputs, is_last=True)
            workers = self._start_workers(stack)
            input_batches: Iterable[list[InputItem]] = ()
            if options.source == STDIN_SOURCE:  # validate the first batch before creating the run directory
                stdin_batches = read_stdin_inputs(options, self._excluded_directories)
                input_batches = itertools.chain([next(stdin_batches)], stdin_batches)
            signals = stack.enter_context(handle_stop_signals(reader.stop))
            is_one_url = len(listing.inputs) == 1 and listing.inputs[0].address and not listing.is_live
            if is_one_url and not (workers or options.resume or options.replay):
                reader.download_input(listing.inputs[0])  # fail before creating the run directory
            display = self._open_display(reader.stop, stack)

            run_directory, journal = self._open_run_directory(stack)
            pending, resumed_totals = journal.begin_run(listing.inputs, self._is_resuming)
            if self._calibration:
                save_calibration(self._calibration, run_directory)
            outputs.create_directories(run_directory, engine.options, build_model_info(engine))
            viewers = self._observers.open(reader, run_directory, stack, signals) + ([display] if display else [])
            if options.watch:
                input_batches = DirectoryWatcher(
                    options, [*self._excluded_directories, str(run_directory.path)], reader.wait_for_stop
                )
                log.info(f"Watching {options.source}; results go to {run_directory.path}")
            progress = ProgressReporter(listing, reader.cameras, options.watch, TRACKS_TABLE in outputs.table_names)
            feeder = InputFeeder(reader, journal, progress, write_stdout, options.watch)
            feeder.register_inputs(listing.inputs, pending, resumed_totals)
            if workers:
                records = workers.process_inputs(pending, reader, outputs, run_directory)
            else:
                if not (listing.is_live or listing.has_dynamic_inputs):
                    engine.prepare_for_inputs(pending)
                    reader.add_inputs(pending, is_last=True)
                records = write_results(engine, reader, self._concurrency, outputs, run_directory, viewers)
            records = self._observers.publish_events(records)
            feeder_context = feeder.feed_in_background(input_batches) if listing.has_dynamic_inputs else nullcontext()
            quota_context = _enforce_disk_quota(run_directory, options, reader.stop, journal, progress)
            with quota_context, _finalize_on_exit(journal, progress), closing(records), feeder_context:
                for batch in records:
                    feeder.commit_records(batch)
            if journal.preserved_input_count:
                log.info(
                    f"Kept the earlier results of {format_count(journal.preserved_input_count, 'input')}, "
                    "since this run got less far"
                )
            journal.log_preserved_files()
            progress.log_totals(engine, (workers or engine.model).description, run_directory.path, outputs.output_types)
            summary = progress.build_summary(run_directory.path, signals)  # a later Ctrl-C only closes the dashboard
            self._observers.wait_for_viewers(signals)
        return replace(summary, failed=summary.failed | self._observers.get_errors())

    def _start_workers(self, stack: ExitStack) -> "RayWorkerPool | ProcessPool | None":
        if not (self._options.ray or self._process_pool):
            return None
        fast_paths = choose_bulk_paths(self._listing.inputs)
        worker_config = WorkerConfig(self._options, self._engine.model.weight_digests, self._calibration, fast_paths)
        if self._process_pool:
            stack.enter_context(closing(self._process_pool)).load_model(worker_config)
            return self._process_pool
        from ..distributed.ray_cluster import RayWorkerPool

        return stack.enter_context(closing(RayWorkerPool(worker_config, self._load_model)))

    def _open_display(self, on_quit: Callable[[], None], stack: ExitStack) -> WindowViewer | None:
        is_camera = self._listing.is_live and not self._listing.inputs[0].label.startswith("screen")
        if not (self._options.view_img or (is_camera and not self._options.hide_window)):
            return None
        if error_message := get_display_error():
            log.warning(f"{error_message}, so no window is shown")
            return None
        return stack.enter_context(closing(WindowViewer(on_quit)))

    def _is_source_in_run_directory(self) -> bool:
        return Path(normalize_source_name(self._options.source)).is_relative_to(
            os.path.realpath(self._requested_directory)
        )

    def _open_run_directory(self, stack: ExitStack) -> tuple[RunDirectory, Journal]:
        options, engine = self._options, self._engine
        reuses_directory = options.exist_ok or self._is_resuming
        if options.watch and reuses_directory and self._is_source_in_run_directory():
            raise UsageError(f"{options.source}: --watch would find its own results there; choose another --name")
        path, existed = create_run_directory(self._requested_directory, reuses_directory)
        if options.resume and not (existed or options.watch):
            log.warning(f"{path} has no run to resume, so this one starts there")
        option_paths = [os.path.abspath(value) for value in (options.source, options.data, options.font) if value]
        input_paths = (item.label for item in self._listing.files if item.address is None)
        run_directory = RunDirectory(path, existed, itertools.chain(option_paths, input_paths))
        claim_managed_directories(run_directory, self._outputs.output_types)
        run_manifest = build_run_manifest(engine, self._calibration)
        journal = Journal(
            run_directory,
            self._outputs.output_types,
            run_manifest,
            engine.options,
            build_model_info(engine),
            reuses_directory or options.watch or bool(options.max_disk),
        )
        return run_directory, stack.enter_context(closing(journal))


@contextmanager
def _enforce_disk_quota(
    run_directory: RunDirectory,
    options: Options,
    stop_run: Callable[[], None],
    journal: Journal,
    progress: ProgressReporter,
) -> Iterator[None]:
    if not options.max_disk:
        yield
        return
    from ..journal.disk_quota import DiskQuota

    try:
        with DiskQuota(run_directory, options.max_disk, stop_run).enforce_in_background():
            yield
    except OutputError:  # the quota's last check follows the end of the run, since it must count the final tables
        with suppress(OutputError):
            journal.write_run_status(progress.build_run_status(failed=True))
        raise


@contextmanager
def _finalize_on_exit(journal: Journal, progress: ProgressReporter) -> Iterator[None]:
    try:
        with closing(progress):
            yield
    except BaseException:
        with suppress(OutputError):  # report the original error
            journal.finish_run(progress.build_run_status(failed=True))
        raise
    journal.finish_run(progress.build_run_status())
