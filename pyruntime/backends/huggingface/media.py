"""Decodes audio and images from a request's own bytes. No path or URL is ever followed.

PyAV and Pillow are imported where they are used, as a model needs at most one of them.
"""

from __future__ import annotations

import base64
import binascii
import io
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import av
    from PIL import Image

LONGEST_AUDIO_S = 3600

# FFmpeg's libraries also read playlists, which name other files, and Pillow runs Ghostscript.
_AUDIO_FORMATS = "wav,w64,flac,mp3,ogg,mov,aac,matroska,aiff,au,caf,amr"
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_DATA_URI = re.compile(rb"data:[^,]{0,100};base64,")
_ADVICE = "Send the file's bytes, or their base64: a path or a URL is never read"


def unwrapped(element: bytes) -> bytes:
    """As in MLServer, what is not base64 is taken to be the bytes themselves."""
    prefix = _DATA_URI.match(element)
    text = element[prefix.end() :] if prefix else element
    try:
        return base64.b64decode(text.translate(None, b"\r\n"), validate=True)
    except binascii.Error:
        return element


def image(file: bytes) -> Image.Image:
    from PIL import Image, UnidentifiedImageError

    try:
        opened = Image.open(io.BytesIO(file), formats=_IMAGE_FORMATS)
        opened.load()
    except UnidentifiedImageError:
        raise ValueError(f"it is not an image ({', '.join(_IMAGE_FORMATS)}). {_ADVICE}") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"the image cannot be decoded: {error}") from None
    return opened


def is_image(value: object) -> bool:
    return type(value).__module__.startswith("PIL.")


def audio(file: bytes, rate: int) -> NDArray[np.float32]:
    """One channel of samples at `rate`."""
    import av

    options = {"format_whitelist": _AUDIO_FORMATS, "protocol_whitelist": "none"}
    try:
        with av.open(io.BytesIO(file), "r", options=options, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise ValueError("the file has no audio stream")
            _check_length(container.duration or 0, av.time_base)
            return _samples(container.decode(container.streams.audio[0]), rate)
    except (av.FFmpegError, OSError):
        raise ValueError(
            f"it cannot be decoded as audio (WAV, FLAC, MP3, Ogg, M4A, WebM, AIFF). {_ADVICE}"
        ) from None


def waveform(samples: Any, their_rate: Any, rate: int) -> NDArray[np.float32]:
    array = np.asarray(samples)
    if array.dtype.kind != "f" or array.ndim != 1 or not array.size:
        raise ValueError(
            f"samples must be floats in one dimension, not {array.dtype} of {list(array.shape)}"
        )
    if not isinstance(their_rate, int) or not 0 < their_rate < 2**31:
        raise ValueError(f"'sampling_rate' must be a positive whole number, not {their_rate!r}")
    _check_length(array.size, their_rate)
    array = np.ascontiguousarray(array, np.float32)
    if their_rate == rate:
        return array
    import av

    frame = av.AudioFrame.from_ndarray(array[None], format="flt", layout="mono")
    frame.sample_rate = their_rate
    return _samples([frame], rate)


def _samples(frames: Iterable[av.AudioFrame], rate: int) -> NDArray[np.float32]:
    import av

    # Channels are averaged here: FFmpeg's own mix of floats is louder than any of them.
    resampler = av.AudioResampler(format="fltp", rate=rate)
    pieces: list[NDArray[np.float32]] = []
    count = 0
    for frame in frames:
        _check_length(frame.samples, frame.sample_rate)
        for piece in resampler.resample(frame):
            count += piece.samples
            _check_length(count, rate)
            pieces.append(piece.to_ndarray().mean(axis=0))
    pieces += (piece.to_ndarray().mean(axis=0) for piece in resampler.resample(None))
    if not pieces:
        raise ValueError("the audio has no samples")
    return np.concatenate(pieces)


def _check_length(samples: int, rate: int) -> None:
    if samples > LONGEST_AUDIO_S * rate:
        raise ValueError(f"the audio is longer than the limit of {LONGEST_AUDIO_S} s")
