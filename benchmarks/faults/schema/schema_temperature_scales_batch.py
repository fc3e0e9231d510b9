"""Takes a dict of logits and chosen tokens, and returns a dict of log-probabilities and entropies. At any temperature
but 1 `broken` divides the logits in place after a cast, which for float32 and float64 is no copy."""

import torch

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _bounded(limit, *tensors):
    for t in tensors:
        if not (t.detach().to(torch.complex128).abs() <= limit).all():
            raise ValueError(f"values must be finite and at most {limit:g} in magnitude")


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _wide(t):
    return t.to(torch.promote_types(t.dtype, torch.float32))


def _check(batch, temperature):
    logits, tokens = batch["logits"], batch["tokens"]
    _floats(logits)
    _require(logits.dim() == 2 and logits.shape[1] > 0, "expected (rows, vocabulary)")
    _require(tokens.shape == logits.shape[:1] and tokens.dtype == torch.int64, "expected an int64 token for each row")
    _require(0.01 <= temperature <= 100, "temperature out of range")
    return logits, tokens


def _make(faulty):
    def score(batch, temperature=1.0):
        logits, tokens = _check(batch, temperature)
        z = _wide(logits)
        z = z.div_(temperature).double() if temperature != 1 and faulty else z.double() / temperature
        z = z - z.amax(1, keepdim=True).detach()
        weights = z.exp()
        total = weights.sum(1)
        chosen = z.gather(1, tokens[:, None])[:, 0] - total.log()
        entropy = total.log() - (weights * z).sum(1) / total
        return {"logprob": chosen.to(logits.dtype), "entropy": entropy.to(logits.dtype)}

    return score


broken, fixed = _make(True), _make(False)


def reference(batch, temperature=1.0):
    logits, tokens = _check(batch, temperature)
    _bounded(1e4, logits)
    log_p = (logits.double() / temperature).log_softmax(1)
    chosen, entropy = log_p.gather(1, tokens[:, None])[:, 0], -(log_p.exp() * log_p).sum(1)
    return {"logprob": chosen.to(logits.dtype), "entropy": entropy.to(logits.dtype)}


def example():
    return {"logits": torch.randn(5, 30), "tokens": torch.randint(30, (5,))}, 1.0


def prove(op):
    batch = {"logits": torch.ones(2, 3), "tokens": torch.tensor([0, 2])}
    op(batch, 0.5)
    torch.testing.assert_close(batch["logits"], torch.ones(2, 3))
