"""``python -m simvi_mo``, which is also what torchrun starts."""

from simvi_mo.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
