def test_the_log_says_why_each_call_was_drawn_or_skipped(python, project):
    spec = "copy = Spec(torch.clone, torch.clone, args={'x': Tensor(Size('n'))})"
    (project / "mine.py").write_text(f"import torch\nfrom opcheck import *\n{spec}")
    done = python("-m", "opcheck", "--log", "run.log", "run", "mine.py", "--max-examples", 8, "--check", "layout")
    log = (project / "run.log").read_text()
    assert done.returncode == 0 and "a random call: x: " in log and "layout: skipped: every input is contiguous" in log
