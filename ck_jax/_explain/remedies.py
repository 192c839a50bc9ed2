"""What a user can do about each kind of work that stays with XLA."""

import re

UNDER_XLA = "the backend is 'xla' here"
PLAIN_PRODUCT = "plain JAX, which calls no op of ck_jax"
PLAIN_CONVOLUTION = "a convolution in plain JAX"
ATTENTION = "attention in plain JAX"
TANGENT = "forward-mode derivatives have no kernels"
BESIDE_THE_KERNEL = "the op computes this product outside its kernels"

# The first pattern that is found in a reason gives its remedy.
_REMEDIES = {
    r"\. \S": None,  # its second sentence is the remedy, as for a missing compiler
    UNDER_XLA: "Leave out ck.backend('xla'), or unset CK_JAX_BACKEND.",
    PLAIN_PRODUCT: "Use ck.gemm, ck.einsum or ck.dot_general, and fuse the work that follows.",
    PLAIN_CONVOLUTION: "Use ck.conv or ck.fuse, which fuse the work that follows.",
    ATTENTION: "Use ck.attention, which never stores the scores, or ck.fuse.",
    "memory: (an op of|fuse leaves a function)": "Give it the Quantized itself.",
    "cuts through its blocks|a scale of its own": "Quantize it in the shape that is multiplied.",
    "scales are differentiated": "Differentiate by the other parameters only.",
    "a loop carries it|it is a result": "Pass on the Quantized, and dequantize it at each use.",
    "gives it a sharding or a layout": "Pass that jit the Quantized, and dequantize inside.",
    "memory: .*(reads it|fills with|changes the types|only for a matrix)": (
        "Leave that array unquantized, or let only products and gathers read it."
    ),
    "passes through a custom_vjp": "Give that function a custom_jvp instead.",
    "scores are stored whole": "Keep to elementwise steps in `score`.",
    "a head is .* wide|heads this wide": "Use narrower heads.",
    "tile by tile": "None is needed: it too never stores the scores.",
    TANGENT: "Use jax.grad or jax.vjp where either would do.",
    "fuse leaves what has XLA": "Move the product out of that region, if it needs neither.",
    "fuse (leaves|does not enter)": "Apply ck.fuse to the innermost function around it, too.",
    "weakly typed": "Give an operand a dtype, as in x.astype(jnp.float32).",
    "an operand is empty": "None is needed: there is nothing to multiply.",
    "no kernel computes it by": "Use jax.lax.Precision, if the algorithm need not be fixed.",
    "reductions do only in a norm": "Reduce the op's result, or fuse the step into a norm.",
    "quantization blocks": "Quantize along the last axis, in blocks that are a power of two.",
    "over the normalized axes": "Reduce floats over just those axes, or reduce the op's result.",
    "only a GEMM reads int4": "Store that array as int8, or pass it to ck.gemm as an operand.",
    "does not fit the op's": "Compute that value outside the op, and close over it.",
    "waits for a sum or a slice": "Do the elementwise work first, and the sum or the slice last.",
    "a reshape has cut": "Apply that operand to the op's result, or repeat it to the full shape.",
    "not by whole heads": "Give Q, K and V a weight each, or pack them within each head.",
    "other rows|other columns": "Return the parts, and combine them outside the op.",
    "it is a copy": "Keep the axes in an order that needs no copy, if the next op can read that.",
    "does not fuse": "Apply that step outside the op, and do the elementwise work before it.",
    "no more than .* fuse": "Divide the function among several ops.",
    "alone it is left to XLA": "Call it inside a prologue or an epilogue.",
    "except along the last axis": "Quantize along the last axis, or in a norm's epilogue.",
    "exchanging only its edges|dilated: no kernel computes it (in|with)": "None: XLA runs it.",
    "image is transposed": "Keep the channels last throughout the model.",
    "XLA's own tuned code": "None is needed. ck.backend('kernel') takes the kernel all the same.",
    "is copied before the GEMM": "Store it with batch axes first and contracted ones next or last.",
    "transposed after the GEMM": "Order the result's axes as batch, one operand's, the other's.",
    "(only it has|diagonal) before the GEMM": "Do that step once, if the operand stays the same.",
    "few products": "None is needed: XLA fuses it with its neighbours.",
    "no kernel computes": "Give it operands and a result of types that ck.gemm takes.",
    "over Auto axes": "Make the mesh's axes Explicit, or call the op inside jax.shard_map.",
    "unreduced mesh axes": "Reshard the operands and the result to plain partition specs.",
    "scales along K": "Quantize in blocks of a multiple of 32 values.",
    "neither read nor store int4": "Use int8 in the epilogue.",
    "only whole results|must run over the rows": "Slice or sum the GEMM's result.",
    "last axis in pairs": "Pad the last axis to an even length, or store int8.",
    "reductions follow one another": "Divide the function among several ops.",
    "more tiles than one launch": "Divide the batch among several calls.",
    "no kernel does arithmetic in": "Cast the array to a float type of 16 bits or more.",
    "function is so long": "Shorten the function, or compile it under ck.backend('kernel').",
    "XLA reads in place": "Use 16-bit matrices whose rows are multiples of 16 bytes long.",
    "a neighbouring shape": "None is needed. `python -m ck_jax tune` times this very shape.",
    "tuning timed": "None is needed: XLA was measured to be faster.",
    "^(gemm|conv): .*(faster|as fast|gains more|repay|cuBLAS|cuDNN)": (
        "None is needed. `python -m ck_jax tune` times both, and `auto` then takes the faster."
    ),
    "faster|as fast|repay|too small|XLA already|XLA divides": (
        "None is needed. ck.backend('kernel') takes the kernel all the same."
    ),
}


def remedy(reason: str) -> str | None:
    """Returns the remedy for `reason`, or None if there is none or the reason states it."""
    return next((text for pattern, text in _REMEDIES.items() if re.search(pattern, reason)), None)
