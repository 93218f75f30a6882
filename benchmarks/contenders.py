"""Each loader, set up as its own documentation advises, giving normalised 224 x 224 float32 batches."""

import itertools
import random
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.data import PhotoSet
from benchmarks.harness import CORES, seconds
from gpucache import GpuCachedLoader
from gpucache.decode.buffers import for_pictures
from gpucache.recipes.geometry import CLIP_MEAN, CLIP_STD

BATCH = 32
SIZE = 224, 224
MEAN, STD = 255 * np.array(CLIP_MEAN), 255 * np.array(CLIP_STD)
PREPROCESS = transforms.Compose(
    [
        transforms.Resize(SIZE, transforms.InterpolationMode.BICUBIC),
        transforms.ToTensor(),
        transforms.Normalize(CLIP_MEAN, CLIP_STD),
    ]
)

Epoch = Callable[[], Iterable[torch.Tensor]]
Contender = Callable[[PhotoSet, bool], Epoch]  # takes the files, and whether to shuffle


def images_per_second(contender: Contender, files: PhotoSet, timed: int | None = None) -> float:
    """One shuffled epoch, or its first `timed` images, after a batch that leaves compiling out of it."""
    epoch, sizes, count = contender(files, True), [], timed or files.count
    next(iter(epoch()))
    began, batches = time.perf_counter(), iter(epoch())
    sizes.extend(map(len, itertools.islice(batches, timed and timed // BATCH)))
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elapsed = time.perf_counter() - began
    assert sum(sizes) == count, f"{sum(sizes)} images of {count}"
    return count / elapsed


def pixel_error(contender: Contender, files: PhotoSet) -> str:
    """The mean and the worst image, in levels of 255, against Pillow."""
    images = (image for batch in contender(files, False)() for image in batch)
    errors = [
        float(((image.cpu() - Files.load(path)).abs().mean((1, 2)).numpy() * STD).mean())
        for image, path in zip(images, files.paths(), strict=True)
    ]
    return f"{np.mean(errors):.2f}, {max(errors):.2f}"


class Files(Dataset[Any]):
    def __init__(self, files: PhotoSet) -> None:
        self.paths = files.paths()

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        return self.load(self.paths[index])

    @staticmethod
    def load(path: str) -> Any:
        return PREPROCESS(Image.open(path).convert("RGB"))


class Arrays(Files):
    """What FFCV's writer takes."""

    def __init__(self, files: PhotoSet, *, resized: bool) -> None:
        super().__init__(files)
        self.resized = resized

    def __getitem__(self, index: int) -> Any:
        picture = Image.open(self.paths[index]).convert("RGB")
        return (np.asarray(picture.resize(SIZE, Image.Resampling.BICUBIC) if self.resized else picture),)


def ours(files: PhotoSet, shuffle: bool, store: str = "raw", **options: Any) -> Epoch:
    options = {"device": "cpu", "num_threads": CORES, **options}
    cache = files.cache(store, store=store)
    loader = GpuCachedLoader(cache, batch_size=BATCH, shuffle=shuffle, limit=files.count, **options)
    return lambda: (batch["image"] for batch in loader)


def lazy(files: PhotoSet, shuffle: bool, device: str = "cpu") -> Epoch:
    loader = DataLoader(Files(files), BATCH, shuffle, num_workers=CORES, pin_memory=device != "cpu")
    return lambda: (batch.to(device, non_blocking=True) for batch in loader)


def tars(files: PhotoSet) -> Path:
    return files.folder / f"tars-{files.count}"


def webdataset(files: PhotoSet, shuffle: bool) -> Epoch:
    import webdataset as wds

    folder = tars(files)
    if not folder.exists():
        folder.mkdir()
        with wds.ShardWriter(
            f"{folder}/%04d.tar", maxcount=-(-files.count // (4 * CORES)), verbose=0
        ) as writer:
            for number, path in enumerate(files.paths()):
                writer.write({"__key__": f"{number:07d}", "jpg": Path(path).read_bytes()})
    samples = wds.WebDataset(sorted(map(str, folder.iterdir())), shardshuffle=100 if shuffle else False)
    samples = samples.shuffle(1000 * shuffle).decode("pil").to_tuple("jpg").map_tuple(PREPROCESS)
    loader = wds.WebLoader(samples.batched(BATCH), batch_size=None, num_workers=CORES * shuffle)
    return lambda: (images for (images,) in loader)


def spdl(files: PhotoSet, shuffle: bool) -> Epoch:
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    torch.set_num_threads(1)
    scale = spdl.io.get_video_filter_desc(
        scale_width=SIZE[1], scale_height=SIZE[0], scale_algo="bicubic", scale_mode=None, pix_fmt="rgb24"
    )
    mean, std = (torch.tensor(each, dtype=torch.float32).view(3, 1, 1) for each in (MEAN, STD))

    def load(paths: list[str]) -> torch.Tensor:
        buffer = spdl.io.load_image_batch(paths, width=None, height=None, filter_desc=scale)
        pixels = spdl.io.to_torch(buffer).permute(0, 3, 1, 2).contiguous()
        return pixels.float().sub_(mean).div_(std)

    def epoch() -> Iterator[torch.Tensor]:
        paths = random.sample(files.paths(), files.count) if shuffle else files.paths()
        stages = PipelineBuilder().add_source(paths).aggregate(BATCH)
        stages = stages.pipe(load, concurrency=CORES, output_order="completion" if shuffle else "input")
        pipeline = stages.add_sink(3).build(num_threads=CORES)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch


def beton(files: PhotoSet, resized: bool, quality: int | None) -> Path:
    return files.folder / f"{files.count}-{'resized' if resized else 'whole'}-{quality}.beton"


def ffcv(files: PhotoSet, shuffle: bool, *, resized: bool, quality: int | None) -> Epoch:
    """Without a `quality` it stores raw pixels. It has no squashing resize, and so crops whole pictures."""
    from ffcv.fields import RGBImageField
    from ffcv.fields.decoders import CenterCropRGBImageDecoder, SimpleRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import NormalizeImage, ToTensor, ToTorchImage
    from ffcv.writer import DatasetWriter

    path = beton(files, resized, quality)
    if not path.exists():
        field = RGBImageField(write_mode="jpg", jpeg_quality=quality) if quality else RGBImageField("raw")
        writer = DatasetWriter(str(path), {"image": field}, num_workers=CORES)
        writer.from_indexed_dataset(Arrays(files, resized=resized))
    decoder = SimpleRGBImageDecoder() if resized else CenterCropRGBImageDecoder(SIZE, ratio=1)
    steps = [decoder, NormalizeImage(MEAN, STD, np.float32)]
    loader = Loader(
        str(path),
        batch_size=BATCH,
        num_workers=CORES,
        order=OrderOption.RANDOM if shuffle else OrderOption.SEQUENTIAL,
        pipelines={"image": [*steps, ToTensor(), ToTorchImage()]},
    )
    return lambda: (images for (images,) in loader)


def bare_dali(files: PhotoSet, shuffle: bool, device: str = "cpu") -> Epoch:
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    def graph() -> Any:
        jpegs, _ = fn.readers.file(files=files.paths(), shuffle_after_epoch=shuffle)
        images = fn.decoders.image(jpegs, device="cpu" if device == "cpu" else "mixed")
        images = fn.resize(images, size=SIZE, interp_type=types.INTERP_CUBIC, antialias=True)
        return fn.crop_mirror_normalize(images, mean=MEAN.tolist(), std=STD.tolist(), dtype=types.FLOAT)

    pipeline = pipeline_def(graph)(
        batch_size=BATCH, num_threads=CORES, device_id=None if device == "cpu" else 0
    )
    batches = DALIGenericIterator(pipeline, ["image"])
    return lambda: (next(batches)[0]["image"] for _ in range(files.count // BATCH))


def decoding_alone(files: PhotoSet, threads: int = CORES) -> float:
    """Images a second for libjpeg-turbo, from memory into a reused buffer: the limit for raw bytes."""
    jpegs = [Path(path).read_bytes() for path in files.paths()]
    most = max(4 * height * width for height, width, *_ in map(simplejpeg.decode_jpeg_header, jpegs))

    def decode(first: int) -> None:
        buffer = for_pictures(most)
        for jpeg in jpegs[first::threads]:
            simplejpeg.decode_jpeg(jpeg, "RGBX", buffer=buffer, strict=False)

    with ThreadPoolExecutor(threads) as pool:
        return files.count / seconds(lambda: list(pool.map(decode, range(threads))))
