"""H.264's sequence parameter set (ITU-T H.264, 7.3.2.1.1), as far as its cropping."""

import re
from functools import lru_cache
from typing import NamedTuple

from dali_pipes.index.bits import START_CODE, Bits

FIELDS = "it may be coded as fields"
_PLAIN_PROFILES = (66, 77, 88)
_MOST_PADDING = 7  # in pairs of pixels


class Sequence(NamedTuple):
    oddity: str
    """What only FFmpeg is trusted with, or ""."""
    unit: bytes = b""
    uncropped: bytes = b""
    """The unit, changed to show whole macroblocks."""


@lru_cache(256)
def sequence_of(extradata: bytes) -> Sequence:
    """`extradata` is an avcC record, or units with start codes."""
    if extradata[:1] == b"\1":
        single = int.from_bytes(extradata[5:6]) & 31 == 1
        units = {extradata[8 : 8 + int.from_bytes(extradata[6:8])]} if single else set()
    else:
        units = {each.rstrip(b"\0") for each in extradata.split(START_CODE)}
    units = {each for each in units if each and each[0] & 31 == 7}
    if len(units) != 1:
        return Sequence("its parameters change")
    (unit,) = units
    payload = unit.replace(b"\0\0\3", b"\0\0")
    bits = Bits(payload, len(payload))
    _skip_to_field_flag(bits)
    if not bits.take(1):
        return Sequence(FIELDS)
    bits.take(1)
    before = bits.left
    left, right, top, bottom = [bits.golomb() for _ in range(4)] if bits.take(1) else [0] * 4
    if left or top or max(right, bottom) > _MOST_PADDING:
        return Sequence("it is cropped by more than padding")

    digits = f"{bits.value:0{8 * len(payload)}b}"
    digits = (digits[: len(digits) - before] + "0" + digits[len(digits) - bits.left :]).rstrip("0")
    digits += "0" * (-len(digits) % 8)
    plain = int(digits, 2).to_bytes(len(digits) // 8)
    return Sequence("", unit, re.sub(b"\0\0(?=[\0-\3])", b"\0\0\3", plain))


def _skip_to_field_flag(bits: Bits) -> None:
    profile = bits.take(32) >> 16 & 255
    bits.golomb()
    if profile not in _PLAIN_PROFILES:
        full_chroma = bits.golomb() == 3
        bits.take(full_chroma)
        bits.skip_golombs(2)  # bit depths
        bits.take(1)
        for place in range((12 if full_chroma else 8) * bits.take(1)):  # scaling lists
            scale = 8
            for _ in range((16 if place < 6 else 64) * bits.take(1)):
                code = bits.golomb()
                if not (scale := (scale + (code + 1) // 2 * (1 if code % 2 else -1)) % 256):
                    break
    bits.golomb()
    counting = bits.golomb()
    if counting == 0:
        bits.golomb()
    elif counting == 1:
        bits.take(1)
        bits.skip_golombs(2)
        bits.skip_golombs(min(bits.golomb(), 255))
    bits.golomb()  # references
    bits.take(1)
    bits.skip_golombs(2)  # the size
