"""`t2r collect --loop`, under the name that it had in the TF1 library."""

import sys

from tensor2robot.bin import t2r

if __name__ == "__main__":
    sys.exit(t2r.run(["collect", "--loop", *sys.argv[1:]]))
