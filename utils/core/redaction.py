"""Redaction of passwords and tokens in URLs before display or storage. Every step takes linear time."""

import re
from urllib.parse import unquote

REDACTED = "***"
HOST_AND_PORT_PATTERN = re.compile(r"(\[[^\]]*\]|[^:/?#@]*)(:\d+)?([/?#]|$)")
# In admin:1234/5@camera/video, the start of the password parses as a port.
PASSWORD_LIKE_PORT_PATTERN = re.compile(r"(?!localhost:)[\w-]+:\d+[/?#][^@]*@(?:[\w.-]+[:/]|[\d.]+$)")
# A URL with a missing or mistyped scheme. An absolute or ./ path is always treated as a file path.
SCHEMELESS_CREDENTIALS_PATTERN = re.compile(r"(?![A-Za-z]:[\\/]|[.~]*/[^/])[^:]*:.*@", re.DOTALL)
SCHEMELESS_URL_PATTERN = re.compile(
    r"(?i)(https?|rt[sm]ps?)[:/]|[\w-]+(\.[\w-]+)++[:/]|[\w-]+:\d+/|(?!/)[^?]*\?[\w-]+="
)
# One word, or several if a URL's password contains spaces.
WORD_PATTERN = re.compile(r"[^\s:]*+://[^\s:/@]*+:(?!\d+\b)[^\s@]*+ (?:(?!://)[^@\n]){0,64}@\S*|\S+")

# Any other parameter may be a secret.
SAFE_QUERY_PARAMETERS = {"action", "camera", "channel", "fps", "profile", "resolution", "stream", "subtype", "v"}
PATH_SECRET_PATTERN = re.compile(
    r"(?i)((?:pass(?:word|wd)?|pwd|pw|token|key|secret|auth|sig(?:nature)?|session(?:id)?)[=:])[^/]*"
)
TOKEN_PATTERN = re.compile(r"[\w~=+%-]{16,}")  # heuristic: keys are rarely shorter, and words rarely longer
IMAGE_SUFFIX_PATTERN = re.compile(r"(?i)\.(avif|bmp|dng|gif|hei[cf]|jfif|jp2|jpe?g|p[bfgnp]m|png|tiff?|webp)$")
VIDEO_SUFFIX_PATTERN = re.compile(r"(?i)\.(3gp|avi|m4v|mkv|mov|mp4|mpe?g|mts|ogv|webm|wmv)$")
# Common components of file names: door, cam2, 1080p, DSC01234, 20240101T123456Z.
NAME_PART_PATTERN = re.compile(r"[^\W\d]{0,15}\d{0,4}|[A-Z]{0,4}\d+|\d+[A-Za-z]{1,3}|\d+[Tx]\d+Z?")
DATE_PATTERN = re.compile(r"(?<!\d)20\d\d[_-]?[01]\d[_-]?[0-3]\d")
# Cameras and IPTV servers take a user and a password as inner path segments, as in /live/USER/PASSWORD/101.ts.
IPTV_PREFIXES = ("live", "movie", "series", "timeshift")
STREAM_NAME_PATTERN = re.compile(r"(?i)\.(cgi|flv|m3u8?|mjpe?g|mpd|sdp|ts)$|^snap(shot)?\.")
# Any other inner segment of a stream's path may be a credential.
STREAM_PATH_WORD_PATTERN = re.compile(
    r"(?i)(api|av_stream|axis-(cgi|media)|cam(era)?|cgi-bin|ch(annel)?s?|h26[45]|hls|isapi|live|main|media|mjpe?g|movie"
    r"|onvif|play|profile|series|stream(ing)?s?|sub|timeshift|tracks|unicast|videos?)\d{0,2}|\d{1,3}"
)


def split_credentials(url: str) -> tuple[str, str]:
    """Return the userinfo of `url`, and `url` without it. The password may contain unescaped @, / and #."""
    scheme, _, remainder = url.partition("://")
    starts_with_host = scheme.lower().endswith(("http", "https")) and HOST_AND_PORT_PATTERN.match(remainder)
    if "@" not in remainder or starts_with_host:  # then any @ is in the path, as in /icon@2x.png
        return "", url
    parts = remainder.split("@")
    while len(parts) > 2 and _is_at_sign_in_path(parts[-2], parts[-1]):
        parts.pop()
    credentials = "@".join(parts[:-1])
    return credentials, f"{scheme}://{remainder[len(credentials) + 1 :]}"


def _is_at_sign_in_path(prefix: str, suffix: str) -> bool:
    """Whether the @ between the two strings belongs to the path or query, as in host/icon@2x.png or ?user=me@a.org."""
    path, name = prefix.partition("/")[2], re.split("[/?#]", suffix)[0]
    return "/" in prefix and bool(
        IMAGE_SUFFIX_PATTERN.search(name) or VIDEO_SUFFIX_PATTERN.search(name) or "=" in path.partition("?")[2]
    )


def redact_url(address: str) -> str:
    """Replace the secrets in a URL, or a malformed one, with `REDACTED`. Other text is returned unchanged."""
    scheme, separator, remainder = address.partition("://")
    if separator:
        credentials, bare_url = split_credentials(address)
        remainder = bare_url.partition("://")[2]
        if not credentials and PASSWORD_LIKE_PORT_PATTERN.match(remainder):
            credentials, _, remainder = remainder.rpartition("@")
        prefix = f"{redact_url(scheme)}://"
    elif match := SCHEMELESS_CREDENTIALS_PATTERN.match(address):
        prefix, credentials, remainder = "", match[0], address[match.end() :]
    elif SCHEMELESS_URL_PATTERN.match(address):
        prefix, credentials, remainder = "", "", address
    else:
        return address
    if credentials:
        prefix += REDACTED + "@"
    location, _, query = remainder.partition("#")[0].partition("?")
    host, *segments = PATH_SECRET_PATTERN.sub(rf"\1{REDACTED}", location).split("/")
    is_http = not separator or scheme.lower().endswith(("http", "https"))
    if scheme != "hf":  # a Hugging Face path names a repository, never credentials
        segments = _redact_path_credentials(segments, is_http)
    redacted = prefix + "/".join([host, *map(_redact_segment, segments)])
    parameters = [_redact_parameter(parameter) for parameter in re.split("[&;]", query) if parameter]
    return f"{redacted}?{'&'.join(parameters)}" if parameters else redacted


def _redact_path_credentials(segments: list[str], is_http: bool) -> list[str]:
    """Redact the inner segments of a stream's path, which may be a key, or a user name and a password."""
    *inner_segments, name = segments or [""]
    if not inner_segments or any(
        segment.endswith(":") for segment in inner_segments
    ):  # a trailing colon marks a nested URL
        return segments
    if (
        len(inner_segments) >= 3
        and inner_segments[0].lower() in IPTV_PREFIXES
        and not IMAGE_SUFFIX_PATTERN.search(name)
    ):
        inner_segments[1:3] = REDACTED, REDACTED
    elif is_http and not STREAM_NAME_PATTERN.search(name):
        has_stream_word = any(
            STREAM_PATH_WORD_PATTERN.fullmatch(segment) and not segment.isdecimal()
            for segment in (inner_segments[0], name)
        )
        if "." in name or not (has_stream_word or (len(inner_segments) == 2 and name.isdecimal())):
            return segments
    return [
        *(
            segment if not segment or STREAM_PATH_WORD_PATTERN.fullmatch(segment) else REDACTED
            for segment in inner_segments
        ),
        name,
    ]


def _redact_segment(segment: str) -> str:
    if segment.startswith("eyJ"):  # a JSON web token
        return REDACTED
    if ":" in segment.rpartition("@")[0]:  # a nested URL
        return f"{REDACTED}@{segment.rpartition('@')[2]}"
    is_image, is_video = bool(IMAGE_SUFFIX_PATTERN.search(segment)), bool(VIDEO_SUFFIX_PATTERN.search(segment))

    def redact_token(match: re.Match[str]) -> str:
        text = unquote(match[0])
        parts = re.split(r"[\W_]", text)
        if is_image:  # datasets name images by hashes and ids, and label files must match them
            is_key = any(map(_is_random_token, parts))
        elif (is_video or DATE_PATTERN.search(text)) and all(map(NAME_PART_PATTERN.fullmatch, parts)):
            is_key = False
        else:
            is_key = bool(re.search(r"\d", text) and re.search("[A-Za-z]", text)) or any(map(_is_random_token, parts))
        return REDACTED if is_key else match[0]

    return TOKEN_PATTERN.sub(redact_token, segment)


def _is_random_token(text: str) -> bool:
    """Whether `text` looks like random mixed-case letters. CamelCase words have fewer capitals."""
    uppercase_count = sum(map(str.isupper, text))
    return len(text) >= 16 and 4 * uppercase_count > len(text) and len(re.findall(r"[a-z]\d*[A-Z]", text)) > 2


def _redact_parameter(parameter: str) -> str:
    name, equals, value = parameter.partition("=")
    if name.lower() in SAFE_QUERY_PARAMETERS and re.fullmatch(r"[\w.-]*", value):
        return name + equals + _redact_segment(value)
    return f"{name}={REDACTED}" if equals and len(name) < 16 else REDACTED


def redact_text(text: str) -> str:
    """Redact each word of `text` that is a URL or contains a user name and password."""

    def redact_word(match: re.Match[str]) -> str:
        word = match[0].lstrip("('\"")
        address = word.rstrip(":,)'\"")
        if not ("://" in address or "@" in address or "?" in address):
            return match[0]
        return match[0].removesuffix(word) + redact_url(address) + word[len(address) :]

    return WORD_PATTERN.sub(redact_word, text)


def get_url_filename(url: str) -> str:
    """Return the last path segment of `url`, or else its host, as a portable file name."""
    location = re.split(r"[?#]| \(\d+\)$", split_credentials(url)[1].split("://", 1)[-1])[0]
    return re.sub(r'[\x00-\x1f/\\:*?"<>|]|^\.', "_", unquote(location.rstrip("/").rpartition("/")[2]))
