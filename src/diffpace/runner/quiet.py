"""Import this before the libraries: it silences what they say, on import, about parts that will not be used."""

import logging
import os

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

for _logger, _words in (
    ("torchao", "Failed to load"),  # its kernels for other GPUs; diffusers imports it wherever it is installed
    ("bitsandbytes.backends.cpu.ops", "Failed to load"),
    ("torch.utils._pytree", "register_constant"),
    ("diffusers.quantizers.torchao.torchao_quantizer", "Unable to import"),  # classes for pickled checkpoints
):
    logging.getLogger(_logger).addFilter(lambda record, words=_words: words not in record.getMessage())  # type: ignore[misc]
