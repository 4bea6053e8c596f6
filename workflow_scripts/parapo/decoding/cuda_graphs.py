"""A single-token decoding step as a CUDA graph. Python takes longer to launch its kernels than a GPU to run them."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from parapo.modeling.attention import LLAMA_MODEL_TYPES

_LENGTH_MULTIPLE = 64
"""A graph's shapes are fixed, so the cache length is rounded up to this. Exceeding it captures a new graph."""


def can_use_cuda_graphs(model: PreTrainedModel) -> bool:
    """Return whether a step of `model` is known to run on the current GPU alone, with no tensor read by Python."""
    config = model.config
    return (
        config.model_type in LLAMA_MODEL_TYPES
        and config.rope_parameters["rope_type"] in ("default", "linear", "llama3", "yarn")
        and not (hasattr(model, "peft_config") or hasattr(config, "quantization_config"))
        and model.device.type == "cuda"
        and {weight.device for weight in model.parameters()} == {torch.device("cuda", torch.cuda.current_device())}
    )


def capture_graph(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Capture `function` as a CUDA graph. The returned function replays it, overwriting the same output tensor."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = function()

    def replay_graph() -> Tensor:
        """Replay the captured graph, and return its output tensor, which the next replay overwrites."""
        graph.replay()
        return output

    return replay_graph


class GraphedStep:
    """A replacement for `run_step(inputs, cache)` that replays a graph, for one cache of `PreallocatedLayer`s."""

    def __init__(self, run_step: Callable[[dict[str, Tensor], Cache], Tensor], dtype: torch.dtype) -> None:
        """Store the decoding step `run_step` and its `dtype`. No graph is captured yet."""
        self._run_step = run_step
        self._dtype = dtype
        self._static_inputs: dict[str, Tensor] = {}
        self._replay_graph: Callable[[], Tensor] | None = None

    def __call__(self, inputs: dict[str, Tensor], cache: Cache) -> Tensor:
        """Return the next-token logits [batch, vocab], which the next call overwrites.

        `inputs` has `input_ids` and `position_ids` [batch, 1], and `attention_mask` [batch, length].
        """
        mask = inputs["attention_mask"]
        batch_size, length = mask.shape
        padded_length = min(length + -length % _LENGTH_MULTIPLE, cache.layers[0].capacity)
        mask_shape = (batch_size, 1, 1, padded_length)
        if not self._replay_graph or self._static_inputs["attention_mask"].shape != mask_shape:
            static_inputs = {name: inputs[name].clone() for name in ("input_ids", "position_ids")}
            static_inputs["attention_mask"] = mask.new_full(mask_shape, -torch.inf, dtype=self._dtype)
            self._static_inputs = static_inputs
            self._write_position = mask.new_full((1,), length - 1)
            for layer in cache.layers:
                layer.freeze_shape(self._write_position, padded_length)
            # Release the old graph first. Releasing it later would free the cuBLAS workspace that the new one uses.
            self._replay_graph = None
            run_step = self._run_step
            self._replay_graph = capture_graph(lambda: run_step(static_inputs, cache))
        for name in ("input_ids", "position_ids"):
            self._static_inputs[name].copy_(inputs[name])
        self._static_inputs["attention_mask"][:, 0, 0, :length].masked_fill_(mask.bool(), 0)
        self._write_position.fill_(length - 1)
        return self._replay_graph()
