"""Decodes image files, and crops and scales them as the network was trained to see them."""

import io

import numpy as np
import triton_python_backend_utils as pb_utils
from PIL import Image, ImageOps, UnidentifiedImageError

FORMATS = ("JPEG", "PNG", "WEBP")
SIZE = 224
CROP = 0.95  # of the shorter side
MOST_PIXELS = 64_000_000
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def pixels_of(data):
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(FORMATS)}") from None
    if image.width * image.height > MOST_PIXELS:
        raise ValueError(f"{image.width} by {image.height} is over {MOST_PIXELS} pixels")
    image = ImageOps.exif_transpose(image).convert("RGB")
    side = CROP * min(image.size)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    square = image.resize((SIZE, SIZE), Image.BICUBIC, (left, top, left + side, top + side))
    return ((np.asarray(square, np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        files = pb_utils.get_input_tensor_by_name(request, "IMAGE").as_numpy()[:, 0]
        pixels = np.empty((len(files), 3, SIZE, SIZE), np.float32)
        for row, data in enumerate(files):
            try:
                pixels[row] = pixels_of(data)
            except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as problem:
                message = f"cannot read image {row}: {problem}"
                error = pb_utils.TritonError(message, pb_utils.TritonError.INVALID_ARG)
                return pb_utils.InferenceResponse(error=error)
        return pb_utils.InferenceResponse([pb_utils.Tensor("PIXELS", pixels)])
