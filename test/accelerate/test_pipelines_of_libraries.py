"""The pipelines of timm, transformers, kornia and MONAI, untouched, give eager's results."""

from functools import partial

import numpy as np
import pytest
import torch
from eager_checks import assert_as_eager, decoded, eager_ops_in, photo, programs_in
from PIL import Image

LANDSCAPE, PORTRAIT = photo("chelsea"), photo("astronaut", (260, 390))
IMAGES = [LANDSCAPE, PORTRAIT, photo("coffee", LANDSCAPE.size)]
GREY, RGBA = photo("rocket", (330, 220), "L"), photo("rocket", (330, 220), "RGBA")
TINY = photo("coffee", (9, 7))


def runs(op, report):
    return any(op in program for program in programs_in(report))


TRAINING = {"is_training": True}
TIMM_RECIPES = {
    "validation": {},
    "squash": {"crop_mode": "squash", "crop_pct": 0.95},
    "border": {"crop_mode": "border", "crop_pct": 1.0, "crop_border_pixels": 8},
    "oblong": {"input_size": (3, 192, 256)},
    "for a prefetcher": {"use_prefetcher": True},
    "bytes": {"normalize": False},
    "no augmentation": TRAINING | {"no_aug": True},
    "training": TRAINING | {"vflip": 0.5},
    "random interpolation": TRAINING | {"interpolation": "random", "color_jitter": None},
    "kept ratio, centre": TRAINING | {"train_crop_mode": "rkrc"},
    "kept ratio, random": TRAINING | {"train_crop_mode": "rkrr"},
    "RandAugment": TRAINING | {"auto_augment": "rand-m9-mstd0.5-inc1"},
    "AutoAugment": TRAINING | {"auto_augment": "original-mstd0.5"},
    "AugMix": TRAINING | {"auto_augment": "augmix-m5-w4-d2"},
    "blended AugMix": TRAINING | {"auto_augment": "augmix-m3-b1"},
    "three augmentations": TRAINING | {"auto_augment": "3a"},
    "SimCLR": TRAINING
    | {"color_jitter_prob": 0.8, "grayscale_prob": 0.3, "gaussian_blur_prob": 0.5},
    "erasing with zeros": TRAINING | {"re_prob": 1.0},
    "erasing with colours": TRAINING | {"re_prob": 1.0, "re_mode": "rand", "re_count": 3},
    "erasing with noise": TRAINING | {"re_prob": 1.0, "re_mode": "pixel"},
    "patches": {"naflex": True, "patchify": True, "max_seq_len": 256},
}


@pytest.mark.parametrize("name", TIMM_RECIPES)
def test_timm(name):
    from timm.data import create_transform

    transform = create_transform(**{"interpolation": "bicubic"} | TIMM_RECIPES[name])
    seeds = range(4 if "is_training" in TIMM_RECIPES[name] else 1)
    report = assert_as_eager(transform, [(LANDSCAPE,), (PORTRAIT,)], seeds=seeds)
    assert runs("pillow_resize", report)
    assert_as_eager(transform, [(TINY,)], may_raise=name == "border")


def test_timm_on_other_modes():
    from timm.data import create_transform

    grey = create_transform((1, 224, 224), interpolation="bicubic", mean=[0.5], std=[0.2])
    assert runs("pillow_resize", assert_as_eager(grey, [(GREY,)]))
    transform = create_transform(224, interpolation="bicubic")
    assert_as_eager(transform, [(GREY,), (RGBA,)], may_raise=True)


PROCESSORS = (
    *("Blip", "CLIP", "ConvNext", "DINOv3ViT", "DPT", "Detr", "Donut", "EfficientNet", "Gemma3"),
    *("GotOcr2", "Llava", "LlavaNext", "Mask2Former", "Mllama", "MobileViT", "Owlv2", "Pixtral"),
    *("Qwen2VL", "RTDetr", "Sam", "Sam2", "Segformer", "Siglip", "Siglip2", "ViT", "Yolos"),
)
PARTLY_IN_EAGER = ("Detr", "Mask2Former", "Yolos")  # They pad by writing to a region.
SLOW_TO_COMPILE = ("Idefics3", "Nougat", "Pix2Struct")
WITH_PILLOW = ("CLIP", "Detr", "LlavaNext", "Qwen2VL", "Sam", "Segformer", "Siglip", "ViT")


def processor(name, variant="", **options):
    import transformers

    made = getattr(transformers, f"{name}ImageProcessor{variant}")()
    return partial(made, **{"return_tensors": "pt"} | options)


@pytest.mark.parametrize("name", PROCESSORS + SLOW_TO_COMPILE)
def test_a_processor(name, request):
    if name in SLOW_TO_COMPILE and not request.config.getoption("all"):
        pytest.skip("only with --all")
    for images in (LANDSCAPE, IMAGES):
        report = assert_as_eager(processor(name), [(images,)])
        assert runs("upsample", report), report
        assert name in PARTLY_IN_EAGER + SLOW_TO_COMPILE or not eager_ops_in(report), report


@pytest.mark.parametrize("name", WITH_PILLOW)
def test_a_processor_that_uses_pillow(name):
    for images in (LANDSCAPE, IMAGES, np.array(PORTRAIT)):
        assert runs("pillow_resize", assert_as_eager(processor(name, "Pil"), [(images,)]))


INPUTS = {
    "array": np.array(LANDSCAPE),
    "arrays": list(map(np.array, IMAGES)),
    "tensor": decoded(LANDSCAPE),
    "planar tensors": [decoded(x).contiguous() for x in IMAGES],
    "batch": torch.stack([decoded(IMAGES[0]), decoded(IMAGES[2])]),
    "other modes": [GREY, RGBA, LANDSCAPE.convert("P")],
    "tiny": [TINY, LANDSCAPE],
}


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("name", ["CLIP", "Qwen2VL"])
def test_what_a_processor_takes(name, kind):
    assert runs("upsample", assert_as_eager(processor(name), [(INPUTS[kind],)]))


@pytest.mark.parametrize("options", [{"return_tensors": None}, {"return_tensors": "np"}], ids=str)
def test_what_a_processor_gives(options):
    assert_as_eager(processor("CLIP", **options), [(IMAGES,)], compiles=True)


def test_a_processor_on_two_threads():
    assert_as_eager(processor("Qwen2VL"), [(IMAGES * 2,)], compiles=True, threads=2)


def test_a_processor_raises_its_own_errors():
    wrong = [(None,), ([],), (torch.zeros(5, 200, 200),), (photo(size=(2500, 10)),)]
    for sample in wrong:
        with pytest.raises((ValueError, TypeError, IndexError, RuntimeError, OSError)):
            processor("Qwen2VL")(*sample)
    assert_as_eager(processor("Qwen2VL"), wrong, may_raise=True)


@pytest.mark.parametrize(
    ("name", "variant"), [("Segformer", ""), ("Segformer", "Pil"), ("Mask2Former", ""), ("Sam", "")]
)
def test_segmentation_maps(name, variant):
    maps = [Image.fromarray(np.array(x)[..., 0] // 64) for x in IMAGES]
    options = {"do_reduce_labels": True} if name == "Segformer" else {}
    samples = [(LANDSCAPE, maps[0]), (IMAGES, maps)]
    assert_as_eager(processor(name, variant, **options), samples, compiles=True)


def test_detection_annotations():
    box = {"bbox": [30, 40, 200, 100], "category_id": 3, "area": 20000, "iscrowd": 0}
    annotations = [{"image_id": n, "annotations": [box] * (n + 1)} for n in range(len(IMAGES))]
    assert_as_eager(processor("Detr", annotations=annotations), [(IMAGES,)], compiles=True)


def kornia_pipeline():
    import kornia.augmentation as K

    return K.AugmentationSequential(
        K.RandomResizedCrop((192, 192)),
        K.RandomHorizontalFlip(),
        K.ColorJiggle(0.2, 0.2, 0.2, 0.1, p=0.8),
        K.RandomAffine(15, p=0.7),
        K.RandomGaussianBlur((5, 5), (0.1, 2.0)),
        K.RandomErasing(),
        K.Normalize(torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])),
        data_keys=["input", "mask", "keypoints"],
    )


def test_kornia():
    images = torch.stack([decoded(IMAGES[0]), decoded(IMAGES[2])]) / 255
    points = torch.tensor([[[100.0, 120], [300, 200]]] * 2)
    sample = images, (images[:, :1] > 0.5).float(), points
    assert runs("upsample", assert_as_eager(kornia_pipeline(), [sample], seeds=range(2)))


def test_monai():
    from monai import transforms as t

    keys = ["image", "label"]
    pipeline = t.Compose(
        [
            t.EnsureChannelFirstd(keys, channel_dim=-1),
            t.ScaleIntensityd("image"),
            t.Resized(keys, (256, 256), mode=["bilinear", "nearest"]),
            t.RandSpatialCropd(keys, (192, 192)),
            t.RandFlipd(keys, 0.5, 1),
            t.RandRotate90d(keys, 0.5),
            t.RandAffined(keys, prob=0.7, rotate_range=0.3, mode=["bilinear", "nearest"]),
            t.RandGaussianNoised("image", 0.5),
            t.RandGaussianSmoothd("image", prob=0.5),
            t.NormalizeIntensityd("image", channel_wise=True),
        ]
    )

    def seeded(sample):  # MONAI has generators of its own.
        pipeline.set_random_state(np.random.randint(1000))
        result = t.reset_ops_id(pipeline(sample))  # They are addresses of objects.
        return result, [x.R.get_state() for x in pipeline.transforms if hasattr(x, "R")]

    pixels = np.array(LANDSCAPE)
    sample = {"image": pixels, "label": pixels[..., :1] // 64}
    assert_as_eager(seeded, [(sample,)], seeds=range(3), compiles=True)
