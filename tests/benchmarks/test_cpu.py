import pytest
from click.testing import CliRunner

from benchmarks import cpu, fused
from benchmarks.cases import cases_of
from triton_einsum.runtime.devices.cpu.device import CpuDevice


def test_a_gate_stays_a_gate_when_its_state_shrinks():
    gates = [case for case in cases_of(["applied"]) if case.name.startswith("gate")]
    assert gates and all(cpu._shrunk(case, 1000).shapes[0] == case.shapes[0] for case in gates)


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setitem(cpu._ELEMENTS, "applied", 1000)
    assert "Geometric mean" in CliRunner().invoke(cpu.main, ["--only", "rowdot_3"]).output
    monkeypatch.setattr(cpu.triton_einsum, "einsum", lambda *_, **__: 0)
    done = CliRunner().invoke(cpu.main, ["--only", "rowdot_3"])
    assert done.exit_code == 1 and "differs from NumPy's" in done.output


@pytest.mark.parametrize("name", fused.CASES)
def test_each_fused_case_has_the_same_result_in_torch(monkeypatch, name):
    monkeypatch.setattr(fused.torch, "compile", lambda function, **_: function)
    row = fused.run(name, CpuDevice(), small=True)
    assert row["torch.compile"]["error"] < 0.02 and ("fused attention" in row) == ("attention" in name)
