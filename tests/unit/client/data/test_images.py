"""Twins: files that store one picture in different ways must decode alike."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels import convert_color_space, pixel_array

from fedprompt.client.data import dataset
from fedprompt.client.data.dataset import Sample, UnreadableImageError
from fedprompt.client.data.images import jpeg
from fedprompt.client.data.images.decoding import Files
from fedprompt.client.data.images.files import is_image
from scans import as_lossless_jpeg, dicom, item, read_image, write_deep_png, write_dicom

GREY = np.random.default_rng(0).integers(20, 230, (32, 48), dtype=np.uint8)
DEEP = GREY.astype(np.uint16) * 257
COLOUR = np.stack([GREY, GREY[::-1], GREY[:, ::-1]], -1)


def assert_shows(path, expected, within=0, window=None):
    expected = np.asarray(expected, int)
    expected = expected if expected.ndim == 3 else np.stack([expected] * 3, -1)
    np.testing.assert_allclose(np.asarray(read_image(path, window), int), expected, atol=within)


@pytest.mark.parametrize("name", ["scan", "scan.jpg", "scan.dcm"])
@pytest.mark.parametrize("kind", ["PNG", "TIFF", "BMP", "WEBP"])
def test_the_content_decides_and_not_the_suffix(tmp_path, kind, name):
    Image.fromarray(COLOUR).save(tmp_path / name, kind, lossless=True)
    assert_shows(tmp_path / name, COLOUR)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("factor", [16, 257])
def test_twelve_and_sixteen_bits_show_as_eight(tmp_path, suffix, factor):
    Image.fromarray(GREY.astype(np.uint16) * factor).save(tmp_path / f"x.{suffix}")
    assert_shows(tmp_path / f"x.{suffix}", GREY, within=factor == 16)


@pytest.mark.parametrize("factor", [1, 16, 257])
def test_deep_colour_is_scaled_as_greys_are(tmp_path, factor):
    deep = COLOUR.astype(np.uint16) * factor
    write_deep_png(tmp_path / "x.png", deep)
    assert_shows(tmp_path / "x.png", COLOUR, within=factor == 16)
    assert_shows(write_dicom(tmp_path / "x", deep, "RGB"), COLOUR, within=factor == 16)


@pytest.mark.parametrize("padding", [(-32768, -32000), (-32000, -32768), (32768, 33536)])
def test_a_range_of_padding_does_not_count(tmp_path, padding):
    file = dicom(np.array([[-32768, -32400, 0, 250, 1000]], np.int16))
    for name, value in zip(("PixelPaddingValue", "PixelPaddingRangeLimit"), padding, strict=True):
        file.add_new(name, "SS" if value < 0 else "US", value)
    file.save_as(tmp_path / "x", enforce_file_format=True)
    assert_shows(tmp_path / "x", [[0, 0, 0, 64, 255]])


@pytest.mark.parametrize("intercept", [-1024, 64512])
def test_a_lookup_table_may_begin_below_zero_in_implicit_vr(tmp_path, intercept):
    tags = {"RescaleIntercept": intercept} | lookup(RAMP * 257, 16, 64512)
    file = dicom(GREY.astype(np.uint16), **tags)
    file.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    file.save_as(tmp_path / "x", enforce_file_format=True)
    assert_shows(tmp_path / "x", GREY)


def test_a_thread_of_an_image_is_refused(tmp_path):
    Image.new("L", (1, 100_000)).save(tmp_path / "x.png")
    for path in (tmp_path / "x.png", write_dicom(tmp_path / "x", np.zeros((1, 201), np.uint8))):
        with pytest.raises(UnreadableImageError, match="over 200 times as long"):
            read_image(path)


@given(st.binary(min_size=1, max_size=300))
def test_other_content_is_no_image(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "other"
    path.write_bytes(b"BMI," + content)
    assert not is_image(path)


def test_a_narrow_band_of_greys_is_stretched(tmp_path):
    Image.fromarray(np.array([[32000, 32200, 33000]], np.uint16)).save(tmp_path / "x.png")
    assert_shows(tmp_path / "x.png", [[0, 51, 255]])


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(6, 1), (3, 2), (8, 3)])
def test_rotated_is_upright(tmp_path, suffix, orientation, turns):
    exif, path = Image.Exif(), tmp_path / f"x.{suffix}"
    exif[0x0112] = orientation
    for stored, shown in [(COLOUR, COLOUR), (GREY, GREY), (DEEP, GREY)][: 3 - (suffix == "webp")]:
        Image.fromarray(np.rot90(stored, turns)).save(path, exif=exif, lossless=True)
        assert_shows(path, shown)


def test_palette_alpha_and_cmyk(tmp_path):
    few = Image.fromarray(COLOUR).quantize(8)
    few.save(tmp_path / "palette.png")
    assert_shows(tmp_path / "palette.png", np.reshape(few.getpalette(), (-1, 3))[np.asarray(few)])
    Image.new("RGBA", (1, 1), (0, 0, 255, 51)).save(tmp_path / "alpha.png")
    assert_shows(tmp_path / "alpha.png", [[[204, 204, 255]]])
    Image.new("CMYK", (1, 1), (0, 255, 255, 0)).save(tmp_path / "cmyk.jpg")
    assert_shows(tmp_path / "cmyk.jpg", [[[255, 0, 0]]], within=2)


WINDOW = {"WindowCenter": [128, 5], "WindowWidth": [256, 9]}
HOUNSFIELD = GREY.astype(np.int16) * 2 + 1024
RESCALE = {"RescaleSlope": 0.5, "RescaleIntercept": -512}


def lookup(entries, bits, first=0):
    descriptor = [len(entries), first, bits]
    return {"VOILUTSequence": item(LUTDescriptor=descriptor, LUTData=entries.tobytes())}


RAMP = np.arange(256, dtype="<u2")
TWINS = {
    "8-bit": (GREY, "MONOCHROME2", {}),
    "16-bit": (DEEP, "MONOCHROME2", {}),
    "8-bit negative": (255 - GREY, "MONOCHROME1", {}),
    "16-bit negative": (65535 - DEEP, "MONOCHROME1", {}),
    "windowed negative": (255 - GREY.astype(np.uint16), "MONOCHROME1", WINDOW),
    "rescaled": (HOUNSFIELD, "MONOCHROME2", RESCALE | WINDOW),
    "blank tags": (GREY, "MONOCHROME2", dict.fromkeys([*RESCALE, *WINDOW])),
    "frames": (np.stack([GREY * 0, GREY, GREY // 2]), "MONOCHROME2", {}),
    "enhanced": (
        np.stack([HOUNSFIELD * 0, HOUNSFIELD]),
        "MONOCHROME2",
        {
            "SharedFunctionalGroupsSequence": item(
                PixelValueTransformationSequence=item(**RESCALE)
            ),
            "PerFrameFunctionalGroupsSequence": [
                *item(FrameVOILUTSequence=item(WindowCenter=0, WindowWidth=9)),
                *item(FrameVOILUTSequence=item(**WINDOW)),
            ],
        },
    ),
    "table": (255 - GREY.astype(np.uint16), "MONOCHROME2", lookup(RAMP[::-1] * 257, 16)),
    "long 8-bit table": (DEEP // 257 * 4, "MONOCHROME2", lookup(RAMP.repeat(4), 8)),
    "table of bytes": (DEEP // 257 + 500, "MONOCHROME2", lookup(RAMP.astype("u1"), 8, 500)),
    "table with spare bits": (GREY, "MONOCHROME2", lookup(RAMP * 257 // 16, 16)),
    "intercept alone": (DEEP // 257 + 1024, "MONOCHROME2", {"RescaleIntercept": -1024} | WINDOW),
    "slope alone": (DEEP // 257 * 2, "MONOCHROME2", {"RescaleSlope": 0.5} | WINDOW),
    "zeroed rescale": (GREY, "MONOCHROME2", dict.fromkeys(RESCALE, 0)),
    "inverse shape": (255 - GREY, "MONOCHROME2", {"PresentationLUTShape": "INVERSE"}),
    "inverse said twice": (255 - GREY, "MONOCHROME1", {"PresentationLUTShape": "INVERSE"}),
}


@pytest.mark.parametrize("twin", TWINS)
def test_dicom_greys(tmp_path, twin):
    pixels, photometric, tags = TWINS[twin]
    assert_shows(write_dicom(tmp_path / "IM1", pixels, photometric, **tags), GREY)


def test_dicom_colours(tmp_path):
    assert_shows(write_dicom(tmp_path / "rgb", COLOUR, "RGB"), COLOUR)
    ybr = convert_color_space(COLOUR, "RGB", "YBR_FULL")
    assert_shows(write_dicom(tmp_path / "ybr", ybr, "YBR_FULL"), COLOUR, within=1)
    table, tags = np.random.default_rng(1).integers(0, 256, (3, 256), np.uint16), {}
    for colour, entries in zip(("Red", "Green", "Blue"), table, strict=True):
        tags[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        tags[f"{colour}PaletteColorLookupTableData"] = (entries * 257).tobytes()
    assert_shows(write_dicom(tmp_path / "palette", GREY, "PALETTE COLOR", **tags), table.T[GREY])


def test_the_studys_window_wins_and_padding_does_not_count(tmp_path):
    stored = np.array([[-2000, 864, 964, 1264]], np.int16)
    tags = {"RescaleSlope": 1, "RescaleIntercept": -1024}
    own = write_dicom(tmp_path / "own", stored, **tags, **WINDOW)
    assert_shows(own, [[0, 0, 64, 255]], window=(40, 400))
    padded = write_dicom(tmp_path / "padded", stored, **tags, PixelPaddingValue=-2000)
    assert_shows(padded, [[0, 0, 64, 255]])


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_compressed_dicom(tmp_path, syntax):
    file = dicom(DEEP)
    file.compress(syntax)
    file.save_as(tmp_path / "x", enforce_file_format=True)
    assert_shows(tmp_path / "x", GREY)


def test_dicom_with_no_preamble(tmp_path):
    file = dicom(GREY)
    del file.file_meta
    file.save_as(tmp_path / "x", implicit_vr=True)
    assert is_image(tmp_path / "x")
    assert_shows(tmp_path / "x", GREY)


def test_ten_real_dicom_files(real_data):
    files = sorted((real_data("formats") / "dicom").iterdir())
    assert [np.asarray(read_image(file)).std() > 5 for file in files] == [True] * 10
    for name, within in (("JPEG-LL.dcm", 0), ("JPGExtended.dcm", 2)):
        path = files[0].with_name(name)
        ours, other = (pixel_array(path, decoding_plugin=p) for p in (jpeg.PLUGIN, "pylibjpeg"))
        np.testing.assert_allclose(ours.astype(int), other, atol=within)


@pytest.mark.parametrize("predictor", [1, 6])
@pytest.mark.parametrize(
    ("pixels", "photometric", "bits"),
    [
        (GREY, "MONOCHROME2", 8),
        (DEEP >> 4, "MONOCHROME1", 12),
        (DEEP, "MONOCHROME2", 16),
        ((DEEP >> 4).astype(np.int16) - 2000, "MONOCHROME2", 16),
        ((DEEP >> 4).astype(np.int16) - 2000, "MONOCHROME2", 12),
        (COLOUR, "RGB", 8),
        (COLOUR, "YBR_FULL", 8),
    ],
)
def test_lossless_jpeg(tmp_path, pixels, photometric, bits, predictor):
    file = as_lossless_jpeg(dicom(pixels, photometric, bits), predictor)
    file.save_as(tmp_path / "x", enforce_file_format=True)
    plain = write_dicom(tmp_path / "plain", pixels, photometric, bits)
    assert_shows(tmp_path / "x", read_image(plain))


def test_lossless_jpeg_that_was_cut_short_is_refused(tmp_path):
    file = as_lossless_jpeg(dicom(DEEP))
    file.PixelData = encapsulate([next(generate_frames(file.PixelData))[:900]])
    file.save_as(tmp_path / "x", enforce_file_format=True)
    with pytest.raises(UnreadableImageError, match="cut short"):
        read_image(tmp_path / "x")


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["PNG", "JPEG", "TIFF", "BMP", "WEBP", "DICOM"]), st.floats(0, 0.9))
def test_a_file_cut_short_is_refused(tmp_path_factory, kind, share):
    path = tmp_path_factory.getbasetemp() / "cut"
    write_dicom(path, GREY) if kind == "DICOM" else Image.fromarray(GREY).save(path, kind)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UnreadableImageError):
        read_image(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("side", [9000, 60000])
def test_a_huge_image_is_refused_by_its_header(tmp_path, side):
    Image.fromarray(GREY).save(tmp_path / "x.png")
    png = (tmp_path / "x.png").read_bytes()
    header = png[12:16] + struct.pack(">II", side, side) + png[24:29]
    (tmp_path / "x.png").write_bytes(png[:12] + header + zlib.crc32(header).to_bytes(4) + png[33:])
    for path in (tmp_path / "x.png", write_dicom(tmp_path / "x", GREY, Rows=side, Columns=side)):
        with pytest.raises(UnreadableImageError, match="over 80 million pixels"):
            read_image(path)


def test_the_cache_holds_recent_images_up_to_its_bound(tmp_path):
    Image.new("L", (1024, 1024)).save(tmp_path / "x.bmp")
    count = dataset.CACHE_BYTES // 2**22 + 1
    samples = [Sample(Files(tmp_path), "x.bmp") for _ in range(count)]
    images = [sample.open() for sample in samples]
    assert samples[-1].open() is images[-1]
    assert samples[0].open() is not images[0]
