"""Models, tokenizers and backends that tests build for themselves."""
