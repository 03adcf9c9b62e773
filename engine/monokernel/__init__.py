"""LLM decoding in one persistent CUDA kernel."""
