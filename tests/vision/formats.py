"""The processor and the chat format of a tiny model, without a job."""

import base64
import io
import json

from hybrid3d.chat.files import load_chat_format
from hybrid3d.config import load_config
from hybrid3d.config.programs import PROGRAMS
from hybrid3d.data.feed import PromptFeed
from hybrid3d.models.families import read_model_spec
from hybrid3d.vision.processor import ProcessorSettings, image_processor
from tests import ranks
from tests.vision.tiny_vlm import IMAGE_TOKEN, VOCABULARY


def processor_of(folder, options=None, max_pixels=2**26, **settings):
    options = json.dumps(options or {})
    encoder = read_model_spec(folder).vision.encoder
    return image_processor(
        ProcessorSettings(folder, IMAGE_TOKEN, encoder, options, max_pixels, **settings)
    )


def chat_of(folder, template=None, template_options=None, **settings):
    processor = processor_of(folder, **settings)
    return load_chat_format(
        folder, custom_template=template, options=template_options, processor=processor
    )


def feed_of(folder, rows, *settings, command="train", pack=None, **processor):
    """The feed of a command, on one data file."""
    given = [f"actor_rollout_ref.model.path={folder}", f"data.train_files={rows}", *settings]
    common = ["data.train_batch_size=1", "data.shuffle=false"]
    config = load_config(common + given, program=PROGRAMS[command])
    return PromptFeed(config, chat_of(folder, **processor), VOCABULARY, ranks.ALONE, pack=pack)


def rows_of(*arguments, **options):
    """The rows that such a feed keeps."""
    feed = feed_of(*arguments, **options)
    return feed.prompts_at(range(feed.training_size))


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_uri(picture):
    return f"data:image/png;base64,{base64.b64encode(encoded(picture)).decode()}"
