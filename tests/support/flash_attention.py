"""transformers' own FlashAttention path, with plain torch in place of the two CUDA kernels."""

import itertools

import torch


def attend(query, key, value, softmax_scale=None, causal=False):
    """Each is (batch, tokens, heads, channels)."""
    heads_first = [tensor.transpose(1, 2) for tensor in (query, key, value)]
    output = torch.nn.functional.scaled_dot_product_attention(
        *heads_first, is_causal=causal, scale=softmax_scale
    )
    return output.transpose(1, 2)


def attend_within_bounds(
    query,
    key,
    value,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale=None,
    causal=False,
):
    """Each is (tokens, heads, channels). Like the kernel, it trusts the bounds."""
    output = torch.zeros_like(query)
    for start, end in itertools.pairwise(cu_seqlens_q.tolist()):
        if start < len(query):
            pieces = [tensor[None, start:end] for tensor in (query, key, value)]
            output[start:end] = attend(*pieces, softmax_scale, causal)[0]
    return output


def use_flash_attention(model, monkeypatch):
    from transformers import modeling_flash_attention_utils as utilities  # which old versions lack

    # Newer versions have a third kernel, for generation.
    unused = [None] * hasattr(utilities, "_flash_with_kvcache_fn")
    kernels = (attend, attend_within_bounds, *unused, utilities._pad_input, utilities._unpad_input)  # noqa: SLF001
    monkeypatch.setattr(utilities, "_lazy_imports", lambda *_, **__: kernels)
    monkeypatch.setattr(utilities, "_loaded_implementation", None)
    for module in model.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation_internal = "flash_attention_2"  # noqa: SLF001
