"""extract.py OUTPUT HEADER...: writes each @code block of the headers as an entry for main.cpp."""

import re
import sys
from pathlib import Path

BLOCK = re.compile(r"/// @code\n(.*?) */// @endcode", re.DOTALL)

output, *headers = map(Path, sys.argv[1:])
entries = []
for header in headers:
    text = header.read_text()
    for block in BLOCK.finditer(text):
        line = text.count("\n", 0, block.start(1)) + 1
        code = re.sub(r"^ *///", "", block[1], flags=re.MULTILINE)
        entries.append(f'{{"{header}:{line}", EXAMPLE {{\n#line {line} "{header}"\n{code}}}}},\n')
if not entries:
    sys.exit("the headers have no examples")
output.write_text("".join(entries))
