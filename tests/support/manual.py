import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def definitions(name):
    """A page's imports, constants and functions, without the examples that call them."""
    page = ast.parse("\n".join(code_blocks(ROOT / "docs" / name)))
    skipped = ast.AsyncWith | ast.Assert | ast.Expr
    page.body = [node for node in page.body if not isinstance(node, skipped) and "server" not in bound(node)]
    names = {"__name__": name}
    exec(compile(page, name, "exec"), names)
    return names


def bound(node):
    return ast.unparse(node) if isinstance(node, ast.Assign) else ""
