"""Imported once by the fork server, so that each CPU rank starts in well under a second."""

import gc
import os
from importlib import import_module

from hybrid3d.parallel_state.environment import Place, prepare_environment
from hybrid3d.startup.libraries import prepare_libraries

os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
os.environ["TRITON_INTERPRET"] = "1"  # On a machine with a GPU, conftest.py does not set it.
prepare_environment(Place(0, 1, 0, 1))
prepare_libraries(on_gpu=False)
for name in (
    "hybrid3d.training.engine",
    "hybrid3d.rollout.vllm.engine",
    "hybrid3d.fit",
    "hybrid3d.startup.engines",
    "hybrid3d.cpu.vllm_worker",
    "hybrid3d.cpu.vllm_attention",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.models.qwen3",
    "vllm.model_executor.models.qwen3_moe",
    "vllm.model_executor.models.deepseek_v2",
    "vllm.v1.engine.core",
    "vllm.renderers.hf",
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors",
    "transformers.models.auto.tokenization_auto",
):
    import_module(name)
gc.freeze()  # A rank's collections would copy every page that it shares with this process.
