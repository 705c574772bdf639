"""Every transform class of torchvision, alone and in a chain, gives eager's result.

Each kind of input needs programs of its own. So a class gets all kinds only with `--all`.
"""

import zlib
from enum import Enum

import pytest
import torch
from eager_checks import assert_as_eager, decoded, eager_ops_in, photo, programs_in
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

pytestmark = pytest.mark.filterwarnings("ignore:The transform `.*` is deprecated")

BILINEAR = InterpolationMode.BILINEAR
SIZE = 224, 168  # Even with one channel, it is large enough to be recorded.


def parts(t):
    return [t.RandomInvert(1), t.RandomVerticalFlip(1), t.CenterCrop(150)]


def whitening(t):
    matrix = torch.randn(240, 240, generator=torch.Generator().manual_seed(0))
    return t.LinearTransformation(matrix / 16, torch.full((240,), 0.5))


# Each makes a transform from the module.
IN_BOTH = {
    "AugMix": lambda t: t.AugMix(),
    "AutoAugment": lambda t: t.AutoAugment(),
    "CenterCrop": lambda t: t.CenterCrop((150, 200)),  # It pads a portrait.
    "ColorJitter": lambda t: t.ColorJitter(0.4, 0.4, 0.4, 0.1),
    "Compose": lambda t: t.Compose(parts(t)),
    "ConvertImageDtype": lambda t: t.ConvertImageDtype(torch.float32),
    "ElasticTransform": lambda t: t.ElasticTransform(30.0, 2.0),
    "FiveCrop": lambda t: t.FiveCrop(128),
    "GaussianBlur": lambda t: t.GaussianBlur(5),
    "Grayscale": lambda t: t.Grayscale(3),
    "Lambda": lambda t: t.Lambda(lambda x: t.functional.vflip(x) if is_image(x) else x),
    "LinearTransformation": whitening,
    "Normalize": lambda t: t.Normalize([0.45], [0.22]),
    "PILToTensor": lambda t: t.PILToTensor(),
    "Pad": lambda t: t.Pad([3, 4, 2, 1], padding_mode="reflect"),
    "RandAugment": lambda t: t.RandAugment(),
    "RandomAdjustSharpness": lambda t: t.RandomAdjustSharpness(1.7, 1),
    "RandomAffine": lambda t: t.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 10, BILINEAR),
    "RandomApply": lambda t: t.RandomApply(torch.nn.ModuleList(parts(t)), 0.9),
    "RandomAutocontrast": lambda t: t.RandomAutocontrast(1),
    "RandomChoice": lambda t: t.RandomChoice(parts(t)),
    "RandomCrop": lambda t: t.RandomCrop(190, 4, pad_if_needed=True, fill=7),
    "RandomEqualize": lambda t: t.RandomEqualize(1),
    "RandomErasing": lambda t: t.RandomErasing(1, value="random"),
    "RandomGrayscale": lambda t: t.RandomGrayscale(1),
    "RandomHorizontalFlip": lambda t: t.RandomHorizontalFlip(1),
    "RandomInvert": lambda t: t.RandomInvert(1),
    "RandomOrder": lambda t: t.RandomOrder(parts(t)),
    "RandomPerspective": lambda t: t.RandomPerspective(0.4, 1),
    "RandomPosterize": lambda t: t.RandomPosterize(3, 1),
    "RandomResizedCrop": lambda t: t.RandomResizedCrop(192),
    "RandomRotation": lambda t: t.RandomRotation(30, expand=True, fill=9),
    "RandomSolarize": lambda t: t.RandomSolarize(0.6, 1),
    "RandomVerticalFlip": lambda t: t.RandomVerticalFlip(1),
    "Resize": lambda t: t.Resize(200, max_size=260),
    "TenCrop": lambda t: t.TenCrop(128),
    "ToPILImage": lambda t: t.ToPILImage(),
    "ToTensor": lambda t: t.ToTensor(),
    "TrivialAugmentWide": lambda t: t.TrivialAugmentWide(),
}
ONLY_IN_V2 = {
    "ClampBoundingBoxes": lambda t: t.ClampBoundingBoxes(),
    "ClampKeyPoints": lambda t: t.ClampKeyPoints(),
    "ConvertBoundingBoxFormat": lambda t: t.ConvertBoundingBoxFormat("CXCYWH"),
    "CutMix": lambda t: t.CutMix(num_classes=4),
    "GaussianNoise": lambda t: t.GaussianNoise(),
    "Identity": lambda t: t.Identity(),
    "JPEG": lambda t: t.JPEG((30, 90)),
    "MixUp": lambda t: t.MixUp(num_classes=4),
    "RGB": lambda t: t.RGB(),
    "RandomChannelPermutation": lambda t: t.RandomChannelPermutation(),
    "RandomIoUCrop": lambda t: t.RandomIoUCrop(),
    "RandomPhotometricDistort": lambda t: t.RandomPhotometricDistort(p=0.8),
    "RandomResize": lambda t: t.RandomResize(180, 250),
    "RandomShortestSize": lambda t: t.RandomShortestSize([180, 200, 220], 280),
    "RandomZoomOut": lambda t: t.RandomZoomOut({tv_tensors.Mask: 255, "others": 0}, (1, 2), 1),
    "SanitizeBoundingBoxes": lambda t: t.SanitizeBoundingBoxes(30),
    "SanitizeKeyPoints": lambda t: t.SanitizeKeyPoints(),
    "ScaleJitter": lambda t: t.ScaleJitter((240, 240), (0.8, 1.5)),
    "SetClampingMode": lambda t: t.SetClampingMode("hard"),
    "ToDtype": lambda t: t.ToDtype({tv_tensors.Mask: torch.int64, "others": torch.float32}, True),
    "ToImage": lambda t: t.ToImage(),
    "ToPureTensor": lambda t: t.ToPureTensor(),
    "Transform": lambda t: Darken(),
    "UniformTemporalSubsample": lambda t: t.UniformTemporalSubsample(2),
}
TABLES = {"v1": (v1, IN_BOTH), "v2": (v2, IN_BOTH | ONLY_IN_V2)}
CLASSES = [f"{version}.{name}" for version, (_, table) in TABLES.items() for name in table]


def is_image(x):
    is_annotation = isinstance(x, tv_tensors.Mask | tv_tensors.KeyPoints | tv_tensors.BoundingBoxes)
    return not is_annotation and getattr(x, "ndim", 3) > 1


class Darken(v2.Transform):
    """As users write their own."""

    def make_params(self, flat_inputs):
        return {"factor": torch.rand(()).item()}

    def transform(self, inpt, params):
        return v2.functional.adjust_brightness(inpt, params["factor"]) if is_image(inpt) else inpt


def pixels(name="chelsea", size=SIZE, mode="RGB"):
    return decoded(photo(name, size, mode))


def several():
    return torch.stack([pixels(name) for name in ("astronaut", "coffee", "rocket")])


def annotated():
    image, canvas = pixels("astronaut").contiguous(), SIZE[::-1]
    corners = torch.tensor([[5.0, 10, 90, 120], [60, 40, 200, 160], [150, 100, 230, 120]])
    target = {
        "mask": tv_tensors.Mask(image[0] // 32),
        "boxes": tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=canvas),
        "points": tv_tensors.KeyPoints(corners.view(3, 2, 2) + 1, canvas_size=canvas),
        "labels": torch.arange(3),
    }
    return tv_tensors.Image(image), target


# Each makes the arguments of a call.
TENSORS = {
    "planar bytes": lambda: (pixels("coffee").contiguous(),),
    "planar floats": lambda: (pixels("rocket").contiguous() / 255,),
    "interleaved bytes": lambda: (pixels(),),
    "interleaved floats": lambda: (pixels("astronaut") / 255,),
    "portrait": lambda: (pixels("rocket", SIZE[::-1]),),
    "grey": lambda: (pixels(mode="L"),),
    "RGBA": lambda: (pixels(mode="RGBA"),),
    "video": lambda: (tv_tensors.Video(several()),),
}
PICTURES = {
    "PIL portrait": lambda: (photo("astronaut", SIZE[::-1]),),
    "PIL grey": lambda: (photo("coffee", SIZE, "L"),),
    "PIL RGBA": lambda: (photo("coffee", SIZE, "RGBA"),),
}
TINY = {"tiny": lambda: (pixels(size=(16, 5)),), "PIL tiny": lambda: (photo("coffee", (16, 5)),)}
INPUTS = {
    "annotated": annotated,
    **TENSORS,
    "PIL": lambda: (photo("coffee", SIZE),),
    **PICTURES,
    "labelled batch": lambda: (tv_tensors.Image(several() / 255), torch.tensor([3, 0, 1])),
    "patches": lambda: (several()[..., :165, :].reshape(-1, 3, 5, 16) / 255,),
    **TINY,
}
# These are meant for another input than the first that they accept.
USUAL_INPUTS = {
    **dict.fromkeys(["PILToTensor", "ToImage", "ToTensor"], "PIL"),
    **dict.fromkeys(["CutMix", "MixUp"], "labelled batch"),
    "LinearTransformation": "patches",
    "RGB": "PIL",
    "UniformTemporalSubsample": "video",
}
# They leave the pixels alone, give views, or copy as quickly as we would.
WITHOUT_PROGRAMS = {
    *("ClampBoundingBoxes", "ClampKeyPoints", "ConvertBoundingBoxFormat", "SetClampingMode"),
    *("SanitizeBoundingBoxes", "SanitizeKeyPoints", "Identity", "ToPureTensor"),
    *("CenterCrop", "FiveCrop", "RandomIoUCrop", "RandomChannelPermutation"),
}
IN_EAGER = {
    *("CutMix", "JPEG", "LinearTransformation", "MixUp", "RandomErasing", "ToPILImage"),
    *("UniformTemporalSubsample", "v1.RandomEqualize"),
}
PARTLY_IN_EAGER = {
    *("AugMix", "AutoAugment", "RandAugment", "TrivialAugmentWide"),
    *("GaussianNoise", "RandomAdjustSharpness"),
    *("v1.ColorJitter", "v1.ElasticTransform", "v1.RandomAutocontrast", "v1.RandomRotation"),
    "v1.RandomPosterize",
}
# Each kind of input takes them seconds to compile.
COSTLY = {
    *("AugMix", "AutoAugment", "RandAugment", "TrivialAugmentWide", "ColorJitter"),
    *("ElasticTransform", "GaussianBlur", "Pad", "RandomAffine", "RandomPerspective"),
    *("RandomResize", "RandomResizedCrop", "RandomShortestSize", "Resize", "ScaleJitter"),
}


def made(name):
    module, table = TABLES[name[:2]]
    return table[name[3:]](module)


def in_chain(name):
    """Its input is a placeholder, and so is its result if that is deferred."""
    module = TABLES[name[:2]][0]
    return module.Compose([module.RandomHorizontalFlip(1), made(name), v2.RandomVerticalFlip(1)])


def accepts(name, kind):
    torch.manual_seed(0)
    try:
        made(name)(*INPUTS[kind]())
    except (TypeError, ValueError, RuntimeError, AttributeError, LookupError, OSError):
        return False
    return True


def is_among(names, name):
    return name in names or name[3:] in names


def usual_input(name):
    return USUAL_INPUTS.get(name[3:]) or next(x for x in INPUTS if accepts(name, x))


def check(name, fn, kind, **options):
    picks = "Aug" in name or "Choice" in name  # Only some of what it picks from takes RGBA.
    seeds = range(1 if not picks else 2 if "AugMix" in name else 4)
    may_raise = picks and "RGBA" in kind
    report = assert_as_eager(fn, [INPUTS[kind]], seeds=seeds, may_raise=may_raise, **options)
    is_usual = kind in ("annotated", *TENSORS) and kind != "RGBA"  # A fill adds a fifth channel.
    if is_usual and not is_among(IN_EAGER | PARTLY_IN_EAGER, name):
        assert not eager_ops_in(report), report
    return report


@pytest.mark.parametrize("version", TABLES)
def test_every_public_class_is_in_the_tables(version):
    module, table = TABLES[version]
    classes = {name: x for name, x in vars(module).items() if isinstance(x, type)}
    public = {name for name, x in classes.items() if name[0] != "_" and not issubclass(x, Enum)}
    assert public == set(table)
    assert [name for name in table if not isinstance(table[name](module), classes[name])] == []


@pytest.mark.parametrize("name", CLASSES)
def test_on_its_usual_input(name):
    report = check(name, made(name), kind := usual_input(name))
    assert is_among(WITHOUT_PROGRAMS | IN_EAGER, name) or programs_in(report), report
    check(name, in_chain(name), kind, compiles=True)


@pytest.mark.parametrize("name", CLASSES)
def test_on_other_inputs(name, request):
    accepted = [kind for kind in INPUTS if accepts(name, kind)]
    for kind in (kind for kind in INPUTS if kind not in accepted):
        assert_as_eager(made(name), [INPUTS[kind]], may_raise=True)
    if request.config.getoption("all"):
        chained = alone = [kind for kind in accepted if kind != "patches"]
    else:
        alone = [kind for kind in accepted if kind in TINY and not is_among(COSTLY, name)]
        chained = []
        for group in (["PIL"],) if is_among(COSTLY, name) else (["PIL"], PICTURES, TENSORS):
            if kinds := [kind for kind in accepted if kind in group]:
                chained.append(kinds[zlib.crc32(name.encode()) % len(kinds)])
    for kind in alone:
        check(name, made(name), kind)
    for kind in chained:
        check(name, in_chain(name), kind, compiles=None if kind in TINY else True)


OPTIONS = {
    "Normalize in place": lambda t: t.Normalize([0.45] * 3, [0.22] * 3, inplace=True),
    "Normalize by zero": lambda t: t.Normalize([0.45] * 3, [0.0] * 3),
    "RandomErasing in place": lambda t: t.RandomErasing(1, value=(0.1, 0.2, 0.3), inplace=True),
    "Resize to its size": lambda t: t.Resize(SIZE[::-1]),
    "Resize by nearest": lambda t: t.Resize(150, InterpolationMode.NEAREST_EXACT),
    "Pad by edges": lambda t: t.Pad(5, padding_mode="edge"),
    "Pad symmetrically": lambda t: t.Pad(5, padding_mode="symmetric"),
    "Pad by less than nothing": lambda t: t.Pad([-5, 3]),
    "ConvertImageDtype to bytes": lambda t: t.ConvertImageDtype(torch.uint8),
    "ConvertImageDtype to halves": lambda t: t.ConvertImageDtype(torch.float16),
}


@pytest.mark.parametrize("version", TABLES)
@pytest.mark.parametrize("name", OPTIONS)
def test_other_options(name, version):
    t = TABLES[version][0]
    transform, raises = OPTIONS[name](t), name == "Normalize by zero"
    for fn in (transform, t.Compose([t.RandomHorizontalFlip(1), transform])):
        assert_as_eager(fn, [TENSORS["planar floats"]], may_raise=raises)


def test_results_keep_their_class_where_the_user_asks_for_that():
    def scaled(image):
        with tv_tensors.set_return_type("TVTensor"):
            return transform(image) * 2

    transform = v2.Compose([v2.RandomHorizontalFlip(1), v2.ToDtype(torch.float32, scale=True)])
    assert_as_eager(scaled, [(tv_tensors.Image(pixels()),)], compiles=True)


def test_a_kernel_that_was_recorded_before_follows_autocast():
    def rotated(image, autocasts):
        with torch.autocast("cpu", enabled=autocasts):
            return transform(image)

    transform = v2.RandomRotation((20, 20))
    assert_as_eager(rotated, [(pixels(), False), (pixels(), True)], may_raise=True, compiles=True)


@pytest.mark.parametrize("version", TABLES)
def test_torchvision_is_as_it_was_after_a_call(version):
    def functions():
        return [dict(vars(x)) for x in (v1._functional_tensor, v2.functional._color, v2._transform)]

    before = functions()
    assert_as_eager(made(f"{version}.Normalize"), [TENSORS["planar floats"]], compiles=True)
    assert functions() == before


@pytest.mark.parametrize("version", TABLES)
def test_torchscript_may_compile_a_transform_within_a_call(version):
    def scripted(image):
        return torch.jit.script(transform)(image.flip(-1))

    transform = v1.Grayscale() if version == "v1" else v2.functional.rgb_to_grayscale
    assert_as_eager(scripted, [TENSORS["planar floats"]], compiles=True)
