"""The commands of docs/walk.md run as they stand, and show what the page says."""

import os
import re
import subprocess
import sys
from pathlib import Path

import flopsight

ROOT = Path(__file__).parents[2]


def test_the_walk_finds_both_faults_and_sees_them_fixed(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    commands = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/walk.md").read_text(), re.DOTALL)
    script = "".join(commands).replace("train.py", "train.py --steps 12")
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=os.environ | path, check=True)
    before, after = (flopsight.report(tmp_path / "runs" / name) for name in ("before", "after"))
    assert {each.role for each in before.components} == {"trained", "frozen"}
    assert {"padding", "data-wait"} <= {fix.code for fix in before.fixes}
    assert not {"padding", "data-wait"} & {fix.code for fix in after.fixes}
    assert {page.name for page in tmp_path.glob("*.html")} == {"before.html", "change.html"}
