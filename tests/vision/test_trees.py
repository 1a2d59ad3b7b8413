"""Prefix trees whose branches have images."""

import random

import pytest

from hybrid3d.vision.image import PlacedImage
from tests import ranks
from tests.trees import LAYOUTS, assert_gradients_of_one_by_one, random_tree, settings_for, train_on
from tests.vision import oracle, tiny_vlm
from tests.vision.formats import encoded, processor_of

PICTURES = {30: tiny_vlm.picture(0), 31: tiny_vlm.picture(1)}  # by the word that stands for each


def with_pictures(folder, words, word_mask):
    """A sequence's ids, mask and images, and its pixels for transformers."""
    processor = processor_of(folder)
    ids, mask, images = [40], [0], []
    for word, trained in zip([*words, 41], [*word_mask, 1], strict=True):
        if word in PICTURES:
            image = processor.image("it", encoded(PICTURES[word]))
            images.append(PlacedImage(image, (len(ids),)))
            ids += [tiny_vlm.IMAGE_TOKEN] * image.tokens.total + [42]
            mask += [0] * (image.tokens.total + 1)
        else:
            ids.append(word)
            mask.append(trained)
    pictures = [PICTURES[word] for word in words if word in PICTURES]
    pixels = (
        processor.of_transformers.image_processor(pictures, return_tensors="pt") if images else {}
    )
    return (ids, mask, tuple(images)), {
        name: x for name, x in pixels.items() if name != "num_crops"
    }


@pytest.mark.ranks
@pytest.mark.parametrize(
    "family, layout", list(zip(["gemma3", "qwen3_vl"] * 2, LAYOUTS, strict=True))
)
def test_the_gradient_is_that_of_the_samples_one_by_one(family, layout, vlms, tmp_path):
    folder = vlms(family)
    rng = random.Random(layout)
    trees = [random_tree(rng, size, 6, range(30, 35)) for size in (9, 5)]
    groups = [[with_pictures(folder, *each) for each in tree] for tree in trees]
    size, overrides = settings_for(folder, tmp_path, layout, 80)
    given = [[sequence for sequence, _ in group] for group in groups]
    results = ranks.run(size, train_on, [*overrides, "model.load_vision_tower=true"], given)
    work = results[0][1]
    assert work.shared_tokens > 0.25 * work.tokens

    model = oracle.load(folder)
    sequences = [sequence for group in groups for sequence in group]
    outputs = [
        oracle.log_probs_and_entropy(model, ids[:1], ids[1:], pixels, mask=mask[1:])
        for (ids, mask, _), pixels in sequences
    ]
    assert_gradients_of_one_by_one(results, model, outputs, [each[1] for each, _ in sequences])
