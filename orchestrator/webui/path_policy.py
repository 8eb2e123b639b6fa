"""What a visitor may name. Every path from the browser passes through here."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from workers.data.images.decode import INLINE, ImageRef
from workers.data.readers import kind_of
from workers.data.sources.files import KINDS
from workers.errors import InputError
from workers.sections import REPOSITORY
from workers.storage import PARTIAL, file_digest


@dataclass(frozen=True)
class PathPolicy:
    output: Path
    folders: tuple[Path, ...]  # resolved

    @property
    def home(self) -> Path:
        """The folder of everything that the page itself writes."""
        return self.output / ".page"

    @property
    def transfers(self) -> Path:
        """Gradio's folder for uploads and downloads, and the only one that it serves."""
        return self.home / "transfers"

    def data_file(self, upload: str | None, named: str | None) -> Path:
        named = (named or "").strip()
        if upload and named:
            raise InputError("There is an uploaded file and a named one. Remove one.")
        if not (upload or named):
            raise InputError("There is no data yet. Upload a file, or name one.")
        path = self._inside(upload, (self.transfers,)) if upload else self._inside(named, self.folders)
        if not (path and path.is_file()):
            what = f'"{named}"' if named else "The upload"
            raise InputError(f"{what} is not a file in {self._places}. Check the name.")
        if not kind_of(str(path)):
            raise InputError(f"{path.name} is not a known kind of data file. Convert it to one of: {KINDS}.")
        return path

    def upload(self, given: str) -> Path:
        if not (path := self._inside(given, (self.transfers,))):
            raise InputError("The upload is gone. Upload it again.")
        return path

    def persist(self, data: Path) -> Path:
        """Copies an upload to where it outlasts the page, so that its run can resume."""
        if not data.is_relative_to(self.transfers):
            return data
        copy = self.home / "data" / file_digest(data)[:16] / data.name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if not copy.exists():
            Path(shutil.copyfile(data, copy.with_name(PARTIAL))).replace(copy)
        return copy

    def check_image(self, image: ImageRef, place: str) -> None:
        """Refuses an image that would make the server read outside the folders, or fetch a URL.

        One that is only missing passes, since its row is a bad row like any other.
        """
        path = image.path if image.path and "://" not in image.path else None
        is_local = path and self._inside(path, self.folders, must_exist=False)
        if not (is_local or image.written.startswith(INLINE)):
            raise InputError(
                f'{place}: the image "{image.label}" is not a file in {self._places}. '
                "Name a data file there that lies beside its images, upload Parquet that holds them, "
                "or choose no image column."
            )

    def model(self, named: str | None) -> str:
        """Returns a folder's path, or a Hub id that no library could take for a path."""
        named = (named or "").strip()
        if named and (path := self._inside(named, self.folders)) and path.is_dir():
            return str(path)
        if REPOSITORY.fullmatch(named) and not os.path.lexists(named):
            return named
        raise InputError(f'The model "{named}" is not a folder in {self._places}. Name one, or a Hub id.')

    @property
    def _places(self) -> str:
        return " or ".join(map(str, self.folders))

    def _inside(self, named: str, folders: tuple[Path, ...], must_exist: bool = True) -> Path | None:
        """Resolves a name to a path in these folders, following links. A hidden file counts as missing."""
        with suppress(OSError, RuntimeError, ValueError):  # too long, a loop of links, or a null character
            for path in ((start / named).resolve() for start in folders):
                inner = [path.relative_to(folder) for folder in folders if path.is_relative_to(folder)]
                is_inside = any(all(part[0] != "." for part in tail.parts) for tail in inner)
                if is_inside and (path.exists() or not must_exist):
                    return path
        return None
