"""extract_examples.py OUTPUT PAGE...: writes the pages' C++ blocks as one source file."""

import re
import sys
from pathlib import Path


def blocks(page):
    text = page.read_text(encoding="utf-8")
    for block in re.finditer(r"^```cpp\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        yield text.count("\n", 0, block.start(1)) + 1, block.group(1)


parts = ['#include "manual/names.h"']
for page in map(Path, sys.argv[2:]):
    for line, code in blocks(page):
        private = re.findall(r'^#include ".*', code, flags=re.MULTILINE)
        parts += private
        is_whole = private or "int main(" in code
        opening = "namespace example_{} {{" if is_whole else "void example_{}() {{"
        code = re.sub(
            r'^#include (<shardwise/|<torch/|<iostream|").*', "", code, flags=re.MULTILINE
        )
        parts.append(f'{opening.format(len(parts))}\n#line {line} "{page}"\n{code}}}')
if len(parts) == 1:
    sys.exit("The pages have no C++ examples.")
Path(sys.argv[1]).write_text("\n".join(parts) + "\n", encoding="utf-8")
