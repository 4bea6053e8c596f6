"""LoRA adapters in training."""

import torch
from peft import LoraConfig, PeftModel
from peft.tuners.lora import Linear
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from parapo.config.settings import LoraSettings


def build_lora_config(settings: LoraSettings) -> LoraConfig:
    """Return the PEFT config of an adapter on every linear layer except the output head."""
    return LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules="all-linear", task_type="CAUSAL_LM")


class _FusedLoraLinear(Linear):
    """Adds the adapter's output with one `addmm_`.

    PEFT's layer upcasts its input, which autocast casts down again, and then scales and adds in two more passes.
    """

    def forward(self, states: Tensor) -> Tensor:
        if self.disable_adapters:
            return self.base_layer(states)
        (name,) = self.active_adapters
        rows = states.flatten(0, -2)
        output = self.base_layer(rows)
        output.addmm_(self.lora_A[name](rows), self.lora_B[name].weight.to(output.dtype).T, alpha=self.scaling[name])
        return output.unflatten(0, states.shape[:-1])


def fuse_lora_layers(model: nn.Module) -> None:
    """Switch the adapter layers of `model`, made from `build_lora_config`, to a faster forward pass.

    Do not use this under ZeRO-3, which gathers a weight only when the module that owns it is called.
    """
    for module in model.modules():
        if type(module) is Linear:
            module.__class__ = _FusedLoraLinear


@torch.no_grad()
def forward_without_adapter(model: PeftModel, **inputs: object) -> CausalLMOutputWithPast:
    """Return the base model's output for `inputs`, which serves as the reference without a second copy of it."""
    with model.disable_adapter():
        return model.get_base_model()(**inputs)
