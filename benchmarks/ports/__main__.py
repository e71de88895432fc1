"""Print each port's error against its reference, and how far each fault moves the output."""

import argparse

from benchmarks.ports import DEVELOPMENT, HELD_OUT, build


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ports", description=__doc__)
    parser.add_argument("names", nargs="*", default=DEVELOPMENT + HELD_OUT)
    parser.add_argument("--size", choices=["tiny", "real"], default="tiny")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--scrambled", action="store_true")
    parser.add_argument("--faults", action="store_true")
    options = parser.parse_args()
    for name in options.names:
        case = build(name, options.size, options.dtype, scrambled=options.scrambled)
        print(f"{case.error():8.1e}  {name} in {case.framework}", flush=True)
        for fault in case.faults if options.faults else []:
            print(f"{case.with_fault(fault).error():8.1e}    {fault.name} at {fault.path or 'the root'}", flush=True)


if __name__ == "__main__":
    main()
