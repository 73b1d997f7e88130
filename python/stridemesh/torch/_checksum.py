"""Tells whether two ranks hold the same tensor, without moving it or leaving its device."""

import functools
import hashlib

import torch

_CHUNK = 1 << 18
_WORDS = {1: torch.uint8, 2: torch.int16}


def checksum(tensor: torch.Tensor) -> str:
    """Of the elements' bits, in row-major order. It is the same on every device."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    if flat.numel() == 0:
        return ""
    # A tensor with one element may have any stride.
    words = flat.as_strided(flat.shape, (1,)).view(_WORDS.get(flat.itemsize, torch.int32))
    weights = _weights(words.device)
    sums = torch.stack([(part * weights[: len(part)]).sum() for part in torch.split(words, _CHUNK)])
    return hashlib.sha256(sums.cpu().numpy().tobytes()).hexdigest()


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    """Odd, so that no change to one word is lost when the sum wraps."""
    noise = bytearray(hashlib.shake_128(b"stridemesh").digest(8 * _CHUNK))
    return (torch.frombuffer(noise, dtype=torch.int64) | 1).to(device)
