"""PIL images in an accelerated call get Pillow's answer."""

import copy
import io
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from eager_checks import assert_as_eager, photo, programs_in
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from torchvision.transforms.functional import pil_to_tensor, to_pil_image, to_tensor

import torchloom
from torchloom.deferred import pillow_core

pytestmark = pytest.mark.skipif(pillow_core.RELEASE < (11, 3), reason="Pillow exports no pixels")

CAT, GREY = photo("chelsea"), photo("chelsea", mode="L")  # 451 x 300
PORTRAIT = photo("astronaut", (203, 331))
MODES = ("L", "RGB", "RGBA", "RGBa", "LA", "P", "1", "I", "I;16", "F", "CMYK", "YCbCr")


def shrunk(image):
    return image.resize((240, 180))


def in_mode(mode):
    through = {"RGBa": "RGBA", "I;16": "L"}.get(mode, mode)
    return photo("chelsea", mode=through).convert(mode)


def resizes_in(report):
    return sum("pillow_resize" in x for x in programs_in(report))


def check(fn, *images, **options):
    """Each is an image, or a function that makes one."""
    samples = [partial(lambda x: (x(),), x) if callable(x) else (x,) for x in images]
    return assert_as_eager(fn, samples, **options)


def slow_except(values, *quick):
    """Each filter, mode or layout of a resize is another program, and takes seconds to compile."""
    return [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in values]


@pytest.mark.parametrize("name", slow_except(Image.Resampling.__members__, "BICUBIC", "NEAREST"))
def test_every_filter(name):
    def resize(image, size, box=None, reducing_gap=None):
        return image.copy().resize(size, Image.Resampling[name], box, reducing_gap)

    compiled = [
        (CAT, (224, 224)),
        (CAT, (700, 413)),
        (CAT, (451, 100)),
        (CAT, (120, 300)),
        (PORTRAIT, (150, 500)),
        (CAT, (224, 200), (10, 20, 400, 290)),
        (CAT, (224, 200), (10.3, 20.7, 399.9, 123.456)),
        (CAT, (200, 200), (30, 40, 230, 240)),
        (CAT, (200, 200), (30.5, 40, 230.5, 240)),
        (CAT, (451, 300), (0, 0.25, 451, 300)),
        (CAT, (200, 200), (100, 100, 100.5, 101)),
        (CAT, (200, 200), (100, 100, 100 + 1e-9, 101)),
        (CAT, (300, 200), None, 2.0),
    ]
    assert resizes_in(assert_as_eager(resize, compiled)) >= len(compiled)
    assert_as_eager(resize, [(CAT, (100, 60), None, 1.0), (CAT, (50, 70), (5, 6.5, 440, 290), 2)])


@pytest.mark.slow
@pytest.mark.parametrize("size", [(1, 1), (3, 2), (1, 200), (200, 1)], ids=str)
def test_resizes_to_few_pixels(size):
    check(lambda x: x.resize(size), CAT, compiles=True)


def test_resizes_of_tiny_and_thin_images():
    check(shrunk, photo(size=(1, 1)), photo(size=(7, 5)), compiles=False)
    check(shrunk, photo(size=(20, 2500)), photo(size=(2500, 20)), compiles=True)
    check(lambda x: shrunk(x.crop((5, 5, 14, 11))), CAT, compiles=True)


@pytest.mark.parametrize("mode", MODES)
def test_every_mode(mode):
    def steps(image):
        part = image.crop((20, 10, 420, 290))
        return shrunk(part), np.array(ImageOps.mirror(part)), np.asarray(image)

    report = check(steps, in_mode(mode))
    assert bool(resizes_in(report)) == (mode in ("L", "RGB", "RGBA", "RGBa"))


def test_nearest_resizes_leave_colours_under_transparent_pixels():
    def resize(image):
        return image.crop((1, 1, 400, 280)).resize((300, 300), Image.Resampling.NEAREST)

    assert resizes_in(check(resize, in_mode("RGBA")))


@pytest.mark.parametrize(
    "box",
    [
        *((10, 20, 200, 170), (0, 0, 240, 180), None, (10.5, 20.5, 199.5, 170.49)),
        pytest.param((9, 9, 10, 10), marks=pytest.mark.slow),
        *((-10, -20, 200, 170), (100, 100, 300, 300), (500, 500, 600, 600), (50, 50, 50, 100)),
        *([10, 20, 200, 170], tuple(np.array([10, 20, 200, 170]))),
    ],
    ids=str,
)
def test_crops(box):
    check(lambda x: (x.crop(box), shrunk(x).crop(box)), CAT, compiles=True)


@pytest.mark.parametrize("method", Image.Transpose, ids=lambda x: x.name)
def test_transpositions(method):
    check(lambda x: x.transpose(method), CAT, PORTRAIT, compiles=True)


def test_transpositions_of_grey_images():
    check(lambda x: x.transpose(Image.Transpose.ROTATE_90).transpose(0), GREY, compiles=True)


WRONG_CALLS = {
    "no width": lambda x: x.resize((0, 10)),
    "negative size": lambda x: x.resize((-5, 10)),
    "float size": lambda x: x.resize((100.0, 100)),
    "three sizes": lambda x: x.resize((100, 100, 3)),
    "one size": lambda x: x.resize(100),
    "huge size": lambda x: x.resize((2**40, 10)),
    "unknown filter": lambda x: x.resize((100, 100), 17),
    "float filter": lambda x: x.resize((100, 100), 2.0),
    "box outside": lambda x: x.resize((100, 100), box=(0, 0, 1000, 100)),
    "box reversed": lambda x: x.resize((100, 100), box=(50, 0, 10, 100)),
    "short box": lambda x: x.resize((100, 100), box=(0, 0, 10)),
    "small gap": lambda x: x.resize((100, 100), reducing_gap=0.5),
    "unknown argument": lambda x: x.resize((100, 100), antialias=True),
    "crop reversed": lambda x: x.crop((50, 0, 10, 100)),
    "short crop": lambda x: x.crop((1, 2, 3)),
    "bomb": lambda x: x.crop((0, 0, 10**5, 10**5)),
    "unknown transposition": lambda x: x.transpose(9),
    "unknown mode": lambda x: x.convert("BGR"),
}


@pytest.mark.parametrize("name", WRONG_CALLS)
def test_wrong_arguments_raise_pillows_error(name):
    call = WRONG_CALLS[name]
    with pytest.raises(
        (TypeError, ValueError, LookupError, OverflowError, Image.DecompressionBombError)
    ):
        call(CAT)
    check(call, CAT, may_raise=True)
    check(lambda x: call(shrunk(x)), CAT, may_raise=True)


def thumbnail(image, **options):
    image.thumbnail((200, 150), **options)
    return image


OTHER_CALLS = {
    "thumbnail": thumbnail,
    "thumbnail without a gap": partial(thumbnail, reducing_gap=None),
    "size in an array": lambda x: x.resize(np.array([200, 150])),
    "fit": lambda x: ImageOps.fit(x, (160, 160), bleed=0.05, centering=(0.3, 0.6)),
    "contain": lambda x: ImageOps.contain(x, (200, 200)),
    "cover": lambda x: ImageOps.cover(x, (200, 200)),
    "pad": lambda x: ImageOps.pad(x, (200, 200), color="teal"),
    "scale": lambda x: ImageOps.scale(x, 0.8),
    "crop": lambda x: ImageOps.crop(x, 11),
    "expand": lambda x: ImageOps.expand(x, 11, "red"),
    "mirror": ImageOps.mirror,
    "flip": ImageOps.flip,
    "autocontrast": ImageOps.autocontrast,
    "equalize": ImageOps.equalize,
    "solarize": ImageOps.solarize,
    "grayscale": ImageOps.grayscale,
    "rotate by a right angle": lambda x: x.rotate(90, expand=True),
    "rotate": lambda x: x.rotate(12, Image.Resampling.BILINEAR),
    "reduce": lambda x: x.reduce(2),
    "blur": lambda x: x.filter(ImageFilter.GaussianBlur(1.5)),
    "enhance": lambda x: ImageEnhance.Color(x).enhance(1.4),
    "quantize": lambda x: x.quantize(16),
    "split": lambda x: x.split(),
    "convert": lambda x: (x.convert(), x.convert("RGB"), x.convert(mode="RGBA"), x.convert("F")),
    "read": lambda x: (x.getpixel((5, 6)), x.load()[7, 8], x.histogram(), x.getbbox(), x.tobytes()),
    "compare": lambda x: (x == x.copy(), x == ImageOps.mirror(x)),
}


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_pillows_own_functions(name):
    call = OTHER_CALLS[name]
    check(call, CAT)
    check(lambda x: call(shrunk(x)), CAT, compiles=True)


CONVERSIONS = {
    "array": np.array,
    "asarray": np.asarray,
    "array of floats": partial(np.asarray, dtype=np.float32),
    "to_tensor": to_tensor,
    "pil_to_tensor": pil_to_tensor,
    "there and back": lambda x: to_pil_image(pil_to_tensor(x)),
    "fromarray": lambda x: Image.fromarray(np.asarray(x)),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_conversions(name):
    convert = CONVERSIONS[name]
    for mode in ("RGB", "L", "RGBA"):
        check(lambda x: (convert(x), convert(shrunk(x))), in_mode(mode), compiles=True)


def test_an_array_does_not_share_memory_with_the_image_or_with_later_results():
    def write(image):
        small = shrunk(image)
        with warnings.catch_warnings(action="ignore"):  # that the array is not writable
            x = torch.from_numpy(np.asarray(small))
        floats = x.float()
        x.zero_()
        return small, np.array(small), floats

    def write_after_a_copy(image):
        small = shrunk(image)
        floats = torch.from_numpy(np.array(small)).float()
        arrays = np.asarray(small), np.asarray(small)
        with warnings.catch_warnings(action="ignore"):
            torch.from_numpy(arrays[0][:2]).zero_()
        return small, floats, arrays

    check(write, CAT, compiles=True)
    check(write_after_a_copy, CAT, compiles=True)


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return {"exif": exif}


FILES = {
    "JPEG": lambda: saved(CAT, "JPEG", dpi=(72, 72), comment="a cat"),
    "grey progressive JPEG": lambda: saved(GREY, "JPEG", progressive=True),
    "CMYK JPEG": lambda: saved(in_mode("CMYK"), "JPEG"),
    "turned JPEG": lambda: saved(CAT, "JPEG", **turned()),
    "turned TIFF": lambda: saved(CAT, "TIFF", **turned()),
    "PNG with a clear colour": lambda: saved(CAT, "PNG", transparency=(1, 2, 3), compress_level=0),
    "PNG with alpha": lambda: saved(in_mode("RGBA"), "PNG", compress_level=0),
    "PNG with a palette": lambda: saved(in_mode("P"), "PNG", transparency=3),
    "16-bit PNG": lambda: saved(in_mode("I;16"), "PNG"),
    "GIF": lambda: saved(GREY, "GIF"),
    "WebP": lambda: saved(CAT, "WEBP", method=0),
    # Pillow maps these into memory. A BMP's rows are padded, and run from the bottom.
    "grey BMP": lambda: saved(GREY, "BMP"),
    "PGM": lambda: saved(GREY, "PPM"),
    "TIFF with alpha": lambda: saved(in_mode("RGBA"), "TIFF"),
}


@pytest.mark.parametrize("name", slow_except(FILES, *FILES.keys() - {"turned JPEG"}))
def test_files_that_are_not_read_yet(name, tmp_path):
    def load(path):
        with Image.open(path) as image:
            return shrunk(ImageOps.exif_transpose(image).convert("RGB"))

    (path := tmp_path / "image").write_bytes(FILES[name]())
    check(load, path, compiles=True)
    for first in (shrunk, np.array, thumbnail, lambda x: x.crop((9, 9, 290, 290))):
        check(first, partial(Image.open, path))


def test_a_draft_of_a_jpeg():
    def draft(image):
        image.draft("L", (300, 200))
        return shrunk(image)

    data = saved(photo("coffee"), "JPEG")
    check(draft, lambda: Image.open(io.BytesIO(data)), compiles=True)


def test_each_frame_of_a_file_keeps_its_pixels():
    def frames(image):
        return [image.seek(n) or shrunk(image) for n in range(image.n_frames)]

    data = saved(CAT, "TIFF", save_all=True, append_images=[ImageOps.flip(CAT), GREY])
    check(frames, lambda: Image.open(io.BytesIO(data)), compiles=True)


@pytest.mark.parametrize("call", [shrunk, np.array, Image.Image.copy])
def test_a_truncated_file_raises_pillows_error(call):
    data = saved(CAT, "JPEG")[:5000]
    with pytest.raises(OSError, match="truncated"):
        torchloom.accelerate(call)(Image.open(io.BytesIO(data)))


def test_closed_images(tmp_path):
    def closed(image):
        image.close()
        return image

    def never_read():
        with Image.open(tmp_path / "cat.jpg") as image:
            return image

    CAT.save(tmp_path / "cat.jpg")
    check(lambda x: (shrunk(x), closed(x)), CAT, compiles=True)
    check(lambda x: (shrunk(small := x.resize((300, 300))), closed(small)), CAT, compiles=True)
    for call in (shrunk, np.array, ImageOps.mirror, lambda x: x.resize((9, 9), 17)):
        check(lambda x: call(closed(x)), CAT, may_raise=True)
        check(lambda x: call(closed(shrunk(x))), CAT, may_raise=True)
        check(call, never_read, may_raise=True)


_MAPPED = """
import numpy as np, torchloom
from PIL import Image

pixels = np.random.default_rng(0).integers(0, 256, (300, 400), np.uint8)
images = [
    Image.fromarray(pixels),
    Image.fromarray(np.dstack([pixels] * 4)),
    Image.frombuffer("L", (390, 300), pixels, "raw", "L", 400, 1),
    Image.frombuffer("L", (400, 300), pixels, "raw", "L", 0, -1),
    Image.frombuffer("L", (400, 300), pixels.tobytes()),
    Image.fromarrow(Image.fromarray(pixels).copy(), "L", (400, 300)),
]
for image in images * 2:
    assert np.array_equal(torchloom.accelerate(np.array)(image), np.array(image))
    image.thumbnail((1000, 1000))
    image.readonly = 0
"""


def test_mapped_memory_is_read_even_if_not_marked_readonly():
    done = subprocess.run([sys.executable, "-c", _MAPPED], capture_output=True)  # It could crash.
    assert done.returncode == 0, done.stderr.decode()


def test_an_array_may_change_under_its_image():
    def change(array):
        small = shrunk(image := Image.fromarray(array))
        array[50:150] = 0
        return small, shrunk(image)

    check(change, np.array(GREY), compiles=True)


def test_an_ordinary_image_is_read_where_it_lies(monkeypatch):
    monkeypatch.delattr(Image.core, "new_block")
    check(shrunk, CAT, GREY, compiles=True)


def test_an_image_in_several_blocks():
    large = CAT.resize((2300, 2000), Image.Resampling.NEAREST)
    assert 4 * large.width * large.height > Image.core.get_block_size()
    check(lambda x: shrunk(x.crop((1800, 1600, 2300, 2000))), large, compiles=True)


@pytest.mark.parametrize(("setting", "value"), [("block_size", 1 << 16), ("alignment", 64)])
def test_other_settings_of_pillows_allocator(setting, value):
    change, usual = getattr(Image.core, f"set_{setting}"), getattr(Image.core, f"get_{setting}")()
    change(value)
    try:
        images = [CAT.copy(), GREY.copy()]
        check(shrunk, CAT, GREY, compiles=True)
    finally:
        change(usual)
    check(shrunk, *(lambda x=x: x for x in images), compiles=True)


def test_an_image_stays_with_pillow_if_its_export_fails(monkeypatch):
    def fail(core):
        raise ValueError("not this one")

    monkeypatch.setattr(pillow_core, "exported", fail)
    check(lambda x: np.array(shrunk(x)), CAT, compiles=False)


def test_an_image_stays_with_pillow_if_its_core_differs_from_its_attributes():
    def claiming(**attributes):
        image = CAT.copy()
        vars(image).update(attributes)
        return image

    images = (partial(claiming, _size=(500, 400)), partial(claiming, _size=(400, 200)))
    check(ImageOps.mirror, *images, partial(claiming, _mode="L"), compiles=False)


CHANGES = {
    "paste": lambda x: x.paste("red", (10, 10, 90, 90)),
    "paste itself": lambda x: x.paste(x.crop((0, 0, 150, 150)), (40, 20)),
    "draw": lambda x: ImageDraw.Draw(x).ellipse((20, 20, 150, 120), "blue"),
    "putpixel": lambda x: x.putpixel((30, 40), (255, 0, 255)),
    "putalpha": lambda x: x.putalpha(128),
    "pixel access": lambda x: x.load().__setitem__((30, 40), (0, 255, 0)),
    "frombytes": lambda x: x.frombytes(bytes(3 * x.width * x.height)),
    "thumbnail": thumbnail,
    "info": lambda x: x.info.update(label=3),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_in_place_reach_only_later_steps(name):
    def around_change(image):
        before = image.resize((200, 160)), image.copy(), image.crop((5, 5, 190, 170))
        CHANGES[name](image)
        return *before, image, image.resize((200, 160))

    check(lambda x: (around_change(x), around_change(shrunk(x))), CAT, compiles=True)


def test_a_drawing_may_go_on_between_steps():
    def draw(image):
        pen, steps = ImageDraw.Draw(small := shrunk(image)), []
        for n in range(3):
            steps.append(ImageOps.mirror(small))
            pen.line((0, 30 * n, 200, 100), "white", 5)
        return steps

    check(draw, CAT, compiles=True)


def on_another_thread(image):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: np.array(ImageOps.mirror(image))).result()


ESCAPES = {
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "JPEG": partial(saved, format="JPEG"),
    "PNG": partial(saved, format="PNG"),
    "paste into another": lambda x: (canvas := Image.new("RGB", (300, 300)), canvas.paste(x)),
    "thread": on_another_thread,
}


@pytest.mark.parametrize("name", ESCAPES)
def test_a_deferred_image_is_whole_wherever_it_goes(name):
    image = CAT.copy()
    image.info["comment"] = b"a cat"
    check(lambda x: (ESCAPES[name](small := shrunk(x)), small), image, compiles=True)


def test_an_image_that_is_put_aside_outlasts_an_exception():
    def put_aside(image, images):
        images.append(shrunk(image))
        raise KeyError("label")

    assert_as_eager(put_aside, [(CAT, [])], may_raise=True, compiles=True)


def test_an_image_that_nothing_reads_is_never_computed():
    check(lambda x: shrunk(ImageOps.mirror(x)).size, GREY, compiles=False)


@pytest.mark.slow
def test_a_long_chain():
    def chain(image):
        for n in range(60):
            image = image.resize((200 + n, 150 - n), Image.Resampling.BILINEAR)
        return image

    check(chain, CAT, compiles=True)
