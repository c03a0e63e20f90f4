"""Generated programs and their mutants. benchmarks/mutants.py runs many more."""

import pytest

from support import mutants


@pytest.mark.parametrize("seed", [60, 49, 32, 87, 64, 5, 1056], ids=[*mutants.KINDS, "pmax_under_grad"])
def test_a_right_program_is_never_wrong_and_its_mutant_is_wrong_at_the_mutated_line(seed, tmp_path):
    sample = mutants.sample(seed)
    assert sample.changes_function
    whole = mutants.in_float64(sample.right, "reference", one_device=True)
    assert mutants.agree(mutants.in_float64(sample.right), whole)

    right = mutants.checked(sample.right, tmp_path / "right.py", has_reference=sample.has_reference)
    mutant = mutants.checked(sample.mutant, tmp_path / "mutant.py", has_reference=sample.has_reference)
    assert (right["status"], mutant["status"]) == ("ok", "wrong")
    assert mutants.line_named(mutant) in sample.lines
    assert mutants.edit_holds(sample, mutant) is not False
