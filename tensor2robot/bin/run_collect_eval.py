"""`t2r collect --loop`, under the name that it had in the TF1 library."""

from tensor2robot.bin import t2r

if __name__ == "__main__":
    t2r.main("collect", "--loop")
