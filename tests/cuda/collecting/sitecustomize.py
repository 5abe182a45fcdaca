"""With this folder on PYTHONPATH, every Python process adds the kernels that it plans to a file of
its own in the folder that COLLECTED_KERNELS names. `compile_collected.py` reads them."""

import logging
import os
import pickle

FOLDER, seen = os.environ["COLLECTED_KERNELS"], set()


def collect(record):
    """No handler gets the record, and no kernel is kept, since some tests count live objects."""
    data = pickle.dumps(record.args[1])
    if (key := hash(data)) not in seen:
        seen.add(key)
        with open(os.path.join(FOLDER, f"{os.getpid()}.pickle"), "ab") as file:
            file.write(data)
    return False


log = logging.getLogger("emberjit.kernels")
log.setLevel(logging.DEBUG)
log.addFilter(collect)
