"""Reading a recording as the speech models want it."""

import sys

import numpy as np
import soundfile
from scipy.signal import resample_poly

RATE = 16_000


def read_audio(path: str) -> tuple[np.ndarray, int]:
    """(samples, channels) with full scale at 1, whatever the file's encoding, and their rate."""
    try:
        with open(path, "rb") as file:
            samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except OSError as error:
        sys.exit(f"{path}: {error.strerror}")
    except soundfile.LibsndfileError as error:
        sys.exit(f"{path} cannot be read as audio: {error.error_string}")
    if not len(samples):
        sys.exit(f"{path} must have samples, but its header counts none. Was it left unfinished?")
    if not np.isfinite(samples).all():
        sys.exit(f"{path} must have finite samples")
    # The filter that converts a rate is longer the larger the rate is.
    if not 1000 <= rate <= 768_000:
        sys.exit(f"{path} must have from 1,000 to 768,000 samples a second, got {rate}")
    # Floats are often saved at the scale of integers.
    return samples / max(np.abs(samples).max(), 1), rate


def resampled(samples: np.ndarray, rate: int, wanted: int) -> np.ndarray:
    return resample_poly(samples, wanted, rate).astype(np.float32)
