"""Tensors that are derived from a weight, and so are worth keeping while it does not learn."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


def kept_while_frozen(derive: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Keeps `derive(weight, *options)` until the weight changes, unless it needs a gradient.

    It is for the CPU alone: a CUDA graph would go on reading the result that it was captured with.
    """
    kept = WeakIdKeyDictionary()

    @functools.wraps(derive)
    def look_up(weight: Tensor, *options: Hashable) -> Any:
        if weight.requires_grad or weight.is_inference() or not weight.is_cpu:
            return derive(weight, *options)
        key = (weight._version, options)  # every change in place raises the version
        entry = kept.get(weight)
        if entry is None or entry[0] != key:
            with torch.inference_mode(False):  # so that the result has a version too
                entry = kept[weight] = key, derive(weight, *options)
        return entry[1]

    return look_up
