"""The weights of quantised checkpoints, from their tensors as they are stored.

Each function is plain PyTorch, and gives `(..., N, K)` as `F.linear` takes it. Called eagerly, it makes that
matrix. Traced by `to_epi`, it is the maths from which `fuse-prologues` derives a prologue.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = ["awq", "compressed_tensors", "gptq", "mxfp4"]

_WORD_BITS = 32
_MX_BLOCK_BYTES = 16


def _numbers(shape: Sequence[int]) -> tuple[int, ...]:
    """For a message. A size that is being traced would print as its symbol."""
    return tuple(int(size) for size in shape)


def _require(tensor: Tensor, name: str, dtype: torch.dtype | None, *shape: int) -> None:
    """With no `dtype`, any float type will do."""
    if not (tensor.dtype == dtype if dtype else tensor.is_floating_point()):
        raise TypeError(f"{name} needs {dtype or 'a float type'}, got {tensor.dtype}")
    if shape and tuple(tensor.shape) != shape:
        raise ValueError(f"{name} needs the shape {_numbers(shape)}, got {_numbers(tensor.shape)}")


def _fields_in_word(words: Tensor, name: str, bits: int) -> int:
    _require(words, name, torch.int32)
    if words.dim() != 2:
        raise ValueError(f"{name} needs two axes, got the shape {_numbers(words.shape)}")
    if bits not in (2, 4, 8):
        raise ValueError(f"bits needs 2, 4 or 8, whose fields do not cross words, got {bits}")
    return _WORD_BITS // bits


def _group_count(depth: int, group_size: int) -> int:
    if group_size != -1 and (group_size < 1 or depth % group_size):
        raise ValueError(
            f"group_size needs -1, for all of K, or a divisor of K = {int(depth)}, got {group_size}"
        )
    return 1 if group_size == -1 else depth // group_size


def _word_count(columns: int, count: int, name: str) -> int:
    if columns % count:
        raise ValueError(f"{name} has {count} columns to a word, so that must divide N = {int(columns)}")
    return columns // count


def _places(words: Tensor, bits: int) -> Tensor:
    return torch.arange(_WORD_BITS // bits, dtype=torch.int32, device=words.device)


def _unpacked(words: Tensor, axis: int, places: Tensor, bits: int) -> Tensor:
    """A matrix with the fields of each word, in the order of `places`, along that axis."""
    shifts = (places * bits)[:, None] if axis == 0 else places * bits
    return (words.unsqueeze(axis + 1) >> shifts & 2**bits - 1).flatten(axis, axis + 1)


def _scaled(codes: Tensor, zeros: Tensor | int, scales: Tensor, axis: int, group_size: int) -> Tensor:
    """`(codes - zeros) * scales`, rounded once, where K is that axis."""
    if group_size == -1:
        return ((codes - zeros) * scales.float()).to(scales.dtype)
    zeros = zeros.unsqueeze(axis + 1) if isinstance(zeros, Tensor) else zeros
    centred = codes.unflatten(axis, (scales.shape[axis], group_size)) - zeros
    return (centred * scales.unsqueeze(axis + 1).float()).flatten(axis, axis + 1).to(scales.dtype)


def gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
    *,
    group_size: int,
    bits: int = 4,
    version: int = 1,
) -> Tensor:
    """`version` is 2 where the checkpoint's format is "gptq_v2". Version 1 stores its zeros less one.

    Pass `g_idx` only if the checkpoint has `desc_act`. Each k then looks its group up, which takes a copy.
    """
    count = _fields_in_word(qweight, "qweight", bits)
    if version not in (1, 2):
        raise ValueError(f"version needs 1 or 2, got {version!r}")
    depth, columns = qweight.shape[0] * count, qweight.shape[1]
    groups = _group_count(depth, group_size) if g_idx is None else scales.shape[0]
    _require(scales, "scales", None, groups, columns)
    _require(qzeros, "qzeros", torch.int32, groups, _word_count(columns, count, "qzeros"))
    places = _places(qweight, bits)
    codes, zeros = _unpacked(qweight, 0, places, bits), _unpacked(qzeros, 1, places, bits)
    if version == 1:
        zeros = zeros + 1 & 2**bits - 1
    if g_idx is None:
        return _scaled(codes, zeros, scales, 0, group_size).T
    _require(g_idx, "g_idx", torch.int32, depth)
    return _scaled(codes, zeros[g_idx], scales[g_idx], 0, -1).T


def awq(qweight: Tensor, qzeros: Tensor, scales: Tensor, *, group_size: int) -> Tensor:
    """For the version "GEMM", in which a word has the even ones of its eight columns first."""
    count = _fields_in_word(qweight, "qweight", 4)
    groups = _group_count(qweight.shape[0], group_size)
    _require(scales, "scales", None, groups, qweight.shape[1] * count)
    _require(qzeros, "qzeros", torch.int32, groups, qweight.shape[1])
    columns = _places(qweight, 4)
    places = (columns & 1) << 2 | columns >> 1
    codes, zeros = (_unpacked(each, 1, places, 4) for each in (qweight, qzeros))
    return _scaled(codes, zeros, scales, 0, group_size).T


def compressed_tensors(
    weight_packed: Tensor,
    weight_scale: Tensor,
    weight_zero_point: Tensor | None = None,
    weight_g_idx: Tensor | None = None,
    *,
    group_size: int,
    bits: int = 4,
) -> Tensor:
    """For the format "pack-quantized". Scales by channel have `group_size=-1`.

    Pass `weight_g_idx` if the layer has one. Each k then looks its group up, which takes a copy. One that is
    filled with -1 has not been set, and leaves the groups in order.
    """
    count = _fields_in_word(weight_packed, "weight_packed", bits)
    columns, groups = weight_packed.shape[0], _group_count(weight_packed.shape[1] * count, group_size)
    _require(weight_scale, "weight_scale", None, columns, groups)
    places, zeros = _places(weight_packed, bits), 2 ** (bits - 1)
    if weight_zero_point is not None:
        words = _word_count(columns, count, "weight_zero_point")
        _require(weight_zero_point, "weight_zero_point", torch.int32, words, groups)
        zeros = _unpacked(weight_zero_point, 0, places, bits)
    codes = _unpacked(weight_packed, 1, places, bits)
    if weight_g_idx is None:
        return _scaled(codes, zeros, weight_scale, 1, group_size)
    _require(weight_g_idx, "weight_g_idx", torch.int32, codes.shape[1])
    numbers = torch.arange(groups, dtype=torch.int32, device=codes.device)
    in_order = numbers[:, None].expand(groups, codes.shape[1] if group_size == -1 else group_size).flatten()
    g_idx = torch.where(weight_g_idx < 0, in_order, weight_g_idx)
    zeros = zeros.T[g_idx].T if isinstance(zeros, Tensor) else zeros
    return _scaled(codes, zeros, weight_scale.T[g_idx].T, 1, -1)


def mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """In bf16, from gpt-oss's `blocks` of `(..., N, K/32, 16)` and `scales` of `(..., N, K/32)`."""
    _require(scales, "scales", torch.uint8)
    _require(blocks, "blocks", torch.uint8, *scales.shape, _MX_BLOCK_BYTES)
    codes = torch.stack([blocks.int(), blocks.int() >> 4], -1).flatten(-2)
    # An fp8 with the same sign, exponent and mantissa is 64 times smaller.
    numbers = ((codes & 7) << 2 | (codes & 8) << 4).byte().view(torch.float8_e4m3fn).float() * 64
    return (numbers * scales.view(torch.float8_e8m0fnu).float().unsqueeze(-1)).flatten(-2).bfloat16()
