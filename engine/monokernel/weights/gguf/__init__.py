"""GGUF files. The gguf package is imported only once a model turns out to be one."""
