from opcheck.model.coverage import Coverage, Launch


def test_a_variant_that_did_not_run_is_named_by_what_is_new_in_it():
    ran = {Launch("norm", "BLOCK=64, HAS_BIAS=False, num_warps=4")}
    missed = {Launch("norm", f"BLOCK={block}, HAS_BIAS={bias}, num_warps=4") for block, bias in [(8, True), (64, True)]}
    assert Coverage(variants_run=ran, variants_seen=ran | missed).describe_paths() == [
        "norm: 1 of 3 variants ran; none with HAS_BIAS=True; BLOCK=8, HAS_BIAS=True"
    ]
