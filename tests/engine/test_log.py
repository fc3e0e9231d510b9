def test_the_log_says_why_each_call_was_drawn_or_skipped(cli, project):
    spec = "copy = Spec(torch.clone, torch.clone, args={'x': Tensor(Size('n'))})"
    (project / "mine.py").write_text(f"import torch\nfrom opcheck import *\n{spec}")
    status, _ = cli("--log", "run.log", "run", "mine.py", "--max-examples", 8, "--check", "layout")
    log = (project / "run.log").read_text()
    assert status == 0 and "a random call: x: " in log and "layout: skipped: every input is contiguous" in log
