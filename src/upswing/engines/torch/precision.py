"""Which devices multiply bfloat16 numbers in hardware. Elsewhere torch imitates it, more slowly than float32."""

import torch

CPU_FEATURES = "avx512_bf16", "amx_bf16", "bf16"


def has_bf16(device: torch.device | str) -> bool:
    kind = torch.device(device).type
    if kind == "cpu":
        return any(map(torch.cpu.get_capabilities().get, CPU_FEATURES))
    return kind == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
