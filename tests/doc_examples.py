"""Extracts code blocks and shell commands from the README and the docs."""

import re

from helpers import ROOT

DOC_PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page, language, server=None):
    text = page.read_text().replace("\\\n", "")
    if server:
        text = text.replace("localhost:8000", server.url.removeprefix("http://"))
        text = text.replace("localhost:8001", server.grpc_address)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def extract_commands(page, program, server=None):
    lines = "\n".join(extract_code_blocks(page, "sh", server)).splitlines()
    return [line for line in lines if line.startswith(f"{program} ")]
