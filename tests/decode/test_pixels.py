"""Both backends against Pillow, on the pictures that people really have."""

import io
import json
import math
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

from gpucache import GpuCachedLoader
from gpucache._text import human_bytes
from gpucache.cli import main
from tests.support.data import build, contents, encoded, levels, page_of_text, picture, rejections
from tests.support.visualglm import STD, reference_pixels

PHOTO = picture(150, 210)


def cache_of(folder, files, **options):
    for number, content in enumerate(files):
        (folder / f"{number}.jpg").write_bytes(content)
    return build(
        folder, [{"img": f"{n}.jpg", "prompt": "p", "label": "l"} for n in range(len(files))], **options
    )


def errors(cache, references, backend, **options):
    (batch,) = GpuCachedLoader(
        cache, batch_size=99, shuffle=False, backend=backend, **{"device": "cpu", **options}
    )
    pairs = zip(batch["image"].float().cpu(), references, strict=True)
    return [
        levels(ours, reference_pixels(io.BytesIO(each) if isinstance(each, bytes) else each), STD)
        for ours, each in pairs
    ]


def ordinary_files():
    sizes = [(224, 224), (224, 300), (100, 80), (375, 500), (1001, 703), (1700, 1403), (40, 600)]
    files = [encoded(picture(*size, seed), quality=90) for seed, size in enumerate(sizes)]
    return files + [encoded(PHOTO, orientation=orientation) for orientation in range(10)]


def test_pixels_are_within_tolerance_in_every_size_and_orientation(tmp_path, pixel_backend):
    files = ordinary_files()
    found = errors(cache_of(tmp_path, files), files, pixel_backend)
    assert np.mean(found) <= 0.5
    assert max(found) <= 1.0


@pytest.mark.cuda
def test_pixels_on_a_gpu_are_within_tolerance(tmp_path, backend):
    files = ordinary_files()
    found = errors(cache_of(tmp_path, files), files, backend, device="cuda")
    assert np.mean(found) <= (1.5 if backend == "dali" else 0.5)
    assert max(found) <= (3.0 if backend == "dali" else 1.0)


def test_sharp_edges_match_whichever_axis_pillow_resizes_first(tmp_path, pixel_backend):
    pages = [page_of_text(size) for size in ((300, 200), (200, 300), (150, 150))]
    files = [encoded(page, "PNG", orientation) for page in pages for orientation in (1, 6)]
    large = page_of_text((1401, 1501))  # a photograph of this size is reduced while it is decoded
    files.append(encoded(large, quality=50))
    large.paste("white", (0, 400, 1401, 1501))
    files.append(encoded(large, quality=50))
    assert max(errors(cache_of(tmp_path, files), files, pixel_backend)) <= 1.0


def test_ordinary_files_are_stored_byte_for_byte(tmp_path, pixel_backend):
    files = [
        encoded(PHOTO),
        encoded(PHOTO.convert("L")),
        encoded(PHOTO, progressive=True),
        encoded(PHOTO, subsampling=0) + b"trailing junk",
        encoded(PHOTO, "MPO", save_all=True, append_images=[picture(seed=1)]),
        encoded(PHOTO, "PNG"),
        encoded(PHOTO.convert("L"), "PNG", orientation=8),
    ]
    cache = cache_of(tmp_path, files)
    assert [images[0] for *_, images in contents(cache)] == files
    assert max(errors(cache, files, pixel_backend)) <= 1.0


def test_other_formats_give_the_colours_that_pillow_gives(tmp_path, pixel_backend):
    cmyk, plain = encoded(PHOTO.convert("CMYK")), encoded(PHOTO)
    transform = cmyk.index(b"Adobe") + 11
    files = [
        cmyk,
        cmyk[:transform] + b"\x02" + cmyk[transform + 1 :],  # YCCK
        encoded(PHOTO, keep_rgb=True),
        plain.replace(b"\xff\xdb", b"\x00\x00\xff\xdb", 1),  # stray bytes, which libjpeg warns of
        encoded(PHOTO, "WEBP", orientation=6),
        encoded(PHOTO, "GIF", save_all=True, append_images=[picture(150, 210, 1)]),
        encoded(PHOTO, "BMP"),
        encoded(PHOTO, "TIFF", orientation=8),
        encoded(PHOTO.convert("P"), "PNG"),
        encoded(PHOTO.convert("1"), "PNG"),
    ]
    assert max(errors(cache_of(tmp_path, files), files, pixel_backend)) <= 1.0


def test_transparency_goes_on_white_and_16_bits_are_scaled(tmp_path, pixel_backend):
    ink = page_of_text((120, 90), "L").point(lambda level: 255 * (level < 128))
    black = Image.new("L", ink.size, 0)
    palette = ink.point(lambda level: level // 255).convert("P")
    palette.putpalette([0, 0, 0, 0, 0, 0])
    ramp = np.tile(np.linspace(0, 65535, 256), (64, 1)).astype(np.uint16)
    files = [
        encoded(Image.merge("RGBA", [black, black, black, ink]), "PNG"),
        encoded(Image.merge("LA", [black, ink]), "PNG"),
        encoded(palette, "PNG", transparency=0),
        encoded(Image.fromarray(ramp), "PNG"),
    ]
    expected = [ink.point(lambda level: 255 - level)] * 3 + [Image.fromarray((ramp // 257).astype(np.uint8))]
    assert max(errors(cache_of(tmp_path, files), expected, pixel_backend)) <= 1.0


def test_degenerate_sizes_and_bulky_metadata_train(tmp_path, pixel_backend):
    pictures = [picture(*size) for size in [(1, 1), (1, 300), (9, 2048), (198, 24)]]
    text = PngImagePlugin.PngInfo()
    text.add_text("workflow", "x" * 2_000_000, zip=True)
    files = [*(encoded(each, "PNG") for each in pictures), encoded(PHOTO, "PNG", pnginfo=text)]
    assert max(errors(cache_of(tmp_path, files), [*pictures, PHOTO], pixel_backend)) <= 1.0


def test_pillow_resizes_with_a_warning_if_the_fast_resizer_fails(tmp_path, monkeypatch):
    pytest.importorskip("cykooz_resizer")
    cache = cache_of(tmp_path, [encoded(PHOTO)])
    monkeypatch.delattr("gpucache.decode.resizers._Mapped.getim")
    with pytest.warns(UserWarning, match="Pillow resizes"):
        assert errors(cache, [encoded(PHOTO)], "cpu")[0] <= 1.0


def test_exif_can_be_ignored(tmp_path, pixel_backend):
    file = encoded(PHOTO, orientation=6)
    assert (
        errors(cache_of(tmp_path, [file], exif="ignore"), [Image.open(io.BytesIO(file))], pixel_backend)[0]
        <= 1.0
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_float32_rounded_once(visualglm_cache, pixel_backend, dtype):
    whole, half = (
        next(iter(GpuCachedLoader(visualglm_cache, batch_size=9, backend=pixel_backend, dtype=each)))["image"]
        for each in (torch.float32, dtype)
    )
    assert torch.equal(half, whole.to(dtype))


def png_claiming(width, height):
    png = encoded(PHOTO, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def test_broken_and_oversized_images_are_rejected_with_their_reason(tmp_path, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)  # as many training scripts do
    jpeg, png = encoded(PHOTO), encoded(PHOTO, "PNG")
    frame = jpeg.index(b"\xff\xc0") + 5
    cases = [
        (jpeg[: len(jpeg) * 6 // 10], "undecodable"),
        (jpeg[: len(jpeg) * 6 // 10] + b"\xff\xd9", "undecodable"),
        (png[: len(png) * 6 // 10], "undecodable"),
        (b"", "empty"),
        (b"<html>404</html>", "<html>"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not a known image format"),
        (jpeg[:frame] + struct.pack(">HH", 15000, 15000) + jpeg[frame + 4 :], "--max-image-pixels"),
        (png_claiming(15000, 15000), "--max-image-pixels"),
        (png_claiming(90000, 90000), "--max-image-pixels"),
        (jpeg + bytes(200_000), "--max-image-bytes"),
    ]
    cache = cache_of(
        tmp_path, [*(content for content, _ in cases), jpeg], max_rejected=1, max_image_bytes=200_000
    )
    assert len(contents(cache)) == 1
    for number, (rejection, (_, sign)) in enumerate(zip(rejections(cache), cases, strict=True)):
        assert sign in rejection["reason"]
        assert f"{number}.jpg" in rejection["reason"]


def test_heic_is_read_with_its_decoder_and_names_the_extra_without(tmp_path, monkeypatch):
    pytest.importorskip("pillow_heif").register_heif_opener()
    files = [encoded(PHOTO, "HEIF"), encoded(PHOTO)]
    assert max(errors(cache_of(tmp_path, files), files, "cpu")) <= 1.0
    monkeypatch.setattr("gpucache.builder.images.check._formats", lambda: ["JPEG"])
    assert "`heic`" in rejections(cache_of(tmp_path, files, out="without", max_rejected=1))[0]["reason"]


def test_fit_stores_no_more_than_the_model_uses_within_its_tolerance(tmp_path, pixel_backend):
    files = [
        *ordinary_files(),
        encoded(picture(500, 700), orientation=6),
        encoded(page_of_text((600, 500)), "PNG"),
    ]
    cache = cache_of(tmp_path, files, store="fit")
    found = errors(cache, files, pixel_backend)
    assert np.mean(found) <= 2.0
    assert max(found) <= 3.5
    stored = [images[0] for *_, images in contents(cache)]
    assert [Image.open(io.BytesIO(each)).size for each in stored[3:6]] == [(224, 224)] * 3
    assert stored[2] == files[2]  # already small


def test_fit_is_smaller_than_any_plainly_rounded_jpeg_that_is_as_accurate(tmp_path):
    original = picture(330, 410)
    ((*_, (stored,)),) = contents(cache_of(tmp_path, [encoded(original, "PNG")], store="fit"))
    resized = original.resize((224, 224), Image.Resampling.BICUBIC)

    def error(jpeg):
        return np.abs(np.asarray(Image.open(io.BytesIO(jpeg)), int) - np.asarray(resized)).mean()

    plain = [encoded(resized, qtables=[[step] * 64], subsampling=0, optimize=True) for step in range(2, 12)]
    slack = 0.02  # or the two resizers' rounding could rule out the plain JPEG of the very same step
    assert error(stored) <= 2.0
    assert len(stored) < 0.95 * min(len(jpeg) for jpeg in plain if error(jpeg) <= error(stored) + slack)


@pytest.mark.parametrize(("ground", "ink"), [("white", "black"), ("black", "lime"), ("yellow", "blue")])
def test_fit_keeps_text_as_sharp_as_a_plain_jpeg_of_its_size(tmp_path, ground, ink):
    page = Image.new("RGB", (448, 448), ground)
    page.paste(page_of_text((260, 200), ground=ground, ink=ink), (60, 60))
    ((*_, (stored,)),) = contents(cache_of(tmp_path, [encoded(page, "PNG")], store="fit"))
    resized = page.resize((224, 224), Image.Resampling.BICUBIC)
    plain = encoded(resized, qtables=Image.open(io.BytesIO(stored)).quantization, subsampling=0)
    ours, theirs = (
        np.abs(np.asarray(Image.open(io.BytesIO(jpeg)), int) - resized) for jpeg in (stored, plain)
    )
    assert ours.mean() <= 1.1 * theirs.mean()


def test_fit_takes_noise_that_no_jpeg_makes_small(tmp_path, capfd):
    noise = np.random.default_rng(0).integers(0, 256, (225, 225, 3), np.uint8)
    files = [encoded(Image.fromarray(noise), "PNG")]
    cache = cache_of(tmp_path, files, store="fit")
    ((*_, (stored,)),) = contents(cache)
    assert 2 * 224 * 224 < len(stored) < len(files[0])
    assert max(errors(cache, files, "cpu")) <= 2.0
    assert not capfd.readouterr().err


def test_pixels_lose_nothing_and_are_never_enlarged(tmp_path, pixel_backend):
    pages = [page_of_text(size) for size in ((600, 500), (300, 200), (200, 300), (230, 200))]
    files = [*ordinary_files(), *(encoded(page, "PNG", turned) for page in pages for turned in (1, 6, 7))]
    cache = cache_of(tmp_path, files, store="pixels")
    found = errors(cache, files, pixel_backend)
    assert np.mean(found) <= 0.1
    assert max(found) <= 1.0
    areas = [math.prod(Image.open(io.BytesIO(file)).size) for file in files]
    assert [len(images[0]) for *_, images in contents(cache)] == [
        16 + 3 * min(area, 224**2) for area in areas
    ]
    assert json.loads((cache / "manifest.json").read_text())["requires"] == ["planes"]
    for arguments in (["verify", "--decode"], ["show", "--html", str(tmp_path / "page.html")]):
        assert main([*arguments, str(cache)]) == 0


@pytest.mark.cuda
def test_stored_pixels_are_only_uploaded_and_finished_on_a_gpu(tmp_path, backend):
    files = ordinary_files()
    assert max(errors(cache_of(tmp_path, files, store="pixels"), files, backend, device="cuda")) <= 1.0


def test_a_build_says_what_each_store_takes_and_which_suits(tmp_path, capsys):
    cache_of(tmp_path, [encoded(PHOTO)], quiet=False)
    assert "--store raw suits" in capsys.readouterr().out
    large = encoded(picture(1500, 1500), quality=90)
    for store in ("raw", "pixels"):
        cache_of(tmp_path, [large], quiet=False, overwrite=True, store=store)
        printed = capsys.readouterr()
        assert f"raw {human_bytes(len(large))}, fit about 30.1 kB, pixels 150.5 kB" in printed.out
        assert "--store pixels suits" in printed.out
    assert "needs 150.5 kB" in printed.err
