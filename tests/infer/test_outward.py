"""The search starts at the example, and keeps what that shows unless the op does without it."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import opcheck
from opcheck import Computed, Spec, ceil_div
from opcheck.checks import dense
from opcheck.engine import Settings
from opcheck.infer import infer, probes
from opcheck.infer.example import Example
from opcheck.inputs.overrides import Overrides
from opcheck.relations import lengths_of, longest_step, starts_of
from opcheck.source.targets import load
from opcheck.trial import slices
from opcheck.workers.subject import Subject

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def check(op, *args, reference, **options):
    return opcheck.check(op, args, reference=reference, raise_exception=False, **{"checks": ["dense"]} | options)


def inferred(op, *args, reference=None):
    return infer(Example.of(op, args, None, reference or op), Overrides(), Settings()).spec


def dims(spec, name):
    return [dim for dim in spec.tensors[name].dims if not any(size.plain is None for size in dim.sizes)]


def double(x):
    return 2 * x


@pytest.mark.parametrize("by", ["dense", "grad", "schema"])
def test_the_example_is_a_case_of_each_check_at_its_real_size(by):
    def op(x):
        if x.shape != (2, 33, 256):
            return 2 * x
        faults = {
            "dense": lambda: 2 * x + 1,
            "grad": lambda: 3 * x - x.detach(),
            "schema": lambda: x.mul_(2),
        }
        return faults[by]()

    (finding,) = check(op, torch.randn(2, 33, 256), reference=double, checks=[by], max_examples=2).findings
    assert (finding.check, finding.args[0].shape) == (by, (2, 33, 256))


def test_an_example_that_runs_is_never_blamed():
    def op(x):
        assert x.shape[-1] in (64, 128) and x.shape[-2] % 128 == 0, "head size"
        return 2 * x

    report = check(op, torch.randn(2, 4, 128, 64), reference=double, max_examples=20)
    assert report.ok and report.runs[0].tallies["dense"].passed == 20


@pytest.mark.parametrize("wrong", [False, True])
def test_a_huge_example_is_compared_in_slices(wrong, monkeypatch):
    monkeypatch.setattr(slices, "SLICE_ELEMENTS", 2**14)
    monkeypatch.setattr(dense, "LARGEST_MEASURED", 2**14)
    widest = []

    def reference(x):
        widest.append(x.numel() * (x.dtype == torch.float64))
        # So coarse in float32 that only a run in float64 can clear the op.
        return x.softmax(-1) * (1 if x.dtype == torch.float64 else 1.001)

    def op(x):
        out = (x.exp() / x.exp().sum(-1, keepdim=True)).clone()
        out[499:500] += wrong
        return out

    options = {"max_examples": 1, "isolation": "none", "dtypes": [torch.float32]}
    report = check(op, torch.randn(500, 256), reference=reference, **options)
    assert report.ok != wrong
    assert wrong or 0 < max(widest) < 500 * 256


def test_a_dtype_on_which_the_op_is_wrong_stays_in_the_domain():
    def op(x, index):
        return x[index if index.dtype == torch.int64 else torch.zeros_like(index)]

    (finding,) = check(op, torch.randn(9, 4), torch.tensor([3, 1, 7]), reference=lambda x, index: x[index]).findings
    assert "index is int32" in finding.conditions


def test_a_second_float_dtype_is_varied_too():
    def op(x, scale):
        return (x * (scale if scale.dtype == torch.float32 else 0)).to(x.dtype)

    report = check(op, torch.randn(4, 8).to(BF16), torch.randn(8), reference=lambda x, scale: (x * scale).to(x.dtype))
    assert [finding.args[1].dtype.itemsize for finding in report.findings] == [2]


def test_the_defaults_of_a_schema_are_varied():
    library = torch.library.Library("outward", "FRAGMENT")
    library.define("shift(Tensor x, bool negate=False, int by=1) -> Tensor")
    library.impl("shift", lambda x, negate=False, by=1: x + 1, "CPU")
    op = torch.ops.outward.shift.default
    report = check(op, torch.randn(4, 5), reference=lambda x, negate=False, by=1: (-x if negate else x) + by)
    assert sorted(finding.conditions[0].split()[0] for finding in report.findings) == ["by", "negate"]


def test_an_optional_argument_that_the_example_leaves_out_is_tried():
    def op(x, w, bias=None):
        return x @ w.t() + (0 if bias is None else 2 * bias)

    def reference(x, w, bias=None):
        return F.linear(x, w, bias)

    (finding,) = check(op, torch.randn(3, 5), torch.randn(4, 5), reference=reference).findings
    assert "bias is given" in finding.conditions


def test_how_the_reference_is_written_does_not_change_the_domain():
    reductions = {"sum": torch.sum, "max": torch.amax}

    def by_table(x, how):
        return reductions[how](x, -1)

    def by_branches(x, how):
        assert how in ("sum", "max")
        return x.sum(-1) if how == "sum" else x.amax(-1)

    def maintenance(x, how):
        return by_branches(x, how)

    x = torch.randn(4, 5)
    specs = [inferred(by_table, x, "sum", reference=each) for each in (by_table, by_branches, maintenance)]
    assert specs[0].scalars["how"].choices == ("sum", "max")
    assert all((spec.params, spec.tolerance) == (specs[0].params, specs[0].tolerance) for spec in specs)


def first_half_twice(x, table):
    half = table[..., : table.shape[-1] // 2]
    return x * torch.cat((half, half), -1)


# The op relies on something that the example's table shows, and that the reference does not ask for.
STRUCTURES = {
    "equal halves": (lambda: torch.randn(8, 8).repeat(1, 2), first_half_twice),
    "normalised rows": (lambda: torch.randn(8, 16).softmax(-1), lambda x, t: x * t / t.sum(-1, keepdim=True)),
    "unit rows": (lambda: F.normalize(torch.randn(8, 16)), lambda x, t: x * F.normalize(t, dim=-1)),
    "a sign": (lambda: -torch.rand(8, 16), lambda x, table: -x * table.abs()),
    "whole numbers": (lambda: torch.randint(-3, 4, (8, 16)).float(), lambda x, table: x * table.round()),
    "a size of 1": (lambda: torch.randn(1), lambda x, table: x * table[:1]),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_what_the_op_relies_on_is_kept_and_what_it_does_not_is_let_go(name):
    make, op = STRUCTURES[name]
    x, table = torch.randn(8, 16), make()
    report = check(op, x, table, reference=torch.mul, max_examples=40, dtypes=[torch.float32])
    assert report.ok and len(report.assumptions) == 1, str(report)
    free = inferred(lambda x, table: x * table, x, table).tensors["table"]
    assert (free.pattern, free.low, free.high) == (None, None, None) and free.dims[-1].sizes


def test_a_backward_may_rely_on_what_the_forward_does_not():
    def reference(logits, p):
        return -(p * logits.log_softmax(-1)).sum()

    def op(logits, p):
        gradient = (logits.softmax(-1) - p).detach()  # which needs rows that add up to 1
        return reference(logits.detach(), p.detach()) + ((logits - logits.detach()) * gradient).sum()

    spec = inferred(op, torch.randn(4, 8), torch.randn(4, 8).softmax(-1), reference=reference)
    assert spec.tensors["p"].pattern == "probabilities"


def test_an_index_column_among_floats_stays_an_index():
    def area(images, boxes):
        return images[boxes[:, 0].long()].sum(-1) * (boxes[:, 2] - boxes[:, 1]).sqrt()

    corner = torch.rand(12, 1)
    boxes = torch.cat([torch.randint(3, (12, 1)), corner, corner + 0.5 + torch.rand(12, 1)], 1)
    report = check(area, torch.randn(3, 5), boxes, reference=lambda *args: 1 * area(*args), dtypes=[torch.float32])
    assert report.spec.tensors["boxes"].high == dims(report.spec, "images")[0] - 1
    assert report.ok and len(report.runs[0].coverage.sizes["images_0"]) > 3


@pytest.mark.parametrize("slots", [[5, 0, 7], [5, 0, 5], [[5, 0], [7, 2]]], ids=["distinct", "repeated", "matrix"])
def test_a_slot_written_twice_may_take_either_value(slots):
    def reference(rows, cache, slots):
        for row, slot in zip(rows.flatten(0, -2), slots.flatten().tolist()):
            cache[slot] = row

    def op(rows, cache, slots):
        reference(rows.flatten(0, -2).flip(0), cache, slots.flatten().flip(0))

    slots = torch.tensor(slots)
    report = check(op, torch.randn(*slots.shape, 4), torch.zeros(9, 4), slots, reference=reference, max_examples=40)
    assert report.ok, str(report)


def test_a_slot_added_to_twice_must_get_both():
    def op(rows, table, slots):
        table[slots] += rows

    def reference(rows, table, slots):
        table.index_add_(0, slots, rows)

    assert check(op, torch.randn(3, 4), torch.randn(9, 4), torch.tensor([5, 0, 7]), reference=reference).findings


def test_a_longer_tensor_whose_surplus_the_reference_ignores_stays_as_long_as_the_other():
    spec = inferred(lambda boxes, scores: boxes[scores.argsort()], torch.randn(10, 4), torch.randn(10))
    assert dims(spec, "boxes")[0] == dims(spec, "scores")[0]


def attention(q, k):
    return (q @ k.mT).softmax(-1) @ k


def test_sizes_that_are_equal_in_the_example_come_apart_unless_the_op_cannot_take_that():
    def takes_one_length(q, k):
        return attention(q, k.view(q.shape))

    q, k = torch.randn(2, 2, 6, 4)
    together, apart = (inferred(op, q, k, reference=attention) for op in (takes_one_length, attention))
    assert dims(together, "q")[1] == dims(together, "k")[1]
    assert dims(apart, "q")[1] != dims(apart, "k")[1]


def test_heads_are_a_multiple_of_the_key_heads():
    def grouped(q, k):
        return (q * k.repeat_interleave(q.shape[1] // k.shape[1], 1)).sum(-1)

    spec = inferred(grouped, torch.randn(5, 8, 7), torch.randn(5, 2, 7))
    [key_heads] = dims(spec, "k")[1].sizes
    assert key_heads in dims(spec, "q")[1].sizes and len(dims(spec, "q")[1].sizes) == 2


def test_a_group_size_the_scales_and_a_packed_width_are_related():
    def unpack(packed, scales, group):
        nibbles = (packed[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1)
        return nibbles * scales.repeat_interleave(group, 0)

    spec = inferred(unpack, torch.randint(-(2**31), 2**31, (96, 5), dtype=torch.int32), torch.randn(3, 40), 32)
    (rows, words), (groups, columns) = dims(spec, "packed"), dims(spec, "scales")
    assert {*rows.sizes} == {*groups.sizes, *spec.params["group"].sizes}
    assert columns == 8 * words


def test_a_last_group_may_be_short_where_the_reference_allows_it():
    def scaled(x, scales):
        return x * scales[torch.arange(x.shape[0]) // 8]

    spec = inferred(scaled, torch.randn(24), torch.randn(3))
    assert dims(spec, "scales") == [ceil_div(dims(spec, "x")[0], 8)]


def paged(cache, table, lengths):
    rows = [cache[pages].flatten(0, 1)[:length].sum(0) for pages, length in zip(table, lengths.tolist())]
    return torch.stack(rows)


def test_a_block_table_points_into_the_cache_and_lengths_stay_within_their_pages():
    spec = inferred(paged, torch.randn(10, 4, 7), torch.tensor([[3, 9, 0], [5, 1, 8]]), torch.tensor([12, 5]))
    (pages, page, _), (batch, width) = dims(spec, "cache"), dims(spec, "table")
    assert spec.tensors["table"].high == pages - 1
    assert {*spec.tensors["lengths"].high.sizes} == {*page.sizes, *width.sizes}
    assert dims(spec, "lengths") == [batch]


def test_offsets_follow_the_tokens_and_the_longest_sequence_follows_them(project):
    def reference(x, offsets, longest):
        return torch.stack([x[start:end].sum(0) for start, end in itertools.pairwise(offsets)])

    def op(x, offsets, longest):
        return torch.stack([x[start:end][:longest].sum(0) for start, end in itertools.pairwise(offsets)])

    report = check(op, torch.randn(12, 5), torch.tensor([0, 3, 10, 12]), 7, reference=reference, max_examples=40)
    assert report.ok, str(report)
    assert report.spec.tensors["offsets"].high == dims(report.spec, "x")[0]
    (project / "printed.py").write_text(report.spec_source())
    assert load("printed.py")[0].computed == {"longest": Computed(longest_step, "offsets")}


def test_starts_and_lengths_of_one_tensor_stay_related():
    def sums(x, starts, lengths):
        return torch.stack([x[start : start + length].sum(0) for start, length in zip(starts, lengths)])

    spec = inferred(sums, torch.randn(12, 5), torch.tensor([0, 3, 10]), torch.tensor([3, 7, 2]))
    assert spec.computed == {"starts": Computed(starts_of, "lengths")}
    assert spec.tensors["lengths"].high == dims(spec, "x")[0]


def test_cached_lengths_may_exceed_the_new_tokens_and_never_fall_short():
    def extend(q, cache, table, lengths, offsets):
        return q + paged(cache, table, lengths).repeat_interleave(offsets.diff(), 0)

    table, lengths, offsets = torch.tensor([[3, 9, 0], [5, 1, 8]]), torch.tensor([12, 5]), torch.tensor([0, 12, 17])
    spec = inferred(extend, torch.randn(17, 7), torch.randn(10, 4, 7), table, lengths, offsets)
    assert spec.tensors["lengths"].low == Computed(lengths_of, "offsets")


def test_padding_in_the_example_is_drawn_and_no_other_negative_index():
    spec = inferred(F.cross_entropy, torch.randn(6, 9), torch.tensor([3, -100, 8, 0, 1, 5]))
    assert (spec.tensors["target"].low, spec.tensors["target"].sentinel) == (0, -100)


def test_padding_is_drawn_where_the_reference_defines_it_and_not_where_it_wraps_around():
    def first_row(table, index):
        return table[index.clamp(min=0)]

    def zeros(table, index):
        return first_row(table, index) * (index >= 0)[:, None]

    example = torch.randn(9, 4), torch.tensor([3, 1, 7])
    assert inferred(first_row, *example, reference=zeros).tensors["index"].sentinel == -1
    assert inferred(first_row, *example, reference=lambda table, index: table[index]).tensors["index"].sentinel is None


def test_a_kernel_that_skips_minus_one_is_not_held_to_a_reference_that_wraps_around():
    def reference(rows, cache, slots):
        cache[slots // cache.shape[1], slots % cache.shape[1]] = rows

    def op(rows, cache, slots):
        reference(rows[slots >= 0], cache, slots[slots >= 0])

    example = torch.randn(40, 8).to(BF16), torch.randn(32, 16, 8).to(BF16), torch.randperm(512)[:40]
    assert inferred(op, *example, reference=reference).tensors["slots"].sentinel is None


@pytest.mark.parametrize(("given", "default"), [("sum", "mean"), (1.0, 0.5)])
def test_an_option_that_the_reference_ignores_keeps_its_value_if_the_op_heeds_it(given, default):
    def op(x, option=default):
        return x.sum() if option == given else x.mean()

    report = check(op, torch.randn(8, 16), given, reference=lambda x, option: x.sum(), max_examples=40)
    assert report.ok and [each.phrase for each in report.assumptions] == [f"option being {given!r}"]


def test_what_is_written_to_may_be_wider_than_what_the_reference_changes():
    def reference(x, gains):
        x[:, : len(gains)] *= gains

    def scales_the_last_columns(x, gains):
        x[:, x.shape[1] - len(gains) :] *= gains

    def takes_the_width_from_x(x, gains):
        x *= gains.as_strided(x.shape[1:], gains.stride())

    example = torch.randn(6, 16), torch.randn(16)
    assert check(scales_the_last_columns, *example, reference=reference, max_examples=30).findings
    assert check(takes_the_width_from_x, *example, reference=reference, max_examples=30).ok


def test_zero_is_tried_where_the_op_knows_the_references_minus_one():
    def reference(x, window):
        return x.tril().triu(-window) if window >= 0 else x.tril()

    def op(x, window):
        return x.tril().triu(-window) if window > 0 else x.tril()

    [finding] = check(op, torch.randn(12, 12), 5, reference=reference, max_examples=40).findings
    assert finding.conditions == ("window is 0",)


@pytest.mark.parametrize("seed", range(3))
def test_a_table_is_not_cut_to_where_only_a_lucky_start_fits(seed):
    def op(x, table, starts):
        return torch.stack([x[i] * table[start : start + x.shape[1]] for i, start in enumerate(starts.tolist())])

    torch.manual_seed(seed)
    spec = inferred(op, torch.randn(3, 24, 96), torch.randn(256, 96), torch.randint(60, 100, (3,)))
    assert dims(spec, "starts") == dims(spec, "x")[:1] and dims(spec, "table")[1] == dims(spec, "x")[2]
    assert all(len(dim.sizes) == 1 for dim in dims(spec, "x"))


def test_a_first_dimension_that_an_axis_argument_would_take_for_its_own_is_no_batch():
    def reference(v, g):
        return v * g / v.square().sum([*range(1, v.dim())], keepdim=True).sqrt()

    def op(v, g):
        return v * (g.flatten()[: len(v)] / v.flatten(1).norm(dim=1)).view(-1, *[1] * (v.dim() - 1))

    spec = inferred(op, torch.randn(6, 4, 3), torch.randn(6, 1, 1), reference=reference)
    assert len(spec.tensors["v"].dims) == 3


def test_the_starts_of_bags_stay_within_a_list_that_shrinks():
    def sums(x, starts):
        bag = (torch.arange(len(x))[:, None] >= starts).sum(1) - 1
        return x.new_zeros(len(starts)).index_add(0, bag, x)

    spec = inferred(sums, torch.randn(40), torch.tensor([0, 3, 11, 12, 33]))
    assert spec.tensors["starts"].high == spec.tensors["x"].dims[0]


def test_integers_that_cannot_be_varied_keep_the_size_that_they_point_into():
    def picked(x, places):
        assert places.tolist() == [3, 11, 7]
        return x[places[places < len(x)]]

    spec = inferred(picked, torch.randn(12, 9), torch.tensor([3, 11, 7]))
    assert not spec.tensors["x"].dims[-2].sizes and spec.tensors["x"].dims[-1].sizes


def test_a_probe_that_swallows_a_device_error_still_ends_its_worker(monkeypatch):
    def synchronize(device):
        raise RuntimeError("CUDA error: device-side assert triggered")

    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    answer, last = probes.guarded(lambda subject: iter([True]), math.inf, Subject("cuda", Spec(torch.abs)))
    assert answer is True and isinstance(last, probes.Damaged)


def test_a_decay_stays_below_one():
    spec = inferred(lambda x, decay: decay * x, torch.randn(4, 8), 0.99)
    assert 0.5 in spec.scalars["decay"].choices and max(spec.scalars["decay"].choices) < 1


def test_an_ignored_index_is_not_varied_while_the_targets_hold_it():
    def op(logits, target, ignore_index=-100, smoothing=0.0):
        return F.cross_entropy(logits, target, ignore_index=ignore_index, label_smoothing=smoothing)

    example = torch.randn(12, 8), torch.tensor([3, 1, 7, -100] * 3)
    assert inferred(op, *example, reference=lambda x, target: F.cross_entropy(x, target)).unshared == ("smoothing",)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
def test_unsigned_integers_that_torch_has_few_kernels_for(dtype):
    def reference(x):
        return x.long() + 1

    x = torch.tensor([1, 5, 3, 9], dtype=dtype)
    assert check(lambda x: 1 + x.long(), x, reference=reference).ok
    assert check(lambda x: x.long() | 1, x, reference=reference).findings


def masked_mean(x, mask):
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


@pytest.mark.parametrize("batch", [1, 2, 4])
@pytest.mark.parametrize("padded", [0, 3])
def test_a_mask_of_integers_holds_zeros_and_ones_whatever_the_sizes_and_the_examples_padding(batch, padded):
    mask = (torch.arange(8) < 8 - padded).long().repeat(batch, 1)
    param = inferred(masked_mean, torch.randn(batch, 8, 16), mask).tensors["mask"]
    assert (param.low, param.high) == (0, 1)


def test_an_op_that_ignores_its_mask_fails_though_the_example_has_no_padding():
    def reference(x, mask):
        return x.masked_fill(mask == 0, -math.inf).softmax(-1)

    report = check(lambda x, mask: x.softmax(-1), torch.randn(4, 16), torch.ones(4, 16).long(), reference=reference)
    assert [finding.conditions for finding in report.findings] == [("mask holds a 0",)]


def test_an_op_that_names_the_padding_of_torchs_losses_must_know_it_and_any_other_assumes_that_there_is_none():
    def op(x, labels, ignore_index=-100):
        return -x.log_softmax(-1).gather(1, labels.clamp(min=0)[:, None])[:, 0]

    def reference(x, labels):
        return F.cross_entropy(x, labels, reduction="none")

    example = torch.randn(8, 32), torch.randint(32, (8,))
    assert check(op, *example, reference=reference).findings[0].conditions == ("labels holds the padding -100",)
    report = check(lambda x, labels: op(x, labels), *example, reference=reference)
    assert report.ok and "labels being free of the padding -100" in str(report.assumptions[0])


@pytest.mark.parametrize("knows_heads", [True, False])
def test_one_head_of_keys_hides_no_wrong_mapping_of_heads(knows_heads):
    def reference(q, k):
        return q @ k.repeat_interleave(q.shape[-3] // k.shape[-3], -3).mT

    def op(q, k):
        return q @ (torch.cat([k] * (q.shape[-3] // k.shape[-3]), -3) if knows_heads else k.narrow(-3, 0, 1)).mT

    report = check(op, torch.randn(2, 4, 8, 16), torch.randn(2, 1, 8, 16), reference=reference)
    assert (bool(report.findings), bool(report.assumptions)) == (knows_heads, not knows_heads)


def test_offsets_stay_within_each_tensor_that_they_end_at_though_the_reference_only_slices():
    def reference(q, k, q_offsets, k_offsets):
        spans = zip(q.split(q_offsets.diff().tolist()), itertools.pairwise(k_offsets.tolist()))
        return torch.cat([rows + k[start:end].sum(0) for rows, (start, end) in spans])

    def op(q, k, q_offsets, k_offsets):
        return reference(q, k.as_strided((len(q), k.shape[1]), k.stride()), q_offsets, q_offsets)

    offsets = torch.tensor([0, 5, 17, 24])
    spec = inferred(op, torch.randn(24, 8), torch.randn(24, 8), offsets, offsets.clone(), reference=reference)
    assert dims(spec, "q")[0] == dims(spec, "k")[0]
