"""The part of a sound's file that a record means, such as by NeMo's `offset` and `duration`."""

import io
import math
import re
from dataclasses import dataclass
from typing import Any

from tritonproof.data.records import Record
from tritonproof.errors import InputError
from tritonproof.tasks.audio.sounds import saved

_IN_SECONDS = r"(_?time)?(_?(in_)?(s|secs?|seconds))?"
_START = re.compile(rf"(seg(ment)?_?)?(offset|start|begin|onset){_IN_SECONDS}")
_END = re.compile(rf"(seg(ment)?_?)?(end|stop){_IN_SECONDS}")
_DURATION = re.compile(rf"(duration|dur){_IN_SECONDS}")
_CHANNELS = ("channel_selector", "channel")
# These give bounds in other units, or several of them.
_UNREAD = re.compile(
    r"(seg(ment)?_?)?(offset|start|begin|onset|end|stop)(_?time)?_?(in_)?"
    r"(ms|msecs?|milli\w*|samples?|frames?|idx|index|stamp)|supervisions"
)
# Manifests round their durations, and decoders of MP3 differ by a frame or two.
_ROUNDING_SECONDS = 0.1


@dataclass(frozen=True)
class Segment:
    """A stretch of a sound in seconds, and perhaps only one of its channels."""

    start: float
    # None goes on to the end.
    duration: float | None
    channel: int | None = None

    @classmethod
    def in_record(cls, record: Record) -> "Segment | None":
        """Return the segment that a record names, or None if it means the whole file."""
        given = [name for name, value in record.fields.items() if value]
        if unread := next(filter(_UNREAD.fullmatch, given), None):
            raise record.mistake(
                f"'{unread}' cannot be followed. Give 'offset' and 'duration' in seconds instead."
            )
        starts, ends, durations = (
            sorted(filter(each.fullmatch, record.fields)) for each in (_START, _END, _DURATION)
        )
        offsets = [name for name in starts if "offset" in name]
        # Beside an onset, an offset is where the sound ends.
        if any("onset" in name for name in starts):
            starts, ends = [name for name in starts if name not in offsets], ends + offsets
        else:
            starts = offsets + starts
        start, end, duration = (_number(record, *names) for names in (starts, ends, durations))
        # To NeMo a duration cuts the sound, unless it is 0. Elsewhere one alone only describes it.
        if not duration or (start is None and "audio_filepath" not in record.fields):
            duration = None if end is None else end - (start or 0)
        if duration is not None and duration <= 0:
            raise record.mistake("its segment ends before it starts. Mend or remove it.")
        channel = _number(record, *_CHANNELS, words=("average",))
        if not start and duration is None and channel is None:
            return None
        return cls(start or 0.0, duration, None if channel is None else int(channel))

    def cut(self, source: str | bytes, where: str) -> bytes | None:
        """Return this part of a sound as a file, or None if that is all of it."""
        import soundfile

        try:
            with soundfile.SoundFile(
                source if isinstance(source, str) else io.BytesIO(source)
            ) as file:
                rate = file.samplerate
                start, count = self._bounds(file.frames / rate, rate, where)
                takes_channel = self.channel is not None and file.channels > 1
                if not (start or count > 0 or takes_channel):
                    return None
                file.seek(start)
                is_short = file.subtype == "PCM_16"
                samples = file.read(count, "int16" if is_short else "float32", always_2d=True)
                is_kept = file.format in ("WAV", "FLAC")
                form = (file.format, file.subtype) if is_kept else ("WAV", "PCM_16")
        except soundfile.SoundFileError as error:
            raise InputError(f"{where}: cannot read the audio. Mend or remove it.") from error
        if takes_channel and (self.channel or 0) >= samples.shape[1]:
            raise InputError(
                f"{where}: the audio has no channel {self.channel}. They count from 0."
            )
        return saved(samples[:, self.channel] if takes_channel else samples, rate, *form)

    def _bounds(self, seconds: float, rate: int, where: str) -> tuple[int, int]:
        """Return the first frame and the number of frames, which is -1 for all that are left."""
        duration = self.duration
        # Some sets hold clips that are cut already, and still say where each came from.
        if duration is not None and abs(duration - seconds) < 0.01:
            return 0, -1
        end = self.start + (duration or 0)
        if self.start >= seconds or end > seconds + _ROUNDING_SECONDS:
            raise InputError(
                f"{where}: its segment runs to {end:g} seconds, and the audio lasts {seconds:g}. "
                "Give its bounds in seconds."
            )
        return int(self.start * rate), -1 if duration is None else max(int(duration * rate), 1)


def _number(record: Record, *names: str, words: tuple[str, ...] = ()) -> float | None:
    """Return the first of these fields that the record has, unless it is one of the `words`."""
    name = next((each for each in names if record.fields.get(each) is not None), None)
    value: Any = record.fields.get(name or "")
    if value is None or value in words:
        return None
    try:
        number = float(str(value).replace(",", "."))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise record.mistake(f"'{name}' must be a number from 0 up, got {value!r:.40}. Mend it.")
    return number
