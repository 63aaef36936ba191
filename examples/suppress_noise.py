"""Take the noise out of a recording of speech, with GTCRN.

    python examples/suppress_noise.py gtcrn_simple.onnx noisy.wav clean.wav

It needs the `audio` extra. The model is by Xiaobin Rong (MIT licence), and is gtcrn_simple.onnx in
https://github.com/Xiaobin-Rong/gtcrn. It works at 16 kHz, so the result has nothing above 8 kHz.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import soundfile
from audio_files import RATE, read_audio, resampled
from scipy.signal import ShortTimeFFT, get_window

import lstmfast as lf

WINDOW, HOP = 512, 256
CACHES = ("conv_cache", "tra_cache", "inter_cache")


def suppressed(model: lf.Layer, samples: np.ndarray) -> np.ndarray:
    """One channel at 16 kHz."""
    fourier = ShortTimeFFT(np.sqrt(get_window("hann", WINDOW)), HOP, RATE, phase_shift=None)
    spectra = fourier.stft(np.pad(samples, (0, WINDOW))).T
    # A frame is (1, 257, 1, 2). A live program would call stream.step(frame) as each one comes.
    frames = np.stack([spectra.real, spectra.imag], axis=-1)[:, None, :, None]
    clean = model.stream().run(frames)[:, 0, :, 0]
    return fourier.istft((clean[..., 0] + 1j * clean[..., 1]).T)[: len(samples)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="gtcrn_simple.onnx")
    parser.add_argument("noisy", help="a WAV file, of any rate and any count of channels")
    parser.add_argument("clean", type=Path, help="a new WAV file, with the same rate and channels")
    arguments = parser.parse_args()
    if arguments.clean.suffix.lower() not in (".wav", ""):
        parser.error(f"the result is a WAV file, so it cannot be named {arguments.clean}")
    try:
        model = lf.from_onnx(arguments.model, state={f"{name}_out": name for name in CACHES})
    except (OSError, ValueError) as error:
        sys.exit(f"{arguments.model} must be GTCRN's streaming model: {error}")
    noisy, rate = read_audio(arguments.noisy)
    if arguments.clean.exists() and arguments.clean.samefile(arguments.noisy):
        sys.exit(f"{arguments.clean} is the recording itself: name another file to write")

    channels = [suppressed(model, own) for own in resampled(noisy, rate, RATE).T]
    clean = resampled(np.stack(channels, axis=1), RATE, rate)[: len(noisy)]
    try:
        with arguments.clean.open("wb") as file:
            soundfile.write(file, clean / max(abs(clean).max(), 1), rate, "PCM_16", format="WAV")
    except OSError as error:
        sys.exit(f"{arguments.clean}: {error.strerror}")
    print(f"wrote {len(clean) / rate:.1f} s to {arguments.clean}")


if __name__ == "__main__":
    main()
