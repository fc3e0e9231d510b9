"""`sparsify(model, calibration=...)`: the solver, the statistics that it gets, and what a failure leaves."""

import contextlib
import copy
import itertools

import pytest
import torch
from torch import nn

import impl
from impl import SemiStructuredTensor
from impl.semi_structured import second_order
from impl.semi_structured.calibration import hessians
from impl.semi_structured.second_order import prune_with_hessian


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def correlated(rows, columns, device="cpu"):
    """Inputs whose features can stand in for one another."""
    mixing = torch.randn(columns // 4, columns, generator=torch.Generator().manual_seed(1))
    return (torch.randn(rows, columns // 4) @ mixing + 0.1 * torch.randn(rows, columns)).to(device)


def is_2_4(weight):
    return bool(((weight != 0).unflatten(1, (-1, 4)).sum(2) <= 2).all())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_the_output_changes_far_less_than_by_magnitude(device, dtype):
    layer, unseen = nn.Linear(264, 20, False, device, dtype), correlated(500, 264, device).to(dtype)
    batches = correlated(2000, 264, device).to(dtype).split(700)
    calibrated, by_magnitude = (
        impl.sparsify(copy.deepcopy(layer), **how) for how in ({"calibration": batches}, {"prune": True})
    )
    errors = [(pruned(unseen) - layer(unseen)).norm() for pruned in (calibrated, by_magnitude)]
    assert errors[0] < errors[1] / 4


def test_one_group_gets_the_best_of_its_six_pairs():
    weight, x = torch.randn(50, 4, dtype=torch.float64), correlated(100, 8)[:, :4].double()
    hessian = second_order._damped(x.t() @ x)

    def cost(pruned):
        return ((pruned - weight) @ hessian * (pruned - weight)).sum(1)

    def least_squares(pair):
        pruned = torch.zeros_like(weight)
        pruned[:, pair] = weight @ hessian[:, pair] @ hessian[pair][:, pair].inverse()
        return pruned

    best = torch.stack([cost(least_squares(list(pair))) for pair in itertools.combinations(range(4), 2)]).amin(0)
    torch.testing.assert_close(cost(prune_with_hessian(weight, x.t() @ x)), best)


def test_slabs_of_rows_give_the_same_weight(monkeypatch):
    weight, x = torch.randn(10, 16), correlated(100, 16)
    whole = prune_with_hessian(weight, x.t() @ x)
    monkeypatch.setattr(second_order, "_SLAB_ENTRIES", 3 * 16)
    torch.testing.assert_close(prune_with_hessian(weight, x.t() @ x), whole)


def test_a_weight_that_is_2_4_keeps_its_values():
    weight, x = impl.prune_2_4(torch.randn(10, 136)), correlated(300, 136)
    assert torch.equal(prune_with_hessian(weight, x.t() @ x), weight)


@pytest.mark.parametrize("x", [torch.zeros(3, 8), torch.ones(1, 8), 1e15 * torch.eye(8)[:2]])
def test_too_little_data_still_gives_a_weight(x):
    pruned = prune_with_hessian(torch.randn(5, 8), x.t() @ x)
    assert is_2_4(pruned) and pruned.isfinite().all() and pruned.any()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop, self.mix = nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8)
        self.runs = 0

    def forward(self, x, gain=1.0):
        y = self.mix(input=self.drop(self.norm(x)))
        self.runs += 1
        return x.add_(y.tanh(), alpha=gain)  # in place


class Chain(nn.Module):
    def __init__(self, depth=5):
        super().__init__()
        self.head, self.blocks = nn.Linear(8, 4), nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x, gain=1.0):
        for number, block in enumerate(self.blocks):
            x = block(x, gain=gain / (1 + number))
        return self.head(x)


class UNet(Chain):
    def forward(self, x):
        outputs = [x]
        for block in self.blocks:
            outputs.append(block(outputs[-1] + outputs[len(outputs) // 2]))
        return self.head(sum(outputs))


class Routed(Chain):
    def forward(self, x):
        """The second batch goes another way than the first."""
        for block in self.blocks[: 2 if len(x) == 9 else None]:
            x = block(x)
        return self.head(x) if len(x) == 9 else x


def widening():
    return nn.Sequential(
        nn.Linear(8, 12), nn.LayerNorm(12), nn.Linear(12, 4), nn.ReLU(True), nn.Linear(4, 8), nn.Linear(8, 4)
    )


def linear_layers(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}


@pytest.mark.parametrize("make", [Chain, UNet, Routed, widening])
def test_each_layer_gets_the_statistics_of_the_model_as_it_then_is(make):
    model, batches = make().eval().double(), torch.randn(16, 8, dtype=torch.float64).split(9)
    layers, seen = linear_layers(model), []
    for name, hessian in hessians(model, layers, list(batches)):
        inputs = []
        keep = lambda _, args, kwargs: inputs.append((*args, *kwargs.values())[0].clone())  # noqa: E731, B023
        with layers[name].register_forward_pre_hook(keep, with_kwargs=True), torch.no_grad():
            for batch in batches:
                model(batch.clone())
        torch.testing.assert_close(hessian, torch.cat(inputs).t() @ torch.cat(inputs))
        layers[name].weight.data.mul_(-0.5)
        seen.append(name)
    assert sorted(seen) == sorted(layers)


def test_a_block_runs_twice_for_each_batch_however_deep_the_model_is():
    def runs(batches):
        model = impl.sparsify(Chain(depth=6), calibration=[torch.randn(9, 8)] * batches)
        return torch.tensor([block.runs for block in model.blocks])

    assert (runs(3) - runs(2)).tolist() == [2] * 6


def test_each_kind_of_batch_gives_the_same_model():
    model, x = Chain(), torch.randn(30, 8)
    kinds = [x], iter([(x, 1.0)]), [[x]], ({"gain": 1.0, "x": x} for _ in range(1))
    weights = [impl.sparsify(copy.deepcopy(model), calibration=kind).head.weight.to_dense() for kind in kinds]
    assert all(torch.equal(weight, weights[0]) for weight in weights)


def state(model):
    modules = [(vars(module).keys() - {"runs"}, module.training) for module in model.modules()]
    hooks = [len(module._forward_pre_hooks) + len(module._forward_hooks) for module in model.modules()]
    return modules, hooks, [(id(each), each.tolist()) for each in (*model.parameters(), *model.buffers())]


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_failure_leaves_the_model_as_it_was(error):
    def fail_late(*_):
        if isinstance(model.blocks[3].mix.weight, SemiStructuredTensor):
            raise error

    model = Chain()
    model.blocks[1].eval()
    model.blocks[4].register_forward_pre_hook(fail_late)
    before = state(model)
    with pytest.raises(error):
        impl.sparsify(model, calibration=[torch.randn(9, 8)])
    assert state(model) == before


def test_success_changes_only_the_weights(capsys):
    model, batch = Chain(), torch.randn(9, 8)
    kept = batch.clone()
    impl.sparsify(model, calibration=[batch], dtype=torch.float8_e4m3fn)
    assert {layer.weight.backend for layer in linear_layers(model).values()} == {"float8"}
    assert all(module.training for module in model.modules())
    assert model.blocks[0].norm.num_batches_tracked == 0 and torch.equal(batch, kept)
    assert "100%" in capsys.readouterr().err


def test_tied_layers_stay_tied():
    model = Chain()
    model.blocks[3].mix.weight = model.blocks[0].mix.weight
    impl.sparsify(model, calibration=[torch.randn(9, 8)])
    assert model.blocks[3].mix.weight is model.blocks[0].mix.weight
    assert isinstance(model.blocks[3].mix.weight, SemiStructuredTensor)


def test_a_layer_that_is_never_called_stays_dense_and_is_named(caplog):
    model = impl.sparsify(Routed(), calibration=[torch.randn(7, 8)])
    assert type(model.head.weight) is nn.Parameter
    assert "'head.weight': no calibration batch called its layer" in caplog.text


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"calibration": torch.ones(3, 8)}, TypeError, "list of batches"),
        ({"calibration": {"x": torch.ones(3, 8)}}, TypeError, "list of batches"),
        ({"calibration": ["some text"]}, TypeError, "a tensor, a tuple or a dict, got str"),
        ({"calibration": []}, ValueError, "at least one batch"),
        ({"calibration": [torch.ones(3, 8)], "prune": True}, ValueError, "only one"),
        ({"calibration": [torch.full((3, 8), torch.nan)]}, ValueError, r"'blocks.0.mix'.*NaN"),
    ],
)
def test_misuse_names_its_cause(options, error, message):
    with pytest.raises(error, match=message):
        impl.sparsify(Chain(), **options)


@pytest.mark.parametrize("autocast", [False, True])
def test_autocast_does_not_reach_the_solver(autocast):
    layer, x = nn.Linear(16, 8), correlated(50, 16)
    expected = prune_with_hessian(layer.weight.detach(), x.t() @ x)
    with torch.autocast("cpu") if autocast else contextlib.nullcontext():
        impl.sparsify(layer, calibration=[x])
    torch.testing.assert_close(layer.weight.to_dense(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_language_model_with_its_cache_and_mask(device, kind):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    tokens = torch.randint(50, (8, 32), device=device)
    batch = {"input_ids": tokens, "attention_mask": (tokens > 0).long()}
    calibrated, by_magnitude = (
        impl.sparsify(copy.deepcopy(model), **how) for how in ({"calibration": [batch]}, {"prune": True})
    )
    counts = [
        sum(isinstance(each, SemiStructuredTensor) for each in m.parameters()) for m in (calibrated, by_magnitude)
    ]
    errors = [(pruned(**batch).logits - model(**batch).logits).norm() for pruned in (calibrated, by_magnitude)]
    assert counts[0] == counts[1] > 0 and errors[0] < errors[1]
