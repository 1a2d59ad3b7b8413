"""The processor and the chat format of a tiny model, without a job."""

import json

from hybrid3d.chat.files import load_chat_format
from hybrid3d.vision.processor import ProcessorSettings, image_processor
from tests.vision.tiny_vlm import IMAGE_TOKEN


def processor_of(folder, options=None, max_pixels=2**26, **settings):
    options = json.dumps(options or {})
    return image_processor(ProcessorSettings(folder, IMAGE_TOKEN, options, max_pixels, **settings))


def chat_of(folder, template=None, template_options=None, **settings):
    processor = processor_of(folder, **settings)
    return load_chat_format(
        folder, custom_template=template, options=template_options, processor=processor
    )
