"""Runs a file of Python that awaits at the top level, and then any `test_` coroutines that it defines."""

import ast
import asyncio
import sys
from pathlib import Path


async def main():
    source, names = Path(sys.argv[1]).read_text(encoding="utf-8"), {"__name__": "manual"}
    if pending := eval(compile(source, sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
        await pending
    for name, test in list(names.items()):
        if name.startswith("test_"):
            await test()
    print("finished")


del sys.path[0]  # The redis.py of this folder would hide the real one.
asyncio.run(main())
