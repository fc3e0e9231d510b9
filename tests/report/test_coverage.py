from opcheck.model.coverage import Coverage, Launch, Line


def test_a_variant_that_did_not_run_is_named_by_what_is_new_in_it():
    ran = {Launch("norm", "BLOCK=64, HAS_BIAS=False, num_warps=4")}
    missed = {Launch("norm", f"BLOCK={block}, HAS_BIAS={bias}, num_warps=4") for block, bias in [(8, True), (64, True)]}
    assert Coverage(variants_run=ran, variants_seen=ran | missed).describe_paths() == [
        "norm: 1 of 3 variants ran; none with HAS_BIAS=True; BLOCK=8, HAS_BIAS=True"
    ]


def test_lines_that_never_ran_are_given_as_ranges():
    lines = {Line("op.py", "launch", number) for number in (3, 7, 8, 9, 11, 12)}
    assert Coverage(lines_seen=lines).describe_paths() == ["launch: never ran op.py:3, 7-9, 11-12"]
