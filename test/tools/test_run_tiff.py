"""`torchloom run` on the many kinds of TIFF."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from model_files import passing
from PIL import Image, ImageOps

DEEP = np.random.default_rng(0).integers(0, 65536, (18, 21, 4), np.uint16)
GREY, RGB, ALPHA = DEEP[..., 0], DEEP[..., :3], DEEP[..., 3:]
BYTES = (DEEP >> 8).astype(np.uint8)
SIGNED = GREY.view(np.int16)


def read(command, type_, options=""):
    passing(type_)
    said = command(f"run m.mlir in.tif -o out.npy {options}")
    return np.load("out.npy"), said


@pytest.mark.parametrize(
    ("pixels", "settings"),
    [
        (GREY / np.float32(-7), {"byteorder": ">", "compression": "zlib"}),
        (GREY / 7, {"compression": "lzw", "predictor": True, "bigtiff": True}),
        (SIGNED, {"byteorder": ">", "compression": "zlib"}),
        (SIGNED.astype(np.int32), {"byteorder": ">", "compression": "zlib", "tile": (16, 16)}),
        (GREY * np.uint32(65537), {}),
        (BYTES[..., 0].view(np.int8), {}),
        (RGB / np.float32(7), {"photometric": "rgb"}),
    ],
)
def test_numbers_without_a_range_are_kept(command, pixels, settings):
    tifffile.imwrite("in.tif", pixels, **settings)
    tensor, said = read(command, "[?,?,?],f64", "--layout HWC")
    assert np.array_equal(tensor, np.atleast_3d(pixels)) and "note" not in said


@pytest.mark.parametrize(
    ("pixels", "settings", "expected"),
    [
        (GREY, {"byteorder": ">", "compression": "zlib"}, GREY / 65535),
        (GREY, {"photometric": "miniswhite"}, 1 - GREY / 65535),
        (GREY >> 4, {"bitspersample": 12}, (GREY >> 4) / 4095),
        (GREY >> 4, {"bitspersample": 12, "photometric": "miniswhite"}, 1 - (GREY >> 4) / 4095),
        (
            BYTES[..., 0] >> 4,
            {"bitspersample": 4, "photometric": "miniswhite"},
            1 - (GREY >> 12) / 15,
        ),
        (RGB, {}, RGB / 65535),
        (RGB.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, RGB / 65535),
        (DEEP[..., :2], {"photometric": "minisblack", "extrasamples": [2]}, DEEP[..., :2] / 65535),
    ],
)
def test_shades_keep_all_their_bits(command, pixels, settings, expected):
    tifffile.imwrite("in.tif", pixels, **settings)
    tensor, said = read(command, "[?,?,?],f32", "--layout HWC --range 0 1")
    assert np.array_equal(tensor, np.atleast_3d(expected).astype(np.float32))
    assert "note" not in said


def test_12_bits_are_numbers_or_are_rounded(command):
    tifffile.imwrite("in.tif", GREY >> 4, bitspersample=12)
    assert np.array_equal(read(command, "[?,?],si32")[0], GREY >> 4)
    tensor, said = read(command, "[?,?],ui8")
    assert np.array_equal(tensor, np.rint((GREY >> 4) / 4095 * 255)) and "12 bits" in said


def test_16_bit_channels_are_converted(command):
    tifffile.imwrite("in.tif", DEEP, photometric="rgb", extrasamples=["unassalpha"])
    tensor, said = read(command, "[?,?],si32")
    assert np.array_equal(tensor, np.rint(RGB @ (0.299, 0.587, 0.114)))
    assert "turned to grey" in said and "transparency is ignored" in said
    tensor, _ = read(command, "[?,?,3],si32", "--background red")
    assert np.array_equal(tensor, np.rint(RGB * (ALPHA / 65535) + (65535 - ALPHA) * [1, 0, 0]))
    tifffile.imwrite("in.tif", DEEP, photometric="separated")
    tensor, _ = read(command, "[?,?,3],si32")
    assert np.array_equal(tensor, np.rint((1 - RGB / 65535) * (65535 - ALPHA)))


def assert_as_in_pillow(command):
    expected = ImageOps.exif_transpose(Image.open("in.tif"))
    expected = expected.convert("RGB" if expected.mode == "LAB" else "RGBA").convert("RGBA")
    assert np.array_equal(read(command, "[?,?,4],ui8")[0], expected)


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        ("1", {"compression": "group4", "tiffinfo": {262: 0, 266: 2}}),
        ("1", {"compression": "group3"}),
        ("LA", {"compression": "packbits"}),
        ("P", {"compression": "tiff_lzw"}),
        ("PA", {}),
        ("CMYK", {}),
        ("CMYK", {"compression": "jpeg"}),
        ("RGB", {"compression": "jpeg"}),
        ("YCbCr", {"compression": "jpeg", "tiffinfo": {274: 6}}),
        ("YCbCr", {"compression": "tiff_lzw"}),
        ("LAB", {}),
        ("RGB", {"compression": "tiff_lzw", "tiffinfo": {530: (2, 2)}}),
        ("L", {"tiffinfo": {317: 2}}),
        ("RGB", {"tiffinfo": {700: b'<a tiff:Orientation="8"/>'}}),
        *(("RGB", {"tiffinfo": {274: orientation}}) for orientation in range(2, 9)),
    ],
)
def test_common_kinds_are_as_in_pillow(command, mode, settings):
    image = Image.fromarray(BYTES if mode in ("LA", "PA") else BYTES[..., :3])
    image.convert(mode).save("in.tif", **settings)
    assert_as_in_pillow(command)


@pytest.mark.parametrize("scale", [1, 256, 257])
def test_a_palette_may_have_8_or_16_bits(command, scale):
    colours = BYTES.reshape(-1, 4)[:256, :3]
    tifffile.imwrite("in.tif", BYTES[..., 0], colormap=colours.T * np.uint16(scale))
    assert np.array_equal(read(command, "[?,?,3],ui8")[0], colours[BYTES[..., 0]])


def test_premultiplied_alpha_is_as_in_pillow(command):
    tifffile.imwrite("in.tif", BYTES, photometric="rgb", extrasamples=["assocalpha"])
    assert_as_in_pillow(command)


@pytest.mark.parametrize("compression", [None, "lzw"])
def test_the_lengths_of_strips_may_be_missing(command, compression):
    tifffile.imwrite("in.tif", GREY > 30000, photometric="minisblack", compression=compression)
    with tifffile.TiffFile("in.tif") as tiff:
        place = tiff.pages.first.tags["StripByteCounts"].offset
    with open("in.tif", "r+b") as file:
        file.seek(place)
        file.write(b"\xf0\xf0")  # The number of no tag
    assert np.array_equal(read(command, "[?,?],i1")[0], GREY > 30000)


def test_a_missing_tile_is_noted(command):
    tiles = iter([GREY[:16, :16], None])
    tifffile.imwrite(
        "in.tif", tiles, shape=(16, 32), dtype=GREY.dtype, tile=(16, 16), compression="zlib"
    )
    tensor, said = read(command, "[?,?],si32")
    assert np.array_equal(tensor, np.pad(GREY[:16, :16], [(0, 0), (0, 16)])) and "no data" in said


def test_further_channels_are_noted(command):
    tifffile.imwrite("in.tif", RGB, photometric="minisblack", planarconfig="contig")
    tensor, said = read(command, "[?,?],si32")
    assert np.array_equal(tensor, GREY) and "first 1 of its 3 channels" in said


@pytest.mark.parametrize(
    ("pixels", "settings", "tags", "message"),
    [
        (GREY.astype(np.complex64), {}, {}, "(complex64) is not supported"),
        (RGB, {"photometric": "cielab"}, {}, "CIELAB with 3 samples of 16 bits"),
        (BYTES.T[:3], {"photometric": "cielab", "planarconfig": "separate"}, {}, "separate planes"),
        (BYTES[..., :3], {"photometric": "ycbcr"}, {"YCbCrSubSampling": (2, 2)}, "subsampled"),
        (GREY, {}, {"ImageWidth": 25_000, "ImageLength": 20_001}, "more than 500,000,000 pixels"),
    ],
)
def test_other_kinds_are_refused(command, pixels, settings, tags, message):
    tifffile.imwrite("in.tif", pixels, **settings)
    with tifffile.TiffFile("in.tif", mode="r+") as tiff:
        for name, value in tags.items():
            tiff.pages.first.tags[name].overwrite(value)
    passing("[?,?],f32")
    assert message in command("run m.mlir in.tif -o out.npy", 1)


@pytest.mark.parametrize("compression", [None, "jpeg"])
@pytest.mark.parametrize("length", [8, 20, -30])
def test_a_cut_file_is_refused(command, compression, length):
    tifffile.imwrite("in.tif", BYTES[..., 0], compression=compression)
    Path("in.tif").write_bytes(Path("in.tif").read_bytes()[:length])
    passing("[?,?],ui8")
    assert command("run m.mlir in.tif -o out.npy", 1).startswith("in.tif: error: cannot read it")


def test_other_images_do_not_import_tifffile(command):
    Image.fromarray(BYTES).save("in.png")
    passing("[?,?,4],ui8")
    script = """import sys
from torchloom.tools.cli import main
assert main("run m.mlir in.png -o out.npy".split()) == 0
assert not {"tifffile", "imagecodecs"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_uint16_program_keeps_all_bits(command, channels):
    pixels, alpha = DEEP[..., :channels], [2] * (channels % 2 == 0)
    kind = "rgb" if channels > 2 else "minisblack"
    tifffile.imwrite("in.tif", pixels.squeeze(), photometric=kind, extrasamples=alpha)
    passing(f"[?,?,{channels}],ui16")
    command("run m.mlir in.tif -o out.tif")
    assert np.array_equal(tifffile.imread("out.tif"), pixels.squeeze())
    said = command("run m.mlir in.tif -o out.png", status=int(channels > 1))
    assert ("use .tif" in said) == (channels > 1)


def test_a_dark_uint16_result_stays_dark(command):
    Path("in").mkdir()
    Image.fromarray(GREY >> 8).save("in/a.png")
    passing("[?,?],ui16")
    command("run m.mlir in -o out")
    written = np.asarray(Image.open("out/a.png"))
    assert written.dtype == np.uint16 and np.array_equal(written, GREY >> 8)
