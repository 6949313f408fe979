"""The entry point that vLLM calls in every process, whichever model it serves."""

from moeq.integrations.vllm.versions import log, untested_message


def register() -> None:
    """Make the quantization method `moeq` known to vLLM."""
    try:
        from vllm.model_executor.layers.quantization import register_quantization_config

        from moeq.integrations.vllm.config import MoeqConfig
    except ImportError as error:  # other models must still be served
        log.warning("moeq's plug-in is off (%s). %s", error, untested_message())
    else:
        register_quantization_config(MoeqConfig.get_name())(MoeqConfig)
