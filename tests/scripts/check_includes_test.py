"""The check of the folders' order, on small trees."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "scripts/check_includes.py"
HEADERS = [
    "src/util/text.h",
    "layers/labels.h",
    "layers/model/module_walk.h",
    "include/shardwise/layers/placement.h",
    "include/shardwise/training/adamw.h",
    "tests/support/errors.h",
]


def check(name, text):
    with tempfile.TemporaryDirectory() as root:
        for path, contents in (dict.fromkeys(HEADERS, "") | {name: text}).items():
            Path(root, path).parent.mkdir(parents=True, exist_ok=True)
            Path(root, path).write_text(contents)
        return subprocess.run([sys.executable, SCRIPT, root], capture_output=True, text=True)


class CheckIncludes(unittest.TestCase):
    def assert_refused(self, name, text, words):
        outcome = check(name, text)
        self.assertEqual(outcome.returncode, 1)
        self.assertIn(words, outcome.stderr)

    def test_own_earlier_and_outside_headers_pass(self):
        text = '#include <memory>\n#include "util/text.h"\n#include "layers/labels.h"\n'
        self.assertEqual(check("layers/a.cpp", text).returncode, 0)

    def test_a_later_folder_is_refused_however_the_path_is_written(self):
        for path in [
            "layers/model/module_walk.h",
            "model/module_walk.h",
            "../layers/model/module_walk.h",
        ]:
            self.assert_refused(
                "layers/a.cpp", f'\n#include "{path}"', "layers/a.cpp:2: layers may"
            )
        self.assert_refused("layers/a.cpp", '#include "tests/support/errors.h"', "may not include")

    def test_a_public_header_counts_as_the_folder_that_implements_it(self):
        placement = "#include <shardwise/layers/placement.h>"
        self.assertEqual(check("parallel/sharding/a.cpp", placement).returncode, 0)
        self.assert_refused("parallel/groups/a.cpp", placement, "parallel/sharding")
        adamw = '#include "shardwise/training/adamw.h"'
        self.assert_refused("include/shardwise/layers/linear.h", adamw, "training/optim")

    def test_a_new_folder_or_public_header_needs_a_place(self):
        for name in ["layers/new/a.cpp", "include/shardwise/new.h"]:
            self.assert_refused(name, "", "no place in the order")


if __name__ == "__main__":
    unittest.main()
