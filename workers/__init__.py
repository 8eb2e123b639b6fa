"""What a worker process needs to train. Internal: the public names are in `orchestrator`."""

import logging
import os

# On some processors, importing bitsandbytes (as PEFT does) fetches code from the Hub, for a kernel that is
# switched off here. Told to look in an empty place, it warns and goes without.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
