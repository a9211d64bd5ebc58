"""Runs a command on the stand-in GPU, as in `on_stand_in.py --model l4 python -m jaxrnn`."""

import argparse
import os

import stand_in


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=stand_in.MODELS, default="h100")
    parser.add_argument("--gpus", type=int, choices=range(1, 9), default=1)
    parser.add_argument("--favours", choices=["cuda", "cudnn", "reference"], help="in every trial")
    parser.add_argument("--real-compilers", action="store_true", help="and run no kernel")
    parser.add_argument("command", nargs=argparse.PARSER)
    options = vars(parser.parse_args())
    command = options.pop("command")
    os.execvpe(command[0], command, stand_in.environment(**options))


if __name__ == "__main__":
    main()
