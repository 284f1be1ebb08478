import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import longtail


@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.full), 90])
def test_every_launched_kernel_compiles(capability):
    pytest.importorskip("triton")
    sources = (Path(longtail.__file__).parent / "kernels" / "cuda").glob("*.py")
    text = "".join(path.read_text() for path in sources)
    launched = set(
        re.findall(r"\b(?:checks|lookup|grouping|programs|strips|update)\.([a-z_]+)[\[,]", text)
    )
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_for_gpu.py")
    result = subprocess.run(
        [sys.executable, script, str(capability)], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-4000:]
    sizes = json.loads(result.stdout)
    assert set(sizes) == launched
    assert min(sizes.values()) > 1000
