"""Rules about values: NaN and Inf, the range of a dtype, trends, and wrong kernels."""
