"""Tells vLLM's scheduler which tokens of a request are which image."""

from typing import Any

from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from hybrid3d.vision.image import Images


class ImageScheduler:
    """A mixin for vLLM's scheduler, for requests that have images."""

    images_of_next_request: Images = ()
    whole_runs = False  # No pass may end within a run of image tokens, as they see each other.

    def add_request(self, request: Any) -> None:
        """Make the images part of the hashes by which the prefix cache finds a request's blocks."""
        for each in self.images_of_next_request:
            for start in each.starts:
                place = PlaceholderRange(start, each.image.tokens.run_length)
                feature = MultiModalFeatureSpec(None, "image", each.image.digest, place)
                request.mm_features.append(feature)
        self.images_of_next_request = ()
        if request.mm_features:
            request.block_hashes.clear()
            request.update_block_hashes()
        super().add_request(request)  # type: ignore[misc]

    def _try_schedule_encoder_inputs(
        self, request: Any, computed: int, count: int, budget: int, **_: Any
    ) -> tuple[list[int], int, int, list[int], list[int]]:
        """Schedule no encoder, and shorten a chunk of a prompt that may not end where it would."""
        end = computed + count
        for place in (feature.mm_position for feature in request.mm_features):
            if self.whole_runs and place.offset < end < place.offset + place.length:
                count = max(0, place.offset - computed)
        places = (feature.mm_position for feature in request.mm_features)
        if count == 1 and any(0 <= computed - each.offset < each.length for each in places):
            count = 0  # vLLM could run it in a CUDA graph, which reads only ids.
        return [], count, budget, [], []
