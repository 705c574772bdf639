"""`torchloom run` on images: what the program is given, and what is written."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from model_files import passing
from PIL import Image

RGB = np.random.default_rng(0).integers(0, 256, (6, 7, 3), np.uint8)
GREY, ALPHA = RGB[..., 0], RGB[..., 1]
DEEP = GREY.astype(np.uint16) * 256 + ALPHA
PLANES = RGB.transpose(2, 0, 1)


def given(command, image, type_, options="", file="in.png", **settings):
    """The tensor that `image` becomes, and what was said about it."""
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, **settings)
    passing(type_)
    said = command(f"run m.mlir {file} -o out.npy {options}")
    return np.load("out.npy"), said


def palette():
    image = Image.fromarray(GREY % 4).convert("P")
    image.putpalette(RGB[0, :4].tobytes())
    return image


@pytest.mark.parametrize(
    ("image", "type_", "expected"),
    [
        (RGB, "[?,?,3],ui8", RGB),
        (RGB, "[3,6,7],ui8", PLANES),
        (RGB, "[?,3,?,?],ui8", PLANES[None]),
        (RGB, "[1,?,?,3],si32", RGB[None]),
        (RGB, "[1,?,6,7],ui8", PLANES[None]),
        (RGB[:3, :3], "[?,?,3],ui8", RGB[:3, :3]),
        (RGB, "[?,?,4],ui8", np.dstack([RGB, np.full_like(GREY, 255)])),
        (GREY, "[?,?],ui8", GREY),
        (GREY, "[?,?,3],ui8", np.dstack([GREY] * 3)),
        (np.dstack([GREY] * 3), "[1,1,?,?],ui8", GREY[None, None]),
        (RGB[..., :2], "[?,?,2],ui8", RGB[..., :2]),
        (GREY > 99, "[?,?],ui8", (GREY > 99) * 255),
        (GREY > 99, "[?,?],i1", GREY > 99),
        (DEEP, "[?,?],si32", DEEP),
        (palette(), "[?,?,3],ui8", RGB[0][GREY % 4]),
        (palette(), "[1,?,?],si64", GREY[None] % 4),
    ],
)
def test_an_image_is_arranged_without_loss(command, image, type_, expected):
    tensor, said = given(command, image, type_)
    assert np.array_equal(tensor, expected)
    assert "note" not in said


def test_floats_span_the_range(command):
    tensor, said = given(command, RGB, "[3,?,?],f32")
    assert np.array_equal(tensor, PLANES.astype(np.float32) / 255) and "--range" in said
    tensor, said = given(command, RGB, "[3,?,?],f32", "--range 0 255")
    assert np.array_equal(tensor, PLANES) and "note" not in said
    tensor, _ = given(command, DEEP, "[3,?,?],f32", "--range -1 1")
    assert np.allclose(tensor, DEEP / 32767.5 - 1, atol=1e-7)


@pytest.mark.parametrize(
    ("file", "dtype"), [("in.png", "<u2"), ("in.tif", ">u2"), ("in.pgm", "<u2")]
)
def test_16_bits_are_scaled_and_not_clipped(command, file, dtype):
    tensor, said = given(command, DEEP.astype(dtype), "[?,?,3],ui8", file=file)
    assert np.array_equal(tensor[..., 2], np.rint(DEEP / 257)) and "rounded to 8" in said


def test_16_bit_colour_is_read_with_a_note(command):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    rows = b"".join(b"\0" + (row * np.uint16(257)).astype(">u2").tobytes() for row in RGB)
    parts = [b"IHDR" + struct.pack(">IIBB3x", 7, 6, 16, 2), b"IDAT" + zlib.compress(rows), b"IEND"]
    Path("in.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)))
    passing("[?,?,3],ui8")
    assert "only 8 of its 16 bits" in command("run m.mlir in.png -o out.npy")
    assert np.array_equal(np.load("out.npy"), RGB)


def test_transparency_is_kept_blended_or_noted(command):
    clear = GREY % 4 == 1
    tensor, _ = given(command, palette(), "[?,?,4],ui8", transparency=1)
    assert np.array_equal(tensor, np.dstack([RGB[0][GREY % 4], ~clear * 255]))
    tensor, _ = given(command, palette(), "[?,?,3],ui8", "--background red", transparency=1)
    assert np.array_equal(tensor, np.where(clear[..., None], [255, 0, 0], RGB[0][GREY % 4]))
    tensor, said = given(command, np.dstack([RGB, ALPHA]), "[?,?,3],ui8")
    assert np.array_equal(tensor, RGB) and "--background" in said


def test_colours_become_grey_or_stay_indices(command):
    tensor, said = given(command, palette(), "[?,?],ui8")
    assert np.array_equal(tensor, palette().convert("L")) and "--indices" in said
    assert np.array_equal(given(command, palette(), "[?,?],ui8", "--indices")[0], GREY % 4)


def test_cmyk_is_no_rgba(command):
    cmyk = Image.fromarray(RGB).convert("CMYK")
    tensor, _ = given(command, cmyk, "[?,?,4],ui8", file="in.tif")
    assert np.array_equal(tensor, np.dstack([RGB, np.full_like(GREY, 255)]))


@pytest.mark.parametrize("file", ["in.png", "in.tif", "in.webp"])
def test_a_photo_is_turned_upright(command, file):
    exif = Image.Exif()
    exif[0x0112] = 6
    tensor, _ = given(command, RGB, "[7,6,3],ui8", file=file, exif=exif, lossless=True)
    assert np.array_equal(tensor, np.rot90(RGB, -1))


def exif_of(*tags):
    """Each tag is its number, its type, its count and four bytes of value."""
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("resolution", [(2, 3, b"72"), (2, 1, b""), (1, 1, b"H"), (7, 1, b"H")])
@pytest.mark.parametrize("file", ["in.jpg", "in.png"])
def test_a_mistyped_exif_tag_does_no_harm(command, file, resolution):
    turned, in_inches = (0x0112, 3, 1, b"\6"), (0x0128, 3, 1, b"\2")
    exif = exif_of(turned, (0x011A, *resolution), in_inches)
    tensor, said = given(command, RGB, "[7,6,3],ui8", file=file, exif=exif)
    Image.fromarray(RGB).save(file)
    assert np.array_equal(tensor, np.rot90(Image.open(file), -1)) and "note" not in said


@pytest.mark.parametrize("exif", [exif_of((0x0112, 2, 3, b"up")), b"Exif\0\0not a TIFF header"])
def test_a_damaged_orientation_is_noted(command, exif):
    tensor, said = given(command, RGB, "[6,7,3],ui8", exif=exif)
    assert np.array_equal(tensor, RGB) and "not turned upright" in said


def test_a_photo_of_200_megapixels_opens(command):
    Image.new("L", (16320, 12240), 128).save("in.jpg")
    passing("[?,?],ui8")
    assert "note" not in command("run m.mlir in.jpg -o out.npy")
    tensor = np.load("out.npy", mmap_mode="r")
    assert tensor.shape == (12240, 16320) and (tensor[-1] == 128).all()
    del tensor
    Path("out.npy").unlink()


@pytest.mark.parametrize("height", [20_001, 60_000])
def test_too_many_pixels_are_refused(command, height):
    Path("in.pgm").write_text(f"P5 25000 {height} 255 ")
    passing("[?,?],ui8")
    assert "more than 500,000,000 pixels" in command("run m.mlir in.pgm -o out.npy", 1)


def test_further_frames_are_noted(command):
    more = {"save_all": True, "append_images": [Image.fromarray(ALPHA)]}
    tensor, said = given(command, GREY, "[?,?],ui8", file="in.tif", **more)
    assert np.array_equal(tensor, GREY) and "first of its frames" in said


@pytest.mark.parametrize(
    ("type_", "message"),
    [
        ("[?,?,?],ui8", "may be CHW or HWC; choose with --layout"),
        ("[1,3,8,9],f32", "it is 7 x 6 pixels, but arg0 is float32[1, 3, 8, 9]"),
        ("[8,3,6,7],f32", "not one image"),
        ("[?,?],i1", "several shades"),
        ("[?,?,3],si8", "cannot hold"),
    ],
)
def test_an_image_that_does_not_fit_is_refused(command, type_, message):
    Image.fromarray(RGB).save("in.png")
    passing(type_)
    said = command("run m.mlir in.png -o out.npy", 1)
    assert said.startswith("in.png: error: ") and message in said


def test_layout_decides(command):
    assert np.array_equal(given(command, RGB, "[?,?,?],ui8", "--layout chw")[0], PLANES)


@pytest.mark.parametrize(
    ("pixels", "type_", "suffix"),
    [
        (RGB, "[1,3,?,?],f32", "png"),
        (RGB, "[1,3,?,?],f16", "bmp"),
        (RGB[:3, :4], "[3,?,?],ui8", "ppm"),
        (np.dstack([RGB, ALPHA // 128 * 255]), "[4,?,?],f32", "webp"),
        (DEEP, "[1,1,?,?],f32", "png"),
        (GREY * np.float32(-1.5), "[?,?],f32", "tif"),
    ],
)
def test_an_image_comes_back_unchanged(command, pixels, type_, suffix):
    Image.fromarray(pixels).save("in.tif")
    passing(type_)
    command(f"run m.mlir in.tif -o out.{suffix}")
    assert np.array_equal(Image.open(f"out.{suffix}"), pixels)


def written(command, array, options="-o out.png", status=0):
    np.save("in.npy", array)
    dtype = {"bool": "i1", "uint8": "ui8", "int64": "si64", "float32": "f32"}[array.dtype.name]
    passing(f"{list(array.shape)},{dtype}")
    return command(f"run m.mlir in.npy {options}", status)


@pytest.mark.parametrize(
    ("array", "options", "expected"),
    [
        (GREY[None].astype(np.int64), "", GREY),
        (DEEP.astype(np.int64), "", DEEP),
        (GREY > 99, "", (GREY > 99) * 255),
        (PLANES.astype(np.float32), "--output-range 0 255", RGB),
        (np.float32([[-0.1, 0.2, 1.1]]), "", [[0, 51, 255]]),
        (PLANES[..., :3], "--output-layout CHW", RGB[:, :3]),
    ],
)
def test_a_result_becomes_an_image(command, array, options, expected):
    written(command, array, f"-o out.png {options}")
    assert np.array_equal(Image.open("out.png"), expected)


@pytest.mark.parametrize(
    ("array", "file", "message"),
    [
        (PLANES.astype(np.float32), "out.png", "--output-range"),
        (np.float32([[np.nan]]), "out.png", "NaN"),
        (np.int64([[-1]]), "out.png", "use .tif"),
        (GREY.astype(np.int64), "out.jpg", "would change its labels"),
        (np.dstack([RGB, ALPHA]), "out.bmp", "cannot hold mode RGBA"),
        (np.stack([PLANES] * 2), "out.png", "not one image"),
        (PLANES[..., :3], "out.png", "--output-layout"),
    ],
)
def test_a_result_is_not_spoiled_to_fit_an_image(command, array, file, message):
    said = written(command, array, f"-o {file}", 1)
    assert said.startswith(f"{file}: error: ") and message in said
    assert not Path(file).exists()
