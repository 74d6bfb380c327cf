"""Content codings, decoded in steps of bounded size and encoded again without delay."""

import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator

import brotli

from keyless_gateway import limits
from keyless_gateway.errors import Refusal, refusal
from keyless_policies.reasons import Reason

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_STEP = limits.DECODE_STEP_BYTES


def unscrubbable(why: str) -> Refusal:
    return refusal(Reason.UNSCRUBBABLE, f"The response cannot be checked for secrets: {why}.")


class Coding(ABC):
    complete = True  # whether the bytes so far end where a compressed stream does
    lags = False  # whether its input can show text that its output does not yet

    def decode(self, data: bytes) -> Iterator[bytes]:
        try:
            yield from self._decode(data)
        except (zlib.error, brotli.error, zstd.ZstdError):
            raise unscrubbable("its body does not decompress") from None

    @abstractmethod
    def _decode(self, data: bytes) -> Iterator[bytes]: ...

    @abstractmethod
    def encode(self, data: bytes, *, last: bool = False) -> bytes: ...


class _Zlib(Coding):
    def __init__(self, window_bits: int) -> None:
        self._window_bits = window_bits
        self._decoder = zlib.decompressobj()
        self._encoder = zlib.compressobj(1, wbits=window_bits)

    def _decode(self, data: bytes) -> Iterator[bytes]:
        plain = b""
        while data or (len(plain) == _STEP and not self.complete):
            if self.complete:
                # Some servers leave the zlib header off `deflate`, and clients accept that.
                headless = self._window_bits == zlib.MAX_WBITS and data[0] & 0x8F != 0x08
                self._decoder = zlib.decompressobj(-zlib.MAX_WBITS if headless else self._window_bits)
            plain = self._decoder.decompress(data, _STEP)
            self.complete = self._decoder.eof
            data = self._decoder.unused_data if self.complete else self._decoder.unconsumed_tail
            yield plain

    def encode(self, data: bytes, *, last: bool = False) -> bytes:
        return self._encoder.compress(data) + self._encoder.flush(
            zlib.Z_FINISH if last else zlib.Z_SYNC_FLUSH
        )


class _Brotli(Coding):
    def __init__(self) -> None:
        self._decoder = brotli.Decompressor()
        self._encoder = brotli.Compressor(quality=2, lgwin=18)

    def _decode(self, data: bytes) -> Iterator[bytes]:
        while True:
            plain = self._decoder.process(data, output_buffer_limit=_STEP)
            self.complete, data = self._decoder.is_finished(), b""
            yield plain
            if self.complete or (not plain and self._decoder.can_accept_more_data()):
                return

    def encode(self, data: bytes, *, last: bool = False) -> bytes:
        return bytes(
            self._encoder.process(data) + (self._encoder.finish() if last else self._encoder.flush())
        )


class _Zstd(Coding):
    lags = True  # it gives out whole blocks only

    def __init__(self) -> None:
        self._decoder = zstd.ZstdDecompressor()
        self._encoder = zstd.ZstdCompressor(level=1)

    def _decode(self, data: bytes) -> Iterator[bytes]:
        while data or not (self.complete or self._decoder.needs_input):
            if self.complete:
                window: dict[int, int] = {zstd.DecompressionParameter.window_log_max: limits.ZSTD_WINDOW_LOG}
                self._decoder = zstd.ZstdDecompressor(options=window)
            plain = self._decoder.decompress(data, _STEP)
            self.complete = self._decoder.eof
            data = self._decoder.unused_data
            yield plain

    def encode(self, data: bytes, *, last: bool = False) -> bytes:
        if last:
            return self._encoder.compress(data, zstd.ZstdCompressor.FLUSH_FRAME)
        return self._encoder.compress(data, zstd.ZstdCompressor.FLUSH_BLOCK)


def coding_named(name: str) -> Coding | None:
    # S3 keeps `aws-chunked` from an upload, though what it sends back is not chunked.
    match ",".join(each for each in name.replace(" ", "").lower().split(",") if each != "aws-chunked"):
        case "" | "identity":
            return None
        case "gzip" | "x-gzip":
            return _Zlib(zlib.MAX_WBITS | 16)
        case "deflate":
            return _Zlib(zlib.MAX_WBITS)
        case "br":
            return _Brotli()
        case "zstd":
            return _Zstd()
    raise unscrubbable("its encoding is not one of gzip, deflate, br and zstd")


def decode_whole(name: str, data: bytes, most: int) -> bytes | None:
    """None if it comes to over `most` bytes."""
    coding, plain = coding_named(name), bytearray()
    if not coding:
        return data if len(data) <= most else None
    for piece in coding.decode(data):
        plain += piece
        if len(plain) > most:
            return None
    if not coding.complete:
        raise unscrubbable("its body ends too early")
    return bytes(plain)
