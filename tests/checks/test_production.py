"""The faults that need a model's sizes, large offsets, threads, repeats or shared memory, as far as a CPU has them."""

import importlib
import json
import os
from pathlib import Path

import pytest
import torch

import opcheck
from opcheck import Size, Spec, Tensor
from opcheck.case import Case
from opcheck.checks import scale
from opcheck.checks.race import RaceCheck
from opcheck.checks.scale.copies import Copies
from opcheck.engine import Settings, run_spec
from opcheck.inputs.simplest import simplest_call
from opcheck.model.kinds import Fatal
from opcheck.model.outcome import Failed
from opcheck.model.raised import Raised
from opcheck.trial.trial import Trial
from opcheck.workers.steps import outcome_of


@pytest.fixture
def ops(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "ops")
    monkeypatch.delenv("MENDED", raising=False)
    return importlib.import_module("production_ops")


def matrix():
    return (torch.randn(12, 16),)


def two_matrices():
    return torch.randn(12, 16), torch.randn(12, 16)


def table():
    return torch.randn(40, 16), torch.randint(40, (24,), dtype=torch.int32)


def router():
    return torch.randn(16, 64), 2


def square(x):
    return x * x


def check(op, example, reference, checks, **options):
    torch.manual_seed(0)
    options = {"max_examples": 30, "dtypes": [torch.float32], "raise_exception": False} | options
    return opcheck.check(op, example(), reference=reference, checks=["dense", *checks], **options)


# The op, its example and reference, the check that finds it, and what the message says.
FAULTS = [
    ("loses_rows_from_65536", matrix, "double", "scale", "from x.shape[0] = 65,536, and passes at 65,535"),
    ("drops_the_end_of_a_vocabulary", matrix, "row_sums", "scale", "Fails from x.shape[1] = 100,0"),
    ("has_a_short_backward", matrix, "double", "scale", "Fails from x.shape[1] = 12,289"),
    ("has_a_path_for_128_by_8", router, "top_scores", "dense", "k is 8"),
    ("looks_up_in_32_bits", table, "look_up", "scale", "unused rows in table.shape[0]"),
    ("takes_strides_in_32_bits", matrix, "double", "scale", "from x.stride(0) = 195,225,787"),
    ("shares_scratch_between_threads", matrix, "double", "race", "several CPU threads"),
    ("loses_an_update_now_and_then", matrix, "double", "race", "of the same call differs"),
    ("overruns_its_scratch", matrix, "double", "memory", "past the end of a tensor that it allocated"),
    ("multiplies_unwritten_scratch_by_zero", matrix, "double", "memory", "gradient of x is computed from memory"),
    ("takes_one_buffer_for_one_tensor", two_matrices, "add", "schema", "x and y overlap"),
    ("reverses_as_it_reads", two_matrices, "reverse_into", "schema", "x is out"),
    ("keeps_its_gradient_in_its_input", matrix, None, "schema", "writes to x without telling autograd"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "example", "reference", "found_by", "words"), FAULTS, ids=[row[0] for row in FAULTS])
def test_a_fault_is_found_and_replays_until_it_is_mended(
    ops, cli, standalone, monkeypatch, name, example, reference, found_by, words
):
    arguments = getattr(ops, name), example, getattr(ops, reference) if reference else square, [found_by]
    [finding] = check(*arguments).findings
    assert finding.check == found_by and words in finding.message, finding.message
    assert finding.case.stat().st_size < 5000 and finding.script.stat().st_size < 40_000
    assert cli("replay", finding.case)[0] == 1
    assert "AssertionError" in standalone(finding.script).stderr
    monkeypatch.setenv("MENDED", "1")
    assert cli("replay", finding.case)[0] == 0
    assert standalone(finding.script).returncode == 0
    assert (report := check(*arguments)).ok, report


@pytest.mark.slow
def test_without_a_reference_the_copies_of_a_row_are_compared(ops, cli, standalone):
    [finding] = check(ops.loses_rows_from_65536, matrix, None, ["scale"]).findings
    assert "as in row 1, which has the same inputs\nFails from x.shape[0] = 65,536" in finding.message
    assert cli("replay", finding.case)[0] == 1 and "AssertionError" in standalone(finding.script).stderr


@pytest.mark.slow
def test_a_product_gets_many_tiles_both_ways():
    def loses_a_corner(a, b):
        product = a @ b
        product[1024:, 256:] = 0
        return product

    [finding] = check(loses_a_corner, lambda: (torch.randn(12, 16), torch.randn(16, 8)), torch.mm, ["scale"]).findings
    assert (len(finding.args[0]), finding.args[1].shape[1]) == (1025, 257)


@pytest.mark.slow
def test_a_result_that_lacks_its_last_rows_is_no_copy():
    [finding] = check(lambda x: (2 * x)[:65535], matrix, None, ["scale"]).findings
    assert "output has 65,535 rows, expected 65,536" in finding.message


@pytest.mark.slow
def test_a_gradient_that_is_added_up_in_half_precision_fails_for_a_long_batch(ops):
    example = torch.randn(12, 16).bfloat16(), torch.randn(16).bfloat16()
    op, options = ops.adds_up_a_bias_gradient_in_half_precision, {"dtypes": [torch.bfloat16]}
    [finding] = check(op, lambda: example, lambda x, bias: x + bias, ["scale"], **options).findings
    assert "gradient of bias" in finding.message and not finding.advice


@pytest.mark.slow
def test_a_write_to_an_input_hides_no_fault_at_scale(ops):
    def op(x):
        result = ops.loses_rows_from_65536(x)
        x.copy_(torch.ones_like(x) * 7)
        return result

    findings = check(op, matrix, ops.double, ["schema", "scale"]).findings
    assert [finding.check for finding in findings] == ["schema", "scale"]


@pytest.mark.slow
def test_a_dimension_that_is_a_number_of_blocks_is_repeated_too():
    def reference(x, block):
        return x.unflatten(0, (-1, block)).sum(1)

    def op(x, block):
        return reference(x, block).index_fill(0, torch.arange(len(x) // block)[60_000:], 0)

    m, block = Size("m"), Size("block", choices=(2, 4), example=2)
    spec = Spec(op, args={"x": Tensor(m * block, 3), "block": block})
    [finding] = run_spec(spec, Settings(checks=["scale"], max_examples=4)).findings
    assert "Fails from x.shape[0] = 120,002, and passes at 120,000." in finding.message


@pytest.mark.parametrize(
    ("passes", "fails", "words"),
    [(2**21 - 1, 2**21 + 9, "passes 2^31"), (2**20, 2**20 + 1, "passes 2^30"), (49_152, 53_248, "compute-sanitizer")],
)
def test_the_threshold_of_a_crash_hints_at_its_cause(passes, fails, words):
    assert words in scale._hint(Failed(Fatal.CRASH, "dies"), passes, fails, {1024})


def test_a_library_that_fails_from_65536_rows_is_pointed_to_its_grid():
    failed = Failed(Fatal.DEVICE_ERROR, "raises", raised=Raised.of(RuntimeError("mha_graph.execute(handle) failed")))
    assert "Look at the grid" in scale._hint(failed, 65_535, 65_537, {8192})


def test_a_narrower_input_passes_two_to_the_31_too():
    rows = Size("rows")
    args = {"x": Tensor(rows, 8, grad=False), "state": Tensor(rows, 16, grad=False)}
    spec = Spec(lambda x, state: state + x.repeat(1, 2), args=args, max_elements_at_scale=2**33)
    [case] = Copies().cases(spec, [], Settings().effort)
    Copies().run(trial := Trial(spec, case.call, "cpu"), case)
    assert [lead.options["copies"] // 2**27 for lead in trial.leads] == [1, 2]


def test_a_result_that_is_far_larger_than_its_call_is_not_compared():
    def outer(x):
        return x[:, None].expand(-1, 2**24 if len(x) > 8 else 2)

    spec = Spec(outer, outer, args={"x": Tensor(Size("n"))})
    run = run_spec(spec, Settings(checks=["dense"]), calls=[simplest_call(spec, {"n": n}) for n in (8, 9)])
    assert run.ok and run.tallies["dense"].skips == {"the result is too large to compare at this size": 1}


def test_an_op_that_mixes_its_rows_is_not_held_to_their_copies():
    report = check(lambda x: x.cumsum(0).softmax(-1), matrix, None, ["scale"])
    assert not report.findings and "row by row" in report.verbose()


def test_classes_that_are_never_the_target_are_no_unused_pool():
    def example():
        return torch.randn(16, 1024).bfloat16(), torch.randint(1024, (16,))

    def loss(logits, target):
        return torch.nn.functional.cross_entropy(logits.float(), target).to(logits.dtype)

    op, options = torch.nn.functional.cross_entropy, {"dtypes": [torch.bfloat16], "max_examples": 4}
    report = check(
        lambda logits, target: loss(logits, target), example, lambda x, y: op(x.double(), y), ["scale"], **options
    )
    assert report.ok and "at a small offset too" in "".join(report.runs[0].tallies["scale"].skips), report


@pytest.mark.slow
def test_the_sizes_beside_a_large_one_suit_the_usual_scalars():
    def op(x, rows_in_a_tile):
        assert x.dim() == 2 and rows_in_a_tile in (2, 4) and len(x) % rows_in_a_tile == 0 and x.shape[1] <= 8192
        return x[:, :4096].sum(-1)

    def example():
        return torch.randn(12, 16), 4

    for seed in range(3):
        report = check(op, example, lambda x, rows_in_a_tile: x.sum(-1), ["scale"], seed=seed, max_examples=110)
        assert report.findings


def test_a_clean_refusal_of_a_large_size_is_a_limit(ops):
    report = check(ops.refuses_long_rows, matrix, ops.double, ["scale"])
    [limit] = report.limits
    assert report.ok and "at most 10,000 columns" in limit.message and "x.shape[1] is" in limit.message


def test_max_elements_is_a_ceiling_and_what_it_leaves_out_is_named(ops, project):
    def op(x):
        assert x.untyped_storage().nbytes() <= 4 * 60_000 or (project / "too large").touch()
        return 2 * x

    report = check(op, matrix, ops.double, ["scale"], max_elements=50_000, layouts=["contiguous", "padded"])
    assert report.ok and not (project / "too large").exists()
    assert str(report).endswith("left out: the largest inputs of the scale check")
    assert "x.shape[0] = 151,936 would be too large" in report.verbose() and "past max_elements" in report.verbose()


@pytest.mark.slow
def test_a_quick_run_skips_scale_unless_it_is_named(ops):
    quick = {"reference": ops.double, "effort": "quick", "raise_exception": False}
    assert "the effort is quick" in opcheck.check(ops.loses_rows_from_65536, matrix(), skip=["grad"], **quick).verbose()
    assert opcheck.check(ops.loses_rows_from_65536, matrix(), checks=["scale"], **quick).findings


@pytest.mark.slow
def test_a_fault_that_needs_two_threads_is_found_with_no_options():
    def op(x):
        return x.relu() + (torch.get_num_threads() > 1)

    report = opcheck.check(op, (torch.randn(8, 16),), reference=torch.relu, raise_exception=False)
    assert [finding.check for finding in report.findings] == ["race"]


@pytest.mark.slow
def test_stray_memory_that_misread_strides_bring_in_is_no_race():
    def op(x):
        return 2 * x + (0 if x.is_contiguous() else os.urandom(1)[0] + 1)

    report = check(op, matrix, lambda x: 2 * x, ["layout", "race"], layouts=["contiguous", "transposed"])
    assert [finding.check for finding in report.findings] == ["layout"]


def test_an_op_that_raises_on_a_repeat_is_not_taken_for_a_random_one():
    seen = []

    def op(x):
        if any(x.shape == each.shape and x.equal(each) for each in seen[-3:-2]):
            raise RuntimeError("the buffer is still in use")
        seen.append(x.clone())
        return x.relu()

    spec = Spec(op, torch.relu, args={"x": Tensor(4)})
    case = Case("race", (simplest_call(spec),))
    outcome = outcome_of(lambda: RaceCheck().run(Trial(spec, case.call, "cpu"), case), "cpu")
    assert outcome.kind == "raises RuntimeError" and outcome.advice is None


def test_the_order_of_a_sum_is_no_race(ops):
    report = check(ops.adds_up_in_any_order, matrix, ops.row_sums, ["race"])
    assert report.ok and report.runs[0].tallies["race"].passed, report


def test_an_op_that_mixes_rows_need_not_run_in_place(ops):
    assert check(ops.reverses_rows_as_it_reads, two_matrices, ops.reverses_rows_into, ["schema"]).ok


def test_a_kernel_for_inference_that_never_tells_autograd_has_a_limit(ops):
    arguments = ops.doubles_through_a_pointer, matrix, lambda x: x.mul_(2) is None or None, ["schema"]
    report = check(*arguments)
    assert report.ok and "without telling autograd" in report.limits[0].message
    assert [finding.kind for finding in check(*arguments, strict=True).findings] == ["silent write"]


def test_a_silent_write_is_found_where_only_a_large_call_with_wide_values_makes_it():
    def op(x):
        (x.data if x.numel() > 4000 else x).clamp_(-2, 2)

    def reference(x):
        x.clamp_(-2, 2)

    report = opcheck.check(op, matrix(), reference=reference, checks=["dense", "schema"], raise_exception=False)
    assert [finding.kind for finding in report.findings] == ["silent write"]


def test_the_checks_that_need_a_gpu_say_so(ops):
    tallies = check(ops.double, matrix, ops.double, ["stream", "graph", "config"]).runs[0].tallies
    assert [*tallies["stream"].skips] == [*tallies["graph"].skips] == ["it needs a CUDA device"]
    assert "no Triton kernel" in "".join(tallies["config"].skips)


@pytest.mark.slow
def test_only_a_case_with_a_recipe_needs_version_2(ops, cli):
    [finding] = check(ops.drops_the_end_of_a_vocabulary, matrix, ops.row_sums, ["scale"]).findings
    saved = json.loads(finding.case.read_text())
    assert saved["version"] == 2 and finding.args[0].shape[-1] > 100_000
    saved["calls"][0]["inputs"]["x"]["values"]["kind"] = "nromal"
    finding.case.write_text(json.dumps(saved))
    status, printed = cli("replay", finding.case)
    assert status == 2 and "nromal" in printed


def in_blocks(x, scales):
    return x * scales.repeat_interleave(8, 0)[: len(x), None]


def in_whole_blocks(x, scales):
    return (x.unflatten(0, (len(scales), 8)) * scales[:, None, None]).flatten(0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("right", [in_blocks, in_whole_blocks])
def test_rows_that_share_a_scale_are_repeated_in_blocks(right, python):
    def op(x, scales):
        result = right(x, scales)
        result[300_000:] = 0
        return result

    def example():
        return torch.randn(32, 3), torch.randn(4)

    assert check(right, example, right, ["scale"], max_elements=2**21).ok
    [finding] = check(op, example, right, ["scale"], max_elements=2**21).findings
    assert finding.check == "scale" and "which has the same inputs" in finding.message
    assert "which has the same inputs" in python(finding.script).stderr


def test_a_running_statistic_may_be_updated_without_a_word_to_autograd():
    def reference(x, mean, variance):
        spread, middle = torch.var_mean(x, 0)
        mean.lerp_(middle.detach(), 0.1), variance.lerp_(spread.detach(), 0.1)
        return (x - middle) / (x.var(0, correction=0) + 1e-5).sqrt()

    def op(x, mean, variance):
        return torch.nn.functional.batch_norm(x, mean, variance, training=True)

    example = torch.randn(12, 16), torch.randn(16), torch.rand(16) + 1
    report = opcheck.check(op, example, reference=reference, checks=["schema"], max_examples=8, raise_exception=False)
    assert report.ok and any("without telling autograd" in limit.message for limit in report.limits)


@pytest.mark.parametrize("where", ["forward", "backward", "nowhere"])
def test_a_loss_is_run_on_many_rows_though_it_has_none_to_compare(where):
    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if where == "forward" and len(x) > 65_535:
                raise RuntimeError("Triton Error [CUDA]: invalid argument")
            ctx.save_for_backward(x)
            return x.square().mean()

        @staticmethod
        def backward(ctx, incoming):
            [x] = ctx.saved_tensors
            gradient = 2 * x * incoming / x.numel()
            gradient[65_535:] *= where != "backward"
            return gradient

    spec = Spec(Loss.apply, args={"x": Tensor(Size("rows", example=8), 4)}, dtypes=[torch.float32])
    run = run_spec(spec, Settings(checks=["scale"], max_examples=4))
    assert ["65,536" in each.message for each in run.findings] == [True] * (where != "nowhere")
