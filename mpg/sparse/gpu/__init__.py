"""The Triton engine: implicit matrix products on NVIDIA GPUs, with maps built on the device."""
