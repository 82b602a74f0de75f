"""Gets the images that a request names by URL, from the places that the lane's operator has allowed."""

import asyncio
from collections.abc import Callable
from pathlib import Path

import aiohttp
from yarl import URL

from draftlane.cluster.inputs import ImageSupport
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.limits import Limits
from draftlane.frontend.request.images import ImagePart, Images

FETCH_SECONDS = 10
"""For each image."""
MAX_REDIRECTS = 3

_REDIRECTS = (301, 302, 303, 307, 308)


async def fetch_images(
    images: Images, support: ImageSupport, limits: Limits, charge: Callable[[int], None]
) -> None:
    """They count as part of the body, and `charge` is told their size."""
    for part in images.parts:
        if part.is_inline:
            continue
        try:
            url = URL(part.url)
            if url.scheme == "file":
                file = await asyncio.to_thread(_read, images, part, url, support)
            else:
                async with asyncio.timeout(FETCH_SECONDS):
                    file = await _download(images, part, url, support)
        except TimeoutError:
            raise part.refusal(
                f"did not arrive in {FETCH_SECONDS} seconds. Send it as a `data:` URL."
            ) from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise part.refusal(f"cannot be read ({type(error).__name__}). Check its URL.") from None
        charge(len(file))
        await asyncio.to_thread(images.accept, part, file)
        if images.url_bytes > limits.max_body_bytes:
            problem = f"With its images the body is larger than {limits.max_body_bytes} bytes"
            raise ApiError.over_limit(413, problem, "max_body_bytes")


async def _download(images: Images, part: ImagePart, url: URL, support: ImageSupport) -> bytes:
    """Redirects are followed here, because each must also lead to an allowed host."""
    async with aiohttp.ClientSession(trust_env=True) as session:
        for _ in range(1 + MAX_REDIRECTS):
            _check_host(part, url, support)
            async with session.get(url, allow_redirects=False) as response:
                if response.status in _REDIRECTS:
                    url = url.join(URL(response.headers.get("location", "")))
                    continue
                if response.status != 200:
                    raise part.refusal(f"cannot be fetched: its server answered {response.status}.")
                file = bytearray()
                async for chunk in response.content.iter_any():
                    file += chunk
                    images.check_size(part, len(file))
                return bytes(file)
    raise part.refusal(f"is redirected more than {MAX_REDIRECTS} times. Give its final URL.")


def _check_host(part: ImagePart, url: URL, support: ImageSupport) -> None:
    if url.scheme not in ("http", "https") or not url.host:
        raise part.refusal("has no `data:` or `https:` URL. Write it as `data:image/png;base64,DATA`.")
    if url.host not in map(str.lower, support.allowed_domains):
        raise part.refusal(
            f"is on {url.host[:100]}, which is not among the worker's --allowed-media-domains. "
            "Send it as a `data:` URL."
        )


def _read(images: Images, part: ImagePart, url: URL, support: ImageSupport) -> bytes:
    path = Path(url.path).resolve()
    if not support.allowed_folder or not path.is_relative_to(Path(support.allowed_folder).resolve()):
        raise part.refusal("is not under the worker's --allowed-local-media-path. Send it as a `data:` URL.")
    if not path.is_file():
        raise part.refusal("is not a file on the frontend's machine. Check its URL.")
    images.check_size(part, path.stat().st_size)
    return path.read_bytes()
