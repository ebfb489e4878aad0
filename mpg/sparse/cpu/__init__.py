"""The numba engine: SIMD kernels that index rows through pair lists, with no build step."""
