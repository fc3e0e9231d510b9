import copy

import pytest
import torch

import opcheck
from opcheck.report.digest import Digest
from opcheck.report.digesting import digest_of
from opcheck.report.html import html_text
from opcheck.suites.model import judge
from opcheck.suites.model.capture import are_equal
from tests.ops import small_models as small


def check(model, reference=None, scope="example", **options):
    return opcheck.check_model(
        model, (small.tokens(),), reference=reference, scope=scope, raise_exception=False, **options
    )


def blamed(scope="example", **classes):
    reference = small.reference()
    return [each.module for each in check(small.replaced(reference, **classes), reference, scope).findings]


def test_other_code_that_rounds_elsewhere_passes():
    reference = small.reference()
    report = check(small.replaced(reference, norm=small.Norm, mlp=small.FusedMlp), reference, "beyond", max_examples=8)
    assert report.ok, str(report)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("layers__1__norm", small.NormOffByAPercent),
        ("layers__1__norm", small.NormWithAWrongBackward),
        ("layers__1__norm", small.NormInItsInput),
        ("layers__2__mlp__act", small.QuickGelu),
    ],
)
def test_the_innermost_module_is_named(name, kind, holds_up):
    reference = small.reference()
    [finding] = check(small.replaced(reference, norm=small.Norm, **{name: kind}), reference).findings
    assert finding.module == name.replace("__", ".")
    holds_up(finding)


def test_one_class_in_every_layer_is_one_finding_and_two_classes_are_two():
    assert len(blamed(norm=small.NormOffByAPercent)) == 1
    assert blamed(layers__0__mlp__act=small.HalvedGelu, layers__2__norm=small.NormOffByAPercent) == [
        "layers.0.mlp.act",
        "layers.2.norm",
    ]


def test_a_module_that_its_parent_makes_up_for_is_innocent():
    assert not blamed(act=small.HalvedGelu, mlp=small.MlpThatMakesUpForIt)


def test_a_fault_at_other_sizes():
    assert not blamed(norm=small.NormOfWholeTiles)
    assert blamed("beyond", norm=small.NormOfWholeTiles)[0].endswith("norm")


def test_the_models_own_code():
    reference = small.reference()
    model = copy.deepcopy(reference)
    model.__class__ = small.ModelWithAnotherScale
    assert [finding.module for finding in check(model, reference).findings] == [""]


def test_the_smallest_part_that_is_wrong_when_compiled():
    assert check(small.reference(1), compile="eager").ok
    [finding] = check(small.reference(1), compile=small.tanh_for_gelu).findings
    assert finding.module == "layers.0.mlp.act" and "when compiled" in finding.message


def test_both_models_are_left_as_they_were():
    torch.manual_seed(0)
    reference = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.5))
    model, before, x = copy.deepcopy(reference), copy.deepcopy(reference.state_dict()), torch.randn(6, 8)
    state = torch.get_rng_state()
    assert opcheck.check_model(model, (x,), reference=reference).ok
    for each in (model, reference):
        torch.testing.assert_close(each.state_dict(), before, rtol=0, atol=0)
        assert all(parameter.grad is None for parameter in each.parameters())
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in each.modules())
    assert torch.equal(state, torch.get_rng_state())


def test_models_that_cannot_be_held_against_each_other():
    other = small.reference()
    other.layers[1].norm.weight.data += 1
    for reference, says in [
        (other, "the weights differ in layers.1.norm.weight"),
        (small.reference(2), "layers has 3 entries in the model and 2"),
        (small.reference().train(), "in eval mode, and the reference in training mode"),
        (torch.nn.Linear(4, 4).eval(), "cannot be paired"),
        (None, "give a reference, or compile=True"),
    ]:
        with pytest.raises(opcheck.UsageError, match=says):
            check(small.reference(), reference)


def test_the_page_draws_each_module():
    reference = small.reference()
    [run] = check(small.replaced(reference, norm=small.Norm, layers__1__norm=small.NormOffByAPercent), reference).runs
    page = html_text(Digest([digest_of(run)]))
    assert page.count('class="bar"') == 2 and page.count('class="bar guilty"') == 1


class TripledInItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 3 * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient.contiguous().mul_(3)


class Applied(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_a_backward_may_write_to_a_gradient_that_nothing_else_needs():
    class Tripled(torch.nn.Module):
        def forward(self, x):
            return x + x + x

    first, last = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
    model = torch.nn.Sequential(first, Applied(TripledInItsGradient.apply), last)
    reference = torch.nn.Sequential(first, Tripled(), last)
    assert opcheck.check_model(model, (torch.randn(4, 8),), reference=reference, scope="example").ok


class SpoilsWhatItSaved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, incoming):
        return ctx.saved_tensors[0].data.mul_(2 * incoming).clone()


class Squared(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).square()


class FusedSquared(torch.nn.Linear):
    def forward(self, x):
        return SpoilsWhatItSaved.apply(super().forward(x))


def test_a_module_whose_weights_are_too_large_to_differentiate_is_searched_all_the_same(monkeypatch):
    monkeypatch.setattr(judge, "LARGEST_PARAMETERS", 16)
    trusted, model = torch.nn.Sequential(Squared(8, 8)), torch.nn.Sequential(FusedSquared(8, 8))
    model.load_state_dict(trusted.state_dict())
    [finding] = opcheck.check_model(model, (torch.randn(4, 8),), reference=trusted, raise_exception=False).findings
    assert (finding.module, finding.conditions) == ("0", ("the backward runs a second time",))
    assert finding.case.is_file()


def test_a_tensor_that_a_cache_has_moved_to_another_device_has_changed():
    assert not are_equal(torch.ones(2), torch.ones(2, device="meta"))


def test_a_wrong_buffer_in_one_of_several_modules_of_a_class():
    class Norm(torch.nn.BatchNorm1d):
        pass

    trusted = torch.nn.Sequential(*(torch.nn.BatchNorm1d(8) for _ in range(4)))
    model = torch.nn.Sequential(*(Norm(8, momentum=0.12 if index == 2 else 0.1) for index in range(4)))
    options = {"reference": trusted, "scope": "example", "raise_exception": False}
    assert [each.module for each in opcheck.check_model(model, (3 * torch.randn(16, 8),), **options).findings] == ["2"]


class Cache:
    def __init__(self):
        self.keys = None


class Remembering(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, x, cache):
        cache.keys = x.clone() if cache.keys is None else torch.cat([cache.keys, x])
        return x + self.scale * cache.keys


class Prefill(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.attention = Remembering(scale)

    def forward(self, x):
        return self.attention(x, Cache())


@pytest.mark.parametrize(("scale", "guilty"), [(1.0, []), (3.0, ["attention"])])
def test_a_module_is_replayed_with_its_cache_as_empty_as_it_got_it(scale, guilty):
    report = opcheck.check_model(
        Prefill(scale), (torch.randn(5, 8),), reference=Prefill(1.0), scope="example", raise_exception=False
    )
    assert [each.module for each in report.findings] == guilty


class IgnoringStrides(Remembering):
    def forward(self, x, cache):
        return super().forward(x.as_strided((x.numel(),), (1,)).view(x.shape), cache)


def test_a_module_that_is_given_a_cache_gets_other_layouts_and_says_that_it_keeps_its_sizes():
    def prefill(attention):
        model = Prefill(1.0)
        model.attention = attention
        model.forward = lambda x: attention(x, cache_with_keys())
        return model

    def cache_with_keys():
        cache = Cache()
        cache.keys = torch.empty(0, 8)
        return cache

    model, reference = prefill(IgnoringStrides(1.0)), prefill(Remembering(1.0))
    report = opcheck.check_model(model, (torch.randn(5, 8),), reference=reference, raise_exception=False)
    assert [(each.module, each.check) for each in report.findings] == [("attention", "layout")]
    assert "other sizes of modules that are given a cache" in str(report)


class Activation(torch.nn.Module):
    def __init__(self, approximate):
        super().__init__()
        self.approximate = approximate

    def forward(self, x):
        return torch.nn.functional.gelu(x, approximate=self.approximate)


def test_a_module_with_other_settings_than_the_rest_of_its_class_is_searched_too():
    trusted = torch.nn.Sequential(*(torch.nn.GELU("tanh") for _ in range(3)))
    model = torch.nn.Sequential(*map(Activation, ["tanh", "tanh", "none"]))
    report = opcheck.check_model(model, (torch.randn(4, 8) / 100,), reference=trusted, raise_exception=False)
    assert [finding.module for finding in report.findings] == ["2"]
