"""`skillforge train_grpo ...` runs that script, and `skillforge run ...` a recipe: installed, or in the checkout."""

import runpy
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent
SCRIPTS = PACKAGE / "scripts" if (PACKAGE / "scripts").is_dir() else PACKAGE.parent


def main() -> None:
    scripts = {path.stem: path for path in sorted(SCRIPTS.glob("*.py"))}
    name = sys.argv[1].removesuffix(".py") if len(sys.argv) > 1 else "--help"
    if name not in scripts:
        others = ",".join(script for script in scripts if script != "run")
        print("usage: skillforge run [RECIPE] [flags]")
        print(f"       skillforge {{{others}}} [flags]")
        sys.exit(0 if name in ("-h", "--help") else 2)
    sys.path.insert(0, str(SCRIPTS))  # the scripts import one another by name
    del sys.argv[0]
    runpy.run_path(str(scripts[name]), run_name="__main__")


if __name__ == "__main__":
    main()
