"""Whole models: what `sparsify` converts and says, `densify`, and the file of `save_model`."""

import copy
import json
import logging
import os
import pickle
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import impl
from impl import SemiStructuredTensor
from impl.semi_structured.format import FLOAT8

SAMPLE = Path(__file__).with_name("model_v1.safetensors")
FORMS = {
    "native": {},
    "cusparselt": {"backend": "cusparselt"},
    "float8": {"dtype": FLOAT8},
    "fast_accum": {"dtype": FLOAT8, "fast_accum": True},
}
forms = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


class Net(nn.Module):
    """Ties of both kinds, a layer that cannot be 2:4, and buffers of both kinds."""

    def __init__(self, hidden=100):
        super().__init__()
        self.embed, self.up, self.gate = nn.Embedding(10, 36), nn.Linear(36, hidden), nn.Linear(36, hidden)
        self.down, self.odd, self.head = nn.Linear(hidden, 6), nn.Linear(6, 36), nn.Linear(36, 10, bias=False)
        self.gate.weight, self.head.weight = self.up.weight, self.embed.weight
        self.register_buffer("steps", torch.tensor(3))
        self.register_buffer("ramp", torch.linspace(1, 2, 36), persistent=False)

    def forward(self, tokens):
        x = self.embed(tokens) * self.ramp
        return self.head(self.odd(self.down(self.up(x) * self.gate(x)))) * self.steps


def net(device="cpu", seed=0, **sizes):
    torch.manual_seed(seed)
    return Net(**sizes).to(device, torch.bfloat16)


def outputs(model):
    return model(torch.arange(10, device=model.steps.device))


def sparse_names(model):
    return [name for name, value in model.state_dict().items() if isinstance(value, SemiStructuredTensor)]


def snapshot(model):
    return {name: (type(value), value.to_dense().tolist()) for name, value in model.state_dict().items()}


@pytest.fixture
def file(tmp_path):
    impl.save_model(impl.sparsify(net(), prune=True), tmp_path / "net.safetensors")
    return tmp_path / "net.safetensors"


def test_sparsify_says_what_it_did(caplog):
    with caplog.at_level(logging.INFO, "impl"):
        impl.sparsify(net(), prune=True)
    assert [(record.levelname, record.getMessage()) for record in caplog.records] == [
        ("INFO", "sparsify converted 'up', 'gate', 'down'"),
        (
            "WARNING",
            "sparsify left 12.1% of the weights dense (576 of 4,776 entries)\n"
            "  7.5% in 'embed.weight': its weight is shared with another kind of module\n"
            "  4.5% in 'odd.weight': its 6 input features are no multiple of 4",
        ),
    ]


def test_sparsify_counts_the_experts_that_stay_dense(caplog):
    def block():
        layer = nn.Linear(4, 4)
        layer.experts = nn.Parameter(torch.ones(9, 4, 4))
        return layer

    impl.sparsify(nn.Sequential(*(block() for _ in range(5))), prune=True)
    assert "left 90.0% of the weights dense" in caplog.text
    assert "90.0% in '*.experts' (5): it is 3-D" in caplog.text


def test_weights_that_the_user_left_out_are_no_warning(caplog):
    with caplog.at_level(logging.INFO, "impl"):
        impl.sparsify(two_layers(), prune=True, where=lambda name, layer: name == "0")
    assert {record.levelname for record in caplog.records} == {"INFO"}
    assert "50.0% in '1.weight': `where` left it out" in caplog.text


def test_sparsify_destroys_no_weight_unasked():
    model = two_layers()
    model[0].weight.data = impl.prune_2_4(model[0].weight)
    weights, before = list(model.parameters()), snapshot(model)
    with pytest.raises(ValueError, match=r"layer '1'.*not 2:4.*calibration=.*prune=True"):
        impl.sparsify(model)
    assert snapshot(model) == before
    assert all(now is earlier for now, earlier in zip(model.parameters(), weights))


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (nn.Conv2d(4, 4, 1), {}, "no nn.Linear or Conv1D"),
        (nn.Sequential(nn.Linear(8, 8)), {"where": lambda name, layer: False}, "'0': `where` left it out"),
        (nn.Linear(8, 8).double(), {"dtype": FLOAT8}, "its weight is torch.float64"),
    ],
)
def test_converting_nothing_is_a_warning(model, options, cause):
    with pytest.warns(UserWarning, match=f"converted no layer: .*{cause}"):
        impl.sparsify(model, prune=True, **options)


@pytest.mark.parametrize(
    "options", [{"dtype": torch.float16}, {"dtype": FLOAT8, "backend": "cusparselt"}, {"fast_accum": True}]
)
def test_sparsify_refuses_other_dtypes(options):
    with pytest.raises(ValueError, match="dtype"):
        impl.sparsify(net(), prune=True, **options)


def test_densify_undoes_sparsify(device):
    model = net(device)
    model.down.weight.requires_grad_(False)
    for layer in (model.up, model.down):
        layer.weight.data = impl.prune_2_4(layer.weight)
    before, attributes = snapshot(model), set(vars(model.up))
    assert impl.densify(impl.sparsify(model)) is model
    assert snapshot(model) == before
    assert (type(model.up), type(model.up.weight), set(vars(model.up))) == (nn.Linear, nn.Parameter, attributes)
    assert model.up.weight is model.gate.weight
    assert (model.up.weight.requires_grad, model.down.weight.requires_grad) == (True, False)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_layers_keep_their_class_and_so_do_copies(copied):
    model = impl.sparsify(net(), prune=True)
    twin = copied(model)
    assert type(twin.up) is type(model.up) is nn.Linear
    assert torch.equal(outputs(twin), outputs(model))


def test_a_pickle_that_names_new_layer_still_opens():
    call = b"cimpl.semi_structured.layers\n_new_layer\n(ctorch.nn\nLinear\nI00\ntR."
    assert type(pickle.loads(call)) is nn.Linear


def test_a_layer_is_a_leaf_for_fx():
    traced = torch.fx.symbolic_trace(impl.sparsify(nn.Sequential(nn.Linear(8, 8)), prune=True))
    assert [node.op for node in traced.graph.nodes] == ["placeholder", "call_module", "output"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(("module", "name"), [(torch.jit, "script"), (torch.fx, "symbolic_trace")], ids=["jit", "fx"])
def test_older_ways_to_capture_a_model(module, name):
    capture = getattr(module, name, None) or pytest.skip(f"this torch has no {module.__name__}.{name}")
    model, x = impl.sparsify(nn.Sequential(nn.Linear(8, 8, bias=False)), prune=True), torch.eye(8)
    assert torch.equal(capture(model)(x), model[0].weight.to_dense().t())


@forms
@pytest.mark.parametrize("mode", [torch.no_grad, pytest.param(torch.enable_grad, marks=pytest.mark.slow)])
def test_a_compiled_graph_takes_plain_tensors_and_follows_new_weights(device, form, mode):
    graphs = []

    def backend(graph, inputs):
        graphs.append({type(tensor) for tensor in inputs})
        return graph

    torch.compiler.reset()
    model, other = (impl.sparsify(net(device, seed), prune=True, **form) for seed in (0, 1))
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with mode():
        for _ in range(2):
            assert torch.equal(outputs(compiled), outputs(model))
            model.down.weight = other.down.weight
    assert graphs == [{torch.Tensor, nn.Parameter}]


@forms
@pytest.mark.parametrize("target", ["dense", "sparsified", "meta"])
def test_save_and_load(device, form, target, tmp_path):
    saved = impl.sparsify(net(device), prune=True, **form)
    impl.save_model(torch.compile(saved), tmp_path / "net")
    model = net("meta").float() if target == "meta" else net(device, seed=1)
    model = impl.sparsify(model, prune=True) if target == "sparsified" else model
    assert impl.load_model(model, tmp_path / "net", device=device) is model
    (tmp_path / "net").write_bytes(b"")  # nothing may still depend on the file
    assert snapshot(model) == snapshot(saved)
    assert torch.equal(outputs(model), outputs(saved))
    assert model.up.weight is model.gate.weight and model.head.weight is model.embed.weight
    assert (model.up.weight.backend, model.up.bias.requires_grad) == (saved.up.weight.backend, True)


def test_a_dense_file_makes_a_sparsified_model_dense(tmp_path):
    impl.save_model(net(), tmp_path / "net")
    model = impl.load_model(impl.sparsify(net(seed=1), prune=True), tmp_path / "net")
    assert snapshot(model) == snapshot(net())
    assert (type(model.up), model.up.weight.requires_grad) == (nn.Linear, True)


def test_nothing_as_large_as_a_dense_weight_is_made_or_written(tmp_path):
    class Largest(TorchDispatchMode):
        nbytes = 0

        def __torch_dispatch__(self, op, types, args, kwargs=None):
            result = op(*args, **kwargs or {})
            if type(result) is torch.Tensor:
                self.nbytes = max(self.nbytes, result.nbytes)
            return result

    layer, fresh = (nn.Linear(256, 512, False, device, torch.float16) for device in ("cpu", "meta"))
    dense_bytes = layer.weight.nbytes
    impl.sparsify(layer, prune=True)
    with Largest() as largest:
        impl.save_model(layer, tmp_path / "layer")
        impl.load_model(fresh, tmp_path / "layer")
    assert largest.nbytes == dense_bytes / 2
    assert (tmp_path / "layer").stat().st_size < dense_bytes * 9 / 16 + 1000


def test_version_1_file_still_opens(device):
    """Never write this file again: it stands for the checkpoints that users hold."""
    model = nn.Sequential(*(nn.Linear(12, 3, device="meta") for _ in range(2)))
    impl.load_model(model, SAMPLE, device=device)
    assert [layer.weight.backend for layer in model] == ["native", "float8"]
    for layer in model:
        assert layer.weight.to_dense().tolist() == [[0, 1, 2, 0, 7, 0, 0, -4, 0, 0, 0, 0.5]] * 3
        assert layer.bias.tolist() == [1, 2, 3]


def rewritten(change):
    def damage(file):
        with safetensors.safe_open(file, "pt") as opened:
            metadata = opened.metadata()
        tensors = {key: tensor.clone() for key, tensor in safetensors.torch.load_file(file).items()}
        change(tensors, metadata)
        safetensors.torch.save_file(tensors, file, metadata)

    return damage


def falling_positions(tensors, metadata):
    """With checksums that agree, as a faulty writer would make."""
    positions, manifest = tensors["down.weight.positions"].fill_(0x11), json.loads(metadata["impl.manifest"])
    (checksums,) = (entry["crc32"] for entry in manifest if entry["names"] == ["down.weight"])
    checksums["down.weight.positions"] = zlib.crc32(b"uint8[6, 13]" + positions.numpy().tobytes())
    metadata["impl.manifest"] = json.dumps(manifest)
    metadata["impl.manifest_crc32"] = str(zlib.crc32(metadata["impl.manifest"].encode()))


DAMAGE = {
    "is damaged, or is no safetensors file": lambda file: file.write_bytes(file.read_bytes()[:-9]),
    "manifest fails its checksum": lambda file: file.write_bytes(file.read_bytes().replace(b"native", b"float8")),
    "not written by impl.save_model": rewritten(lambda tensors, metadata: metadata.pop("impl.version")),
    "format version 2": rewritten(lambda tensors, metadata: metadata.update({"impl.version": "2"})),
    "'down.weight.values' fails": rewritten(lambda tensors, metadata: tensors["down.weight.values"][0, 0].add_(1)),
    "'odd.bias' is missing": rewritten(lambda tensors, metadata: tensors.pop("odd.bias")),
    "does not list the tensor 'new'": rewritten(lambda tensors, metadata: tensors.update(new=torch.ones(1))),
    "'down.weight'.*do not rise": rewritten(falling_positions),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_refused_and_changes_nothing(file, message):
    DAMAGE[message](file)
    model = net(seed=1)
    with pytest.raises(ValueError, match=message):
        impl.load_model(model, file)
    assert snapshot(model) == snapshot(net(seed=1))


MISMATCHES = {
    r"'down.weight' has shape \(6, 100\) in the file, \(6, 8\)": lambda model: setattr(model, "down", nn.Linear(8, 6)),
    "'odd.weight' is torch.bfloat16 in the file, torch.float32": lambda model: model.odd.float(),
    "'odd.bias' is not in the model": lambda model: setattr(model.odd, "bias", None),
    "'extra.weight' is missing from the file": lambda model: setattr(model, "extra", nn.Linear(4, 4)),
    "'gate.bias' is tied to 'up.bias' in the model": lambda model: setattr(model.gate, "bias", model.up.bias),
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_another_model_is_refused_and_not_changed(file, message):
    model = net(seed=1)
    MISMATCHES[message](model)
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        impl.load_model(model, file)
    assert snapshot(model) == before


def test_a_failed_save_leaves_the_earlier_file(file, monkeypatch):
    class WithExtraState(nn.Module):
        def get_extra_state(self):
            return {"epoch": 3}

    def full_disk(tensors, path, metadata):
        Path(path).write_bytes(b"half a file")
        raise OSError("no space left")

    before = file.read_bytes()
    monkeypatch.setattr(safetensors.torch, "save_file", full_disk)
    for model, message in ((net("meta"), "meta device"), (WithExtraState(), "'_extra_state'"), (net(), "no space")):
        with pytest.raises((ValueError, OSError), match=message):
            impl.save_model(model, file)
    assert [path.read_bytes() for path in file.parent.iterdir()] == [before]


@pytest.mark.parametrize("mode", [0o600, 0o664], ids=oct)
def test_saving_again_keeps_the_permissions(file, mode):
    file.chmod(mode)
    impl.save_model(net(), file)
    assert file.stat().st_mode & 0o777 == mode


def test_a_new_file_gets_the_usual_permissions(file):
    file.with_name("usual").touch()
    assert file.stat().st_mode == file.with_name("usual").stat().st_mode


@pytest.mark.parametrize("target", ["net.safetensors", "absent.safetensors"])
def test_saving_writes_through_a_link(file, target):
    link = file.with_name("link")
    link.symlink_to(target)
    impl.save_model(net(seed=1), link)
    assert link.is_symlink()
    assert snapshot(impl.load_model(net(), file.with_name(target))) == snapshot(net(seed=1))


def test_saving_replaces_nothing_but_a_writable_file(file, monkeypatch):
    pipe, loop = file.with_name("pipe"), file.with_name("loop")
    os.mkfifo(pipe)
    loop.symlink_to(loop)
    for path in (pipe, loop, file.parent, file.parent / "absent" / "net"):
        with pytest.raises(ValueError, match="path of a file"):
            impl.save_model(net(), path)
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write to any file
    with pytest.raises(PermissionError):
        impl.save_model(net(), file)
    assert pipe.is_fifo() and loop.is_symlink()


@pytest.mark.parametrize("dtype", [torch.complex128, torch.uint4], ids=str)
def test_a_dtype_that_safetensors_lacks_is_named(tmp_path, dtype):
    model = two_layers()
    model.register_buffer("phases", torch.empty(2, dtype=dtype))
    with pytest.raises(ValueError, match=f"'phases'.*{dtype}"):
        impl.save_model(model, tmp_path / "model")


CONFIGS = {
    "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0},
    "llama": {"hidden_size": 32, "intermediate_size": 72, "num_hidden_layers": 1, "num_attention_heads": 2},
}
IN_A_FRESH_PROCESS = """
import sys, torch, transformers, impl
device = sys.argv[1]
for name in sys.argv[2:]:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(name))
    impl.load_model(model.eval(), f"{name}/sparse.safetensors", device=device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        torch.save(compiled(torch.arange(9, device=device)[None], use_cache=False).logits, f"{name}/logits.pt")
"""


@pytest.mark.slow
def test_transformers_models_from_sparsify_to_a_fresh_process(device, tmp_path):
    import transformers

    expected = {}
    for kind, sizes in CONFIGS.items():
        config, folder = transformers.AutoConfig.for_model(kind, vocab_size=50, **sizes), tmp_path / kind
        model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
        twin = copy.deepcopy(model)
        impl.sparsify(model, prune=True)
        assert len(sparse_names(model)) == {"gpt2": 4, "llama": 8}[kind]
        for name in sparse_names(model):
            weight = twin.get_parameter(name)
            weight.data = impl.prune_2_4(weight.t()).t() if kind == "gpt2" else impl.prune_2_4(weight)
        tokens = torch.arange(9, device=device)[None]
        expected[folder] = twin(tokens).logits
        torch.testing.assert_close(model(tokens).logits, expected[folder])

        with pytest.raises(RuntimeError, match=r"impl\.save_model.*impl\.densify"):
            model.save_pretrained(folder)
        impl.save_model(model, folder / "sparse.safetensors")
        impl.densify(model).save_pretrained(folder)
        assert snapshot(transformers.AutoModelForCausalLM.from_pretrained(folder)) == snapshot(twin)
    subprocess.run([sys.executable, "-c", IN_A_FRESH_PROCESS, device, *expected], check=True)
    for folder, logits in expected.items():
        torch.testing.assert_close(torch.load(folder / "logits.pt"), logits)


def two_layers():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


def test_an_expanded_buffer_loads(tmp_path):
    saved, model = two_layers(), two_layers()
    saved.register_buffer("positions", torch.arange(4).expand(2, 4))
    model.register_buffer("positions", torch.zeros(4, dtype=torch.int64).expand(2, 4))
    impl.save_model(impl.sparsify(saved, prune=True), tmp_path / "model")
    assert torch.equal(impl.load_model(model, tmp_path / "model").positions, saved.positions)


def test_weights_that_share_only_their_data_are_tied(tmp_path):
    tied = two_layers()
    tied[1].weight.data = tied[0].weight.data
    impl.save_model(tied, tmp_path / "tied")
    impl.load_model(tied, tmp_path / "tied")
    impl.save_model(two_layers(), tmp_path / "untied")
    with pytest.raises(ValueError, match=r"'1\.weight' is tied to '0\.weight'"):
        impl.load_model(tied, tmp_path / "untied")


def test_untying_a_weight_is_a_warning():
    model = two_layers()
    model[1].weight = model[0].weight
    with pytest.warns(UserWarning, match="unties the weight of '0'"):
        impl.sparsify(model, prune=True, where=lambda name, layer: name == "0")
