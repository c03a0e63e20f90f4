"""python -m pipeline [VERB] [HYDRA OVERRIDES]"""

import gc
import sys

from pipeline.cli.main import main

if __name__ == "__main__":
    status = main(sys.argv[1:])
    gc.freeze()  # a last collection among MLflow's objects would take a second
    sys.exit(status)
