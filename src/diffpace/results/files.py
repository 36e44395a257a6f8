"""Writing results and pictures. Nothing that was there before is ever overwritten."""

import errno
import fcntl
import itertools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

import msgspec
import numpy as np

from diffpace.errors import InputError
from diffpace.results.schema import Case, Result
from diffpace.results.secrets import scrubbed_fields

RESULT = "result.json"
ANALYSIS = "analysis.json"
PAGE = "report.html"
UNFINISHED = "unfinished"
FRAMES_PER_SECOND = 16

_PICTURES = (".png", ".webp", ".jpg", ".jpeg", ".gif")
_VIDEOS = (".png", ".webp", ".gif", ".mp4")
_NAME = 160
"""A plan with a long mask would not fit in a file's name."""


def to_json(document: msgspec.Struct) -> str:
    """The text that is stored or printed for a document, without any secret."""
    return msgspec.json.format(msgspec.json.encode(scrubbed_fields(document)), indent=2).decode()


def write_result(result: Result, folder: Path) -> None:
    replace_file(folder / RESULT, f"{to_json(result)}\n".encode())


def write_text(path: Path, text: str) -> Path:
    """A new file, or one that holds this text already. Spreadsheets read CSV as UTF-8 only after a byte-order mark."""
    content = text.encode("utf-8-sig" if path.suffix.lower() == ".csv" else "utf-8")
    if not (path.is_file() and path.read_bytes() == content):
        with new_file(path):
            replace_file(path, content)
    return path


class ExistsError(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} exists. Choose another --out, or remove it.")


@contextmanager
def new_file(path: Path) -> Iterator[None]:
    """Claims a name for a file that is about to be written. Checking and claiming are one step, so no other can."""
    make_folder(path.parent)
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise ExistsError(path) from None
    except OSError as error:
        raise _cannot_write(path, error) from None
    try:
        yield
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def write_new(path: Path, write: Callable[[Path], object]) -> Path:
    """Writes to the path or, if that has been taken meanwhile, beside it as `name.2.png`. Returns where."""
    for attempt in itertools.count(1):
        free = path if attempt == 1 else path.with_stem(f"{path.stem}.{attempt}")
        with suppress(ExistsError), new_file(free):
            write(free)
            break
    return free


def _cannot_write(path: Path, error: OSError) -> InputError:
    advice = "Free some space there" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Choose another --out"
    return InputError(f"Cannot write {path}: {error.strerror or error}. {advice}.")


def write_array(array: np.ndarray, path: Path) -> None:
    """As np.save, which would hide why a write failed."""
    array = np.ascontiguousarray(array)
    with replacing(path) as partial, partial.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(array.data)


def replace_file(path: Path, content: bytes) -> Path:
    with replacing(path) as partial:
        partial.write_bytes(content)
    return path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the path's place once it is whole and on the disk."""
    make_folder(path.parent)
    partial = path.with_name(f".partial-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise _cannot_write(path, error) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def inside(folder: Path, name: str) -> Path:
    """A file that a result names. One from someone else must not pull this machine's other files into a page."""
    if (
        "\0" in name
        or not (folder / name).resolve().parent.is_relative_to(folder.resolve())
        or (folder / name).is_symlink()
    ):
        raise InputError(f"{name} lies outside {folder}, so it was not read.")
    return folder / name


def check_result_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --out a folder.")
    for name in (RESULT, ANALYSIS, PAGE, "images", "traces"):
        if (folder / name).exists():
            resume = " bench --resume goes on with it." if (folder / UNFINISHED).exists() else ""
            raise InputError(f"{folder} already holds a result ({name}). Choose another --out, or remove it.{resume}")


@contextmanager
def result_folder(folder: Path | None, *, resume: bool = False) -> Iterator[Path]:
    """A folder that no other run has. One that stores nothing gives it up."""
    folder = folder or dated_folder()
    was_begun = (folder / "images").is_dir() and not (folder / PAGE).exists()
    if not (resume and (was_begun or (folder / RESULT).is_file())):
        check_result_folder(folder)
    make_folder(folder / "images", exist_ok=resume)  # which two runs cannot both do, even where there are no locks
    with locked(folder):
        try:
            yield folder
        finally:
            if not (folder / RESULT).exists():
                with suppress(OSError):
                    (folder / "images").rmdir()
                    folder.rmdir()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another run is writing to {folder}. Wait for it, or choose another --out.") from None
        except OSError:  # some network file systems have no locks
            pass
        yield
    finally:
        os.close(handle)


def dated_folder() -> Path:
    name = datetime.now().strftime("%Y-%m-%d-%H%M%S")
    make_folder(Path("runs"))
    for attempt in itertools.count(1):
        folder = Path("runs", name if attempt == 1 else f"{name}-{attempt}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def make_folder(folder: Path, *, exist_ok: bool = True) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=exist_ok)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Choose another --out.") from error


def name_for(case: Case) -> str:
    return f"{case.width}x{case.height}-{file_name(re.sub('=|engine=', '', case.plan))}"


def file_name(text: str) -> str:
    """Only letters, digits and inner points get through, so that no text can name another folder."""
    return re.sub(r"[^\w.]+|\.{2,}", "-", text, flags=re.ASCII)[:_NAME].strip("-.")


def numbered(path: Path, count: int) -> list[Path]:
    return [path] if count == 1 else [path.with_stem(f"{path.stem}-{index}") for index in range(count)]


def check_picture_file(path: Path, *, video: bool) -> None:
    endings = _VIDEOS if video else _PICTURES
    if path.suffix.lower() not in endings:
        raise InputError(
            f"--out takes {'a video' if video else 'an image'} file that ends in {', '.join(endings)}, not {path}."
        )
    if path.suffix.lower() == ".mp4" and not find_spec("imageio_ffmpeg"):
        raise InputError("Writing .mp4 needs imageio-ffmpeg. Run: pip install imageio-ffmpeg, or write a .webp.")
    if os.path.lexists(path):
        raise ExistsError(path)


def write_picture(picture: np.ndarray, path: Path) -> None:
    """An image of [height, width, channels], or a video with frames in front; floats from 0 to 1."""
    pixels = (np.nan_to_num(picture).clip(0, 1) * 255).round().astype(np.uint8)
    pixels = pixels.reshape(-1, *pixels.shape[-3:])
    if path.suffix.lower() == ".mp4":
        import imageio.v3 as imageio

        with replacing(path) as partial:
            imageio.imwrite(partial, pixels, plugin="FFMPEG", fps=FRAMES_PER_SECOND)
        return
    from PIL import Image  # which an analysis does without

    first, *rest = (Image.fromarray(frame.squeeze(-1) if frame.shape[-1] == 1 else frame) for frame in pixels)
    animation = {"save_all": True, "append_images": rest, "duration": 1000 // FRAMES_PER_SECOND, "loop": 0}
    with replacing(path) as partial:
        first.save(partial, format=None, quality=95, **animation if rest else {})
