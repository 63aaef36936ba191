"""Print when someone speaks in a recording, with the Silero voice activity detector.

    python examples/speech_segments.py silero_vad.onnx speech.wav

It needs the `audio` extra. The model is by the Silero Team (MIT licence), and is
src/silero_vad/data/silero_vad.onnx in https://github.com/snakers4/silero-vad.
"""

import argparse
import sys
from collections.abc import Iterator

import numpy as np
from audio_files import RATE, read_audio, resampled
from numpy.lib.stride_tricks import sliding_window_view

import lstmfast as lf

# A frame is 32 ms of new samples, after the end of the frame before.
HOP, CONTEXT = 512, 64
# Speech begins above one probability, and ends below a lower one.
BEGINS, ENDS = 0.5, 0.35
MIN_PAUSE_FRAMES, MIN_SPEECH_FRAMES = 4, 8


def speech_probabilities(model: lf.Layer, samples: np.ndarray) -> np.ndarray:
    padded = np.pad(samples, (CONTEXT, -len(samples) % HOP))
    frames = sliding_window_view(padded, CONTEXT + HOP)[::HOP]
    # A live program would call stream.step(frame[None]) as each frame comes.
    return model.stream().run(frames[:, None]).ravel()


def segments(probabilities: np.ndarray) -> Iterator[tuple[int, int]]:
    """The first frame of each, and the frame after its last."""
    start, stop = None, 0
    for frame, probability in enumerate([*probabilities, *[0] * MIN_PAUSE_FRAMES]):
        if probability >= (BEGINS if start is None else ENDS):
            start, stop = frame if start is None else start, frame + 1
        elif start is not None and frame + 1 - stop >= MIN_PAUSE_FRAMES:
            if stop - start >= MIN_SPEECH_FRAMES:
                yield start, stop
            start = None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="silero_vad.onnx")
    parser.add_argument("recording", help="a WAV file, of any rate and any count of channels")
    arguments = parser.parse_args()
    try:
        model = lf.from_onnx(arguments.model, state={"stateN": "state"}, constants={"sr": RATE})
    except (OSError, ValueError) as error:
        sys.exit(f"{arguments.model} must be Silero's detector: {error}")
    samples, rate = read_audio(arguments.recording)

    # Each channel is heard apart, as in a call each may have its own speaker.
    channels = resampled(samples, rate, RATE).T
    probabilities = np.max([speech_probabilities(model, own) for own in channels], axis=0)
    times = np.minimum(np.array([*segments(probabilities)]) * HOP / RATE, len(samples) / rate)
    for start, stop in times:
        print(f"{start:8.2f} s to {stop:8.2f} s")
    print(f"{np.diff(times).sum():.1f} s of speech in {len(samples) / rate:.1f} s")


if __name__ == "__main__":
    main()
