"""An image gives the same pixels however it was saved, or a clear refusal."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from demur.inputs.image import ImageInput
from demur.io.images import PADDING, Photo, read_map
from tests.figures import instance, saved, scene

WHOLE, BOXED = (ImageInput(height=64, width=64, boxed=boxed) for boxed in (False, True))
PICTURE = scene(np.random.default_rng(0), (300, 200))[0]
GREY = PICTURE.convert("L")
STORED_FOR = dict(enumerate([0, 3, 1, 5, 2, 6, 4], 2))


def seen(content, own=WHOLE, box=None):
    rows = own.rows([{"image": content, "box": box}])
    assert not rows.problems
    return rows.values[0].astype(int)


def with_two_frames(kind, **options):
    return saved(PICTURE, kind, save_all=True, append_images=[PICTURE.rotate(90)], **options)


def with_orientation(image, orientation, kind):
    (exif := Image.Exif())[0x0112] = orientation
    options = {} if kind == "TIFF" else {"quality": 95, "speed": 10}
    return saved(image.transpose(STORED_FOR[orientation]), kind, exif=exif, **options)


@pytest.mark.parametrize(
    ("content", "original"),
    [
        (saved(PICTURE, "JPEG", quality=95), PICTURE),
        (saved(PICTURE, "JPEG", quality=95, progressive=True), PICTURE),
        (saved(PICTURE, "WEBP", lossless=True), PICTURE),
        (saved(PICTURE.convert("CMYK"), "JPEG", quality=95), PICTURE),
        (saved(PICTURE.convert("RGBA")), PICTURE),
        (saved(PICTURE.quantize(256)), PICTURE),
        (saved(GREY), GREY.convert("RGB")),
        (saved(GREY.convert("LA")), GREY.convert("RGB")),
        (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY.convert("RGB")),
        (saved(PICTURE.resize((3_001, 2_003)), "JPEG", quality=95), PICTURE),
        (np.asarray(PICTURE), PICTURE),
        *((saved(PICTURE, kind, quality=95), PICTURE) for kind in ("BMP", "AVIF")),
        *((saved(PICTURE, "TIFF", compression=c), PICTURE) for c in ("raw", "tiff_lzw")),
        (saved(PICTURE.convert("CMYK"), "TIFF"), PICTURE),
        (saved(Image.fromarray(np.asarray(GREY).astype(">u2") * 257), "TIFF"), GREY.convert("RGB")),
        (saved(PICTURE.convert("RGBA"), "AVIF", quality=95), PICTURE),
        (with_two_frames("MPO", quality=95), PICTURE),
    ],
    ids=range(19),
)
def test_every_format_gives_the_same_pixels(content, original):
    assert np.abs(seen(content) - seen(original)).mean() < 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", STORED_FOR)
def test_a_box_is_in_the_upright_image(kind, orientation):
    large = PICTURE.resize((901, 603)) if kind == "JPEG" else PICTURE
    box = np.array([70, 20, 120, 150]) * large.width / 300
    turned = seen(with_orientation(large, orientation, kind), BOXED, box)
    assert np.abs(turned - seen(large, BOXED, box)).mean() < 2.5


@pytest.mark.parametrize("mode", ["RGBA", "P"])
def test_what_lies_under_a_clear_pixel_is_not_seen(mode):
    clear = Image.new("RGBA", (9, 9), (200, 0, 0, 0))
    assert (seen(saved(clear if mode == "RGBA" else clear.quantize())) == 255).all()


def test_a_window_past_the_edge_is_padded_and_not_stretched():
    pixels = seen(Image.new("RGB", (100, 50), "red"), BOXED)
    assert (pixels[:16] == PADDING).all() and (pixels[48:] == PADDING).all()
    assert (pixels[16:48] == (255, 0, 0)).all()


def claiming(width, height):
    content = saved(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        *(
            (saved(PICTURE, kind)[:900], "cut short|not a whole")
            for kind in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF")
        ),
        *(
            (with_two_frames(kind), "send its frames")
            for kind in ("GIF", "PNG", "WEBP", "TIFF", "AVIF")
        ),
        (b"\0\0\0 ftypisom\0\0\2\0", "a video; send its frames"),
        (saved(GREY.convert("F"), "TIFF"), "no known brightness"),
        (saved(PICTURE, "TIFF", tiffinfo={254: 1}), "only a preview"),
        (b"", "JPEG, PNG, WebP"),
        (claiming(9_000, 9_000), "limit is 64,000,000"),
        (claiming(60_000, 60_000), "limit is 64,000,000"),
        ({"image": {"b64": "é"}}, "base64"),
        ({"image": "photo.png"}, "never opened"),
        (np.zeros((8, 8, 3)), "uint8"),
        ({"image": PICTURE, "box": [0, 0, 0, 5]}, "sides above 0"),
        ({"image": PICTURE, "box": [0, 0, float("nan"), 5]}, "sides above 0"),
        ({"image": PICTURE, "box": [0.1, 0.1, 0.5, 0.8]}, "in pixels"),
        ({"image": PICTURE, "bbox": [290, 0, 100, 100]}, "mostly outside"),
        ({"image": PICTURE, "bounding_box": [0, 0, 9, 9]}, "not read there"),
        ({"image": {"b64": "", "box": [0, 0, 9, 9]}}, "not read there"),
    ],
    ids=range(26),
)
def test_a_bad_instance_is_a_problem_for_its_own_row(given, words):
    problems = BOXED.rows([PICTURE, given]).problems
    assert list(problems) == [1]
    assert any(part in str(problems[1]) for part in words.split("|"))


def test_base64_as_tools_write_it():
    content = saved(PICTURE, "JPEG")
    text = instance(content)["image"]["b64"]
    wrapped = "\n".join(text[at : at + 76] for at in range(0, len(text), 76))
    url_safe = text.replace("+", "-").replace("/", "_").rstrip("=")
    for spelt in (wrapped, url_safe, f"data:image/jpeg;base64,{text}"):
        assert (seen({"b64": spelt}) == seen(content)).all()


def test_a_request_has_a_limit_on_its_pixels_together():
    with pytest.raises(ValueError, match="in parts"):
        WHOLE.rows([instance(claiming(7_900, 7_900))] * 5, request=True)


@pytest.mark.parametrize("mode", ["RGBA", "P", "L", "I;16"])
@pytest.mark.parametrize("box", [None, [700, 300, 90, 70], [1_200, -100, 900, 900]])
def test_a_large_image_is_converted_in_strips_to_the_same_pixels(mode, box):
    plain = PICTURE.resize((1_801, 1_203)).convert("L" if mode == "I;16" else mode)
    large = Image.fromarray(np.asarray(plain).astype(np.uint16) * 257) if mode == "I;16" else plain
    assert np.abs(seen(large, BOXED, box) - seen(plain.convert("RGB"), BOXED, box)).max() <= 4


def test_formats_that_take_more_memory_have_lower_limits():
    large = Image.new("L", (5_100, 5_100))
    files = [saved(large, "JPEG"), saved(large, "JPEG", progressive=True)]
    files += [saved(large, "WEBP", lossless=True, method=0, quality=0), claiming(70_000, 1)]
    problems = {row: str(why) for row, why in WHOLE.rows(files).problems.items()}
    assert list(problems) == [1, 2, 3]
    assert "25,000,000 for a progressive JPEG" in problems[1]
    assert "17,000,000 for WebP" in problems[2] and "65,535" in problems[3]
    with pytest.raises(ValueError, match="25,000,000 for a depth map"):
        read_map(claiming(5_100, 5_100))


def tiff_of(width, height, tags):
    """Only a header. Each tag has one number, or a count of zeros."""
    tags = {256: width, 257: height, 258: 8, 262: 1, 273: 8} | tags
    entries = (
        struct.pack("<HHII", tag, 4, *((value[0], 400) if type(value) is list else (1, value)))
        for tag, value in sorted(tags.items())
    )
    return (b"II*\0\x08\0\0\0" + struct.pack("<H", len(tags)) + b"".join(entries)).ljust(
        9_000, b"\0"
    )


def avif_claiming(size, shown):
    content = saved(Image.new("L", size), "AVIF", speed=10)
    return content.replace(*(b"ispe" + struct.pack(">III", 0, *each) for each in (size, shown)))


RUN_LENGTH = struct.pack("<2sI4xIIiiHHI12xI8x", b"BM", 0, 58, 40, 3_000, 3_000, 1, 8, 1, 1)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tiff_of(5_100, 5_100, {}), "25,000,000 for TIFF"),
        (lambda: tiff_of(4_000, 4_000, {259: 8}), "13,000,000 for a TIFF that is compressed"),
        (lambda: tiff_of(9, 9, {259: 8, 322: 16_000, 323: 16_000}), "256,000,000 pixels as it is"),
        (lambda: tiff_of(9, 9, {273: [4_000_000]}), "too many tags, strips or tiles"),
        (lambda: tiff_of(9, 9, {273: [2_000], 278: 5}), "more strips than its size takes"),
        (lambda: RUN_LENGTH, "4,000,000 for a compressed BMP"),
        (lambda: avif_claiming((64, 64), (4_000, 4_000)), "13,000,000 for AVIF"),
        (lambda: avif_claiming((4_100, 4_100), (64, 64)), "16,810,000 pixels as it is stored"),
        (lambda: b"II\0*" + tiff_of(9, 9, {273: [4_000_000]})[4:], "not a whole"),
    ],
    ids=range(9),
)
def test_a_small_file_that_would_take_much_memory_is_refused_by_its_header(make, words):
    with pytest.raises(ValueError, match=words):
        Photo(make())


def test_a_depth_map_is_turned_as_its_image_is():
    assert (read_map(with_orientation(GREY, 6, "PNG")) == np.asarray(GREY)).all()


def exif_of(*entries, header=b"II*\0\x08\0\0\0", count=None):
    table = b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return b"Exif\0\0" + header + struct.pack("<H", count or len(entries)) + table + bytes(4)


SIDEWAYS, MAKE, LOST_MAKE = (0x0112, 3, 1, 6), (0x010F, 2, 2, 65), (0x010F, 2, 20, 5_000)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("exif", "readable"),
    [
        (exif_of(LOST_MAKE, SIDEWAYS), True),
        (exif_of(SIDEWAYS, count=900), True),
        (exif_of(MAKE, SIDEWAYS)[:-12], False),
        (exif_of(SIDEWAYS, header=b"XX*\0\x08\0\0\0"), False),
        (exif_of(SIDEWAYS, header=b"II*\0\xff\xff\0\0"), False),
        (exif_of((0x0112, 3, 1, 66)), False),
        (exif_of((0x0112, 99, 1, 6)), False),
    ],
    ids=range(7),
)
def test_damaged_exif_gives_the_upright_image_or_a_refusal(kind, exif, readable):
    rows = WHOLE.rows([saved(PICTURE.transpose(STORED_FOR[6]), kind, exif=exif, quality=95)])
    if readable:
        assert np.abs(rows.values[0] - seen(PICTURE)).mean() < 2
    else:
        assert "EXIF data is damaged" in str(rows.problems[0])


@pytest.mark.parametrize("exif", [exif_of(), exif_of(MAKE), exif_of((0x0112, 3, 1, 0))])
def test_exif_that_names_no_turn_leaves_the_image_as_it_is(exif):
    assert np.abs(seen(saved(PICTURE, "JPEG", exif=exif, quality=95)) - seen(PICTURE)).mean() < 2


def test_a_png_may_have_its_orientation_after_its_pixels():
    content, chunk = saved(PICTURE.transpose(STORED_FOR[6])), b"eXIf" + exif_of(SIDEWAYS)[6:]
    late = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    assert np.abs(seen(content[:-12] + late + content[-12:]) - seen(PICTURE)).max() <= 1
