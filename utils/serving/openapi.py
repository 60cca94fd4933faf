"""The OpenAPI 3.1 document of a running server."""

from typing import Any, get_args

from ..config.options import Options
from ..core.version import VERSION
from ..engine.engine import Engine
from ..ops.iou import OverlapMetric
from ..ops.nms import NmsMethod
from ..server.access import AccessControl
from . import deepstack_api, yolov5_api
from .limits import MAX_OPTION_VALUES
from .parameters import REQUEST_OPTIONS, get_option_maximum, is_list_option
from .service import InferenceService

Schema = dict[str, Any]

STRING: Schema = {"type": "string"}
NUMBER: Schema = {"type": "number"}
INTEGER: Schema = {"type": "integer"}
BOOLEAN: Schema = {"type": "boolean"}
FRACTION = NUMBER | {"minimum": 0, "maximum": 1}
BINARY = STRING | {"format": "binary"}
ITEM_SCHEMAS: dict[str, Schema] = {  # of one value; the other options take strings
    "conf_thres": FRACTION,
    "iou_thres": FRACTION,
    "max_det": INTEGER | {"minimum": 0},
    "agnostic_nms": BOOLEAN,
    "nms_method": STRING | {"enum": get_args(NmsMethod)},
    "nms_overlap": STRING | {"enum": get_args(OverlapMetric)},
    "imgsz": INTEGER | {"minimum": 1},
    "tile": INTEGER | {"minimum": 32},
    "tile_overlap": FRACTION | {"maximum": 0.9},
    "bands": INTEGER | {"minimum": 1},
    "value_range": NUMBER,
}
ACCESS_ERRORS = {401: "The token is missing or wrong.", 403: "The Host or Origin header is not allowed."}
DETECTION_ERRORS = ACCESS_ERRORS | {
    400: "The image, a parameter or the body is invalid.",
    404: "The server has no model of this name.",
    408: "The body did not arrive before the timeout.",
    413: "The body has too many bytes, or the image too many pixels.",
    503: "The server is overloaded, starting or stopping.",
}
SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "basic": {"type": "http", "scheme": "basic"},
    "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
    "query": {"type": "apiKey", "in": "query", "name": "token"},
}


def _build_array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _build_object(required: Schema, **optional: Schema) -> Schema:
    return {"type": "object", "required": list(required), "properties": required | optional}


def _build_content(schemas_by_media_type: dict[str, Schema]) -> Schema:
    return {"content": {media_type: {"schema": schema} for media_type, schema in schemas_by_media_type.items()}}


NUMBERS = _build_array(NUMBER)
DETECTION = _build_object(
    {"box": NUMBERS | {"description": "x1, y1, x2, y2"}, "confidence": FRACTION, "class": INTEGER, "name": STRING},
    area=NUMBER,
    polygons=_build_array(NUMBERS),
    keypoints=_build_array(NUMBERS),
    corners=_build_array(NUMBERS),
    xywhr=NUMBERS,
    regions=_build_array(STRING),
)
RESULT = _build_object(
    {
        "source": STRING | {"description": "The multipart filename, if any"},
        "frame": {"type": "null"},
        "time": {"type": "null"},
        "width": INTEGER,
        "height": INTEGER,
        "detections": _build_array(DETECTION),
        "counts": {"type": "object", "additionalProperties": INTEGER},
    },
    capped=BOOLEAN,
    error=STRING | {"description": "Present if only a part of the file was used"},
)
YOLOV5_RESULT = _build_array(
    _build_object(dict.fromkeys(yolov5_api.RECORD_KEYS, NUMBER) | {"class": INTEGER, "name": STRING})
)
PREDICTION = _build_object({"confidence": FRACTION, "label": STRING} | dict.fromkeys(deepstack_api.BOX_KEYS, INTEGER))
DEEPSTACK_RESULT = _build_object(
    {"success": BOOLEAN, "predictions": _build_array(PREDICTION), "count": INTEGER, "message": STRING}
    | dict.fromkeys(("inferenceMs", "processMs", "analysisRoundTripMs", "duration"), INTEGER)
)
ERROR = _build_object({"error": STRING}, success=BOOLEAN, code=INTEGER)


def _build_operation(
    summary: str, schema: Schema, errors: dict[int, str] = ACCESS_ERRORS, media_type: str = "application/json"
) -> Schema:
    responses: Schema = {"200": {"description": summary, **_build_content({media_type: schema})}}
    for status, description in errors.items():
        responses[str(status)] = {"description": description, **_build_content({"application/json": ERROR})}
    if 503 in errors:
        responses["503"]["headers"] = {"Retry-After": {"required": True, "schema": INTEGER}}
    return {"summary": summary, "responses": responses}


def _build_upload_operation(summary: str, schema: Schema, parameters: list[Schema], **form_fields: Schema) -> Schema:
    body = _build_content({"multipart/form-data": _build_object({"image": BINARY}, **form_fields)})
    operation = _build_operation(summary, schema, DETECTION_ERRORS)
    return operation | {"parameters": parameters, "requestBody": {"required": True, **body}}


def _build_query_parameter(name: str, engine: Engine) -> Schema:
    schema = dict(ITEM_SCHEMAS.get(name, STRING))
    if name in MAX_OPTION_VALUES:
        schema["maximum"] = get_option_maximum(name, engine.options)
    defaults = engine.detection_filter if name in ("conf_thres", "iou_thres") else engine.options
    if is_list_option(name):
        schema = _build_array(schema)
    elif (default := getattr(defaults, name)) is not None:
        schema["default"] = default
    description = Options.__dataclass_fields__[name].metadata["argparse"]["help"]
    return {"name": name, "in": "query", "description": description, "schema": schema}


def build_openapi_document(service: InferenceService, access: AccessControl) -> Schema:
    """The parameters' defaults are this server's. The page reads them, and the `x-` fields of `info`."""
    query = [_build_query_parameter(name, service.engine) for name in REQUEST_OPTIONS]
    model = [{"name": "model", "in": "path", "required": True, "schema": STRING | {"enum": [service.model_name]}}]
    detect = _build_upload_operation("A line of detections.jsonl, or by Accept the annotated image", RESULT, query)
    detect["requestBody"]["content"]["application/octet-stream"] = {"schema": BINARY}
    detect["responses"]["200"]["content"]["image/jpeg"] = {"schema": BINARY}
    form = {"min_confidence": FRACTION, "api_key": STRING}
    summary = "DeepStack's and CodeProject.AI's predictions"
    list_models = _build_operation("The model's name", _build_object({"models": _build_array(STRING)}))
    status = _build_operation("CodeProject.AI's status check", _build_object({"success": BOOLEAN}))
    health = _build_operation("Readiness", _build_object({"status": STRING}), {503: "Starting or stopping."})
    paths = {
        "/v1/detect": {"post": detect},
        "/v1/object-detection/{model}": {"post": _build_upload_operation("YOLOv5's records", YOLOV5_RESULT, model)},
        "/v1/vision/detection": {"post": _build_upload_operation(summary, DEEPSTACK_RESULT, [], **form)},
        "/v1/vision/custom/list": {"get": list_models, "post": list_models},
        "/v1/vision/custom/{model}": {"post": _build_upload_operation(summary, DEEPSTACK_RESULT, model, **form)},
        **dict.fromkeys(deepstack_api.STATUS_PATHS, {"get": status}),
        "/health": {"get": health | {"security": []}},
        "/metrics": {"get": _build_operation("Prometheus metrics", STRING, media_type="text/plain")},
    }
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "lookonce",
            "version": VERSION,
            "x-model": service.model_name,
            "x-task": service.engine.model.config.task,
            "x-token-variable": access.token_env_var,
        },
        "paths": paths,
        "components": {"securitySchemes": SECURITY_SCHEMES},
        "security": [{name: []} for name in SECURITY_SCHEMES] if access.token else [],
    }
