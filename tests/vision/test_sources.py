"""Pictures from every source and of every kind, against transformers' loader and processor."""

import base64
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from transformers.image_utils import load_image

from hybrid3d.errors import InputError, RunError
from hybrid3d.vision import download
from hybrid3d.vision.decoding import picture_of
from hybrid3d.vision.sources import read_image
from tests.vision.formats import chat_of, data_uri, encoded, processor_of
from tests.vision.tiny_vlm import picture

PICTURE = picture(0)
PNG = encoded(PICTURE)
BASE64 = base64.b64encode(PNG).decode()
URI = data_uri(PICTURE)


@pytest.fixture
def processor(vlms):
    return processor_of(vlms("qwen3_vl"))


def test_every_spelling_gives_the_same_picture(processor, tmp_path):
    (path := tmp_path / "a b.png").write_bytes(PNG)
    embedded = [
        *[PNG, bytearray(PNG), BASE64, URI, PICTURE, {"bytes": PNG, "path": "elsewhere.png"}],
        *[{"image": URI, "bytes": None}, {"type": "image", "image": PICTURE}],
        {"type": "image", "data": BASE64, "mimeType": "image/png"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}},
        {"type": "image_url", "image_url": {"url": URI, "detail": "high"}},
        {"type": "input_image", "image_url": URI, "file_id": None},
    ]
    files = [path, str(path), "a b.png", f"file://{path}", path.as_uri()]
    files += [{"bytes": None, "path": str(path)}, {"type": "image", "url": str(path)}]
    for source in embedded + files:
        image = read_image("it", source, processor, source in files, tmp_path)
        assert picture_of(image).tobytes() == PICTURE.tobytes()
        assert isinstance(image.content, bytes) == (source not in files)
    for source in files:
        with pytest.raises(InputError, match=r"^it (must be a data URI|is no file)"):
            read_image("it", source, processor, folder=tmp_path)


def rotated(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return exif


def photos():
    rng = np.random.default_rng(0)
    with_alpha = PIL.Image.fromarray(rng.integers(0, 256, (8, 12, 4), np.uint8))
    deep = PIL.Image.fromarray(rng.integers(0, 600, (8, 12), np.uint16))
    for orientation in range(2, 9):
        yield f"EXIF {orientation}", encoded(PICTURE, "JPEG", exif=rotated(orientation))
    yield "CMYK", encoded(PICTURE.convert("CMYK"), "JPEG")
    yield "grey", encoded(PICTURE.convert("L"), "JPEG", progressive=True)
    yield "palette", encoded(PICTURE.quantize(16), transparency=3)
    yield "alpha", encoded(with_alpha)
    yield "grey with alpha", encoded(with_alpha.convert("LA"))
    yield "16 bits", encoded(deep)
    yield "16 bits, TIFF", encoded(deep, "TIFF")
    yield "WebP", encoded(with_alpha, "WEBP", exif=rotated(6))
    yield "animated", encoded(PICTURE, "GIF", save_all=True, append_images=[picture(1)])
    yield "of a phone", encoded(PICTURE, "MPO", save_all=True, append_images=[picture(1)])


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "idefics3"])
def test_photos_give_the_pixels_of_transformers_loader(family, vlms, tmp_path):
    ours = processor_of(vlms(family))
    theirs = transformers.AutoProcessor.from_pretrained(vlms(family))
    for name, content in photos():
        (path := tmp_path / "photo").write_bytes(content)
        loaded = load_image(str(path))
        wanted = theirs(images=[[loaded]], text=[ours.marker], return_tensors="pt")["pixel_values"]
        with PIL.Image.open(path) as opened:
            for source in content, opened:
                image = read_image(name, source, ours)
                assert np.array_equal(picture_of(image), loaded), name
                assert torch.equal(ours.pixels(image)["pixel_values"], wanted), name


def test_an_images_own_sizes_apply_to_it_alone(processor):
    large = picture(0, 16, 12)
    grids = {
        (3, 4): {},
        (1, 2): {"max_pixels": 64.0},
        (2, 5): {"resized_height": 8, "resized_width": 21, "min_pixels": None},
    }
    images = [read_image("it", {"image": large} | sizes, processor) for sizes in grids.values()]
    assert [each.tokens.grid for each in images] == list(grids)
    assert [len(processor.pixels(each)["pixel_values"]) for each in images] == [48, 8, 40]
    assert len(set(images)) == 3
    small = {"image": picture(0, 8, 8), "min_pixels": 144}
    assert read_image("it", small, processor).tokens.grid == (3, 3)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"image": PNG, "max_pixels": "big"}, "max_pixels must be a positive integer"),
        ({"image": PNG, "resized_width": 8}, "must be given together"),
        ({"image": PNG, "min_pixels": 10**9}, "more pixels than data.max_image_pixels"),
        ({"type": "input_image", "file_id": "file-1"}, "is a file_id"),
        ({"data": "no base64!"}, "not valid base64"),
        ("s3://bucket/a.png", "s3://, which cannot be read"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "is none of PNG"),
        (7, "must be bytes, a path"),
    ],
)
def test_a_source_that_is_no_picture_is_named(source, message, processor):
    with pytest.raises(InputError, match=f"^row 3.*{message}"):
        read_image("row 3", source, processor)


def test_a_relative_path_with_two_meanings_is_refused(processor, tmp_path, monkeypatch):
    for folder in tmp_path, tmp_path / "val":
        folder.mkdir(exist_ok=True)
        (folder / "0.png").write_bytes(PNG)
    monkeypatch.chdir(tmp_path)
    assert read_image("it", "0.png", processor, True, tmp_path)
    with pytest.raises(InputError, match=r"could be .*0\.png or .*0\.png"):
        read_image("it", "0.png", processor, True, tmp_path / "val")


def test_a_file_that_changes_during_the_run_is_not_trained_on(processor, tmp_path):
    PICTURE.save(path := tmp_path / "a.bmp")
    image = read_image("it", path, processor, allow_paths=True)
    picture(1).save(path)
    with pytest.raises(RunError, match=r"a\.bmp has changed"):
        processor.pixels(image)


@pytest.fixture
def server():
    """A server of one picture, with the paths that it has been asked for."""
    ended = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.asked.append(self.path)
            if self.path == "/slow":
                ended.wait()
                return
            self.send_response({"/a.png": 200, "/moved": 302}.get(self.path, 404))
            self.send_header("Location", "/a.png")
            self.end_headers()
            self.wfile.write(PNG)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.asked = []
        served.url = f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=[0.01], daemon=True).start()
        yield served
        ended.set()
        served.shutdown()


def test_a_url_is_fetched_only_if_allowed_and_within_limits(server, processor, vlms, monkeypatch):
    with pytest.raises(InputError, match=r"only with data\.allow_image_urls=true"):
        read_image("it", f"{server.url}/a.png", processor, allow_paths=True)
    assert not server.asked

    allowed = processor_of(vlms("qwen3_vl"), allow_urls=True)
    assert read_image("it", f"{server.url}/moved", allowed).content == PNG
    with pytest.raises(InputError, match="status 404") as caught:
        read_image("it", f"{server.url}/b.png?signature=hidden", allowed)
    assert "hidden" not in str(caught.value)
    monkeypatch.setattr(download, "MAX_FILE_BYTES", len(PNG) - 1)
    with pytest.raises(InputError, match="it is larger than"):
        read_image("it", f"{server.url}/a.png", allowed)
    monkeypatch.setattr(download, "TIMEOUT_S", 0.05)
    with pytest.raises(InputError, match="takes over"):
        read_image("it", f"{server.url}/slow", allowed)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("qwen3_vl", {"max_pixel": 64}, r"max_pixel: .* did you mean max_pixels"),
        ("qwen3_vl", {"patch_size": 4}, "patch_size cannot be changed"),
        ("qwen3_vl", {"max_pixels": 4e5}, "must be an integer"),
        ("qwen3_vl", {"image_mean": "many"}, "processor refuses it"),
        ("gemma3", {"max_pixels": 64}, "max_pixels: .* no such option"),
        ("gemma3", {"size": {"height": 4, "width": 4}}, "size cannot be changed"),
    ],
)
def test_an_option_that_the_processor_would_not_act_on_is_refused(family, options, message, vlms):
    with pytest.raises(InputError, match=rf"^data\.mm_processor_kwargs.*{message}"):
        processor_of(vlms(family), options)


CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 4}


@pytest.mark.parametrize(
    ("family", "options", "older_files"),
    [
        ("qwen3_vl", {"max_pixels": 64}, False),
        ("qwen2_5_vl", {"images_kwargs": {"max_pixels": 64}}, True),
        ("idefics3", {"do_image_splitting": False}, True),
        ("gemma3", CROPS, False),
    ],
)
def test_transformers_sees_pictures_in_the_saved_files_as_the_run_did(
    family, options, older_files, vlms, tmp_path
):
    folder = shutil.copytree(vlms(family), tmp_path / "model")
    if older_files:
        whole = json.loads((folder / "processor_config.json").read_text())
        images = whole.pop("image_processor")
        images |= {"min_pixels": 32, "max_pixels": 200} if family == "qwen2_5_vl" else {}
        (folder / "preprocessor_config.json").write_text(json.dumps(images))
        (folder / "processor_config.json").write_text(json.dumps(whole))
    large = picture(0, 24, 12)

    def seen_by_transformers():
        theirs = transformers.AutoProcessor.from_pretrained(folder)
        return theirs(images=[[large]], text=[theirs.image_token], return_tensors="pt")

    before = seen_by_transformers()
    chat = chat_of(folder, options=options)
    image = read_image("it", large, chat.processor)
    chat.write_files(folder)
    after = seen_by_transformers()
    assert after["input_ids"].tolist() == chat.encode([image.tokens.text])
    assert after["input_ids"].tolist() != before["input_ids"].tolist()
    assert torch.equal(after["pixel_values"], chat.processor.pixels(image)["pixel_values"])
    assert read_image("it", large, processor_of(folder)).tokens == image.tokens
