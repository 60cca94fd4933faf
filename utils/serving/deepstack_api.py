"""DeepStack's object detection routes, with the fields and status routes that CodeProject.AI adds."""

import time
from typing import Any

from aiohttp import web

from ..config.converters import parse_fraction
from ..core.version import VERSION
from ..engine.result import Result
from ..sinks.tables import build_detection_records
from .limits import ApiError
from .service import InferenceService, validate_image_integrity
from .uploads import UPLOAD_READER_KEY

PATH_PREFIX = "/v1/vision/"
STATUS_PATHS = ("/v1/server/status/ping", "/v1/status/ping", "/v1/status/updateavailable")
UNAUTHORIZED_MESSAGE = "Incorrect api key"
DEFAULT_MIN_CONFIDENCE = 0.4  # of both servers
BOX_KEYS = ("x_min", "y_min", "x_max", "y_max")


class DeepStackApi:
    def __init__(self, service: InferenceService) -> None:
        self._service, accelerator = service, service.engine.model.accelerator
        device = "GPU" if accelerator and accelerator.is_gpu else "CPU"
        self._common_fields = {
            "success": True,
            "code": 200,
            "moduleId": "lookonce",
            "moduleName": "lookonce",
            "inferenceDevice": device,
            "executionProvider": device,
            "canUseGPU": device == "GPU",
        }

    def add_routes(self, router: web.UrlDispatcher) -> None:
        router.add_post(PATH_PREFIX + "detection", self._handle_detect)
        router.add_post(PATH_PREFIX + "custom/list", self._handle_list)
        router.add_get(PATH_PREFIX + "custom/list", self._handle_list)
        router.add_post(PATH_PREFIX + "custom/{model}", self._handle_detect)
        for path in STATUS_PATHS:
            router.add_get(path, self._handle_status)

    async def _handle_list(self, request: web.Request) -> web.Response:
        return web.json_response(self._common_fields | {"command": "list-custom", "models": [self._service.model_name]})

    async def _handle_status(self, request: web.Request) -> web.Response:
        return web.json_response({"success": True, "code": 200, "message": VERSION, "updateAvailable": False})

    async def _handle_detect(self, request: web.Request) -> web.Response:
        service, start_time = self._service, time.monotonic()
        service.validate_capacity()
        upload = await request[UPLOAD_READER_KEY].read_upload()
        if (model_name := request.match_info.get("model", service.model_name)) != service.model_name:
            raise ApiError(404, f"model: expected {service.model_name!r}, got {model_name!r}")
        if upload.image is None:
            raise ApiError(400, "No valid image file found")
        variant = service.get_variant((("conf_thres", self._parse_min_confidence(upload.get_field("min_confidence"))),))
        fields = await service.detect(variant, upload, _build_result_fields)
        elapsed_ms = round((time.monotonic() - start_time) * 1000)
        fields |= dict.fromkeys(("processMs", "analysisRoundTripMs", "duration"), elapsed_ms)
        fields["command"] = "custom" if "model" in request.match_info else "detect"
        return web.json_response(self._common_fields | fields)

    def _parse_min_confidence(self, text: str) -> float:
        engine = self._service.engine
        default = DEFAULT_MIN_CONFIDENCE if engine.options.conf_thres is None else engine.options.conf_thres
        try:
            threshold = parse_fraction(text.replace(",", ".") or default)  # a client may use its locale's decimal mark
        except ValueError as error:
            raise ApiError(400, f"min_confidence: {error}") from None
        return max(threshold, engine.model.config.embedded_conf_thres)


def _build_result_fields(result: Result) -> dict[str, Any]:
    validate_image_integrity(result)
    predictions = [
        {"confidence": record["confidence"], "label": record["name"]}
        | dict(zip(BOX_KEYS, map(round, record["box"]), strict=True))
        for record in build_detection_records(result.detections, with_shapes=False)
    ]
    labels = ", ".join(result.detections.counts())
    return {
        "predictions": predictions,
        "count": len(predictions),
        "message": f"Found {labels}" if predictions else "No objects found",
        "inferenceMs": round(result.timing.inference * 1000),
    }
