"""The losses of the Flax ViT and GPT-2 in PyTorch, on the same parameters and in the same types.

Each takes the `torch` module, the parameters by their Flax paths, and a batch.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

Parameters: TypeAlias = Mapping[str, Any]


def _norm(torch: Any, p: Parameters, name: str, x: Any) -> Any:
    scale, bias = p[f"{name}/scale"], p[f"{name}/bias"]
    return torch.nn.functional.layer_norm(x.float(), scale.shape, scale, bias, 1e-6).to(x.dtype)


def _linear(torch: Any, p: Parameters, name: str, x: Any) -> Any:
    kernel = p[f"{name}/kernel"].reshape(x.shape[-1], -1).to(x.dtype)
    return torch.nn.functional.linear(x, kernel.T, p[f"{name}/bias"].flatten().to(x.dtype))


def _attention(torch: Any, qkv: Any, heads: int, is_causal: bool) -> Any:
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in qkv)
    y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
    return y.transpose(1, 2).flatten(2)


def _cross_entropy(torch: Any, logits: Any, labels: Any) -> Any:
    labels = labels.flatten().long() % logits.shape[-1]
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2).float(), labels)


def vit(torch: Any, p: Parameters, images: Any, labels: Any, *, heads: int, layers: int) -> Any:
    patches = images.unflatten(2, (-1, 16)).unflatten(1, (-1, 16)).transpose(2, 3)
    x = _linear(torch, p, "Conv_0", patches.flatten(3).flatten(1, 2))
    x = torch.cat([p["tokens"].to(x.dtype).expand(len(x), -1, -1), x], 1)
    x = x + p["positions"].to(x.dtype)
    for block in (f"Block_{k}" for k in range(layers)):
        mixer = f"{block}/MultiHeadDotProductAttention_0"
        h = _norm(torch, p, f"{block}/LayerNorm_0", x)
        qkv = [_linear(torch, p, f"{mixer}/{name}", h) for name in ("query", "key", "value")]
        x = x + _linear(torch, p, f"{mixer}/out", _attention(torch, qkv, heads, False))
        h = _linear(torch, p, f"{block}/Dense_0", _norm(torch, p, f"{block}/LayerNorm_1", x))
        x = x + _linear(torch, p, f"{block}/Dense_1", torch.nn.functional.gelu(h))
    logits = _linear(torch, p, "Dense_0", _norm(torch, p, "LayerNorm_0", x[:, 0]))
    return _cross_entropy(torch, logits, labels)


def gpt2(torch: Any, p: Parameters, tokens: Any, labels: Any, *, heads: int, layers: int) -> Any:
    words = p["words/embedding"].bfloat16()
    x = torch.nn.functional.embedding(tokens.long() % len(words), words)
    x = x + p["positions/embedding"][: tokens.shape[1]].bfloat16()
    for block in (f"blocks/{k}" for k in range(layers)):
        qkv = _linear(torch, p, f"{block}/qkv", _norm(torch, p, f"{block}/norm1", x)).chunk(3, -1)
        x = x + _linear(torch, p, f"{block}/out", _attention(torch, qkv, heads, True))
        h = _linear(torch, p, f"{block}/up", _norm(torch, p, f"{block}/norm2", x))
        x = x + _linear(torch, p, f"{block}/down", torch.nn.functional.gelu(h, approximate="tanh"))
    return _cross_entropy(torch, _norm(torch, p, "norm", x) @ words.T, labels)
