"""Resolving `--weights` to a local path: a file, an official name, a URL or a Hugging Face hub id."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ..errors import ModelError
from ..files import get_cache_directory
from .releases import DARKNET_CFG_URL, find_release_url

HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")
WEIGHTS_SUFFIXES = (
    ".pt", ".pth", ".onnx", ".xml", ".bin", ".safetensors", ".torchscript", ".engine", ".weights", ".tflite", "_model",
)  # fmt: skip
DETR_WEIGHTS_FILENAMES = ("model.safetensors", "pytorch_model.bin")
SUPPORTED_DETR_CONFIG = {"model_type": "detr", "activation_function": "relu", "position_embedding_type": "sine"}
CA_BUNDLE_ENV_VAR = "SSL_CERT_FILE"
MAX_FILENAME_LENGTH = 60  # characters of up to 4 bytes, within the usual limit of 255 bytes
PROBE_TIMEOUT_SECONDS = 5  # enough for a handshake
MAX_HUB_TIMEOUT_SECONDS = 24 * 3600


def resolve_weights_path(weights: str) -> Path:
    """Return the local file or directory for `weights`, downloading it if necessary. Raises ModelError on failure."""
    path = Path(os.path.expanduser(weights))
    if os.path.exists(path) and weights:
        return path
    if weights.startswith("hf://"):
        return _resolve_hub_weights(weights)
    if url_match := re.fullmatch(r"(?is)(https?):/+(.*)", weights):  # `Path` collapses the double slash
        return _resolve_url_weights(f"{url_match[1]}://{url_match[2]}")
    if path.parent in (Path(), Path("weights")) and (release_url := find_release_url(path.name)):
        return _resolve_official_weights(path.name, release_url)
    if HUB_ID_PATTERN.fullmatch(weights) and not weights.endswith(WEIGHTS_SUFFIXES) and not path.parent.is_dir():
        return _resolve_hub_weights(weights)
    raise ModelError(f"{weights}: no such weights file")


def _resolve_official_weights(name: str, release_url: str) -> Path:
    cache_directory = get_cache_directory() / "weights"
    for directory in (Path(), Path("weights"), Path(__file__).parents[2] / "weights", cache_directory):
        if os.path.isfile(directory / name):
            return directory / name
    mirror_url = os.environ.get("LOOKONCE_WEIGHTS_URL", "").rstrip("/")
    target = _choose_download_directory(cache_directory, Path()) / name
    try:
        if target.suffix == ".weights":
            _download_cfg(f"{mirror_url or DARKNET_CFG_URL}/{target.stem}.cfg", target)
        _download_url(f"{mirror_url or release_url}/{name}", target, expects_zip=target.suffix == ".pt")
    except ModelError as error:
        raise ModelError(
            f"{name}: {error}. Put the file in the working directory, weights/ or {cache_directory}, "
            "or try --weights facebook/detr-resnet-50"
        ) from None
    return target


def _resolve_url_weights(url: str) -> Path:
    """Each URL has its own cache directory, since many share a file name such as best.pt."""
    location, separator, query = url.partition("#")[0].partition("?")
    url_path = location.partition("://")[2].partition("/")[2]
    name = re.sub(r"[^\w.-]", "_", unquote(url_path.rpartition("/")[2]))
    url_digest = hashlib.sha256(os.fsencode(url)).hexdigest()[:16]
    directory = _choose_download_directory(get_cache_directory() / "weights" / url_digest, Path("weights", url_digest))
    target = directory / (name[-MAX_FILENAME_LENGTH:].strip(".") or "model.pt")
    if not os.path.isfile(target):
        try:
            if target.suffix == ".weights":
                _download_cfg(f"{location.removesuffix('.weights')}.cfg{separator}{query}", target)
            _download_url(url, target)
        finally:
            with suppress(OSError):
                directory.rmdir()  # succeeds only if nothing was downloaded
    return target


def _choose_download_directory(preferred: Path, fallback: Path) -> Path:
    """Return `preferred` if it is writable, and otherwise `fallback`. The directory is created if possible."""
    with suppress(OSError):
        preferred.mkdir(parents=True, exist_ok=True)
    if os.path.isdir(preferred) and os.access(preferred, os.W_OK):
        return preferred
    with suppress(OSError):
        fallback.mkdir(parents=True, exist_ok=True)
    return fallback


def _download_cfg(url: str, weights_path: Path) -> None:
    """Download the cfg of Darknet weights, unless one is there. It comes first, so that cached weights have one."""
    if not os.path.isfile(weights_path.with_suffix(".cfg")):
        _download_url(url, weights_path.with_suffix(".cfg"))


def _download_url(url: str, target: Path, expects_zip: bool = False) -> None:
    """Download `url` to `target`. A ModelError quotes `url` without its credentials and query."""
    from .http_download import download_file

    try:
        download_file(url, target, expects_zip)
    except (ModelError, OSError) as error:
        redacted_url = re.sub(r"(?s)[?#].*", "", re.sub(r"(?s)(?<=://).*@", "***@", url))
        raise ModelError(f"cannot download {redacted_url} ({getattr(error, 'strerror', None) or error})") from None


def _resolve_hub_weights(weights: str) -> Path:
    """Resolve `owner/repository/file` to that file, and `owner/repository` to a DETR directory."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    parts = weights.removeprefix("hf://").split("/", 2)
    repository = "/".join(parts[:2])
    try:
        return _fetch_hub_file(repository, parts[2]) if len(parts) == 3 else _fetch_hub_detr(repository)
    except Exception as error:  # the hub client lets its HTTP library's exceptions through
        cause = " ".join(str(error).split())[:200]
        raise ModelError(
            f"{weights}: no such local file, and the Hugging Face hub download failed ({cause})"
        ) from error


def _download_hub_file(repository: str, name: str, revision: str | None = None) -> str:
    from huggingface_hub import constants, hf_hub_download, hf_hub_url

    # Mirrors often set this timeout to decades, but the hub client fails on timeouts above 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_HUB_TIMEOUT_SECONDS)
    with _use_certifi_bundle() if _has_untrusted_certificate(hf_hub_url(repository, name)) else nullcontext():
        return hf_hub_download(repository, name, revision=revision)


def _has_untrusted_certificate(url: str) -> bool:
    """Return whether the hub client rejects the certificate. A download would retry for 20 seconds first."""
    from huggingface_hub import get_session

    try:
        get_session().head(url, follow_redirects=False, timeout=PROBE_TIMEOUT_SECONDS)
    except Exception as error:  # the download reports all other errors
        return "CERTIFICATE_VERIFY_FAILED" in str(error)
    return False


@contextmanager
def _use_certifi_bundle() -> Iterator[None]:
    """Make the hub client use certifi's roots. It reads only the system's, or CA_BUNDLE_ENV_VAR when it starts."""
    import certifi
    from huggingface_hub import close_session

    previous_bundle = os.environ.get(CA_BUNDLE_ENV_VAR)
    os.environ[CA_BUNDLE_ENV_VAR] = certifi.where()
    close_session()
    try:
        yield
    finally:
        del os.environ[CA_BUNDLE_ENV_VAR]
        os.environ.update({} if previous_bundle is None else {CA_BUNDLE_ENV_VAR: previous_bundle})
        close_session()


def _fetch_hub_file(repository: str, name: str) -> Path:
    """Use a cached copy without revalidation, so that later runs send no request and work offline."""
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(repository, name)
    return Path(cached if isinstance(cached, str) else _download_hub_file(repository, name))


def _fetch_hub_detr(repository: str) -> Path:
    config_path = _fetch_hub_file(repository, "config.json")
    if not any((config_path.parent / name).exists() for name in DETR_WEIGHTS_FILENAMES):
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        read_detr_config(config_path)  # reject another architecture before downloading its weights
        revision = config_path.parent.name
        try:
            _download_hub_file(repository, DETR_WEIGHTS_FILENAMES[0], revision)
        except LocalEntryNotFoundError:
            raise
        except EntryNotFoundError:
            _download_hub_file(repository, DETR_WEIGHTS_FILENAMES[1], revision)
    return config_path.parent


def read_detr_config(path: Path) -> dict[str, Any]:
    """Read a Hugging Face config.json. Raises ModelError unless it describes a supported DETR."""
    config: dict[str, Any] = json.loads(path.read_bytes())
    for key, expected in SUPPORTED_DETR_CONFIG.items():
        actual = config.get(key) if key == "model_type" else config.get(key, expected)
        if actual != expected:
            raise ModelError(f"{key} in config.json must be {expected} for DETR, got {actual}")
    return config
