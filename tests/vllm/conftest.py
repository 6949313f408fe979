import tests.support.vllm_cpu  # noqa: F401  (vLLM chooses its platform as it is first imported)
