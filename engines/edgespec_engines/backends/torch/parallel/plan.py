"""How a model is split: by the plan that transformers has for its family, where that is exact.

A *plan* names a *style* for each kind of layer, which says how its weights are cut and which
collectives go with it. transformers cuts a matrix anywhere, also through an attention head.
"""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor, nn
from transformers.distributed.configuration_utils import DistributedConfig
from transformers.distributed.parallel_utils import ALL_PARALLEL_STYLES

from edgespec_engines.backends.torch.experts import is_experts
from edgespec_engines.backends.torch.parallel.group import device_type
from edgespec_engines.models.config.architecture import Config
from edgespec_protocols.errors import ModelError

_QUERIES = ("q_proj", "q_b_proj")
_KEYS_AND_VALUES = ("k_proj", "v_proj")
_MAX_SUGGESTED_RANKS = 16
_WITHOUT = "Leave --tensor-parallel out, and its layers are spread over the cards."


class Plan:
    """What transformers would split of a model, and which numbers of ranks that allows."""

    def __init__(self, name: str, config: Any) -> None:
        models: Any = transformers.AutoModelForCausalLM
        with torch.device("meta"):
            self._model = models.from_config(config)
        self._name = name
        self._experts = list(filter(is_experts, self._model.modules()))
        self._head_size = config.to_dict().get("head_dim")  # which some layers may differ from

    def check(self, num_ranks: int) -> None:
        """Raise `ModelError` unless the model can be split so many ways."""
        if not self._model.config.base_model_tp_plan and not self._splits_experts:
            raise ModelError(f"transformers has no plan to split {self._name}. {_WITHOUT}")
        if obstacle := self._find_obstacle(num_ranks):
            counts = range(2, _MAX_SUGGESTED_RANKS + 1)
            fitting = " or ".join(str(one) for one in counts if not self._find_obstacle(one))
            raise ModelError(
                f"{self._name} has {obstacle}, which {num_ranks} ranks cannot share evenly. "
                + (f"Use --tensor-parallel {fitting}." if fitting else _WITHOUT)
            )

    def configure(self, num_ranks: int, *, has_head: bool) -> DistributedConfig:
        """Raises `ModelError`."""
        self.check(num_ranks)
        # It would warn of each rule without a layer, as for the dense MLPs of a model of experts.
        logging.getLogger("transformers.distributed.mixin").setLevel(logging.ERROR)
        changes = {
            rule: "unit_colwise"  # each KV head goes to all the ranks whose queries read it
            for rule, num_heads, _ in self._split_heads(_KEYS_AND_VALUES)
            if num_heads % num_ranks
        }
        if has_head:  # it runs on the leader alone, and borrows both ends of the target
            ends = self._model.get_input_embeddings(), self._model.get_output_embeddings()
            modules = self._model.named_modules()
            changes |= {name: "replicate" for name, module in modules if module in ends}
        return DistributedConfig(
            tp_size=num_ranks,
            tp_plan=changes or None,
            ep_size=num_ranks if self._splits_experts else 1,
            # The other exchanges depend on the tokens, so no graph could replay them.
            ep_implementation="all_reduce",
        )

    @property
    def _splits_experts(self) -> bool:
        return bool(self._experts and self._model.ep_plan)

    def _find_obstacle(self, num_ranks: int) -> str | None:
        for _, num_heads, _ in self._split_heads(_QUERIES):
            if num_heads % num_ranks:
                return f"{num_heads} attention heads"
        kv_layers = list(self._split_heads(_KEYS_AND_VALUES))
        # In copying heads, transformers takes each to be of the config's size.
        can_copy = all(size == (self._head_size or size) for *_, size in kv_layers)
        for _, num_heads, _ in kv_layers:
            if num_heads % num_ranks and (num_ranks % num_heads or not can_copy):
                return f"{num_heads} KV head{'s' * (num_heads > 1)}"
        for experts in self._experts if self._splits_experts else ():
            if len(experts.down_proj) % num_ranks:
                return f"{len(experts.down_proj)} experts in a layer"
        return None

    def _split_heads(self, projections: tuple[str, ...]) -> Iterator[tuple[str, int, int]]:
        """Yield the rule, the number of heads and their size, for each such layer that is cut."""
        config = self._model.config
        for name, module in self._model.named_modules():
            parent, _, own = name.rpartition(".")
            if own in projections and self._model.tp_plan.get(_rule_of(name)) == "colwise":
                size = getattr(self._model.get_submodule(parent), "head_dim", None)
                is_query = own in _QUERIES  # which may have a gate beside each head
                num_heads = (
                    config.num_attention_heads
                    if is_query or not size
                    else module.out_features // size
                )
                yield _rule_of(name), num_heads, module.out_features // num_heads


def check_plan(name: str, config: Config, num_ranks: int) -> None:
    """As `Plan.check`, from the config alone, so that it can come before a download."""
    plan = None
    with suppress(Exception):  # loading explains a config that transformers does not take
        plan = Plan(name, transformers.AutoConfig.for_model(**config))
    if plan:
        plan.check(num_ranks)


def on_own_device() -> AbstractContextManager[object]:
    """transformers would use the kind of device that torch is built for, even with none here."""
    if device_type() == "cuda":
        return nullcontext()
    return patch("torch._C._get_accelerator", return_value=torch.device("cpu"))


def is_split(module: nn.Module) -> bool:
    return any(hasattr(one, "device_mesh") for one in module.parameters(recurse=False))


def keep_own_share(module: nn.Module) -> None:
    """Make a layer's parameters plain tensors, with just this rank's share."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        if to_local := getattr(parameter, "to_local", None):
            setattr(module, name, nn.Parameter(to_local().detach(), requires_grad=False))


def replace_product(
    model: Any, name: str, make: Callable[[Tensor], Callable[[Tensor], Tensor]]
) -> None:
    """Give a split linear layer the product that `make` makes of this rank's weights."""
    linear = model.get_submodule(name)
    mesh = linear.weight.device_mesh
    keep_own_share(linear)
    product, linear.weight = make(linear.weight), None
    # A style that sums over the ranks hides the bias from this, and adds it to the sum.
    linear.forward = lambda rows: (
        product(rows) if linear.bias is None else product(rows) + linear.bias
    )
    style = ALL_PARALLEL_STYLES[(model.tp_plan | model.ep_plan)[_rule_of(name)]]
    style.install_forward(linear, mesh, config=model.config)


def _rule_of(name: str) -> str:
    """A plan has one rule for the same module in all layers."""
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)
