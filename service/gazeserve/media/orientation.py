"""Reads an image's orientation from its EXIF or XMP metadata, in time linear in the metadata's size."""

import re
import struct
from typing import NamedTuple

EXIF_PREFIX = b"Exif\0\0"
ORIENTATION_TAG = 0x0112
IFD_ENTRY_BYTES = 12
TIFF_LONG_TYPE = 4
XMP_ORIENTATION_PATTERN = re.compile(rb"""tiff:Orientation\s{0,8}(?:=\s{0,8}["']|>)\s{0,64}(\d)""")
MAX_TEXT_METADATA_BYTES = 1 << 20


class ImageMetadata(NamedTuple):
    """An image's raw EXIF and XMP data. Each is empty if the image has none."""

    exif: bytes = b""
    xmp: bytes = b""

    def read_orientation(self) -> int:
        """Return the EXIF orientation or, without one, XMP's. It is 1 (upright) if both are absent or corrupt."""
        if self.exif and (orientation := _read_exif_orientation(self.exif)) is not None:
            return orientation
        match = XMP_ORIENTATION_PATTERN.search(self.xmp, 0, MAX_TEXT_METADATA_BYTES)
        return int(match[1]) if match else 1


def _read_exif_orientation(exif: bytes) -> int | None:
    """Pillow's parser is not used: it copies the value of every tag, and all tags may refer to one large value."""
    tiff = exif.removeprefix(EXIF_PREFIX)
    byte_order = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory_offset,) = struct.unpack_from(f"{byte_order}I", tiff, 4)
        (entry_count,) = struct.unpack_from(f"{byte_order}H", tiff, directory_offset)
        for index in range(entry_count):
            entry_offset = directory_offset + 2 + index * IFD_ENTRY_BYTES
            tag, value_type = struct.unpack_from(f"{byte_order}HH", tiff, entry_offset)
            if tag == ORIENTATION_TAG:
                value_format = "I" if value_type == TIFF_LONG_TYPE else "H"
                return struct.unpack_from(byte_order + value_format, tiff, entry_offset + 8)[0]
    except struct.error:
        pass
    return None
