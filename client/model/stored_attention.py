"""The attention of a `read-only` side stream, over patches whose keys and values are stored."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# (heads, patches, head width) for each image: as cached, or as one tensor in the same pass.
CachedPatches = Sequence[Tensor] | Tensor

# So much is widened from fp16 at a time, which then stays in the processor's cache.
_WIDENED_BYTES = 2**20


def attend(
    queries: Tensor, pairs: Sequence[Tensor], keys: CachedPatches, values: CachedPatches
) -> Tensor:
    """One softmax over the patches and `pairs`. Nothing is copied for each image or group.

    `queries` and the result are (images, groups, tokens, heads, head width). Each of `pairs` is
    (images, groups, tokens, 2, heads, head width), where one image or group may stand for all.
    """
    queries = queries * queries.shape[-1] ** -0.5
    groups_and_tokens = queries.shape[1:3]
    by_head = queries.permute(0, 3, 1, 2, 4).flatten(2, 3)
    own_keys, own_values = zip(*(each.unbind(3) for each in pairs), strict=True)
    scores = [_batched_product(by_head, keys, True).unflatten(2, groups_and_tokens)]
    scores += [torch.einsum("igthd,igshd->ihgts", queries, each) for each in own_keys]
    sizes = [each.shape[-1] for each in scores]
    on_patches, *on_own = torch.cat(scores, dim=-1).softmax(-1).split(sizes, dim=-1)
    mixed: Tensor = _batched_product(on_patches.flatten(2, 3), values, False)
    mixed = mixed.unflatten(2, groups_and_tokens).permute(0, 2, 3, 1, 4)
    for weights, each in zip(on_own, own_values, strict=True):
        mixed = mixed + torch.einsum("ihgts,igshd->igthd", weights, each)
    return mixed


def _batched_product(left: Tensor, stored: CachedPatches, transposed: bool) -> Tensor:
    """`left[i] @ stored[i]` for each image, or with `stored[i]` transposed."""
    if isinstance(stored, Tensor):
        return left @ (stored.mT if transposed else stored)
    if left.is_cuda:
        right = torch.stack(list(stored)).to(left.dtype)
        return left @ (right.mT if transposed else right)
    # Also under bf16: a processor turns fp16 into fp32 three times as fast.
    with torch.autocast("cpu", enabled=False):
        product: Tensor = _CachedProduct.apply(left.float(), stored, transposed)
    return product.to(left.dtype)


class _CachedProduct(torch.autograd.Function):
    """Autograd would keep a float32 copy of the whole batch's for the backward pass."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, stored: Sequence[Tensor], transposed: bool) -> Tensor:
        ctx.stored, ctx.transposed = stored, transposed
        size = min(len(stored), max(1, _WIDENED_BYTES // (4 * stored[0].numel())))
        wide = left.new_empty(size, *stored[0].shape)
        places, right, products = wide.unbind(), wide.mT if transposed else wide, []
        for start in range(0, len(stored), size):
            some = stored[start : start + size]
            for place, entry in zip(places, some, strict=False):
                place.copy_(entry)
            products.append(left[start : start + size] @ right[: len(some)])
        return torch.cat(products)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _batched_product(gradient, ctx.stored, not ctx.transposed), None, None
