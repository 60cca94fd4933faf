"""POST /v1/detect."""

import io
from functools import partial

from aiohttp import web

from ..engine.engine import Engine
from ..engine.result import ImageRetention, Result
from ..sinks.base import FrameOutput, encode_image
from ..sinks.image_metadata import embed_metadata
from ..sinks.tables import JSON_FORMAT
from ..sources.frame import OutputPaths
from ..sources.images.metadata import read_metadata
from ..visualization.annotator import Annotator
from .limits import ApiError
from .parameters import parse_overrides
from .service import InferenceService
from .uploads import UPLOAD_READER_KEY

NO_OUTPUT_PATHS = OutputPaths("", "", "")
WARNING_HEADER = "X-Image-Warning"


class NativeApi:
    def __init__(self, service: InferenceService) -> None:
        self._service = service
        self._annotator = Annotator(service.engine.options, service.engine.names)

    def add_routes(self, router: web.UrlDispatcher) -> None:
        router.add_post("/v1/detect", self._handle_detect)

    async def _handle_detect(self, request: web.Request) -> web.Response:
        service = self._service
        service.validate_capacity()
        upload = await request[UPLOAD_READER_KEY].read_upload()
        parameters = [(name, text) for name, text in request.query.items() if name != "token"]
        variant = service.get_variant(parse_overrides([*parameters, *upload.fields], service.engine.options))
        if upload.image is None:
            raise ApiError(400, "image: expected an image as the body or as the multipart field 'image', got none")
        if is_jpeg_preferred(request.headers.get("Accept", "")):
            render = partial(_render_jpeg_response, variant, upload.image)
            return await service.detect(variant, upload, render, ImageRetention.ALWAYS)
        return await service.detect(variant, upload, self._build_json_response)

    def _build_json_response(self, result: Result) -> web.Response:
        line = JSON_FORMAT.format_rows(FrameOutput(result, NO_OUTPUT_PATHS, self._annotator))
        return web.json_response(text=line)


def _render_jpeg_response(variant: Engine, source_data: bytes, result: Result) -> web.Response:
    pixels = FrameOutput(result, NO_OUTPUT_PATHS, Annotator(variant.options, variant.names)).get_annotated_image()
    data = encode_image(pixels, ".jpg")
    if not variant.options.blur:
        data = embed_metadata(data, ".jpg", pixels.shape[:2], read_metadata(io.BytesIO(source_data)))
    headers = {WARNING_HEADER: result.error.encode("unicode_escape").decode()} if result.error else {}
    return web.Response(body=bytes(data), content_type="image/jpeg", headers=headers)


def is_jpeg_preferred(accept_header: str) -> bool:
    """Whether an Accept header ranks JPEG above JSON, by quality and then by the specificity of the media range."""
    qualities = {}
    for media_range in accept_header.lower().replace(" ", "").split(","):
        media_type, _, parameters = media_range.partition(";")
        try:
            qualities[media_type] = float(parameters.partition("q=")[2].partition(";")[0] or 1)
        except ValueError:
            continue

    def rank_type(*media_ranges: str) -> tuple[float, int]:
        return next(((qualities[name], -index) for index, name in enumerate(media_ranges) if name in qualities), (0, 0))

    jpeg_rank = rank_type("image/jpeg", "image/*", "*/*")
    return jpeg_rank[0] > 0 and jpeg_rank > rank_type("application/json", "application/*", "*/*")
