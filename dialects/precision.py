"""Attributes that let a back end round a float op differently, where no `fastmath` flag says so.

Each is a permission. A compiler that ignores it still computes a right result.
"""

MAY_UNFUSE = "torchloom.may_unfuse"
"""On a `math.fma`: it may be a product and then a sum, where the target has no fused form."""
FLOAT32_TERMS = "torchloom.float32_terms"
"""On the `arith.addf` of a float64 sum of float32 terms: short runs may be summed in float32."""
ADDED_TO_ONE = "torchloom.added_to_one"
"""On a `math.exp` or `math.erf`: an error counts only beside 1, and not beside a tiny result."""
AT_MOST_ZERO = "torchloom.at_most_zero"
"""On a `math.exp`: its operand is not above 0, so the result for one that is does not matter."""
