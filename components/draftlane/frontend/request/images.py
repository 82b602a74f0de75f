"""A request's images: where they are in its body, and whether they keep to the limits.

The frontend reads only their headers. A worker decodes them, and it alone knows how many tokens they take.
"""

import base64
import binascii
from dataclasses import dataclass
from io import BytesIO

from PIL import Image

from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.limits import Limits
from draftlane.frontend.http.schema import Object
from draftlane.frontend.request import checks

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_ONLY_FOR_TEXT = {
    "truncate_prompt_tokens": "It could cut an image in two.",
    "use_beam_search": "Its beams would lose the images.",
}


@dataclass
class ImagePart:
    field: str
    holder: Object
    key: str
    """`holder[key]` is its URL, in the payload."""

    @property
    def url(self) -> str:
        url: str = self.holder[self.key]
        return url

    @property
    def is_inline(self) -> bool:
        return self.url[:5].lower() == "data:"

    def refusal(self, problem: str) -> ApiError:
        return ApiError(400, f"The image at `{self.field}` {problem}", self.field, "invalid_image")


class Images:
    def __init__(self, payload: Object, limits: Limits) -> None:
        """Checks those that are in the body, and leaves each part with a URL in the form that vLLM reads."""
        self._limits = limits
        self._pixels = 0
        found = checks.image_parts(payload)
        if len(found) > limits.max_images:
            problem = f"The request has {len(found)} images, and may have {limits.max_images}"
            raise ApiError.over_limit(400, problem, "max_images")
        for field, problem in _ONLY_FOR_TEXT.items():
            if found and field in payload:
                raise ApiError.unsupported(field, f"{problem} Leave it out.")
        self.parts = [_restated(field, part) for field, part in found.items()]
        for part in self.parts:
            if part.is_inline:
                self.accept(part, _decoded(part))

    @property
    def url_bytes(self) -> int:
        return sum(len(part.url) for part in self.parts)

    def accept(self, part: ImagePart, file: bytes) -> None:
        """Puts the file in the payload, as a `data:` URL."""
        self.check_size(part, len(file))
        try:
            with Image.open(BytesIO(file), formats=_FORMATS) as image:
                self._pixels += image.width * image.height
                media_type = image.get_format_mimetype()
        except Image.DecompressionBombError:
            raise part.refusal("has too many pixels to decode. Scale it down.") from None
        except (OSError, ValueError, SyntaxError):
            raise part.refusal(f"is not a file in one of these formats: {', '.join(_FORMATS)}.") from None
        if self._pixels > self._limits.max_image_pixels:
            problem = f"The images have more than {self._limits.max_image_pixels} pixels in all"
            raise ApiError.over_limit(400, problem, "max_image_pixels", part.field)
        part.holder[part.key] = f"data:{media_type};base64,{base64.b64encode(file).decode()}"

    def check_size(self, part: ImagePart, size: int) -> None:
        if size > self._limits.max_image_bytes:
            problem = f"The image at `{part.field}` is larger than {self._limits.max_image_bytes} bytes"
            raise ApiError.over_limit(400, problem, "max_image_bytes", part.field)


def _restated(field: str, part: Object) -> ImagePart:
    part.pop("uuid", None)  # vLLM would take it for the image's identity, whatever the pixels.
    source = part.get("source")
    if part.get("type") == "input_image":
        part.setdefault("detail", "auto")
        image = ImagePart(field, part, "image_url")
    elif isinstance(source, dict):  # Anthropic's
        url = source.get("url")
        if isinstance(source.get("data"), str):
            url = f"data:;base64,{source['data']}"
        part["source"] = {"type": "url", "url": url}
        image = ImagePart(field, part["source"], "url")
    else:
        if not isinstance(part.get("image_url"), dict):
            part["image_url"] = {"url": part.get("image_url")}
        part["type"] = "image_url"
        image = ImagePart(field, part["image_url"], "url")
    if not isinstance(image.holder.get(image.key), str):
        raise image.refusal("has no URL. Files are not stored, so send it as a `data:` URL.")
    return image


def _decoded(part: ImagePart) -> bytes:
    header, _, data = part.url.partition(",")
    if not header.lower().endswith(";base64"):
        raise part.refusal("is not in base64. Write it as `data:image/png;base64,DATA`.")
    try:  # Lines may be wrapped, and the alphabet may be the one for URLs. Nothing else is skipped.
        return base64.b64decode("".join(data.split()), altchars="-_", validate=True)
    except (binascii.Error, ValueError):
        raise part.refusal("has broken base64. Encode the whole file again.") from None
