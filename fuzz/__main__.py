"""Runs one fuzz target under Atheris: `python -m fuzz TARGET [SECONDS]`.

The corpus and any finding are written to build/fuzz/TARGET. Add each finding to its parser's tests.
"""

import argparse
import logging
import sys
import warnings
from pathlib import Path

import atheris

OUTPUT_DIRECTORY = Path("build/fuzz")
HANG_TIMEOUT_S = 10
MAX_INPUT_BYTES = 8192
INSTRUMENTED_PACKAGES = ["gazeserve", "python_multipart"]


def main() -> None:
    """Fuzz until the first finding, or for the given duration."""
    with atheris.instrument_imports(include=INSTRUMENTED_PACKAGES):
        from fuzz.targets import TARGETS
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("seconds", type=int, nargs="?", default=600)
    arguments = parser.parse_args()
    target = TARGETS[arguments.target]
    logging.disable()
    warnings.simplefilter("ignore")

    target_directory = OUTPUT_DIRECTORY / arguments.target
    corpus_directory = target_directory / "corpus"
    corpus_directory.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(target.seeds):
        (corpus_directory / f"seed-{index}").write_bytes(seed)
    dictionary_path = target_directory / "tokens.dict"
    escaped_tokens = ("".join(f"\\x{byte:02x}" for byte in token) for token in target.tokens)
    dictionary_path.write_text("".join(f'"{token}"\n' for token in escaped_tokens))

    options = {
        "artifact_prefix": f"{target_directory}/",
        "dict": dictionary_path,
        "max_len": MAX_INPUT_BYTES,
        "max_total_time": arguments.seconds,
        "print_final_stats": 1,
        "timeout": HANG_TIMEOUT_S,
    }
    flags = [f"-{name}={value}" for name, value in options.items()]
    atheris.Setup([sys.argv[0], str(corpus_directory), *flags], target.run_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
