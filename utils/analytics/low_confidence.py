"""The boxes that only the tracker receives: below the threshold, outside the regions, or past `--max-det`."""

from dataclasses import replace

import numpy as np

from ..config.options import Options
from ..ops.iou import compute_overlap
from ..postprocess.detections import Detections

TRACKER_MIN_SCORE = 0.1  # the tracker's minimum confidence, as in the ByteTrack paper
MAX_LOW_CONFIDENCE_BOXES = 300  # heuristic: more than a crowded street has
DUPLICATE_IOU_THRESHOLD = 0.7  # heuristic: a rider and a bicycle stay below this


def build_low_confidence_options(options: Options, min_reported_score: float) -> Options:
    """Return the options of the tracker's detection filter. `min_reported_score` is the lowest reported confidence."""
    iou = 0.45 if options.iou_thres is None else options.iou_thres  # even DETR has duplicates at low confidence
    return replace(
        options,
        conf_thres=min(TRACKER_MIN_SCORE, min_reported_score),
        per_class_conf=(),
        nms_method=None,
        iou_thres=iou,
    )


def exclude_reported(detections: Detections, reported: Detections) -> Detections:
    """Return the `detections` that duplicate no `reported` box, without masks, keypoints or corners."""
    iou = compute_overlap(detections.xyxy.T.astype(np.float64)[:, :, None], reported.xyxy.T.astype(np.float64)[:, None])
    rows = np.flatnonzero(iou.max(1, initial=0) <= DUPLICATE_IOU_THRESHOLD)[:MAX_LOW_CONFIDENCE_BOXES]
    return Detections(
        detections.xyxy[rows], detections.confidence[rows], detections.class_id[rows], detections.class_names
    )
