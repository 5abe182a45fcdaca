"""With this folder on PYTHONPATH, every Python process adds the kernels that it plans to a file of
its own in the folder that COLLECTED_KERNELS names. `compile_collected.py` reads them."""

import logging
import os
import pickle


class Collector(logging.Handler):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.seen = folder, set()

    def emit(self, record):
        _, kernel = record.args
        if kernel not in self.seen:
            self.seen.add(kernel)
            with open(os.path.join(self.folder, f"{os.getpid()}.pickle"), "ab") as file:
                file.write(pickle.dumps(kernel))


log = logging.getLogger("emberjit.kernels")
log.setLevel(logging.DEBUG)
log.propagate = False  # pytest would keep every record, and so every kernel
log.addHandler(Collector(os.environ["COLLECTED_KERNELS"]))
log.propagate = False
