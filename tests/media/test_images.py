"""Image decoding: formats, color modes, EXIF orientation, corrupt data and size limits."""

import struct
import tracemalloc
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

from gazeserve.errors import InvalidInput, PayloadTooLarge
from gazeserve.media.decode_cost import estimate_decode_cost
from gazeserve.media.images import decode_image, read_baseline_jpeg_header
from images import build_png_with_declared_size, encode_test_image, load_portrait

FORMATS = ["JPEG", "PNG", "WEBP"]
PIXELS = load_portrait()
GRAYSCALE_PIXELS = cv2.cvtColor(PIXELS, cv2.COLOR_RGB2GRAY)
JPEG = encode_test_image(PIXELS)
THUMBNAILS = {image_format: encode_test_image(PIXELS[::16, ::16], image_format) for image_format in FORMATS}
# EXIF orientation -> the transposition from the upright image to the stored one.
STORED_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def compute_decoding_error(data, expected=PIXELS):
    """Return the mean absolute difference between the decoded `data` and `expected`."""
    return np.abs(decode_image(data).astype(int) - expected).mean()


def remove_huffman_tables(jpeg):
    while (start := jpeg.find(b"\xff\xc4", 0, jpeg.index(b"\xff\xda"))) >= 0:
        segment_length = int.from_bytes(jpeg[start + 2 : start + 4])
        jpeg = jpeg[:start] + jpeg[start + 2 + segment_length :]
    return jpeg


LOSSLESS_ENCODERS = {
    "png": lambda: encode_test_image(PIXELS, "PNG"),
    "png_with_alpha": lambda: encode_test_image(Image.fromarray(PIXELS).convert("RGBA"), "PNG"),
    "png_16_bit": lambda: cv2.imencode(".png", PIXELS[..., ::-1].astype(np.uint16) * 257)[1].tobytes(),
    "webp": lambda: encode_test_image(PIXELS, "WEBP", lossless=True, method=0),
}
EQUIVALENT_JPEG_ENCODERS = {
    "progressive": lambda: encode_test_image(PIXELS, progressive=True),
    "mjpeg_without_huffman_tables": lambda: remove_huffman_tables(JPEG),
    "padding_after_end_marker": lambda: JPEG + bytes(500),
    "padding_before_end_marker": lambda: JPEG[:-2] + bytes(30) + JPEG[-2:],
    "no_end_marker": lambda: JPEG[:-2],
    "padding_instead_of_end_marker": lambda: JPEG[:-2] + bytes(500),
    "progressive_without_end_marker": lambda: encode_test_image(PIXELS, progressive=True)[:-2],
    "scan_markers_in_comment": lambda: encode_test_image(PIXELS, comment=b"\xff\xda" * 100),
    "scan_markers_after_end_marker": lambda: JPEG + b"\xff\xda\0\2" * 100,
    "padding_between_segments": lambda: JPEG[:20] + bytes(2) + JPEG[20:],
}


@pytest.mark.parametrize("encoding", LOSSLESS_ENCODERS)
def test_decode_image_is_exact_for_lossless_encoding(encoding):
    assert compute_decoding_error(LOSSLESS_ENCODERS[encoding]()) == 0


@pytest.mark.parametrize("encoding", EQUIVALENT_JPEG_ENCODERS)
def test_decode_image_gives_same_pixels_for_equivalent_jpeg(encoding):
    data = EQUIVALENT_JPEG_ENCODERS[encoding]()
    assert data != JPEG
    assert compute_decoding_error(data, decode_image(JPEG)) == 0


@pytest.mark.parametrize(
    ("mode", "image_format", "options"),
    [
        pytest.param("RGB", "JPEG", {}, id="jpeg"),
        pytest.param("CMYK", "JPEG", {}, id="cmyk_jpeg"),
        pytest.param("RGB", "WEBP", {}, id="webp"),
        pytest.param("P", "PNG", {"transparency": bytes([9, 99])}, id="palette_png_with_transparency"),
    ],
)
def test_decode_image_approximates_lossy_encoding(mode, image_format, options):
    image = Image.fromarray(PIXELS)
    converted = image.quantize() if mode == "P" else image.convert(mode)
    assert compute_decoding_error(encode_test_image(converted, image_format, **options)) < 4


@pytest.mark.parametrize(
    "pixels",
    [
        pytest.param(GRAYSCALE_PIXELS, id="8_bit"),
        pytest.param(GRAYSCALE_PIXELS.astype(np.uint16) * 257, id="16_bit"),
        pytest.param(np.dstack([GRAYSCALE_PIXELS, np.full_like(GRAYSCALE_PIXELS, 255)]), id="with_alpha"),
    ],
)
def test_decode_image_expands_grayscale_to_rgb(pixels):
    assert np.array_equal(decode_image(encode_test_image(pixels, "PNG")), np.dstack([GRAYSCALE_PIXELS] * 3))


@pytest.mark.parametrize("image_format", FORMATS)
@pytest.mark.parametrize("orientation", STORED_TRANSPOSITIONS)
def test_decode_image_applies_exif_orientation(image_format, orientation):
    upright = PIXELS[100:220, 240:400]
    stored = Image.fromarray(upright).transpose(STORED_TRANSPOSITIONS[orientation])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encode_test_image(stored, image_format, exif=exif)
    assert compute_decoding_error(data, upright) < 5
    assert decode_image(data).flags.c_contiguous


XMP_ATTRIBUTE = '<rdf:Description tiff:Orientation="6"/>'
XMP_ELEMENT = "<tiff:Orientation>6</tiff:Orientation>"


def build_exif(**tags):
    exif = Image.Exif()
    exif.update({ExifTags.Base[name]: value for name, value in tags.items()})
    return exif.tobytes()


def build_png_text(method_name, keyword, text, is_compressed):
    png_text = PngInfo()
    getattr(png_text, method_name)(keyword, text, zip=is_compressed)
    return {"pnginfo": png_text}


@pytest.mark.parametrize(
    ("image_format", "options"),
    [
        pytest.param("JPEG", {"xmp": XMP_ATTRIBUTE.encode()}, id="jpeg_attribute"),
        pytest.param("JPEG", {"xmp": XMP_ELEMENT.encode(), "exif": build_exif(Make="a")}, id="jpeg_exif_without_tag"),
        pytest.param("JPEG", {"xmp": b"tiff:Orientation='3'", "exif": build_exif(Orientation=6)}, id="exif_overrides"),
        pytest.param("WEBP", {"xmp": XMP_ELEMENT.encode()}, id="webp"),
        pytest.param("PNG", build_png_text("add_itxt", "XML:com.adobe.xmp", XMP_ELEMENT, False), id="png"),
        pytest.param("PNG", build_png_text("add_itxt", "XML:com.adobe.xmp", XMP_ELEMENT, True), id="png_compressed"),
        pytest.param(
            "PNG",
            build_png_text("add_text", "Raw profile type exif", f"\nexif\n32\n{build_exif(Orientation=6).hex()}", True),
            id="png_raw_profile",
        ),
    ],
)
def test_decode_image_applies_orientation_from_text_metadata(image_format, options):
    upright = PIXELS[100:220, 240:400]
    data = encode_test_image(Image.fromarray(upright).transpose(STORED_TRANSPOSITIONS[6]), image_format, **options)
    assert compute_decoding_error(data, upright) < 5
    if image_format == "JPEG":
        assert read_baseline_jpeg_header(data, max_pixels=10**6).quarter_turns == 3


@pytest.mark.parametrize(
    ("image_format", "options", "expected_work_factor"),
    [
        pytest.param("JPEG", {"exif": build_exif(Orientation=6)}, 1, id="baseline_jpeg"),
        pytest.param("JPEG", {"progressive": True}, 4, id="progressive_jpeg"),
        pytest.param("PNG", {}, 4, id="png"),
        pytest.param("WEBP", {}, 4, id="lossy_webp"),
        pytest.param("WEBP", {"lossless": True}, 4, id="lossless_webp"),
        pytest.param("WEBP", {"exif": build_exif(Orientation=6)}, 4, id="extended_webp"),
    ],
)
def test_estimate_decode_cost_reads_header(image_format, options, expected_work_factor):
    data = encode_test_image(np.zeros((300, 500, 3), np.uint8), image_format, **options)
    assert estimate_decode_cost(data) == (150_000, expected_work_factor * 150_000)


@pytest.mark.parametrize("image_format", FORMATS)
@pytest.mark.parametrize("length_fraction", [0.05, 0.5, 0.9])
def test_decode_image_rejects_truncated_file(image_format, length_fraction):
    data = THUMBNAILS[image_format]
    with pytest.raises(InvalidInput, match="truncated"):
        decode_image(data[: int(len(data) * length_fraction)])


def test_decode_image_rejects_truncated_jpeg_with_end_marker():
    with pytest.raises(InvalidInput, match="truncated"):
        decode_image(JPEG[: len(JPEG) // 2] + b"\xff\xd9")


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        pytest.param(b"", "empty", id="empty"),
        pytest.param(b"%PDF-1.7", "Not an image.*PDF", id="pdf"),
        pytest.param(b"\0\0\0\x18ftypisom", "video", id="mp4"),
    ],
)
def test_decode_image_identifies_unsupported_data(data, expected_message):
    with pytest.raises(InvalidInput, match=expected_message):
        decode_image(data)


@pytest.mark.parametrize(
    ("width_px", "height_px"),
    [
        pytest.param(60_000, 60_000, id="both_limits"),
        pytest.param(8000, 8000, id="pixel_limit"),
        pytest.param(20_000, 1, id="side_limit"),
    ],
)
def test_decode_image_rejects_oversized_header(width_px, height_px):
    with pytest.raises(PayloadTooLarge, match=f"{width_px}x{height_px}"):
        decode_image(build_png_with_declared_size(width_px, height_px))


@pytest.mark.parametrize("image_format", FORMATS)
def test_decode_image_enforces_exact_pixel_limit(image_format):
    assert decode_image(THUMBNAILS[image_format], max_pixels=1200).shape == (30, 40, 3)
    with pytest.raises(PayloadTooLarge):
        decode_image(THUMBNAILS[image_format], max_pixels=1199)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@given(st.sampled_from(FORMATS), st.dictionaries(st.integers(0, 700), st.integers(0, 255), max_size=6))
def test_decode_image_decodes_or_rejects_corrupt_file(image_format, replaced_bytes):
    data = bytes(replaced_bytes.get(offset, byte) for offset, byte in enumerate(THUMBNAILS[image_format]))
    try:
        pixels = decode_image(data, max_pixels=1_000_000)
    except InvalidInput, PayloadTooLarge:
        return
    assert pixels.dtype == np.uint8
    assert pixels.shape[2:] == (3,)


@pytest.mark.parametrize("padding", [b"", bytes(5000)], ids=["unpadded", "padded"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}], ids=str)
def test_decode_image_rejects_jpeg_truncated_at_any_offset(options, padding):
    jpeg = encode_test_image(PIXELS[::16, ::16], **options)
    min_missing_bytes = 32 if padding else 3  # A zero byte is a valid encoding of the last two chroma blocks.
    for length in range(3, len(jpeg) - min_missing_bytes + 1):
        with pytest.raises(InvalidInput, match="truncated"):
            decode_image(jpeg[:length] + padding)


def repeat_last_scan(jpeg, count):
    return jpeg[:-2] + jpeg[jpeg.rindex(b"\xff\xda") : -2] * count + jpeg[-2:]


def insert_png_chunks(chunk_type, content, count):
    chunk = len(content).to_bytes(4) + chunk_type + content + zlib.crc32(chunk_type + content).to_bytes(4)
    header_bytes = 33
    return THUMBNAILS["PNG"][:header_bytes] + chunk * count + THUMBNAILS["PNG"][header_bytes:]


EXCESSIVE_ENCODERS = {
    "progressive_scans": lambda: repeat_last_scan(encode_test_image(PIXELS[::16, ::16], progressive=True), 20_000),
    "baseline_scans": lambda: repeat_last_scan(THUMBNAILS["JPEG"], 32),
    "jpeg_segments": lambda: JPEG[:2] + b"\xff\xfe\0\2" * 2048 + JPEG[2:],
    "png_chunks": lambda: insert_png_chunks(b"IDAT", b"", 65_536),
}


@pytest.mark.parametrize("encoding", EXCESSIVE_ENCODERS)
def test_both_decoders_reject_excessive_structure(encoding):
    data = EXCESSIVE_ENCODERS[encoding]()
    assert read_baseline_jpeg_header(data, max_pixels=10**6) is None
    with pytest.raises(PayloadTooLarge, match=encoding.rpartition("_")[2]):
        decode_image(data)


def test_decode_image_does_not_decompress_png_metadata():
    data = insert_png_chunks(b"iCCP", b"name\0\0" + zlib.compress(bytes(2 << 20)), 100)  # above Pillow's limit
    assert np.array_equal(decode_image(data), decode_image(THUMBNAILS["PNG"]))


@pytest.mark.parametrize("image_format", FORMATS)
def test_decode_image_does_not_copy_overlapping_exif_values(image_format):
    entries = [struct.pack(">HHII", tag, 7, 40_000, 8) for tag in range(1000, 5000)]
    entries.append(struct.pack(">HHIHH", ExifTags.Base.Orientation, 3, 1, 6, 0))
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, len(entries)) + b"".join(entries) + bytes(4)
    data = encode_test_image(PIXELS[::16, ::16], image_format, exif=exif)
    tracemalloc.start()
    try:
        assert decode_image(data).shape == (40, 30, 3)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
