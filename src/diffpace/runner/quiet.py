"""Import this before the libraries: it stops what they say and fetch, on import, for parts that will not be used."""

import logging
import os
import sys

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
# Unasked, transformers and bitsandbytes fetch compiled code from the Hub and run it.
if os.environ.setdefault("USE_HUB_KERNELS", "NO") == "NO":
    sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]

for _logger, _words in (
    ("torchao", "Failed to load"),  # its kernels for other GPUs; diffusers imports it wherever it is installed
    ("bitsandbytes.backends.cpu.ops", "Failed to load"),
    ("torch.utils._pytree", "register_constant"),
    ("diffusers.quantizers.torchao.torchao_quantizer", "Unable to import"),  # classes for pickled checkpoints
):
    logging.getLogger(_logger).addFilter(lambda record, words=_words: words not in record.getMessage())  # type: ignore[misc]
