"""The route of YOLOv5's Flask server, with its records and error messages."""

import json

from aiohttp import web

from ..api.hub_processor import HubFrameProcessor
from ..engine.result import Result
from ..sinks.label_formats import round_to_list
from .limits import ApiError
from .service import InferenceService, InvalidImageError, validate_image_integrity
from .uploads import UPLOAD_READER_KEY

PATH_PREFIX = "/v1/object-detection/"
MAX_BODY_BYTES = 16 << 20
UNAUTHORIZED_MESSAGE = "Unauthorized"
ALLOWED_SUFFIXES = ("bmp", "gif", "jpeg", "jpg", "png", "tiff", "webp")
RECORD_KEYS = ("xmin", "ymin", "xmax", "ymax", "confidence", "class", "name")
DECIMAL_PLACES = 10  # the default of pandas' `to_json`


class Yolov5Api:
    def __init__(self, service: InferenceService) -> None:
        self._service = service

    def add_routes(self, router: web.UrlDispatcher) -> None:
        router.add_post(PATH_PREFIX + "{model}", self._handle_detect)

    async def _handle_detect(self, request: web.Request) -> web.Response:
        service = self._service
        service.validate_capacity()
        upload = await request[UPLOAD_READER_KEY].read_upload()
        if not upload.filename:
            raise ApiError(400, "No image file provided")
        if not upload.filename.lower().endswith(tuple(f".{suffix}" for suffix in ALLOWED_SUFFIXES)):
            raise ApiError(400, f"Invalid file type. Allowed types: {', '.join(ALLOWED_SUFFIXES)}")
        if request.match_info["model"] != service.model_name:
            raise ApiError(404, f"Model not found. Available models: {service.model_name}")
        # That server runs the torch.hub model, whose letterbox and rounding differ from detect.py's.
        variant = service.get_variant((), HubFrameProcessor, False)
        try:
            return web.json_response(text=await service.detect(variant, upload, _format_records))
        except InvalidImageError:
            raise ApiError(400, "Invalid image file") from None


def _format_records(result: Result) -> str:
    validate_image_integrity(result)
    detections = result.detections
    columns = [round_to_list(column, DECIMAL_PLACES) for column in (*detections.xyxy.T, detections.confidence)]
    rows = zip(*columns, detections.class_id.tolist(), detections.name, strict=True)
    return json.dumps([dict(zip(RECORD_KEYS, row, strict=True)) for row in rows], separators=(",", ":"))
