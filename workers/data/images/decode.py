"""Fetches image files, and decodes them as an image viewer would show them."""

import base64
import hashlib
import io
import warnings
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from workers import limits
from workers.data.example import BadRow, ImageFile
from workers.errors import InputError, first_line
from workers.secrets import redact
from workers.storage import info, is_remote, opened

INLINE = "data:"
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow would hand some others to outside programs
_WEB = ("http://", "https://")
_bad = partial(BadRow, "image")
# Called before an image is fetched. The web page refuses those that a visitor may not name.
IMAGE_GUARD: ContextVar[Callable[["ImageRef"], None]] = ContextVar("image_guard", default=lambda _: None)


class Unreachable(InputError):
    """An outage is no fault of the row's, and must not change which rows are trained on."""


@dataclass(frozen=True)
class ImageRef:
    """An image as a row names it."""

    written: str  # a path or a URI, which may hold the bytes themselves
    folder: str | None = ""  # that a relative path starts from; None if the row may name no file

    @property
    def label(self) -> str:
        """A name to show in messages. A URL's query may be a signature, and is left out."""
        if self.written.startswith(INLINE):
            return f"#{hashlib.sha256(self.written.encode(errors='replace')).hexdigest()[:8]}"
        shown = self.written.partition("?")[0] if self.written.startswith(_WEB) else self.written
        return redact(shown.encode(errors="replace").decode())[:200]

    @property
    def is_relative(self) -> bool:
        return not (self.written.startswith((INLINE, "/")) or "://" in self.written)

    @property
    def path(self) -> str | None:
        """The file on a disk or in S3. None for the web, and for bytes in the row."""
        written = self.written
        if written.startswith((INLINE, *_WEB)):
            return None
        if written.startswith("file://"):
            return unquote(urlsplit(written).path)
        if not self.is_relative:
            return written
        parts = PurePosixPath(written.replace("\\", "/")).parts
        folder = self.folder or "."
        while is_remote(folder) and parts[:1] == ("..",):  # an object store has no such name
            folder, parts = folder.rpartition("/")[0], parts[1:]
        return "/".join([folder, *parts])

    def fetch(self) -> ImageFile:
        IMAGE_GUARD.get()(self)
        content = self._content()
        self._check_size(len(content))
        return ImageFile(hashlib.sha256(content).hexdigest(), content)

    def open(self) -> tuple[ImageFile, Image.Image]:
        file = self.fetch()
        return file, decode(file.read(), f"the image {self.label}")

    def _content(self) -> bytes:
        if self.written.startswith(INLINE):
            try:
                return base64.b64decode(self.written.partition(",")[2])
            except ValueError:
                raise _bad("an image's data: URI is not valid base64", "Encode it again") from None
        if (path := self.path) is None:
            return self._download()
        if self.folder is None:
            raise _bad(f"the image {self.label} is a file, which a Hub data set cannot name", "Download both")
        if "://" in path and not is_remote(path):
            raise _bad(f"the image {self.label} is a URL of an unknown kind", "Use a path, s3:// or https://")
        try:
            if not (found := info(path)).is_file:
                place = f" (at {path[:400]})" if path != self.written else ""
                raise _bad(f"the image {self.label} does not exist{place}", "Correct the path")
            self._check_size(found.size)
            with opened(path) as file:
                return bytes(file.read())
        except (OSError, ValueError):
            raise _bad(f"the image {self.label} cannot be read", "Check the path") from None

    def _download(self) -> bytes:
        import requests

        try:
            with requests.get(self.written, stream=True, timeout=30) as response:
                if response.status_code in (401, 403, 404, 410):
                    raise _bad(f"the image {self.label} gives HTTP {response.status_code}", "Correct the URL")
                response.raise_for_status()
                content = bytearray()
                for chunk in response.iter_content(2**20):
                    content += chunk
                    self._check_size(len(content))
                return bytes(content)
        except ValueError:
            raise _bad(f"the image {self.label} is not a valid URL", "Correct it") from None
        except requests.RequestException as error:
            cause = f"the image {self.label} cannot be fetched ({type(error).__name__})"
            raise Unreachable(f"{cause}. Check the network.") from None

    def _check_size(self, size: int) -> None:
        if size > limits.IMAGE_BYTES:
            limit = f"{limits.IMAGE_BYTES >> 20} MB, which is the limit"
            raise _bad(f"the image {self.label} has more than {limit}", "Shrink it")


def decode(content: bytes, what: str = "an image") -> Image.Image:
    """Decodes the first frame: upright, in sRGB, and on white where it is transparent."""
    too_large = _bad(f"{what} has more than {limits.IMAGE_PIXELS:,} pixels, which is the limit", "Shrink it")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content), "r", FORMATS) as image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise too_large
            return to_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise _bad(f"{what} is none of {', '.join(FORMATS)}", "Convert it, or replace it") from None
    except (BadRow, MemoryError):
        raise
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise _bad(f"{what} is damaged ({first_line(error)})", "Replace it") from None


def image_bytes(image: Image.Image) -> bytes:
    """Encodes an image in memory as PNG."""
    to_rgb(ImageOps.exif_transpose(image)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def to_rgb(image: Image.Image) -> Image.Image:
    """Converts to sRGB, on white where it is transparent."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":  # converting would clip it to white
        values = np.asarray(image, np.float32)
        white = 1 if image.mode == "F" and values.max() <= 1 else 65535
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    opacity = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("L", "CMYK", "RGB"):
        image = image.convert("RGBA").convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # as a browser ignores a profile that is broken or does not fit
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    rgb = image.convert("RGB")
    if opacity:
        rgb = Image.composite(rgb, Image.new("RGB", rgb.size, "white"), opacity)
    rgb.info.clear()  # or a processor might turn it again
    return rgb
