"""Reads the fields of a header, bit by bit."""

START_CODE = b"\0\0\1"


class Bits:
    """The first `length` bytes of `data`. Past them, values are meaningless but nothing raises."""

    def __init__(self, data: bytes, length: int = 16) -> None:
        self.value = int.from_bytes(data[:length].ljust(length, b"\0"))
        self.left = 8 * length

    def take(self, count: int) -> int:
        self.left = max(self.left - count, 0)
        return self.value >> self.left & (1 << count) - 1

    def golomb(self) -> int:
        zeros = self.left - (self.value & (1 << self.left) - 1).bit_length()
        return self.take(2 * zeros + 1) - 1

    def skip_golombs(self, count: int) -> None:
        for _ in range(count):
            self.golomb()
