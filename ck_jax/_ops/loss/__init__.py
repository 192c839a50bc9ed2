"""The softmax cross-entropy of a product, whose logits exist for a chunk of tokens at most.

api.py           checks the arguments, and makes the loss of each row's statistics
statistics.py    those statistics, with their derivative
passes.py        the loops over the chunks, forward and backward
chunks.py        cuts the tokens into chunks
products.py      one chunk's kernels
exponentials.py  a chunk's step in bfloat16, which takes no pass between its products
float16.py       that step's gradients in float16, which take one
smoothing.py     adds the gradients of label smoothing to that step's
pointwise.py     an epilogue that was traced on all logits, as a function of any chunk of them
"""
