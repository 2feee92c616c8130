import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile

from kinetrope.media import MAX_PIXELS, fit_picture, read_picture

COLOURS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), dtype=np.uint8)
GREYS = COLOURS[..., 0]


def saved_and_read(path, picture, **options):
    picture.save(path, **options)
    pixels = read_picture(path)
    assert pixels.dtype == np.uint8 and pixels.flags.writeable
    return pixels


@pytest.mark.parametrize(
    ("name", "picture"),
    [
        ("rgb.png", Image.fromarray(COLOURS)),
        ("opaque.png", Image.fromarray(COLOURS).convert("RGBA")),
        ("palette.gif", Image.fromarray(COLOURS).quantize()),
        ("cmyk.tif", Image.fromarray(COLOURS).convert("CMYK")),
    ],
)
def test_colour_modes(tmp_path, name, picture):
    np.testing.assert_array_equal(saved_and_read(tmp_path / name, picture), COLOURS)


@pytest.mark.parametrize(
    ("name", "levels"),
    [
        ("8.png", GREYS),
        ("16.png", GREYS.astype(np.uint16) * 257),
        ("16.pgm", GREYS.astype(np.uint16) * 257),
        ("big-endian.tif", (GREYS.astype(np.uint16) * 257).astype(">u2")),
        ("float.tif", GREYS.astype(np.float32) / 255),
    ],
)
def test_grey_of_any_depth(tmp_path, name, levels):
    np.testing.assert_array_equal(saved_and_read(tmp_path / name, Image.fromarray(levels)), np.dstack([GREYS] * 3))


def test_cmyk_jpeg_is_not_inverted(tmp_path):
    red = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    assert saved_and_read(tmp_path / "print.jpg", red, quality=100)[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize(
    ("picture", "options", "expected"),
    [
        (Image.new("RGBA", (1, 1), (0, 0, 255, 51)), {}, [204, 204, 255]),
        (Image.new("LA", (1, 1), (0, 0)), {}, [255] * 3),
        (Image.new("P", (1, 1), (9, 9, 9)), {"transparency": 0}, [255] * 3),
        (Image.new("I;16", (1, 1), 300), {"transparency": 300}, [255] * 3),
    ],
)
def test_transparency_is_on_white(tmp_path, picture, options, expected):
    assert saved_and_read(tmp_path / "a.png", picture, **options).tolist() == [[expected]]


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize(
    ("orientation", "upright"),
    [
        (1, COLOURS),
        (2, COLOURS[:, ::-1]),
        (3, np.rot90(COLOURS, 2)),
        (4, COLOURS[::-1]),
        (5, COLOURS.swapaxes(0, 1)),
        (6, np.rot90(COLOURS, -1)),
        (7, np.rot90(COLOURS, 2).swapaxes(0, 1)),
        (8, np.rot90(COLOURS)),
    ],
)
def test_exif_rotation(tmp_path, name, orientation, upright):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    pixels = saved_and_read(tmp_path / name, Image.fromarray(COLOURS), exif=exif, lossless=True)
    np.testing.assert_array_equal(pixels, upright)


def test_a_mistyped_exif_tag_does_not_stop_the_rotation(tmp_path):
    orientation, resolution_as_text = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    pixels = saved_and_read(tmp_path / "a.png", Image.fromarray(COLOURS), exif=exif)
    np.testing.assert_array_equal(pixels, np.rot90(COLOURS, -1))


@pytest.mark.parametrize("exif", [b"Exif\0\0not a TIFF header", b"Exif\0\0II*\0\x08"])
def test_unreadable_exif_is_ignored(tmp_path, exif):
    np.testing.assert_array_equal(saved_and_read(tmp_path / "a.png", Image.fromarray(COLOURS), exif=exif), COLOURS)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "gif", "bmp", "tif", "avif"])
@pytest.mark.parametrize("share", [0, 0.01, 0.7])
def test_cut_file_is_named(tmp_path, suffix, share):
    path = tmp_path / f"cut.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(ValueError, match=f"cut.{suffix} is (damaged|not a picture)"):
        read_picture(path)


@pytest.mark.parametrize("level", [-0.5, 200.0, np.nan])
def test_floats_of_unknown_range_are_refused(tmp_path, level):
    with pytest.raises(ValueError, match="levels outside 0 to 1"):
        saved_and_read(tmp_path / "depth.tif", Image.new("F", (2, 2), level))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("height", [MAX_PIXELS // 10_000 + 1, 1_000_000])
def test_huge_picture_is_refused_undecoded(tmp_path, monkeypatch, height):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    (tmp_path / "huge.ppm").write_text(f"P6 10000 {height} 255\n")
    with pytest.raises(ValueError, match=r"huge\.ppm has more than the limit of 160,000,000 pixels"):
        read_picture(tmp_path / "huge.ppm")


@pytest.mark.parametrize("size", [(1, 1), (2, 30_000), (30_000, 2)])
def test_any_shape_fits(size):
    fitted = fit_picture(np.full((*size, 3), (10, 20, 30), np.uint8), (18, 32))
    np.testing.assert_array_equal(fitted, np.full((18, 32, 3), (10, 20, 30), np.uint8), strict=True)


@pytest.mark.parametrize("margins", [((7, 7), (0, 0), (0, 0)), ((0, 0), (40, 40), (0, 0))])
def test_fitting_keeps_the_centre_unstretched(margins):
    np.testing.assert_array_equal(fit_picture(np.pad(COLOURS, margins), (6, 10)), COLOURS)
